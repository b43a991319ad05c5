from functools import partial

import jax
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces as gym
from helpers import KEY, record_of, small, tiny
from mpe2 import simple_speaker_listener_v4

import purejaxppo as pj
from purejaxppo.environments import episodes

SPEAKER = "pettingzoo/mpe/simple_speaker_listener_v4"


class Relay(pettingzoo.ParallelEnv):
    """Agent 0 is done after 2 steps, and 1 is out of time after 3. Each step allows one action."""

    metadata, possible_agents, render_mode = {"name": "relay"}, [0, 1], None

    def __init__(self, joins_late=False):
        self.joins_late = joins_late

    def observation_space(self, agent):
        return gym.Box(0.0, 9.0, (1,))

    def action_space(self, agent):
        return gym.Discrete(4)

    def state(self):
        return np.float32([10 * self.time, -1])

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, [0] if self.joins_late else [0, 1]
        return self.shown()

    def shown(self):
        obs = dict.fromkeys(self.agents, np.float32([self.time + 1]))
        mask = np.eye(4, dtype=np.int8)[self.time]
        return obs, {x: {"action_mask": mask, "number": x} for x in self.agents}

    def step(self, actions):
        assert actions == dict.fromkeys(self.agents, self.time)
        self.time += 1
        obs, infos = self.shown()
        ends = [{x: (x, self.time) == end for x in self.agents} for end in ((0, 2), (1, 3))]
        rewards = {x: 1.0 + x for x in self.agents}
        self.agents = [x for x in self.possible_agents if self.time < 2 + x]
        return obs, rewards, *ends, infos


def test_agents_leave_early_obey_their_masks_and_show_the_critic_the_state():
    ppo = pj.PPO(Relay, small(num_envs=2, rollout_steps=6, central_critic=True))
    record = jax.jit(lambda: record_of(ppo, ppo.init(KEY)))()
    decisions, feedback = jax.tree.map(lambda x: np.asarray(x)[:, 0], record)
    early, late = feedback["agent_0"], feedback["agent_1"]
    assert early.valid.tolist() == [True, True, False] * 2 and late.valid.all()
    assert early.reward.tolist() == [1, 1, 0] * 2 and late.reward.tolist() == [2] * 6
    assert early.terminated[1] and not early.truncated.any()
    assert late.truncated.tolist() == [False, False, True] * 2 and not late.terminated.any()
    assert decisions["agent_0"].obs.own["observed"].ravel().tolist() == [1, 2, 0] * 2
    assert decisions["agent_1"].obs.own["critic"][:, 0].tolist() == [0, 10, 20] * 2
    assert late.next_obs.own["observed"].ravel().tolist() == [2, 3, 4] * 2  # the true last one
    assert "critic" not in pj.PPO(Relay, small()).envs.obs_spaces["agent_0"]


def test_seeds_train_side_by_side_and_are_scored_by_agent():
    run = pj.run(Relay, **tiny(2, seeds=2, policy_of="shared", history=2, eval_episodes=3))
    assert run.summary["agent_0/eval_return"].tolist() == [2, 2]
    assert run.summary.eval_return.tolist() == [8, 8]
    assert run.summary["eval_info/number/sum"].tolist() == [0.5 + 0.5 + 1] * 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mpe/simple_speaker_listener_v4", {"max_cycles": 4}),
        ("butterfly/knights_archers_zombies_v11", {"spawn_delay": 2, "max_cycles": 300}),
        ("classic/rps_v2", {"max_cycles": 4}),
    ],
)
def test_an_episode_is_as_in_pettingzoo_itself(name, options):
    ppo = pj.PPO(pj.make(f"pettingzoo/{name}", **options), small(num_envs=1))
    envs, generator = ppo.envs, np.random.default_rng(0)
    step = jax.jit(lambda now, actions: episodes.step(envs, now, actions, KEY, None))
    restart = jax.jit(lambda now: episodes.restart(envs, now, None))
    now, own = episodes.begin(envs, KEY, None, 1), pettingzoo.make("parallel", name, **options)
    own.reset(seed=int(now.env_state[2]))
    while own.agents:
        actions = {a: generator.integers(own.action_space(a).n, size=1) for a in envs.agents}
        obs, rewards, terminated, *_ = own.step({a: actions[a][0] for a in own.agents})
        now, outcomes = step(now, actions)
        for agent, ours in jax.device_get(outcomes).items():
            assert ours.valid[0] == (agent in obs)
            if agent in obs:
                np.testing.assert_allclose(ours.next_obs[0], obs[agent], 1e-5)
                assert ours.reward[0] == pytest.approx(rewards[agent])
                assert ours.terminated[0] == terminated[agent]
        assert episodes.has_ended(now)[0] == (not own.agents)
        now = restart(now)
    envs.release_all()


def test_a_run_with_a_central_critic_is_filmed_and_acts_on_pettingzoos_own_observations(tmp_path):
    short = {"eval_env_options": {"max_cycles": 4}, "eval_episodes": 2}
    run = pj.run(SPEAKER, **tiny(1, seeds=1, central_critic=True, action_repeat=2, **short))
    assert run.video().steps == 2
    own = simple_speaker_listener_v4.parallel_env()
    obs, _ = own.reset(seed=0)
    actions, _ = run.policy().act(obs)
    exported = jax.export.deserialize(bytearray(run.export(tmp_path / "a.jax").read_bytes()))
    assert exported.call({agent: x[None] for agent, x in obs.items()}) == actions
    assert set(own.step(actions)[1]) == {"speaker_0", "listener_0"}


def test_an_environment_in_turns_is_converted_where_pettingzoo_can():
    pj.check_env(simple_speaker_listener_v4.env, steps=30)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("pettingzoo/classic/tictactoe_v3", "played in turns.*pgx/connect_four"),
        ("pettingzoo/sisl/pursuit_v99", "Did you mean 'sisl/pursuit-v6'"),
        (partial(pj.make, SPEAKER, size=3), "Can't build.*size"),
        (partial(Relay, joins_late=True), "1 joined during an episode"),
        (Relay(), "is one simulator, and 4 are needed"),
    ],
)
def test_what_cant_work_is_refused(env, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.PPO(env, small())
