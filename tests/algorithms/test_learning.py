"""Training arrives at answers that are known beforehand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, ROOT, small

import purejaxppo as pj
from envs.corridor import Corridor
from envs.probe_action import ActionProbe
from envs.probe_time_limit import TimeLimitProbe
from envs.probe_value import ValueProbe


def trained(env, hyper=None, iterations=150, **settings):
    ppo = pj.PPO(env, small(iterations, num_envs=16, hidden=(16,), **settings))
    state, metrics = ppo.train(KEY, pj.Hyper(lr=0.02, **hyper or {}))
    return ppo.policy(state), metrics


def test_values_follow_the_observation_and_the_discount_in_raw_units():
    policy, _ = trained(ValueProbe(), {"gamma": 0.5})
    values = jax.vmap(policy.value)(jnp.array([[1.0, 1], [-1, 1], [1, 0], [-1, 0]]))
    np.testing.assert_allclose(values, [1, -1, 0.5, -0.5], atol=0.02)


@pytest.mark.parametrize("memory", [None, "gru"])
def test_a_time_limit_bootstraps(memory):
    policy, metrics = trained(
        TimeLimitProbe(), {"gamma": 0.9}, 300, normalize_reward=False, memory=memory
    )
    assert policy.value(jnp.ones(1)) == pytest.approx(10, abs=0.1)
    assert metrics["episode_return"][-1] == metrics["episode_length"][-1] == 5


def test_a_horizon_can_be_part_of_the_task():
    policy, _ = trained(
        TimeLimitProbe(), {"gamma": 0.9, "gae_lambda": 1.0}, rollout_steps=10,
        normalize_reward=False, bootstrap_truncation=False,
    )  # fmt: skip
    mean_over_the_five_steps = np.mean([(1 - 0.9**left) / 0.1 for left in range(1, 6)])
    assert policy.value(jnp.ones(1)) == pytest.approx(mean_over_the_five_steps, abs=0.05)


@pytest.mark.parametrize("objective", ["clip", "adaptive_kl", "clip_kl", "a2c", "dpo", "spo"])
def test_each_objective_learns_a_lopsided_box(objective):
    passes = {"epochs": 1, "minibatches": 1} if objective == "a2c" else {}
    policy, _ = trained(ActionProbe(continuous=True), objective=objective, **passes)
    np.testing.assert_allclose([policy.act(cue)[0] for cue in (0, 1)], [110, 130], atol=1.5)


def test_postprocess_reaches_training_and_not_the_log():
    usual, _ = trained(ActionProbe())
    contrary, metrics = trained(ActionProbe(), postprocess=lambda r: r.replace(reward=-r.reward))
    assert [usual.act(cue)[0] for cue in (0, 1)] == [0, 1]
    assert [contrary.act(cue)[0] for cue in (0, 1)] == [1, 0]
    assert metrics["episode_return"][-1] < -0.95


@pytest.mark.optimised
def test_the_defaults_solve_the_worked_example():
    run = pj.run(Corridor(), seeds=2, total_steps=30_000)
    np.testing.assert_allclose(run.summary.eval_return, 0.3, atol=1e-5)


@pytest.mark.optimised
def test_bfloat16_solves_cartpole_with_float32_parameters():
    run = pj.run("cartpole", seeds=32, compute_dtype="bfloat16")
    # About one seed in 70 falls short, in float32 too. Five of 32 would be a 1 in 10,000 chance.
    assert (run.summary.eval_return >= 475).sum() >= 28
    assert {x.dtype.name for x in jax.tree.leaves(run.policy().params)} == {"float32"}


@pytest.mark.optimised
def test_the_pendulum_preset_swings_up():
    assert pj.run("pendulum", seeds=2).summary.eval_return.mean() >= -200


def test_a_masked_task_never_sees_an_illegal_action():
    run = pj.run(ROOT / "experiments/examples/masked_choice.toml", seeds=2, total_steps=60_000)
    assert (run.metrics.episode_length == 10).all()
    assert run.summary.eval_return.min() > 9


@pytest.mark.optimised
def test_memory_chain_needs_memory():
    run = pj.run(ROOT / "experiments/examples/memory_chain.toml", seeds=1, total_steps=60_000)
    returns = run.summary.set_index("memory").eval_return
    assert returns[["gru", "lstm", "mingru"]].min() >= 0.95
    assert abs(returns["none"]) < 0.3


@pytest.mark.optimised
def test_pqn_solves_cartpole():
    assert pj.run("cartpole_pqn", seeds=4).summary.eval_return.median() >= 475


@pytest.mark.optimised
def test_pqn_remembers_with_a_gru():
    settings = {"env_options": {"memory_length": 3}, "hidden": [32], "memory_size": 16, "lr": 2e-3}
    run = pj.run(
        "MemoryChain-bsuite", algorithm="pqn", memory="gru", total_steps=60_000, **settings
    )
    assert run.summary.eval_return[0] >= 0.95


@pytest.mark.optimised
def test_sac_finds_the_best_action_in_a_lopsided_box():
    config = pj.Config(
        total_steps=2560, hidden=(16,), batch_size=64, buffer_size=2560, learning_starts=0
    )
    sac = pj.SAC(ActionProbe(continuous=True), config)
    policy = sac.policy(sac.train(KEY, pj.Hyper(lr=0.01))[0])
    np.testing.assert_allclose([policy.act(cue)[0] for cue in (0, 1)], [110, 130], atol=3)
