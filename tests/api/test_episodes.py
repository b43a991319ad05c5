"""`run.episodes` and `run.state`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces as gym
from helpers import NOISE, AsAgents, Clock, Noise, assert_same, small, tiny
from host_envs import Counter

import purejaxppo as pj


def returns(episodes):
    return [episode["reward"].sum() for episode in episodes]


def test_episodes_are_those_that_evaluation_scores_and_that_the_policy_would_play():
    obs = gym.Dict(seen=gym.Box(-1, 1, (2,)), critic=gym.Box(0, 1, (1,)))
    env = Noise(obs, gym.Box(-0.1, 0.1, (2,)))
    wrappers = {"history": 2, "action_delay": 1, "action_repeat": 2, "obs_noise": 0.1}
    run = pj.run(
        env,
        **tiny(
            1, seeds=2, kernels="plain", memory="gru", memory_size=4, eval_episodes=6, **wrappers
        ),
    )
    episodes, policy = run.episodes(6, member=1, seed=0), run.policy(1)
    assert np.mean(returns(episodes)) == pytest.approx(run.summary.eval_return[1], abs=1e-5)
    assert len({len(episode["reward"]) for episode in episodes}) > 1

    for episode in episodes:
        assert all(type(x) is np.ndarray for x in jax.tree.leaves(episode))
        ended = episode["terminated"] | episode["truncated"]
        assert ended.tolist() == [False] * (len(ended) - 1) + [True]
        np.testing.assert_equal(episode["obs"]["seen"][1:], episode["next_obs"]["seen"][:-1])
        carry = None
        for seen, recorded in zip(episode["obs"]["seen"], episode["action"], strict=True):
            action, carry = policy.act({"seen": seen}, carry)
            np.testing.assert_allclose(action, recorded, atol=1e-7)


class Timed(Counter):
    def info(self, has_ended):
        return {"time": self.time}


def test_simulators_play_in_rounds_and_a_state_of_theirs_can_be_stepped():
    run = pj.run(Timed, **tiny(1, seeds=1, eval_episodes=7, eval_sampled=True, eval_max_steps=3))
    episodes = run.episodes(7, seed=0)
    assert len(episodes) == 7
    assert np.mean(returns(episodes)) == pytest.approx(run.summary.eval_return[0])
    assert any(episode["truncated"][-1] for episode in episodes)
    for episode in episodes:
        time = np.arange(len(episode["obs"]))
        np.testing.assert_equal(episode["obs"][:, 0], time)
        np.testing.assert_equal(episode["next_obs"][:, 0], time + 1)
        np.testing.assert_equal(episode["info"], {"time": time + 1})
        np.testing.assert_equal(episode["reward"], episode["action"])
        np.testing.assert_equal(episode["terminated"], episode["action"] == 2)
        np.testing.assert_equal(episode["truncated"], (time == 2) & (episode["action"] != 2))

    state, metrics = pj.PPO(Timed, small(2, epochs=1)).step(run.state())
    assert state.iteration == 2
    assert metrics["episodes"] > 0


def test_what_has_no_episodes_is_refused():
    env = AsAgents(left=Clock(2), right=Clock(2))
    run = pj.run(env, **tiny(1, seeds=1, eval_episodes=0, kernels="plain"))
    with pytest.raises(pj.UsageError, match="for one agent, but this run has left, right"):
        run.episodes(1)
    with pytest.raises(pj.UsageError, match="n = 0 is not valid"):
        run.episodes(0)


class Tally:
    """An extension with each kind of state."""

    def init(self, key, spaces):
        return {"key": key, "rows": 0.0, "large": jnp.zeros(2**16)}

    def on_rollout(self, state, rollout, context):
        rows = state["rows"] + rollout.reward.sum(0)
        return state | {"rows": rows, "large": state["large"] + 1}, rollout, {}


def test_a_trainer_steps_on_from_a_runs_state_as_the_run_would_have():
    settings = {"extensions": [Tally], "kernels": "plain", "anneal_lr": False, "epochs": 1}
    run = pj.run(NOISE, **tiny(2, seeds=2, lr=0.01, eval_episodes=0, **settings))
    state = run.state(1)
    assert (state.learners["agent"].extensions["Tally"]["large"] == 2).all()
    stepped, _ = pj.PPO(Noise(), small(3, **settings)).step(state)
    assert_same(stepped, pj.resume(run.path, total_steps=96).state(1), tolerance=1e-5)
