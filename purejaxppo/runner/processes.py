"""Several processes as one. All run the same programs in the same order, and the first writes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import jax
import numpy as np
from jax.experimental import multihost_utils

from purejaxppo.config import UsageError, settings


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Due before JAX's backend starts. JAX detects on SLURM and TPU whatever isn't given."""
    processes = settings.optional(settings.whole(1))("processes", processes)
    process_id = settings.optional(settings.whole(0))("process_id", process_id)
    if coordinator is not None and not coordinator.rpartition(":")[2].isdigit():
        raise settings.invalid("coordinator", coordinator, "the first process's HOST:PORT")
    # JAX's own handler would swallow SIGTERM while there is nothing to save.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(coordinator, processes, process_id)
    except ValueError as error:
        raise UsageError(
            f"Can't join the other processes: {error} Outside SLURM and TPU, give --coordinator, "
            "--processes and --process-id."
        ) from None
    highest([0])  # connects them


def are_several() -> bool:
    return jax.distributed.is_initialized()


def is_writer() -> bool:
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def highest(values: Sequence[int]) -> list[int]:
    """Each value's maximum over the processes, so that they all decide alike."""
    if not jax.distributed.is_initialized():
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()


@contextmanager
def together() -> Iterator[None]:
    """For work that a process does alone: all wait for its end, and if one fails, all raise."""
    try:
        yield
    except Exception:
        highest([1])
        raise
    if highest([0]) == [1]:
        raise UsageError("Another process of this run has failed. Its message gives the cause.")


def gather(array: jax.Array) -> np.ndarray:
    """A copy on this host of the whole array. Every process must ask."""
    if array.is_fully_addressable:
        return np.array(array)
    return np.array(multihost_utils.process_allgather(array, tiled=True))
