"""The process and its machine: global settings, limits on memory, and installed versions."""

import ctypes
import os
import platform
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import jax

from purejaxppo import __version__
from purejaxppo.kernels.hardware import count_cores, device_memory, host_memory, room_for_arrays
from purejaxppo.runner import compilation_cache, devices, processes

# jax 0.10's tiled CPU kernels are very slow on a short last axis, such as an image's 7 channels.
_CPU_COMPILER_FLAG = "--xla_backend_extra_options=xla_cpu_disable_tiled_emitter"
# A run records the version of each of these that is installed.
_LIBRARIES = (
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "numpy",
    "gymnax",
    "gymnasium",
    "brax",
    "mujoco",
    "mujoco-mjx",
    "playground",
    "jaxmarl",
)


def configure(is_cluster: bool = False) -> None:
    """Set JAX's global settings for the command. `is_cluster` says that it has several processes.

    Call this before JAX's backend starts, which even importing gymnax causes.
    """
    compilation_cache.turn_on()
    if jax.__version_info__ < (0, 11):
        os.environ.setdefault("XLA_FLAGS", _CPU_COMPILER_FLAG)
    # Processes can share only JAX's default devices, so those must be one for each core.
    if is_cluster and not devices.are_chosen_by_user():
        jax.config.update("jax_num_cpu_devices", count_cores())


def release_freed_memory() -> None:
    """Return freed memory to the system. glibc would keep the compiler's 200 MB or so."""
    library, _ = platform.libc_ver()
    if library == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def memory_limit(used: Sequence[Any], gigabytes: float | None) -> float:
    """How many bytes each of the `used` devices may hold. `gigabytes` is `max_memory_gb`.

    It depends on the total memory, and not on what is free, so a resumed run finds the same limit.
    """
    if gigabytes is None:
        return _min_over_processes(device_memory()) / count_sharing_memory(used)
    if used[0].platform == "cpu":
        return room_for_arrays(gigabytes * 1e9) / count_sharing_memory(used)
    return gigabytes * 1e9


def host_limit(used: Sequence[Any], gigabytes: float | None) -> float:
    """How many bytes the host may use for its copies of the devices' arrays."""
    if gigabytes is not None and used[0].platform == "cpu":
        return room_for_arrays(gigabytes * 1e9)
    return _min_over_processes(host_memory())


def _min_over_processes(size_in_bytes: float) -> float:
    """The least size of any process, since machines may differ but must choose the same batches."""
    megabytes = round(size_in_bytes / 1e6)  # In bytes, it wouldn't fit in an int32.
    return -processes.all_reduce_max(-megabytes) * 1e6


def count_sharing_memory(used: Sequence[Any]) -> int:
    """How many of the devices share one memory. A machine's CPU devices all do."""
    if used[0].platform == "cpu":
        return len(used) // jax.process_count()
    return 1


def describe_launch(used: Sequence[Any]) -> dict[str, Any]:
    """The time, the hardware and the versions, which `run.json` stores at each start or resume."""
    versions = {"purejaxppo": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "device": used[0].device_kind,
        "devices": len(used),
        "processes": jax.process_count(),
        "system": platform.platform(),
        "versions": versions,
    }
