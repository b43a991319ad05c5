"""Compiling a module with LLVM, keeping its machine code, and telling XLA where it is."""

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

# By name. A compiled program may call its kernels at any time, so none is ever freed.
_engines: dict[str, Any] = {}
_lock = threading.Lock()


def register(module: str, processor: Processor) -> str:
    """The name under which XLA finds the module's handler.

    It is a hash of the code, so a program from JAX's cache can only ever call the right one.
    """
    identity = repr((module, processor, _optimisation_level(), llvm.llvm_version_info))
    name = f"purejaxppo_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    with _lock:
        if name not in _engines:
            machine_code = _read(name)
            if machine_code is None:
                machine_code = compile_module(module, processor)
                _write(name, machine_code)
            _engines[name] = engine = load(machine_code, processor)
            handler = ctypes.cast(engine.get_function_address("handler"), ctypes.CFUNCTYPE(None))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name


def compile_module(text: str, processor: Processor) -> bytes:
    """The code is already vectorised and blocked, so few of LLVM's passes are worth their time."""
    machine = _target_machine(processor)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = processor.triple, str(machine.target_data)
    module.verify()
    passes = llvm.ModulePassManager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions(2)))
    return machine.emit_object(module)


def load(machine_code: bytes, processor: Processor) -> Any:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(processor))
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    return engine


def _target_machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(
        processor.name, processor.features, opt=_optimisation_level(), jit=True
    )


def _optimisation_level() -> int:
    return 0 if jax.config.values["jax_disable_most_optimizations"] else 2


def _path(name: str) -> Path | None:
    """Beside JAX's compiled programs, if it keeps those."""
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not folder or "://" in folder or not jax.config.values["jax_enable_compilation_cache"]:
        return None
    return Path(folder, f"{name}-kernel")


def _read(name: str) -> bytes | None:
    """A zip file has a checksum, so a damaged one is found out, and built again."""
    if path := _path(name):
        with suppress(Exception), zipfile.ZipFile(path) as archive:
            return archive.read(name)
    return None


def _write(name: str, machine_code: bytes) -> None:
    if path := _path(name):
        partial = path.with_name(f"{os.getpid()}-{path.name}")
        with suppress(OSError):  # the cache only saves time
            path.parent.mkdir(parents=True, exist_ok=True)
            with zipfile.ZipFile(partial, "w") as archive:
                archive.writestr(name, machine_code)
            partial.replace(path)
