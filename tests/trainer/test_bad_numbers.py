"""A bad number costs only its own sample, from wherever it comes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import KEY, AsAgents, Clock, Noise, as_numpy, small, tiny

import purejaxppo as pj


class BadStarts(Noise):
    def reset(self, key, params):
        state, obs = super().reset(key, params)
        return state, jnp.where(jax.random.bernoulli(key, 0.3), jnp.nan, obs)


class Outlier(Clock):
    def step(self, key, time, action, params):
        time, result = super().step(key, time, action, params)
        return time, result._replace(reward=jnp.where(time == 3, 1e30, 1.0))


def spoil(rollout):
    return rollout.replace(
        reward=rollout.reward.at[2, 1].set(jnp.nan), obs=rollout.obs.at[5, 0, 1].set(jnp.inf)
    )


@pytest.mark.parametrize(
    ("env", "settings", "count"),
    [
        (BadStarts(action_space=Box(-1.0, 1.0, (2,))), {"memory": "gru"}, None),
        (AsAgents(a=BadStarts(), b=Noise()), {"central_critic": True, "reset_pool": 8}, None),
        (Outlier(), {}, 8),
        (Noise(), {"postprocess": spoil}, 2),
    ],
)
def test_every_update_is_applied(env, settings, count):
    state, metrics = pj.PPO(env, small(3, **settings)).train(KEY)
    assert all(np.isfinite(x).all() for x in as_numpy(state.learners))
    assert all(own.opt_state[0].count == 3 * 4 for own in state.learners.values())
    for name, values in metrics.items():
        if name.endswith("discarded"):
            assert not values.any()
        if name.endswith("nonfinite_steps"):
            assert values[0] == count if count else values.sum() > 0


class Flaky(Noise):
    """Pays for action 2, and shows NaN once in 2,000 steps."""

    max_steps = 20

    def step(self, key, state, action, params):
        obs = jnp.where(jax.random.bernoulli(key, 1 / 2000), jnp.nan, self.reset(key, params)[1])
        return None, pj.TimeStep(obs, action == 2, False)


def test_a_rare_nan_marks_no_member_and_pbt_still_copies():
    settings = tiny(30, seeds=1, num_envs=16, rollout_steps=20, total_steps=9600, pbt_every=5)
    with pytest.warns(RuntimeWarning, match="the step was lost"):
        run = pj.run(Flaky(), sweep={"lr": [1e-8, 1e-7, 1e-6, 1e-2]}, eval_episodes=0, **settings)
    assert (run.metrics.groupby("member").nonfinite_steps.sum() > 0).all()
    assert not run.summary.diverged.any()
    assert (run.metrics.pbt_parent[run.metrics.member != 3] == 3).any()
    assert run.policy(3).act(np.full(3, 100.0))[0] == 2


class Outage(Noise):
    default_params = {"broken": 0.0}

    def step(self, key, state, action, params):
        state, result = super().step(key, state, action, params)
        return state, result._replace(reward=jnp.where(params["broken"] > 0.5, jnp.nan, 1.0))


@pytest.mark.filterwarnings("ignore:Member")
@pytest.mark.parametrize(
    ("broken", "diverged"), [([0, 1, 1, 1, 0], False), ([0, 0, 1, 1, 1], True)]
)
def test_a_member_has_diverged_while_it_goes_on_losing_most_steps(broken, diverged):
    run = pj.run(
        Outage(), schedule={"env_params.broken": broken}, **tiny(5, seeds=1, eval_episodes=0)
    )
    assert run.metrics.lost_share.tolist() == broken
    assert run.summary.diverged.tolist() == [diverged]


def test_a_huge_learning_rate_blames_the_update_and_not_the_environment():
    with pytest.warns(RuntimeWarning) as caught:
        run = pj.run("Pendulum-v1", **tiny(4, seeds=1, lr=1e30, activation="relu", eval_episodes=2))
    assert run.summary.diverged.all()
    assert not run.metrics.nonfinite_steps.any()
    [said] = (str(each.message) for each in caught if "Member 0" in str(each.message))
    assert "an update wasn't finite" in said


class Patchy(Noise):
    """Its cost is 1, or NaN in 2% of the steps."""

    def step(self, key, state, action, params):
        state, result = super().step(key, state, action, params)
        cost = jnp.where(jax.random.bernoulli(jax.random.fold_in(key, 7), 0.02), jnp.nan, 1.0)
        return state, result._replace(terminated=False, info={"cost": cost})


@pytest.mark.parametrize(
    ("extension", "extra"),
    [("lagrangian", {"cost_limit": 1.0}), ({"name": "prediction", "target": "info/cost"}, {})],
)
def test_a_nan_in_an_extension_costs_its_own_sample(extension, extra):
    ppo = pj.PPO(Patchy(), small(4, num_envs=64, rollout_steps=10, extensions=[extension]))
    state, metrics = ppo.train(KEY, pj.Hyper(extra=extra))
    assert metrics["nonfinite_steps"].sum() / 2560 == pytest.approx(0.02, abs=0.01)
    assert not metrics["discarded"].any()
    assert state.learners["agent"].opt_state[0].count == 4 * 4
    np.testing.assert_allclose(metrics["info/cost"], 1)
    np.testing.assert_allclose(metrics["info/cost/sum"], 4.9, atol=0.1)
    if extra:
        assert (np.diff(metrics["lagrangian/cost/multiplier"]) > 0).all()


def test_gae_keeps_a_nan_to_its_own_step():
    rewards, zeros = np.array([1, 2, np.nan, 4, 5]), np.zeros(5)
    found, _ = pj.gae(rewards, zeros, zeros, zeros, zeros, gamma=1, gae_lambda=1)
    np.testing.assert_array_equal(found, [3, 2, np.nan, 9, 5])
