"""A study's folder: starting the study, resuming it, and checking its best trial on fresh seeds.

A study is one search for good settings. A trial is one choice of settings in it, and a point is
that trial's value for each swept setting. The manifest is the study's file `study.json`.
"""

import dataclasses
import shutil
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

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

if TYPE_CHECKING:
    from purejaxppo.search.study import Search

MANIFEST = "study.json"
Say = Callable[[str], object]

# Runs count their seeds from 0, so a later run doesn't use the seeds that were tuned on.
_FIRST_SEED = 1000
# The defaults of a search.
TRIALS = 32
BATCH = 8  # trials that train at once
SEEDS = 3  # for each trial
CHECK_SEEDS = 8  # on which the best trial is trained again
# A run may change these when it is resumed, but a study may not.
_FIXED_IN_A_STUDY = ("total_steps", "tensorboard", "wandb", "mlflow", "checkpoint_seconds")


class Found(NamedTuple):
    """The result of a study."""

    summary: dict[str, Any]  # as summary.json has it, with the study's `path`
    settings: dict[str, Any]  # the best trial's values of the swept settings
    winner: Experiment  # that trial, on fresh seeds
    check: Path  # the folder of the winner's run


def start(
    source: Any,
    changes: Mapping[str, Any],
    out: files.Folder | None,
    say: Say,
    resume: bool = False,
    progress: bool | None = None,
) -> Found:
    """Run a new study.

    Args:
        source: What to train, as for a run: an environment, a preset or an experiment file.
        changes: Settings that override those of `source`, and the search's own, such as `trials`.
        out: The study's folder, or None for a new one.
        say: It is called with each line of progress.
        resume: Continue the study in `out`, if that holds this same one.
        progress: Whether the final check shows its progress.
    """
    changes = dict(changes)
    again = launch.Rerun(resume, changes.pop("use_edits", False))
    search_settings, experiment = _plan(source, changes)
    if again.goes_on(out, MANIFEST) and out is not None:
        folder = local_path(out)
        with files.locked(folder):
            manifest = files.read_manifest(folder / MANIFEST)
            stored = manifest["search"]
            differences = []
            for name, value in search_settings.items():
                if name != "trials" and stored[name] != value:  # a study may be extended
                    differences.append((name, stored[name], value))
            rerun.refuse_differences(folder, differences)
            experiment = rerun.continued(
                experiment, folder, manifest["experiment"], again.use_edits, ["total_steps"]
            )
            return _tune(folder, experiment, manifest | {"search": search_settings}, say, progress)
    with files.claimed(out, f"tune-{definition.short_name(source)}") as folder:
        manifest = {"search": search_settings, "experiment": definition.describe(experiment)}
        return _tune(folder, experiment, manifest, say, progress)


def _plan(source: Any, changes: dict[str, Any]) -> tuple[dict[str, Any], Experiment]:
    """Split `changes` into the search's own settings, and the experiment that is searched."""
    parse_count = kind.whole(1, MOST_MEMBERS)
    search_settings = {}
    for name, default in {"trials": TRIALS, "batch": BATCH, "check_seeds": CHECK_SEEDS}.items():
        search_settings[name] = parse_count(name, changes.pop(name, default))
    search_settings["prune"] = kind.switch("prune", changes.pop("prune", True))
    changes = {"seeds": SEEDS} | changes | {"samples": None, "sample_seed": 0}
    if not sweeps.is_list(changes["seeds"]):
        changes.setdefault("seed", _FIRST_SEED)
    experiment = plan(source, changes)
    if not experiment.sweep:
        default_sweep = {}
        for name, setting in experiment.declared.items():
            if setting.search and name not in changes:
                default_sweep[name] = setting.search
        experiment = plan(source, changes | {"sweep": default_sweep})
    for name in ("pbt_every", "init_from"):
        if getattr(experiment.options, name):
            raise UsageError(f"tune can't be combined with {name}. Drop it.")
    if not experiment.options.eval_episodes:
        raise UsageError("tune ranks trials by evaluation, so eval_episodes can't be 0.")
    if not experiment.sweep:
        raise UsageError("There is nothing to tune. Add a sweep, as in --sweep lr=log:1e-4..1e-2.")
    return search_settings, experiment


def resume(folder: Path, changes: Mapping[str, Any], say: Say) -> Found:
    """Continue the study in `folder`. `changes` may raise its number of `trials`."""
    changes = dict(changes)
    for name in _FIXED_IN_A_STUDY:
        if name in changes:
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
    """Search, train the best trial again on fresh seeds, and write the study's results."""
    folder = folder.absolute()
    search = _open_search(folder, experiment, manifest, say)
    say(f"Tuning {', '.join(experiment.sweep)} in {folder}.")
    search.run()
    ranking = search.ranking()
    best = ranking[0]
    if best["outcome"] != "finished":
        raise UsageError(f"None of the {len(ranking)} trials finished. Narrow the sweep.")

    point = search.point(best["trial"])
    table = _table_at(experiment, point)
    first_seed = (max(experiment.seeds) + 1) % (2**32 - MOST_MEMBERS)
    seeds = list(range(first_seed, first_seed + manifest["search"]["check_seeds"]))
    say(f"Checking trial {best['trial']} on {len(seeds)} fresh seeds.")
    winner = plan_table(table, {"seeds": seeds})
    check_folder = folder / f"check-{best['trial']}"
    _train_winner(check_folder, winner, search.prng_impl, progress)
    check = {"seeds": seeds} | _scores_of(check_folder)

    comment = f"Trial {best['trial']} of {len(ranking)}, the best of a search by purejaxppo tune."
    write_file(folder / "best.toml", experiment_file.as_toml(table, comment))
    summary = {
        "best": best,
        "check": check,
        "trials": ranking,
        "rank_by": experiment.options.rank_by,
    }
    files.write_json(folder / "summary.json", kind.plain(summary))
    chosen = {name: choice.value for name, choice in point.items()}
    return Found(kind.plain({"path": str(folder)} | summary), chosen, winner, check_folder)


def _open_search(
    folder: Path, experiment: Experiment, manifest: dict[str, Any], say: Say
) -> "Search":
    """Write what is needed to resume the study, and prepare its search."""
    manifest = manifest | {"format": files.FORMAT}
    experiment_file.refuse_missing_objects(experiment.table())
    definition.keep(experiment, folder)
    files.write_json(folder / MANIFEST, manifest)
    # Optuna takes a while to import, and the study can be resumed if that is interrupted.
    from purejaxppo.search.study import Search

    search = Search(folder, experiment, manifest, say)
    files.write_json(
        folder / MANIFEST,
        manifest | {"prng_impl": search.prng_impl, "fingerprints": search.fingerprints},
    )
    return search


def _table_at(experiment: Experiment, point: sweeps.Point) -> dict[str, Any]:
    """The content of an experiment file for one point of the sweep, without seeds."""
    settings = experiment.settings_at(point)
    table = dataclasses.replace(experiment, settings=settings, sweep={}, copies={}).table()
    return {name: value for name, value in table.items() if name not in ("seed", "seeds", "sweep")}


def describe_check(summary: Mapping[str, Any]) -> str:
    """The sentence that gives the winner's score, with the number of seeds behind it."""
    check = summary["check"]
    ranking = read_ranking(summary["rank_by"])
    trial = summary["best"]["trial"]
    seeds = len(check["seeds"])
    score = check[ranking.eval_metric]
    if score is None:
        cause = f"{check['diverged']} of them diverged" if check["diverged"] else "one gave NaN"
        return f"Trial {trial} has no score on {seeds} fresh seeds, since {cause}."
    metric = "" if ranking == Ranking() else f" in {ranking.eval_metric}"
    if ranking.sign < 0:
        metric += ", where the lowest is best,"
    return f"Trial {trial} scores {score:.5g}{metric} on {seeds} fresh seeds."


def _train_winner(folder: Path, winner: Experiment, prng_impl: str, progress: bool | None) -> None:
    """Train the best trial again in `folder`, or resume doing so.

    A search's best score is partly luck, so the figure to report comes from these other seeds.
    """
    if (folder / RUN_MANIFEST).exists():
        adjusted = {name: getattr(winner.options, name) for name in ADJUSTABLE}
        opening = launch.resuming(folder, adjusted | definition.objects_of(winner))
    else:
        opening = launch.starting(winner, folder, "")
    with opening as run:
        run.directory.manifest.setdefault("prng_impl", prng_impl)
        # The study has copies of its opponent and teachers, whose originals may have moved.
        study_folder = folder.parent
        if (study_folder / "given").is_dir():
            for name in ("given", "code"):
                if (study_folder / name).is_dir():
                    shutil.copytree(study_folder / name, folder / name, dirs_exist_ok=True)
        run.train(None, progress, strict=False)  # the study has checked these settings


def _scores_of(folder: Path) -> dict[str, Any]:
    """The scores of the winner's run, as summary.json gives them."""
    directory = RunDirectory(folder)
    outcomes = [directory.outcome(member) for member in range(directory.size)]
    diverged = sum(outcome["diverged"] for outcome in outcomes)

    def mean(column: str) -> float | None:
        """The mean over seeds, or None if any lacks a score, since the rest would be biased."""
        scores = [outcome[column] for outcome in outcomes]
        return None if diverged or None in scores else statistics.fmean(scores)

    return {
        "eval_return": mean("eval_return"),
        directory.ranking.eval_metric: mean(directory.ranking.eval_metric),
        "eval_returns": [outcome["eval_return"] for outcome in outcomes],
        "diverged": diverged,
    }
