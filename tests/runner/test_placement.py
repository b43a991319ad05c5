import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, Noise, assert_ratio_is_one, assert_same, ratio_error, record_of, small
from jax.sharding import Mesh, PartitionSpec

import purejaxppo as pj
from purejaxppo.runner.devices import count_cores
from purejaxppo.runner.placement import Placement
from purejaxppo.trainer.learning import Experience, learn_from

WIDE = {"num_envs": 256, "rollout_steps": 8}


def started(ppo, members, devices, hyper, in_turn=False):
    placement = Placement(ppo, members, jax.devices()[:devices], in_turn)
    seeds = np.arange(placement.slots, dtype=np.uint32)
    hypers = jax.tree.map(lambda x: np.full(placement.slots, x), hyper)
    return placement, placement.init(seeds, hypers, None)


def outer_loops(placement, state):
    """The length of each `scan` that `advance` puts around the whole of training."""
    [on_mesh] = placement.advance.trace(state, 2).jaxpr.eqns
    equations = on_mesh.params["jaxpr"].eqns
    return [x.params["length"] for x in equations if x.primitive.name == "scan"]


@pytest.mark.parametrize(
    ("members", "settings", "mesh", "slots"),
    [(8, {}, (4, 1), 8), (5, {}, (3, 1), 6), (1, {}, (1, 1), 1), (2, WIDE, (2, 2), 2)],
)
def test_members_fill_the_devices_before_environments_do(members, settings, mesh, slots):
    placement = Placement(pj.PPO(Noise(), small(**settings)), members, jax.devices())
    assert (placement.mesh.devices.shape, placement.slots) == (mesh, slots)


@pytest.mark.parametrize("memory", [None, "gru"])
def test_a_sharded_update_equals_the_one_device_update_on_the_same_data(memory):
    # Plain gradient steps without clipping, since Adam would hide a gradient of the wrong size.
    config = small(num_envs=8, minibatches=1, optimizer="sgd", objective="clip_kl", memory=memory)
    ppo = pj.PPO(Noise(), config)
    state = ppo.init(KEY, pj.Hyper(lr=0.1, max_grad_norm=np.inf))

    def update(returns, record, axis_name=()):
        team, own = ppo.teams["agent"], state.learners["agent"]
        experience = Experience(*record, {"nonfinite_steps": jnp.int32(0)})
        learner = team.learner_at(0.0, axis_name)
        return learn_from(experience, team, learner, own, returns, state.hyper, KEY)

    by_env, same = PartitionSpec("envs"), PartitionSpec()
    sharded = jax.shard_map(
        lambda *data: update(*data, ("envs",)), mesh=Mesh(jax.devices(), ("envs",)),
        in_specs=(by_env, PartitionSpec(None, "envs")), out_specs=(same, by_env, same),
        check_vma=False,
    )  # fmt: skip
    record = [half["agent"] for half in jax.jit(lambda state: record_of(ppo, state))(state)]
    data = jnp.zeros(8), record
    assert_same(jax.jit(sharded)(*data), jax.jit(update)(*data), 2e-5)


def test_sharded_environments_differ_but_keep_one_policy():
    placement, state = started(pj.PPO(Noise(), small(**WIDE)), 1, 4, pj.Hyper())
    state, *_ = placement.advance(state, 2)
    assert len(np.unique(state.episodes.obs["agent"][0], axis=0)) == 256
    for leaf in jax.tree.leaves(state.learners):
        first, *others = (shard.data for shard in leaf.addressable_shards)
        assert len(others) == 3
        assert all(np.array_equal(first, other) for other in others)


def test_without_learning_a_sharded_ratio_is_one():
    ppo = pj.PPO(Noise(), small(objective=ratio_error, **WIDE))
    placement, state = started(ppo, 4, 4, pj.Hyper(lr=0.0))
    assert_ratio_is_one(placement.advance(state, 2)[1])
    placement, state = started(ppo, 1, 4, pj.Hyper(lr=0.0))
    assert_ratio_is_one(placement.advance(state, 2)[1])


@pytest.mark.parametrize(("seeds", "settings"), [(2, {}), (1, WIDE)])
def test_a_state_with_an_empty_array_as_mujoco_has_can_be_sharded(seeds, settings):
    class Hollow(Noise):
        def reset(self, key, params):
            return jnp.zeros((0, 3)), super().reset(key, params)[1]

        def step(self, key, state, action, params):
            return state, super().step(key, state, action, params)[1]

    assert len(pj.run(pj.PPO(Hollow(), small(3, **settings)), seeds=seeds).metrics) == 3 * seeds


def test_chunks_of_any_length_share_one_program_and_one_result(compilations):
    ppo = pj.PPO(Noise(), small(10))
    placement, state = started(ppo, 3, 2, pj.Hyper())
    copy = jax.tree.map(jnp.copy, state)
    whole, *_ = placement.advance(state, 10)
    compilations.clear()
    for count in (3, 3, 3, 1):
        copy, *_ = placement.advance(copy, count)
    assert not compilations
    assert_same(copy, whole)
    assert whole.iteration.tolist() == [10] * 4


@pytest.mark.parametrize(("num_envs", "turns"), [(8, 2), (16, 4)])
def test_members_in_turn_train_as_they_do_side_by_side(num_envs, turns):
    """A core takes 16 environments at once: two members of 8, or one of 16 without `vmap`."""
    ppo = pj.PPO(Noise(), small(num_envs=num_envs))
    side_by_side, state = started(ppo, 4, 1, pj.Hyper())
    in_turn = Placement(ppo, 4, jax.devices()[:1], in_turn=True)
    assert outer_loops(side_by_side, state) == []
    assert outer_loops(in_turn, state) == [turns]
    expected = side_by_side.advance(jax.tree.map(jnp.copy, state), 2)
    assert_same(in_turn.advance(state, 2), expected, 1e-4)


def test_members_in_turn_begin_as_they_do_side_by_side():
    ppo = pj.PPO(Noise(), small())
    _, side_by_side = started(ppo, 4, 1, pj.Hyper())
    _, in_turn = started(ppo, 4, 1, pj.Hyper(), in_turn=True)
    assert_same(in_turn, side_by_side, 1e-4)


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 8), ("150000 100000", 2), ("9 1", 8)])
def test_a_containers_quota_limits_the_cores(quota, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text(quota + "\n")
    monkeypatch.setattr("purejaxppo.kernels.hardware._CONTAINER_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    assert count_cores() == cores
