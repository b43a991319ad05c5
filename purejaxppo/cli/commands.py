"""What each command does. Heavy imports wait until a command needs them."""

import json
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from purejaxppo.cli import flags
from purejaxppo.cli.defaults import describe_batch_defaults
from purejaxppo.cli.output import (
    member_records,
    print_benchmark,
    print_study,
    print_summary,
    quiet_stdout,
)
from purejaxppo.cli.viewers import keep_off_accelerators
from purejaxppo.config import UsageError, local_path, settings, unknown_name
from purejaxppo.config.algorithms import BUILT_IN, FOLDER
from purejaxppo.experiment import definition
from purejaxppo.experiment.experiment import Experiment
from purejaxppo.experiment.members import merged
from purejaxppo.experiment.plan import plan
from purejaxppo.experiment.presets import PRESETS, describe_preset
from purejaxppo.runs.directory import RunDirectory

if TYPE_CHECKING:
    from purejaxppo.runner.launch import Launch


def train(
    experiment: str,
    out: str | None,
    as_json: bool,
    report: bool,
    resume: bool,
    use_edits: bool,
    sweep: list[str],
    **arguments: Any,
) -> None:
    cluster = _take_cluster(arguments)
    folder = None if out is None else local_path(out)
    _configure(cluster)
    planned = plan(experiment, arguments | {"sweep": flags.read_sweep(sweep)})
    from purejaxppo.runner import launch

    again = launch.Rerun(resume, use_edits)
    with launch.launching(planned, folder, definition.short_name(experiment), again) as started:
        _train(started, as_json, report)


def resume(run: str, as_json: bool, report: bool, **changes: Any) -> None:
    cluster, path = _take_cluster(changes), local_path(run)
    from purejaxppo.runner import launch
    from purejaxppo.search import tune

    if (path / tune.MANIFEST).exists():
        if cluster or report:
            raise UsageError(f"{path} is a study, which takes neither --distributed nor --report.")
        _configure()
        with quiet_stdout():
            found = tune.resume(path, changes, print)
        return print_study(found.summary, as_json)
    _configure(cluster)
    with launch.resuming(path, changes) as resumed:
        return _train(resumed, as_json, report)


def evaluate(
    run: str,
    as_json: bool,
    best: bool,
    greedy: bool | None,
    episodes: int = 128,
    seed: int = 1,
    step: int | None = None,
    **changes: Any,
) -> None:
    played = _take_evaluation(changes)
    directory, experiment = _open(run, changes)
    with quiet_stdout():
        from purejaxppo.runner.saved import SavedMembers

        saved = SavedMembers(directory, experiment)
        outcomes = saved.evaluate(
            episodes=episodes, greedy=greedy, seed=seed, best=best, step=step, **played
        )
    if as_json:
        print(json.dumps({"members": member_records(experiment, outcomes)}))
    else:
        print_summary(directory.summary_table(outcomes), directory.ranking)


def export(run: str, out: str, best: bool, greedy: bool | None, **arguments: Any) -> None:
    choices = {
        name: arguments.pop(name) for name in ("member", "step", "opset") if name in arguments
    }
    _configure()
    with quiet_stdout():
        from purejaxppo.api.run import load

        arguments = {name: value for name, value in arguments.items() if value is not False}
        path = load(run, **arguments).export(out, best=best, greedy=greedy, **choices)
    print(path)


def video(run: str, out: str | None, best: bool, greedy: bool | None, **arguments: Any) -> None:
    choices = {
        name: arguments.pop(name)
        for name in ("member", "step", "seed", "steps")
        if name in arguments
    }
    directory, experiment = _open(run, arguments, on_cpu=True)
    with quiet_stdout():
        from purejaxppo.api.results import Run

        made = Run(directory, lambda: experiment).video(out, best=best, greedy=greedy, **choices)
        print(f"{made.steps:,} steps, with a return of {made.episode_return:.5g}.")
    print(made.path)


def debug(run: str, member: int | None = None, **changes: Any) -> None:
    directory, experiment = _open(run, changes)
    with quiet_stdout():
        from purejaxppo.api.results import Run

        diagnosis = Run(directory, lambda: experiment).debug(member)
    print(diagnosis)


def tune(
    experiment: str,
    out: str | None,
    as_json: bool,
    resume: bool,
    sweep: list[str],
    **arguments: Any,
) -> None:
    from purejaxppo.search.tune import start

    _configure()
    with quiet_stdout():
        changes = arguments | {"sweep": flags.read_sweep(sweep)}
        found = start(experiment, changes, out, print, resume)
    print_study(found.summary, as_json)


def benchmark(experiment: str, as_json: bool, sweep: list[str], **arguments: Any) -> None:
    planned = plan(experiment, arguments | {"sweep": flags.read_sweep(sweep)})
    _configure()
    with quiet_stdout():
        from purejaxppo.runner.benchmark import benchmark

        result = benchmark(planned, print)
    print_benchmark(result, as_json)


def presets(name: str | None) -> None:
    if name is None:
        width = max(map(len, PRESETS))
        print("\n".join(f"{each:{width}}  {describe_preset(each)}" for each in PRESETS))
    elif name in PRESETS:
        print(PRESETS[name].read_text(encoding="utf-8"), end="")
    else:
        raise unknown_name("preset", name, PRESETS)


def algorithms(name: str | None) -> None:
    texts = {x: (FOLDER / f"{x}.py").read_text(encoding="utf-8") for x in BUILT_IN}
    if name is None:
        print("\n".join(f"{x}  {text.splitlines()[0].strip(chr(34))}" for x, text in texts.items()))
    else:  # as bytes, since Python reads its files as UTF-8 whatever the terminal's encoding
        sys.stdout.buffer.write(texts[settings.choice(BUILT_IN)("algorithm", name)].encode())


def check_env(env: str, steps: int = 200, seed: int = 0, **changes: Any) -> None:
    from purejaxppo import Trainer, check_env, make

    arguments: dict[str, Any] = {}
    for name, value in changes.items():
        arguments = merged(arguments, name, value)
    built = make(env, **settings.table("env_options", arguments.pop("env_options", {})))
    for name in arguments:
        raise UsageError(f"check-env takes no {name}. See purejaxppo check-env --help.")
    check_env(built, steps=steps, seed=seed)
    print(f"{env} passed {steps} steps. The default network for it:")
    print(Trainer(built).describe())


def _take_cluster(arguments: dict[str, Any]) -> list[Any] | None:
    cluster = [arguments.pop(name, None) for name in ("coordinator", "processes", "process_id")]
    is_asked = arguments.pop("distributed", False) or any(each is not None for each in cluster)
    return cluster if is_asked else None


def _take_evaluation(changes: dict[str, Any]) -> dict[str, Any]:
    """The flags that say what to play, as `eval_` options. `--env` names code that has moved."""
    taken: dict[str, Any] = {}
    for name in [x for x in changes if x.removeprefix("eval_").startswith(("env", "max_steps"))]:
        if name != "env":
            taken = merged(taken, f"eval_{name.removeprefix('eval_')}", changes.pop(name))
    return taken


def _configure(cluster: list[Any] | None = None) -> None:
    from purejaxppo.runner import machine, processes

    machine.configure(is_cluster=bool(cluster))
    if cluster:
        with quiet_stdout():
            processes.join(*cluster)


def _open(
    run: str, changes: Mapping[str, Any], on_cpu: bool = False
) -> tuple[RunDirectory, Experiment]:
    if on_cpu:
        keep_off_accelerators()
    directory = RunDirectory(run)
    experiment = definition.reopen(directory.path, directory.manifest["experiment"], changes)
    _configure()
    return directory, experiment


def _train(held: "Launch", as_json: bool, report: bool) -> None:
    from purejaxppo.runner import processes
    from purejaxppo.runs.warnings import describe_warnings
    from purejaxppo.search import pbt

    def announce(path: str) -> None:
        count = f"{held.directory.size} member{'s' * (held.directory.size > 1)}"
        print(f"Training {count} on {path}, in {held.directory.path}", flush=True)
        for sentence in describe_batch_defaults(held.experiment):
            print(sentence, flush=True)

    with quiet_stdout():
        held.train(pbt.scheduler_for(held.experiment), announce=announce)
    if not processes.is_writer():
        return
    directory = RunDirectory(held.directory.path)
    for sentence in describe_warnings(directory):
        print(f"Warning: {sentence}", file=sys.stderr)
    speed, compiling = directory.steps_per_second, directory.summary["compile_seconds"]
    if as_json:
        members = member_records(held.experiment, [*map(directory.outcome, range(directory.size))])
        timing = {"steps_per_second": speed, "compile_seconds": compiling}
        print(json.dumps({"members": members, **timing, "path": str(directory.path)}))
    else:
        print_summary(directory.summary_table(), directory.ranking)
        print(f"{speed:,.0f} steps/s; compiled in {compiling:.1f} s.")
    if report:
        from purejaxppo.viz.page.report import write_report

        with quiet_stdout():
            # Its code has just been run for training.
            print(f"Report: {write_report([directory.path], None, replay=True, run_code=True)}")
