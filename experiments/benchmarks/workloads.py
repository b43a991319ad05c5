"""The benchmark's workloads.

All use float32. PPO has separate actor and critic networks, and both it and PQN take 4 epochs.
"""

import math
import random
from typing import Any, NamedTuple

LR, MAX_GRAD_NORM, EPOCHS = 2.5e-4, 0.5, 4
BUFFER_SIZE, BATCH_SIZE = 131_072, 256
# With their numbers of inputs. rejax has no encoder with weights, and gymnax alone.
_DRAWN_ENVS = {
    "CartPole-v1": 4, "Acrobot-v1": 6, "Pendulum-v1": 3, "MountainCarContinuous-v0": 2,
    "Asterix-MinAtar": 400, "Breakout-MinAtar": 400, "Freeway-MinAtar": 700,
    "SpaceInvaders-MinAtar": 600,
}  # fmt: skip
_WEIGHTS_TIMES_STEPS = 1.5e9  # in one timing: a second or two


class Workload(NamedTuple):
    env: str
    seeds: int
    num_envs: int
    rollout_steps: int
    minibatches: int
    activation: str
    iterations: int
    more: dict[str, Any] | None = None  # settings that leave the peers with no equal work
    hidden: tuple[int, ...] = (64, 64)
    algorithm: str = "ppo"  # for sac, `minibatches` is its updates for each step
    starts_once: bool = False  # each timing trains on, where the first reset would swamp it

    @property
    def steps_a_seed(self) -> int:
        return self.iterations * self.num_envs * self.rollout_steps

    def settings(self) -> dict[str, Any]:
        same_names = ("seeds", "num_envs", "rollout_steps", "activation", "hidden", "algorithm")
        updates: dict[str, Any] = {"epochs": EPOCHS, "minibatches": self.minibatches}
        if self.algorithm == "sac":
            updates = {"updates_per_step": self.minibatches, "learning_starts": 0}
            updates |= {"buffer_size": BUFFER_SIZE, "batch_size": BATCH_SIZE}
        return {name: getattr(self, name) for name in same_names} | {
            **updates,
            "total_steps": self.steps_a_seed,
            "layer_norm": self.algorithm == "pqn",  # as in rejax's
            "lr": LR,
            "max_grad_norm": MAX_GRAD_NORM,
            "encoder": "flatten",
            "anneal_lr": False,
            "normalize_obs": False,
            "normalize_reward": False,
            **(self.more or {}),
        }


def drawn(seed: int) -> Workload:
    """A shape that nothing was tuned for, with odd sizes as often as even ones."""
    rng = random.Random(seed)

    def between(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    env, members = rng.choice(list(_DRAWN_ENVS)), rng.choice([1, 1, 1, 2, 3, 5, 8, 16])
    envs, steps = between(4, 1024 // members), between(16, 128)
    hidden = tuple(between(24, 256) for _ in range(rng.choice([1, 2, 2, 3])))
    fitting = [n for n in range(1, 33) if envs * steps % n == 0 and envs * steps >= 64 * n]
    weights = sum(a * b for a, b in zip((_DRAWN_ENVS[env], *hidden), hidden, strict=False))
    iterations = _WEIGHTS_TIMES_STEPS / (weights + 2000) / (members * envs * steps)
    shape = members, envs, steps, rng.choice(fitting), rng.choice(["tanh", "relu"])
    return Workload(env, *shape, max(round(iterations), 3), hidden=hidden)


_ROBOT = {
    "stagger": True, "entropy_coef": 0,
    "normalize_obs": True, "normalize_reward": True, "anneal_lr": True,
}  # fmt: skip
_HOPPER = _ROBOT | {"layer_norm": True, "lr": 1e-3, "gamma": 0.997}
_ANT = _ROBOT | {"reset_pool": 1024, "lr": 3e-4}
_TRANSFORMER = {"memory": "transformer", "window": 32}
RESIDUAL = "experiments/benchmarks/residual.py:Residual"
_RESIDUAL = {"network": RESIDUAL, "encoder": None}
_CHEETAH = _ROBOT | {"stagger": False}
_SPREAD = "jaxmarl/MPE_simple_spread_v3"
CPU = {
    "one": Workload("CartPole-v1", 1, 4, 128, 4, "tanh", 400),
    "seeds": Workload("CartPole-v1", 64, 4, 128, 4, "tanh", 20),
    "wide": Workload("CartPole-v1", 1, 2048, 32, 32, "tanh", 8),
    "grid": Workload("Breakout-MinAtar", 1, 64, 128, 8, "relu", 20),
    "gru": Workload("CartPole-v1", 1, 64, 128, 4, "tanh", 8, {"memory": "gru"}),
    "lstm": Workload("CartPole-v1", 1, 64, 128, 4, "tanh", 8, {"memory": "lstm"}),
    "transformer": Workload("CartPole-v1", 1, 32, 128, 4, "tanh", 2, _TRANSFORMER),
    "residual": Workload("CartPole-v1", 1, 64, 128, 8, "relu", 8, _RESIDUAL),
    "cnn": Workload("Breakout-MinAtar", 1, 64, 128, 8, "relu", 2, {"encoder": "cnn"}),
    "agents": Workload(_SPREAD, 1, 64, 128, 8, "tanh", 16, {"policy_of": "shared"}),
    "hopper": Workload("brax/hopper", 1, 2048, 10, 32, "tanh", 8, _HOPPER),
    "ant": Workload("brax/ant", 1, 2048, 10, 32, "tanh", 2, _ANT, (256, 256)),
    "cheetah": Workload(
        "playground/CheetahRun", 1, 512, 10, 8, "tanh", 11, _CHEETAH, starts_once=True
    ),
}
ACCELERATOR = {name: work._replace(iterations=10 * work.iterations) for name, work in CPU.items()}
ACCELERATOR |= {
    "one": CPU["one"]._replace(iterations=100),
    "seeds": CPU["seeds"]._replace(seeds=2048, iterations=20),
    "grid": CPU["grid"]._replace(seeds=256, iterations=8),
}
# Each with Stable-Baselines3's default rollout and minibatches, and with 8 simulators.
HOST = {
    "cartpole": Workload("gymnasium/CartPole-v1", 1, 1, 2048, 32, "tanh", 8),
    "cartpole_8": Workload("gymnasium/CartPole-v1", 1, 8, 128, 4, "tanh", 48),
    "hopper": Workload("gymnasium/Hopper-v5", 1, 1, 2048, 32, "tanh", 4),
    "hopper_8": Workload("gymnasium/Hopper-v5", 1, 8, 128, 4, "tanh", 16),
}
BASELINES = {
    "pqn_one": Workload("CartPole-v1", 1, 32, 64, 16, "relu", 100, algorithm="pqn"),
    "pqn_seeds": Workload("Acrobot-v1", 8, 32, 64, 16, "relu", 12, algorithm="pqn"),
    "pqn_grid": Workload("Breakout-MinAtar", 1, 128, 32, 32, "relu", 25, algorithm="pqn"),
    "sac_one": Workload("Pendulum-v1", 1, 8, 16, 4, "relu", 4, None, (256, 256), "sac"),
    "sac_seeds": Workload("Pendulum-v1", 8, 1, 64, 1, "relu", 4, algorithm="sac"),
}
ROBOTS = ["hopper", "ant"]
COMPARED = [name for name, work in CPU.items() if work.more is None]


def for_platform(platform: str) -> dict[str, Workload]:
    return (CPU if platform == "cpu" else ACCELERATOR) | BASELINES
