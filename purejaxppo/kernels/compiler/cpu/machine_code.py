"""Compiling a module of IR with LLVM, caching its machine code, and registering that with XLA.

LLVM is a compiler, and *IR* is the text that it reads. A module holds one *kernel*, a function that
we wrote in IR, and its *handler*, the entry point. XLA, which runs JAX's programs, calls the
handler.
"""

import ctypes
import hashlib
import os
import threading
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import llvmlite.binding as llvm

from purejaxppo.kernels.compiler.cpu.processor import Processor

# The loaded machine code of each kernel, by name. A compiled program may call its kernels at any
# time, so none is ever freed.
_engines: dict[str, Any] = {}
_lock = threading.Lock()


def register(module: str, processor: Processor) -> str:
    """Compile and load a module of IR, and return the name by which XLA can call its handler.

    The name is a hash of the code. So a program from JAX's compilation cache, which holds only
    the name, can never call the wrong kernel.
    """
    identity = repr((module, processor, _optimisation_level(), llvm.llvm_version_info))
    name = f"purejaxppo_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    with _lock:
        if name not in _engines:
            machine_code = _read_from_cache(name)
            if machine_code is None:
                machine_code = compile_module(module, processor)
                _write_to_cache(name, machine_code)
            engine = _load(machine_code, processor)
            _engines[name] = engine
            handler = ctypes.cast(engine.get_function_address("handler"), ctypes.CFUNCTYPE(None))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name


def compile_module(text: str, processor: Processor) -> bytes:
    """Compile the text of a module of IR to an object file."""
    machine = _target_machine(processor)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple = processor.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    # The rules have already vectorised and blocked the code, so few passes are worth their time.
    passes = llvm.ModulePassManager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()  # This moves each `MutableValue` from the stack into a register.
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions(2)))
    return machine.emit_object(module)


def _load(machine_code: bytes, processor: Processor) -> Any:
    """Load an object file into this process. Its code lives as long as the returned engine."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(processor))
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    return engine


def _target_machine(processor: Processor) -> Any:
    """LLVM's generator of machine code for this processor."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(
        processor.name, processor.features, opt=_optimisation_level(), jit=True
    )


def _optimisation_level() -> int:
    return 0 if jax.config.values["jax_disable_most_optimizations"] else 2


def _cache_path(name: str) -> Path | None:
    """The kernel's file in JAX's compilation cache, or None if that isn't a local folder."""
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not folder or "://" in folder or not jax.config.values["jax_enable_compilation_cache"]:
        return None
    return Path(folder, f"{name}-kernel")


def _read_from_cache(name: str) -> bytes | None:
    """The cached machine code, or None if it is missing or fails the zip file's checksum."""
    path = _cache_path(name)
    if path is None:
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.read(name)
    except Exception:  # A damaged zip file can raise errors of many kinds.
        return None


def _write_to_cache(name: str, machine_code: bytes) -> None:
    path = _cache_path(name)
    if path is None:
        return
    # The file gets its name only when it is complete, so no other process reads half of it.
    temporary = path.with_name(f"{os.getpid()}-{path.name}")
    with suppress(OSError):  # The cache only saves time, so a failure to write it isn't an error.
        path.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(temporary, "w") as archive:
            archive.writestr(name, machine_code)
        temporary.replace(path)
