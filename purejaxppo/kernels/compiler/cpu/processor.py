"""The processor for which our compiler writes machine code, with the help of the compiler LLVM."""

import platform
import sys
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

from purejaxppo.kernels.compiler.program import DeclinedError


class Processor(NamedTuple):
    """What the compiler must know about a CPU.

    Attributes:
        triple: LLVM's name for its architecture and operating system.
        name: LLVM's name for its model, such as "haswell".
        features: LLVM's list of its instruction sets, such as "+avx2,+fma".
        floats: How many float32 numbers one vector register holds.
        registers: How many vector registers it has.
    """

    triple: str
    name: str
    features: str
    floats: int
    registers: int


@cache
def host() -> Processor:
    """This machine's processor. Raises `DeclinedError` if the compiler doesn't support it."""
    if sys.platform not in ("linux", "darwin"):
        raise DeclinedError(f"the compiler doesn't run on {sys.platform}")
    triple = llvm.get_process_triple()
    name = llvm.get_host_cpu_name()
    if platform.machine() in ("aarch64", "arm64"):
        return Processor(triple, name, "+neon", floats=4, registers=32)
    features = llvm.get_host_cpu_features()
    if features.get("avx512bw"):
        return Processor(triple, name, features.flatten(), floats=16, registers=32)
    if features.get("avx2") and features.get("fma"):
        return Processor(triple, name, features.flatten(), floats=8, registers=16)
    raise DeclinedError("this processor has neither AVX2 nor Arm's vectors")
