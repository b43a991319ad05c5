import random
import shutil
import signal
from functools import partial
from unittest.mock import Mock

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from helpers import KEY, ROOT, Clock, assert_same, member, rollout_of, small, tiny
from host_envs import Counter, assert_same_play, counting_instances, play, seeded

import purejaxppo as pj
from purejaxppo.environments.host.pool import Pool
from purejaxppo.experiment.plan import plan
from purejaxppo.trainer import host_evaluation


class Strict(gymnasium.Env):
    """Counts its steps, and accepts only actions from its space."""

    observation_space = spaces.Dict(
        time=spaces.Box(0, 9, (1,), np.float64), coin=spaces.Discrete(2)
    )
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Box(-0.1, 0.1, (2,))])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._obs(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        return self._obs(), float(action[0]), False, self.time == 3, {}

    def _obs(self):
        return {"time": np.array([self.time], float), "coin": int(self.np_random.integers(2))}


def test_no_dummy_step_is_inserted_and_the_final_observation_is_kept():
    rollout = rollout_of(pj.PPO(Strict, small()))
    assert rollout.obs["time"][:, 0, 0].tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
    assert rollout.next_obs["time"][:, 0, 0].tolist() == [1, 2, 3, 1, 2, 3, 1, 2]
    assert rollout.truncated[:, 0].tolist() == [0, 0, 1, 0, 0, 1, 0, 0]
    np.testing.assert_array_equal(rollout.reward, rollout.action[0])


def test_members_that_share_a_seed_each_get_their_own_simulators():
    ppo = pj.PPO("gymnasium/CartPole-v1", small(3))
    train = jax.jit(lambda lr: ppo.train(KEY, pj.Hyper(lr=lr))[1])
    together = jax.vmap(train)(jnp.array([0.0, 0.01]))
    assert_same(member(together, 1), train(0.01), 1e-3)
    state, keys = ppo.init(KEY), jax.random.split(KEY, 2)
    assert jax.vmap(lambda key: ppo.evaluate(state, key, episodes=3))(keys).shape == (2, 3)


def test_an_old_state_cant_rewind_the_simulator():
    ppo = pj.PPO(Strict, small())
    older, _ = ppo.step(ppo.init(KEY))
    jax.block_until_ready(ppo.step(older))
    with pytest.raises(pj.UsageError, match="can't be rewound"):
        jax.block_until_ready(ppo.step(older))


@pytest.mark.optimised
def test_gymnasiums_own_cartpole_is_solved():
    run = pj.run(ROOT / "experiments/examples/gymnasium_cartpole.toml", seeds=1)
    assert run.summary.eval_return[0] >= 475


def test_an_unknown_id_is_explained():
    with pytest.raises(pj.UsageError, match="Did you mean: `CartPole`"):
        pj.make("gymnasium/CartPol-v1")


def test_hopper_plays_as_it_does_alone():
    options = {"max_episode_steps": 20}
    actions = np.stack([np.zeros((45, 3), "f4"), -np.ones((45, 3), "f4")], 1)
    ours = play(pj.make("gymnasium/Hopper-v5", **options), actions)
    assert ours[2].terminated.any() and ours[2].truncated.any() and "x_velocity" in ours[2].info
    assert_same_play(ours, actions, seeded(partial(gymnasium.make, "Hopper-v5", **options)))


def test_all_members_step_in_one_callback_and_evaluation_opens_no_more_than_training(monkeypatch):
    members, step = [], Pool.step
    monkeypatch.setattr(Pool, "step", lambda *x: members.append(len(x[1])) or step(*x))
    monkeypatch.setattr(Pool, "restart", None)
    env = counting_instances()
    pj.run(env, **tiny(2, seeds=6, eval_episodes=50))
    assert set(members) == {6}
    assert (env.most, env.open) == (24, 0)


def on_the_moon():
    env = gymnasium.make("Hopper-v5")
    env.unwrapped.model.opt.gravity[2] = -1.6
    return env


@pytest.mark.parametrize("is_instance", [True, False])
def test_edited_physics_is_kept(is_instance):
    actions = np.zeros((10, 1 if is_instance else 2, 3), "f4")
    ours = play(on_the_moon() if is_instance else on_the_moon, actions)
    assert_same_play(ours, actions, seeded(on_the_moon))


def test_an_instance_is_one_simulator():
    env = Counter()
    env.step = Mock(wraps=env.step)
    with pytest.raises(pj.UsageError, match="one simulator, and 4 are needed"):
        pj.PPO(env, small())
    assert plan(env, {}).members[0].config.num_envs == pj.PPO(env).config.num_envs == 1
    rollout = rollout_of(pj.PPO(env, small(num_envs=1, rollout_steps=4)))
    assert rollout.next_obs[0].tolist() == [[1]] and env.step.call_count >= 4


class Dice(Counter):
    observation_space = spaces.Box(0, 1, (6,))

    def __init__(self):
        self.rng, self.helpers = np.random.default_rng(), {"old": [np.random.RandomState()]}
        self.python = random.Random()

    def reset(self, seed=None, options=None):
        return super().reset()

    def observe(self):
        sources = self.rng, self.helpers["old"][0], self.python, np.random, random, self.np_random
        return np.array([each.random() for each in sources], np.float32)


def test_random_state_of_its_own_differs_between_copies_and_follows_the_seed():
    before = np.random.get_state()[1].tolist(), random.getstate()
    first, second = (play(Dice, np.zeros((6, 3), int))[2].next_obs for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert len(np.unique(first)) == first.size
    assert before == (np.random.get_state()[1].tolist(), random.getstate())


def test_a_wrapper_that_normalises_is_refused():
    with pytest.raises(pj.UsageError, match=r"NormalizeObservation .* wouldn't agree"):
        pj.PPO(gymnasium.wrappers.NormalizeObservation(Counter()))


class Choosy(Counter):
    def action_masks(self):
        return [self.time % 2, 1 - self.time % 2, False]


def test_no_illegal_action_is_taken():
    assert rollout_of(pj.PPO(Choosy, small())).action.T.tolist() == [[1, 0] * 4] * 4
    [name] = [name for name in gymnasium.registry if name.startswith("Taxi-")]
    ppo, taxi = pj.PPO(f"gymnasium/{name}", small(rollout_steps=64)), gymnasium.make(name).unwrapped
    rollout = rollout_of(ppo)
    pairs = zip(rollout.obs["observed"].ravel(), rollout.action.ravel(), strict=True)
    assert all(taxi.action_mask(obs)[action] for obs, action in pairs)
    policy = ppo.policy(ppo.init(KEY))
    assert policy.act({"observed": 7, "action_mask": np.arange(6) == 4})[0] == 4
    with pytest.raises(pj.UsageError, match="trained with masks"):
        policy.act(7)


def test_a_run_that_was_stored_before_masks_and_info_were_read_opens_and_resumes(tmp_path):
    run = pj.load(shutil.copytree(ROOT / "tests/stored/format-1/taxi", tmp_path / "run"))
    assert run.policy().value({"observed": 314, "action_mask": np.ones(6, bool)}) == pytest.approx(
        -0.3559477
    )  # as its release answered
    metrics = pj.resume(run.path, total_steps=48).metrics
    assert metrics.step.tolist() == [16, 32, 48] and metrics["info/prob"].count() == 1


class Chatty(Counter):
    """Its reward has shape (1,)."""

    def step(self, action):
        obs, _, *rest = super().step(0)
        return obs, np.ones(1), *rest

    def info(self, has_ended):
        always = {"path": np.zeros(self.time), "text": "hello", "terms": {"time": self.time}}
        return always | ({"is_success": True} if has_ended else {})


def test_its_own_numbers_arrive_whatever_else_info_holds():
    outcomes = play(Chatty, np.zeros((4, 2), int))[2]
    numbers = {name: x[:, 0].tolist() for name, x in outcomes.info.items()}
    assert numbers == {"is_success": [0, 0, 0, 1], "terms/time": [1, 2, 3, 4]}
    assert outcomes.episode_return[-1].tolist() == [4, 4]


def test_a_jax_environments_reward_may_have_that_shape_too():
    env = Clock(reward=jnp.full(1, 2.0))
    assert rollout_of(pj.PPO(env, small())).reward.tolist() == [[2] * 4] * 8


def test_a_number_that_the_trial_missed_gets_a_warning():
    class Shy(Counter):
        episodes = 0

        def info(self, has_ended):
            self.episodes += has_ended
            return {"bonus": 1.0} if self.episodes > 1 else {}

    with pytest.warns(RuntimeWarning, match="bonus in info isn't logged"):
        play(Shy, np.full((3, 2), 2))


def test_a_simulator_that_allows_one_instance_gets_one():
    env = counting_instances(Chatty)
    run = pj.run(env, **tiny(1, seeds=1, num_envs=1, eval_episodes=3))
    assert (env.most, env.open) == (1, 0)
    assert run.summary["eval_info/terms/time/sum"].tolist() == [10]


def test_evaluation_on_the_way_drops_no_episode_of_a_lone_simulator(single_steps):
    settings = tiny(1, seeds=1, num_envs=1, rollout_steps=6, eval_episodes=3)
    plain, evaluated = pj.run(Chatty, **settings), pj.run(Chatty, **settings, eval_every=1)
    assert evaluated.metrics.drop(columns=evaluated.metrics.filter(like="eval_")).equals(
        plain.metrics
    )

    one = Chatty()
    for env, more in (lambda: one, {}), (one, {"eval_env": one}):
        with pytest.raises(pj.UsageError, match="would take training's only simulators"):
            pj.run(env, **settings, eval_every=1, **more)


def test_evaluation_leaves_trainings_episodes_alone():
    ppo = pj.PPO(Counter, small(rollout_steps=3))
    undisturbed = ppo.step(ppo.step(ppo.init(KEY))[0])[1]
    state, _ = ppo.step(ppo.init(KEY))
    returns = ppo.evaluate(state, KEY, episodes=50, greedy=False)
    assert returns.shape == (50,) and len(set(returns[::4].tolist())) > 1
    assert_same(ppo.step(state)[1], undisturbed)


def test_an_episode_that_gives_nan_is_restarted():
    class Unstable(Counter):
        def observe(self):
            return super().observe() * (np.nan if self.time == 2 else 1)

    _, _, outcomes, following = play(Unstable, np.zeros((4, 2), int))
    assert outcomes.broken[:, 0].tolist() == [False, True] * 2
    assert following[:, 0, 0].tolist() == [1, 0] * 2


def test_evaluation_without_a_time_limit_is_bounded_and_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(host_evaluation, "LONGEST_EPISODE", 20)
    monkeypatch.setattr(host_evaluation, "_QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    ppo = pj.PPO("gymnasium/CliffWalking-v1", small())
    assert ppo.evaluate(ppo.init(KEY), KEY, episodes=8).min() >= 20 * -100  # the cliff's cost
    assert "of 8 episodes" in capsys.readouterr().err


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_ctrl_c_and_a_simulators_error_arrive_as_themselves(error, ctrl_c_is_heeded):
    class Failing(Counter):
        is_armed = False

        def step(self, action):
            if Failing.is_armed:
                signal.raise_signal(signal.SIGINT) if error is KeyboardInterrupt else 1 / 0
            return super().step(action)

    ppo = pj.PPO(Failing, small())
    Failing.is_armed = True
    with pytest.raises(error):
        ppo.evaluate(ppo.init(KEY), KEY)


@pytest.mark.parametrize("build", [partial(gymnasium.make, "FrozenLake-v1"), Strict])
def test_an_action_belongs_to_its_space(build):
    env, ppo = build(), pj.PPO(build, small())
    action, _ = ppo.policy(ppo.init(KEY)).act(env.reset(seed=0)[0])
    assert env.action_space.contains(action)
    env.step(action)
