"""Train one configuration on eight tasks of dm_control, as MuJoCo Playground has them.

    python -m experiments.benchmarks.dm_control ppo
    python -m experiments.benchmarks.dm_control reppo

After a stop, the same command goes on where it was.
"""

import argparse
import os
from pathlib import Path

from experiments.benchmarks.hardware import RESULTS, record
from experiments.benchmarks.scores import RUNS, by_setting, train

# The scores of Brax's PPO and of REPPO after 50M steps, from the results of Voelcker et al. 2025.
PUBLISHED = {
    "AcrobotSwingup": (71, 402),
    "BallInCup": (384, 926),
    "CartpoleSwingup": (645, 863),
    "CartpoleSwingupSparse": (238, 711),
    "CheetahRun": (747, 933),
    "FingerSpin": (617, 661),
    "PendulumSwingup": (45, 627),
    "ReacherHard": (976, 974),
}
FLAGS = {
    "ppo": [
        "--total-steps=10000000",
        "--num-envs=128",
        "--rollout-steps=32",
        "--minibatches=8",
        "--stagger",
        "--extensions=rnd",
    ],
    "reppo": ["--algorithm=reppo", "--total-steps=5000000", "--stagger"],
}
SEEDS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=[*FLAGS])
    parser.add_argument("--only", nargs="+", choices=[*PUBLISHED], default=[*PUBLISHED])
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--runs", type=Path, default=RUNS)
    given = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # this process shares the GPU
    flags = [*FLAGS[given.algorithm], f"--seeds={SEEDS}"]
    for task in given.only:
        run = train(f"{task}_{given.algorithm}", f"playground/{task}", flags, given.runs)
        result = {
            "steps": int(run.summary.steps[0]),
            "eval_returns": by_setting(run, "eval_return")["all"],
        }
        record(f"dm_control_{given.algorithm}", task, result, given.out)
        print(task, result, flush=True)


if __name__ == "__main__":
    main()
