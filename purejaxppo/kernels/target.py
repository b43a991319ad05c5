"""The target: the platform for which the code that is being traced will be compiled.

The fastest way to compute something often differs between a CPU and an accelerator. But JAX traces
a function before it knows the platform. So `for_each_platform` traces it once for each, and JAX
keeps the right trace when it compiles. Code inside asks `on_cpu()` or `on_accelerator()`.

Outside `for_each_platform` and `compiling_for`, both are false, and all code takes its plain way.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import jax

T = TypeVar("T")


class Target(NamedTuple):
    """What the code that is being traced may assume.

    Attributes:
        platform: "cpu", or "kernel" inside a function that the compiler is tracing, or None if it
            is unknown. Any other name stands for an accelerator.
        in_gradient: The code is being differentiated for an update, by `grad_with_aux`.
        compiles: A CPU may run functions of rows as kernels.
        compiles_environment: Those functions may include the environment's.
    """

    platform: str | None = None
    in_gradient: bool = False
    compiles: bool = False
    compiles_environment: bool = False


# This is part of `jit`'s cache key, so a function traced for one target is never used for another.
_target = jax.make_user_context(Target())


def current() -> Target:
    """The target of the code that is being traced."""
    return _target.value


def on_cpu() -> bool:
    """Whether XLA will compile the code for a CPU. Inside one of our own kernels, it is false."""
    return current().platform == "cpu"


def on_accelerator() -> bool:
    """Whether the code will run on a GPU or a TPU."""
    return current().platform not in (None, "cpu", "kernel")


@contextmanager
def compiling_for(platform: str | None) -> Iterator[None]:
    """Inside this, trace for one `Target.platform`. The target's other fields become false."""
    with _target(Target(platform)):
        yield


@contextmanager
def choosing(**choices: Any) -> Iterator[None]:
    """Inside this, the given fields of the current `Target` are changed, and the others kept."""
    with _target(current()._replace(**choices)):
        yield


@contextmanager
def as_written() -> Iterator[None]:
    """Inside this, code is the same for all platforms, and matrix products are in full float32.

    It is for environments. By default a GPU rounds a product's inputs to TF32, and a TPU rounds
    them to bfloat16, which makes physics unstable.
    """
    with compiling_for(None), jax.default_matmul_precision("highest"):
        yield


def for_each_platform(function: Callable[..., T], *, calls_host: bool = False) -> Callable[..., T]:
    """`function`, traced once for a CPU and once for all accelerators.

    If the platform is already known, as inside another such function, it is traced only for that.

    Args:
        function: A JAX function of positional arguments.
        calls_host: It holds a callback to Python, which `vmap` doesn't allow inside a branch. It is
            then traced only for the platform of JAX's default device.
    """

    def traced_for(platform: str) -> Callable[..., T]:
        def branch(*args: Any) -> T:
            with compiling_for(platform):
                return function(*args)

        return branch

    def dispatch(*args: Any) -> T:
        if current().platform is not None:
            return function(*args)
        if calls_host:
            platform = "cpu" if jax.default_backend() == "cpu" else "accelerator"
            return traced_for(platform)(*args)
        return jax.lax.platform_dependent(
            *args, cpu=traced_for("cpu"), default=traced_for("accelerator")
        )

    return dispatch


def grad_with_aux(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.grad(function, has_aux=True)`, with `Target.in_gradient` set while it is traced.

    On an accelerator, some layers are faster in one form for acting, and in another for an update.
    """

    @wraps(function)
    def in_gradient(*args: Any, **kwargs: Any) -> Any:
        with choosing(in_gradient=True):
            return function(*args, **kwargs)

    return jax.grad(in_gradient, has_aux=True)
