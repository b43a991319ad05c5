"""What each command does. `arguments.py` declares and explains the arguments of these functions.

JAX and pandas are slow to import, so each command imports what it needs, when it needs it.
"""

import json
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from purejaxppo.cli import flags
from purejaxppo.cli.defaults import describe_batch_defaults
from purejaxppo.cli.output import (
    member_records,
    print_benchmark,
    print_study,
    print_summary,
    stdout_to_stderr,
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


class _Cluster(NamedTuple):
    """How to join the other processes. JAX detects each field that is None."""

    coordinator: str | None
    processes: int | None
    process_id: int | None


def train(
    experiment: str,
    out: str | None,
    as_json: bool,
    report: bool,
    resume: bool,
    use_edits: bool,
    sweep: list[str],
    **changes: Any,
) -> None:
    """Train `experiment`, with `changes` to its settings."""
    cluster = _pop_cluster(changes)
    folder = None if out is None else local_path(out)
    _configure_jax(cluster)
    changes["sweep"] = flags.read_sweep(sweep)
    planned = plan(experiment, changes)
    from purejaxppo.runner import launch

    name = definition.short_name(experiment)
    with launch.launching(planned, folder, name, launch.Rerun(resume, use_edits)) as started:
        _train(started, as_json, report)


def resume(run: str, as_json: bool, report: bool, **changes: Any) -> None:
    """Continue the run or the study in the folder `run`, with `changes` to its settings."""
    cluster = _pop_cluster(changes)
    path = local_path(run)
    from purejaxppo.runner import launch
    from purejaxppo.search import tune

    is_study = (path / tune.MANIFEST).exists()
    if is_study and (cluster is not None or report):
        raise UsageError(f"{path} is a study, which takes neither --distributed nor --report.")
    _configure_jax(cluster)
    if is_study:
        with stdout_to_stderr():
            found = tune.resume(path, changes, print)
        print_study(found.summary, as_json)
    else:
        with launch.resuming(path, changes) as resumed:
            _train(resumed, as_json, report)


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
    """Play new episodes with each member of `run`, and print their scores."""
    eval_options = _pop_eval_options(changes)
    directory, experiment = _open_run(run, changes)
    with stdout_to_stderr():
        from purejaxppo.runner.saved import SavedMembers

        saved = SavedMembers(directory, experiment)
        outcomes = saved.evaluate(
            episodes=episodes, greedy=greedy, seed=seed, best=best, step=step, **eval_options
        )
    if as_json:
        print(json.dumps({"members": member_records(experiment, outcomes)}))
    else:
        print_summary(directory.summary_table(outcomes), directory.ranking)


def export(run: str, out: str, best: bool, greedy: bool | None, **changes: Any) -> None:
    """Write a policy of `run` to the file `out`, and print that file's path."""
    choices = _pop_given(changes, "member", "step", "opset")
    # `load` executes the run's code if it gets any change, so switches that are off are left out.
    changes = {name: value for name, value in changes.items() if value is not False}
    _configure_jax()
    with stdout_to_stderr():
        from purejaxppo.api.run import load

        path = load(run, **changes).export(out, best=best, greedy=greedy, **choices)
    print(path)


def video(run: str, out: str | None, best: bool, greedy: bool | None, **changes: Any) -> None:
    """Write one episode of a member of `run` as a video, and print that file's path."""
    choices = _pop_given(changes, "member", "step", "seed", "steps")
    keep_off_accelerators()
    directory, experiment = _open_run(run, changes)
    with stdout_to_stderr():
        from purejaxppo.api.results import Run

        opened = Run(directory, lambda: experiment)
        recorded = opened.video(out, best=best, greedy=greedy, **choices)
        print(f"{recorded.steps:,} steps, with a return of {recorded.episode_return:.5g}.")
    print(recorded.path)


def debug(run: str, member: int | None = None, **changes: Any) -> None:
    """Print which line gave the first NaN or infinity in `run`."""
    directory, experiment = _open_run(run, changes)
    with stdout_to_stderr():
        from purejaxppo.api.results import Run

        diagnosis = Run(directory, lambda: experiment).debug(member)
    print(diagnosis)


def tune(
    experiment: str,
    out: str | None,
    as_json: bool,
    resume: bool,
    sweep: list[str],
    **changes: Any,
) -> None:
    """Search the sweep of `experiment`, and print the best trials."""
    from purejaxppo.search.tune import start

    _configure_jax()
    changes["sweep"] = flags.read_sweep(sweep)
    with stdout_to_stderr():
        found = start(experiment, changes, out, print, resume)
    print_study(found.summary, as_json)


def benchmark(experiment: str, as_json: bool, sweep: list[str], **changes: Any) -> None:
    """Time `experiment` with several settings, and print the fastest."""
    changes["sweep"] = flags.read_sweep(sweep)
    planned = plan(experiment, changes)
    _configure_jax()
    with stdout_to_stderr():
        from purejaxppo.runner.benchmark import benchmark

        result = benchmark(planned, print)
    print_benchmark(result, as_json)


def presets(name: str | None) -> None:
    """Print the file of the preset `name`, or without a name, list the presets."""
    if name is None:
        width = max(len(preset) for preset in PRESETS)
        lines = [f"{preset:{width}}  {describe_preset(preset)}" for preset in PRESETS]
        print("\n".join(lines))
    elif name in PRESETS:
        print(PRESETS[name].read_text(encoding="utf-8"), end="")
    else:
        raise unknown_name("preset", name, PRESETS)


def algorithms(name: str | None) -> None:
    """Print the code of the algorithm `name`, or without a name, list the algorithms."""
    if name is None:
        lines = []
        for algorithm in BUILT_IN:
            title = _source_of(algorithm).splitlines()[0].strip('"')
            lines.append(f"{algorithm}  {title}")
        print("\n".join(lines))
    else:
        algorithm = settings.choice(BUILT_IN)("algorithm", name)
        # Python reads its files as UTF-8, so this mustn't follow the terminal's encoding.
        sys.stdout.buffer.write(_source_of(algorithm).encode("utf-8"))


def check_env(env: str, steps: int = 200, seed: int = 0, **dotted_flags: Any) -> None:
    """Test the environment `env` with random actions, and print its default network."""
    from purejaxppo import Trainer, check_env, make

    tables: dict[str, Any] = {}
    for name, value in dotted_flags.items():
        tables = merged(tables, name, value)
    env_options = settings.table("env_options", tables.pop("env_options", {}))
    environment = make(env, **env_options)
    if tables:
        unknown = next(iter(tables))
        raise UsageError(f"check-env takes no {unknown}. See purejaxppo check-env --help.")
    check_env(environment, steps=steps, seed=seed)
    print(f"{env} passed {steps} steps. The default network for it:")
    print(Trainer(environment).describe())


def _source_of(algorithm: str) -> str:
    return (FOLDER / f"{algorithm}.py").read_text(encoding="utf-8")


def _pop_given(arguments: dict[str, Any], *names: str) -> dict[str, Any]:
    """Remove from `arguments` the flags in `names` that were typed, and return them."""
    given = {}
    for name in names:
        if name in arguments:
            given[name] = arguments.pop(name)
    return given


def _pop_cluster(arguments: dict[str, Any]) -> _Cluster | None:
    """Take the flags for several processes out of `arguments`. None means a single process."""
    cluster = _Cluster(
        coordinator=arguments.pop("coordinator", None),
        processes=arguments.pop("processes", None),
        process_id=arguments.pop("process_id", None),
    )
    is_distributed = arguments.pop("distributed", False)
    if is_distributed or any(value is not None for value in cluster):
        return cluster
    return None


def _pop_eval_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Take the flags that say what to play out of `arguments`, as options that begin with eval_."""
    options: dict[str, Any] = {}
    for name in list(arguments):
        if name == "env":
            continue  # It names the new place of the run's own environment.
        short_name = name.removeprefix("eval_")
        if short_name.startswith(("env", "max_steps")):
            options = merged(options, f"eval_{short_name}", arguments.pop(name))
    return options


def _configure_jax(cluster: _Cluster | None = None) -> None:
    """Set JAX up for this machine, and join the other processes if there are any."""
    from purejaxppo.runner import machine, processes

    machine.configure(is_cluster=cluster is not None)
    if cluster is not None:
        with stdout_to_stderr():
            processes.join(cluster.coordinator, cluster.processes, cluster.process_id)


def _open_run(run: str, changes: Mapping[str, Any]) -> tuple[RunDirectory, Experiment]:
    """Read the run's folder and its experiment, with `changes` to its settings, and set JAX up."""
    directory = RunDirectory(run)
    experiment = definition.reopen(directory.path, directory.manifest["experiment"], changes)
    _configure_jax()
    return directory, experiment


def _train(launch: "Launch", as_json: bool, report: bool) -> None:
    """Train a new or a resumed run, and print its results."""
    from purejaxppo.runner import processes
    from purejaxppo.runs.warnings import describe_warnings
    from purejaxppo.search import pbt

    def announce(devices: str) -> None:
        size = launch.directory.size
        members = "1 member" if size == 1 else f"{size} members"
        print(f"Training {members} on {devices}, in {launch.directory.path}", flush=True)
        for sentence in describe_batch_defaults(launch.experiment):
            print(sentence, flush=True)

    with stdout_to_stderr():
        launch.train(pbt.scheduler_for(launch.experiment), announce=announce)
    if not processes.is_writer():
        return  # Of several processes, only the first one prints the results.

    directory = RunDirectory(launch.directory.path)  # It is read again, now that it has results.
    for sentence in describe_warnings(directory):
        print(f"Warning: {sentence}", file=sys.stderr)
    _print_results(launch.experiment, directory, as_json)
    if report:
        from purejaxppo.viz.page.report import write_report

        with stdout_to_stderr():
            # Training has just executed the run's code, so the replay may do so too.
            path = write_report([directory.path], None, replay=True, run_code=True)
            print(f"Report: {path}")


def _print_results(experiment: Experiment, directory: RunDirectory, as_json: bool) -> None:
    """Print each member's scores and the speed of training, as a table or as JSON."""
    steps_per_second = directory.steps_per_second
    compile_seconds = directory.summary["compile_seconds"]
    if as_json:
        outcomes = [directory.outcome(member) for member in range(directory.size)]
        results = {
            "members": member_records(experiment, outcomes),
            "steps_per_second": steps_per_second,
            "compile_seconds": compile_seconds,
            "path": str(directory.path),
        }
        print(json.dumps(results))
    else:
        print_summary(directory.summary_table(), directory.ranking)
        print(f"{steps_per_second:,.0f} steps/s; compiled in {compile_seconds:.1f} s.")
