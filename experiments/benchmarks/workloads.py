"""The benchmark's workloads.

All use separate 64×64 actor and critic networks, 4 epochs, float32 and no normalisation.
"""

from typing import Any, NamedTuple

LR, MAX_GRAD_NORM, EPOCHS, HIDDEN = 2.5e-4, 0.5, 4, (64, 64)


class Workload(NamedTuple):
    env: str
    seeds: int
    num_envs: int
    rollout_steps: int
    minibatches: int
    activation: str
    iterations: int
    more: dict[str, Any] | None = None  # settings that leave the peers with no equal work

    @property
    def steps_a_seed(self) -> int:
        return self.iterations * self.num_envs * self.rollout_steps

    def settings(self) -> dict[str, Any]:
        same_names = ("seeds", "num_envs", "rollout_steps", "minibatches", "activation")
        return {name: getattr(self, name) for name in same_names} | {
            "total_steps": self.steps_a_seed,
            "epochs": EPOCHS,
            "lr": LR,
            "max_grad_norm": MAX_GRAD_NORM,
            "hidden": HIDDEN,
            "encoder": "flatten",
            "anneal_lr": False,
            "normalize_obs": False,
            "normalize_reward": False,
            **(self.more or {}),
        }


_SPREAD = "jaxmarl/MPE_simple_spread_v3"
CPU = {
    "one": Workload("CartPole-v1", 1, 4, 128, 4, "tanh", 400),
    "seeds": Workload("CartPole-v1", 64, 4, 128, 4, "tanh", 20),
    "wide": Workload("CartPole-v1", 1, 2048, 32, 32, "tanh", 8),
    "grid": Workload("Breakout-MinAtar", 1, 64, 128, 8, "relu", 20),
    "recurrent": Workload("CartPole-v1", 1, 64, 128, 4, "tanh", 8, {"memory": "gru"}),
    "cnn": Workload("Breakout-MinAtar", 1, 64, 128, 8, "relu", 3, {"encoder": "cnn"}),
    "agents": Workload(_SPREAD, 1, 64, 128, 8, "tanh", 16, {"policy_of": "shared"}),
    "brax": Workload("brax/hopper", 1, 2048, 10, 32, "tanh", 3, {}),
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
COMPARED = [name for name, work in CPU.items() if work.more is None]


def for_platform(platform: str) -> dict[str, Workload]:
    return CPU if platform == "cpu" else ACCELERATOR
