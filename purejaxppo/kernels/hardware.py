"""How many cores and how much memory this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

import jax
import psutil

# Linux limits containers and jobs through control groups, or cgroups, which it shows as files.
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CONTAINER_QUOTA = Path("/sys/fs/cgroup/cpu.max")
# Python, JAX and the compiler take about this much memory, apart from the arrays.
_PROCESS_BYTES = 1.2e9
_MIN_ARRAY_BYTES = 0.2e9


def count_cores() -> int:
    """The number of cores that this process can keep busy."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    # A container may see all the cores, but be given only as much time as a few of them have.
    with suppress(OSError, ValueError):
        quota, period = _CONTAINER_QUOTA.read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    return cores


def device_memory() -> float:
    """The bytes that arrays may take on one device. The devices of a CPU share this amount."""
    stats = jax.local_devices()[0].memory_stats()
    if stats:
        return 0.9 * stats["bytes_limit"]
    return host_memory()


def host_memory() -> float:
    """The bytes that arrays may take on the host. Half of its memory is left for other programs."""
    total = _total_memory()
    return min(0.5 * total, room_for_arrays(total))


def room_for_arrays(limit: float) -> float:
    """The bytes that arrays may take, if the whole process is to stay within `limit` bytes.

    If the limit is too low even for the process itself, the arrays still get a small allowance.
    """
    allowance = min(limit, _MIN_ARRAY_BYTES)
    return max(limit - _PROCESS_BYTES, allowance)


def _total_memory() -> int:
    """The bytes of the machine, or of the container or the SLURM job if those have fewer."""
    limits = [psutil.virtual_memory().total]
    for path in _cgroup_limit_files():
        with suppress(OSError, ValueError):  # The file may be absent, or say "max".
            limits.append(int(path.read_text()))
    per_node = _slurm_bytes("SLURM_MEM_PER_NODE")
    if per_node != 0:
        limits.append(per_node)
    per_core = _slurm_bytes("SLURM_MEM_PER_CPU")
    if per_core != 0:
        limits.append(per_core * count_cores())
    return min(limits)


def _slurm_bytes(variable: str) -> int:
    """The memory limit in this environment variable of the job scheduler SLURM, or 0 if none.

    SLURM gives it in megabytes, and the result is in bytes.
    """
    try:
        return int(os.environ[variable]) * 2**20
    except (KeyError, ValueError):
        return 0


def _cgroup_limit_files() -> list[Path]:
    """The files in which Linux may limit this process's memory, as it does in a container.

    They are in the process's own control group (cgroup), and in each above that.
    """
    # Version 1 of cgroups has a controller called "memory". In version 2, it has an empty name.
    limit_files = {"": "memory.max", "memory": "memory.limit_in_bytes"}
    groups = {"": "/", "memory": "/"}
    with suppress(OSError, ValueError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controller, group = line.split(":", 2)
            groups[controller] = group
    paths = []
    for controller, limit_file in limit_files.items():
        own_group = Path(groups[controller].lstrip("/"))
        for group_path in (own_group, *own_group.parents):
            paths.append(_CGROUPS / controller / group_path / limit_file)
    return paths
