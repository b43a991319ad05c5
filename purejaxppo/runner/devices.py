"""The devices that a run trains on."""

import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
from jaxlib import xla_client

from purejaxppo.config import Config
from purejaxppo.kernels.hardware import count_cores

# Up to these sizes, handing work to an accelerator takes longer than doing it.
_TINY_ENVS = 8
_TINY_LAYER = 256 * 64  # The samples in a minibatch, times the widest layer.


def choose() -> list[Any]:
    """All of JAX's devices. On a CPU, there is one device for each core.

    A separate program on each core is faster than one program that spreads each operation over
    all cores.
    """
    if jax.default_backend() != "cpu" or are_chosen_by_user() or jax.distributed.is_initialized():
        return jax.devices()
    return _make_cpu_devices(count_cores())


def are_chosen_by_user() -> bool:
    """Whether the user has told JAX how many CPU devices to make."""
    by_flag = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    return by_flag or jax.config.values["jax_num_cpu_devices"] > 0


def are_cores(devices: Sequence[Any]) -> bool:
    """Whether each device is a single CPU core."""
    # Several processes must all give the same answer, even if their machines differ.
    has_one_per_core = len(devices) >= count_cores() or jax.process_count() > 1
    return devices[0].platform == "cpu" and has_one_per_core


def is_tiny(config: Config, members: int) -> bool:
    """Whether a run is too small to gain from an accelerator."""
    if members > 1 or config.network or config.memory or config.policies:
        return False
    if config.encoder not in (None, "flatten", "one_hot"):
        return False
    minibatch_size = config.batch_steps // config.minibatches
    layer_size = minibatch_size * max(config.hidden, default=1)
    return config.num_envs <= _TINY_ENVS and layer_size <= _TINY_LAYER


def describe(used: Sequence[Any]) -> str:
    """The `used` devices in words, such as "2 CPU cores, as 2 JAX devices"."""
    kind = used[0].device_kind
    if jax.process_count() > 1:
        return f"{len(used)} × {kind}, in {jax.process_count()} processes"
    if used[0].platform != "cpu":
        return f"{len(used)} of {jax.local_device_count()} × {kind}"
    return f"{_counted(count_cores(), 'CPU core')}, as {_counted(len(used), 'JAX device')}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"


@cache
def _make_cpu_devices(count: int) -> list[Any]:
    """Make `count` devices in a separate CPU client.

    The number of JAX's default devices is fixed at the first operation in the user's program, and
    a library shouldn't change it.
    """
    # XLA reads the size of its thread pool from this variable when the client is made.
    was_set = "PJRT_NPROC" in os.environ
    os.environ.setdefault("PJRT_NPROC", str(count))
    client: Any = xla_client.make_cpu_client(num_devices=count)
    if not was_set:
        del os.environ["PJRT_NPROC"]
    return client.devices()
