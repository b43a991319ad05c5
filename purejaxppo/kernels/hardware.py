"""The cores and the memory that this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

import jax
import psutil

_CONTAINER_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_PROCESS_BYTES = 1.2e9  # what Python, JAX and the compiler take beside the arrays
_LEAST_ROOM = 0.2e9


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
    return host_memory()


def host_memory() -> float:
    """Bytes for arrays on the host: half of its memory, which other programs use too."""
    total = _total_memory()
    return min(0.5 * total, room_for_arrays(total))


def room_for_arrays(limit: float) -> float:
    """What the process leaves of `limit` bytes. A limit too low for it binds the arrays alone."""
    return max(limit - _PROCESS_BYTES, min(limit, _LEAST_ROOM))


def _total_memory() -> int:
    """Of the machine, the container or the SLURM job."""
    limits = [psutil.virtual_memory().total]
    for path in _cgroup_limits():
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    with suppress(KeyError, ValueError):  # in megabytes
        limits.append(int(os.environ["SLURM_MEM_PER_NODE"]) * 2**20 or limits[0])
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_MEM_PER_CPU"]) * 2**20 * count_cores() or limits[0])
    return min(limits)


def _cgroup_limits() -> list[Path]:
    """The files that may limit this process: in its own control group, and in each above that."""
    groups = {"": "/", "memory": "/"}  # by controller, which has no name in version 2
    with suppress(OSError, ValueError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controller, group = line.split(":", 2)
            groups[controller] = group
    paths = []
    for controller, file in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        own = Path(groups[controller].lstrip("/"))
        for group_path in (own, *own.parents):
            paths.append(_CGROUPS / controller / group_path / file)
    return paths
