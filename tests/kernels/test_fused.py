"""The fused update in Pallas's interpreter. test_reference_update.py also holds it to NumPy."""

import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from helpers import KEY, AsAgents, Clock, Noise, assert_same, small

import purejaxppo as pj
from purejaxppo.kernels.fused import layers
from purejaxppo.kernels.target import compiling_for
from purejaxppo.runner.placement import Placement
from purejaxppo.trainer import kernel_choice


def interpreted():
    return compiling_for("cuda", card="interpreted")


@pytest.fixture
def unchecked(monkeypatch):
    """The check on the card compiles three more programs, and has tests of its own."""
    monkeypatch.setattr(kernel_choice, "_compare_with_plain", lambda *_: None)


def dual_clip(terms, hyper):
    gain = jnp.minimum(terms.ratio, 1 + hyper.clip) * terms.advantage
    return 0.1 * terms.kl - jnp.where(
        terms.advantage < 0, jnp.maximum(gain, 3 * terms.advantage), gain
    )


CASES = {
    "wide layers": (Noise(), {"hidden": (256, 256), "layer_norm": True}, 128),
    "bytes": ("Breakout-MinAtar", {"encoder": "flatten", "activation": "relu"}, 128),
    "agents that leave": (
        AsAgents(a=Noise(Dict(x=Discrete(4), critic=Box(0, 1, (2,)))), b=Clock(5, ends_at=2)),
        {"central_critic": True, "objective": dual_clip, "policies": {"b": {"clip": 0.01}}},
        2,
    ),
    "early stop": (
        Noise(action_space=Tuple([Box(0, 1, (1,)), Box(-9, 9, (2, 2))])),
        {"kl_stop": True, "optimizer": "rmsprop"},
        2,
    ),
    "layered optimiser": (Noise(), {"optimizer": "lamb", "objective": "dpo"}, 2),
    "overflow": (Clock(reward=1e30), {"normalize_reward": False}, 2),
}  # fmt: skip


@pytest.mark.parametrize(("env", "settings", "many"), CASES.values(), ids=CASES)
def test_it_equals_the_plain_update_under_vmap(env, settings, many, unchecked, monkeypatch):
    monkeypatch.setattr(kernel_choice, "MANY_MEMBERS", many)
    settings = {"optimizer": "sgd", "num_envs": 10} | settings
    plain, fused = (pj.PPO(env, small(kernels=x, **settings)) for x in ("plain", "fused"))
    start, hypers = plain.init(KEY), pj.Hyper(lr=jnp.array([0.003, 0.02]), kl_target=1e-3)

    def step(ppo):
        vary = jax.vmap(lambda lr: ppo.step(start.replace(hyper=hypers.replace(lr=lr))))
        with interpreted():
            state, metrics = jax.jit(vary)(hypers.lr)
        return state.learners, metrics

    assert_same(step(fused), step(plain), 2e-4)


def test_it_equals_the_plain_update_across_devices(unchecked):
    def train(kernels):
        ppo = pj.PPO(Noise(), small(num_envs=128, optimizer="sgd", kernels=kernels))
        placement = Placement(ppo, 1, jax.devices()[:2])
        assert placement.mesh.devices.shape == (1, 2)
        hyper = jax.tree.map(np.atleast_1d, pj.Hyper(lr=0.1))
        state = placement.init(np.zeros(1, np.uint32), hyper, None)
        with interpreted():
            return placement.advance(state, 1)[0].learners

    assert_same(train("fused"), train("plain"), 1e-4)


def kernels_in(ppo, members, card="absent"):
    states = jax.eval_shape(jax.vmap(ppo.init), jax.random.split(KEY, members))
    with compiling_for("cuda", card):
        text = str(jax.make_jaxpr(jax.vmap(ppo.step))(states))
    return [name for name in ("fused_gradient", "fused_epochs") if name in text]


def test_many_members_get_one_kernel_for_all_epochs():
    ppo = pj.PPO(Noise(), small(kernels="fused"))
    assert (kernels_in(ppo, 127), kernels_in(ppo, 128)) == (["fused_gradient"], ["fused_epochs"])


def test_auto_never_fuses():
    assert kernels_in(pj.PPO(Noise(), small()), 4) == []


def test_flags_past_two_gigabytes_get_offsets_that_dont_wrap():
    """Pallas's are int32 until an array passes 2^32 bytes."""
    shape = {"num_envs": 64, "rollout_steps": 128, "encoder": "flatten", "kernels": "fused"}
    ppo = pj.PPO("Breakout-MinAtar", small(**shape))

    def kernels_inputs(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "pallas_call":
                yield from (x.aval for x in equation.invars)
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from kernels_inputs(inner)

    for members, width in {655: 1, 656: 2, 1310: 2, 1311: 1}.items():
        states = jax.eval_shape(jax.vmap(ppo.init), jax.random.split(KEY, members))
        with compiling_for("cuda", "absent"):
            arrays = [*kernels_inputs(jax.make_jaxpr(jax.vmap(ppo.step))(states).jaxpr)]
        assert max(arrays, key=lambda x: x.size).dtype.itemsize == width
        assert all(x.size <= 2**31 or x.size * x.dtype.itemsize > 2**32 for x in arrays)


def test_an_old_card_is_told_what_the_kernel_needs(monkeypatch):
    card = SimpleNamespace(device_kind="Tesla T4", compute_capability="7.5")
    monkeypatch.setattr(kernel_choice, "_gpus", lambda: [card])
    with pytest.raises(pj.UsageError, match=r"compute capability 8\.0.*Tesla T4 has 7\.5"):
        kernels_in(pj.PPO(Noise(), small(kernels="fused")), 1, card="present")


def test_a_jax_without_the_back_end_refuses_the_fused_update_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "purejaxppo.trainer.fused_update", None)
    with pytest.raises(pj.UsageError, match=r"Triton back end, which jax .* doesn't have"):
        kernels_in(pj.PPO(Noise(), small(kernels="fused")), 1)
    assert kernels_in(pj.PPO(Noise(), small()), 1) == []


def test_a_sound_kernel_passes_where_its_products_alone_default_to_tf32(monkeypatch):
    exact = layers.Weights.matrix

    def rounded(*given):
        is_default = jax.config.jax_default_matmul_precision is None
        # Coarser than TF32, so that the check would fail on any processor.
        return jax.lax.reduce_precision(exact(*given), 8, 2) if is_default else exact(*given)

    monkeypatch.setattr(layers.Weights, "matrix", rounded)
    ppo = pj.PPO(Noise(), small(kernels="fused", hidden=(32, 32), activation="relu"))
    assert kernels_in(ppo, 1, card="interpreted") == ["fused_gradient"]


def test_a_sound_kernel_passes_its_check_even_inside_a_trace():
    ppo = pj.PPO(Noise(), small(kernels="fused"))
    assert kernels_in(ppo, 2, card="interpreted") == ["fused_gradient"]


def test_a_faulty_kernel_fails_its_check(monkeypatch):
    monkeypatch.setattr(layers.Weights, "add_to_vector", lambda *_: None)
    with pytest.raises(pj.UsageError, match="failed its check"):
        kernels_in(pj.PPO(Noise(), small(kernels="fused")), 1, card="interpreted")


def test_an_objective_that_a_kernel_cant_hold_is_refused():
    table = jnp.arange(4.0)
    config = small(kernels="fused", objective=lambda terms, _: table[terms.ratio.astype(int)])
    with pytest.raises(pj.UsageError, match="can't run this policy's loss"):
        kernels_in(pj.PPO(Noise(), config), 1, card="interpreted")


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        (Noise(), {"memory": "gru"}, "memory"),
        (Noise(), {"compute_dtype": "bfloat16"}, "bfloat16"),
        (Noise(), {"hidden": (512,)}, "256 units in a layer, and here there are 512"),
        (Noise(Box(0, 255, (8, 8, 3), np.uint8)), {}, "an encoder with weights"),
        (Noise(action_space=Tuple([Discrete(2), Box(0, 1, (1,))])), {}, "Box actions together"),
    ],
)
def test_what_it_doesnt_cover_is_refused_by_name(env, settings, cause):
    with pytest.raises(pj.UsageError, match=f"doesn't cover .*{cause}.*plain"):
        pj.PPO(env, small(kernels="fused", **settings))


def test_without_a_gpu_it_is_refused_but_its_policy_still_plays():
    ppo = pj.PPO(Noise(), small(kernels="fused"))
    assert ppo.policy(ppo.init(KEY)).act(np.full(3, 100.0))[0] in range(3)
    with pytest.raises(pj.UsageError, match="needs an NVIDIA GPU, but this is cpu"):
        ppo.train(KEY)
