"""The ranges of extensions' numbers and arguments, and the algorithms that each works with."""

import re

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import DIAL, KEY, NOISE, AsAgents, Dial, small, tiny

import purejaxppo as pj
from purejaxppo import core
from purejaxppo.config.parsers import EXTENSIONS

WRONG = r"extra.replay_probability = 80(\.0)? is not valid: use a number from 0 to 1"


@pytest.mark.parametrize(
    "settings",
    [
        {"extra": {"replay_probability": 80}},
        {"policies": {"agent": {"extra": {"replay_probability": 80}}}},
        {"sweep": {"extra.replay_probability": [0.5, 80]}},
        {"sweep": {"policies.agent.extra.replay_probability": [0.5, 80]}},
        {"schedule": {"extra.replay_probability": [0, 80, 0]}},
        {"schedule": {"policies.agent.extra.replay_probability": [80, 0]}},
        {"schedule": {"extra.replay_probability": lambda progress: 80 * (1 - progress)}},
    ],
)
def test_a_run_refuses_a_number_outside_its_range(settings):
    with pytest.raises(pj.UsageError, match=WRONG):
        pj.run(NOISE, extensions="level_replay", **tiny(), **settings)


@pytest.mark.parametrize("values", ["0.1..1.001", [0.5, 1.001]])
def test_a_sweep_that_could_leave_the_range_is_refused_whatever_it_draws(values):
    settings = tiny(extensions="level_replay", sweep={"extra.replay_probability": values})
    with pytest.raises(pj.UsageError, match=r"extra.replay_probability = 1.001 is not valid"):
        pj.run(NOISE, samples=1, **settings)
    with pytest.raises(pj.UsageError, match=r"extra.replay_probability = 1.001 is not valid"):
        pj.tune(NOISE, trials=1, **settings)


def test_a_range_binds_only_the_policies_that_have_the_extension():
    config = small(policies={"a": {"extensions": ["level_replay"]}})
    ppo, extra = pj.PPO(AsAgents(a=Dial(), b=Dial()), config), {"replay_probability": 80}
    jax.eval_shape(lambda: ppo.init(KEY, pj.Hyper(policies={"b": {"extra": extra}})))
    for hyper in pj.Hyper(extra=extra), pj.Hyper(policies={"a": {"extra": extra}}):
        with pytest.raises(pj.UsageError, match=WRONG):
            ppo.init(KEY, hyper)


def test_a_stored_run_is_spared():
    config = small(extensions=["level_replay"], schedule={"extra.replay_staleness": [2, 0]})
    ppo = pj.PPO(Dial(), config, strict=False)
    jax.eval_shape(lambda: ppo.train(KEY, pj.Hyper(extra={"replay_probability": 80})))


def declaring(**numbers):
    def on_rollout(self, state, rollout, context):
        return state, rollout, {name: context.hyper.extra[name] for name in numbers}

    return type("Mine", (), {"EXTRA": numbers, "on_rollout": on_rollout})


def share(default):
    return core.hyperparameter(default, core.fraction, "A share.")


def test_a_declared_default_holds_until_a_value_is_given():
    mine = declaring(left=share(0.25), given=share(0.25), scheduled=share(None))
    ppo = pj.PPO(Dial(), small(1, extensions=[mine], schedule={"extra.scheduled": [1, 0]}))
    metrics = ppo.train(KEY, pj.Hyper(extra={"given": 0.5}))[1]
    assert [metrics[name].item() for name in ("left", "given", "scheduled")] == [0.25, 0.5, 1]


@pytest.mark.parametrize(
    ("extensions", "message"),
    [
        ([declaring(x=0.5)], "Mine.EXTRA['x'] must be a core.hyperparameter"),
        ([declaring(x=share(2))], "The default of Mine.EXTRA['x'] = 2 is not valid"),
        ([declaring(x=share(0)), declaring(x=share(1))], "has another default"),
        ([{"name": "rnd", "hidden": 0}], "RND: hidden = 0"),
        ([{"name": "rnd", "outputs": 1e9}], "RND: outputs = 1000000000.0"),
        ([{"name": "prediction", "hidden": -1}], "Prediction: hidden = -1"),
        ([{"name": "lagrangian", "hidden": 1e6}], "Lagrangian: hidden = 1000000.0"),
        ([{"name": "atari", "end_at_lives": "false"}], "use true or false"),
        ([{"name": "curriculum", "param": "level", "start": float("nan")}], "start = nan"),
        ([{"name": "level_replay", "capacity": 2e9}], "capacity = 2000000000.0"),
        ([{"name": "learnability", "threshold": float("nan")}], "threshold = nan"),
        ([{"name": "learnability", "capacity": 1e4}], "capacity = 10,000 is more than the 5,000"),
        ([{"name": "learnability", "candidates": 2e9}], "candidates × attempts = 2,000,000,000"),
        ([{"name": "learnability", "attempts": 1e6}], "candidates × attempts = 5,000 × 1,000,000"),
    ],
)
def test_a_wrong_declaration_or_argument_is_named(extensions, message):
    with pytest.raises(pj.UsageError, match=re.escape(message)):
        pj.run(DIAL, extensions=extensions, **tiny())


class Lives(Dial):
    """It reports what `atari` and `lagrangian` need."""

    def __init__(self, action_space):
        super().__init__()
        self.action_space = action_space

    def step(self, key, state, action, params):
        state, step = super().step(key, state, 0, params)
        return state, step._replace(info={"lives": 3, "cost": 1.0})


REFUSED = {
    "ppo": {},
    "pqn": {"rnd": "PPO's advantage", "lagrangian": "PPO's loss", "distillation": "no actor"},
    "sac": {
        "rnd": "PPO's advantage",
        "lagrangian": "PPO's loss",
        "distillation": "has a loss",
        "prediction": "has a loss",
        "level_replay": "value of each observation",
    },
}


@pytest.mark.parametrize("name", EXTENSIONS)
@pytest.mark.parametrize("algorithm", REFUSED)
def test_each_works_with_each_algorithm_or_is_refused_by_name(algorithm, name):
    env = Lives(Box(-1.0, 1.0, (1,)) if algorithm == "sac" else Discrete(2))
    config = pj.Config(algorithm=algorithm, num_envs=4, rollout_steps=8, hidden=(8,))
    entry, extra = {"name": name}, {}
    if name == "distillation":
        teaching = pj.PPO(env, small())
        shapes = jax.eval_shape(lambda: teaching.policy(teaching.init(KEY)))
        entry["teacher"] = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    elif name == "curriculum":
        entry, extra = entry | {"param": "level", "start": 0}, {"curriculum_threshold": 0}
    elif name == "lagrangian":
        extra = {"cost_limit": 1}
    elif name == "amp":
        obs = np.zeros((3, *env.observation_space.shape), np.float32)
        entry["demonstrations"] = [{"obs": obs, "next_obs": obs}]
    trainer = pj.Trainer(env, config.replace(extensions=[entry]))

    def trace():
        jax.eval_shape(lambda: trainer.step(trainer.init(KEY, pj.Hyper(extra=extra))))

    if name in REFUSED[algorithm]:
        owner = EXTENSIONS[name].partition(":")[2]
        with pytest.raises(pj.UsageError, match=f"{owner}.*{REFUSED[algorithm][name]}"):
            trace()
    else:
        trace()
    # Every number that it reads is declared.
    assert trainer.reads.names <= set(trainer.teams["agent"].extensions.declared)
