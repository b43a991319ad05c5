"""Each of the compiler's rules against JAX, on ordinary and special values."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiler_checks import RUNNABLE, as_kernel, assert_equal, both, on_processor
from helpers import KEY
from jax import lax
from jax.extend.random import threefry2x32_p
from scipy.special import digamma, gammaln, polygamma

from purejaxppo.kernels.compiler import DeclinedError, rules
from purejaxppo.kernels.compiler.analysis.decompositions import DECOMPOSITIONS

RNG = np.random.default_rng(0)
SIZES = [
    0,
    1e-30,
    1e-6,
    0.3,
    0.5,
    1,
    1.5,
    2,
    2.5,
    7,
    20,
    80,
    90,
    200,
    3e4,
    2**31,
    5e9,
    3e38,
    np.inf,
]
SPECIAL = np.float32([*SIZES, *np.negative(np.float32(SIZES)), np.nan])
INTEGERS = np.int8, np.uint8, np.int16, np.int32, np.uint32

EXACT_UNARY = ["abs", "ceil", "floor", "is_finite", "neg", "sign", "square"]
ROUNDED_UNARY = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "cbrt",
    "cos",
    "cosh",
    "erf",
    "erf_inv",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "log",
    "log1p",
    "logistic",
    "rsqrt",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
]
BINARY = ["add", "sub", "mul", "div", "rem", "max", "min", "eq", "ne", "lt", "le", "gt", "ge"]
BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor"]
SHIFTS = ["shift_left", "shift_right_arithmetic", "shift_right_logical"]


@pytest.fixture(params=["host", "avx2"] if RUNNABLE["host"].floats != 8 else ["host"], autouse=True)
def processor(request):
    with on_processor(RUNNABLE[request.param]):
        yield


def special(dtype):
    if dtype in (np.float32, bool):
        return SPECIAL if dtype == np.float32 else np.array([False, True])
    ends = np.iinfo(dtype)
    numbers = [0, 1, -1, 2, -3, 7, 8, 31, 32, 100, 46341, ends.min, ends.max, ends.max - 1]
    return np.array(numbers).astype(dtype)


def all_pairs(dtype):
    return np.array([*itertools.product(special(dtype), repeat=2)], dtype).T


def mixed(*shape):
    """Small whole numbers, whose sums are exact in any order, and a few that aren't finite."""
    x = RNG.integers(-3, 4, shape).astype(np.float32)
    return np.where(
        RNG.random(shape) < 0.03, RNG.choice([np.nan, np.inf, -np.inf, -0.0], shape), x
    ).astype(np.float32)


def each_of(names):
    return lambda *xs: {name: getattr(lax, name)(*xs) for name in names}


def exact_unary(x):
    rounded = [lax.round(x, method) for method in lax.RoundingMethod]
    return each_of(EXACT_UNARY)(x), rounded, [x**n for n in (0, 1, 2)]


def test_exact_functions_of_a_float():
    assert_equal(*both(exact_unary, SPECIAL))


@pytest.mark.parametrize("name", ROUNDED_UNARY)
def test_a_transcendental_function(name):
    wide = RNG.normal(size=2000) * 10 ** RNG.uniform(-8, 6, 2000)
    x = np.concatenate([SPECIAL, wide, RNG.uniform(-1, 1, 1000), RNG.uniform(-9, 9, 1000)])
    found, expected = both(getattr(lax, name), x.astype(np.float32))
    # For these, XLA's own results are several units off in the last place.
    is_loose = name in ("cosh", "sinh", "exp2", "erfc", "erf_inv", "acosh", "atanh")
    assert_equal(found, expected, 1e-5 if is_loose else 1e-6)


def test_a_mode_of_accuracy_is_compiled():
    x = RNG.uniform(-9, 9, 100).astype(np.float32)
    assert_equal(*both(partial(lax.exp, accuracy=lax.AccuracyMode.HIGHEST), x), 1e-6)


def test_the_gamma_functions_against_scipy():
    x = np.float32(
        [*RNG.uniform(0.01, 30, 500), *(RNG.integers(-9, 0, 50) + 0.3), 1e20, np.inf, np.nan]
    )
    found, _ = both(
        lambda x: (lax.lgamma(x), lax.digamma(x), jax.grad(lambda x: lax.digamma(x).sum())(x)), x
    )
    expected = gammaln(x.astype(float)), digamma(x.astype(float)), polygamma(1, x.astype(float))
    assert_equal(found, list(np.float32(expected)), 1e-5, 2e-6)
    assert_equal(*both(lambda x: (lax.lgamma(x), lax.digamma(x)), np.float32([-1, -7])))


def test_functions_of_two_floats():
    assert_equal(*both(each_of(BINARY), *all_pairs(np.float32)))
    x, y = np.hstack([all_pairs(np.float32), RNG.normal(size=(2, 2000)).astype(np.float32)])
    assert_equal(*both(each_of(["atan2", "pow"]), x, y), 1e-6)
    assert_equal(*both(lambda x: [x**3, x**-2, x**2.0, x**1.0, x**0.0], SPECIAL), 1e-6)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_around_and_never_trap(dtype):
    def functions(a, b):
        signed = each_of(["abs", "neg"])(a) if np.issubdtype(dtype, np.signedinteger) else None
        return each_of(BINARY + BITWISE + SHIFTS)(a, b), ~a, lax.sign(a), a**3, signed

    assert_equal(*both(functions, *all_pairs(dtype)))
    x = special(dtype)  # against NumPy, since jax 0.10 takes a square to be positive
    assert_equal(both(lambda x: x * x < 0, x)[0], [x * x < 0])


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint32])
def test_constants_fold_to_what_would_be_computed(dtype):
    names = BINARY if dtype == np.float32 else BINARY + BITWISE + SHIFTS
    x, y = all_pairs(dtype)[:, :: 13 if dtype == np.float32 else 3]

    def folded(flags):
        """In pieces that are small enough to be written into the kernel."""
        pieces = [each_of(names)(x[i : i + 20], y[i : i + 20]) for i in range(0, len(x), 20)]
        pieces = jax.tree.map(lambda z: jnp.where(flags, z, jnp.zeros_like(z)), pieces)
        return jax.tree.map(lambda *zs: jnp.hstack(zs), *pieces)

    found = jax.tree.leaves(jax.jit(as_kernel(folded))(np.ones((2, 1), bool)))
    expected = both(each_of(names), x, y)[1]
    assert_equal([np.asarray(z[0]) for z in found], expected, absolute=1e-37)


def test_a_product_with_a_constant_zero_keeps_nan_and_signs():
    found = jax.jit(as_kernel(lambda x: (x * 0.0, x + 0.0)))(SPECIAL)
    with np.errstate(invalid="ignore"):
        assert_equal(
            jax.tree.map(np.asarray, found), (SPECIAL * np.float32(0), SPECIAL + np.float32(0))
        )


def test_flags():
    names = [*BITWISE, "eq", "ne", "lt", "ge", "max", "min"]
    assert_equal(*both(lambda a, b: (each_of(names)(a, b), ~a), *all_pairs(bool)))


@pytest.mark.parametrize("dtype", [np.float32, bool, *INTEGERS])
def test_conversions(dtype):
    def converted(x):
        same_width = [t for t in (np.float32, *INTEGERS) if t().nbytes == x.dtype.itemsize]
        bits = [lax.bitcast_convert_type(x, t) for t in same_width if x.dtype != bool]
        return [x.astype(t) for t in (np.float32, bool, *INTEGERS)], bits

    assert_equal(*both(converted, special(dtype)))


def test_selections():
    def selected(x, y, which):
        return lax.select_n(which, x, y, -x), lax.clamp(-1.0, x, y), jnp.where(x > y, x, y)

    x, y = all_pairs(np.float32)
    assert_equal(*both(selected, x, y, RNG.integers(3, size=len(x), dtype=np.int32)))


def reductions(x):
    found = [x.sum(axis) for axis in (1, 2, (1, 2))]
    return found, (x > 0).any(2), (x < 3).all(1), jnp.sign(x).prod(1), x.argmax(2), x.argmin(1)


def orders(x):
    running = [f(jnp.sign(x), axis=1) for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin)]
    found = jax.vmap(jnp.searchsorted)(jnp.sort(x[:, 0]), x[:, 1])
    left = jax.vmap(partial(jnp.searchsorted, side="right"))(jnp.sort(x[:, 0]), x[:, 1])
    return running, lax.sort([x, -x], 1, num_keys=2), x.argsort(2), lax.top_k(x, 2), found, left


def moves(x):
    padded = lax.pad(x, np.float32(np.nan), [(0, 0, 0), (1, -1, 1), (-1, 2, 0)])
    pieces = jnp.split(x, [1], 2), jnp.unstack(x, axis=1), jnp.stack([x, -x], 2)
    return padded, pieces, x[:, ::-1, 1::2].mT.reshape(len(x), -1), jnp.tile(x, (1, 2, 1)), x.T


@pytest.mark.parametrize("function", [reductions, orders, moves])
@pytest.mark.parametrize("shape", [(3, 2, 3), (37, 9, 20)], ids=["unrolled", "in loops"])
def test_within_a_row(function, shape):
    found, expected = both(function, mixed(*shape))
    assert_equal(found, expected, absolute=1e-9 if function is orders else 0)


@pytest.mark.parametrize("terms", [1, 2, 11])
def test_a_polynomial(terms):
    def evaluate(x, coefficients):
        return jax.vmap(jnp.polyval)(coefficients, x)

    x = RNG.uniform(-1, 1, (9, 5)).astype(np.float32)
    coefficients = RNG.uniform(-1, 1, (9, terms)).astype(np.float32)
    assert_equal(*both(evaluate, x, coefficients, rows=(0, 1)), absolute=2e-6)


def extremes(x):
    return [x.max(1), x.max((1, 2)), x.min(2)]


@pytest.mark.parametrize("shape", [(30, 2, 3), (37, 9, 20)], ids=["unrolled", "in loops"])
def test_a_maximum_keeps_a_nan_as_numpy_does_though_xla_may_drop_it_in_a_large_array(shape):
    x = mixed(*shape)
    assert_equal(both(extremes, x)[0], extremes(x), absolute=1e-9)


def indexed(x, table, index, mode):
    at, row = x.at[index], x[0] + 1
    updates = [update(row, mode=mode) for update in (at.add, at.multiply, at.min, at.max)]
    window = lax.dynamic_slice_in_dim(x, index[0], 2)
    read = at.get(mode=mode), table.at[index].get(mode=mode), x.at[:, index].get(mode=mode)
    moved = lax.dynamic_update_slice_in_dim(x, window, index[1], 0)
    return read, updates, x.at[index[0]].set(row, mode=mode), window, moved


@pytest.mark.parametrize("mode", ["clip", "fill", "promise_in_bounds"])
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int8])
def test_indices_out_of_bounds(mode, dtype):
    index = RNG.choice(special(dtype), (40, 3))
    function = jax.vmap(partial(indexed, mode=mode), (0, None, 0))
    assert_equal(*both(function, mixed(40, 9, 5), mixed(20, 6), index))


def with_shared_index(x, index):
    window = lax.dynamic_slice_in_dim(x, index, 2, axis=1)
    return window, lax.dynamic_update_slice_in_dim(x, -window, index - 1, axis=1)


@pytest.mark.parametrize("index", [-9, 1, 99])
def test_an_index_that_all_rows_share(index):
    assert_equal(*both(with_shared_index, mixed(5, 4, 3), index))


def products(x, y, weights):
    filters = weights[:3, :2].reshape(3, 1, 1, 2)
    image = lax.conv(x[:, None], filters.transpose(3, 2, 0, 1), (1, 2), "SAME")
    whole = (x > 0).astype(jnp.int32)
    return x @ weights, x @ y.mT, jnp.einsum("rab,rac->bc", x, y), image, whole @ whole.mT


@pytest.mark.parametrize("name", RUNNABLE)
@pytest.mark.parametrize("shape", [(3, 2, 3), (37, 5, 29), (70, 1, 64)])
def test_products(name, shape):
    with on_processor(RUNNABLE[name]):
        x, y, weights = mixed(*shape), mixed(*shape), mixed(shape[2], 13)
        assert_equal(*both(products, x, y, weights), absolute=1e-9)
        assert_equal(
            *both(products, *np.nan_to_num([x, y], posinf=1, neginf=1), weights), absolute=1e-9
        )


@pytest.mark.parametrize("spoilt", [None, "weight", "gradient"])
def test_zeros_are_skipped_only_where_that_hides_no_nan(spoilt):
    def layer(flags, weights, grad):
        y, pull_back = jax.vjp(lambda w: flags.astype(jnp.float32) @ w, weights)
        return y, pull_back(grad)

    flags, weights, grad = (
        RNG.random((37, 100)) < 0.02,
        np.ones((100, 21), "f"),
        np.ones((37, 21), "f"),
    )
    flags[:, 99] = False
    weights[99, 20] = np.nan if spoilt == "weight" else 2
    grad[36, 20] = np.inf if spoilt == "gradient" else 2
    assert_equal(*both(layer, flags, weights, grad), absolute=1e-9)


def solved(a, b):
    found = [lax.linalg.cholesky(a)]
    for left, lower, transposed, unit in itertools.product([False, True], repeat=4):
        how = {"left_side": left, "lower": lower, "transpose_a": transposed, "unit_diagonal": unit}
        found.append(lax.linalg.triangular_solve(a, b if left else b.mT, **how))
    return found


def test_linear_algebra_and_a_matrix_that_is_not_positive_definite():
    root, b = RNG.normal(size=(9, 4, 4)).astype("f"), RNG.normal(size=(9, 4, 2)).astype("f")
    a = root @ root.mT + 4 * np.eye(4, dtype="f")
    a[3, 2, 2] = -5
    assert_equal(*both(solved, a, b), 1e-4, 1e-5)


def draws(keys):
    def of_one(key):
        first, second = jax.random.split(jax.random.fold_in(key, 2**32 - 1))
        bits = [jax.random.bits(first, (2, 3), dtype) for dtype in (jnp.uint8, jnp.uint32)]
        return second, bits, jax.random.uniform(first, (40,)), jax.random.permutation(second, 5)

    return jax.vmap(of_one)(keys)


def test_random_numbers_are_jaxs_own_bit_for_bit():
    keys = jax.random.split(KEY, 11)
    assert_equal(*both(draws, keys))
    shared = lambda x, key: x + jax.random.randint(key, (3, *x.shape), 0, 99)  # noqa: E731
    assert_equal(*both(shared, np.zeros((11, 2), np.int32), KEY))
    assert_equal(*both(threefry2x32_p.bind, *[special(np.uint32)] * 4))


def test_every_rule_is_tried_here():
    def names(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from names(inner)

    x, index = jnp.ones((2, 4, 4)), jnp.ones(2, jnp.int32)
    traces = [jax.make_jaxpr(f)(x) for f in (exact_unary, extremes, reductions, orders, moves)]
    traces += [jax.make_jaxpr(products)(x, x, x[0]), jax.make_jaxpr(solved)(x, x)]
    traces.append(jax.make_jaxpr(partial(indexed, mode="clip"))(x[0], x[0], index))
    traces.append(
        jax.make_jaxpr(lambda data: draws(jax.random.wrap_key_data(data)))(
            x[0, :, :2].astype("uint32")
        )
    )
    tried = {*ROUNDED_UNARY, *BINARY, *SHIFTS, *itertools.chain(*(names(t.jaxpr) for t in traces))}
    tried |= {"lgamma", "digamma", "polygamma"}
    tried |= {"and", "concatenate", "atan2", "pow", "xor", "not", "clamp", "threefry2x32"}
    # Every gradient and every rollout in test_compiled_training.py has these.
    tried |= {"add_any", "one_minus_square", "any_row", "random_unwrap", "empty"}
    # `searchsorted` and `polyval` use these, in one version of jax or another.
    tried |= {"le_to", "lt_to", "call_hi_primitive", "polynomial"}
    assert {*rules.RULES, *DECOMPOSITIONS} - tried == set()


def unforeseen(x):
    accuracy = lax.Tolerance(atol=1.0, rtol=0.0, ulps=0)
    return lax.exp(x, accuracy=accuracy)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x - x.mean(0), "sum over all rows"),
        (lambda x: x.max(0), "reduce_max mixes rows"),
        (lambda x: x[::-1], "rev mixes rows"),
        (lambda x: x[1:] - x[:-1], "slice mixes rows"),
        (lambda x: x @ x.T, "dot_general mixes rows"),
        (lambda x: x + x.T, "mixes rows"),
        (lambda x: x.reshape(3, 12), "reshape mixes rows"),
        (lambda x: jnp.cumsum(x, 0), "mixes rows"),
        (lambda x: jnp.sort(x, 0), "mixes rows"),
        (lambda x: x[x[:, 0].astype(int)], "gather mixes rows"),
        (lambda x: jnp.zeros(3).at[x[:, 0].astype(int)].add(1), "scatter-add mixes rows"),
        (
            lambda x: lax.scan(lambda t, _: (t * 0.5 + x.sum(0), None), jnp.ones(6), length=3)[0],
            "scan",
        ),
        (
            lambda x: lax.scan(lambda t, _: (t + x.sum(0) ** 2, None), jnp.ones(6), length=3)[0],
            "scan",
        ),
        (
            lambda x: lax.scan(lambda t, _: (t + x.sum(0) + 1, None), jnp.ones(6), length=3)[0],
            "scan",
        ),
        (lambda x: lax.scan(lambda t, _: (t + x.sum(0), x * t), jnp.ones(6), length=3), "sum over"),
        (lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x), "sum over all rows"),
        (lambda x: lax.bitcast_convert_type(x, jnp.uint8), "bitcast"),
        (lambda x: x.astype(jnp.bfloat16) * 2, "on bfloat16 has no rule"),
        (lambda x: jnp.fft.fft(x), "has no rule"),
        (lambda x: x.at[:, 1].apply(jnp.sin), "function of its own"),
        (lambda x: jax.pure_callback(np.sin, x, x), "pure_callback has no rule"),
        (lambda x: jax.debug.print("{}", x) or x, "effect"),
        (jax.vmap(jax.custom_batching.sequential_vmap(jnp.sin)), "rule|mixes"),
        (unforeseen, "exp with accuracy has no rule"),
    ],
)
def test_what_it_cannot_prove_right_is_declined_with_the_reason(function, reason):
    with pytest.raises(DeclinedError, match=reason):
        jax.eval_shape(as_kernel(function), np.ones((6, 6), np.float32))
