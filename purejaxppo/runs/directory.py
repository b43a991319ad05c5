"""A run's folder, as docs/runs.md describes it.

The manifest is its file `run.json`, and the summary is `summary.json`. A member's labels are its
number, its seed and its swept values, and its outcome is its steps and scores. A batch is the
members that trained at once. A fingerprint is a set of hashes that shows whether code has changed.
"""

import math
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from purejaxppo.config import Ranking, UsageError, algorithms, local_path, read_ranking, settings
from purejaxppo.config.eval_sets import is_score, is_share
from purejaxppo.config.ranking import rank_by
from purejaxppo.config.writing import InUse
from purejaxppo.fingerprints import Fingerprint
from purejaxppo.runs import migrate
from purejaxppo.runs.bad_calls import BadCalls
from purejaxppo.runs.checkpoints import Arrays, Checkpoint, Checkpoints, NameFilter
from purejaxppo.runs.files import FORMAT, Folder, locked_since, read_json, read_manifest, write_json
from purejaxppo.runs.policies import KeptPolicies

if TYPE_CHECKING:
    import pandas as pd

    from purejaxppo.runs.metrics import MetricFiles

MANIFEST = "run.json"
_SUMMARY = "summary.json"
# A run that is training writes metrics every few seconds. So where the lock can't be read, a run
# counts as stopped once its files have been unchanged for this long.
_QUIET_SECONDS = 60
_UNTRAINED = {"steps": 0, "diverged": False}


class RunDirectory:
    """Reads and writes the files of one run. It executes none of the code that they name.

    Args:
        path: The run's folder.
        manifest: The manifest of a new run. Without it, the folder's own is read.

    Attributes:
        manifest: The content of `run.json`, which says what the run trains.
        summary: The content of `summary.json`, which says how far each member has come.
        labels: The columns that tell members apart, each a list with a value for each member:
            `member`, `seed` and every swept setting.
        size: The number of members.
    """

    def __init__(self, path: Folder, manifest: dict[str, Any] | None = None) -> None:
        self.path = local_path(path).absolute()
        self.manifest = manifest or read_manifest(self.path / MANIFEST)
        self.labels: dict[str, list[Any]] = {}
        for name, values in self.manifest["members"].items():
            self.labels[name] = _restore_infinities(values)
        self.size = len(self.labels["member"])
        self.policies = KeptPolicies(self.path / "policies")
        self.bad_calls = BadCalls(self.path / "nonfinite")
        # The last request to `newest`, and the checkpoint that it read.
        self._last_read: tuple[Any, Checkpoint] | None = None
        self.summary: dict[str, Any] = {
            "finished": False,
            "timed_steps": 0,
            "train_seconds": 0.0,
            "compile_seconds": 0.0,
            "members": [_UNTRAINED] * self.size,
        }
        if (self.path / _SUMMARY).exists():
            try:
                self.summary = read_json(self.path / _SUMMARY)
            except UsageError as error:
                # A warning is enough, since resuming rebuilds the summary from the checkpoints.
                warnings.warn(f"{error} Resume the run to mend it.", RuntimeWarning, stacklevel=2)

    @cached_property
    def checkpoints(self) -> Checkpoints:
        """The run's checkpoints, with the batches that existed when this was first used."""
        return self.read_checkpoints()

    def read_checkpoints(self) -> Checkpoints:
        """List the checkpoints again, since another process may have saved more."""
        return Checkpoints(self.path / "checkpoints", self.size)

    @cached_property
    def metric_files(self) -> "MetricFiles":
        """The files that hold the table of metrics."""
        from purejaxppo.runs.metrics import MetricFiles  # pyarrow is slow to import.

        return MetricFiles(self.path / "metrics")

    @property
    def diagnostics(self) -> dict[str, Any]:
        """For each algorithm, by its file's name: the metrics to chart and the signs of trouble."""
        # Older formats don't store this. They had only the default algorithm, which is safe to
        # load because it is part of this package.
        return self.manifest.get("diagnostics") or algorithms.diagnostics([algorithms.DEFAULT])

    @property
    def steps_per_second(self) -> float:
        """The speed of training, over all members together. It is 0 before any has been timed."""
        return self.summary["timed_steps"] / (self.summary["train_seconds"] or math.inf)

    @property
    def prng_impl(self) -> str:
        """The name of the JAX random generator that the run began with."""
        return migrate.prng_impl(self.manifest, self._first_saved_arrays)

    def _first_saved_arrays(self) -> Arrays | None:
        """The arrays of the first batch that has a checkpoint, or None if none has."""
        for members in self.checkpoints.together(range(self.size)):
            checkpoint = self.checkpoints.load(members)
            if checkpoint is not None:
                return checkpoint.arrays
        return None

    def newest(self, members: Sequence[int], wanted: NameFilter | None = None) -> Checkpoint:
        """The newest checkpoint of `members`, which must have trained in one batch.

        The whole batch is read and remembered, so a loop over its members reads the file once.

        Args:
            members: The arrays get a row for each of these.
            wanted: Which arrays to read, if not all.
        """
        checkpoints = self.read_checkpoints()
        batches = checkpoints.together(range(self.size))
        batch = next(candidate for candidate in batches if members[0] in candidate)
        paths = checkpoints.stored(batch)
        request = (batch, paths, wanted)
        if self._last_read is None or self._last_read[0] != request:
            # Without any checkpoint this raises, and should name a member that was asked for.
            to_read = batch if paths else members
            self._last_read = (request, checkpoints.require(to_read, wanted))

        _, checkpoint = self._last_read
        rows = [batch.index(member) for member in members]
        arrays = {name: array[rows] for name, array in checkpoint.arrays.items()}
        return Checkpoint(checkpoint.iteration, arrays)

    def layouts(self, member: int) -> dict[str, Any] | None:
        """For each policy, what its network's inputs and outputs stand for, if that is recorded."""
        record = self.record(member)
        if record is None:
            return migrate.layouts(self.manifest, member)
        return {name: network["layout"] for name, network in record["networks"].items()}

    def record(self, member: int) -> dict[str, Any] | None:
        """The manifest's entry on the member's environment and networks. Old runs have None."""
        for record in self.manifest.get("records", ()):
            if member in record["members"]:
                return record
        return None

    def fingerprints(self, member: int) -> dict[str, Fingerprint] | None:
        """The recorded fingerprint of each setting that holds an environment or the user's code."""
        record = self.record(member)
        return None if record is None else record["fingerprints"]

    def settings_of(self, member: int) -> dict[str, Any]:
        """One member's settings, as the manifest stores them. Swept ones have dotted names."""
        swept = {name: values[member] for name, values in self.labels.items()}
        algorithm = swept.get("algorithm") or self.option("algorithm", "")
        algorithm_settings = self.option("algorithms", {}).get(algorithms.table_key(algorithm), {})
        return self.manifest["experiment"] | algorithm_settings | swept

    def outcome(self, member: int) -> dict[str, Any]:
        """One member's row of the summary, without its labels.

        `eval_return` is None until the member has finished, and also if it isn't finite.
        """
        row = self.summary["members"][member]
        results = {name: value for name, value in row.items() if name not in self.labels}
        return {"steps": 0, "eval_return": None} | migrate.outcome(results)

    @property
    def ranking(self) -> Ranking:
        """How the option `rank_by` orders this run's members."""
        parse = settings.optional(rank_by)
        return read_ranking(parse("rank_by", self.option("rank_by")))

    def option(self, name: str, default: Any = None) -> Any:
        """The stored value of a setting that all members share."""
        return self.manifest.get("experiment", {}).get(name, default)

    def best_member(self) -> int | None:
        """The best member by `rank_by`, among those that have a score and didn't diverge."""
        ranking = self.ranking
        scores = {}
        for member in range(self.size):
            outcome = self.outcome(member)
            score = outcome.get(ranking.eval_metric)
            if not outcome["diverged"] and isinstance(score, int | float):
                scores[member] = ranking.sign * score
        return max(scores, key=lambda member: scores[member], default=None)

    def choose(self, member: int | str) -> int:
        """Turn a member's number, or the word "best", into a valid number."""
        if member != "best":
            return settings.whole(0, self.size - 1)("member", member)
        best = self.best_member()
        if best is None:
            raise UsageError(
                f"No member of {self.path} has a valid evaluation score, so none is the best. "
                "Give a number."
            )
        return best

    def summary_table(self, outcomes: list[dict[str, Any]] | None = None) -> "pd.DataFrame":
        """A row for each member, with its labels and its outcome. `outcomes` replace the stored."""
        import pandas as pd

        if not outcomes:
            outcomes = [self.outcome(member) for member in range(self.size)]
        table = pd.DataFrame(outcomes)
        # An outcome leaves out a share, such as `eval_cut_share`, if it is 0. It has None for a
        # score that is missing.
        table = table.fillna({column: 0.0 for column in table if is_share(column)})
        table = table.astype({column: float for column in table if is_score(column)})
        return pd.DataFrame(self.labels).join(table)

    def metrics_table(self) -> "pd.DataFrame":
        """A row for each member and iteration."""
        import pandas as pd

        table = self.metric_files.read()
        if table is None:
            member, seed, *swept = self.labels
            return pd.DataFrame(columns=[member, seed, "step", *swept, "seconds"], dtype=float)
        return table.to_pandas()

    def save_manifest(self) -> None:
        """Write `manifest` to `run.json`, marked with the current format."""
        write_json(self.path / MANIFEST, self.manifest | {"format": FORMAT})

    def save_summary(self) -> None:
        """Write `summary` to `summary.json`, with each member's labels in its row."""
        rows = []
        for member, outcome in enumerate(self.summary["members"]):
            labels = {name: values[member] for name, values in self.labels.items()}
            rows.append(labels | outcome)
        summary = settings.plain(self.summary | {"members": rows})
        try:
            write_json(self.path / _SUMMARY, summary)
        except InUse as error:
            warnings.warn(
                f"{error} If it stays so, resume to mend it.", RuntimeWarning, stacklevel=2
            )


def find_runs(folder: Path) -> Iterator[Path]:
    """Yield the folder itself if it is a run, or else the runs below it. Links aren't followed."""
    for parent, subfolders, file_names in os.walk(folder):
        # `os.walk` visits only the folders that are left in its list.
        if MANIFEST in file_names:
            subfolders.clear()
            yield Path(parent)
        to_visit = [
            name for name in subfolders if name != "checkpoints" and not name.startswith(".")
        ]
        subfolders[:] = sorted(to_visit)


def last_change(folder: Path) -> float:
    """When the run in `folder` last wrote its manifest, summary or metrics, as a Unix time."""
    # Files of metrics are replaced and never edited, so their folder's own time shows each write.
    paths = [folder / MANIFEST, folder / _SUMMARY, folder / "metrics"]
    return max(path.stat().st_mtime for path in paths if path.exists())


def status(directory: RunDirectory) -> str:
    """Whether the run is "compiling", "training", "finished" or "stopped".

    A process locks the folder for as long as it runs, and writes a summary once it has compiled.
    """
    try:
        lock_time = locked_since(directory.path)
    except OSError:
        is_active = time.time() - last_change(directory.path) < _QUIET_SECONDS
        lock_time = 0 if is_active else None

    if lock_time is not None:
        summary = directory.path / _SUMMARY
        has_compiled = summary.exists() and summary.stat().st_mtime >= lock_time
        if not has_compiled:
            return "compiling"
    if directory.summary["finished"]:
        return "finished"
    return "stopped" if lock_time is None else "training"


def _restore_infinities(values: list[Any]) -> list[Any]:
    """JSON has no infinity, so a column of floats stores it as text. Make it a float again."""
    if any(isinstance(value, float) for value in values):
        return [float(value) for value in values]
    return values
