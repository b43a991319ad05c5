"""The interface through which a search, such as population-based training, joins the loop.

A batch is the members that train at once, and a chunk is the iterations that they train in one call
of the compiled program.
"""

from collections.abc import Mapping
from typing import Protocol

from numpy.typing import DTypeLike

from purejaxppo.runner.batch import MemberBatch
from purejaxppo.runner.programs import Population
from purejaxppo.runs.checkpoints import Arrays


class Scheduler(Population, Protocol):
    """Changes members between chunks of training. With one, all members train in one batch.

    What it must remember after a resume goes into the batch's `host_stats`, which are saved.
    """

    every: int  # A chunk always ends at each multiple of this many iterations.
    column_types: Mapping[str, DTypeLike]  # The dtype of each column that `after_chunk` returns.

    def before_chunk(self, batch: MemberBatch, iteration: int) -> None:
        """Called before the chunk that begins at `iteration`. It may replace `batch.state`."""

    def after_chunk(self, batch: MemberBatch, metrics: Arrays) -> Arrays:
        """Return more columns for the chunk's `metrics`, each of shape [members, iterations]."""

    def summary(self, batch: MemberBatch) -> Arrays:
        """Return more columns for the run's summary, each of shape [members]."""
