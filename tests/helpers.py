"""Environments and shortcuts that several test files use."""

import ctypes.util
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces as gym

import purejaxppo as pj
from purejaxppo.config import settings_of
from purejaxppo.core.rollout import add_values, collect_rollout
from purejaxppo.environments import spaces
from purejaxppo.experiment.groups import Trainers
from purejaxppo.experiment.plan import plan
from purejaxppo.kernels.target import compiling_for
from purejaxppo.runner import programs
from purejaxppo.runner.evaluation import Evaluation
from purejaxppo.runs.checkpoints import Checkpoint
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.trainer.training_envs import TeamEnvs
from purejaxppo.viz.video.replay import record

ROOT = Path(__file__).parent.parent
SETTINGS = {name: x for name, x in settings_of("ppo").items() if not x.is_stored_only}
KEY = jax.random.key(0)
NOISE = f"{__file__}:Noise"
needs_opengl = pytest.mark.skipif(
    sys.platform == "linux" and not ctypes.util.find_library("EGL"), reason="EGL isn't installed"
)
# Whatever PPO's defaults are, the tests know this network's answers, and it compiles quickest.
PLAIN_PPO = {"activation": "tanh", "layer_norm": False, "stagger": False}


def plain_if_ppo(settings):
    """The other built-in algorithms keep their own defaults, and so does a sweep over them."""
    is_other = settings.get("algorithm") in ("pqn", "sac", "reppo")
    if is_other or "algorithm" in settings.get("sweep", ()):
        return settings
    return PLAIN_PPO | settings


def small(iterations=2, **changes):
    settings = {"num_envs": 4, "rollout_steps": 8, "epochs": 2, "minibatches": 2, "hidden": (8,)}
    settings = plain_if_ppo(settings | changes)
    steps = iterations * settings["num_envs"] * settings["rollout_steps"]
    return pj.Config(total_steps=steps, **settings)


@contextmanager
def unoptimised():
    """For what a known-answer test only starts from or compares with. It compiles sooner."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


def exact_jit(function):
    """To compare two programs bit for bit: the quicker code generator rounds them differently."""
    usual = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else None
    return jax.jit(function, compiler_options=usual)


def record_of(ppo, state):
    """One rollout's decisions and feedback, by policy."""
    envs = TeamEnvs(ppo.envs, ppo.teams, ppo.config, state.env_params, ppo.config.num_envs)
    learners = {name: team.learner for name, team in ppo.teams.items()}
    hypers, start = dict.fromkeys(learners, state.hyper), envs.begin_scoring(state.episodes)
    return collect_rollout(learners, state.learners, hypers, envs, (start, state.carries), KEY)[1:]


def rollout_of(ppo, state=None, policy="agent", platform="cpu"):
    @compiling_for(platform)
    def gather(state):
        halves = (half[policy] for half in record_of(ppo, state))
        return add_values(ppo.teams[policy].learner, state.learners[policy], *halves)

    return jax.device_get(jax.jit(gather)(ppo.init(KEY) if state is None else state))


def as_numpy(tree):
    def convert(x):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x)

    return [convert(x) for x in jax.tree.leaves(tree)]


def as_float64(tree):
    return {name: np.asarray(x, float) for name, x in spaces.named_parts(tree).items()}


def assert_same(first, second, tolerance=0.0):
    for a, b in zip(as_numpy(first), as_numpy(second), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def differ(first, second):
    return any((a != b).any() for a, b in zip(as_numpy(first), as_numpy(second), strict=True))


def member(tree, index):
    return jax.tree.map(lambda x: x[index], tree)


def ratio_error(terms, hyper):
    """As an objective, this makes `policy_loss` the mean of |ratio − 1| plus the exact KL."""
    return jnp.abs(terms.ratio - 1) + jnp.abs(terms.kl)


def assert_ratio_is_one(metrics):
    """For a run with lr = 0 and `ratio_error`. No term is negative, so none can cancel another."""
    checked = [n for n in metrics if n.endswith(("policy_loss", "approx_kl", "clip_fraction"))]
    assert checked
    for name in checked:
        limit = 0 if name.endswith("clip_fraction") else 3e-6
        assert np.abs(metrics[name]).max() <= limit, name


def tiny(iterations=10, **changes):
    """Settings for `pj.run(NOISE, ...)`. Runs that share them share their compiled programs."""
    settings = {"num_envs": 4, "rollout_steps": 8, "epochs": 1, "minibatches": 2, "hidden": [8]}
    return plain_if_ppo(settings | {"total_steps": 32 * iterations, "seeds": 3} | changes)


def room_for_two():
    """A `max_memory_gb` that holds two members of `tiny`. Their size depends on the processor."""
    sizes = []
    measure = programs._bytes_needed

    def recorded(program):
        sizes.append(measure(program))
        return sizes[-1]

    with mock.patch.object(programs, "_bytes_needed", recorded):
        pj.run(NOISE, **tiny(10))  # its three members have a device each
    return 2.5 * max(sizes) / 1e9


def film(env, suffix=".gif", greedy=None, settings=(), **how):
    """One episode of an untrained policy."""
    experiment = plan(env, tiny(1, seeds=1, **dict(settings)))
    [group] = Trainers().group(experiment.members)
    evaluation = Evaluation(group, experiment.options, greedy)
    return record(group.trainer, group.trainer.init(KEY), evaluation, suffix, **how)


def as_flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def final_state(run):
    """Every array of the newest checkpoints but the clock, with a row for each member."""
    checkpoints = RunDirectory(run.path).checkpoints
    each = [checkpoints.require([member]).arrays for member in run.summary.member]
    return {n: np.concatenate([x[n] for x in each]) for n in each[0] if n != "host.seconds"}


def assert_same_run(first, second):
    pd.testing.assert_frame_equal(first.metrics, second.metrics, check_exact=True)
    pd.testing.assert_frame_equal(first.summary, second.summary, check_exact=True)
    np.testing.assert_equal(final_state(first), final_state(second))


def rewrite_checkpoint(path, change):
    checkpoints = RunDirectory(path).checkpoints
    saved = checkpoints.require([0, 1, 2])
    shutil.rmtree(path / f"checkpoints/0/{saved.iteration}")
    checkpoints.save([0, 1, 2], Checkpoint(saved.iteration, change(saved.arrays)))


def without(pattern):
    def change(arrays):
        kept = {name: x for name, x in arrays.items() if not re.search(pattern, name)}
        assert len(kept) < len(arrays)
        return kept

    return change


def stop_at(steps):
    return lambda rows: rows.step.max() >= steps


def command(*arguments, **options):
    line = [sys.executable, "-m", "purejaxppo", *map(str, arguments)]
    return subprocess.run(line, **{"capture_output": True, "text": True, "cwd": ROOT} | options)


def without_xla_flags(**variables):
    """The environment of a user's command, which then chooses its own."""
    return {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"} | variables


def sample(key, space):
    tree = spaces.as_tree(space, "space")
    parts, structure = jax.tree.flatten(tree)
    values = []
    for i, part in enumerate(parts):
        low, high = spaces.finite_range(part)
        uniform = jax.random.uniform(jax.random.fold_in(key, i), part.shape)
        if spaces.is_real(part):
            values.append(low + uniform * (high - low))
        else:
            low, high = (bound.astype(int) for bound in spaces.bounds(part))
            values.append(jnp.minimum(low + (uniform * (high - low + 1)).astype(int), high))
    return structure.unflatten(values)


class Noise:
    """Random observations from any space, and both kinds of episode end."""

    max_steps = 5
    default_params = None

    def __init__(self, observation_space=None, action_space=None):
        default = gym.Box(90.0, 110.0, (3,))
        self.observation_space = default if observation_space is None else observation_space
        self.action_space = gym.Discrete(3) if action_space is None else action_space

    def reset(self, key, params):
        return None, sample(key, self.observation_space)

    def step(self, key, state, action, params):
        obs_key, reward_key, end_key = jax.random.split(key, 3)
        reward = jax.random.normal(reward_key) + jax.tree.leaves(action)[0].sum()
        ends = jax.random.bernoulli(end_key, 0.15)
        return None, pj.TimeStep(sample(obs_key, self.observation_space), reward, ends)


class Clock:
    """Shows the steps taken. Pays `reward`, ends at `ends_at`, and gives NaN at `breaks_at`."""

    observation_space = gym.Box(0.0, 100.0, (1,))
    action_space = gym.Discrete(2)
    default_params = {"reward": 1.0, "ends_at": -1, "breaks_at": -1}

    def __init__(self, max_steps=None, **params):
        self.max_steps = max_steps
        self.default_params = self.default_params | params

    def reset(self, key, params):
        return 0, jnp.zeros(1)

    def step(self, key, time, action, params):
        time += 1
        obs = jnp.where(time == params["breaks_at"], jnp.nan, time)[None]
        return time, pj.TimeStep(obs, params["reward"], time == params["ends_at"])


class AsAgents:
    """Independent copies of a single-agent environment, one for each agent."""

    def __init__(self, **envs):
        self.envs, self.agents = envs, list(envs)
        self.observation_space = {agent: env.observation_space for agent, env in envs.items()}
        self.action_space = {agent: env.action_space for agent, env in envs.items()}
        self.default_params = {agent: env.default_params for agent, env in envs.items()}
        self.max_steps = next(iter(envs.values())).max_steps

    def _keys(self, key):
        return {a: jax.random.fold_in(key, i) if i else key for i, a in enumerate(self.agents)}

    def reset(self, key, params):
        results = {a: self.envs[a].reset(k, params[a]) for a, k in self._keys(key).items()}
        return tuple({a: result[i] for a, result in results.items()} for i in (0, 1))

    def step(self, key, state, action, params):
        states, outcomes = {}, {}
        for a, own_key in self._keys(key).items():
            states[a], outcomes[a] = self.envs[a].step(own_key, state[a], action[a], params[a])
        fields = ({a: outcomes[a][i] for a in self.agents} for i in range(4))
        return states, pj.TimeStep(*fields, info=outcomes[self.agents[0]].info)


class Dial:
    """Shows and pays its parameter `level`. `info` has that, the time and the action taken."""

    observation_space = gym.Box(-99.0, 99.0, (1,))
    action_space = gym.Discrete(2)

    def __init__(self, max_steps=4, level=1.0):
        self.max_steps, self.default_params = max_steps, {"level": level, "count": 3}

    def reset(self, key, params):
        return 0, jnp.full(1, params["level"], jnp.float32)

    def step(self, key, time, action, params):
        info = {"time": time + 1, "right": action == 1, "params": params, "pair": jnp.ones(2)}
        return time + 1, pj.TimeStep(self.reset(key, params)[1], params["level"], False, info=info)


DIAL = f"{__file__}:Dial"
