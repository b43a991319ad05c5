"""The cores and the memory that this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

import jax
import psutil

_CONTAINER_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def count_cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container may see all cores, and have time on a few
        quota, period = map(int, _CONTAINER_QUOTA.read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


def device_memory() -> float:
    """In bytes. A CPU's devices share it."""
    if stats := jax.local_devices()[0].memory_stats():
        return 0.9 * stats["bytes_limit"]
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    with suppress(KeyError, ValueError):  # in megabytes
        limits.append(int(os.environ["SLURM_MEM_PER_NODE"]) * 2**20 or limits[0])
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_MEM_PER_CPU"]) * 2**20 * count_cores() or limits[0])
    # The other half is for the compiler, and for the copy that a checkpoint is written from.
    return 0.5 * min(limits)
