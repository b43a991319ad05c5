"""`purejaxppo benchmark`: timing an experiment with each choice of the settings for speed.

A group is the members that can share compiled code. A kernel is a function that this package's own
compiler has turned into fast code for the CPU.
"""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import Any

from purejaxppo.config import Options, UsageError
from purejaxppo.experiment.experiment import Experiment
from purejaxppo.experiment.groups import MemberGroup, Trainers, check_sweep
from purejaxppo.kernels.rows import COMPILED
from purejaxppo.runner import devices
from purejaxppo.runner.batch import MemberBatch, count_iterations
from purejaxppo.runner.given_policies import load_given_policy
from purejaxppo.runner.programs import Programs

_REPEATS = 3
# bfloat16 changes what is learned, so it must be this much faster to win, and not just lucky.
_MIN_BFLOAT16_GAIN = 1.05

CompiledGroups = list[tuple[MemberGroup, Programs]]


def benchmark(experiment: Experiment, say: Callable[[str], None]) -> dict[str, Any]:
    """Compile and time the experiment with each choice. `say` receives notes on the progress.

    Returns:
        A dict. `device` describes the hardware. `choices` has each choice's settings and its speed
        or refusal, fastest first. `compiled` and `declined` say which functions became kernels.
        `best` has the settings that won.
    """
    trainers = Trainers(get_policy=load_given_policy)
    available = devices.choose()
    groups = trainers.group(experiment.members)
    check_sweep(groups)
    options = Options(eval_episodes=0, max_memory_gb=experiment.options.max_memory_gb)

    rows: list[dict[str, Any]] = []
    compiled: dict[int, CompiledGroups] = {}  # The key is the choice's index in `rows`.
    for index, choice in enumerate(_choices(experiment, groups[0], available[0].platform)):
        say(f"Compiling with {as_flags(choice)}")
        row: dict[str, Any] = {"settings": choice, "steps_per_second": 0.0}
        rows.append(row)
        variant = dataclasses.replace(experiment, settings=experiment.settings | choice)
        try:
            compiled[index] = _compile(trainers.group(variant.members), options, available)
        except UsageError as error:
            row["refused"] = str(error)
        else:
            seconds = [programs.compile_seconds for _, programs in compiled[index]]
            row["compile_seconds"] = sum(seconds)
    if not compiled:
        raise UsageError(rows[0]["refused"])

    # The choices take turns, so that a change in the machine's load affects them all alike.
    speeds: dict[int, list[float]] = {index: [] for index in compiled}
    for _ in range(_REPEATS):
        for index, compiled_groups in compiled.items():
            speeds[index].append(_speed(compiled_groups))
    for index in compiled:
        rows[index]["steps_per_second"] = statistics.median(speeds[index])

    outcomes = _kernel_outcomes(compiled.values())
    _, first_programs = compiled[min(compiled)][0]
    return {
        "device": devices.describe(first_programs.placement.devices),
        "choices": sorted(rows, key=lambda row: -row["steps_per_second"]),
        "compiled": sorted({name for name, outcome in outcomes if outcome == COMPILED}),
        "declined": sorted((name, outcome) for name, outcome in outcomes if outcome != COMPILED),
        "best": max(rows, key=_speed_for_ranking)["settings"],
    }


def as_flags(settings: Mapping[str, str]) -> str:
    """The settings as the command's flags, such as `--compute-dtype float32`."""
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in settings.items())


def _choices(experiment: Experiment, group: MemberGroup, platform: str) -> list[dict[str, str]]:
    """The combinations of settings that give different programs on this platform."""
    if platform == "cpu":
        candidates = [{"kernels": "auto", "compute_dtype": "float32", "physics": "auto"}]
        if not group.trainer.envs.on_host:
            candidates.append({"kernels": "auto", "compute_dtype": "float32", "physics": "vmap"})
        candidates.append({"kernels": "plain", "compute_dtype": "float32", "physics": "auto"})
        candidates.append({"kernels": "plain", "compute_dtype": "bfloat16", "physics": "auto"})
    else:
        candidates = [
            {"kernels": "plain", "compute_dtype": "float32"},
            {"kernels": "plain", "compute_dtype": "bfloat16"},
        ]

    choices = []
    for candidate in candidates:
        # A setting that the experiment sweeps stays swept, which can make two candidates equal.
        choice = {name: value for name, value in candidate.items() if name not in experiment.sweep}
        if choice not in choices:
            choices.append(choice)
    return choices


def _compile(groups: Iterable[MemberGroup], options: Options, available: Any) -> CompiledGroups:
    """Compile each group's programs, for as many members at once as fit in memory."""
    compiled = []
    for group in groups:
        programs = Programs(group, options, available=available)
        compiled.append((group, programs.fitted(len(group.members))))
    return compiled


def _kernel_outcomes(compiled_choices: Iterable[CompiledGroups]) -> set[tuple[str, str]]:
    """The name of each function given to the kernel compiler, with `COMPILED` or why it wasn't."""
    outcomes = set()
    for compiled_groups in compiled_choices:
        for _, programs in compiled_groups:
            outcomes |= programs.kernels
    return outcomes


def _speed(compiled: CompiledGroups) -> float:
    """Steps a second over the whole experiment, from about a second of each group's training."""
    total_steps = 0.0
    total_seconds = 0.0
    for group, programs in compiled:
        config = group.trainer.config
        with closing(MemberBatch(programs, group.inputs, range(programs.size))) as batch:
            # The first chunk isn't timed. It is slower, and it sets the length of the next.
            batch.train_chunk(config.iterations)
            start_time = time.perf_counter()
            iterations = 0
            for _ in range(2):
                iterations += count_iterations(batch.train_chunk(config.iterations))
            seconds_per_iteration = (time.perf_counter() - start_time) / iterations
        batches = math.ceil(len(group.members) / programs.size)
        total_seconds += seconds_per_iteration * config.iterations * batches
        total_steps += len(group.members) * config.iterations * config.batch_steps
    return total_steps / total_seconds


def _speed_for_ranking(row: Mapping[str, Any]) -> float:
    """A choice's steps a second, with a handicap if it uses bfloat16."""
    if row["settings"].get("compute_dtype") == "bfloat16":
        return row["steps_per_second"] / _MIN_BFLOAT16_GAIN
    return row["steps_per_second"]
