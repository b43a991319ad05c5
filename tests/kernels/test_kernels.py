"""Each kernel against its plain reference. A CPU runs the accelerators' branches here too."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from helpers import KEY, AsAgents, Clock, Noise, assert_same, rollout_of, small, unoptimised

import purejaxppo as pj
from purejaxppo.kernels import batching, target
from purejaxppo.kernels.accelerators import scan
from purejaxppo.kernels.accelerators.products import dense_product
from purejaxppo.kernels.accelerators.short_axes import log_softmax, sum_last, weighted_sums
from purejaxppo.kernels.convolution import convolve
from purejaxppo.kernels.packing import pack, row_reader
from purejaxppo.kernels.recurrence import discounted_sums
from purejaxppo.kernels.shuffle import permutation
from purejaxppo.kernels.target import compiling_for

on_each_platform = pytest.mark.parametrize("platform", [None, "cpu", "tpu"])


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def with_gradient(function, inputs, platform=None):
    """The result, and the gradient as an update takes it."""

    def total(inputs):
        result = function(*inputs)
        return jnp.sin(result).sum(), result

    with compiling_for(platform):
        return jax.jit(lambda x: (function(*x), target.grad_with_aux(total)(x)))(inputs)


@on_each_platform
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(9, 1, 1), (9, 4, 64), (9, 64, 2), (4, 20, 30)]
)
def test_a_dense_layer(platform, rows, inputs, outputs):
    given = normal((rows, inputs), (inputs, outputs), (outputs,))
    expected = with_gradient(lambda x, kernel, bias: x @ kernel + bias, given)
    ours = with_gradient(lambda x, w, bias: dense_product("float32", x, w) + bias, given, platform)
    assert_same(ours, expected, 1e-4)


@on_each_platform
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (4, 4)])
def test_a_convolution(platform, size, stride):
    def flaxs(x, kernel):
        return nn.Conv(5, (size, size), stride, use_bias=False).apply(
            {"params": {"kernel": kernel}}, x
        )

    given = normal((2, 9, 14, 3), (size, size, 3, 5))
    found = with_gradient(lambda x, kernel: convolve(x, kernel, stride), given, platform)
    assert_same(found, with_gradient(flaxs, given), 2e-4)


@on_each_platform
@pytest.mark.parametrize("choices", [1, 3, 9])
def test_sums_over_a_short_axis(platform, choices):
    def ours(x, weight):
        return log_softmax(30 * x) / 30 + sum_last(x)[..., None] + weighted_sums([x], weight)[0]

    def plain(x, weight):
        return jax.nn.log_softmax(30 * x) / 30 + x.sum(-1)[..., None] + (x * weight).sum()

    given = normal((5, 2, choices), (5, 2, choices))
    assert_same(with_gradient(ours, given, platform), with_gradient(plain, given), 2e-4)


@on_each_platform
@pytest.mark.parametrize(("steps", "reverse"), [(1, False), (13, False), (13, True)])
def test_discounted_sums_and_that_no_nan_crosses_a_cut(platform, steps, reverse):
    x, decay, cut, start = normal(*[(steps, 6)] * 3, (6,))
    cut, start[:2] = cut > 0.5, np.nan
    cut[-1 if reverse else 0, 0] = True
    expected, last = np.zeros_like(x), start
    for t in range(steps)[:: -1 if reverse else 1]:
        expected[t] = last = np.where(cut[t], x[t], x[t] + decay[t] * last)
    with compiling_for(platform):
        found = jax.jit(discounted_sums, static_argnums=4)(x, decay, cut, start, reverse)
    assert np.isfinite(expected[:, 0]).all()
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_shuffle_is_the_same_on_every_platform():
    with compiling_for("tpu"):
        unrolled = jax.jit(permutation, static_argnums=1)(KEY, 100)
    np.testing.assert_array_equal(unrolled, permutation(KEY, 100))


def test_packing_loses_nothing():
    ends = {kind: np.iinfo(kind) for kind in (np.int8, np.int32, np.uint16, np.uint32)}
    tree = [np.array([x.min, x.max, x.max // 3], kind) for kind, x in ends.items()]
    tree += [np.array([True, False, True]), np.float32([np.nan, -np.inf, 1e-30])]
    tree += [*normal((3, 2, 2), (3, 99), (3, 0)), jnp.full(3, 0.3, jnp.bfloat16)]
    tree = jax.tree.map(jnp.asarray, tree)
    packed, unpack = pack(tree)
    assert [x.shape for x in packed[1]] == [(3, 99), (3, 0)]
    with compiling_for("tpu"):
        rows = row_reader(tree)(jnp.array([2, 0]))
    for x, whole, taken in zip(tree, unpack(packed), rows, strict=True):
        assert whole.dtype == taken.dtype == x.dtype
        np.testing.assert_array_equal(whole, x)
        np.testing.assert_array_equal(taken, x[jnp.array([2, 0])])


@on_each_platform
@pytest.mark.parametrize(("bytes_ahead", "steps"), [(1, 1), (50, 3), (2**20, 6)])
def test_a_lean_scan_with_work_done_ahead(platform, bytes_ahead, steps, monkeypatch):
    def step(total, xs):
        count, deferred = xs
        total += deferred.get()
        return total, {"total": total, "count": count, "is_odd": count % 2 == 1}

    monkeypatch.setattr(scan, "_BYTES_AHEAD", bytes_ahead)
    xs = jnp.arange(6), scan.Deferred(jnp.arange(6.0), lambda x: jnp.full(4, x**2))
    with compiling_for(platform):
        assert_same(scan.lean_scan(step, jnp.ones(4), xs), jax.lax.scan(step, jnp.ones(4), xs))
        program = str(jax.make_jaxpr(lambda xs: scan.lean_scan(step, jnp.ones(4), xs))(xs))
    squared_at_once = re.findall(r"f32\[(\d*)\] = integer_pow", program)
    assert squared_at_once == [str(steps) if platform == "tpu" else ""]


@on_each_platform
def test_rows_are_mapped_wherever_any_member_needs_them(platform):
    def where_needed(given):
        needed, x = given
        return batching.only_if_any(needed, lambda: x.sum(1) * needed, jnp.zeros(len(x)))

    [x] = normal((2, 4, 60, 3))
    needed = np.zeros((2, 4, 60), bool)
    needed[0, 1, 2] = needed[1, 3, 59] = True
    for compiles in False, True:
        with compiling_for(platform), target.choosing(compiles=compiles):
            found = jax.vmap(lambda *given: batching.map_rows("", where_needed, given, 4))(
                needed, x
            )
        np.testing.assert_allclose(found, x.sum(-1) * needed, atol=1e-6)


def test_members_are_counted_over_nested_vmaps():
    scaled = batching.by_member_count(lambda members: lambda x, y: members * x + y)
    assert scaled(1.0, 0.5) == 1.5
    nested = jax.vmap(jax.vmap(scaled, (0, None)), (None, 0))(jnp.ones(3), jnp.arange(2.0))
    assert nested.tolist() == [[6] * 3, [7] * 3]


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (
            Noise(Dict(x=Discrete(4), action_mask=MultiBinary(3))),
            {"layer_norm": True, "reset_pool": 3},
        ),
        (
            Noise(action_space=Box(-3.0, 9.0, (2,))),
            {"memory": "mingru", "window": 3, "kl_lr": True},
        ),
        (Noise(Box(0, 255, (6, 6, 2), np.uint8)), {"memory": "lstm"}),
        (AsAgents(a=Noise(), b=Noise()), {"policy_of": "shared", "central_critic": True}),
        ("gymnasium/CartPole-v1", {"shared": True}),
    ],
    ids=["masked", "mingru", "images", "agents", "host"],
)
def test_an_accelerators_training_equals_a_cpus(env, settings, monkeypatch):
    monkeypatch.setattr("purejaxppo.kernels.accelerators.twins._FEWEST_ROWS", 1)
    ppo = pj.PPO(env, small(optimizer="sgd", **settings))

    def train(platform):
        state = ppo.init(KEY, pj.Hyper(lr=0.1))
        with compiling_for(platform):
            state, metrics = ppo.step(ppo.step(state)[0])
            return state.learners, metrics, ppo.evaluate(state, KEY, episodes=3, greedy=False)

    # No user compiles an accelerator's program for a CPU, and LLVM's vectoriser hangs on one.
    with unoptimised():
        assert_same(train("tpu"), train("cpu"), 1e-4)


def lowered(ppo, platform):
    state = jax.eval_shape(ppo.init, KEY)
    return jax.jit(ppo.step).trace(state).lower(lowering_platforms=(platform,)).as_text()


def test_the_platform_compiled_for_chooses_the_kernels_and_not_the_machine():
    ppo = pj.PPO(Noise(Box(0, 255, (6, 6, 2), np.uint8)), small(kernels="plain"))
    assert "stablehlo.convolution" not in lowered(ppo, "cpu")
    for platform in ("cuda", "tpu"):
        assert "stablehlo.convolution" in lowered(ppo, platform)
        assert "optimization_barrier" not in lowered(ppo, platform)


def test_an_accelerators_rollout_loop_holds_no_reset_and_no_critic():
    class Marked(Clock):
        def reset(self, key, params):
            return 0, jnp.cbrt(jax.random.uniform(key, (1,)))

    def loops(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "scan":
                yield equation.params["length"], equation.params["jaxpr"]
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from loops(inner)

    ppo = pj.PPO(Marked(max_steps=3), small(rollout_steps=10, hidden=(12,), activation=jnp.sinh))
    state = jax.eval_shape(ppo.init, KEY)
    with compiling_for("cuda"):
        traced = jax.make_jaxpr(ppo.step)(state)
    [body] = (body for length, body in loops(traced.jaxpr) if length == 10)
    step = jax.jit(jax.extend.core.jaxpr_as_fun(body)).lower(*body.in_avals).compile().as_text()
    assert "cbrt" in str(traced)
    assert "cbrt" not in step
    assert "actor_0" in step
    assert "critic_0" not in step


def test_environments_multiply_in_full_precision_and_networks_in_the_default():
    class Spinning(Clock):
        def step(self, key, time, action, params):
            time, result = super().step(key, time, action, params)
            return time, result._replace(reward=jnp.trace(jnp.eye(7) * time @ jnp.ones((7, 7))))

    products = re.findall(
        r"dot_general.*", lowered(pj.PPO(Spinning(), small(hidden=(12, 12))), "cuda")
    )
    assert {("7x7x" in line, "HIGHEST" in line) for line in products} == {
        (True, True),
        (False, False),
    }


@pytest.mark.parametrize("game", ["Asterix", "Breakout", "Freeway", "SpaceInvaders"])
def test_minatar_is_stored_in_bytes_since_it_shows_only_zeros_and_ones(game):
    env, seen = pj.make(f"{game}-MinAtar"), []

    def step(state, key):
        action = jax.random.randint(key, (), 0, env.action_space.n)
        state, result = env.step(key, state, action, env.default_params)
        return state, result.obs

    def note_dtype(rollout):
        seen.append(rollout.obs.dtype)
        return rollout

    start, _ = env.reset(KEY, env.default_params)
    assert np.unique(jax.lax.scan(step, start, jax.random.split(KEY, 300))[1]).tolist() == [0, 1]
    ppo = pj.PPO(env, small(encoder="flatten", postprocess=note_dtype))
    with compiling_for("cpu"):
        assert jax.eval_shape(ppo.train, KEY)[0].episodes.obs["agent"].dtype == np.uint8
    assert seen == [np.float32]


class RandomStart(Clock):
    def reset(self, key, params):
        return 0, jax.random.uniform(key, (1,))


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_each_episode_has_its_own_start_unless_there_is_a_pool(platform):
    def starts(**settings):
        ppo = pj.PPO(RandomStart(max_steps=1), small(rollout_steps=16, **settings))
        return rollout_of(ppo, platform=platform).obs[1:].ravel().tolist()

    assert len(set(starts())) == 15 * 4
    assert len(set(starts(reset_pool=5))) == 5


def test_the_pool_is_drawn_anew_for_each_rollout():
    ppo = pj.PPO(RandomStart(max_steps=1), small(reset_pool=1))
    first, _ = ppo.step(ppo.init(KEY))
    starts = [
        set(each.episodes.obs["agent"].ravel().tolist()) for each in (first, ppo.step(first)[0])
    ]
    assert [len(each) for each in starts] == [1, 1]
    assert starts[0] != starts[1]
    with pytest.raises(pj.UsageError, match="needs a JAX environment"):
        pj.PPO("gymnasium/CartPole-v1", small(reset_pool=4))
