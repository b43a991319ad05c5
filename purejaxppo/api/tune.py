"""`pj.tune`, which searches for good settings. A trial is one choice of settings that it tries."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from purejaxppo.api.results import Run
from purejaxppo.runner import compilation_cache
from purejaxppo.runner.progress import is_watched
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.runs.files import Folder
from purejaxppo.search import tune as search

_TRIALS_SHOWN = 10


class Study:
    """A finished search, as `tune` returns it.

    Attributes:
        path: The study's folder. Its `best.toml` is the winner as an experiment file.
        trials: A row for each trial, with the best first: `trial`, its settings, `outcome`, its
            last `score`, and the `rounds` that it trained, of at most four.
        best: The winner's values of the swept settings, to pass on to `run`.
        check: The run in which the winner was trained again, on fresh seeds. Report this run's
            score, since the best score in a search is partly luck.
    """

    def __init__(self, found: search.Found) -> None:
        summary = found.summary
        rows = [_trial_row(trial) for trial in summary["trials"]]
        self.path: Path = Path(summary["path"])
        self.trials: pd.DataFrame = pd.DataFrame(rows)
        self.best: dict[str, Any] = found.settings
        self.check: Run = Run(RunDirectory(found.check), lambda: found.winner)
        self._winners_score_text = search.describe_check(summary)

    def __repr__(self) -> str:
        title = f"Study of {len(self.trials)} trials in {self.path}"
        best_trials = self.trials.head(_TRIALS_SHOWN)
        table = best_trials.to_string(index=False, float_format="{:.5g}".format)
        return f"{title}\n{table}\n{self._winners_score_text}"


def tune(
    experiment: Any,
    *,
    sweep: Mapping[str, Any] | None = None,
    trials: int = search.TRIALS,
    batch: int = search.BATCH,
    seeds: int | Iterable[int] = search.SEEDS,
    check_seeds: int = search.CHECK_SEEDS,
    prune: bool = True,
    out: Folder | None = None,
    resume: bool = False,
    progress: bool | None = None,
    **settings: Any,
) -> Study:
    """Search a sweep with Optuna, and train the winner again on fresh seeds.

    Example:
        ```python
        study = pj.tune("pendulum", sweep={"lr": "log:1e-4..1e-2"}, trials=16)
        run = pj.run("pendulum", seeds=8, **study.best)
        ```

    Args:
        experiment: What to train, as for `run`.
        sweep: Lists and ranges to search, by setting. Without it, the experiment's own, or else
            the algorithm's usual ranges.
        trials: How many points to try.
        batch: How many trials train side by side.
        seeds: How many seeds each trial trains, or a list of them. A count starts at seed 1000.
        check_seeds: How many fresh seeds the winner trains.
        prune: Stop trials that fall behind.
        out: A new or empty folder for the study. Without it, `runs/tune-NAME-DATE-TIME`.
        resume: Go on if `out` holds this same study. A higher `trials` extends it.
        progress: Whether to print a line for each trial. Without it, the lines are printed in
            a terminal or a notebook.
        **settings: Whatever `run` takes, such as `total_steps` and `rank_by`.

    Returns:
        The trials, the best settings, and their run on fresh seeds.

    Raises:
        UsageError: A setting is unknown or invalid, or `out` holds something else.
    """
    show_progress = is_watched() if progress is None else progress

    def log(line: str) -> None:
        if show_progress:
            print(line, file=sys.stderr, flush=True)

    if sweep is not None:
        settings["sweep"] = sweep
    settings.update(trials=trials, batch=batch, seeds=seeds, check_seeds=check_seeds, prune=prune)
    with compilation_cache.in_use():
        found = search.start(experiment, settings, out, log, resume, progress)
        return Study(found)


def _trial_row(trial: Mapping[str, Any]) -> dict[str, Any]:
    scores = trial["scores"]  # There is one for each round that the trial trained.
    return {
        "trial": trial["trial"],
        **trial["settings"],
        "outcome": trial["outcome"],
        "score": scores[-1] if scores else None,
        "rounds": len(scores),
    }
