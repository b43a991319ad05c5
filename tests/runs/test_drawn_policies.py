"""Policies of drawn kinds act alike when they are saved and loaded, or exported.

To try other draws, set DRAWN_POLICIES to a range of seeds, as in `100:200`.
"""

import json
import os
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces as gym
from helpers import KEY, AsAgents, Noise, assert_same

import purejaxppo as pj
from purejaxppo.config import ACTIVATIONS, DISTRIBUTIONS, MEMORIES
from purejaxppo.core.normalisers import Moments
from purejaxppo.environments import spaces
from purejaxppo.runs.export import export_policy

SEEDS = range(*map(int, os.environ.get("DRAWN_POLICIES", "0:12").split(":")))
ALGORITHMS = {"ppo": pj.PPO, "pqn": pj.PQN, "sac": pj.SAC}
STEPS = 6
OBSERVATIONS = [
    gym.Box(-2.0, 5.0, (3,)),
    gym.Box(-np.inf, np.inf, (2, 2), np.float64),
    gym.Box(90.0, 110.0, ()),
    gym.Box(-3, 20, (2,), np.int64),
    gym.Box(0, 9, (2,), np.int16),
    gym.Box(0, 9, (2,), np.uint32),
    gym.Box(-1.0, 1.0, (2,), np.float16),
    gym.Box(0, 1, (2,), bool),
    gym.Discrete(4, start=-1),
    gym.MultiDiscrete([2, 3]),
    gym.MultiBinary(3),
    gym.Box(0, 255, (6, 6, 2), np.uint8),
    gym.Box(0, 255, (14, 14), np.uint8),
    gym.Box(0.0, 1.0, (2, 7, 7)),
]
CHOICES = [
    gym.Discrete(3),
    gym.Discrete(2, start=5),
    gym.MultiDiscrete([2, 3]),
    gym.MultiDiscrete([[2, 2], [4, 3]], start=[[0, 1], [-1, 0]]),
    gym.MultiDiscrete([3, 3], np.uint8),
    gym.MultiBinary(2),
]
BOXES = [
    gym.Box(-1.0, 3.0, (2,)),
    gym.Box(0.0, 0.3, (), np.float64),
    gym.Box(-2.0, 2.0, (2, 2)),
    gym.Box(0, 9, (2,), np.int32),
]


def pick(generator, options):
    return options[generator.integers(len(options))]


def draw_space(generator, parts):
    first, second, third = (pick(generator, parts) for _ in range(3))
    nested = gym.Dict(a=first, b=gym.Tuple([second, third]))
    return pick(generator, [first, first, gym.Tuple([first, second]), nested])


def draw_env(generator, algorithm):
    parts = {"ppo": CHOICES + BOXES, "pqn": CHOICES, "sac": BOXES}[algorithm]
    obs, action = draw_space(generator, OBSERVATIONS), draw_space(generator, parts)
    action_parts = jax.tree.leaves(spaces.as_tree(action, "action"))
    choices = [part for part in action_parts if not isinstance(part, gym.Box)]
    special = {}
    if choices and generator.random() < 0.6:
        flags = int(sum(spaces.choice_counts(part).sum() for part in choices))
        masks = [
            gym.MultiBinary(flags),
            gym.Box(0, 1, (flags,), bool),
            gym.Box(0, 1, (flags,), int),
        ]
        special["action_mask"] = pick(generator, masks)
    if generator.random() < 0.3:
        special["critic"] = pick(generator, OBSERVATIONS)
    if special:
        obs = gym.Dict({pick(generator, ["seen", "observed"]): obs} | special)
    return Noise(obs, action)


def draw(seed):
    """The seeds take turns at algorithms, memories and distributions, and draw the rest."""
    generator = np.random.default_rng(seed)
    algorithm = list(ALGORITHMS)[seed % 3]
    settings = {
        "algorithm": algorithm,
        "hidden": (6,),
        "activation": pick(generator, ACTIVATIONS),
        "layer_norm": pick(generator, [False, True]),
        "normalize_obs": pick(generator, [False, True, True]),
        "history": pick(generator, [1, 1, 3]),
        "action_delay": pick(generator, [0, 0, 1, "0..2"]),
        "action_repeat": pick(generator, [1, 2]),
    }
    envs = [draw_env(generator, algorithm)]
    env, is_team = envs[0], generator.random() < 0.25
    if is_team:
        envs.append(draw_env(generator, algorithm))
        env = AsAgents(left=envs[0], right=envs[0], judge=envs[1])
        settings["policy_of"] = {"left": "pair", "right": "pair", "judge": "judge"}

    def has_box(space):
        parts = jax.tree.leaves(spaces.sensed(spaces.as_tree(space, "space")))
        return any(isinstance(part, gym.Box) for part in parts)

    if all(has_box(each.observation_space) for each in envs):
        settings["obs_noise"] = pick(generator, [None, 0.1])
    if algorithm == "sac":
        settings |= {"buffer_size": 64, "batch_size": 8, "learning_starts": 8}
    else:
        memory = [None, *MEMORIES][seed % 5]
        if memory:
            settings |= {"memory": memory, "memory_size": 4, "window": 4}
        if memory == "transformer":  # the time to convert to ONNX grows quickly with the layers
            settings["memory_options"] = {"layers": 1}
    if algorithm == "ppo":
        settings["shared"] = pick(generator, [False, True])
        settings["central_critic"] = is_team and pick(generator, [False, True])
        if any(has_box(each.action_space) for each in envs):
            settings["distribution"] = DISTRIBUTIONS[seed // 3 % 3]
            has_std = settings["distribution"] != "beta"
            settings["state_dependent_std"] = has_std and pick(generator, [False, True])
    return env, settings | {"num_envs": 4, "rollout_steps": 8, "total_steps": 64}


def as_if_trained(env, settings, generator):
    """A policy with drawn weights and statistics. It needs no compilation, unlike a trained one."""
    trainer = ALGORITHMS[settings["algorithm"]](env, pj.Config(**settings))

    def fill(like):
        if isinstance(like, Moments):
            mean, var = fill(like.mean), np.float32(generator.uniform(0.5, 900, like.var.shape))
            return like.replace(mean=mean, var=np.asarray(var), count=np.int32([0, 64]))
        inputs = like.shape[0] if like.ndim == 2 else 9
        return np.asarray(generator.normal(0, inputs**-0.5, like.shape), like.dtype)

    shapes = jax.eval_shape(lambda: trainer.policy(trainer.init(KEY)))
    return jax.tree.map(fill, shapes, is_leaf=lambda x: isinstance(x, Moments))


def draw_obs(generator, env):
    """What the actors see, in the dtypes that the exported files take."""

    def value(part):
        low, high = spaces.finite_range(part)
        if spaces.is_real(part):
            return np.asarray(generator.uniform(low, high), spaces.dtype_of(part))
        low, high = (bound.astype(int) for bound in spaces.bounds(part))
        return np.asarray(generator.integers(low, high + 1), spaces.dtype_of(part))

    if isinstance(env, AsAgents):
        return {agent: draw_obs(generator, own) for agent, own in env.envs.items()}
    obs = jax.tree.map(value, spaces.as_tree(env.observation_space, "obs"))
    if spaces.is_bare(obs) and not isinstance(obs["observed"], dict):
        return obs["observed"]
    if isinstance(obs, dict):
        obs.pop("critic", None)
    return obs


def play(policy, observations, greedy):
    carry, actions = None, []
    for step, obs in enumerate(observations):
        action, carry = policy.act(obs, carry, None if greedy else jax.random.key(step))
        actions.append(action)
    return actions


def play_jax(content, observations, greedy):
    """With two rows, of which the second sees the observations in reverse order."""
    function = jax.export.deserialize(bytearray(content))
    call, actions = jax.jit(function.call), []
    inputs = function.in_avals[len(jax.tree.leaves(observations[0])) :]
    carry = [np.zeros((2, x.shape[1]), x.dtype) for x in inputs if x.ndim == 2]
    for step, pair in enumerate(zip(observations, observations[::-1], strict=True)):
        seed = [] if greedy else [np.uint32([step, 99])]
        action = call(jax.tree.map(lambda *x: np.stack(x), *pair), *carry, *seed)
        if carry:
            action, *carry = action
        actions.append(jax.tree.map(lambda x: np.asarray(x)[0], action))
    return actions


def play_onnx(content, observations):
    session, actions = onnxruntime.InferenceSession(content), []
    feed = {x.name: np.zeros(x.shape, np.float32) for x in session.get_inputs()}
    for obs in observations:
        feed |= {name: x[None] for name, x in spaces.named_parts({"obs": obs}).items()}
        results = session.run(None, feed)
        if "carry" in feed:
            feed["carry"] = results.pop()
        actions.append([x[0] for x in results])
    return actions


def exported(policy, name, greedy=True):
    return export_policy(policy, Path(name), greedy, None, {"action_repeat": 1})


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_policy_acts_alike_from_each_file(seed, tmp_path):
    env, settings = draw(seed)
    print(env.observation_space, env.action_space, settings)  # pytest shows it after a failure
    generator = np.random.default_rng(seed)
    policy = as_if_trained(env, settings, generator)
    observations = [draw_obs(generator, env) for _ in range(STEPS)]
    expected = play(policy, observations, True)
    loaded = pj.load_policy(policy.save(tmp_path / "p.npz"))
    assert_same(loaded, policy)
    assert_same(play(loaded, observations, True), expected)
    assert_same(play_onnx(exported(loaded, "p.onnx"), observations), expected, 1e-4)

    # The beta distribution's sampler is slow to compile, so only the wider search samples it.
    is_slow = settings.get("distribution") == "beta" and "DRAWN_POLICIES" not in os.environ
    greedy = pick(generator, [False, True]) or is_slow
    expected = play(policy, observations, greedy)
    found = play_jax(exported(loaded, "p.jax", greedy), observations, greedy)
    assert_same(found, expected, 1e-4)


@pytest.mark.filterwarnings("ignore:.*an action mask allowed nothing")
@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_trained_policy_acts_alike_from_each_file_and_knows_its_period(algorithm, tmp_path):
    seen = gym.Box(90.0, 110.0, (3,))
    settings = {"num_envs": 4, "rollout_steps": 8, "total_steps": 64, "hidden": (6,), "lr": 0.05}
    settings |= {"history": 2, "action_delay": 1, "action_repeat": 4, "eval_episodes": 2}
    if algorithm == "ppo":
        obs = gym.Dict(seen=seen, critic=gym.Discrete(3), action_mask=gym.MultiBinary(5))
        env = Noise(obs, gym.MultiDiscrete([2, 3]))
    else:
        env = Noise(seen, gym.Box(-1.0, 3.0, (2,)))
        settings |= {"buffer_size": 64, "batch_size": 8, "learning_starts": 8}
    env.seconds_per_step = 0.05
    run = pj.run(env, algorithm=algorithm, **settings)
    generator = np.random.default_rng(0)
    observations = [draw_obs(generator, env) for _ in range(STEPS)]
    expected = play(run.policy(), observations, True)
    loaded = pj.load_policy(run.policy().save(tmp_path / "p.npz"))
    assert_same(play(loaded, observations, True), expected)

    onnx, own = (run.export(tmp_path / name).read_bytes() for name in ("p.onnx", "p.jax"))
    assert_same(play_onnx(onnx, observations), expected, 1e-4)
    assert_same(play_jax(own, observations, True), expected, 1e-4)
    metadata = onnxruntime.InferenceSession(onnx).get_modelmeta().custom_metadata_map
    assert (metadata["action_repeat"], metadata["seconds_between_calls"]) == ("4", "0.2")
    timing = json.loads(jax.export.deserialize(bytearray(own)).fun_name)
    assert timing == {"action_repeat": 4, "seconds_between_calls": 0.2}


def test_a_matrix_of_actions_keeps_its_shape_in_onnx_where_the_history_holds_it_too():
    obs = gym.Dict(observed=gym.Dict(a=OBSERVATIONS[0]), critic=gym.Discrete(2))
    env, generator = Noise(obs, CHOICES[3]), np.random.default_rng(0)
    settings = {"algorithm": "pqn", "hidden": (6,), "history": 3, "action_delay": 1}
    policy = as_if_trained(env, settings, generator)
    observations = [draw_obs(generator, env) for _ in range(STEPS)]
    found = play_onnx(exported(policy, "p.onnx"), observations)
    assert_same(found, play(policy, observations, True))


def test_a_policy_of_bfloat16_becomes_onnx_that_differs_only_by_rounding():
    env, generator = Noise(gym.Box(-9.0, 9.0, (3,)), BOXES[0]), np.random.default_rng(0)
    settings = {"algorithm": "ppo", "hidden": (6,), "compute_dtype": "bfloat16"}
    policy = as_if_trained(env, settings, generator)
    observations = [draw_obs(generator, env) for _ in range(STEPS)]
    found = play_onnx(exported(policy, "p.onnx"), observations)
    assert_same(found, play(policy, observations, True), 2e-2)
