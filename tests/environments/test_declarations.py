"""What an environment gives is checked against what it declares, and is obeyed or refused."""

import envpool
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import KEY, Clock, small, tiny
from host_envs import Counter

import purejaxppo as pj
from envs.nim import Nim
from purejaxppo.environments.vector import strongly_typed

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class Bits(Counter):
    action_space = spaces.MultiBinary(3)

    def action_masks(self):
        return np.array([True, False, True])


class LateMask(Counter):
    def info(self, has_ended):
        return {"action_mask": np.array([1, 1, 0])} if self.time else {}


class MaskInInfo(Clock):
    def step(self, key, time, action, params):
        time, result = super().step(key, time, action, params)
        return time, result._replace(info={"action_mask": jnp.ones(2)})


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Bits, r"3 flags.*shape \(6,\)"),
        (lambda: SyncVectorEnv([Bits] * 4), r"3 flags.*shape \(6,\)"),
        (LateMask, "reset's has none"),
        (lambda: SyncVectorEnv([LateMask] * 4), "reset's has none"),
        (MaskInInfo(), "nothing would obey"),
    ],
)
def test_a_mask_that_cant_be_obeyed_is_refused(env, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.PPO(env, small())


def test_a_mask_beside_box_actions_is_obeyed_and_a_policy_needs_it():
    class Mixed(Counter):
        action_space = spaces.Dict(push=spaces.Box(-1, 1, (2,)), tool=spaces.Discrete(3))

        def action_masks(self):
            return np.array([False, True, False])

        def step(self, action):
            return super().step(action["tool"])

    ppo = pj.PPO(Mixed, small())
    state, metrics = ppo.train(KEY)
    assert metrics["episode_return"].tolist() == [4, 4]
    with pytest.raises(pj.UsageError, match="trained with masks"):
        ppo.policy(state).act(np.zeros(1))


class Restarting(gymnasium.vector.VectorEnv):
    """Restarts within the step that ends an episode, after three steps that each pay 1."""

    num_envs, single_observation_space = 4, spaces.Box(0, 9, (1,))
    single_action_space = spaces.Discrete(2)

    def __init__(self, mode=AutoresetMode.SAME_STEP, truncates=False, final=False):
        self.metadata, self.truncates, self.final = {"autoreset_mode": mode}, truncates, final

    def reset(self, seed=None, options=None):
        self.time = np.zeros(4)
        return self.time[:, None], {}

    def step(self, actions):
        ends = self.time == 2
        self.time = (self.time + 1) % 3
        info = {"final_obs": np.full((4, 1), 3.0)} if self.final and ends.any() else {}
        return (
            self.time[:, None],
            np.ones(4),
            ends & (not self.truncates),
            ends & self.truncates,
            info,
        )


def test_a_vector_that_restarts_at_once_needs_no_final_obs_for_terminations():
    assert pj.PPO(Restarting(), small()).train(KEY)[1]["episode_return"].tolist() == [3, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"truncates": True}, "truncated, but info has no final_obs"),
        ({"mode": AutoresetMode.NEXT_STEP, "final": True}, "NEXT_STEP, but it gives a final"),
        ({"mode": AutoresetMode.NEXT_STEP}, "NEXT_STEP, but it pays"),
    ],
)
def test_a_vectors_mode_is_checked_against_what_arrives(options, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.run(Restarting(**options), **tiny(2, seeds=1))


@pytest.mark.parametrize("shift", [1, -1])
@pytest.mark.parametrize("use", [pj.check_env, pj.PPO])
def test_a_player_outside_the_game_is_refused(use, shift):
    class Shifted(Nim):
        def to_move(self, state):
            return state[1] + shift

    with pytest.raises(pj.UsageError, match=f"to_move gave {2 if shift > 0 else -1}.*from 0 to 1"):
        use(Shifted())


def test_a_float64_box_gets_actions_within_it():
    class Narrow(Counter):
        action_space = spaces.Box(np.array([-0.3, 0.1]), np.array([0.3, 0.1]), dtype=np.float64)

        def step(self, action):
            assert action in self.action_space
            return super().step(abs(action[0]) > 0.2999)

    ppo = pj.PPO(Narrow, small(initial_std=100.0))
    state, metrics = ppo.train(KEY)
    assert metrics["episode_return"].min() > 3.5
    assert ppo.policy(state).act(np.zeros(1), key=KEY)[0] in Narrow.action_space


def test_a_games_sum_covers_every_players_moves():
    class Counted(Nim):
        def reset(self, key, params):
            return (jnp.array(12), jnp.array(0)), self._observe(jnp.array(12))

        def step(self, key, state, taken, params):
            state, result = super().step(key, state, taken, params)
            return state, result._replace(info={"taken": taken, "heap": {"left": state[0]}})

    ppo = pj.PPO(Counted(), small())
    state = ppo.init(KEY)
    assert set(ppo.evaluate(state, KEY, greedy=False, metric="info/taken/sum").tolist()) == {12}
    assert set(ppo.evaluate(state, KEY, greedy=False, metric="info/heap/left").tolist()) == {0}


def test_a_sum_covers_the_steps_that_brax_repeats():
    from brax.envs import base
    from brax.envs.wrappers.training import EpisodeWrapper

    class Ticking(base.Env):
        action_size, observation_size, backend = 1, 1, "none"

        def reset(self, rng):
            return base.State(None, jnp.zeros(1), 0.0, jnp.float32(0), {"time": jnp.float32(0)})

        def step(self, state, action):
            return state.replace(reward=1.0, metrics={"time": state.metrics["time"] + 1})

    _, metrics = pj.PPO(EpisodeWrapper(Ticking(), 6, action_repeat=3), small(1)).train(KEY)
    found = [metrics[name][0] for name in ("episode_length", "info/time", "info/time/sum")]
    assert found == [2, 6, 21]


class Lock(Counter):
    """Tells of success only once it has taken 16 steps, which is later than the trial."""

    steps = 0

    def step(self, action):
        self.steps += 1
        return super().step(0)

    def info(self, has_ended):
        return {"is_success": True} if has_ended and self.steps > 16 else {}


@pytest.mark.parametrize("build", [Lock, lambda: SyncVectorEnv([Lock] * 4)])
def test_a_number_that_the_trial_missed_is_logged(build, single_steps):
    run = pj.run(build, **tiny(4, seeds=1, eval_episodes=32))
    assert run.metrics["info/is_success"].fillna(0).tolist() == [0, 0, 1, 1]
    assert run.summary["eval_info/is_success"].tolist() == [0.5]
    assert not [name for name in (*run.metrics, *run.summary) if "spare" in name]


def test_such_a_number_can_rank_the_members():
    run = pj.run(Lock, rank_by="info/is_success", **tiny(1, seeds=1, eval_episodes=32))
    assert run.summary["eval_info/is_success"].tolist() == [0.5]


@pytest.mark.parametrize("has_passthrough", [True, False])
def test_a_wrapper_around_brax_takes_a_randomiser_in_braxs_form(has_passthrough):
    class Wrapper:
        def __init__(self, env):
            self.inner = env
            if not has_passthrough:
                names = "observation_space action_space default_params max_steps reset step"
                vars(self).update({name: getattr(env, name) for name in names.split()})

    if has_passthrough:
        Wrapper.__getattr__ = lambda self, name: getattr(self.inner, name)

    def heavier(sys, rng):
        masses = jax.vmap(lambda key: sys.link.inertia.mass * (2 + jax.random.uniform(key)))(rng)
        axes = jax.tree.map(lambda _: None, sys).tree_replace({"link.inertia.mass": 0})
        return sys.tree_replace({"link.inertia.mass": masses}), axes

    env = pj.make("brax/inverted_pendulum")
    envs = pj.PPO(Wrapper(env), small(randomize=heavier)).envs
    leaves, _ = envs.reset(KEY, strongly_typed(env.default_params), 4)
    factors = envs.unpacked(leaves, 4)[0].pipeline_state.mass[:, 0] / env.model.link.inertia.mass[0]
    assert len(set(factors.tolist())) == 4
    assert ((factors > 2) & (factors < 3)).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lambda: wrappers.NormalizeObservation(Counter()), "Drop it: normalize_obs"),
        (lambda: wrappers.vector.NormalizeReward(SyncVectorEnv([Counter] * 4)), "normalize_reward"),
        (lambda: AsyncVectorEnv([lambda: wrappers.NormalizeReward(Counter())]), "normalize_reward"),
        (lambda: envpool.make_gymnasium("Pong-v5", reward_clip=True), "reward_clip, returns"),
        (lambda: pj.make("envpool/Pong-v5", episodic_life=True), "episodic_life, returns"),
        (lambda: pj.make("ale/pong", reward_clipping=True), "reward_clipping=True, returns"),
        (lambda: lambda: AtariVectorEnv("pong", 1), "reward_clipping=True, returns"),
        (lambda: AtariVectorEnv("pong", 1), "doesn't show whether it clips"),
        (
            lambda: lambda: wrappers.ClipReward(gymnasium.make("ale_py:ALE/Pong-v5"), -1, 1),
            "ClipReward",
        ),
    ],
)
def test_what_would_give_a_false_policy_or_score_is_refused(build, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.PPO(build())


def test_evaluation_doesnt_take_trainings_only_simulators():
    with pytest.raises(pj.UsageError, match="Pass a function"):
        pj.run(SyncVectorEnv([Counter] * 4), **tiny(2, seeds=1, eval_every=1))
