"""Random programs, as kernels and in plain JAX: python tests/random_programs.py --minutes 60

Their floats are small whole numbers, whose sums and products are exact in any order. So the two
must agree exactly, and a comparison or an index that follows can't magnify a rounding.
"""

import argparse
import contextlib
import itertools
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from compiler_checks import RUNNABLE, as_kernel, assert_equal, guarded, on_processor
from helpers import as_numpy, unoptimised
from jax import lax

from purejaxppo.kernels.compiler import DeclinedError
from purejaxppo.kernels.compiler.analysis import tiling

SIZES = 1, 2, 3, 4, 5, 7, 9, 17, 24, 33, 70
LARGEST = 1500


def tamed(x):
    return jnp.clip(x, -5, 5)


class Program:
    """A function of one row, which makes the same choices each time that it is traced."""

    def __init__(self, seed):
        self.seed = seed

    def __call__(self, weights, x, flags, key):
        self.rng, self.weights, self.key = np.random.default_rng(self.seed), weights, key
        pool = [x, flags.astype(jnp.float32)]
        return self.extend(pool, self.rng.integers(4, 14), depth=0)[-4:]

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def extend(self, pool, count, depth):
        pool = list(pool)
        steps = [self.combine, self.move, self.reduce, self.multiply, self.index, self.integers]
        steps += [self.order, self.layer, self.convolve, self.draw] + [self.loop] * 2 * (depth < 2)
        for _ in range(count):
            self.depth, x = depth, self.pick(pool[-3:] + pool)
            y = tamed(self.pick(steps)(x, pool))
            pool.append(y if 0 < y.size <= LARGEST else x)
        return pool

    def shaped(self, x, shape):
        return jnp.resize(x, tuple(shape))

    def weight(self, *shape):
        return self.weights[: np.prod(shape)].reshape(shape)

    def combine(self, x, pool):
        shape = [self.pick([n, n, 1]) for n in x.shape]
        y = self.pick([self.shaped(self.pick(pool), shape), self.weight(*shape or [1]).sum(0)])
        y = y if self.rng.random() < 0.8 else np.float32(self.rng.integers(-2, 3, shape))
        functions = jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.minimum
        return self.pick([*functions, lambda x, y: jnp.where(x > y, -y, abs(x))])(x, y)

    def move(self, x, pool):
        x = jnp.atleast_1d(x)
        axis, rng = int(self.rng.integers(x.ndim)), self.rng
        size = x.shape[axis]
        start = int(rng.integers(size))
        padding = [(0, 0, 0)] * x.ndim
        padding[axis] = self.pick([(1, 2, 0), (0, 0, 1), (-start, 1, 0), (3, -start, 2)])
        divisor = self.pick([n for n in range(1, x.size + 1) if x.size % n == 0])
        moves = [
            lambda: x.transpose(rng.permutation(x.ndim)),
            lambda: jnp.flip(x, axis),
            lambda: x.reshape(divisor, -1),
            lambda: x.ravel(),
            lambda: lax.slice_in_dim(x, start, size, self.pick([1, 2, 3]), axis),
            lambda: lax.pad(x, np.float32(2), padding),
            lambda: jnp.concatenate([x, self.shaped(self.pick(pool), x.shape), -x], axis),
            lambda: jnp.stack([x, x * 2], axis) if x.ndim < 4 else x,
            lambda: jnp.broadcast_to(x, (self.pick(SIZES[:6]), *x.shape)) if x.ndim < 4 else x,
            lambda: jnp.roll(x, start, axis),
            lambda: jnp.unstack(x, axis=axis)[start],
        ]
        return self.pick(moves)()

    def reduce(self, x, pool):
        axes = tuple(axis for axis in range(x.ndim) if self.rng.random() < 0.6)
        flags = [lambda x, axes: (x > 1).any(axes) * 1.0, lambda x, axes: (x < 4).all(axes) * 1.0]
        return self.pick([jnp.sum, jnp.max, jnp.min, *flags])(x, axes)

    def multiply(self, x, pool):
        x = x.reshape(self.pick([n for n in SIZES if x.size % n == 0]), -1)
        y = self.shaped(self.pick(pool), (self.pick(SIZES[:8]), *x.shape))
        return jnp.einsum(self.pick(["ab,cab->c", "ab,cab->ca", "ab,cdb->adc", "ab,cab->bc"]), x, y)

    def layer(self, x, pool):
        x = jnp.atleast_1d(x) if self.rng.random() < 0.5 else x.ravel()
        return x[..., :80] @ self.weight(min(x.shape[-1], 80), self.pick(SIZES))

    def convolve(self, x, pool):
        height, width, depth = (self.pick(SIZES[1:6]) for _ in range(3))
        size, steps = self.pick([1, 2, 3]), [self.pick([1, 1, 2]) for _ in range(6)]
        return lax.conv_general_dilated(
            self.shaped(x, (1, height, width, depth)),
            self.weight(size, 2, depth, self.pick(SIZES[:8])),
            steps[:2],
            [(2, 2), (self.pick([0, 1]), 1)],
            steps[2:4],
            steps[4:],
            ("NHWC", "HWIO", "NHWC"),
        )[0]

    def index(self, x, pool):
        x = jnp.atleast_1d(self.pick([x, x, self.weight(self.pick(SIZES), self.pick(SIZES))]))
        shape = self.pick([(), (1,), (3,), (2, 2), (20,)])
        places = self.shaped(self.pick(pool), shape).astype(jnp.int32) * self.pick([1, 7])
        if self.rng.random() < 0.3:
            places = self.rng.integers(-3, len(x) + 2, shape)
        mode, first = self.pick(["clip", "fill"]), jnp.ravel(places)[0]
        update = self.shaped(self.pick(pool), (*shape, *x.shape[1:]))
        ways = [
            lambda: x.at[places].get(mode=mode, fill_value=3.0),
            lambda: x.at[..., places].get(mode=mode, fill_value=-1.0),
            lambda: x.at[first].set(2.0, mode=mode).at[first + 1].add(x[0], mode=mode),
            lambda: x.at[places].add(update, mode=mode),
            lambda: lax.dynamic_slice_in_dim(x, first, (len(x) + 1) // 2),
            lambda: lax.dynamic_update_slice_in_dim(x, -x[: (len(x) + 1) // 2], first, 0),
        ]
        return self.pick(ways)()

    def integers(self, x, pool):
        dtype = self.pick([jnp.int8, jnp.uint8, jnp.int16, jnp.int32, jnp.uint32])
        a = x.astype(jnp.int32).astype(dtype) * dtype(self.pick([1, 37, 101]))
        b = self.shaped(self.pick(pool), x.shape).astype(dtype)
        functions = lax.div, lax.rem, lax.shift_left, lax.shift_right_arithmetic, jnp.bitwise_xor
        return (self.pick([*functions, lambda a, b: a * a * a + b])(a, b) % 7).astype(jnp.float32)

    def order(self, x, pool):
        x = lax.stop_gradient(jnp.atleast_1d(x)[..., :12]) + 0.5  # so that there is no −0
        ways = [jnp.sort, jnp.argsort, jnp.argmax, jnp.argmin, jnp.cumsum]
        found = self.pick([*ways, lambda x, axis: lax.top_k(x, 1)[1]])(x, axis=-1)
        return jnp.floor(found).astype(jnp.float32)

    def draw(self, x, pool):
        key = jax.random.split(jax.random.fold_in(self.key, int(self.rng.integers(9))), 3)[1]
        return x + jax.random.randint(key, x.shape, -2, 3)

    def loop(self, x, pool):
        seed, depth, length = self.rng.integers(2**31), self.depth + 1, self.pick([1, 2, 5])
        other = self.shaped(self.pick(pool), x.shape)

        def body(*given, salt=0):
            outer, self.rng = self.rng, np.random.default_rng(seed + salt)
            found = self.extend([*pool[:2], *given], 3, depth)[-1]
            self.rng = outer
            return self.shaped(found, x.shape)

        def step(carry, row):
            return (carry[1], body(carry[0], row)), carry[0] - row.sum()

        def scanned():
            xs = self.shaped(self.pick(pool), (length, self.pick(SIZES)))
            (a, b), ys = lax.scan(step, (x, other), xs, reverse=self.rng.random() < 0.5)
            return ys + a - b

        def repeated():
            start = lax.stop_gradient((other.ravel()[0], x))
            stopped = lambda c: lax.stop_gradient((c[0] + 2, body(c[1])))  # noqa: E731
            return lax.while_loop(lambda c: c[0] < 3, stopped, start)[1]

        def branched():
            which = self.pick([other.ravel()[0], self.weights[0]]).astype(jnp.int32)
            return lax.switch(which, [body, lambda x: body(x, salt=1), jnp.negative], x)

        return self.pick([scanned, scanned, repeated, branched])()


def check(seed, with_guards=False, processor=None):
    """Raises `DeclinedError` if there is nothing to compare."""
    rng, program = np.random.default_rng([seed, 1]), Program(seed)
    rows, members = rng.choice([2, 3, 4, 8, 13, 16, 37, 64]), rng.choice([0, 0, 0, 3])
    shape = rng.choice(SIZES[:8], rng.integers(3))
    weights = rng.integers(-1, 2, (members, 6000) if members else 6000).astype(np.float32)
    x = rng.integers(-5, 6, (rows, *shape)).astype(np.float32)
    flags = rng.random((rows, rng.choice([3, 70]))) < 0.03
    keys = jax.random.split(jax.random.key(seed), rows)
    takes_gradient = seed % 3 == 0

    def function(x, flags, keys, weights):
        def outputs(weights):
            found = jax.vmap(program, (None, 0, 0, 0))(weights, x, flags, keys)
            return sum(each.sum() for each in found), found

        if takes_gradient:
            return jax.grad(outputs, has_aux=True)(weights)
        return x.sum(0), outputs(weights)

    def run(function):
        function = jax.vmap(function, (None, None, None, 0)) if members else function
        return as_numpy(jax.jit(function)(x, flags, keys, weights))

    with (
        on_processor(processor or RUNNABLE[rng.choice([*RUNNABLE])]),
        mock.patch.object(tiling, "_WORK_FOR_A_THREAD", 1),
        guarded() if with_guards else contextlib.nullcontext(),
    ):
        found = run(as_kernel(function, (0, 1, 2), cores=int(rng.choice([1, 2, 3, 16]))))
    with unoptimised():
        expected = run(function)
    # A gradient can outgrow the whole numbers of float32, and halves itself at each tie.
    scale = np.abs(expected[0]).max() * takes_gradient
    assert_equal(found[0], expected[0], absolute=1e-9 + 1e-5 * scale)
    assert_equal(found[1], expected[1], absolute=1e-9)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--first-seed", type=int, default=1000)
    given = parser.parse_args()
    deadline, failures = time.monotonic() + 60 * given.minutes, 0
    for seed in itertools.count(given.first_seed):
        if time.monotonic() > deadline:
            raise SystemExit(failures)
        print(seed, end=" ", flush=True)
        try:
            check(seed, with_guards=seed % 2 == 0)
            print("agrees")
        except DeclinedError as error:
            print("is declined:", error)
        except Exception as error:
            failures += 1
            print("FAILS:", repr(error)[:300])
        jax.clear_caches()
