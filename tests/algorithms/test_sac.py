import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from helpers import KEY, Clock, Noise, as_float64, assert_same_run, final_state, stop_at
from numpy_algorithms import sac_update

import purejaxppo as pj
from purejaxppo.algorithms import sac as algorithm
from purejaxppo.environments.spaces import named_parts

LOW, HIGH = np.float32([-3, 0.5]), np.float32([1, 0.75])
SMALL = {
    "num_envs": 4, "rollout_steps": 8, "hidden": (4,), "batch_size": 32, "buffer_size": 96,
    "updates_per_step": 1, "learning_starts": 64,
}  # fmt: skip


def test_an_update_equals_numpys():
    plain = {"normalize_obs": False, "optimizer": "sgd", "activation": "tanh", "initial_alpha": 0.3}
    plain |= {"return_steps": 2}
    sac = pj.SAC(
        Noise(Box(-1.0, 4.0, (2,)), Box(LOW, HIGH)), pj.Config(total_steps=96, **SMALL, **plain)
    )
    state, _ = sac.train(KEY, pj.Hyper(lr=0.05, gamma=0.9, tau=0.2))
    learner, own = sac.teams["agent"].learner, state.learners["agent"]
    batch = algorithm.replay_buffer(learner).sample(own.algorithm["buffer"], KEY, 0.9)
    assert (batch.truncated & ~batch.terminated).any() and set(batch.steps.tolist()) == {1, 2}
    assert batch.terminated.any() and (batch.action >= LOW).all() and (batch.action <= HIGH).all()
    before = own.replace(algorithm=own.algorithm["trained"])
    after, _ = jax.jit(lambda: algorithm.update(learner, before, batch, state.hyper, KEY))()

    def parts(state):
        return [as_float64(x) for x in (state.params, *state.algorithm[:2])]

    noise = np.asarray(jax.random.normal(KEY, (2, 32, 2)), float)
    given = float(before.algorithm.log_alpha), jax.tree.map(np.asarray, batch._asdict()), noise
    *expected, log_alpha = sac_update(*parts(before), *given, (LOW, HIGH), 0.9, 0.2, 0.05)
    assert after.algorithm.log_alpha == pytest.approx(log_alpha, abs=1e-5)
    for found, wanted in zip(parts(after), expected, strict=True):
        for name, x in found.items():
            np.testing.assert_allclose(x, wanted[name], atol=3e-5, err_msg=name)


@pytest.mark.parametrize(
    ("env", "is_terminal"), [(Clock(max_steps=3), False), (Clock(ends_at=3), True)]
)
def test_the_buffer_holds_raw_steps_and_the_true_end_of_each_episode(env, is_terminal):
    env.action_space = Dict(a=Box(LOW, HIGH), b=Box(0.0, 9.0, ()))
    sac = pj.SAC(env, pj.Config(total_steps=128, **SMALL))
    state, metrics = sac.train(KEY)
    stored = jax.device_get(state.learners["agent"].algorithm["buffer"].experience)
    np.testing.assert_array_equal(stored.next_obs, stored.obs + 1)
    assert set(stored.next_obs.ravel()) == {1, 2, 3} and (stored.reward == 1).all()
    np.testing.assert_array_equal(stored.terminated, is_terminal & (stored.next_obs[..., 0] == 3))
    assert np.isnan(metrics["critic_loss"]).tolist() == [True, False, False, False]
    assert not metrics["discarded"].any() and not metrics["lost_share"].any()


def test_it_resumes_exactly_with_its_buffer_and_exports(single_steps, tmp_path):
    settings = {"algorithm": "sac", "total_steps": 192, "seeds": 2, "eval_episodes": 4, **SMALL}
    whole = pj.run("Pendulum-v1", **settings)
    stopped = pj.run("Pendulum-v1", **settings, callback=stop_at(128))
    assert_same_run(pj.resume(stopped.path), whole)
    assert final_state(whole)["state.learners.agent.algorithm.buffer.is_full"].all()
    obs, policy = np.float32([[0.6, 0.8, 1]]), whole.policy(1)
    exported = jax.export.deserialize(
        bytearray(whole.export(tmp_path / "p.jax", member=1).read_bytes())
    )
    np.testing.assert_allclose(exported.call(obs)[0], policy.act(obs[0])[0], atol=1e-6)
    with pytest.raises(pj.UsageError, match="no value"):
        policy.value(obs[0])


def test_it_trains_on_gymnasium_and_keeps_its_buffer_when_it_resumes(single_steps):
    settings = SMALL | {
        "algorithm": "sac",
        "total_steps": 96,
        "buffer_size": 200,
        "eval_episodes": 0,
    }
    stopped = pj.run("gymnasium/Pendulum-v1", **settings, callback=stop_at(64))
    name = "state.learners.agent.algorithm.buffer.experience.reward"
    before, after = final_state(stopped)[name], final_state(pj.resume(stopped.path))[name]
    assert (after[0, 0, :96] < 0).all() and not after[0, 0, 96:].any()
    np.testing.assert_array_equal(after[0, 0, :64], before[0, 0, :64])


def test_a_nan_costs_its_own_transition():
    env = Clock(max_steps=4, breaks_at=3)
    env.action_space = Box(LOW, HIGH)
    state, metrics = pj.SAC(env, pj.Config(total_steps=128, **SMALL)).train(KEY)
    assert metrics["nonfinite_steps"].all() and not metrics["discarded"].any()
    assert all(jnp.isfinite(x).all() for x in named_parts(state.learners).values())


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {}, 'algorithm = "pqn"'),
        ("Pendulum-v1", {"memory": "gru"}, "sac doesn't use memory"),
        ("Pendulum-v1", {"epochs": 2}, "sac doesn't use epochs"),
        ("Pendulum-v1", {"extensions": ["prediction"]}, "Prediction has a loss"),
        ("Pendulum-v1", {"buffer_size": 2_000_000_000}, "replay buffer, takes 68 GB"),
        ("Pendulum-v1", {"max_memory_gb": 0.01}, "keeps 0.01\\d+ GB, as in a replay buffer"),
        ("Pendulum-v1", {"buffer_size": 100}, "at least 256"),
    ],
)
def test_what_it_lacks_or_cant_hold_is_refused_before_compiling(
    env, settings, message, monkeypatch
):
    monkeypatch.setattr("purejaxppo.trainer.iteration.device_memory", lambda: 10e9)
    monkeypatch.setattr("purejaxppo.runner.programs.Programs.compile", None)
    with pytest.raises(pj.UsageError, match=message):
        pj.run(env, algorithm="sac", **settings)
