"""Extensions: what they are given, what becomes of their answers, and the shipped ones."""

import ast
import shutil
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import (
    DIAL,
    KEY,
    NOISE,
    ROOT,
    AsAgents,
    Clock,
    Dial,
    Noise,
    assert_same,
    assert_same_run,
    differ,
    final_state,
    small,
    stop_at,
    tiny,
)
from jax.flatten_util import ravel_pytree

import purejaxppo as pj
from experiments.examples.redo import ReDo
from experiments.examples.symmetry import Symmetry
from purejaxppo.extensions import RND, Distillation, Lagrangian, Prediction
from purejaxppo.runner.placement import Placement


class Tally:
    """Uses every part of the interface."""

    def init(self, key, spaces):
        return {"params": jnp.zeros(()), "rows": 0, "steps": 0, "noise": 0.0, "key": key}

    def on_rollout(self, state, rollout, context):
        state["rows"] += rollout.valid.sum(0)
        state["steps"] += context.sum(rollout.valid.sum())
        state["noise"] += jax.random.normal(context.key)  # another on each device
        rollout = rollout.replace(
            reward=rollout.reward + context.hyper.extra.get("bonus", 0.0),
            extra={"doubled": 2 * rollout.info["time"]},
        )
        return state, rollout, {"progress": context.progress, "time": rollout.info["time"]}

    def loss(self, state, outputs, minibatch, context):
        gap = jnp.abs(minibatch.extra["doubled"] - 2 * minibatch.info["time"])
        losses = 0.5 * (state["params"] - minibatch.reward) ** 2
        return losses, {"gap": gap, "seen_reward": minibatch.reward}


def test_a_loss_gets_each_samples_own_outputs_and_can_ask_for_more():
    class Asks:
        def loss(self, state, outputs, minibatch, context):
            again = context.apply(minibatch.obs).value
            gap = jnp.abs(again - minibatch.value) + jnp.abs(outputs.value - minibatch.value)
            return again, {"gap": gap}

    env = Noise(Box(-1.0, 1.0, (3,)))  # larger inputs would give every sample the same value
    ppo = pj.PPO(env, small(1, extensions=[Asks], epochs=1, minibatches=1, optimizer="sgd"))
    state, metrics = ppo.train(KEY, pj.Hyper(lr=0.25, value_coef=0, max_grad_norm=np.inf))
    assert metrics["gap"] < 1e-6
    assert state.learners["agent"].params["critic_head"]["bias"] == pytest.approx(-0.25)


def test_redo_recycles_a_dormant_unit_and_adam_forgets_it():
    ppo = pj.PPO(Noise(), small(extensions=[ReDo(every=2)], activation="relu"))
    hyper = pj.Hyper(extra={"redo_threshold": 0.0})
    state = ppo.init(KEY, hyper)
    layer = state.learners["agent"].params["actor_0"]
    layer["bias"] = jnp.full(8, 100.0).at[3].set(-100.0)
    waiting, metrics = ppo.step(state)
    assert metrics["redo/dormant_share"] == 1 / 8
    assert waiting.learners["agent"].params["actor_0"]["bias"][3] == -100
    own = ppo.step(waiting)[0].learners["agent"]
    assert (own.params["actor_0"]["bias"] == 0).tolist() == [i == 3 for i in range(8)]
    assert own.params["actor_head"]["kernel"].any(1).tolist() == [i != 3 for i in range(8)]
    assert (own.params["actor_0"]["kernel"][:, 3] != layer["kernel"][:, 3]).all()
    moments = ravel_pytree(own.params)[1](own.opt_state[0].nu)
    assert (moments["actor_0"]["bias"] == 0).tolist() == [i == 3 for i in range(8)]


def test_on_update_gets_trees_by_layer_and_a_nan_from_it_changes_nothing():
    class Sets:
        def on_update(self, state, params, opt_state, context):
            assert jax.tree.structure(opt_state[0].mu) == jax.tree.structure(params)
            params["actor_head"]["bias"] = jnp.full(3, context.hyper.extra["to"]) ** 0.5
            return state, params, opt_state, {}

    ppo = pj.PPO(Noise(), small(1, extensions=[Sets]))
    train = jax.vmap(lambda x: ppo.train(KEY, pj.Hyper(lr=0, extra={"to": x})))
    state, metrics = train(jnp.array([4.0, -1.0]))
    assert state.learners["agent"].params["actor_head"]["bias"].tolist() == [[2] * 3, [0] * 3]
    assert metrics["discarded"].tolist() == [[False], [True]]


def test_the_symmetry_loss_makes_a_policy_symmetric():
    env, obs = Noise(Box(-1.0, 1.0, (2,)), Box(-1.0, 1.0, (2,))), np.float32([0.5, 0.2])
    config = small(100, extensions=[Symmetry([2, 1], [-1, 2])], normalize_obs=False)
    ppo = pj.PPO(env, config)

    def action(weight):
        state, _ = ppo.train(KEY, pj.Hyper(lr=0.02, extra={"symmetry_coef": weight}))
        return jnp.stack([ppo.policy(state).act(x)[0] for x in (obs, obs[::-1])])

    # Both elements are paid, but the mirror turns the first one's sign.
    free, held = jax.vmap(action)(jnp.array([0.0, 30.0]))
    assert free[:, 0].sum() > 1 and abs(held[:, 0].sum()) < 0.2 and held[:, 1].min() > 0.3


def test_an_extension_changes_what_is_learned_from_and_not_what_is_logged():
    settings = {"optimizer": "sgd", "anneal_lr": False, "normalize_reward": False}
    config = small(3, extensions=[Tally], memory="gru", memory_size=2, window=3, **settings)
    ppo = pj.PPO(AsAgents(a=Dial(), b=Dial()), config.replace(policy_of="shared"))

    def train(bonus):
        return ppo.train(
            KEY, pj.Hyper(lr=0.1, max_grad_norm=np.inf, value_coef=0, extra={"bonus": bonus})
        )

    state, metrics = jax.vmap(train)(jnp.array([0.0, 2.0]))
    np.testing.assert_allclose(metrics["shared/seen_reward"], [[1] * 3, [3] * 3], 1e-6)
    assert (metrics["shared/episode_return"] == 4).all() and not metrics["shared/gap"].any()
    assert metrics["shared/progress"][0].tolist() == [0, 0.5, 1]
    assert (metrics["shared/time"] == 2.5).all()
    own = state.learners["shared"]
    # Twelve steps of gradient descent towards the reward.
    np.testing.assert_allclose(
        own.params["extensions"]["Tally"], np.array([1, 3]) * (1 - 0.9**12), 1e-5
    )
    assert own.extensions["Tally"]["steps"].tolist() == [3 * 64] * 2
    assert state.extension_rows["shared"]["Tally"].tolist() == [[24] * 8] * 2


def test_split_over_two_devices_the_state_is_the_same_on_both():
    ppo = pj.PPO(Dial(), small(num_envs=128, extensions=[Tally, RND(4, 2)]))
    placement = Placement(ppo, 1, jax.devices()[:2])
    assert placement.axis_name
    inputs = jax.tree.map(lambda x: np.asarray(x)[None], (0, pj.Hyper(), ppo.env.default_params))
    state, *_ = placement.advance(placement.init(*inputs), 2)
    own = state.learners["agent"]
    for x in jax.tree.leaves((own.extensions, own.params)):
        assert_same(*(shard.data for shard in x.addressable_shards))
    assert own.extensions["Tally"]["steps"] == 2 * 128 * 8 and own.extensions["Tally"]["noise"] != 0
    assert state.extension_rows["agent"]["Tally"].tolist() == [[16] * 128]


def test_a_file_with_extensions_resumes_through_pbt_as_if_unbroken(tmp_path, single_steps):
    (tmp_path / "mine.toml").write_text(f"""
        env = "{DIAL}"
        extensions = ["{__file__}:Tally", {{name = "lagrangian", cost = "right", hidden = 4}}]
        extra.right_limit = 1
        randomize.level = "1..2"
        rank_by = "info/right/sum"
        schedule.entropy_coef = [0.05, 0]
        sweep.extra.bonus = [0.5, 2.0]
        pbt_every = 2
        eval_episodes = 2
    """)
    whole = pj.run(tmp_path / "mine.toml", **tiny(5, seeds=2))
    stopped = pj.run(tmp_path / "mine.toml", **tiny(5, seeds=2), callback=stop_at(96))
    assert stopped.summary.steps.max() == 96
    assert_same_run(pj.resume(stopped.path), whole)
    assert (whole.metrics.pbt_parent != whole.metrics.member).any()
    assert "state.learners.agent.extensions.Lagrangian.integral" in final_state(whole)
    warm = pj.run(
        DIAL, init_from=whole.path, init_member=0, lr=0, **tiny(4, seeds=1, eval_episodes=0)
    )
    assert_same(warm.policy().params, whole.policy(0).params)


def test_samples_that_an_extension_spoils_are_dropped_and_counted():
    class Spoiler:
        def on_rollout(self, state, rollout, context):
            return state, rollout.replace(extra={"x": 1 / (rollout.info["time"] - 4.0)}), {}

        def loss(self, state, outputs, minibatch, context):
            return outputs.value * minibatch.extra["x"], {}

    metrics = pj.PPO(Dial(), small(1, extensions=[Spoiler()])).train(KEY)[1]
    assert metrics["nonfinite_steps"] == 8 and not metrics["discarded"]


def test_a_meta_gradient_through_training_equals_the_finite_difference():
    config = small(
        extensions=[Tally], objective="a2c", normalize_advantage=False, normalize_reward=False
    )
    ppo = pj.PPO(Dial(level=0.0), config)  # its observation is 0, so some gradients are exactly 0

    def value(bonus):
        return ppo.policy(
            ppo.train(KEY, pj.Hyper(extra={"bonus": bonus}, max_grad_norm=99.0))[0]
        ).value(jnp.zeros(1))

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(value)))(
        jnp.array([0.0009, 0.001, 0.0011])
    )
    np.testing.assert_allclose(slopes[1], (values[2] - values[0]) / 0.0002, rtol=0.05)
    assert abs(slopes[1]) > 0.01


def test_rnds_bonus_fades_as_its_predictor_learns():
    ppo = pj.PPO(Clock(max_steps=4), small(30, extensions=[RND(16, 4)], normalize_obs=False))
    metrics = ppo.train(KEY, pj.Hyper(lr=0.01))[1]
    assert metrics["rnd/bonus"][-1] < metrics["rnd/bonus"][0] / 10
    assert (metrics["episode_return"] == 4).all()


@pytest.mark.optimised
def test_rnd_still_walks_to_a_goal_that_ends_the_episode():
    config = pj.Config(total_steps=60_000, extensions=["rnd"])
    ppo = pj.PPO("xminigrid/MiniGrid-Empty-6x6", config)
    assert ppo.evaluate(ppo.train(KEY)[0], KEY).mean() > 0.8


def test_the_lagrangian_follows_its_rule_and_avoids_the_costly_action():
    ppo = pj.PPO(Dial(), small(30, num_envs=16, extensions=[Lagrangian("right", hidden=4)]))

    def train(limit):
        return ppo.train(
            KEY, pj.Hyper(lr=0.02, extra={"right_limit": limit, "right_proportional": 5})
        )[1]

    metrics = jax.vmap(train)(jnp.array([0.0, 4.0]))
    cost, multiplier = metrics["info/right/sum"], metrics["lagrangian/right/multiplier"]
    excess = np.minimum(cost[0], 1)
    np.testing.assert_allclose(multiplier[0], 0.5 * np.cumsum(excess) + 5 * excess, 1e-4)
    assert not multiplier[1].any()
    assert cost[0, 0] > 1 and cost[0, -5:].mean() < 0.4


def test_the_prediction_loss_trains_the_actors_features():
    ppo = pj.PPO(
        Noise(), small(extensions=[Prediction()], objective=lambda terms, _: 0 * terms.ratio)
    )

    def train(weight):
        hyper = pj.Hyper(entropy_coef=0, extra={"prediction_coef": weight})
        return ppo.train(KEY, hyper)[0].learners["agent"].params["actor_0"]["bias"]

    unweighted, weighted = jax.vmap(train)(jnp.array([0.0, 1.0]))
    assert not unweighted.any() and weighted.all()


def test_a_student_learns_a_recurrent_teachers_actions_across_rollouts():
    """The teacher can't see the time, but counts it in its memory."""

    class Counter(nn.RNNCellBase):
        def __call__(self, carry, x):
            return carry + 1, carry + 1

        @nn.nowrap
        def initialize_carry(self, rng, input_shape):
            return jnp.zeros((1, 1))

    teaching = pj.PPO(Dial(max_steps=12), small(memory=Counter))
    teacher = teaching.policy(teaching.init(KEY))
    head = {
        "kernel": jnp.array([[0.0, 40.0]]),
        "bias": jnp.array([0.0, -380.0]),
    }  # right from step 10
    teacher = teacher.replace(params=teacher.params | {"actor_head": head})

    class Spy:
        def on_rollout(self, state, rollout, context):
            return (
                state,
                rollout,
                {"wrong": rollout.extra["teacher"] != (rollout.info["time"] >= 10)},
            )

    config = small(
        24, num_envs=16, extensions=[Distillation(teacher), Spy], objective=lambda t, _: 0 * t.ratio
    )
    metrics = pj.PPO(Dial(max_steps=12), config).train(KEY, pj.Hyper(lr=0.03))[1]
    assert not metrics["wrong"].any()
    assert metrics["info/right/sum"][-2:].mean() == pytest.approx(3, abs=1.5)  # it began at 6


def test_a_students_policy_outlives_its_teachers_folder(tmp_path):
    teacher = pj.run(NOISE, out=tmp_path / "teacher", **tiny(10))
    taught = [{"name": "distillation", "teacher": teacher.path, "member": 1}]
    student = pj.run(NOISE, extensions=taught, **tiny(2, seeds=1, eval_episodes=0))
    stored = final_state(student)[
        "state.learners.agent.extensions.Distillation.teacher.params.actor_0.bias"
    ]
    assert_same(stored[0], teacher.policy(1).params["actor_0"]["bias"])
    shutil.rmtree(teacher.path)
    assert differ(pj.load(student.path).policy().params["actor_0"]["bias"], stored[0])


def test_the_shipped_ones_use_the_public_api_alone():
    for file in set(ROOT.glob("purejaxppo/extensions/*.py")) - {
        ROOT / "purejaxppo/extensions/__init__.py"
    }:
        nodes = list(ast.walk(ast.parse(file.read_text())))
        imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        assert {x for x in imported if x.startswith("purejaxppo.")} == {"purejaxppo.core"}
        for node in (node for node in nodes if isinstance(node, ast.Attribute)):
            owner = getattr(node.value, "id", None)
            assert (
                node.attr in pj.__all__ if owner == "pj" else owner == "self" or node.attr[0] != "_"
            )


class Weights(NamedTuple):
    params: float


def wrong(**methods):
    return type("Mine", (), {name: staticmethod(method) for name, method in methods.items()})


def keeps(state, rollout, context):
    return state, rollout, {}


@pytest.mark.parametrize(
    ("extension", "message"),
    [
        ("rdn", "Unknown extension 'rdn'"),
        ({"name": "rnd", "hiden": 3}, "Did you mean 'hidden'"),
        ("lagrangian", r"Lagrangian.init: it needs a scalar info\['cost'\]"),
        ({"name": "lagrangian", "cost": "right"}, "Set extra.right_limit"),
        (keeps, "keeps does nothing"),
        (wrong(on_rolout=keeps), "Mine.on_rolout would never be called"),
        (wrong(init=lambda key: 0, on_rollout=keeps), "Mine.init failed"),
        (wrong(init=lambda *_: Weights(0.0), on_rollout=keeps), "whose params nothing would train"),
        (
            wrong(on_rollout=lambda s, r, c: r),
            r"Mine.on_rollout must return \(state, rollout, metrics\)",
        ),
        (wrong(on_rollout=lambda s, r, c: (1, r, {})), "must return state in the structure"),
        (
            wrong(init=lambda *_: 0, on_rollout=lambda s, r, c: (s + 0.5, r, {})),
            "made state a float",
        ),
        (
            wrong(on_rollout=lambda s, r, c: (s, r.replace(reward=1.0), {})),
            "shape of rollout.reward",
        ),
        (
            wrong(on_rollout=lambda s, r, c: (s, r.replace(extra={"x": 1}), {})),
            "must begin with the steps",
        ),
        (wrong(on_rollout=lambda s, r, c: (s, r, {"entropy": 1})), "that name is taken"),
        (wrong(on_rollout=lambda s, r, c: r.rewards), r"Mine.on_rollout failed, at .*py:\d+"),
        (wrong(loss=lambda s, o, m, c: (o.value.mean(), {})), "Mine.loss returned shape"),
        (wrong(env_params=lambda s, p, c: 1.0), "Mine.env_params must return params"),
    ],
)
def test_mistakes_are_named_before_training_compiles(extension, message):
    with pytest.raises(pj.UsageError, match=message):
        jax.eval_shape(pj.PPO(Dial(), small(extensions=[extension])).train, KEY)


def test_a_number_that_nothing_reads_is_noticed():
    with pytest.raises(
        pj.UsageError, match=r"Nothing reads extra.rnd_bonsu. Did you mean extra.rnd_bonus"
    ):
        pj.run(DIAL, extensions="rnd", extra={"rnd_bonsu": 2}, **tiny())
    with pytest.raises(pj.UsageError, match=r"Nothing reads extra\.bonus"):
        jax.eval_shape(pj.PPO(Dial(), small()).train, KEY, pj.Hyper(extra={"bonus": 1}))
