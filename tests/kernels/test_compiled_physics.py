"""A loop's body in generated C++, against `jax.vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, small
from jax import lax
from test_lanes import OPERATIONS, Chain, random_program, steep

import purejaxppo as pj
from purejaxppo.kernels import lanes, native, target
from purejaxppo.kernels.lanes import compiled
from purejaxppo.runner.placement import Placement

WITHOUT_STATEMENTS = 12, 15, 16, 17, 18, 20, 21, 22, 23, 24  # such as sorting, keys and inner loops
SUPPORTED = [x for i, x in enumerate(OPERATIONS) if i not in WITHOUT_STATEMENTS] + [
    lambda a, b, key: steep(a) + lax.stop_gradient(b) * lax.clamp(0.0, a, 0.5),
    lambda a, b, key: jnp.pad(a[1:], ((1, 0), (0, 0)), constant_values=b[0, 0]),
    lambda a, b, key: lax.dynamic_update_slice(a, lax.dynamic_slice(b, (3, 1), (2, 2)), (1, 0)),
    lambda a, b, key: a.at[jnp.array([1, 1, 9])].multiply(b[:3]) * jnp.eye(4, 3) + 0 * b,
    lambda a, b, key: jnp.diag(a[0])[0] * b.prod(1)[:, None] - jnp.diag(b[:3]) ** 3,
    lambda a, b, key: lax.switch((a > b)[0].sum() - 1, [jnp.cos, abs, jnp.ones_like], a),
    lambda a, b, key: ((a > 0) ^ ~(b <= 0)) - 2 * jnp.maximum(-1, (a < b).sum(0) - 3) * b,
    lambda a, b, key: jnp.concatenate(jnp.split(a, [1])[::-1]) * jnp.cumsum(jnp.arange(3.0)),
]


@pytest.fixture(autouse=True)
def any_length(monkeypatch):
    if not native.is_available():
        pytest.skip("there is no C++ compiler")
    monkeypatch.setattr(compiled, "_FEWEST_STATEMENTS", 0)


def in_a_loop(function):
    return lambda shared, row: lax.scan(lambda *_: (None, function(shared, row)), None, length=1)[1]


def in_cpp(function):
    choices = target.choosing(physics="lanes", native_physics=True)
    return jax.jit(target.compiling_for("cpu")(choices(function)))


def calls_cpp(function, *args):
    return "_Step" in str(jax.make_jaxpr(function)(*args))


@pytest.mark.parametrize("seed", range(4))
def test_a_random_program_gives_what_vmap_gives(seed):
    program, shared, (_, *rows) = random_program(seed, SUPPORTED)
    program = in_a_loop(lambda shared, row, program=program: program(shared, (None, *row)))
    function = in_cpp(lanes.vmap(program))
    assert calls_cpp(function, shared, rows)
    assert_same(function(shared, rows), jax.jit(jax.vmap(program, (None, 0)))(shared, rows), 2e-5)


def test_a_body_that_it_cannot_write_runs_in_jax():
    program, shared, rows = random_program(0, [OPERATIONS[i] for i in (0, 12, 17, 22)])
    function = in_cpp(lanes.vmap(in_a_loop(program)))
    assert not calls_cpp(function, shared, rows)
    expected = jax.jit(jax.vmap(in_a_loop(program), (None, 0)))(shared, rows)
    assert_same(function(shared, rows), expected, 2e-5)


def test_each_function_is_as_accurate_as_float32_allows_and_keeps_nan_and_infinity():
    rng = np.random.default_rng(0)
    special = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e9]
    drawn = [rng.normal(size=(2, 512)) * scale for scale in (1e-3, 0.5, 3, 200, 1e5)]
    x, y = np.concatenate(
        [*drawn, np.reshape(np.meshgrid(special, special), (2, -1))], 1, dtype="f"
    )
    of_one = [
        "sin",
        "cos",
        "arctan",
        "arcsin",
        "arccos",
        "sqrt",
        "exp",
        "log",
        "tanh",
        "floor",
        "abs",
        "sign",
        "isfinite",
    ]
    of_two = ["arctan2", "maximum", "minimum", "power"]

    def every_one(xp, x, y):
        return [getattr(xp, n)(x) for n in of_one] + [getattr(xp, n)(x, y) for n in of_two]

    function = in_cpp(lanes.vmap(in_a_loop(lambda _, row: every_one(jnp, *row))))
    assert calls_cpp(function, None, (x, y))
    with np.errstate(all="ignore"):
        expected = np.array(every_one(np, x.astype(float), y.astype(float)), "f")
    for name, found, right in zip(of_one + of_two, function(None, (x, y)), expected, strict=True):
        np.testing.assert_allclose(found[:, 0], right, rtol=5e-7, atol=2e-7, err_msg=name)


def test_a_counter_and_gradients_pass_through_it_under_a_vmap_of_members():
    def swing(stiffness, start):
        def substep(carry, push):
            count, x = carry
            return (count + 1, x + 0.1 * count * jnp.sin(stiffness * x[::-1]) + push), x.sum()

        return lax.scan(substep, (0, start), jnp.arange(3.0))

    def results(mapped):
        def total(stiffness):
            (count, x), sums = mapped(stiffness, np.linspace(0, 1, 60, dtype="f").reshape(20, 3))
            return x.sum() + sums.sum() + count.sum()

        return lambda xs: (jax.vmap(total)(xs), jax.vmap(jax.grad(total))(xs))

    function, members = in_cpp(results(lanes.vmap(swing))), jnp.array([0.5, 2.0])
    assert calls_cpp(function, members)
    assert_same(function(members), results(jax.vmap(swing, (None, 0)))(members), 1e-5)


class Substepped(Chain):
    def step(self, key, state, action, params):
        def substep(_, state):
            places, speeds = state
            gaps = places[np.array([1, 2, 3])] - places[:-1]
            pull = params["stiffness"] * gaps * (1 - 1 / jnp.linalg.norm(gaps, axis=1)[:, None])
            speeds += 0.01 * jnp.concatenate([pull, action[None]]).at[1:].add(-pull)
            return places + 0.01 * speeds, speeds

        places, speeds = lax.fori_loop(0, 24, substep, state)
        return (places, speeds), pj.TimeStep(places.ravel(), -places[-1] @ places[-1], False)


@pytest.mark.parametrize(("members", "devices"), [(2, 1), (1, 2)])
def test_training_takes_it_unless_kernels_are_plain_and_learns_the_same(members, devices):
    def train(kernels):
        settings = {"num_envs": 20, "optimizer": "sgd", "randomize": {"stiffness": "0.5..2.0"}}
        ppo = pj.PPO(Substepped(), small(kernels=kernels, **settings))
        placement = Placement(ppo, members, jax.devices()[:devices])
        given = jax.tree.map(lambda x: np.full(members, x), (pj.Hyper(), Chain.default_params))
        state = placement.init(np.arange(members, dtype="I"), *given)
        assert calls_cpp(lambda x: placement.advance(x, 1), state) == (kernels == "auto")
        state, _ = placement.advance(state, 1)
        return state.learners, state.episodes

    assert_same(train("auto"), train("plain"), 1e-4)
