import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import (
    KEY,
    ROOT,
    AsAgents,
    Clock,
    Noise,
    assert_same,
    differ,
    exact_jit,
    rollout_of,
    small,
)

import purejaxppo as pj
from envs.probe_action import ActionProbe
from envs.referential_game import ReferentialGame

THREE = AsAgents(a=Noise(), b=Noise(), c=Noise())


def test_one_agent_run_as_multi_agent_equals_the_single_agent_run():
    env = pj.make("CartPole-v1")
    single, metrics = exact_jit(pj.PPO(env, small(5)).train)(KEY)
    multi, named = exact_jit(pj.PPO(AsAgents(solo=env), small(5)).train)(KEY)
    assert_same(single, multi)
    assert_same(metrics, named)
    assert set(named) == {f"solo/{name}" for name in metrics}


@pytest.mark.parametrize(
    ("policy_of", "rows"),
    [
        ("separate", {"a": 4, "b": 4, "c": 4}),
        ("shared", {"shared": 12}),
        ({"a": "x", "b": "y", "c": "x"}, {"x": 8, "y": 4}),
        (lambda agent: "first" if agent == "a" else "rest", {"first": 4, "rest": 8}),
    ],
)
def test_agents_are_assigned_to_policies(policy_of, rows):
    state, metrics = jax.eval_shape(pj.PPO(THREE, small(policy_of=policy_of)).train, KEY)
    assert {name: len(x) for name, x in state.discounted_returns.items()} == rows
    assert {name.split("/")[0] for name in metrics} == set(rows)


def test_each_policy_has_its_own_weights_and_settings():
    own = {"a": {"lr": 0.0}, "b": {"hidden": [3], "objective": "clip_kl"}, "c": {"frozen": True}}
    ppo = pj.PPO(THREE, small(policies=own, anneal_lr=False))
    before, (after, metrics) = ppo.init(KEY).learners, ppo.train(KEY, pj.Hyper(lr=0.5))
    assert differ(before["a"].params, before["c"].params)
    assert_same(before["a"].params, after.learners["a"].params)
    assert differ(before["b"].params, after.learners["b"].params)
    assert_same(before["c"], after.learners["c"])
    assert before["b"].params["actor_0"]["bias"].shape == (3,)
    assert (metrics["a/lr"][0], metrics["b/lr"][0]) == (0, 0.5)
    assert [name for name in metrics if "kl_coef" in name] == ["b/kl_coef"]
    assert "c/episode_return" in metrics


def test_a_sweep_over_one_policys_number_compiles_once(compilations):
    ppo = pj.PPO(AsAgents(a=Noise(), b=Noise()), small(1, policies={"b": {"lr": 0.5}}))
    run = pj.run(ppo, sweep={"policies.a.lr": [0.125, 0.25]})
    assert run.metrics["a/lr"].tolist() == run.metrics["policies.a.lr"].tolist() == [0.125, 0.25]
    assert run.metrics["b/lr"].tolist() == [0.5, 0.5]
    assert sum("advance" in each["fun_name"] for each in compilations) == 1


def test_unlike_agents_each_learn_their_own_task():
    env = AsAgents(a=ActionProbe(), b=ActionProbe(), c=ActionProbe(continuous=True))
    ppo = pj.PPO(env, small(150, num_envs=16, policy_of={"a": "ab", "b": "ab", "c": "c"}))
    state, _ = ppo.train(KEY, pj.Hyper(lr=0.02))
    joint = ppo.policy(state)
    actions, _ = joint.act({"a": 0, "b": 1, "c": 1})
    assert (actions["a"], actions["b"], actions["c"]) == (0, 1, pytest.approx(130, abs=1.5))
    assert joint["ab"].act(1)[0] == 1
    by_agent = ppo.evaluate(state, KEY, episodes=8, by_agent=True)
    assert not by_agent["a"].any()
    np.testing.assert_allclose(ppo.evaluate(state, KEY, episodes=8), sum(by_agent.values()))


def test_an_agent_that_has_left_earns_and_teaches_nothing():
    env = AsAgents(stays=Clock(max_steps=4), leaves=Clock(ends_at=2, breaks_at=3, reward=5.0))
    ppo = pj.PPO(env, small(central_critic=True))
    assert rollout_of(ppo, policy="leaves").valid[:, 0].tolist() == [1, 1, 0, 0, 1, 1, 0, 0]
    state, metrics = ppo.train(KEY)
    last = {name: values[-1] for name, values in metrics.items()}
    assert (last["leaves/episode_return"], last["leaves/episode_length"]) == (10, 2)
    assert (last["stays/episode_return"], last["stays/episode_length"]) == (4, 4)
    assert state.learners["leaves"].obs_stats.actor.mean == 0.5
    assert not any(metrics[name].any() for name in metrics if "discarded" in name or "nonf" in name)


@pytest.mark.parametrize("central", [False, True])
def test_only_a_central_critic_sees_the_other_agent(central):
    agent = Noise(Box(0, 1, (2,)), Box(-1.0, 1.0, ()))
    ppo = pj.PPO(AsAgents(a=agent, b=agent), small(central_critic=central))
    joint = ppo.policy(ppo.init(KEY))
    one, other = ({"a": np.ones(2), "b": np.full(2, x)} for x in (0.1, 0.9))
    assert joint.act(one)[0]["a"] == joint.act(other)[0]["a"] == joint["a"].act(np.ones(2))[0]
    assert (joint.value(one)["a"] != joint.value(other)["a"]) == central


def test_a_central_critic_bootstraps_without_those_who_have_left():
    env = AsAgents(stays=Clock(max_steps=4), leaves=Clock(ends_at=2, breaks_at=4))
    ppo = pj.PPO(env, small(central_critic=True))
    state = ppo.init(KEY)
    alone = ppo.policy(state).value({"stays": np.full(1, 4.0)})["stays"]
    assert rollout_of(ppo, state, "stays").next_value[3, 0] == pytest.approx(float(alone), abs=1e-6)


def test_a_new_hyper_in_the_state_keeps_each_policys_own_numbers(compilations):
    ppo = pj.PPO(AsAgents(a=Clock()), small(policies={"a": {"lr": 0.25}}, anneal_lr=False))
    state, _ = ppo.step(ppo.init(KEY))
    compilations.clear()
    for hyper in (pj.Hyper(gamma=0.9), state.hyper.replace(gamma=0.9)):
        assert np.asarray(ppo.step(state.replace(hyper=hyper))[1]["a/lr"]) == 0.25
    assert not compilations


def test_everything_works_together_under_vmap():
    seen = Dict(
        image=Box(0, 255, (6, 6, 1), np.uint8), critic=Discrete(3), action_mask=MultiBinary(5)
    )
    rich = Noise(seen, Tuple([MultiDiscrete([2, 3]), Box(0.0, 1.0, (2,))]))
    config = small(
        policy_of={"a": "ab", "b": "ab", "c": "c"}, central_critic=True,
        policies={"ab": {"memory": "lstm", "window": 3, "memory_size": 4}},
    )  # fmt: skip
    ppo = pj.PPO(AsAgents(a=rich, b=rich, c=Noise()), config)

    def train(key, lr):
        return ppo.train(key, pj.Hyper(policies={"ab": {"lr": lr}}))[1]

    metrics = jax.vmap(train)(jax.random.split(KEY, 2), jnp.array([0.0, 0.05]))
    assert np.abs(metrics["ab/approx_kl"][0]).max() < 1e-7 < metrics["ab/approx_kl"][1].min()
    assert all(np.isfinite(x).all() for x in metrics.values())
    assert not metrics["ab/discarded"].any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy_of": "shared"}, "a and b can't share the policy 'shared'"),
        ({"policy_of": "independent"}, "separate, shared"),
        ({"policy_of": {"a": "x"}}, "no policy for b"),
        ({"policy_of": {"a": "x", "b": "y", "z": "x"}}, "Unknown agent"),
        ({"policies": {"z": {"lr": 1}}}, "Unknown policy"),
        ({"policies": {"a": {"num_envs": 1}}}, "same for all policies"),
        ({"policies": {"a": {"lr": -1}}}, r"policies\.a\.lr = -1"),
    ],
)
def test_a_wrong_assignment_is_explained(settings, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.PPO(AsAgents(a=Noise(), b=Noise(Discrete(2))), small(**settings))


def test_the_referential_game_tells_the_receiver_nothing_but_the_message():
    game = ReferentialGame()
    full_size = Tuple([Box(0, 1, (2, 3, 32, 32)), MultiDiscrete([10] * 20), Discrete(3)])
    assert game.observation_space == {"sender": full_size, "receiver": full_size}
    state, _ = game.reset(KEY, None)
    action = {"sender": jnp.arange(20) % 10, "receiver": state.target}
    spoken, heard = game.step(KEY, state, action, None)
    _, swapped = game.step(KEY, state._replace(target=1 - state.target), action, None)
    assert_same(heard.obs["receiver"], swapped.obs["receiver"])
    np.testing.assert_array_equal(heard.obs["sender"][0][0], heard.obs["receiver"][0][state.target])
    assert (heard.reward, game.step(KEY, spoken, action, None)[1].reward) == (0, 1)


@pytest.mark.optimised
def test_two_policies_invent_a_language_in_a_small_referential_game():
    smaller = {"seeds": 3, "total_steps": 100_000, "env_options": {"side": 16, "words": 4}}
    run = pj.run(ROOT / "experiments/examples/referential_game.toml", **smaller)
    right = run.evaluate(episodes=2048)["receiver/eval_return"]
    # Chance is 0.5 ± 0.01. Some seeds settle on just two messages, which give at most 0.765.
    assert right.min() >= 0.6
    assert right.max() >= 0.75
