"""Gymnasium's simulators beside Stable-Baselines3: python -m experiments.benchmarks.host"""

import argparse
from pathlib import Path

from experiments.benchmarks.hardware import RESULTS, ROOT, record
from experiments.benchmarks.speed import race
from experiments.benchmarks.workloads import HOST


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=HOST, default=HOST)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--peer", type=Path, default=ROOT / ".venv-sb3", help="Its virtual environment."
    )
    parser.add_argument("--out", type=Path, default=RESULTS)
    given = parser.parse_args()
    if not (given.peer / "bin/python").exists():
        parser.error(f"{given.peer} is no virtual environment. docs/speed.md shows how.")
    for name in given.workloads:
        result = race(HOST[name], ["command", "sb3"], given.peer, given.repeats, at_once=2)
        if "failed" in result:
            raise SystemExit(f"{name}: {result['failed']}")
        record("host", name, result, given.out)
        print(name, result["command"]["runs"], result["sb3"]["runs"], flush=True)


if __name__ == "__main__":
    main()
