"""Running a function as a kernel and in plain JAX, on several processors, and with guards."""

import ctypes
import mmap
import platform
import threading
from contextlib import contextmanager
from unittest import mock

import jax
import numpy as np
from helpers import as_numpy

from purejaxppo.kernels.compiler import run_as_kernel
from purejaxppo.kernels.compiler.cpu import machine_code, memory, processor
from purejaxppo.kernels.compiler.cpu.processor import Processor
from purejaxppo.kernels.compiler.cpu.values import BOOL

HOST = processor.host()
AVX2 = Processor("x86_64-unknown-linux-gnu", "haswell", "", floats=8, registers=16)
AVX512 = Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "", floats=16, registers=32)
ARM = Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", floats=4, registers=32)
# LLVM splits or widens any vector, so the host can run each processor's vectors and tiles.
RUNNABLE = {
    "host": HOST,
    "avx2": AVX2._replace(triple=HOST.triple)
    if platform.machine() == "x86_64"
    else HOST._replace(floats=8, registers=16),
    "avx512": HOST._replace(floats=16, registers=32),
    "arm": HOST._replace(floats=4, registers=32),
}


def on_processor(chosen):
    return mock.patch.object(processor, "host", lambda: chosen)


def as_kernel(function, rows=(0,), cores=1):
    """`function`, of arrays of which those at `rows` begin with the rows."""

    def call(*arrays):
        return run_as_kernel(lambda: function(*arrays), [arrays[i] for i in rows], cores)

    return call


def both(function, *arrays, rows=(0,), cores=1):
    found = jax.jit(as_kernel(function, rows, cores))(*arrays)
    return as_numpy(found), as_numpy(jax.jit(function)(*arrays))


def assert_equal(found, expected, relative=0.0, absolute=0.0):
    """NaNs and infinities must match. Without a tolerance, so must the signs of zeros."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if b.dtype != np.float32:
            np.testing.assert_array_equal(a, b)
            continue
        np.testing.assert_allclose(a, b, relative, absolute)
        if not absolute:
            np.testing.assert_array_equal(np.signbit(a)[b == 0], np.signbit(b)[b == 0])


@contextmanager
def guarded():
    """Any access outside a buffer then kills the process.

    Each of XLA's buffers ends at a page that can't be touched, each load and store checks its
    offset, and new memory holds NaNs. Python's threads stand in for XLA's.
    """
    address = memory.Buffer._address

    def checked_address(buffer, offset, lanes):
        code = buffer.code
        code.declarations["llvm.trap"] = "declare void @llvm.trap()"
        index = code.index(offset)
        is_outside = (index < 0) | (index > buffer.size - max(lanes, 1))
        assert is_outside.dtype == BOOL
        if is_outside.constant is None:
            with code.when(is_outside):
                code.lines.append("call void @llvm.trap()")
        return address(buffer, offset, lanes)

    def ffi_call(name, types):
        return lambda *arrays: jax.pure_callback(lambda *x: _call(name, types, x), types, *arrays)

    with (
        mock.patch.object(memory.Buffer, "_address", checked_address),
        mock.patch.object(jax.ffi, "ffi_call", ffi_call),
    ):
        yield


def _before_a_guard_page(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    end = (size // mmap.PAGESIZE + 1) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    pages[:] = 255
    protect = ctypes.CDLL(None).mprotect
    assert protect(ctypes.c_void_p(pages.ctypes.data + end), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return pages[end - size : end].view(dtype).reshape(shape)


def _call(name, types, arguments):
    """Call a handler with a frame like XLA's."""
    kept, threads = [], []

    def struct(size, **fields):
        kept.append(words := np.zeros(size, np.uint64))
        for field, value in fields.items():
            words[int(field.removeprefix("at")) // 8] = value
        return words.ctypes.data

    def listed(arrays):
        buffers = [struct(6, at24=x.ctypes.data, at40=struct(1, at0=len(x))) for x in arrays]
        return struct(len(arrays), **{f"at{8 * i}": x for i, x in enumerate(buffers)})

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64))
    def schedule(request):
        task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(request[3])
        threads.append(threading.Thread(target=task, args=[request[4]]))
        threads[-1].start()

    copies = [_before_a_guard_page(x.shape, x.dtype) for x in arguments]
    for copy, x in zip(copies, arguments, strict=True):
        copy[...] = x
    results = [_before_a_guard_page(x.shape, x.dtype) for x in types]
    api = struct(20, at136=ctypes.cast(schedule, ctypes.c_void_p).value)
    frame = struct(22, at16=api, at72=listed(copies), at112=listed(results))
    handler = machine_code._engines[name].get_function_address("handler")
    assert ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(handler)(frame) is None
    for thread in threads:
        thread.join()
    for copy, x in zip(copies, arguments, strict=True):
        assert copy.tobytes() == np.asarray(x).tobytes()
    return [x.copy() for x in results]
