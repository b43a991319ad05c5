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

# XLA may run a callback on a thread of its own, and nothing but arrays and an error's text passes
# between that thread and the caller. These two carry the rest.
_last_error: list[BaseException] = []  # at most one: the latest that a callback has raised
_interrupted = threading.Event()  # set from Ctrl-C until the program has stopped


def call_host(
    function: Callable[..., PyTree], shapes: PyTree, *args: PyTree, check: Callable[[int], None]
) -> PyTree:
    """Call a Python function from traced code. Under `vmap`, one call serves all members.

    Args:
        function: It takes and returns NumPy arrays with a leading axis of members. For a lone
            member, its results may lack that axis. It must copy any argument that it keeps.
        shapes: The shapes and dtypes of one member's results.
        *args: One member's arguments.
        check: It is called with the number of members while tracing, and may raise an error.

    Returns:
        One member's results.
    """
    on_cpu = target.on_cpu()

    def call_and_keep_error(*args: PyTree) -> PyTree:
        try:
            if _interrupted.is_set():
                raise KeyboardInterrupt
            return function(*jax.tree.map(np.asarray, args))
        except BaseException as error:
            _last_error[:] = [error]
            raise

    def write_to_buffers(context: Any, buffers: PyTree, *args: PyTree) -> None:
        results = jax.tree.leaves(call_and_keep_error(*args))
        for buffer, result in zip(jax.tree.leaves(buffers), results, strict=True):
            np.asarray(buffer)[...] = result

    @jax.custom_batching.custom_vmap
    def for_members(*args: PyTree) -> PyTree:
        members = len(jax.tree.leaves(args)[0])
        check(members)
        result_shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((members, *x.shape), x.dtype), shapes
        )
        if on_cpu:
            # It costs a tenth of what `io_callback` does. But it doesn't copy its buffers to the
            # host, so NumPy can read them only on a CPU.
            return buffer_callback(write_to_buffers, result_shapes, has_side_effect=True)(*args)

        def call_and_reshape(*args: PyTree) -> PyTree:
            results = call_and_keep_error(*args)
            return jax.tree.map(lambda x, like: x.reshape(like.shape), results, result_shapes)

        return io_callback(call_and_reshape, result_shapes, *args)

    @for_members.def_vmap
    def under_vmap(size: int, are_batched: Any, *args: PyTree) -> tuple[PyTree, PyTree]:
        """Merge the axis of the `vmap` into that of the members, and split it off afterwards."""

        def merge(is_batched: bool, x: jax.Array) -> jax.Array:
            if not is_batched:
                x = jnp.broadcast_to(x, (size, *x.shape))
            return x.reshape(size * x.shape[1], *x.shape[2:])

        def split(x: jax.Array) -> jax.Array:
            return x.reshape(size, len(x) // size, *x.shape[1:])

        merged_args = jax.tree.map(merge, tuple(are_batched), args)
        results = jax.tree.map(split, for_members(*merged_args))
        results_are_batched = jax.tree.map(lambda _: True, results)
        return results, results_are_batched

    as_one_member = jax.tree.map(lambda x: jnp.asarray(x)[None], args)
    return jax.tree.map(lambda x: x[0], for_members(*as_one_member))


def interruptibly(program: Callable[[], PyTree]) -> PyTree:
    """Run a compiled program that calls the host, and stop it at its next call after Ctrl-C.

    Python handles a signal only in the main thread, and not while that waits inside XLA. So the
    program runs in another thread.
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
    """Raise the original error of a callback, or Ctrl-C, in place of XLA's error that quotes it.

    XLA, which runs JAX's compiled programs, wraps any error from a call to the host in its own.
    """
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if _last_error and type(_last_error[0]).__name__ in str(error):
            raise _last_error.pop() from None
        if "KeyboardInterrupt" in str(error):  # it came in JAX's own part of a callback
            raise KeyboardInterrupt from None
        raise
