"""Population-based training beside random search: python -m experiments.benchmarks.pbt

Both start from the same 16 members and train equally long. Each method's best member by
`eval_return` then plays other episodes, and that is its score.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import purejaxppo as pj
from experiments.benchmarks.hardware import RESULTS, record
from purejaxppo.runner import machine

# PBT's defaults were chosen on the first two, with smaller networks and other seeds.
TASKS: dict[str, dict[str, Any]] = {
    "CartPole-v1": {"total_steps": 50_000},
    "Pendulum-v1": {"total_steps": 100_000},
    "Acrobot-v1": {"total_steps": 100_000},
    "Reacher-misc": {"total_steps": 100_000},
    "Breakout-MinAtar": {"total_steps": 100_000, "encoder": "flatten"},
}
RANGES = {
    "poor": {"lr": "log:1e-5..1e-4", "entropy_coef": "log:0.03..0.3", "gamma": "0.99..0.999"},
    "wide": {"lr": "log:1e-5..1e-1", "entropy_coef": "log:1e-4..0.3", "gamma": "0.9..0.999"},
}
SHARED: dict[str, Any] = {
    "samples": 16,
    "anneal_lr": False,
    "activation": "tanh",
    "layer_norm": True,
    "gae_lambda": 0.95,
    "bounds_coef": 0,
    "std_warmup": 0,
}
METHODS: dict[str, dict[str, Any]] = {"random": {}, "pbt": {"pbt_every": 8}}


def score(env: str, sweep: dict[str, str], repeat: int, method: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = TASKS[env] | SHARED | method
        run = pj.run(env, **settings, sweep=sweep, seed=repeat, sample_seed=repeat, out=folder)
        best = run.summary.query("not diverged").eval_return.idxmax()
        return round(float(run.evaluate(seed=1).eval_return[best]), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--only", nargs="+", choices=TASKS, default=TASKS)
    given = parser.parse_args()
    machine.configure()
    for env in given.only:
        for name, sweep in RANGES.items():
            scores = {
                method: [score(env, sweep, repeat, changes) for repeat in range(given.repeats)]
                for method, changes in METHODS.items()
            }
            result = {"steps": TASKS[env]["total_steps"], "sweep": sweep} | scores
            record("pbt", f"{env}, {name}", result, given.out)
            print(env, name, scores, flush=True)


if __name__ == "__main__":
    main()
