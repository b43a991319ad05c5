"""A study's folder: starting it, going on with it, and checking its winner."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from purejaxppo.config import ADJUSTABLE, UsageError, reopening
from purejaxppo.config import settings as kind
from purejaxppo.experiment import definition
from purejaxppo.experiment import files as experiment_file
from purejaxppo.experiment.experiment import MOST_MEMBERS, Experiment
from purejaxppo.experiment.plan import plan, plan_table
from purejaxppo.runner import launch, machine
from purejaxppo.runs import files
from purejaxppo.runs.directory import MANIFEST as RUN_MANIFEST
from purejaxppo.runs.directory import RunDirectory

MANIFEST = "study.json"
Say = Callable[[str], object]

# Far from the seeds that runs start at, which therefore stay fresh.
_FIRST_SEED, _SEEDS = 1000, 3


def start(
    source: Any, changes: Mapping[str, Any], out: files.Folder | None, say: Say
) -> dict[str, Any]:
    changes = dict(changes)
    search = {
        "trials": kind.whole(1, MOST_MEMBERS)("trials", changes.pop("trials", 32)),
        "batch": kind.whole(1, MOST_MEMBERS)("batch", changes.pop("batch", 8)),
        "check_seeds": kind.whole(1, MOST_MEMBERS)("check_seeds", changes.pop("check_seeds", 8)),
        "prune": kind.switch("prune", changes.pop("prune", True)),
    }
    changes = {"seeds": _SEEDS} | changes | {"samples": None, "sample_seed": 0}
    if not isinstance(changes["seeds"], list):
        changes.setdefault("seed", _FIRST_SEED)
    experiment = plan(source, changes)
    if not experiment.sweep:
        usual = {
            n: x.search for n, x in experiment.declared.items() if x.search and n not in changes
        }
        experiment = plan(source, changes | {"sweep": usual})
    for name in ("pbt_every", "init_from"):
        if getattr(experiment.options, name):
            raise UsageError(f"tune can't be combined with {name}. Drop it.")
    if not experiment.options.eval_episodes:
        raise UsageError("tune ranks trials by evaluation, so eval_episodes can't be 0.")
    if not experiment.sweep:
        raise UsageError("There is nothing to tune. Add a sweep, as in --sweep lr=log:1e-4..1e-2.")

    with files.claimed(out, f"tune-{definition.short_name(source)}") as folder:
        described = definition.describe(experiment)
        manifest = {"format": files.FORMAT, "search": search, "experiment": described}
        definition.keep(experiment, folder)
        files.write_json(folder / MANIFEST, manifest)
        return _tune(folder.absolute(), experiment, manifest, say)


def resume(folder: Path, changes: Mapping[str, Any], say: Say) -> dict[str, Any]:
    changes = dict(changes)
    for name in changes.keys() & {
        "total_steps",
        "tensorboard",
        "wandb",
        "mlflow",
        "checkpoint_seconds",
    }:
        raise UsageError(f"{name} can't change in a study. To extend it, use --trials.")
    with files.locked(folder), reopening():
        manifest = files.read_manifest(folder / MANIFEST)
        manifest["format"] = files.FORMAT
        trials = changes.pop("trials", manifest["search"]["trials"])
        manifest["search"]["trials"] = kind.whole(1, MOST_MEMBERS)("trials", trials)
        experiment = definition.reopen(folder, manifest["experiment"], changes)
        definition.keep(experiment, folder)
        files.write_json(folder / MANIFEST, manifest)
        return _tune(folder.absolute(), experiment, manifest, say)


def _tune(
    folder: Path, experiment: Experiment, manifest: dict[str, Any], say: Say
) -> dict[str, Any]:
    machine.configure()
    from purejaxppo.search.study import Study

    search = manifest["search"]
    study = Study(folder, experiment, manifest, say)
    files.write_json(folder / MANIFEST, manifest | {"prng_impl": study.prng_impl})
    say(f"Tuning {', '.join(experiment.sweep)} in {folder}.")
    study.search()
    ranking = study.ranking()
    best = ranking[0]
    if best["outcome"] != "finished":
        raise UsageError(f"None of the {len(ranking)} trials finished. Narrow the sweep.")

    settings = experiment.settings_at(study.point(best["trial"]))
    table = dataclasses.replace(experiment, settings=settings, sweep={}, copies={}).table()
    kept = {n: value for n, value in table.items() if n not in ("seed", "seeds", "sweep")}
    first = (max(experiment.seeds) + 1) % (2**32 - MOST_MEMBERS)
    seeds = list(range(first, first + search["check_seeds"]))
    say(f"Checking trial {best['trial']} on {len(seeds)} fresh seeds.")
    winner = plan_table(kept, {"seeds": seeds})
    check = _check(folder / f"check-{best['trial']}", winner, study.prng_impl)

    comment = f"Trial {best['trial']} of {len(ranking)}, the best of a search by purejaxppo tune."
    files.write_file(folder / "best.toml", experiment_file.as_toml(kept, comment))
    result = {
        "best": best,
        "check": {"seeds": seeds} | check,
        "trials": ranking,
        "rank_by": experiment.options.rank_by,
    }
    files.write_json(folder / "summary.json", kind.plain(result))
    return kind.plain({"path": str(folder)} | result)


def _check(folder: Path, winner: Experiment, prng_impl: str) -> dict[str, Any]:
    """A search's best score is partly luck, so the figure to report comes from other seeds."""
    adjusted = {name: getattr(winner.options, name) for name in ADJUSTABLE}
    is_begun = (folder / RUN_MANIFEST).exists()
    with (
        launch.resuming(folder, adjusted)
        if is_begun
        else launch.starting(winner, folder, "") as run
    ):
        run.directory.manifest.setdefault("prng_impl", prng_impl)
        run.train(scheduler=None)
    directory = RunDirectory(folder)
    outcomes = [directory.outcome(member) for member in range(directory.size)]
    sound = [each for each in outcomes if not each["diverged"]]

    def mean(column: str) -> float | None:
        finite = [each[column] for each in sound if each[column] is not None]
        return statistics.fmean(finite) if finite else None

    return {
        **{name: mean(name) for name in ("eval_return", directory.ranking.eval_metric)},
        "eval_returns": [each["eval_return"] for each in outcomes],
        "diverged": len(outcomes) - len(sound),
    }
