import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from helpers import (
    KEY,
    ROOT,
    AsAgents,
    Clock,
    Noise,
    as_numpy,
    assert_ratio_is_one,
    assert_same,
    differ,
    exact_jit,
    member,
    ratio_error,
    rollout_of,
    small,
)  # fmt: skip

import purejaxppo as pj
from purejaxppo.config import settings_of


@pytest.fixture(scope="module")
def ppo():
    return pj.PPO(Noise(), small(4))


def stepped(ppo, state, count, step=None):
    history = []
    for _ in range(count):
        state, metrics = (step or ppo.step)(state)
        history.append(metrics)
    return state, jax.tree.map(lambda *xs: np.stack(xs), *history)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Noise(), {}),
        (Noise(action_space=Box(-3.0, 9.0, (2,))), {"shared": True}),
        (Noise(Dict(x=Discrete(4), action_mask=MultiBinary(3))), {}),
        (Noise(), {"memory": "lstm", "window": 3}),
        (Noise(), {"memory": "mingru", "window": 3}),
        (
            AsAgents(a=Noise(), b=Noise(), c=Noise(Discrete(3), Box(-1.0, 1.0, (1,)))),
            {
                "policy_of": {"a": "ab", "b": "ab", "c": "c"},
                "central_critic": True,
                "memory": "gru",
            },
        ),
    ],
    ids=["normalised", "continuous", "masked", "recurrent", "mingru", "multi-agent"],
)
def test_without_learning_the_ratio_is_one(env, settings):
    ppo = pj.PPO(env, small(3, objective=ratio_error, **settings))
    state = ppo.init(KEY, pj.Hyper(lr=0.0))
    # A new policy is near uniform whatever it sees, which would hide a wrong input.
    for learner in state.learners.values():
        learner.params["actor_head"]["kernel"] *= 100
    assert_ratio_is_one(stepped(ppo, state, 3)[1])


def test_annealing_and_results_ignore_how_the_run_is_cut(ppo):
    whole, metrics = exact_jit(ppo.train)(KEY, pj.Hyper(lr=1e-3))
    np.testing.assert_allclose(metrics["lr"], [1e-3, 7.5e-4, 5e-4, 2.5e-4], rtol=1e-6)

    step = exact_jit(ppo.step)
    half, early = stepped(ppo, exact_jit(ppo.init)(KEY, pj.Hyper(lr=1e-3)), 2, step)
    ppo.evaluate(half, KEY, episodes=2)
    end, late = stepped(ppo, half, 2, step)
    assert_same(end, whole)
    assert_same(jax.tree.map(np.append, early, late), metrics)


@pytest.mark.slow
def test_a_policy_saved_as_bytes_acts_alike_in_a_new_process(ppo, tmp_path):
    policy = ppo.policy(ppo.train(KEY, pj.Hyper(lr=0.1))[0])
    (tmp_path / "policy").write_bytes(serialization.to_bytes(policy))
    script = f"""
import jax, pathlib, purejaxppo as pj
from flax import serialization
from helpers import Noise, small
ppo = pj.PPO(Noise(), small())
blank = ppo.policy(ppo.init(jax.random.key(1)))
policy = serialization.from_bytes(blank, pathlib.Path({str(tmp_path / "policy")!r}).read_bytes())
seen = [[x, 100, 95] for x in range(90, 110)]
print([(int(policy.act(x)[0]), float(policy.value(x))) for x in seen])
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "tests", text=True)
    seen = [[x, 100, 95] for x in range(90, 110)]
    assert printed.strip() == str([(int(policy.act(x)[0]), float(policy.value(x))) for x in seen])


def test_new_numbers_and_fed_back_states_compile_nothing(compilations):
    ppo = pj.PPO("CartPole-v1", small())
    other_key = jax.random.key(1)
    state, _ = ppo.step(ppo.init(KEY))
    assert compilations
    compilations.clear()
    ppo.step(state)
    ppo.step(ppo.init(other_key, pj.Hyper(lr=1, gamma=0.5, clip=0.3)))
    assert not compilations


def test_vmap_over_seeds_every_number_and_the_environment_equals_single_runs():
    ppo = pj.PPO(Clock(max_steps=5), small(objective="clip_kl"))
    keys = jax.random.split(KEY, 2)
    hypers = pj.Hyper(
        **{
            name: jnp.array([0.05, 0.3])
            for name, x in settings_of("ppo").items()
            if x.is_traced and not x.is_table
        }
    )
    params = {
        "reward": jnp.array([1.0, -2]),
        "ends_at": jnp.array([3, 9]),
        "breaks_at": -jnp.ones(2),
    }
    together = jax.jit(jax.vmap(ppo.train))(keys, hypers, params)
    np.testing.assert_array_equal(together[1]["episode_return"], [[3, 3], [-10, -10]])
    alone = jax.jit(ppo.train)
    for i in range(2):
        assert_same(member(together, i), alone(*member((keys, hypers, params), i)), 2e-3)


def test_seeds_differ_and_old_style_keys_work(ppo):
    assert differ(ppo.init(KEY).learners, ppo.init(jax.random.key(1)).learners)
    assert_same(ppo.init(jax.random.PRNGKey(0)), ppo.init(KEY))


def test_the_rollout_holds_the_true_final_observation():
    ppo = pj.PPO(Clock(max_steps=3), small(normalize_reward=False))
    state = ppo.init(KEY)
    rollout = rollout_of(ppo, state)
    assert rollout.obs[:, 0, 0].tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
    assert rollout.next_obs[:, 0, 0].tolist() == [1, 2, 3, 1, 2, 3, 1, 2]
    assert rollout.truncated[:, 0].tolist() == [0, 0, 1, 0, 0, 1, 0, 0]
    expected = jax.vmap(ppo.policy(state).value)(rollout.next_obs[:, 0])
    np.testing.assert_allclose(rollout.next_value[:, 0], expected, atol=1e-6)


def test_termination_wins_at_the_time_limit():
    rollout = rollout_of(pj.PPO(Clock(max_steps=3, ends_at=3), small()))
    assert rollout.terminated[2].all()
    assert not rollout.truncated.any()


def test_metrics_are_scalars_and_an_iteration_without_an_episode_says_so():
    _, metrics = pj.PPO(Clock(max_steps=12, reward=50.0), small()).train(KEY)
    fixed = "approx_kl clip_fraction entropy policy_loss value_loss explained_variance grad_norm lr"
    assert all(metrics[name].shape == (2,) for name in fixed.split())
    assert "kl_coef" not in metrics
    np.testing.assert_array_equal(metrics["episodes"], [0, 4])
    np.testing.assert_array_equal(metrics["episode_return"], [np.nan, 600])
    np.testing.assert_array_equal(metrics["episode_length"], [np.nan, 12])


def test_a_nan_is_reported_and_harms_nothing():
    ppo = pj.PPO(Clock(max_steps=20), small(3))
    with pytest.warns(RuntimeWarning) as caught:
        run = pj.run(ppo, sweep={"env_params.breaks_at": [-1, 12]})
    assert any("Member 1 (seed 0), iteration 1 " in str(each.message) for each in caught)
    assert not any("Member 0" in str(each.message) for each in caught)
    assert run.summary.diverged.tolist() == [False, True]
    assert all(np.isfinite(x).all() for x in as_numpy(run.policy(1)))
    assert not run.metrics.discarded.any()

    healthy = pj.run(ppo, sweep={"env_params.breaks_at": [-1, -2]})
    assert_same(run.policy(0), healthy.policy(0))


@pytest.mark.parametrize("scaled", [False, True])
def test_an_update_that_overflows_is_skipped(scaled):
    # Each reward's square fits in float32, but that of a return does not.
    env = Clock(reward=9e17, max_steps=128)
    ppo = pj.PPO(env, small(rollout_steps=128, normalize_reward=scaled))
    state, metrics = ppo.train(KEY, pj.Hyper(gamma=1.0, gae_lambda=1.0))
    assert metrics["discarded"].all()
    assert all(np.isfinite(x).all() for x in as_numpy(state.learners))
    assert_same(state.learners["agent"].return_stats, ppo.init(KEY).learners["agent"].return_stats)


def test_evaluation_counts_each_environments_first_episode():
    class ShortOrLong(Clock):
        def reset(self, key, params):
            return jnp.where(jax.random.bernoulli(key), 0, 19), jnp.zeros(1)

    ppo = pj.PPO(ShortOrLong(ends_at=20), small())
    returns = ppo.evaluate(ppo.init(KEY), KEY, episodes=1000)
    assert set(returns.tolist()) == {1, 20}
    assert (returns == 20).mean() == pytest.approx(0.5, abs=0.05)


def test_acting_is_greedy_without_a_key(ppo):
    policy, obs = ppo.policy(ppo.init(KEY)), np.full(3, 100.0)
    for likeliest in range(3):  # by so little that a sample would seldom be it
        head = {"kernel": jnp.zeros((8, 3)), "bias": 0.01 * jnp.eye(3)[likeliest]}
        assert policy.replace(params=policy.params | {"actor_head": head}).act(obs)[0] == likeliest
    assert {int(policy.act(obs, key=key)[0]) for key in jax.random.split(KEY, 30)} == {0, 1, 2}


def test_ten_times_the_steps_need_no_more_memory_and_no_callbacks():
    def calls_the_host(program):
        return re.search(r'custom_call_target="[^"]*callback', program.as_text())

    def planted(rollout):
        jax.debug.callback(print, rollout.reward)
        return rollout

    def program(iterations, **settings):
        ppo = pj.PPO("CartPole-v1", small(iterations, **settings))
        return jax.jit(lambda key: ppo.train(key)[0]).lower(KEY).compile()

    short, long = program(10), program(100)
    assert not calls_the_host(long)
    assert calls_the_host(program(2, postprocess=planted))
    for kind in ("temp_size_in_bytes", "output_size_in_bytes"):
        assert getattr(long.memory_analysis(), kind) <= getattr(short.memory_analysis(), kind)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda ppo: ppo.policy(ppo.init(KEY)).act(np.zeros(3), KEY), "key=key"),
        (lambda ppo: ppo.init(0), "jax.random.key"),
        (lambda ppo: ppo.init(KEY, pj.Hyper(lr=jnp.ones(2))), "vmap or a sweep"),
        (lambda ppo: ppo.init(KEY, {"lr": 1}), "pj.Hyper"),
        (lambda ppo: ppo.policy(ppo.init(KEY)).act(np.zeros((2, 3))), r"shape \(2, 3\)"),
        (lambda ppo: ppo.policy(jax.eval_shape(jax.vmap(ppo.init), KEY[None])), "members"),
    ],
)
def test_misuse_is_explained(ppo, misuse, message):
    with pytest.raises(pj.UsageError, match=message):
        misuse(ppo)


@pytest.mark.parametrize(
    ("postprocess", "message"),
    [
        (lambda r: r.reward, "must return the rollout"),
        (lambda r, hyper: r.replace(reward=hyper.gamma), "reward"),
    ],
)
def test_a_wrong_postprocess_is_explained(postprocess, message):
    with pytest.raises(pj.UsageError, match=message):
        jax.eval_shape(pj.PPO(Noise(), small(postprocess=postprocess)).train, KEY)


def test_stagger_spreads_time_limits_and_logs_whole_episodes_alone():
    ppo = pj.PPO(Clock(max_steps=8), small(rollout_steps=16, stagger=True))
    ends = [np.flatnonzero(each).tolist() for each in rollout_of(ppo).truncated.T]
    assert ends == [[7, 15], [5, 13], [3, 11], [1, 9]]
    _, metrics = ppo.step(ppo.init(KEY))
    assert (metrics["episodes"], metrics["episode_length"]) == (5, 8)
    with pytest.raises(pj.UsageError, match="stagger"):
        pj.PPO(Clock(max_steps=8), small(stagger=True, bootstrap_truncation=False))
