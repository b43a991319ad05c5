"""How a search takes part in training, which knows no search of its own."""

from collections.abc import Mapping
from typing import Protocol

from numpy.typing import DTypeLike

from purejaxppo.runner.batch import MemberBatch
from purejaxppo.runner.programs import Population
from purejaxppo.runs.checkpoints import Arrays


class Scheduler(Population, Protocol):
    """Changes members between chunks, as population-based training does. All train at once.

    What it must remember across a resume goes in the batch's host statistics.
    """

    every: int  # chunks end at the multiples of this many iterations
    column_types: Mapping[str, DTypeLike]  # of what `after_chunk` gives

    def before_chunk(self, batch: MemberBatch, iteration: int) -> None:
        """May replace the batch's state."""

    def after_chunk(self, batch: MemberBatch, metrics: Arrays) -> Arrays:
        """More columns of metrics [members, iterations]."""

    def summary(self, batch: MemberBatch) -> Arrays:
        """More columns of the run's summary [members]."""
