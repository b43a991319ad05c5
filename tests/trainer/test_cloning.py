"""`pj.clone`."""

import jax
import numpy as np
import pytest
from gymnasium import spaces as gym
from helpers import KEY, AsAgents, Clock, Noise, small

import purejaxppo as pj

SIGN = gym.Box(-1, 1, (1,))
QUICK = {"updates": 400, "batch_size": 64, "lr": 0.02}


def play(policy, obs):
    carry, actions = None, []
    for step in obs:
        action, carry = policy.act(step, carry)
        actions.append(action)
    return np.array(actions)


def test_every_kind_of_action_is_cloned_and_training_starts_with_it(tmp_path):
    obs_space = gym.Dict(x=gym.Box(90, 110, (1,)), critic=SIGN)
    action_space = gym.Dict(
        push=gym.Box(0, 10, (1,)),
        gear=gym.Discrete(2, start=5),
        pair=gym.MultiDiscrete([2, 3]),
        flag=gym.MultiBinary(1),
    )
    x = np.tile([[95.0], [105.0]], (50, 1))
    is_high = x > 100
    action = {"push": x - 97 + 4 * ~is_high, "gear": 5 + is_high, "pair": is_high * [1, 2]}
    action["flag"] = ~is_high
    ppo = pj.PPO(Noise(obs_space, action_space), small(kernels="plain"))
    policy = pj.clone(ppo, [{"obs": {"x": x}, "action": action}], **QUICK)
    assert np.exp(policy.params["log_std"]) == pytest.approx(0.2, abs=0.02)

    state = ppo.init(KEY, policy=pj.load_policy(policy.save(tmp_path / "clone.npz")))
    found, _ = jax.vmap(ppo.policy(state).act)({"x": x})
    for name, values in action.items():
        np.testing.assert_allclose(found[name].reshape(values.shape), values, atol=0.1)

    # Training keeps the scale that the actor was fitted to, and finds that of the critic's part.
    stats = ppo.step(state)[0].learners["agent"].obs_stats
    assert stats.actor["x"].std == pytest.approx(5, abs=0.01)
    assert stats.critic["critic"].std == pytest.approx(3**-0.5, abs=0.2)


@pytest.mark.parametrize(
    "settings", [{"history": 3}, {"memory": "gru", "memory_size": 8, "window": 2}], ids=str
)
def test_what_must_be_remembered_is_cloned(settings):
    """Only an episode's first observation shows which action is right."""
    episodes = []
    for cue, steps in [(0, 3), (1, 3), (1, 2), (0, 1)]:
        obs = np.zeros((steps, 1))
        obs[0] = 2 * cue - 1
        episodes.append({"obs": obs, "action": np.full(steps, cue)})
    policy = pj.clone(pj.PPO(Noise(SIGN, gym.Discrete(2)), small(**settings)), episodes, **QUICK)
    for episode in episodes:
        np.testing.assert_equal(play(policy, episode["obs"]), episode["action"])


def test_the_critic_learns_the_discounted_return_and_bootstraps_at_a_truncation():
    ending = {"obs": [[0.0], [1.0]], "reward": [10.0, 20.0], "terminated": [False, True]}
    endless = {"obs": [[2.0]] * 3, "reward": [3.0] * 3}
    episodes = [ending | {"action": [0] * 2}, endless | {"action": [0] * 3}]
    ppo = pj.PPO(Clock(), small(normalize_reward=False))
    policy = pj.clone(ppo, episodes, hyper=pj.Hyper(gamma=0.5), **QUICK)
    for own in (policy, ppo.policy(ppo.init(KEY, policy=policy))):
        values = jax.vmap(own.value)(np.arange(3.0)[:, None])
        np.testing.assert_allclose(values, [20, 20, 6], atol=0.5)


@pytest.mark.parametrize(
    "config",
    [pj.Config(algorithm="sac", hidden=(8,)), small(distribution="beta")],
    ids=["sac", "beta"],
)
def test_a_bounded_distribution_is_cloned_up_to_its_bounds(config):
    obs, action = np.array([[-1.0], [0.0], [1.0]]), np.array([[0.0], [3.0], [4.0]])
    trainer = pj.Trainer(Noise(SIGN, gym.Box(0, 4, (1,))), config)
    policy = pj.clone(trainer, [{"obs": obs, "action": action, "reward": np.ones(3)}], **QUICK)
    np.testing.assert_allclose(play(policy, obs), action, atol=0.4)


def test_what_cannot_be_cloned_is_refused_by_name():
    episodes = [{"obs": np.zeros((2, 1)), "action": [0, 1]}]
    with pytest.raises(pj.UsageError, match=r"(?i)pqn has none"):
        pj.clone(pj.PQN(Clock()), episodes)
    with pytest.raises(pj.UsageError, match="for one agent"):
        pj.clone(pj.PPO(AsAgents(left=Clock(), right=Clock())), episodes)
    with pytest.raises(pj.UsageError, match="action is missing"):
        pj.clone(pj.PPO(Clock()), [{"obs": np.zeros((2, 1))}])

    masked = Noise(gym.Dict(x=SIGN, action_mask=gym.MultiBinary(2)), gym.Discrete(2))
    obs = {"x": np.zeros((2, 1)), "action_mask": [[1, 0], [1, 0]]}
    with pytest.raises(pj.UsageError, match="action_mask forbids, at step 1"):
        pj.clone(pj.PPO(masked), [{"obs": obs, "action": [0, 1]}])
