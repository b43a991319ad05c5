import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces as gym
from helpers import KEY, AsAgents, assert_same_run, small, stop_at, tiny

import purejaxppo as pj
from envs import maze
from purejaxppo.extensions import LevelReplay, learnability
from purejaxppo.extensions.level_replay import Levels, replay_probabilities
from purejaxppo.runner.placement import Placement

REPLAY = {"name": "level_replay", "capacity": 32}
LEARNABILITY = {
    "name": "learnability",
    "capacity": 8,
    "candidates": 128,
    "attempts": 16,
    "every": 2,
}


class Lottery:
    """A level is a number x from 0 to 1. After three steps it pays x, or 1 with that chance."""

    observation_space, action_space = gym.Box(0.0, 1.0, (1,)), gym.Discrete(2)
    max_steps, default_params = None, None

    def __init__(self, is_sure=False):
        self.is_sure = is_sure

    def reset(self, key, params):
        return (jax.random.uniform(key), 0), jnp.zeros(1)

    def step(self, key, state, action, params):
        x, time = state[0], state[1] + 1
        prize = x if self.is_sure else jax.random.bernoulli(key, x)
        return (x, time), pj.TimeStep(jnp.zeros(1), prize * (time == 3), time == 3, info={"x": x})


def number_of(levels):
    return np.asarray(jax.vmap(lambda level: jax.random.uniform(jax.random.key(level)))(levels))


class Witness:
    def on_rollout(self, state, rollout, context):
        made = jax.vmap(jax.vmap(lambda x: jax.random.uniform(jax.random.key(x))))(rollout.level)
        spread = jnp.abs(rollout.info["x"][-1] - 0.5).reshape(2, -1).mean(1)
        measured = {"wrong": made != rollout.info["x"], "kept": spread[0], "new": spread[1]}
        return state, rollout, measured


def on_two_devices(env, extension, iterations, extra=(), **settings):
    """The extension's state, which must be the same on both, and the metrics."""
    settings |= {"num_envs": 64, "minibatches": 1, "epochs": 1}
    ppo = pj.PPO(env, small(iterations, extensions=[extension, Witness], **settings))
    placement = Placement(ppo, 1, jax.devices()[:2])
    assert placement.axis_name
    hyper = jax.tree.map(lambda x: np.full(1, x), pj.Hyper(lr=0.0, extra=dict(extra)))
    state, metrics, _ = placement.advance(placement.init(np.uint32([0]), hyper, None), iterations)
    own = next(iter(state.learners["agent"].extensions.values()))
    for leaf in jax.tree.leaves(own):
        np.testing.assert_array_equal(*(shard.data for shard in leaf.addressable_shards))
    assert not metrics["wrong"].any()  # `rollout.level` is the seed of the episode's reset
    return jax.tree.map(lambda x: np.asarray(x[0]), (own, metrics))


def test_level_replay_scores_episodes_across_rollouts_and_replays_the_best():
    greedy = {"replay_probability": 0.8, "replay_temperature": 0.3}
    state, metrics = on_two_devices(Lottery(is_sure=True), REPLAY, 4, greedy)
    kept = state["kept"]
    assert len(set(kept.seed)) == 32
    # The critic says 0 throughout, so the regret of a level is its prize, in raw reward.
    np.testing.assert_allclose(kept.score, number_of(kept.seed), 1e-5)
    np.testing.assert_allclose(kept.highest_return, number_of(kept.seed), 1e-5)
    assert kept.score.min() > 0.7
    assert metrics["info/x"][0] == pytest.approx(0.5, abs=0.1)
    assert metrics["info/x"][3] == pytest.approx(0.8 * 0.97 + 0.2 * 0.5, abs=0.06)


def test_learnability_keeps_the_levels_that_are_won_half_the_time(monkeypatch):
    monkeypatch.setattr(learnability, "_MOST_AT_ONCE", 20)  # so each device plays four batches
    state, metrics = on_two_devices(Lottery(), LEARNABILITY, 4, history=2, action_delay="0..1")
    assert np.abs(number_of(state["levels"]) - 0.5).mean() < 0.15
    assert state["learnability"].min() > 0.24
    assert metrics["kept"][:4].mean() < 0.15 < 0.2 < metrics["new"][:4].mean()


def levels(seed, score, episodes, highest_return, last_played):
    score, highest_return = jnp.float32(score), jnp.float32(highest_return)
    return Levels(
        jnp.uint32(seed), score, jnp.int32(episodes), highest_return, jnp.int32(last_played)
    )


DEFAULTS = pj.Hyper(extra={name: x.default for name, x in LevelReplay.EXTRA.items()})


def test_replay_probabilities_mix_rank_and_staleness():
    kept = levels([7, 8, 9, 0], [1, 3, 2, -np.inf], [1, 1, 1, 0], [0] * 4, [4, 3, 0, 0])
    by_rank = np.array([3, 1, 2, np.inf]) ** (-1 / 2)
    expected = 0.7 * by_rank / by_rank.sum() + 0.3 * np.array([1, 2, 5, 0]) / 8
    np.testing.assert_allclose(replay_probabilities(kept, 5, DEFAULTS), expected, 1e-5)


def test_by_default_no_level_takes_over():
    count = LevelReplay().capacity
    ones = np.ones(count)
    kept = levels(np.arange(count), np.arange(count), ones, ones, ones)
    assert replay_probabilities(kept, 5, DEFAULTS).max() < 0.01


def test_a_level_is_scored_by_the_raw_value_of_its_observations():
    ppo = pj.PPO(Lottery(is_sure=True), small(1, extensions=[REPLAY]))
    state = ppo.init(KEY)
    own = state.learners["agent"]
    own.params["critic_head"]["bias"] = jnp.ones(1)
    returns = jnp.array([-0.25, 0.25])  # so a scaled value of 1 is a raw one of 0.25
    own = own.replace(return_stats=own.return_stats.update(returns, jnp.ones(2, bool), ()))
    state, _ = ppo.step(state.replace(learners={"agent": own}))
    kept = state.learners["agent"].extensions["LevelReplay"]["kept"]
    filled = np.asarray(kept.episodes) > 0
    assert filled.sum() == 8
    np.testing.assert_allclose(kept.score[filled], number_of(kept.seed[filled]) - 0.25, atol=1e-3)


def test_a_replayed_level_averages_its_episodes_and_a_newcomer_must_beat_the_least_probable():
    kept = levels(
        [7, 8, 9, 0], [1, 3, 2, -np.inf], [1, 2, 1, 0], [0, 4.5, 0, -np.inf], [4, 3, 0, 0]
    )
    steps = [  # the level, whether its episode ends, its length, its return, and minus its values
        (8, True, 2, 4, -2), (8, True, 1, 5, -3), (9, False, 1, 99, 0),
        (5, True, 1, 4, 0), (6, True, 1, 1.5, 0), (4, True, 1, 0.5, 0), (3, False, 1, 99, 0),
    ]  # fmt: skip
    seeds, ends, *sums = zip(*steps, strict=True)
    given = jnp.uint32(seeds), jnp.array(ends), jnp.float32(sums).T
    after = jax.jit(LevelReplay(4)._with_episodes)(kept, *given, 5, DEFAULTS)
    score = 5 - (1.5 + 1.5 + 1 + 3) / 4  # the best return, less the mean value of four episodes
    expected = levels([6, 8, 9, 5], [1.5, score, 2, 4], [1, 4, 1, 1], [1.5, 5, 0, 4], [5, 5, 0, 5])
    np.testing.assert_equal(*jax.device_get((tuple(after), tuple(expected))))


def test_seeds_choose_their_own_levels_and_resume_exactly(single_steps):
    env = f"{maze.__file__}:Maze"
    settings = tiny(
        6, seeds=2, extensions=[REPLAY | {"capacity": 4}, LEARNABILITY], eval_episodes=4
    )
    whole, stopped = pj.run(env, **settings), pj.run(env, callback=stop_at(96), **settings)
    assert stopped.metrics.step.max() == 96
    assert_same_run(pj.resume(stopped.path), whole)
    assert whole.metrics.groupby("seed")["level_replay/score"].last().nunique() == 2


def traced(env, **settings):
    trainer = pj.Trainer(env, pj.Config(num_envs=4, rollout_steps=8, hidden=(8,), **settings))
    return jax.eval_shape(lambda: trainer.step(trainer.init(KEY)))[1]


@pytest.mark.parametrize(
    ("env", "settings", "metric"),
    [
        ("Pendulum-v1", {"algorithm": "sac", "extensions": [LEARNABILITY]}, "learnability/kept"),
        (
            Lottery(),
            {"algorithm": "pqn", "history": 2, "extensions": [REPLAY | {"score": "value_loss"}]},
            "level_replay/fill",
        ),
        (AsAgents(a=Lottery(), b=Lottery()), {"extensions": [REPLAY]}, "a/level_replay/fill"),
    ],
)
def test_they_go_with_other_algorithms_wrappers_and_agents(env, settings, metric):
    assert metric in traced(env, **settings)


class Fractions:
    def choose_levels(self, state, new, context):
        return state, new / 2, {}


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Pendulum-v1", {"algorithm": "sac", "extensions": [REPLAY]}, "LevelReplay.*learnability"),
        ("gymnasium/CartPole-v1", {"extensions": [REPLAY]}, "needs a JAX environment"),
        (Lottery(), {"extensions": [REPLAY], "reset_pool": 4}, "both choose the starts"),
        (Lottery(), {"extensions": [REPLAY | {"score": "maxmc"}]}, "Did you mean 'max_mc'"),
        (Lottery(), {"extensions": [LEARNABILITY | {"metric": "won"}]}, "info/x"),
        (Lottery(), {"extensions": [Fractions]}, "whole numbers"),
    ],
)
def test_what_cant_work_is_refused(env, settings, message):
    with pytest.raises(pj.UsageError, match=message):
        traced(env, **settings)


def test_each_hard_maze_can_be_solved_in_time_but_only_by_a_detour():
    hard = maze.hard_levels()
    ways = maze.shortest_ways(hard)
    assert len(ways) == maze.HARD_LEVELS
    assert (ways >= np.abs(hard.goal - hard.position).sum(1) + 4).all()
    assert ways.max() < maze.Maze.max_steps
    walls = np.zeros((1, 7, 7), bool)
    walls[0, :6, 1] = True
    assert maze.shortest_ways(maze.State(walls, np.array([[0, 0]]), np.array([[0, 2]]))) == [14]
