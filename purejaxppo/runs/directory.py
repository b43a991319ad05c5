"""A run's folder, as docs/runs.md describes it."""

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
from purejaxppo.runs.checkpoints import Arrays, Checkpoint, Checkpoints, Wanted
from purejaxppo.runs.files import FORMAT, Folder, locked_since, read_json, read_manifest, write_json
from purejaxppo.runs.policies import KeptPolicies

if TYPE_CHECKING:
    import pandas as pd

    from purejaxppo.runs.metrics import MetricFiles

MANIFEST = "run.json"
# A run that trains adds rows every few seconds, which tells its state where no lock does.
_QUIET_SECONDS = 60
_UNTRAINED = {"steps": 0, "diverged": False}


class RunDirectory:
    """`manifest` says what the run is, and `summary` how far it has come."""

    def __init__(self, path: Folder, manifest: dict[str, Any] | None = None) -> None:
        self.path = local_path(path).absolute()
        self.manifest = manifest or read_manifest(self.path / MANIFEST)
        self.labels = {name: _numbers(values) for name, values in self.manifest["members"].items()}
        self._last_read: tuple[Any, Checkpoint] | None = None
        self.size = len(self.labels["member"])
        self.policies = KeptPolicies(self.path / "policies")
        self.bad_calls = BadCalls(self.path / "nonfinite")
        self.summary: dict[str, Any] = {
            "finished": False,
            "timed_steps": 0,
            "train_seconds": 0.0,
            "compile_seconds": 0.0,
            "members": [_UNTRAINED] * self.size,
        }
        if (self.path / "summary.json").exists():
            try:
                self.summary = read_json(self.path / "summary.json")
            except UsageError as error:  # the checkpoints hold all that matters in it
                warnings.warn(f"{error} Resume the run to mend it.", RuntimeWarning, stacklevel=2)

    @cached_property
    def checkpoints(self) -> Checkpoints:
        return self.read_checkpoints()

    def read_checkpoints(self) -> Checkpoints:
        """As they are now, since another process may be saving more."""
        return Checkpoints(self.path / "checkpoints", self.size)

    @cached_property
    def metric_files(self) -> "MetricFiles":
        from purejaxppo.runs.metrics import MetricFiles  # pyarrow is slow to import

        return MetricFiles(self.path / "metrics")

    @property
    def diagnostics(self) -> dict[str, Any]:
        """By the algorithm's file name: the metrics worth a chart, and the signs of trouble."""
        # Older formats knew the default algorithm alone, whose file is ours to run.
        return self.manifest.get("diagnostics") or algorithms.diagnostics([algorithms.DEFAULT])

    @property
    def steps_per_second(self) -> float:
        return self.summary["timed_steps"] / (self.summary["train_seconds"] or math.inf)

    @property
    def prng_impl(self) -> str:
        def first_arrays() -> Arrays | None:
            saved = map(self.checkpoints.load, self.checkpoints.together(range(self.size)))
            return next((each.arrays for each in saved if each), None)

        return migrate.prng_impl(self.manifest, first_arrays)

    def newest(self, members: Sequence[int], wanted: Wanted | None = None) -> Checkpoint:
        """Of members that train together. A loop over them reads their checkpoint once."""
        checkpoints = self.read_checkpoints()
        batch = next(x for x in checkpoints.together(range(self.size)) if members[0] in x)
        key = batch, checkpoints.stored(batch), wanted
        if self._last_read is None or self._last_read[0] != key:
            self._last_read = key, checkpoints.require(batch if key[1] else members, wanted)
        (iteration, arrays), rows = self._last_read[1], [batch.index(x) for x in members]
        return Checkpoint(iteration, {name: x[rows] for name, x in arrays.items()})

    def layouts(self, member: int) -> dict[str, Any] | None:
        """By policy: what its network's inputs and outputs stand for, if that is recorded."""
        if (record := self.record(member)) is not None:
            return {name: network["layout"] for name, network in record["networks"].items()}
        return migrate.layouts(self.manifest, member)

    def record(self, member: int) -> dict[str, Any] | None:
        """What the member's group trained on, and its policies' networks. Older runs lack it."""
        for each in self.manifest.get("records", ()):
            if member in each["members"]:
                return each
        return None

    def fingerprints(self, member: int) -> dict[str, Fingerprint] | None:
        """By setting: the environments, and whatever else holds code of the user's own."""
        record = self.record(member)
        return None if record is None else record["fingerprints"]

    def settings_of(self, member: int) -> dict[str, Any]:
        """As the manifest has them. Those that are swept stand under their dotted names."""
        swept = {name: values[member] for name, values in self.labels.items()}
        key = algorithms.table_key(swept.get("algorithm") or self.option("algorithm", ""))
        return self.manifest["experiment"] | self.option("algorithms", {}).get(key, {}) | swept

    def outcome(self, member: int) -> dict[str, Any]:
        """`eval_return` is None until the member has finished, or where it isn't finite."""
        stored = self.summary["members"][member].items()
        own = migrate.outcome({name: x for name, x in stored if name not in self.labels})
        return {"steps": 0, "eval_return": None} | own

    @property
    def ranking(self) -> Ranking:
        return read_ranking(settings.optional(rank_by)("rank_by", self.option("rank_by")))

    def option(self, name: str, default: Any = None) -> Any:
        return self.manifest.get("experiment", {}).get(name, default)

    def best_member(self) -> int | None:
        """The best by `rank_by`, or else by `eval_return`, among members that didn't diverge."""
        column, sign = self.ranking.eval_metric, self.ranking.sign
        outcomes = {member: self.outcome(member) for member in range(self.size)}
        scores = {
            member: sign * each[column]
            for member, each in outcomes.items()
            if not each["diverged"] and isinstance(each.get(column), int | float)
        }
        return max(scores, key=lambda member: scores[member], default=None)

    def choose(self, member: int | str) -> int:
        """A member's number from that number, or from "best"."""
        if member != "best":
            return settings.whole(0, self.size - 1)("member", member)
        best = self.best_member()
        if best is None:
            raise UsageError(
                f"No member of {self.path} has a sound evaluation to be the best by. Give a number."
            )
        return best

    def summary_table(self, outcomes: list[dict[str, Any]] | None = None) -> "pd.DataFrame":
        import pandas as pd

        table = pd.DataFrame(outcomes or [self.outcome(member) for member in range(self.size)])
        table = table.fillna(dict.fromkeys(filter(is_share, table), 0.0))
        returns = [name for name in table if is_score(name)]
        return pd.DataFrame(self.labels).join(table.astype(dict.fromkeys(returns, float)))

    def metrics_table(self) -> "pd.DataFrame":
        import pandas as pd

        table = self.metric_files.read()
        if table is None:
            member, seed, *swept = self.labels
            return pd.DataFrame(columns=[member, seed, "step", *swept, "seconds"], dtype=float)
        return table.to_pandas()

    def save_manifest(self) -> None:
        write_json(self.path / MANIFEST, self.manifest | {"format": FORMAT})

    def save_summary(self) -> None:
        members = [
            {name: values[member] for name, values in self.labels.items()} | outcome
            for member, outcome in enumerate(self.summary["members"])
        ]
        summary = settings.plain(self.summary | {"members": members})
        try:
            write_json(self.path / "summary.json", summary)
        except InUse as error:
            warnings.warn(
                f"{error} If it stays so, resume to mend it.", RuntimeWarning, stacklevel=2
            )


def find_runs(folder: Path) -> Iterator[Path]:
    """The folder itself if it is a run, or else the runs below it. Links aren't followed."""
    for parent, children, names in os.walk(folder):
        if MANIFEST in names:
            children.clear()
            yield Path(parent)
        children[:] = sorted(c for c in children if c != "checkpoints" and not c.startswith("."))


def last_change(folder: Path) -> float:
    """Files here are replaced and never changed, which their folder's time shows."""
    parts = [folder / name for name in (MANIFEST, "summary.json", "metrics")]
    return max(part.stat().st_mtime for part in parts if part.exists())


def status(directory: RunDirectory) -> str:
    """A process holds the folder while it lives, and writes a summary once it has compiled."""
    try:
        since = locked_since(directory.path)
    except OSError:
        since = 0 if time.time() - last_change(directory.path) < _QUIET_SECONDS else None
    summary = directory.path / "summary.json"
    if since is not None and not (summary.exists() and summary.stat().st_mtime >= since):
        return "compiling"
    return (
        "finished" if directory.summary["finished"] else "stopped" if since is None else "training"
    )


def _numbers(labels: list[Any]) -> list[Any]:
    """JSON holds infinity as text."""
    has_numbers = any(isinstance(label, float) for label in labels)
    return [float(label) for label in labels] if has_numbers else labels
