"""Which platform the code being traced will be compiled for.

JAX traces before it knows that, so `for_each_platform` traces once for each kind, and the compiler
keeps one. Outside it, and outside `compiling_for`, every kernel is its plain reference.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import jax

T = TypeVar("T")


class Target(NamedTuple):
    platform: str | None = None
    in_gradient: bool = False
    compiles: bool = False  # a CPU may run functions of rows as kernels
    compiles_environment: bool = False


# It is part of `jit`'s cache key, so a function traced for one target never serves another.
_target = jax.make_user_context(Target())


def current() -> Target:
    return _target.value


def on_cpu() -> bool:
    return current().platform == "cpu"


def on_accelerator() -> bool:
    return current().platform not in (None, "cpu", "kernel")


@contextmanager
def compiling_for(platform: str | None) -> Iterator[None]:
    """Trace for "cpu" alone, for a "kernel" of the compiler, or for an accelerator.

    None gives the plain references.
    """
    with _target(Target(platform)):
        yield


@contextmanager
def choosing(**choices: Any) -> Iterator[None]:
    """Change some fields of the current `Target`."""
    with _target(current()._replace(**choices)):
        yield


@contextmanager
def as_written() -> Iterator[None]:
    """An environment is traced once for all platforms, with its products in full float32.

    By default a GPU rounds them to TF32 and a TPU to bfloat16, which makes physics unstable.
    """
    with compiling_for(None), jax.default_matmul_precision("highest"):
        yield


def for_each_platform(function: Callable[..., T], *, calls_host: bool = False) -> Callable[..., T]:
    """`function`, with the kernels of whichever platform it is compiled for.

    Accelerators share one trace. `vmap` takes no callback inside a branch, so a function that
    `calls_host` is traced once, for JAX's default device.
    """

    def traced_for(platform: str) -> Callable[..., T]:
        def branch(*args: Any) -> T:
            with compiling_for(platform):
                return function(*args)

        return branch

    def dispatch(*args: Any) -> T:
        if current().platform:
            return function(*args)
        if calls_host:
            return traced_for("cpu" if jax.default_backend() == "cpu" else "accelerator")(*args)
        cpu, accelerator = traced_for("cpu"), traced_for("accelerator")
        return jax.lax.platform_dependent(*args, cpu=cpu, default=accelerator)

    return dispatch


def grad_with_aux(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.grad(function, has_aux=True)`. An accelerator has other ways in an update."""
    return jax.grad(choosing(in_gradient=True)(function), has_aux=True)
