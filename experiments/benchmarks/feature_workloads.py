"""What `features.py` trains: each feature, on a shape that is drawn from a seed."""

import random
from typing import Any, NamedTuple

from experiments.benchmarks.hardware import ROOT
from experiments.benchmarks.workloads import EPOCHS, RESIDUAL

SIZES = ("small", "large")
_ENV = f"{ROOT}/experiments/benchmarks/synthetic.py:Waves"
_MINIBATCHES = 4


class Shape(NamedTuple):
    seeds: int
    num_envs: int
    rollout_steps: int
    hidden: tuple[int, ...]
    inputs: int
    actions: int


class Feature(NamedTuple):
    kind: str
    settings: dict[str, Any]
    observation: str = "vector"
    is_continuous: bool = False
    envs_divisor: int = 1  # where a whole rollout would take seconds


def _extension(name: str, extra: dict[str, float] | None = None, **arguments: Any) -> Feature:
    return Feature("extension", {"extensions": [{"name": name, **arguments}], "extra": extra or {}})


FEATURES = {
    "ppo": Feature("algorithm", {}),
    "pqn": Feature("algorithm", {"algorithm": "pqn"}),
    "sac": Feature("algorithm", {"algorithm": "sac"}, is_continuous=True),
    "gru": Feature("memory", {"memory": "gru"}),
    "lstm": Feature("memory", {"memory": "lstm"}),
    "mingru": Feature("memory", {"memory": "mingru"}),
    "transformer": Feature("memory", {"memory": "transformer"}, envs_divisor=4),
    "flatten": Feature("encoder", {"encoder": "flatten"}, "grid"),
    "one_hot": Feature("encoder", {"encoder": "one_hot"}, "categories"),
    "cnn": Feature("encoder", {"encoder": "cnn"}, "grid", envs_divisor=2),
    "nature_cnn": Feature("encoder", {"encoder": "nature_cnn"}, "image", envs_divisor=8),
    "own_module": Feature("encoder", {"network": f"{ROOT}/{RESIDUAL}"}),
    "normal": Feature("distribution", {"distribution": "normal"}, is_continuous=True),
    "tanh_normal": Feature("distribution", {"distribution": "tanh_normal"}, is_continuous=True),
    "beta": Feature("distribution", {"distribution": "beta"}, is_continuous=True),
    "state_dependent_std": Feature(
        "distribution", {"state_dependent_std": True}, is_continuous=True
    ),
    "atari": _extension("atari"),
    "rnd": _extension("rnd"),
    "lagrangian": _extension("lagrangian", {"cost_limit": 10}),
    "distillation": _extension("distillation"),
    "prediction": _extension("prediction"),
    "curriculum": _extension("curriculum", {"curriculum_threshold": 0}, param="speed", start=0.02),
    "level_replay": _extension("level_replay"),
    "learnability": _extension("learnability", capacity=16, candidates=64, attempts=2),
    "action_repeat": Feature("wrapper", {"action_repeat": 4}),
    "action_delay": Feature("wrapper", {"action_delay": 2}),
    "obs_noise": Feature("wrapper", {"obs_noise": 0.1}),
    "history": Feature("wrapper", {"history": 4}),
    "randomize": Feature("wrapper", {"randomize": {"speed": "0.005..0.02"}}),
}


def draw_shape(size: str, seed: int) -> Shape:
    """All features share it, so that each can be held against `ppo`."""
    rng = random.Random(f"{size} {seed}")
    if size == "small":
        seeds, envs, width = rng.choice([1, 2, 4]), rng.randint(1, 4), (24, 64)
        inputs, actions = rng.randint(3, 12), rng.randint(2, 5)
    else:
        seeds, envs, width = rng.choice([1, 2]), rng.randint(16, 32), (128, 256)
        inputs, actions = rng.randint(16, 64), rng.randint(6, 12)
    hidden = rng.randint(*width), rng.randint(*width)
    return Shape(seeds, _MINIBATCHES * envs, rng.randint(16, 32), hidden, inputs, actions)


def experiment(feature: Feature, shape: Shape, iterations: int) -> dict[str, Any]:
    """As an experiment file holds it."""
    envs = _MINIBATCHES * max(shape.num_envs // _MINIBATCHES // feature.envs_divisor, 1)
    settings: dict[str, Any] = {
        "env": _ENV,
        "env_options": {
            "observation": feature.observation,
            "inputs": shape.inputs,
            "actions": shape.actions,
            "is_continuous": feature.is_continuous,
        },
        "seeds": shape.seeds,
        "num_envs": envs,
        "rollout_steps": shape.rollout_steps,
        "total_steps": iterations * envs * shape.rollout_steps,
        "hidden": list(shape.hidden),
        "eval_episodes": 0,
    }
    if feature.settings.get("algorithm") == "sac":
        settings |= {"learning_starts": 0, "updates_per_step": 1, "buffer_size": 65_536}
    else:
        settings |= {"epochs": EPOCHS, "minibatches": _MINIBATCHES}
    if feature.kind == "memory":
        settings["memory_size"] = shape.hidden[-1] // 8 * 8  # attention's heads must divide it
    if "network" in feature.settings:
        del settings["hidden"]
        settings["network_options"] = {"width": shape.hidden[0]}
    elif "algorithm" not in feature.settings:
        # The last release had other defaults, and must be given equal work.
        settings |= {"activation": "tanh", "layer_norm": False}
    return settings | feature.settings
