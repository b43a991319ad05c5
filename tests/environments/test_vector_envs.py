"""Gymnasium's vector environments, ALE's and EnvPool's."""

from functools import partial

import envpool
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from helpers import KEY, assert_same, film, rollout_of, small, tiny
from host_envs import Counter, OneRow, assert_same_play, play, seeded

import purejaxppo as pj
from purejaxppo.experiment.plan import plan
from purejaxppo.extensions import Atari
from purejaxppo.kernels.target import compiling_for
from purejaxppo.kernels.wide_convolution import convolve_unpadded

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
CARTPOLE = partial(gymnasium.make, "CartPole-v1", max_episode_steps=12)
# The first row falls over, and the second runs out of time.
PUSHES = np.stack([np.ones(40, int), np.arange(40) % 2], 1)


class Telling(Counter):
    def info(self, has_ended):
        mask = {"action_mask": np.array([self.time % 2, 1 - self.time % 2, 0], np.int8)}
        return mask | ({"is_success": self.time} if has_ended else {})


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_each_mode_of_autoreset_plays_as_single_environments_do(kind, mode):
    envs = kind([CARTPOLE] * 2, autoreset_mode=mode)
    ours = play(envs, PUSHES)
    envs.close()
    assert ours[2].valid.all() and ours[2].terminated.any() and ours[2].truncated.any()
    assert_same_play(ours, PUSHES, seeded(CARTPOLE))


def test_the_step_that_only_resets_teaches_nothing_and_counts_for_nothing():
    ours = play(wrappers.RecordEpisodeStatistics(SyncVectorEnv([CARTPOLE] * 2)), PUSHES)
    outcomes = ours[2]
    np.testing.assert_array_equal(~outcomes.valid[1:], outcomes.finished[:-1])
    assert outcomes.episode_length[outcomes.finished[:, 1], 1].tolist() == [12] * 3
    assert not outcomes.broken.any()
    assert_same_play(ours, PUSHES, seeded(CARTPOLE))


def test_gymnasiums_native_vector_plays_as_it_does_alone():
    build = partial(gymnasium.make_vec, "CartPole-v1", 2, max_episode_steps=12)
    seeds, first, outcomes, _ = play(build(), PUSHES)
    envs, ended = build(), np.zeros(2, bool)
    np.testing.assert_array_equal(first, envs.reset(seed=seeds[0])[0])
    for time, action in enumerate(PUSHES):
        obs, reward, terminated, truncated, _ = envs.step(action)
        np.testing.assert_array_equal(outcomes.valid[time], ~ended)
        np.testing.assert_array_equal(outcomes.next_obs[time], obs)
        np.testing.assert_array_equal(outcomes.reward[time], reward)
        ended = terminated | truncated
        np.testing.assert_array_equal(outcomes.finished[time], ended)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_vectors_masks_and_last_numbers_arrive(mode):
    ppo = pj.PPO(SyncVectorEnv([Telling] * 4, autoreset_mode=mode), small(postprocess=lambda x: x))
    rollout = rollout_of(ppo)
    assert rollout.action.T.tolist() == [[1, 0] * 4] * 4
    assert rollout.info["is_success"].T.tolist() == [[0, 0, 0, 4] * 2] * 4


def test_members_share_a_vector_or_take_turns_with_it():
    envs, how = SyncVectorEnv([CARTPOLE] * 4), tiny(2, eval_episodes=4, num_envs=2)
    assert plan(envs, {}).members[0].config.num_envs == 4
    # Two members at once, and then one: each meets what it would meet in simulators of its own.
    shared, apart = (pj.run(env, **how) for env in (envs, CARTPOLE))
    assert_same(shared.metrics.episode_return.values, apart.metrics.episode_return.values)
    assert shared.summary.eval_return.tolist() == apart.summary.eval_return.tolist()
    assert not envs.closed


def test_a_vector_that_is_too_small_is_refused_before_compiling():
    envs = SyncVectorEnv([Counter] * 4)
    with pytest.raises(pj.UsageError, match="has 4 simulators, but 8 are needed"):
        pj.PPO(envs, small(num_envs=8))
    ppo = pj.PPO(envs, small())
    with pytest.raises(pj.UsageError, match="has 4 simulators, but 8 are needed"):
        jax.eval_shape(jax.vmap(ppo.init), jax.random.split(KEY))
    assert pj.PPO(envs).config.num_envs == 4


def test_ale_plays_as_it_does_alone_and_its_episodes_are_whole_games():
    actions = np.ones((130, 2), int)
    ours = play("ale/breakout", actions)
    lives, ended = ours[2].info["lives"][:, 0], ours[2].terminated[:, 0]
    assert set(lives) == {0, 1, 2, 3, 4, 5} and ended.tolist() == (lives == 0).tolist()
    alone = partial(AtariVectorEnv, "breakout", 1, reward_clipping=False)
    assert_same_play(ours, actions, seeded(lambda: OneRow(alone())))


def test_envpool_plays_as_it_does_alone():
    def alone(seed):
        env = OneRow(envpool.make_gymnasium("CartPole-v1", seed=seed, max_episode_steps=12))
        return env, env.reset()[0]

    ours = play(pj.make("envpool/CartPole-v1", max_episode_steps=12), PUSHES)
    assert ours[2].valid.all() and ours[2].terminated.any() and ours[2].truncated.any()
    assert_same_play(ours, PUSHES, alone)
    given = play(envpool.make_gymnasium("CartPole-v1", num_envs=2, max_episode_steps=12), PUSHES)
    assert given[2].terminated[:, 0].any() and given[2].truncated[:, 1].any()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ale/Pong", {}, "Did you mean 'pong'"),
        ("ale/pong", {"episodic_life": True}, "single lives"),
        ("ale/pong", {"frame_skip": 2}, "Did you mean 'frameskip'"),
        ("envpool/CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("envpool/CartPole-v1", {"seed": 1}, "the trainer sets it"),
        ("envpool/CartPole-v1", {"colour": 1}, "Can't build"),
    ],
)
def test_a_wrong_name_or_option_is_explained(name, options, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.make(name, **options)


def test_the_atari_preset_trains_and_is_filmed():
    how = {"num_envs": 2, "rollout_steps": 4, "total_steps": 8, "epochs": 1, "minibatches": 1}
    run = pj.run("atari", **how, hidden=[8], eval_episodes=2, eval_max_steps=3)
    assert run.summary.eval_return.tolist() == [0]
    shapes = [x.shape for x in jax.tree.leaves(run.policy().params)]
    assert {(8, 8, 4, 32), (4, 4, 32, 64), (3, 3, 64, 64), (3136, 8)} <= set(shapes)
    assert film("ale/pong", settings={"encoder": "flatten"}, steps=3).steps == 3


def test_the_atari_extension_clips_rewards_and_ends_learning_at_each_life():
    column = lambda *values: jnp.array(values)[:, None]  # noqa: E731
    rollout = pj.Rollout(*[None] * 14).replace(
        reward=column(7.0, 0, -3, 0, 1),
        first=column(False, False, False, False, True),
        terminated=column(*[False] * 5),
        truncated=column(False, False, False, True, False),
        info={"lives": column(4.0, 4, 3, 4, 3)},
    )
    state, after, _ = Atari().on_rollout({"rows": jnp.array([5.0])}, rollout, None)
    assert after.reward.ravel().tolist() == [1, 0, -1, 0, 1]
    assert after.terminated.ravel().tolist() == [True, False, True, False, False]
    assert state["rows"].tolist() == [3]


@pytest.mark.parametrize(("size", "stride"), [(8, 4), (3, 1)])
def test_the_cpus_wide_convolution_and_its_gradient_equal_the_plain_one(size, stride):
    x, kernel = (jax.random.normal(KEY, s) for s in [(2, 3, 17, 14, 2), (2, size, size, 2, 5)])

    def on(platform):
        loss = lambda *inputs: jnp.sin(convolve_unpadded(*inputs, stride)).sum()  # noqa: E731
        with compiling_for(platform):
            return jax.jit(jax.vmap(jax.value_and_grad(loss, (0, 1))))(x, kernel)

    assert_same(on("cpu"), on(None), 1e-3)
