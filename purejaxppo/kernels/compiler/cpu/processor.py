"""The processor that kernels are written for."""

import platform
import sys
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

from purejaxppo.kernels.compiler.program import DeclinedError


class Processor(NamedTuple):
    """The first three are LLVM's names for it."""

    triple: str
    name: str
    features: str
    floats: int  # in a vector register
    registers: int


@cache
def host() -> Processor:
    if sys.platform not in ("linux", "darwin"):
        raise DeclinedError(f"the compiler doesn't run on {sys.platform}")
    triple, name = llvm.get_process_triple(), llvm.get_host_cpu_name()
    if platform.machine() in ("aarch64", "arm64"):
        return Processor(triple, name, "+neon", floats=4, registers=32)
    features = llvm.get_host_cpu_features()
    if features.get("avx512bw"):
        return Processor(triple, name, features.flatten(), floats=16, registers=32)
    if features.get("avx2") and features.get("fma"):
        return Processor(triple, name, features.flatten(), floats=8, registers=16)
    raise DeclinedError("this processor has neither AVX2 nor Arm's vectors")
