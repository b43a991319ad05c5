"""Kernels as JAX calls them: random programs, `vmap`, derivatives, threads and the cache."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import random_programs
from compiler_checks import ARM, AVX2, AVX512, as_kernel, assert_equal, both, guarded, on_processor
from helpers import assert_same

from purejaxppo.kernels.compiler import DeclinedError, run_as_kernel
from purejaxppo.kernels.compiler.analysis import tiling
from purejaxppo.kernels.compiler.cpu import handler, machine_code

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def recurrent_gradient(x, weights):
    """`x` is [rows, steps, n]. The gradient is summed over both rows and steps."""

    def loss(weights):
        def step(h, x):
            return (jnp.tanh(h @ weights + x),) * 2

        outputs = jax.lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1]
        return jnp.sin(outputs).sum(), outputs

    return jax.grad(loss, has_aux=True)(weights)


# Those left out have a grouped convolution, or a gradient in a branch, and are declined.
@pytest.mark.parametrize("seed", [0, *range(3, 15), 16, 19, 20])
def test_a_random_program_gives_what_jax_gives(seed):
    random_programs.check(seed, with_guards=seed % 4 == 0)


@pytest.mark.parametrize("rows", [2, 5, 16, 53, 200])
def test_a_recurrent_gradient_touches_nothing_outside_its_buffers(rows, monkeypatch):
    monkeypatch.setattr(tiling, "_WORK_FOR_A_THREAD", 1)
    with guarded():
        found = both(recurrent_gradient, normal(rows, 3, 21), normal(21, 21) / 5, cores=3)
    assert_equal(*found, 1e-4, 1e-4)


@pytest.mark.parametrize(
    "axes", [((0, None), (None, 0)), ((None, 0), (0, 0)), ((1, None), (None, None))]
)
def test_members_of_nested_vmaps_that_share_some_arguments(axes, monkeypatch):
    def nested(function):
        inner = jax.vmap(function, axes[1], axis_size=3)
        return jax.jit(jax.vmap(inner, axes[0], axis_size=2))

    monkeypatch.setattr(tiling, "_WORK_FOR_A_THREAD", 1)
    arrays = []
    for shape, outer, inner in zip([[37, 2, 12], [12, 12]], *axes, strict=True):
        for axis, size in (inner, 3), (outer, 2):
            if axis is not None:
                shape.insert(axis, size)
        arrays.append(normal(*shape) / 3)
    found = nested(as_kernel(recurrent_gradient, cores=16))(*arrays)
    assert_same(found, nested(recurrent_gradient)(*arrays), 1e-4)


def test_many_threads_on_a_busy_machine_always_give_the_same_bits(monkeypatch):
    monkeypatch.setattr(tiling, "_WORK_FOR_A_THREAD", 1)
    kernel, arrays = as_kernel(recurrent_gradient, cores=16), (normal(300, 2, 12), normal(12, 12))

    @jax.jit
    def many_calls(x, weights):
        return jax.lax.map(lambda scale: kernel(x * scale, weights)[0], jnp.ones(200))

    with ThreadPoolExecutor(8) as pool:
        results = np.array([*pool.map(lambda _: many_calls(*arrays), range(24))])
    assert (results == results[0, 0]).all()
    assert_same(results[0, 0], recurrent_gradient(*arrays)[0], 1e-3)


def test_derivatives_of_any_order_are_the_plain_functions():
    def derivatives(function):
        def total(weights):
            return jnp.square(function(x, weights)[0]).sum()

        return jax.jit(lambda w: (jax.grad(total)(w), jax.jacfwd(jax.grad(total))(w)))(weights)

    x, weights = jnp.asarray(normal(5, 2, 3)), normal(3, 3)
    assert_same(derivatives(as_kernel(recurrent_gradient)), derivatives(recurrent_gradient), 1e-4)


def test_it_finds_the_rows_itself_and_runs_without_jit():
    x, weights = jnp.asarray(normal(9, 2, 12)), jnp.asarray(normal(12, 12))
    found = run_as_kernel(lambda: recurrent_gradient(x, weights)[0], rows=None)
    assert_same(found, recurrent_gradient(x, weights)[0], 1e-4)


def test_on_another_platform_and_in_an_export_it_is_the_plain_function():
    traced = jax.jit(as_kernel(recurrent_gradient)).trace(normal(9, 2, 12), normal(12, 12))
    assert "purejaxppo_" in traced.lower().as_text()
    assert "purejaxppo_" not in traced.lower(lowering_platforms=("cuda",)).as_text()
    arrays = normal(9, 2, 12), normal(12, 12)
    exported = jax.export.export(jax.jit(as_kernel(recurrent_gradient)))(*arrays)
    assert_same(exported.call(*arrays), recurrent_gradient(*arrays), 1e-4)


@pytest.mark.parametrize("processor", [ARM, AVX2, AVX512], ids=["Arm", "AVX2", "AVX-512"])
def test_it_compiles_for_each_processor(processor, monkeypatch):
    def only_compile(module, processor):
        if module not in objects:
            objects[module] = machine_code.compile_module(module, processor)
        return "unregistered"

    objects = {}
    monkeypatch.setattr(machine_code, "register", only_compile)
    with on_processor(processor):
        jax.jit(as_kernel(recurrent_gradient)).lower(normal(70, 2, 40), normal(40, 40))
        for seed in 4, 5:
            with pytest.raises(jax.errors.JaxRuntimeError, match="unregistered"):
                random_programs.check(seed, processor=processor)
    elf_machine = {183: "aarch64", 62: "x86_64"}
    assert [elf_machine[x[18]] for x in objects.values()] == [
        processor.triple.partition("-")[0]
    ] * 3


def test_an_unknown_version_of_xlas_interface_is_declined(monkeypatch):
    monkeypatch.setattr(handler, "_KNOWN_VERSIONS", ())
    monkeypatch.setattr(handler, "interface_version", handler.interface_version.__wrapped__)
    with pytest.raises(DeclinedError, match="interface is unknown"):
        both(jnp.sin, normal(4))


@pytest.mark.parametrize("damage", ["none", "cut in half", "one byte"])
def test_machine_code_is_kept_and_built_again_if_it_is_damaged(damage, monkeypatch, tmp_path):
    def counted(*given):
        built.append(compile_module(*given))
        return built[-1]

    def lower_as_in_a_new_process():
        with monkeypatch.context() as patch:
            patch.setattr(machine_code, "_engines", {})
            patch.setattr(machine_code, "_cache_path", lambda name: tmp_path / name)
            patch.setattr(machine_code, "compile_module", counted)
            patch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: None)
            jax.jit(as_kernel(jnp.tanh)).lower(normal(7))

    built, compile_module = [], machine_code.compile_module
    lower_as_in_a_new_process()
    [file] = tmp_path.iterdir()
    kept = bytearray(file.read_bytes())
    if damage == "one byte":
        kept[len(kept) // 2] ^= 1
    file.write_bytes(kept[: len(kept) // 2] if damage == "cut in half" else kept)
    lower_as_in_a_new_process()
    lower_as_in_a_new_process()
    assert built == [built[0]] * (1 if damage == "none" else 2)
