"""Reading result files, and writing their figures."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from experiments.benchmarks.hardware import RESULTS
from experiments.benchmarks.scores import written_settings
from purejaxppo.analysis.statistics import estimate

Entries = dict[str, dict[str, Any]]


def by_device(kind: str) -> dict[str, Entries]:
    """The CPU's come first, and of those, the newest jax's."""
    paths = sorted(RESULTS.glob(f"{kind}-*.json"), reverse=True)
    paths.sort(key=lambda path: not path.stem.startswith(f"{kind}-cpu"))
    return {path.stem.removeprefix(f"{kind}-"): json.loads(path.read_text()) for path in paths}


def on_cpu(kind: str) -> Entries:
    return next(iter(by_device(kind).values()), {})


def current_scores() -> Entries:
    """The longest run of each experiment, unless its file has changed since."""
    runs: list[tuple[str, dict[str, Any]]] = []
    for entries in by_device("scores").values():
        runs += entries.items()
    runs.sort(key=lambda item: item[1]["steps"])
    return {name: run for name, run in runs if run.get("settings") == written_settings(name)}


def hardware(entries: Iterable[dict[str, Any]]) -> str:
    machines = {_describe_machine(entry["hardware"]) for entry in entries}
    return f"Measured on {'; and on '.join(sorted(machines))}."


def _describe_machine(machine: dict[str, Any]) -> str:
    cores = "1 core" if machine["cores"] == 1 else f"{machine['cores']} cores"
    text = f"{cores} of an {machine['processor']}"
    if machine.get("avx512") is not None:
        text += " with AVX-512" if machine["avx512"] else " without AVX-512"
    if machine["platform"] != "cpu":
        text = f"{machine['device']} ({machine['matmul_precision']} matrix precision) and {text}"
    return f"{text}, with jax {machine['jax']} and Python {machine['python']}"


def trained_on(entries: Iterable[dict[str, Any]]) -> str:
    """A score doesn't depend on the machine's speed, so this says less than `hardware`."""
    machines = [entry["hardware"] for entry in entries]
    devices = {x["processor" if x["platform"] == "cpu" else "device"] for x in machines}
    versions = {x["jax"] for x in machines}
    return f"Trained on {' and '.join(sorted(devices))}, with jax {' and '.join(sorted(versions))}."


def table(heads: str, rows: Iterable[Sequence[Any]]) -> str:
    lines = [heads.split(" | "), *rows]
    text = ["| " + " | ".join(map(str, line)) + " |" for line in lines]
    return "\n".join([text[0], "|" + "---|" * len(lines[0]), *text[1:]])


def number(value: float) -> str:
    return (f"{value:z.0f}" if abs(value) >= 1000 else f"{value:z.4g}").replace("-", "−")


def with_range(values: Sequence[float], digits: int = 0) -> str:
    middle = f"{np.median(values):.{digits}f}"
    low = f"{min(values):.{digits}f}"
    high = f"{max(values):.{digits}f}"
    return middle if low == high else f"{middle} ({low}–{high})"


def with_interval(by_seed: Sequence[float], decimals: int = 1) -> str:
    mean, low, high = (number(round(x[0], decimals)) for x in estimate(np.c_[by_seed], "mean"))
    return mean if low == high else f"{mean} ({low} to {high})"
