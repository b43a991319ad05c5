"""The batch on the last axis, against `jax.vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import KEY, assert_same, sample, small
from jax import lax

import purejaxppo as pj
from purejaxppo.environments.registry import vectorise
from purejaxppo.environments.vector import strongly_typed
from purejaxppo.kernels import lanes, native, target
from purejaxppo.runner.placement import Placement


def with_physics(physics, function, platform="cpu"):
    choices = target.choosing(physics=physics, native_physics=True)
    return jax.jit(target.compiling_for(platform)(choices(function)))


@jax.custom_jvp
def steep(x):
    return x


steep.defjvp(lambda x, tangent: (x[0], 3 * tangent[0]))


def halve_until_small(a, b, key):
    return lax.while_loop(lambda x: jnp.abs(x).max() > 0.3, lambda x: x / 2, a)


def scan_with_a_counter(a, b, key):
    def step(carry, row):
        i, total = carry
        return (i + 1, total * 0.5 + row * a[i]), total

    (_, total), ys = lax.scan(step, (0, jnp.zeros(3)), b, reverse=True)
    return ys + total


# Each takes two arrays [4, 3] and a key, and gives another.
OPERATIONS = [
    lambda a, b, key: jnp.cross(a, b),
    lambda a, b, key: a / jnp.linalg.norm(b + 3, axis=1, keepdims=True),
    lambda a, b, key: a @ (b.T @ a) / 4,
    lambda a, b, key: jnp.einsum("li,lj,lj->li", a, b, b),
    lambda a, b, key: (jnp.tile(a, (1, 20)) @ jnp.tile(b.T, (20, 1)))[:, 1:] / 60,
    lambda a, b, key: jnp.concatenate([a[::2], b[::-2]]) ** 2,
    lambda a, b, key: jnp.stack([a[:, 2], b[:, 0], jnp.ones(4)], 1),
    lambda a, b, key: a.T.reshape(4, 3) + b.reshape(4, 3, order="F").max(0),
    lambda a, b, key: a[jnp.array([3, 0, 0, 9])],
    lambda a, b, key: b.at[jnp.array([1, 7, 2, 2])].get(mode="fill", fill_value=2),
    lambda a, b, key: a.at[jnp.array([1, 1, 3, 8])].add(b),
    lambda a, b, key: a.at[2, 1:].set(b[0, :2]),
    lambda a, b, key: a[jnp.argsort(b[:, 0])].at[jnp.argmax(b[0])].set(1.0),
    lambda a, b, key: jnp.where((a > b).any(1)[:, None] & (b < 1).all(), a, 0.5),
    lambda a, b, key: jnp.arctan2(a, b + 2) + jnp.clip(jnp.sin(a), -0.5, b.min() + 2),
    lambda a, b, key: jnp.pad(a[1:], ((1, 0), (0, 0))) + jnp.cumsum(b, 0) + a[:0].sum(),
    lambda a, b, key: steep(a) + jax.nn.softplus(b) + lax.stop_gradient(a),
    lambda a, b, key: a + jax.random.normal(jax.random.fold_in(key, 1), (4, 3)),
    lambda a, b, key: b + (a * 4).astype(jnp.int8) % 3 + lax.clamp(0.0, a, 0.5),
    lambda a, b, key: lax.cond(a[0, 0] > 0, lambda x: jnp.sqrt(x[0, 0]) * x, lambda x: b, a),
    lambda a, b, key: lax.switch((3 * b[1, 1]).astype(int), [jnp.cos, abs, jnp.ones_like], a),
    lambda a, b, key: lax.fori_loop(0, 3, lambda i, x: x.at[i].multiply(b[i]), a),
    lambda a, b, key: jnp.linalg.solve(b.T @ b + jnp.eye(3), a.T).T,
    scan_with_a_counter,
    halve_until_small,
]  # fmt: skip


def random_program(seed, operations):
    """Any argument may be shared by all rows, or be a row's own."""
    rng = np.random.default_rng(seed)
    steps = [(operations[i], *rng.integers(0, 99, 2)) for i in rng.permutation(len(operations))]

    def program(shared, row):
        key, *values = *row, shared
        for i, (operation, first, second) in enumerate(steps):
            # The first three are the inputs, which are used again and again.
            a, b = (values[n % (3 if n % 2 else len(values))] for n in (first, second))
            values.append(jnp.tanh(operation(a, b, key)) + 0.01 * i)
        return values

    count = rng.choice([1, 5, 8, 19])
    shared, *rows = (rng.normal(size=(*n, 4, 3)).astype("f") for n in [(), (count,), (count,)])
    return program, shared, (jax.random.split(KEY, count), *rows)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_gives_what_vmap_gives(seed, monkeypatch):
    monkeypatch.setattr(lanes, "_BLOCK", 8)
    program, shared, rows = random_program(seed, OPERATIONS)
    found = with_physics("lanes", lanes.vmap(program), "tpu" if seed == 7 else "cpu")(shared, rows)
    assert_same(found, jax.jit(jax.vmap(program, (None, 0)))(shared, rows), 2e-5)


@pytest.mark.parametrize("seed", range(8, 11))
def test_and_so_does_its_gradient_under_a_vmap_of_members(seed):
    program, shared, (keys, *rows) = random_program(seed, OPERATIONS[:-1])

    def gradients(mapped):
        def total(shared, rows):
            return sum(x.sum() for x in mapped(shared, (keys, *rows)))

        return lambda: jax.vmap(jax.grad(total, (0, 1)), (0, None))(
            jnp.stack([shared, -shared]), rows
        )

    expected = jax.jit(gradients(jax.vmap(program, (None, 0))))()
    assert np.isfinite(expected[1]).all()
    assert_same(with_physics("lanes", gradients(lanes.vmap(program)))(), expected, 2e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("brax/hopper", {}),
        ("brax/inverted_pendulum", {"backend": "generalized"}),
        ("playground/CartpoleBalance", {}),
        ("jaxmarl/MPE_simple_tag_v3", {}),
    ],
)
def test_real_physics_takes_that_layout_and_steps_alike(name, options):
    envs, count = vectorise(pj.make(name, **options)), 12
    params = strongly_typed(envs.default_params)
    state, _ = with_physics("vmap", lambda: envs.reset(KEY, params, count))()
    keys = jax.random.split(KEY, count)
    actions = {
        a: jax.vmap(lambda k, s=s: sample(k, s))(keys) for a, s in envs.action_spaces.items()
    }
    auto, plain = (
        with_physics(x, envs.step).trace(KEY, state, actions, params) for x in ("auto", "vmap")
    )
    assert "optimization_barrier" in str(auto.jaxpr)
    assert "optimization_barrier" not in str(plain.jaxpr)
    assert "_Step" in str(auto.jaxpr) or name != "brax/hopper" or not native.is_available()
    found, expected = (x.lower().compile()(KEY, state, actions, params) for x in (auto, plain))
    assert_same(found, expected, 2e-3)


class Chain:
    """A user's own physics: beads on springs, of which the action pushes the last."""

    observation_space, action_space = Box(-9.0, 9.0, (12,)), Box(-1.0, 1.0, (3,))
    max_steps, default_params = 5, {"stiffness": 1.0}

    def reset(self, key, params):
        places = jax.random.normal(key, (4, 3))
        return (places, 0 * places), places.ravel()

    def step(self, key, state, action, params):
        places, speeds = state
        for _ in range(24):
            gaps = places[1:] - places[:-1]
            pull = params["stiffness"] * gaps * (1 - 1 / jnp.linalg.norm(gaps, axis=1)[:, None])
            speeds += 0.01 * jnp.concatenate([pull, action[None]]).at[1:].add(-pull)
            places += 0.01 * speeds
        return (places, speeds), pj.TimeStep(places.ravel(), -places[-1] @ places[-1], False)


def uses_lanes(env, platform, **settings):
    ppo = pj.PPO(env, small(**{"num_envs": 8} | settings))
    state = jax.eval_shape(ppo.init, KEY)
    with target.compiling_for(platform):
        return "name=on_block" in str(jax.make_jaxpr(ppo.step)(state))


def test_auto_takes_it_for_physics_on_a_cpu_and_the_setting_overrules_that():
    assert uses_lanes(Chain(), "cpu")
    assert not uses_lanes(Chain(), "cuda")
    assert not uses_lanes(Chain(), "cpu", num_envs=4)
    assert not uses_lanes(Chain(), "cpu", physics="vmap")
    assert not uses_lanes("Breakout-MinAtar", "cpu")
    assert uses_lanes("Breakout-MinAtar", "cuda", physics="lanes")


def test_a_step_with_effects_keeps_vmap_which_calls_them_once_for_each_environment():
    class Printing(Chain):
        def step(self, key, state, action, params):
            jax.debug.print("{}", action)
            return super().step(key, state, action, params)

    assert not uses_lanes(Printing(), "cpu")


@pytest.mark.parametrize(("members", "devices"), [(2, 1), (1, 2)])
def test_randomised_training_is_the_same_for_seeds_and_across_devices(members, devices):
    def train(physics):
        settings = {"num_envs": 132, "optimizer": "sgd", "randomize": {"stiffness": "0.5..2.0"}}
        placement = Placement(
            pj.PPO(Chain(), small(physics=physics, **settings)), members, jax.devices()[:devices]
        )
        assert placement.mesh.size == devices
        given = jax.tree.map(lambda x: np.full(members, x), (pj.Hyper(), Chain.default_params))
        state, _ = placement.advance(placement.init(np.arange(members, dtype="I"), *given), 1)
        return state.learners, state.episodes

    assert_same(train("auto"), train("vmap"), 1e-4)
