import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from helpers import KEY, AsAgents, Clock, Noise, as_float64, small
from numpy_algorithms import pqn_update

import purejaxppo as pj
from purejaxppo.environments.spaces import named_parts


class Masked(Noise):
    """The first choice is always allowed."""

    def __init__(self):
        super().__init__(Dict(x=Box(-1.0, 4.0, (2,)), action_mask=MultiBinary(3)))

    def reset(self, key, params):
        _, obs = super().reset(key, params)
        return None, obs | {"action_mask": obs["action_mask"].at[0].set(1)}

    def step(self, key, state, action, params):
        _, result = super().step(key, state, action, params)
        return None, result._replace(obs=self.reset(jax.random.fold_in(key, 9), params)[1])


class Pair(AsAgents):
    """Both agents' episodes end together."""

    def step(self, key, state, action, params):
        state, result = super().step(key, state, action, params)
        return state, result._replace(terminated=result.terminated["a"])


@pytest.mark.parametrize("agents", [1, 2])
def test_an_update_equals_numpys_and_obeys_masks(agents):
    rollouts = []

    def record(rollout):
        fields = ("obs", "next_obs", "action", "reward", "terminated", "truncated")
        jax.debug.callback(rollouts.append, {name: getattr(rollout, name) for name in fields})
        return rollout

    team = {"policy_of": "shared", "vdn": True} if agents > 1 else {}
    plain = {"normalize_obs": False, "normalize_reward": False, "optimizer": "sgd"}
    config = small(epochs=1, minibatches=1, hidden=(4,), layer_norm=True, postprocess=record)
    env = Pair(a=Masked(), b=Masked()) if team else Masked()
    pqn = pj.PQN(env, config.replace(**plain, **team))
    before = pqn.init(KEY, pj.Hyper(lr=0.1, gamma=0.9, q_lambda=0.7, max_grad_norm=np.inf))
    after, metrics = pqn.step(before)
    jax.effects_barrier()

    data, (name,) = jax.tree.map(np.asarray, rollouts[0]), before.learners
    assert data["terminated"].any() and data["truncated"].any()
    assert np.take_along_axis(data["obs"]["action_mask"], data["action"][..., None], -1).all()
    weights = as_float64(before.learners[name].params)
    expected, loss = pqn_update(weights, data, 0.9, 0.7, 0.1, agents)
    assert metrics[f"{name}/" * bool(team) + "td_loss"] == pytest.approx(loss, rel=1e-4)
    for path, found in named_parts(after.learners[name].params).items():
        np.testing.assert_allclose(found, expected[path], atol=2e-5, err_msg=path)


def test_random_actions_are_as_frequent_as_epsilon_says():
    class Pays(Clock):
        action_space, max_steps = Discrete(4), 1

        def step(self, key, time, action, params):
            return time, pj.TimeStep(jnp.zeros(1), 0.0, True, info={"first": action == 0})

    pqn = pj.PQN(Pays(), small(5, algorithm="pqn", num_envs=512, normalize_obs=False))
    hyper = pj.Hyper(lr=0, epsilon_start=0.8, epsilon_end=0.0, epsilon_decay=0.5)
    _, metrics = pqn.train(KEY, hyper)  # all Q-values are 0, so the first is preferred
    np.testing.assert_allclose(metrics["epsilon"], [0.8, 0.4, 0, 0, 0], atol=1e-6)
    np.testing.assert_allclose(metrics["info/first"], [0.4, 0.7, 1, 1, 1], atol=0.03)


def test_the_value_goes_on_through_a_time_limit_with_any_discrete_action():
    env = Clock(max_steps=1)
    env.action_space = MultiDiscrete([2, 3])
    pqn = pj.PQN(env, small(150, algorithm="pqn", normalize_reward=False, normalize_obs=False))
    state, _ = pqn.train(KEY, pj.Hyper(gamma=0.5, lr=0.02, epsilon_end=1.0))
    # Nothing trains the final observation's own value, but the first is 1 + γ times it.
    first, final = (float(pqn.policy(state).value(np.full(1, x))) for x in (0.0, 1.0))
    assert abs(final) > 0.2 and first == pytest.approx(1 + 0.5 * final, abs=0.03)


class Clones:
    def loss(self, state, outputs, minibatch, context):
        return -outputs.distribution.log_prob(minibatch.action), {}


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Pendulum-v1", {}, 'algorithm = "sac"'),
        ("CartPole-v1", {"objective": "dpo"}, "pqn doesn't use objective, which is for ppo"),
        ("CartPole-v1", {"clip": 0.1}, "pqn doesn't use clip"),
        ("CartPole-v1", {"central_critic": True}, "pqn doesn't use central_critic"),
        ("CartPole-v1", {"vdn": True}, 'policy_of = "shared"'),
        (
            "CartPole-v1",
            {"extensions": ["rnd"]},
            "RND.on_rollout: it adds to PPO's advantage",
        ),
        ("CartPole-v1", {"schedule": {"entropy_coef": [1, 0]}}, "'entropy_coef'"),
        ("CartPole-v1", {"extensions": [Clones]}, "Clones.loss: this algorithm has no actor"),
    ],
)
def test_what_it_lacks_is_refused_by_name(env, settings, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.run(env, algorithm="pqn", **settings)


def test_settings_that_arent_named_take_its_own_defaults():
    pqn = pj.PQN("CartPole-v1", pj.Config(num_envs=8))
    hyper = jax.eval_shape(pqn.init, KEY, pj.Hyper(gamma=0.5)).hyper
    assert (pqn.config.num_envs, pqn.config.activation, pqn.config.layer_norm) == (8, "relu", True)
    assert hasattr(hyper, "q_lambda") and not hasattr(hyper, "clip")
    assert pj.Hyper(gamma=0.5).completed("pqn").max_grad_norm == 10
    with pytest.raises(pj.UsageError, match="config is for pqn"):
        pj.PPO("CartPole-v1", pqn.config)
