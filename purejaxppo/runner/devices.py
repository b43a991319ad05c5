"""The devices that a run trains on."""

import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
from jaxlib import xla_client

from purejaxppo.config import Config
from purejaxppo.kernels.hardware import count_cores

# Up to these sizes, handing work to a second thread takes longer than doing it.
_TINY_ENVS = 8
_TINY_LAYER = 256 * 64  # samples in a minibatch × width


def choose() -> list[Any]:
    """All of JAX's devices. On a CPU, one for each core.

    A program for each core beats one program that spreads each operation over all.
    """
    if jax.default_backend() != "cpu" or are_chosen_by_user() or jax.distributed.is_initialized():
        return jax.devices()
    return _own_cpu_devices(count_cores())


def are_chosen_by_user() -> bool:
    by_flag = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    return by_flag or jax.config.values["jax_num_cpu_devices"] > 0


def are_cores(devices: Sequence[Any]) -> bool:
    """Whether each device is one CPU core. Several hosts must all give the same answer."""
    has_one_each = len(devices) >= count_cores() or jax.process_count() > 1
    return devices[0].platform == "cpu" and has_one_each


def is_tiny(config: Config, members: int) -> bool:
    layer = config.batch_steps // config.minibatches * max(config.hidden, default=1)
    has_more = members > 1 or config.network or config.memory or config.policies
    is_plain = not has_more and config.encoder in (None, "flatten", "one_hot")
    return is_plain and config.num_envs <= _TINY_ENVS and layer <= _TINY_LAYER


def describe(used: Sequence[Any]) -> str:
    first, cores = used[0], count_cores()
    if jax.process_count() > 1:
        return f"{len(used)} × {first.device_kind}, in {jax.process_count()} processes"
    if first.platform != "cpu":
        return f"{len(used)} of {jax.local_device_count()} × {first.device_kind}"
    return f"{cores} CPU core{'s' * (cores > 1)}, as {len(used)} JAX device{'s' * (len(used) > 1)}"


@cache
def _own_cpu_devices(count: int) -> list[Any]:
    """JAX's own number is fixed by a program's first operation, and isn't ours to change."""
    is_ours = "PJRT_NPROC" not in os.environ
    os.environ.setdefault("PJRT_NPROC", str(count))  # the size of XLA's thread pool
    client: Any = xla_client.make_cpu_client(num_devices=count)
    if is_ours:
        del os.environ["PJRT_NPROC"]
    return client.devices()
