from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import KEY, NOISE, assert_same, assert_same_run, differ, member, stop_at, tiny

import purejaxppo as pj
from purejaxppo import core
from purejaxppo.search import pbt
from purejaxppo.trainer.declared import declarations_of

NAN, DIVERGED = np.nan, -np.inf
SETTINGS = tiny(8, seeds=2, pbt_every=2, sweep={"lr": [1e-2, 1e-3, 1e-4]}, anneal_lr=False)


@pytest.mark.parametrize(
    ("scores", "possible_parents"),
    [
        ([5, 1, 8, 3, 7, 2, 6, 4], [{0}, {2, 4}, {2}, {3}, {4}, {2, 4}, {6}, {7}]),
        ([1, 2], [{1}, {1}]),
        ([3, 3, 3, 3], [{0}, {1}, {2}, {3}]),
        ([NAN, 1, DIVERGED, 2, DIVERGED], [{0}, {3}, {3}, {3}, {3}]),
        ([NAN, DIVERGED, DIVERGED], [{0}, {1}, {2}]),
    ],
)
def test_the_worst_quarter_and_the_diverged_copy_the_best_quarter(scores, possible_parents):
    choose = jax.vmap(lambda key: pbt.exploit(key, jnp.array(scores, float), 0.25))
    parents = jax.jit(choose)(jax.random.split(KEY, 64))
    assert [set(column) for column in parents.T.tolist()] == possible_parents


def test_a_copy_takes_everything_but_the_key_and_moves_the_named_numbers():
    ppo = pj.PPO(NOISE, pj.Config(num_envs=2, hidden=(4,)))
    hyper = pj.Hyper(gamma=0.9, policies={"agent": {"clip": 0.2}})
    before = jax.vmap(lambda key: ppo.init(key, hyper))(jax.random.split(KEY, 32))
    pairs = {"lr": [5e-4, 2e-3], "gamma": [0.8, 0.95], "policies.agent.clip": [0.1, 0.4]}
    moves = {name: jnp.tile(jnp.array(x), (32, 1)).at[:16].set(-1) for name, x in pairs.items()}
    evolve = jax.jit(lambda s: pbt.evolve(s, jnp.arange(32.0), moves, fraction=0.5))
    after, parents = evolve(before)
    assert parents[:16].min() >= 16
    assert_same(member(after, slice(16, None)), member(before, slice(16, None)))
    unchanged = {"key": after.key, "hyper": after.hyper}
    assert_same(after, member(before, parents).replace(**unchanged))
    assert not differ(after.key, before.key)
    moved = member(after.hyper, slice(16))
    assert set(np.round(moved.lr.tolist(), 6)) == {5e-4, 2e-3}
    assert set(np.round(moved.gamma.tolist(), 6)) == {0.8, 0.95}
    assert set(np.round(moved.policies["agent"]["clip"].tolist(), 6)) == {0.1, 0.4}
    assert not differ(after.hyper.clip, before.hyper.clip)


@pytest.mark.parametrize(
    ("settings", "name", "value", "expected"),
    [
        ({}, "lr", 1e-3, [4e-3, 2.5e-4]),
        ({}, "lr", 3e38, [3e38 * 4 ** (1 / 16), 7.5e37]),  # float32 ends at 3.4e38
        ({}, "policies.agent.gamma", 0.9, [0.6, 0.975]),
        ({}, "gamma", 0.6, [0.2, 0.9]),
        ({}, "extra.undeclared", 0.9, [3.6, 0.225]),
        ({"extensions": ["rnd"]}, "extra.rnd_gamma", 0.999, [0.996, 0.99975]),
        ({"extensions": ["level_replay"]}, "extra.replay_probability", 0.4, [0.8, 0.1]),
        ({"extensions": ["level_replay"]}, "policies.agent.extra.replay_staleness", 1, [1, 0.25]),
        ({"algorithm": "sac"}, "target_entropy", 0.3, [0.6, 0.075]),
    ],
)
def test_a_number_moves_only_within_its_declared_range(settings, name, value, expected):
    declarations = declarations_of(pj.Trainer("Pendulum-v1", pj.Config(**settings)).teams, name)
    found = [pbt.moved(value, factor, declarations) for factor in (4, 1 / 4)]
    np.testing.assert_allclose(found, expected, 1e-6)


class Hill:
    """One step, which pays the action less the steepness."""

    observation_space, action_space = Box(0.0, 1.0, (1,)), Discrete(2)
    max_steps, default_params = None, {"steepness": 0.0}

    def reset(self, key, params):
        return None, jnp.zeros(1)

    def step(self, key, state, action, params):
        return None, pj.TimeStep(jnp.zeros(1), action - params["steepness"], True)


class Steeper:
    """A member with much skill always takes the better action, but trains on a steeper hill."""

    EXTRA: ClassVar = {"skill": core.hyperparameter(0.5, core.fraction, "How good it is.")}

    def env_params(self, state, params, context):
        return {"steepness": 10 * context.hyper.extra["skill"]}

    def on_update(self, state, params, opt_state, context):
        params["actor_head"]["bias"] = jnp.array([0.5, context.hyper.extra["skill"]])
        return state, params, opt_state, {}


def test_members_that_train_on_different_tasks_are_ranked_on_the_same():
    sweep = {"extra.skill": [0.1, 0.9]}
    settings = tiny(2, seeds=1, pbt_every=1, eval_episodes=2, extensions=[Steeper], sweep=sweep)
    first, second = (rows for _, rows in pj.run(Hill(), **settings).metrics.groupby("step"))
    assert first.episode_return.idxmax() == first.member.idxmin()
    assert second.pbt_parent.tolist() == [1, 1]
    assert round(float(second["pbt_extra.skill"].iloc[0]), 3) in (0.225, 0.981)


@pytest.mark.parametrize("extension", [Steeper, "level_replay"])
def test_they_need_an_evaluation(extension):
    with pytest.raises(pj.UsageError, match="ranks by evaluation"):
        pj.run(Hill(), **tiny(2, pbt_every=1, eval_episodes=0, extensions=[extension]))


@pytest.fixture(scope="module")
def run():
    return pj.run(NOISE, **SETTINGS)


def test_the_record_says_who_copied_whom_and_what_they_then_used(run):
    wide = run.metrics.pivot(index="step", columns="member")
    wide = {name: wide[name].to_numpy() for name in wide.columns.levels[0]}
    np.testing.assert_array_equal(wide["pbt_lr"], wide["current_lr"])
    np.testing.assert_array_equal(wide["pbt_lr"][-1], run.summary.pbt_lr)
    iterations, copies = np.nonzero(wide["pbt_parent"] != np.arange(6))
    assert iterations.tolist() == [2, 4, 6]
    for at, copy in zip(iterations, copies, strict=True):
        parent = wide["pbt_parent"][at, copy]
        weights = wide["episodes"][at - 2 : at]
        scores = np.average(wide["episode_return"][at - 2 : at], axis=0, weights=weights)
        assert (scores[copy], scores[parent]) == (scores.min(), scores.max())
        change = wide["pbt_lr"][at, copy] / wide["pbt_lr"][at - 1, parent]
        assert round(max(change, 1 / change), 4) == 4


def test_it_resumes_exactly_from_within_a_round_and_from_its_end(run, single_steps):
    path = pj.run(NOISE, **SETTINGS, callback=stop_at(3 * 32)).path
    pj.resume(path, callback=stop_at(4 * 32))
    assert_same_run(pj.resume(path), run)


def test_a_diverged_member_is_replaced_and_spreads_nothing():
    settings = SETTINGS | {"sweep": {"lr": [1e-2, 1e-3, 1e38]}}
    with pytest.warns(RuntimeWarning, match="Member [45] .* wasn't finite"):
        run = pj.run(NOISE, **settings)
    assert run.metrics.query("step > 64").pbt_lr.max() < 1
    assert not run.summary.diverged.any()
