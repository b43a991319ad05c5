import json
from functools import partial

import jax
import numpy as np
import pytest
from helpers import KEY, ROOT, command, rollout_of, small

import purejaxppo as pj
from purejaxppo.environments.registry import adapt
from purejaxppo.runs import migrate


def test_mpe_episodes_are_truncated_at_their_true_final_observation():
    ppo = pj.PPO("jaxmarl/MPE_simple_spread_v3", small(rollout_steps=28, policy_of="shared"))
    rollout = rollout_of(ppo, policy="shared")
    assert np.flatnonzero(rollout.truncated[:, 0]).tolist() == [25]
    assert not rollout.terminated.any()
    position = np.s_[:, 2:4]
    assert np.abs(rollout.next_obs[25] - rollout.obs[25])[position].max() < 0.2
    assert np.abs(rollout.obs[26] - rollout.obs[25])[position].max() > 0.5


@pytest.mark.optimised
def test_speaker_and_listener_beat_random_play():
    run = pj.run(ROOT / "experiments/examples/speaker_listener.toml", seeds=1, total_steps=300_000)
    random_play = run.metrics["listener_0/episode_return"][0]
    assert run.summary["listener_0/eval_return"][0] > 0.6 * random_play  # both are negative


def test_legal_moves_and_the_world_state_become_the_mask_and_the_critics_part():
    ppo = pj.PPO("jaxmarl/HeuristicEnemySMAX", small(policy_of="shared"))
    assert "masks actions" in ppo.describe()
    assert "obs.critic" in ppo.describe()
    assert "shared/empty_masks" in jax.eval_shape(ppo.train, KEY)[1]


def test_dead_smax_units_stay_to_the_end():
    env = pj.make("jaxmarl/SMAX")
    (state, steps), _ = env.reset(KEY, None)
    state = state.replace(
        unit_alive=state.unit_alive.at[0].set(False), unit_health=state.unit_health.at[0].set(0)
    )
    _, outcome = env.step(KEY, (state, steps), dict.fromkeys(env.agents, 4), None)
    assert not outcome.terminated["ally_0"]


def test_a_smax_battle_that_is_won_on_its_last_step_terminates():
    env = pj.make("jaxmarl/HeuristicEnemySMAX", scenario="3m", max_steps=1)
    library, wait = env.unwrapped, dict.fromkeys(env.agents, 4)
    assert (len(env.agents), library.num_enemies) == (3, 3)
    (start, _), _ = env.reset(KEY, None)
    for enemy_health, is_won in (45.0, False), (0.0, True):
        health = start.state.unit_health.at[3:].set(enemy_health)
        state = start.replace(state=start.state.replace(step=1, unit_health=health))
        obs, _, rewards, dones, _ = library.step_env(KEY, state, wait)
        _, ours = env.step(KEY, (state, 1), wait, None)
        assert dones["__all__"]
        assert ours.terminated["ally_0"] == ours.info["won"]["ally_0"] == is_won
        assert ours.truncated or is_won
        assert ours.reward == rewards
        np.testing.assert_array_equal(ours.obs["ally_2"]["obs"], obs["ally_2"])


@pytest.mark.parametrize(("action", "is_real_end"), [(0, False), (2, True)])
def test_telling_on_the_riddles_last_day_terminates(action, is_real_end):
    env = pj.make("jaxmarl/switch_riddle")
    (state, _), _ = env.reset(KEY, None)
    last = env.unwrapped.max_steps - 1
    actions = dict.fromkeys(env.agents, action)
    _, result = env.step(KEY, (state.replace(step=last), last), actions, None)
    assert result.truncated
    assert result.terminated["agent_0"] == is_real_end


def test_overcooked_pays_as_the_library_does_plus_the_weighted_shaping():
    env = pj.make("jaxmarl/overcooked", layout="cramped_room", max_steps=8)
    library, step = jax.jit(env.unwrapped.step_env), jax.jit(env.step)
    state, _ = jax.jit(env.reset)(KEY, None)
    up, right, left, stay, interact = 0, 2, 3, 4, 5
    cook = env.agents[int(state[0].agent_pos[:, 0].argmin())]  # the one beside the left onions
    shaped = 0
    for i, move in enumerate([left, interact, right, up, interact, stay, stay, stay]):
        actions = dict.fromkeys(env.agents, stay) | {cook: move}
        obs, _, rewards, dones, info = library(KEY, state[0], actions)
        state, ours = step(KEY, state, actions, {"shaping": 0.5})
        assert ours.reward[cook] == rewards[cook] + 0.5 * info["shaped_reward"][cook]
        assert ours.info["sparse_reward"] == rewards
        assert ours.truncated == dones["__all__"] == (i == 7)
        assert not ours.terminated[cook]
        shaped += ours.reward[cook]
    np.testing.assert_array_equal(ours.obs[cook], obs[cook])
    assert shaped == 0.5 * 3  # for an onion in the pot
    assert env.default_params == {"shaping": 0}


@pytest.mark.parametrize("name", ["overcooked", "overcooked_v2"])
def test_a_kitchen_is_convolved_with_its_channels_last(name):
    ppo = pj.PPO(pj.make(f"jaxmarl/{name}", layout="asymm_advantages"), small())
    model = ppo.teams["agent_0"].model
    assert model.obs_space.shape[:2] == (5, 9)
    assert model.plan == {"": "cnn_channels_last"}
    stored = pj.PPO(
        ppo.env, small(**migrate.settings({"scaling": "by_type"}))
    )  # as runs of format 1 were built
    assert stored.teams["agent_0"].model.plan == {"": "cnn_channels_first"}
    with pytest.raises(pj.UsageError, match="Did you mean 'cramped_room'"):
        pj.make(f"jaxmarl/{name}", layout="cramped")


@pytest.mark.filterwarnings("ignore:MABrax is")
def test_mabrax_is_truncated_at_its_true_final_observation():
    assert "x_velocity" in pj.PPO("jaxmarl/hopper_3x1", small()).envs.info_types
    from jaxmarl.environments.mabrax.mabrax_env import MABraxEnv

    # brax's "fast" is a point that is pushed along a line, and compiles at once.
    split = {"agent_0": np.array([0])}
    options = {"agent_obs_mapping": split, "agent_action_mapping": split}
    build = partial(MABraxEnv, "fast", episode_length=2, **options)
    env, without_reset = adapt(build()), build(auto_reset=False)
    (state, start), push = env.reset(KEY, None), {"agent_0": np.ones(1)}
    _, theirs = without_reset.reset(KEY)
    for is_last in False, True:
        obs, theirs, rewards, dones, _ = without_reset.step_env(KEY, theirs, push)
        state, ours = env.step(KEY, state, push, None)
        assert (ours.terminated, ours.truncated, dones["__all__"]) == (False, is_last, is_last)
        assert ours.reward == rewards["agent_0"]
    assert ours.obs["agent_0"] == obs["agent_0"] != start["agent_0"]


@pytest.mark.parametrize("name", ["storm", "storm_2p", "storm_np", "coin_game", "jaxnav"])
def test_environments_with_other_conventions_fit_their_spaces(name):
    envs = pj.PPO(f"jaxmarl/{name}", small(policy_of="shared")).envs
    assert all(isinstance(agent, str) for agent in envs.agents)
    assert all(not entry.shape for entry in jax.tree.leaves(envs.info_types))


@pytest.mark.parametrize("name", ["LearnedPolicyEnemySMAX", "JaxRobotarium_rware"])
def test_an_environment_that_needs_more_says_what(name):
    with pytest.raises(pj.UsageError, match=r"'policy' and 'params'|requires the jaxrobotarium"):
        pj.make(f"jaxmarl/{name}")


def test_jaxmarls_notices_stay_out_of_the_json():
    done = command("train", "jaxmarl/MPE_simple_v3", "--total-steps", "1024", "--json")
    assert json.loads(done.stdout)["members"][0]["agent_0/eval_return"] < 0


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(pj.UsageError, match="Did you mean 'MPE_simple_spread_v3'"):
        pj.make("jaxmarl/MPE_simple_spread")
