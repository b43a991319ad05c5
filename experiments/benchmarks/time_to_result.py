"""Eight CartPole seeds, as whole processes: python -m experiments.benchmarks.time_to_result"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from experiments.benchmarks import peer, release
from experiments.benchmarks.hardware import ROOT, peak_megabytes, record
from experiments.benchmarks.speed import add_shared_flags

_OURS = ["purejaxppo", "train", "cartpole", "--seeds", "8", "--json"]
_OURS_AGAIN = [*_OURS, "--seed", "8", "--clip", "0.21"]
_REJAX = ["experiments.benchmarks.rejax_cartpole"]
# Each contender's line with a cold cache, and then with a warm one.
_LINES = {
    "command": {"cold": _OURS, "warm": _OURS_AGAIN},
    "release": {"cold": _OURS, "warm": _OURS_AGAIN},
    "rejax": {"cold": _REJAX, "warm": _REJAX},
}


def timed(line: list[str], env: Mapping[str, str], folder: Path) -> dict[str, Any]:
    """`folder` holds all that the process keeps: JAX's cache, and any code that it builds."""
    cache = folder / "compiled"
    env = {
        **env,
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "XDG_CACHE_HOME": str(folder / "cache"),
        "PUREJAXPPO_RUNS": str(folder / "runs"),
    }
    before, started = len(list(cache.glob("*-cache"))), time.perf_counter()
    process: Any = subprocess.Popen(
        [sys.executable, "-m", *line], cwd=ROOT, env=env, stdout=subprocess.PIPE
    )
    returns = [member["eval_return"] for member in json.load(process.stdout)["members"]]
    usage = os.wait4(process.pid, 0)[2]
    return {
        "seconds": round(time.perf_counter() - started, 1),
        "process_peak_mb": peak_megabytes(usage),
        "compilations": len(list(cache.glob("*-cache"))) - before,
        "worst_return": round(min(returns), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=_LINES, default=list(_LINES))
    add_shared_flags(parser, repeats=3)
    release.add_flag(parser)
    given = parser.parse_args()
    environments: dict[str, Mapping[str, str]] = {"command": os.environ}
    if "release" in given.contenders:
        environments["release"] = release.environment(given.release)
    if "rejax" in given.contenders:
        peer.install(given.peer)
        environments["rejax"] = peer.environment(given.peer)

    results: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(given.repeats):
        with tempfile.TemporaryDirectory() as folder:
            for cache, name in itertools.product(("cold", "warm"), given.contenders):
                found = timed(_LINES[name][cache], environments[name], Path(folder, name))
                for figure, value in found.items():
                    results[f"{name}, {cache}"][figure].append(value)
    for name, result in results.items():
        facts = {"commit": given.release} if name.startswith("release") else {}
        record("start", name, {**result, **facts}, given.out)
        print(name, dict(result))


if __name__ == "__main__":
    main()
