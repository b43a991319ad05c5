"""`pj.tune`."""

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
        check: The winner trained on fresh seeds. Report its score, since a search's best is
            partly luck.
    """

    def __init__(self, found: search.Found) -> None:
        summary = found.summary
        self._verdict = search.describe_check(summary)
        self.path: Path = Path(summary["path"])
        self.trials: pd.DataFrame = pd.DataFrame(map(_trial_row, summary["trials"]))
        self.best: dict[str, Any] = found.settings
        self.check: Run = Run(RunDirectory(found.check), lambda: found.winner)

    def __repr__(self) -> str:
        table = self.trials.head(_TRIALS_SHOWN).to_string(index=False, float_format="{:.5g}".format)
        return f"Study of {len(self.trials)} trials in {self.path}\n{table}\n{self._verdict}"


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
        seeds: How many seeds each trial trains, from 1000, or a list of them.
        check_seeds: How many fresh seeds the winner trains.
        prune: Stop trials that fall behind.
        out: A new or empty folder for the study. Without it, `runs/tune-NAME-DATE-TIME`.
        resume: Go on if `out` holds this same study. A higher `trials` extends it.
        progress: Whether to print a line for each trial. Without it, a terminal or a notebook
            gets them.
        **settings: Whatever `run` takes, such as `total_steps` and `rank_by`.

    Returns:
        The trials, the best settings, and their run on fresh seeds.

    Raises:
        UsageError: A setting is unknown or invalid, or `out` holds something else.
    """
    is_shown = is_watched() if progress is None else progress

    def say(line: str) -> None:
        if is_shown:
            print(line, file=sys.stderr, flush=True)

    changes = settings | ({} if sweep is None else {"sweep": sweep})
    changes |= {"trials": trials, "batch": batch, "seeds": seeds}
    changes |= {"check_seeds": check_seeds, "prune": prune}
    with compilation_cache.in_use():
        return Study(search.start(experiment, changes, out, say, resume, progress))


def _trial_row(trial: Mapping[str, Any]) -> dict[str, Any]:
    scores = trial["scores"]
    result = {"outcome": trial["outcome"], "score": (scores or [None])[-1], "rounds": len(scores)}
    return {"trial": trial["trial"], **trial["settings"], **result}
