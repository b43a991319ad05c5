"""Craftax, Jumanji, XLand-MiniGrid and Navix, each stepped beside its library."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, rollout_of, small

import purejaxppo as pj
from purejaxppo.environments.registry import adapt
from purejaxppo.viz.video import encoding
from purejaxppo.viz.video.renderers import renderer_for

GOES_ON, TERMINATED, TRUNCATED = (False, False), (True, False), (False, True)


def end_of(result):
    return bool(result.terminated), bool(result.truncated)


def picture(env, state):
    with renderer_for(env) as renderer:
        drawn = renderer.draw(jax.device_get(state), env.default_params, None)
    return np.asarray(encoding._as_image(drawn))


def test_craftax_tells_death_from_its_time_limit():
    env = pj.make("craftax/Craftax-Classic-Symbolic-v1", map_size=[16, 16], max_timesteps=2)
    library, params = env.unwrapped, env.default_params
    library.step_env = jax.jit(library.step_env)  # so that it compiles once for both
    start, _ = jax.jit(env.reset)(KEY, params)
    start = start.replace(achievements=start.achievements.at[0].set(True))
    assert (start.map.shape, env.max_steps) == ((16, 16), 2)

    late = start.replace(timestep=start.timestep + 1)
    dying = late.replace(player_health=0 * late.player_health)
    for state, end in (start, GOES_ON), (late, TRUNCATED), (dying, TERMINATED):
        obs, _, reward, done, info = library.step_env(KEY, state, 1, params)
        _, ours = env.step(KEY, state, 1, params)
        assert (end_of(ours), ours.reward, done) == (end, reward, any(end))
        np.testing.assert_array_equal(ours.obs, obs)
        assert ours.info["Achievements/collect_wood"] == 100
    assert ours.info == {name: x for name, x in info.items() if name != "discount"}
    assert type(adapt((library, params))) is type(env)

    parts = type(env)(library, params, split=True).step(KEY, dying, 1, params)[1].obs
    np.testing.assert_array_equal(np.append(parts["map"], parts["player"]), obs)
    assert parts["map"].shape == (7, 9, 21)
    assert (parts["map"][..., :17].sum(-1) == 1).all()  # each tile has one block


def test_snake_tells_a_crash_from_its_time_limit():
    env = pj.make("jumanji/Snake-v1", num_rows=2, num_cols=3, time_limit=2)
    library, step = jax.jit(env.unwrapped.step), jax.jit(env.step)
    start, obs = jax.jit(env.reset)(KEY, None)
    first = np.argmax(obs["action_mask"])
    state, result = step(KEY, start, first, None)
    assert end_of(result) == GOES_ON
    assert not result.obs["action_mask"].all()
    for action, is_legal in enumerate(result.obs["action_mask"]):
        _, theirs = library(state, action)
        _, ours = step(KEY, state, action, None)
        assert theirs.last()
        assert (end_of(ours), ours.reward) == (TRUNCATED if is_legal else TERMINATED, theirs.reward)
        np.testing.assert_array_equal(ours.obs["grid"], theirs.observation.grid)
    assert (picture(env, start) != picture(env, state)).any()


def test_snakes_step_count_is_one_number_and_its_wrappers_come_off():
    from jumanji import wrappers

    snake = pj.make("jumanji/Snake-v1").unwrapped
    ppo = pj.PPO(wrappers.VmapWrapper(wrappers.AutoResetWrapper(snake)), small())
    assert ppo.env.unwrapped is snake
    assert ppo.teams["agent"].model.plan == {"grid": "cnn_channels_last", "step_count": "flatten"}


def test_a_joint_mask_allows_only_the_pairs_that_it_lists():
    from jumanji.environments.logic.minesweeper.generator import UniformSamplingGenerator

    env = pj.make("jumanji/Minesweeper-v0", generator=UniformSamplingGenerator(2, 3, num_mines=0))
    rollout = rollout_of(pj.PPO(env, small(rollout_steps=6)))
    # A square that was opened before would end the game, and earn nothing.
    assert (rollout.reward == 1).all()
    assert rollout.terminated.T.tolist() == [[0, 0, 0, 0, 0, 1]] * 4

    state, _ = jax.jit(env.reset)(KEY, None)
    _, result = jax.jit(env.step)(KEY, state, 5, None)
    assert np.argwhere(result.obs["board"] >= 0).tolist() == [[1, 2]]


def test_jumanjis_agents_are_moved_together_and_its_extras_logged():
    envs = pj.PPO("jumanji/LevelBasedForaging-v0", small()).envs
    assert envs.action_spaces["agent"].nvec.tolist() == [6, 6]
    assert list(envs.info_types) == ["percent_eaten"]


def test_xminigrid_tells_its_goal_from_its_time_limit():
    import xminigrid
    from xminigrid.wrappers import GymAutoResetWrapper

    library, params = xminigrid.make("MiniGrid-Empty-5x5", max_steps=5)
    env = adapt((GymAutoResetWrapper(library), params))
    library.step = jax.jit(library.step, static_argnums=0)
    start, _ = jax.jit(env.reset)(KEY, None)
    forward, right = 0, 1
    to_the_goal = [forward, forward, right, forward, forward]
    for actions, end in (to_the_goal, TERMINATED), ([right] * 5, TRUNCATED):
        state = theirs = start
        for action in actions:
            theirs = library.step(params, theirs, action)
            state, ours = env.step(KEY, state, action, None)
            assert (any(end_of(ours)), ours.reward) == (theirs.last(), theirs.reward)
        assert (end_of(ours), ours.info["success"]) == (end, end == TERMINATED)
        np.testing.assert_array_equal(ours.obs, theirs.observation)
    assert pj.PPO(env).teams["agent"].model.plan == {"": "one_hot"}
    assert (picture(env, start) != picture(env, state)).any()


def test_xland_takes_a_written_ruleset_or_draws_one_for_each_episode():
    from xminigrid.benchmarks import Benchmark
    from xminigrid.core.goals import AgentHoldGoal

    name, red_ball = "xminigrid/XLand-MiniGrid-R1-9x9", [3, 1]
    written = {"goal": [1, *red_ball], "rules": [], "init_tiles": [red_ball]}
    task = pj.make(name, ruleset=written)._params.ruleset
    np.testing.assert_array_equal(task.goal, AgentHoldGoal(jnp.uint8(red_ball)).encode())

    goals = jnp.stack([task.goal, task.goal.at[2].set(2)])
    two = Benchmark(goals, *(jnp.stack([x, x]) for x in (task.rules, task.init_tiles)), jnp.ones(2))
    env = pj.make(name, benchmark=two, show_ruleset=True)
    _, obs = jax.jit(jax.vmap(env.reset))(jax.random.split(KEY, 16), None)
    np.testing.assert_array_equal(np.unique(obs["goal_encoding"], axis=0), goals)
    assert pj.make(name, benchmark=two, ruleset=1)._params.ruleset.goal[2] == 2


def test_navix_tells_its_goal_from_its_timeout():
    env = pj.make("navix/Navix-Empty-5x5-v0", max_steps=5)
    library, params = env.unwrapped.env, env.default_params
    their_step, step = jax.jit(library.step), jax.jit(env.step)
    start, _ = jax.jit(env.reset)(KEY, params)
    right, forward = 1, 2
    to_the_goal = [forward, forward, right, forward, forward]
    for actions, end in (to_the_goal, TERMINATED), ([right] * 5, TRUNCATED):
        state = start
        for action in actions:
            theirs = their_step(state.timestep, action)
            state, ours = step(KEY, state, action, params)
            assert (any(end_of(ours)), ours.reward) == (theirs.is_done(), theirs.reward)
        assert end_of(ours) == end
        np.testing.assert_array_equal(ours.obs, theirs.observation)
    assert type(adapt((env.unwrapped, params))) is type(adapt(library)) is type(env)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("craftax/Craftax-Symbolic", {}, "Did you mean 'Craftax-Symbolic-v1'"),
        ("craftax/Craftax-Classic-Symbolic-v1", {"day_lenght": 1}, "Did you mean 'day_length'"),
        ("craftax/Craftax-Classic-Symbolic-v1", {"map_size": 16}, "map_size = 16"),
        ("craftax/Craftax-Classic-Pixels-v1", {"split": True}, "for symbolic observations"),
        ("jumanji/Snake", {}, "Did you mean 'Snake-v1'"),
        ("jumanji/Snake-v1", {"rows": 3}, "'rows'"),
        ("xminigrid/XLand-MiniGrid-R1-9x9", {}, "no goal until it gets a ruleset"),
        ("xminigrid/XLand-MiniGrid-R1-9x9", {"ruleset": 3}, "a number within benchmark"),
        ("xminigrid/XLand-MiniGrid-R1-9x9", {"benchmark": "trivial"}, "'trivial-21k'"),
        ("xminigrid/MiniGrid-Empty-5x5", {"ruleset": 3}, "has a fixed task"),
        ("navix/Navix-Empty-5x5-v0", {"observation_fn": "rbg"}, "observation_fn"),
    ],
)
def test_mistakes_are_explained(name, options, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.make(name, **options)
