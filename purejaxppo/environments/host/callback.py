"""Calling the host from a compiled program, once for all the members of a `vmap`."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from purejaxppo.config import PyTree
from purejaxppo.kernels import target

_raised: list[BaseException] = []  # the latest error of a callback
_interrupted = threading.Event()


def call_host(
    function: Callable[..., PyTree], shapes: PyTree, *args: PyTree, check: Callable[[int], None]
) -> PyTree:
    """`function` takes and gives arrays with a leading axis of members, which `shapes` lacks.

    For a lone member, its results may lack it too. Its arguments last only as long as the call.
    `check` gets the number of members while tracing.
    """
    on_cpu = target.on_cpu()

    def noting_errors(*args: PyTree) -> PyTree:
        try:
            if _interrupted.is_set():
                raise KeyboardInterrupt
            return function(*jax.tree.map(np.asarray, args))
        except BaseException as error:
            _raised[:] = [error]
            raise

    def in_place(_: Any, outputs: PyTree, *args: PyTree) -> None:
        results = jax.tree.leaves(noting_errors(*args))
        for output, result in zip(jax.tree.leaves(outputs), results, strict=True):
            np.asarray(output)[...] = result

    @jax.custom_batching.custom_vmap
    def for_members(*args: PyTree) -> PyTree:
        members = len(jax.tree.leaves(args)[0])
        check(members)
        wide = jax.tree.map(lambda x: jax.ShapeDtypeStruct((members, *x.shape), x.dtype), shapes)
        if on_cpu:  # a tenth of `io_callback`'s cost, but its buffers stay on their device
            return buffer_callback(in_place, wide, has_side_effect=True)(*args)

        def reshaped(*args: PyTree) -> PyTree:
            return jax.tree.map(lambda x, like: x.reshape(like.shape), noting_errors(*args), wide)

        return io_callback(reshaped, wide, *args)

    @for_members.def_vmap
    def _(size: int, batched: Any, *args: PyTree) -> tuple[PyTree, PyTree]:
        def merged(is_batched: bool, x: jax.Array) -> jax.Array:
            x = x if is_batched else jnp.broadcast_to(x, (size, *x.shape))
            return x.reshape(size * x.shape[1], *x.shape[2:])

        results = for_members(*jax.tree.map(merged, tuple(batched), args))
        results = jax.tree.map(lambda x: x.reshape(size, len(x) // size, *x.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    results = for_members(*jax.tree.map(lambda x: jnp.asarray(x)[None], args))
    return jax.tree.map(lambda x: x[0], results)


def interruptibly(program: Callable[[], PyTree]) -> PyTree:
    """Run a compiled program that calls the host, and stop it at its next call after Ctrl-C.

    Only the main thread hears a signal, so it mustn't be the one that waits inside XLA.
    """
    with ThreadPoolExecutor(1) as worker:
        running = worker.submit(lambda: jax.block_until_ready(program()))
        try:
            return running.result()
        except KeyboardInterrupt:
            _interrupted.set()
            wait([running])
            raise
        finally:
            _interrupted.clear()


@contextmanager
def own_errors() -> Iterator[None]:
    """Raise a callback's error, or Ctrl-C, as itself. XLA passes on only its text."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if _raised and type(_raised[0]).__name__ in str(error):
            raise _raised.pop() from None
        if "KeyboardInterrupt" in str(error):  # it came in JAX's own part of a callback
            raise KeyboardInterrupt from None
        raise
