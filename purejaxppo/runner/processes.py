"""Training one run in several processes.

All of them run the same programs in the same order, and only the first writes to the run's folder.
Every function here also works in a run with a single process.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import jax
import numpy as np
from jax.experimental import multihost_utils

from purejaxppo.config import UsageError, settings


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Connect to the other processes. Call this before JAX's backend starts.

    On SLURM and on TPUs, JAX detects each argument that is None.

    Args:
        coordinator: The first process's address, as HOST:PORT.
        processes: How many processes there are.
        process_id: This one's number, counted from 0.
    """
    processes = settings.optional(settings.whole(1))("processes", processes)
    process_id = settings.optional(settings.whole(0))("process_id", process_id)
    if coordinator is not None:
        _, _, port = coordinator.rpartition(":")
        if not port.isdigit():
            raise settings.invalid("coordinator", coordinator, "the first process's HOST:PORT")
    # With this service, JAX would catch SIGTERM and carry on, even when there is nothing to save.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(coordinator, processes, process_id)
    except ValueError as error:
        raise UsageError(
            f"Can't join the other processes: {error} Outside SLURM and TPU, give --coordinator, "
            "--processes and --process-id."
        ) from None
    barrier()  # The first exchange opens the connections.


def are_several() -> bool:
    """Whether this process has joined others."""
    return jax.distributed.is_initialized()


def is_writer() -> bool:
    """Whether this is the process that writes to the run's folder."""
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def all_reduce_max(value: int) -> int:
    """The maximum of `value` over all processes, so that they all make the same decision.

    Every process must call this. For a bool, the result is true if it is true in any process.
    """
    [maximum] = all_reduce_max_each([value])
    return maximum


def all_reduce_max_each(values: Sequence[int]) -> list[int]:
    """`all_reduce_max` of several values, in one exchange."""
    if not jax.distributed.is_initialized():
        return list(values)
    values_by_process = multihost_utils.process_allgather(np.array(values, np.int32))
    return values_by_process.max(axis=0).tolist()


def barrier() -> None:
    """Wait until every process has come this far."""
    all_reduce_max(0)


@contextmanager
def synchronized() -> Iterator[None]:
    """A block that each process runs by itself, such as one in which only the first writes.

    All wait for each other at its end. If it raises in any process, it raises in all of them.
    """
    try:
        yield
    except Exception:
        all_reduce_max(True)  # This is the exchange below, in which the others are waiting.
        raise
    has_any_failed = all_reduce_max(False)
    if has_any_failed:
        raise UsageError("Another process of this run has failed. Its message gives the cause.")


def gather(array: jax.Array) -> np.ndarray:
    """Copy the whole array to this host, wherever its shards are. Every process must call this."""
    if array.is_fully_addressable:
        return np.array(array)
    return np.array(multihost_utils.process_allgather(array, tiled=True))
