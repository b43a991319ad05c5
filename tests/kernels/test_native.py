"""The dense layer in C++, against Flax's own layers."""

import os
import platform
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, Noise, assert_same, small

import purejaxppo as pj
from purejaxppo.config import ACTIVATIONS
from purejaxppo.kernels import hardware, native, target
from purejaxppo.kernels.dense import dense_layer
from purejaxppo.kernels.native import build

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="There is no C++ compiler")


def flaxs(x, kernel, bias, norm, activation):
    x = x.astype(jnp.float32) @ kernel + bias
    if norm:
        x = nn.LayerNorm().apply({"params": {"scale": norm[0], "bias": norm[1]}}, x)
    return getattr(nn, activation)(x) if activation else x


def in_cpp(function):
    return target.compiling_for("cpu")(target.choosing(native=True)(function))


def with_gradient(layer, activation):
    def both(x, *weights):
        def total(given):
            y = layer(given[0] if x.dtype == jnp.float32 else x, *given[1:], activation)
            return jnp.sin(y).sum(), y

        return layer(x, *weights, activation), target.grad_with_aux(total)((1.0 * x, *weights))

    return both


def drawn(seed, members=()):
    rng = np.random.default_rng(seed)
    rows = rng.choice([1, 3, 7, 50, 97, 203])
    inputs = rng.choice([1, 3, 16, 37, 64, 131, 256, 300])
    width = rng.choice([1, 2, 3, 7, 8, 19, 32, 64, 75, 128, 141])

    def normal(*shape):
        return rng.normal(size=(*members, *shape)).astype(np.float32)

    x = normal(rows, inputs) * (rng.random((rows, inputs)) < rng.choice([0.05, 1]))
    x = np.ceil(abs(x)).astype(np.uint8) if seed % 3 == 0 else x
    norm = (1 + normal(width) / 4, normal(width)) if width > 4 and rng.random() < 0.5 else ()
    activation = [None, *ACTIVATIONS][seed % 8]
    return activation, (x, normal(inputs, width) / np.float32(inputs**0.5), normal(width), norm)


def assert_agrees(seed, wrap=lambda f: f, members=()):
    activation, given = drawn(seed, members)
    ours = jax.jit(wrap(in_cpp(with_gradient(dense_layer, activation)))).trace(*given)
    assert "_Backward" in str(ours.jaxpr)
    expected = jax.jit(wrap(with_gradient(flaxs, activation)))(*given)
    for a, b in zip(*map(jax.tree.leaves, (ours.lower().compile()(*given), expected)), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5 * max(np.abs(b).max(), 1), err_msg=f"{seed=}")


@pytest.mark.parametrize("cores", [1, 3])
def test_odd_sizes_with_every_activation(cores, monkeypatch):
    monkeypatch.setattr(hardware, "count_cores", lambda: cores)
    for seed in range(20 * cores, 20 * cores + 24):
        assert_agrees(seed)


@pytest.mark.parametrize("seed", range(3))
def test_members_of_nested_vmaps_that_share_some_arguments(seed, monkeypatch):
    def nested(function):
        def mapped(x, kernel, *rest):
            inner = jax.vmap(function, (None, 0, 0, 0))
            return jax.vmap(lambda x: inner(x, kernel, *rest))(x[:2])

        return mapped

    monkeypatch.setattr(hardware, "count_cores", lambda: 16)
    assert_agrees(100 + seed, nested, members=(3,))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="These are x86's instruction sets")
def test_narrower_vectors_as_on_arm(monkeypatch):
    name = build.register(["c++", "-march=x86-64"])
    assert name != build.registered()
    monkeypatch.setattr(build, "registered", lambda: name)
    for seed in range(200, 208):
        assert_agrees(seed)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_far_out_and_on_nan(activation):
    x = np.float32([-1e9, -300, -20, -7.9, -1e-4, 1e-30, 0.6, 8.1, 40, 1e9, np.nan])[:, None]
    given = x, np.ones((1, 1), "f"), np.zeros(1, "f"), (), activation
    np.testing.assert_allclose(in_cpp(dense_layer)(*given), flaxs(*given), rtol=2e-6, atol=2e-6)


def test_training_and_its_derivatives_are_those_of_plain_jax():
    def learned(kernels):
        ppo = pj.PPO(
            Noise(),
            small(1, kernels=kernels, hidden=(9, 5), layer_norm=True, shared=True, optimizer="sgd"),
        )

        @target.compiling_for("cpu")
        def size(lr):
            params = ppo.train(KEY, pj.Hyper(lr=lr))[0].learners["agent"].params
            return sum(jnp.sin(x).sum() for x in jax.tree.leaves(params))

        both = jax.jit(lambda lr: (jax.value_and_grad(size)(lr), jax.jacfwd(size)(lr))).trace(0.1)
        assert ("_Backward" in str(both.jaxpr)) == (kernels == "auto")
        return both.lower().compile()(0.1)

    found = learned("auto")
    assert abs(found[1]) > 0.01
    assert_same(found, learned("plain"), 1e-3)


@pytest.mark.parametrize("fault", ["no compiler", "a failing compiler", "no cache"])
def test_without_a_compiler_or_a_cache_it_trains_in_jax(fault, monkeypatch, tmp_path):
    if fault == "no cache":
        monkeypatch.setattr(build.platformdirs, "user_cache_path", lambda _: tmp_path / os.devnull)
    else:
        monkeypatch.setenv("CXX", "false" if "failing" in fault else str(tmp_path / "absent"))
    monkeypatch.setattr(build, "registered", build.registered.__wrapped__)
    assert not native.is_available()
    ppo = pj.PPO(Noise(), small())
    assert "ffi_call" not in str(jax.make_jaxpr(ppo.step)(jax.eval_shape(ppo.init, KEY)))
    assert "couldn't be built" in ppo.teams["agent"].kernels.describe("cpu", 1, ())


def test_it_is_built_once_and_again_if_the_copy_is_damaged(monkeypatch, tmp_path):
    name, builds = build.registered(), []
    sound = build.platformdirs.user_cache_path("purejaxppo") / "native" / f"{name}.so"
    monkeypatch.setattr(build, "_build", lambda *x: builds.append(shutil.copy(sound, x[-1])))
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: None)
    assert (build.registered.__wrapped__(), builds) == (name, [])

    monkeypatch.setattr(build.platformdirs, "user_cache_path", lambda _: tmp_path)
    (tmp_path / "native").mkdir()
    (tmp_path / "native" / sound.name).touch()
    assert (build.registered.__wrapped__(), len(builds)) == (name, 1)
