"""A study's folder: starting it, going on with it, and checking its winner."""

import dataclasses
import shutil
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from purejaxppo.config import ADJUSTABLE, Ranking, UsageError, local_path, read_ranking
from purejaxppo.config import settings as kind
from purejaxppo.config.writing import write_file
from purejaxppo.experiment import definition, rerun, sweeps
from purejaxppo.experiment import files as experiment_file
from purejaxppo.experiment.experiment import MOST_MEMBERS, Experiment
from purejaxppo.experiment.plan import plan, plan_table
from purejaxppo.runner import launch
from purejaxppo.runs import files
from purejaxppo.runs.directory import MANIFEST as RUN_MANIFEST
from purejaxppo.runs.directory import RunDirectory

MANIFEST = "study.json"
Say = Callable[[str], object]

# Far from the seeds that runs start at, which therefore stay fresh.
_FIRST_SEED = 1000
TRIALS, BATCH, SEEDS, CHECK_SEEDS = 32, 8, 3, 8


class Found(NamedTuple):
    summary: dict[str, Any]  # as summary.json has it, with the study's `path`
    settings: dict[str, Any]  # the best trial's values of the swept settings
    winner: Experiment  # that trial, on fresh seeds
    check: Path  # its run


def start(
    source: Any,
    changes: Mapping[str, Any],
    out: files.Folder | None,
    say: Say,
    resume: bool = False,
    progress: bool | None = None,
) -> Found:
    """With `resume`, it goes on if `out` holds this same study."""
    changes = dict(changes)
    again = launch.Rerun(resume, changes.pop("use_edits", False))
    search, experiment = _plan(source, changes)
    if again.goes_on(out, MANIFEST) and out is not None:
        folder = local_path(out)
        with files.locked(folder):
            manifest = files.read_manifest(folder / MANIFEST)
            stored, described = (
                manifest["search"] | {"trials": search["trials"]},
                manifest["experiment"],
            )
            differences = [
                (name, stored[name], x) for name, x in search.items() if stored[name] != x
            ]
            rerun.refuse_differences(folder, differences)
            experiment = rerun.continued(
                experiment, folder, described, again.use_edits, ["total_steps"]
            )
            return _tune(folder, experiment, manifest | {"search": search}, say, progress)
    with files.claimed(out, f"tune-{definition.short_name(source)}") as folder:
        manifest = {"search": search, "experiment": definition.describe(experiment)}
        return _tune(folder, experiment, manifest, say, progress)


def _plan(source: Any, changes: dict[str, Any]) -> tuple[dict[str, Any], Experiment]:
    """How to search, and what."""
    counts = {"trials": TRIALS, "batch": BATCH, "check_seeds": CHECK_SEEDS}
    search = {n: kind.whole(1, MOST_MEMBERS)(n, changes.pop(n, x)) for n, x in counts.items()}
    search["prune"] = kind.switch("prune", changes.pop("prune", True))
    changes = {"seeds": SEEDS} | changes | {"samples": None, "sample_seed": 0}
    if not sweeps.is_list(changes["seeds"]):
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
    return search, experiment


def resume(folder: Path, changes: Mapping[str, Any], say: Say) -> Found:
    changes = dict(changes)
    for name in changes.keys() & {
        "total_steps",
        "tensorboard",
        "wandb",
        "mlflow",
        "checkpoint_seconds",
    }:
        raise UsageError(f"{name} can't change in a study. To extend it, use --trials.")
    with files.locked(folder):
        manifest = files.read_manifest(folder / MANIFEST)
        trials = changes.pop("trials", manifest["search"]["trials"])
        manifest["search"]["trials"] = kind.whole(1, MOST_MEMBERS)("trials", trials)
        experiment = definition.reopen(folder, manifest["experiment"], changes)
        return _tune(folder, experiment, manifest, say, progress=None)


def _tune(
    folder: Path, experiment: Experiment, manifest: dict[str, Any], say: Say, progress: bool | None
) -> Found:
    folder, manifest = folder.absolute(), manifest | {"format": files.FORMAT}
    experiment_file.refuse_missing_objects(experiment.table())
    definition.keep(experiment, folder)
    files.write_json(folder / MANIFEST, manifest)
    from purejaxppo.search.study import Study

    search = manifest["search"]
    study = Study(folder, experiment, manifest, say)
    files.write_json(
        folder / MANIFEST,
        manifest | {"prng_impl": study.prng_impl, "fingerprints": study.fingerprints},
    )
    say(f"Tuning {', '.join(experiment.sweep)} in {folder}.")
    study.search()
    ranking = study.ranking()
    best = ranking[0]
    if best["outcome"] != "finished":
        raise UsageError(f"None of the {len(ranking)} trials finished. Narrow the sweep.")

    point = study.point(best["trial"])
    settings = experiment.settings_at(point)
    table = dataclasses.replace(experiment, settings=settings, sweep={}, copies={}).table()
    kept = {n: value for n, value in table.items() if n not in ("seed", "seeds", "sweep")}
    first = (max(experiment.seeds) + 1) % (2**32 - MOST_MEMBERS)
    seeds = list(range(first, first + search["check_seeds"]))
    say(f"Checking trial {best['trial']} on {len(seeds)} fresh seeds.")
    winner = plan_table(kept, {"seeds": seeds})
    check_folder = folder / f"check-{best['trial']}"
    check = _check(check_folder, winner, study.prng_impl, progress)

    comment = f"Trial {best['trial']} of {len(ranking)}, the best of a search by purejaxppo tune."
    write_file(folder / "best.toml", experiment_file.as_toml(kept, comment))
    result = {
        "best": best,
        "check": {"seeds": seeds} | check,
        "trials": ranking,
        "rank_by": experiment.options.rank_by,
    }
    files.write_json(folder / "summary.json", kind.plain(result))
    chosen = {name: choice.value for name, choice in point.items()}
    return Found(kind.plain({"path": str(folder)} | result), chosen, winner, check_folder)


def describe_check(summary: Mapping[str, Any]) -> str:
    """The sentence that gives the winner's score, with the number of seeds behind it."""
    check, ranking = summary["check"], read_ranking(summary["rank_by"])
    trial, seeds, score = summary["best"]["trial"], len(check["seeds"]), check[ranking.eval_metric]
    if score is None:
        cause = f"{check['diverged']} of them diverged" if check["diverged"] else "one gave NaN"
        return f"Trial {trial} has no score on {seeds} fresh seeds, since {cause}."
    metric = "" if ranking == Ranking() else f" in {ranking.eval_metric}"
    if ranking.sign < 0:
        metric += ", where the lowest is best,"
    return f"Trial {trial} scores {score:.5g}{metric} on {seeds} fresh seeds."


def _check(
    folder: Path, winner: Experiment, prng_impl: str, progress: bool | None
) -> dict[str, Any]:
    """A search's best score is partly luck, so the figure to report comes from other seeds."""
    adjusted = {name: getattr(winner.options, name) for name in ADJUSTABLE}
    is_begun = (folder / RUN_MANIFEST).exists()
    with (
        launch.resuming(folder, adjusted | definition.objects_of(winner))
        if is_begun
        else launch.starting(winner, folder, "") as run
    ):
        run.directory.manifest.setdefault("prng_impl", prng_impl)
        for kept in "given", "code":  # the study's opponent and teachers, which may have moved
            if (folder.parent / "given").is_dir() and (folder.parent / kept).is_dir():
                shutil.copytree(folder.parent / kept, folder / kept, dirs_exist_ok=True)
        run.train(None, progress, strict=False)  # the study has checked these settings
    directory = RunDirectory(folder)
    outcomes = [directory.outcome(member) for member in range(directory.size)]
    diverged = sum(each["diverged"] for each in outcomes)

    def mean(column: str) -> float | None:
        """None unless every seed has a score, since the rest would be a biased sample."""
        scores = [each[column] for each in outcomes]
        return None if diverged or None in scores else statistics.fmean(scores)

    return {
        **{name: mean(name) for name in ("eval_return", directory.ranking.eval_metric)},
        "eval_returns": [each["eval_return"] for each in outcomes],
        "diverged": diverged,
    }
