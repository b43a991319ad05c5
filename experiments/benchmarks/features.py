"""Each feature through each interface: python -m experiments.benchmarks.features"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import tomlkit

from experiments.benchmarks import interfaces, profile
from experiments.benchmarks.feature_workloads import FEATURES, SIZES, draw_shape, experiment
from experiments.benchmarks.hardware import RESULTS, in_own_process, record
from experiments.benchmarks.interfaces import CALLS, TRAININGS

# Rough costs, which size a training to about half a second, and to the same work on any machine.
_SECONDS, _FLOPS_A_SECOND, _SECONDS_A_STEP, _SECONDS_AN_ITERATION = 0.5, 5e10, 5e-7, 1e-3
_LEAST_ITERATIONS = 2
# Each process is a fork of one that has imported these, which saves it seconds.
_IMPORTED = [
    "experiments.benchmarks.interfaces",
    "purejaxppo.api.run",
    "purejaxppo.cli.commands",
    "purejaxppo.runner.training",
    "purejaxppo.search.pbt",
]


def in_new_process(cache: Path, function: Callable[..., Any], *arguments: Any) -> Any:
    """Nothing has been traced or compiled there, but what the folder `cache` holds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTED)
    with ProcessPoolExecutor(1, context, _use_cache, (cache,)) as process:
        return process.submit(function, *arguments).result()


def _use_cache(folder: Path) -> None:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))


class Survey:
    """The timings on one shape. `folder` holds their files, runs and caches meanwhile."""

    def __init__(self, size: str, seed: int, folder: Path, out: Path, peak: float) -> None:
        self._size, self._shape = size, draw_shape(size, seed)
        self._folder, self._out, self._peak = folder, out, peak
        self._facts = {"seed": seed, "shape": self._shape._asdict()}

    def time_trainings(self, name: str, chosen: list[str]) -> None:
        """`pj.run` finds the cache that the command has filled, as a user's second run would."""
        cache = self._folder / f"{name}-cache"
        flops = in_new_process(cache, interfaces.flops_a_step, self._write(name, 1))
        iterations = self._iterations(name, flops)
        file = self._write(name, iterations)
        for interface, function in TRAININGS.items():
            if interface not in chosen:
                continue
            result = in_new_process(cache, function, file, self._folder / f"{name}-{interface}")
            share = result["steps_per_second"] * flops / (1e9 * self._peak)
            result["share_of_ceiling"] = round(share, 3)
            result["is_warm"] = interface == "run" and "command" in chosen
            result |= {
                "flops_a_step": flops,
                "peak_gigaflops": self._peak,
                "iterations": iterations,
            }
            self._record("features", f"{name}, {self._size}, {interface}", result)

    def time_call(self, name: str) -> None:
        cache = self._folder / f"{name}-cache"
        result = in_new_process(cache, interfaces.call, name, self._stored_run)
        self._record("calls", f"{name}, {self._size}", result)

    @cached_property
    def _stored_run(self) -> Path:
        """For the calls, and as distillation's teacher. Its sweep gives `compare` work."""
        settings = experiment(FEATURES["ppo"], self._shape, iterations=20)
        settings |= {"seeds": 4, "sweep": {"lr": [3e-4, 1e-3]}, "eval_episodes": 16}
        file, out = self._folder / "stored.toml", self._folder / "stored"
        file.write_text(tomlkit.dumps(settings))
        in_new_process(self._folder / "stored-cache", interfaces.run, file, out)
        return out

    def _write(self, name: str, iterations: int) -> Path:
        settings = experiment(FEATURES[name], self._shape, iterations)
        if name == "distillation":
            settings["extensions"] = [{"name": name, "teacher": str(self._stored_run)}]
        file = self._folder / f"{name}.toml"
        file.write_text(tomlkit.dumps(settings))
        return file

    def _iterations(self, name: str, flops: int) -> int:
        steps = experiment(FEATURES[name], self._shape, iterations=1)["total_steps"]
        seconds = _SECONDS_AN_ITERATION + steps * (flops / _FLOPS_A_SECOND + _SECONDS_A_STEP)
        return max(round(_SECONDS / (self._shape.seeds * seconds)), _LEAST_ITERATIONS)

    def _record(self, kind: str, name: str, result: dict[str, Any]) -> None:
        record(kind, name, result | self._facts, self._out)
        print(name, result, flush=True)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*FEATURES, *CALLS]
    parser.add_argument("--features", nargs="+", choices=names, default=names)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--interfaces", nargs="+", choices=TRAININGS, default=list(TRAININGS))
    parser.add_argument("--seed", type=int, default=100, help="Draws the two shapes.")
    parser.add_argument("--minutes", type=float, help="Begin no further feature after so long.")
    parser.add_argument("--out", type=Path, default=RESULTS)
    return parser.parse_args()


def main() -> None:
    given, started = parse_flags(), time.monotonic()
    peak = in_own_process(profile.__name__, "peak_gigaflops")
    failed = []
    with tempfile.TemporaryDirectory() as temporary:
        surveys = {}
        for size in given.sizes:
            folder = Path(temporary, size)
            folder.mkdir()
            surveys[size] = Survey(size, given.seed, folder, given.out, peak)
        for i, name in enumerate(given.features):
            if given.minutes is not None and time.monotonic() - started > 60 * given.minutes:
                print("For the rest, run it again with --features", *given.features[i:])
                break
            for size, survey in surveys.items():
                try:
                    if name in CALLS:
                        survey.time_call(name)
                    else:
                        survey.time_trainings(name, given.interfaces)
                except Exception as error:  # one failure mustn't cost the other timings
                    print(f"{name}, {size} failed: {error!r}", flush=True)
                    failed.append(f"{name}, {size}")
    if failed:
        raise SystemExit(f"Failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
