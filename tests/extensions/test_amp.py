"""The extension `amp`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces as gym
from helpers import KEY, NOISE, Noise, assert_same_run, small, stop_at, tiny

import purejaxppo as pj
from purejaxppo.extensions import AMP


class Ring:
    """Five cells in a circle. The task pays for going left, and `info` says if it went right."""

    observation_space = gym.Dict(cell=gym.Discrete(5), critic=gym.Box(0, 1, (1,)))
    action_space = gym.Discrete(2)
    default_params = None
    max_steps = 8

    def reset(self, key, params):
        return 0, {"cell": 0, "critic": jnp.zeros(1)}

    def step(self, key, cell, action, params):
        cell = (cell + 2 * action - 1) % 5
        obs = {"cell": cell, "critic": jnp.ones(1)}
        return cell, pj.TimeStep(obs, 1.0 - action, False, info={"right": action})


def test_it_learns_a_direction_that_only_transitions_show_unless_the_task_outweighs_it():
    """To the left and to the right, the same cells are visited."""
    to_the_right = [{"obs": {"cell": np.arange(11) % 5}}]
    amp = AMP(to_the_right, hidden=32, batch_size=32)
    ppo = pj.PPO(Ring(), small(100, num_envs=16, kernels="plain", history=2, extensions=[amp]))

    def train(key, task_weight):
        hyper = pj.Hyper(lr=0.01, extra={"amp_task_weight": task_weight, "amp_lr": 0.01})
        return ppo.train(key, hyper)[1]["info/right/sum"][-1]

    steps_right = jax.vmap(train)(jax.random.split(KEY, 3), jnp.array([0.0, 0.0, 5.0]))
    assert (steps_right[:2] > 6.5).all()
    assert steps_right[2] < 1.5


class ShowsReward:
    def on_rollout(self, state, rollout, context):
        return state, rollout, {"reward": rollout.reward}


def test_where_the_policy_matches_the_demonstrations_the_style_reward_is_three_quarters():
    """The best discriminator then gives 0, and 1 − ¼ (0 − 1)² = ¾. PQN calls no `loss` for it."""
    cells = np.random.default_rng(0).integers(2, size=2000)
    extensions = [AMP([{"obs": cells}], hidden=8, updates=50), ShowsReward]
    config = small(4, algorithm="pqn", num_envs=64, kernels="plain", extensions=extensions)
    pqn = pj.PQN(Noise(gym.Discrete(2)), config)
    hyper = pj.Hyper(extra={"amp_task_weight": 0, "amp_style_weight": 2, "amp_lr": 0.01})
    _, metrics = pqn.train(KEY, hyper)
    assert metrics["amp/style_reward"][-1] == pytest.approx(0.75, abs=0.03)
    assert metrics["reward"][-1] == pytest.approx(1.5, abs=0.06)


def test_it_resumes_exactly_and_notices_other_demonstrations(tmp_path, monkeypatch, single_steps):
    obs = np.random.default_rng(0).uniform(90, 110, (20, 3))
    file = pj.save_episodes(tmp_path / "walk.npz", [{"obs": obs}])
    monkeypatch.chdir(tmp_path)
    amp = {"name": "amp", "demonstrations": "walk.npz", "hidden": 4, "batch_size": 8}
    settings = tiny(4, seeds=2, eval_episodes=0, kernels="plain", extensions=[amp])
    whole = pj.run(NOISE, **settings)
    stopped = pj.run(NOISE, **settings, callback=stop_at(64))
    monkeypatch.chdir(tmp_path.parent)

    pj.save_episodes(file, [{"obs": obs + 0.01}])
    with pytest.raises(pj.UsageError, match=r"What differs: AMP\.demonstrations"):
        pj.resume(stopped.path)
    pj.save_episodes(file, [{"obs": obs}])
    assert_same_run(pj.resume(stopped.path), whole)


@pytest.mark.parametrize(
    ("obs", "message"), [(np.ones((4, 2)), r"obs .* \(4, 2\)"), (np.ones((1, 3)), "no transition")]
)
def test_demonstrations_that_do_not_fit_are_refused_before_compiling(obs, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.PPO(Noise(), small(extensions=[AMP([{"obs": obs}])]))
