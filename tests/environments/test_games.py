"""Games in turns: one player's view of them, self-play, and Pgx."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pgx
import pytest
from gymnasium import spaces
from helpers import (
    KEY,
    ROOT,
    Noise,
    assert_ratio_is_one,
    assert_same,
    assert_same_run,
    ratio_error,
    small,
    stop_at,
    tiny,
)

import purejaxppo as pj
from purejaxppo.runner.placement import Placement

NIM = f"{ROOT}/envs/nim.py:Nim"


class Scripted:
    """Three players move in `order`. Move i pays player p 10^i × (p + 1), and all see i."""

    players = 3
    observation_space = spaces.Discrete(9)
    action_space = spaces.Discrete(2)

    def __init__(self, order):
        self.order = jnp.array(order)

    def to_move(self, moves):
        return self.order[moves]

    def reset(self, key, params):
        return 0, 0

    def step(self, key, moves, action, params):
        rewards = 10.0**moves * jnp.array([1, 2, 3])
        return moves + 1, pj.TimeStep(moves + 1, rewards, moves + 1 == len(self.order))


class Counting:
    """As an opponent, it plays its first legal move from the one after its last."""

    def begin(self, key):
        return jnp.array(0)

    def act(self, obs, last, key):
        legal = obs["action_mask"]
        move = (last + 1 + jnp.argmax(jnp.roll(legal, -last - 1))) % len(legal)
        return move, move


def test_a_step_runs_to_the_players_next_turn_and_pays_all_that_it_earned():
    env = pj.PPO(Scripted([0, 1, 1, 0, 1])).env
    reset, step, seen = jax.jit(env.reset), jax.jit(env.step), {}
    for key in jax.random.split(KEY, 20):
        (table, obs), steps, is_over = reset(key, None), [], False
        while not is_over:
            table, result = step(key, table, jnp.array(0), None)
            steps.append((int(obs), round(float(result.reward))))
            obs, is_over = result.obs, result.terminated
        seen[int(table.seat)] = steps, bool(result.info["win"]), bool(result.info["loss"])
    assert seen == {
        0: ([(0, 111), (3, 11000)], False, True),
        1: ([(1, 22), (2, 2200), (4, 20000)], False, True),
        2: ([(5, 33333)], True, False),  # the game ended before its first turn
    }


@pytest.mark.parametrize("name", ["connect_four", "leduc_holdem"])
def test_a_seat_sees_what_pgx_gives_that_player(name):
    library, env, ours = pgx.make(name), pj.make(f"pgx/{name}").against(Counting()), Counting()
    reset, step, their_step, act = map(jax.jit, (env.reset, env.step, library.step, ours.act))
    seats = set()
    for key in jax.random.split(KEY, 8):
        table, obs = reset(key, None)
        state, last, seat = table.game, table.memories[1 - table.seat], table.seat
        seats.add(int(seat))
        while not state.terminated:
            assert state.current_player == seat
            action, _ = act(obs, 2 * seat, key)
            table, result = step(key, table, action, None)
            state = their_step(state, action, key)
            reward, obs = state.rewards[seat], result.obs
            while state.current_player != seat and not state.terminated:
                move, last = act({"action_mask": state.legal_action_mask}, last, key)
                state = their_step(state, move, key)
                reward += state.rewards[seat]
            assert (result.reward, result.terminated) == (reward, state.terminated)
            assert_same(
                obs, {"observation": state.observation, "action_mask": state.legal_action_mask}
            )
        assert (result.info["win"], result.info["loss"]) == (reward > 0, reward < 0)
    assert seats == {0, 1}


def test_a_game_for_one_is_an_ordinary_environment_and_any_game_is_drawn():
    pj.check_env(pj.make("pgx/2048"))
    env = pj.PPO(pgx.make("tic_tac_toe")).env
    table, _ = jax.device_get(jax.jit(env.reset)(KEY, None))
    assert np.ptp(np.asarray(env.render(table, None).convert("L"))) > 200


def test_self_play_finds_the_best_play_and_a_stored_run_can_be_the_opponent(tmp_path):
    strong = pj.run(NIM, total_steps=60_000, num_envs=64, rollout_steps=8, lr=3e-3, hidden=[32])
    policy = strong.policy()
    for stones in (1, 2, 3, 5, 6, 7):
        obs = {"stones": stones, "action_mask": np.arange(1, 4) <= stones}
        assert policy.act(obs)[0] == stones % 4
    assert abs(strong.metrics.episode_return.tail(20).mean()) < 0.2  # it meets its equal
    assert strong.summary["eval_info/win"][0] > 0.8

    weak = pj.run(NIM, **tiny(1, seeds=1, lr=0, opponent=strong.path, out=tmp_path / "weak"))
    assert weak.summary.eval_return[0] < -0.4
    against_it = pj.PPO(NIM, small(opponent=strong.path)).opponents.fixed_policy
    assert_same(against_it.params, policy.params)
    shutil.rmtree(strong.path)
    assert pj.load(weak.path).policy().act(obs)[0] in (1, 2, 3)
    assert pj.load(weak.path).evaluate().eval_return[0] < -0.4  # it has kept its opponent


def test_the_pool_is_an_even_sample_of_all_iterations():
    ppo = pj.PPO(NIM, small(opponent_pool=4))
    opponents, first = ppo.opponents, ppo.init(KEY)

    def kept_iterations(key):
        def remember(state, i):
            own = state.learners["agent"]
            own = own.replace(params=jax.tree.map(lambda x: jnp.full_like(x, i), own.params))
            return opponents.remember(state.replace(learners={"agent": own}, iteration=i)), None

        state, _ = jax.lax.scan(remember, first.replace(key=key), jnp.arange(20))
        return jax.tree.leaves(state.past_selves["params"])[0].reshape(4, -1)[:, 0]

    kept = jax.jit(jax.vmap(kept_iterations))(jax.random.split(KEY, 2000)).astype(int)
    np.testing.assert_allclose(np.bincount(kept.ravel()) / 2000, 4 / 20, atol=0.04)


def test_the_past_plays_its_share_of_the_games():
    ppo = pj.PPO(NIM, small(opponent_pool=1, past_share=0.25))
    state = ppo.init(KEY)

    def always(move, params):
        return jax.tree.map(lambda x: 50.0 * jnp.eye(3)[move] if x.shape == (3,) else x, params)

    own = state.learners["agent"]
    past = jax.tree.map(lambda x: x[None], always(2, own.params))
    state = state.replace(
        learners={"agent": own.replace(params=always(0, own.params))},
        past_selves=state.past_selves | {"params": past},
    )
    opponent = ppo.opponents.in_training(ppo.envs, state).env._opponent
    obs = {"stones": 9, "action_mask": np.ones(3, bool)}
    taken = jax.vmap(lambda k: opponent.act(obs, opponent.begin(k), k)[0])(
        jax.random.split(KEY, 999)
    )
    np.testing.assert_allclose(np.bincount(taken) / 999, [0, 0.75, 0, 0.25], atol=0.06)


def test_with_memory_the_ratio_is_one_and_two_devices_keep_one_pool():
    config = small(num_envs=128, memory="gru", memory_size=4, objective=ratio_error)
    ppo = pj.PPO(NIM, config.replace(opponent_pool=1))
    placement = Placement(ppo, 1, jax.devices()[:2])
    inputs = jax.tree.map(lambda x: np.asarray(x)[None], (0, pj.Hyper(lr=0.0), None))
    state, metrics, _ = placement.advance(placement.init(*inputs), 2)
    assert placement.axis_name
    assert_ratio_is_one({name: x[:, :2] for name, x in metrics.items()})
    for x in jax.tree.leaves(state.past_selves):
        assert_same(*(shard.data for shard in x.addressable_shards))


def test_pbt_ranks_self_play_by_evaluation_and_resumes(tmp_path, single_steps):
    settings = tiny(4, seeds=4, lr=0, normalize_obs=False, pbt_every=2, eval_every=2)
    whole = pj.run(NIM, **settings)
    scores = whole.metrics.query("step == 64").set_index("member").eval_return
    [copy] = whole.metrics.query("pbt_parent != member").itertuples()
    assert (scores[copy.member], scores[copy.pbt_parent]) == (scores.min(), scores.max())
    pj.run(NIM, **settings, callback=stop_at(32), out=tmp_path / "cut")
    assert_same_run(whole, pj.resume(tmp_path / "cut"))


def test_mistakes_are_named():
    with pytest.raises(pj.UsageError, match="past_share is for games in turns"):
        pj.PPO(Noise(), small(past_share=0.1))
    other = pj.PPO(Scripted([0, 1]), small())
    ppo = pj.PPO(NIM, small(opponent=other.policy(other.init(KEY)), self_play=False))
    with pytest.raises(pj.UsageError, match="wasn't trained on this game"):
        ppo.init(KEY)
    two = Scripted([0, 1])
    two.players = 2
    with pytest.raises(pj.UsageError, match=r"reward must be an array \[2\]"):
        pj.PPO(two)
    with pytest.raises(pj.UsageError, match="connect_four"):
        pj.make("pgx/connect4")
