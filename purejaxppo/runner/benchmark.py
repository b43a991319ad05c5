"""Timing an experiment on this machine, with each choice of the settings that are for speed."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from purejaxppo.config import Options, UsageError
from purejaxppo.experiment.experiment import Experiment
from purejaxppo.experiment.groups import MemberGroup, Trainers, check_sweep
from purejaxppo.kernels.rows import COMPILED
from purejaxppo.runner import devices
from purejaxppo.runner.batch import MemberBatch
from purejaxppo.runner.programs import Programs

_TURNS = 3
_LEAST_GAIN = 1.05  # of bfloat16, which changes what is learned, and so mustn't win by noise

Compiled = list[tuple[MemberGroup, Programs]]


def benchmark(experiment: Experiment, say: Callable[[str], None]) -> dict[str, Any]:
    """Each choice's speed or refusal, fastest first, and the settings that won."""
    trainers, available = Trainers(), devices.choose()
    groups = trainers.group(experiment.members)
    check_sweep(groups)
    options = Options(eval_episodes=0, max_memory_gb=experiment.options.max_memory_gb)

    rows, compiled = [], dict[int, Compiled]()
    for i, choice in enumerate(_choices(experiment, groups[0], available[0].platform)):
        say(f"Compiling with {as_flags(choice)}")
        rows.append({"settings": choice, "steps_per_second": 0.0})
        changed = dataclasses.replace(experiment, settings=experiment.settings | choice)
        try:
            compiled[i] = [
                (group, Programs(group, options, available=available).fitted(len(group.members)))
                for group in trainers.group(changed.members)
            ]
            rows[i]["compile_seconds"] = sum(each.compile_seconds for _, each in compiled[i])
        except UsageError as error:
            rows[i]["refused"] = str(error)
    if not compiled:
        raise UsageError(rows[0]["refused"])
    # They take turns, so that a machine's changing load falls on all alike.
    turns = [{i: _speed(each) for i, each in compiled.items()} for _ in range(_TURNS)]
    for i in compiled:
        rows[i]["steps_per_second"] = statistics.median(turn[i] for turn in turns)

    outcomes = set()
    for each in compiled.values():
        for _, programs in each:
            outcomes |= programs.kernels

    def merit(row: Mapping[str, Any]) -> float:
        is_rounded = row["settings"].get("compute_dtype") == "bfloat16"
        return row["steps_per_second"] / (_LEAST_GAIN if is_rounded else 1)

    return {
        "device": devices.describe(next(iter(compiled.values()))[0][1].placement.devices),
        "choices": sorted(rows, key=lambda row: -row["steps_per_second"]),
        "compiled": sorted({name for name, outcome in outcomes if outcome == COMPILED}),
        "declined": sorted(pair for pair in outcomes if pair[1] != COMPILED),
        "best": max(rows, key=merit)["settings"],
    }


def as_flags(settings: Mapping[str, str]) -> str:
    return " ".join(f"--{name.replace('_', '-')} {x}" for name, x in settings.items())


def _choices(experiment: Experiment, group: MemberGroup, platform: str) -> list[dict[str, str]]:
    """Those that give different programs here. A setting that is swept stays swept."""
    plain = {"kernels": "plain", "compute_dtype": "float32"}
    candidates = [plain, plain | {"compute_dtype": "bfloat16"}]
    if platform == "cpu":
        layouts = ["auto"] if group.trainer.envs.on_host else ["auto", "vmap"]
        compiled = [plain | {"kernels": "auto", "physics": physics} for physics in layouts]
        candidates = compiled + [choice | {"physics": "auto"} for choice in candidates]
    choices = []
    for candidate in candidates:
        choice = {name: x for name, x in candidate.items() if name not in experiment.sweep}
        if choice not in choices:
            choices.append(choice)
    return choices


def _speed(compiled: Compiled) -> float:
    """Steps a second over the whole experiment, from about a second of each group's training."""
    steps = seconds = 0.0
    for group, programs in compiled:
        config, members = group.trainer.config, len(group.members)
        with closing(MemberBatch(programs, group.inputs, range(programs.size))) as batch:
            batch.train_chunk(config.iterations)  # a first call is slower, and sizes the next
            started = time.perf_counter()
            chunks = [batch.train_chunk(config.iterations) for _ in range(2)]
            taken = time.perf_counter() - started
        iterations = sum(next(iter(metrics.values())).shape[1] for metrics in chunks)
        seconds += taken / iterations * config.iterations * math.ceil(members / programs.size)
        steps += members * config.iterations * config.batch_steps
    return steps / seconds
