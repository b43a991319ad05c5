"""Stable-Baselines3 as a contender, in a virtual environment of its own. `host.py` starts it."""

import json
import platform
import sys

import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env

from experiments.benchmarks.serving import answer, serve
from experiments.benchmarks.workloads import EPOCHS, LR, MAX_GRAD_NORM, Workload


def main(work: Workload) -> None:
    torch.set_num_threads(1)  # faster than more, at this size

    def train() -> None:
        stable_baselines3.PPO(
            "MlpPolicy",  # separate 64×64 networks with tanh
            make_vec_env(work.env.removeprefix("gymnasium/"), work.num_envs),
            learning_rate=LR,
            n_steps=work.rollout_steps,
            batch_size=work.num_envs * work.rollout_steps // work.minibatches,
            n_epochs=EPOCHS,
            max_grad_norm=MAX_GRAD_NORM,
            device="cpu",
        ).learn(work.steps_a_seed)

    serve(train)
    versions = {"version": stable_baselines3.__version__, "torch": torch.__version__}
    answer(versions | {"python": platform.python_version()})


if __name__ == "__main__":
    main(Workload(*json.loads(sys.argv[2])))
