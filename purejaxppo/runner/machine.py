"""The process and its hardware."""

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

# jax 0.10's tiled CPU kernels crawl over a short last axis, such as an image's 7 channels.
_CPU_COMPILER_FLAG = "--xla_backend_extra_options=xla_cpu_disable_tiled_emitter"
_LIBRARIES = (
    "jax", "jaxlib", "flax", "optax", "numpy", "gymnax", "gymnasium",
    "brax", "mujoco", "mujoco-mjx", "playground", "jaxmarl",
)  # fmt: skip


def configure(is_cluster: bool = False) -> None:
    """The command's global settings, due before JAX's backend starts, as on importing gymnax."""
    compilation_cache.turn_on()
    if jax.__version_info__ < (0, 11):
        os.environ.setdefault("XLA_FLAGS", _CPU_COMPILER_FLAG)
    if is_cluster and not devices.are_chosen_by_user():  # hosts share JAX's own devices alone
        jax.config.update("jax_num_cpu_devices", count_cores())


def release_freed_memory() -> None:
    """glibc would keep the 200 MB or so that the compiler has freed, for the whole run."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def memory_limit(used: Sequence[Any], gigabytes: float | None) -> float:
    """Bytes for each of the devices. It goes by totals, so that a resumed run finds the same."""
    if gigabytes is None:
        return _lowest(device_memory()) / sharing_memory(used)
    if used[0].platform == "cpu":
        return room_for_arrays(gigabytes * 1e9) / sharing_memory(used)
    return gigabytes * 1e9


def host_limit(used: Sequence[Any], gigabytes: float | None) -> float:
    """Bytes for the copies that the host makes of the devices' arrays."""
    if gigabytes is not None and used[0].platform == "cpu":
        return room_for_arrays(gigabytes * 1e9)
    return _lowest(host_memory())


def _lowest(size: float) -> float:
    """Hosts may differ, and all must come to the same batches."""
    [negated] = processes.highest([-round(size / 1e6)])
    return -negated * 1e6


def sharing_memory(used: Sequence[Any]) -> int:
    """How many of the devices draw on one memory."""
    return len(used) // jax.process_count() if used[0].platform == "cpu" else 1


def describe_launch(used: Sequence[Any]) -> dict[str, Any]:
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
