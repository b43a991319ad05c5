"""Which update a policy gets: the setting `kernels`, and the check of the fused one."""

import dataclasses
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from purejaxppo.config import ACTIVATIONS, Hyper, UsageError
from purejaxppo.environments import spaces
from purejaxppo.kernels import native, target
from purejaxppo.kernels.batching import by_member_count
from purejaxppo.ppo.learner import Learner
from purejaxppo.ppo.minibatches import Samples
from purejaxppo.ppo.state import LearnerState
from purejaxppo.ppo.update import run_epochs
from purejaxppo.trainer.optimizers import ELEMENTWISE

# From about one member for each of an H100's 132 multiprocessors, a program each fills the card.
MANY_MEMBERS = 128
_MOST = {
    "layers": 4,
    "units in a layer": 256,
    "features": 1024,
    "outputs": 64,
    "action elements": 8,
}
_CHECKED_SAMPLES = 80  # in each of two minibatches: several tiles, and a part of one
_CHECK_TOLERANCE = 0.05  # of the update's own length
_OLDEST_CARD = 8.0  # the compute capability that Pallas needs


class KernelChoice:
    def __init__(self, learner: Learner) -> None:
        self._learner, self._is_checked = learner, False
        config = learner.config
        self._wants_native = config.kernels == "auto" and config.compute_dtype == "float32"
        self.fuses = config.kernels == "fused" and not config.frozen
        if self.fuses and (obstacle := _obstacle(learner)):
            raise _refusal(f"doesn't cover {obstacle}")

    def check(self, extra: Collection[str] = ()) -> None:
        """Before a fused update is traced, hold it to the plain one on the card itself."""
        if not self.fuses:
            return
        try:
            import_module("purejaxppo.trainer.fused_update")
        except ImportError as error:
            cause = f"needs Pallas's Triton back end, which jax {jax.__version__} doesn't have"
            raise _refusal(cause) from error
        platform, card, *_ = target.current()
        if platform not in (None, "cuda") or (card == "present" and not _gpus()):
            raise _refusal(f"needs an NVIDIA GPU, but this is {platform or jax.default_backend()}")
        for gpu in _gpus() if card == "present" else ():
            if float(gpu.compute_capability) < _OLDEST_CARD:
                raise _refusal(
                    f"needs compute capability {_OLDEST_CARD} or later, as in an A100 or an L4, "
                    f"but this {gpu.device_kind} has {gpu.compute_capability}"
                )
        if self._is_checked or card == "absent":
            return
        # A thread of its own is outside every trace that may enclose this call.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_compare_with_plain, self._learner, card, extra).result()
        self._is_checked = True

    def learner(self, axis_name: tuple[str, ...]) -> Learner:
        """With the update for the platform being traced."""
        learner = dataclasses.replace(self._learner, axis_name=axis_name)
        if target.current().platform != "cuda" or not self.fuses:
            return learner
        card = target.current().card

        def choose(members: int) -> Callable[..., Any]:
            # `vmap` calls this later, outside the context in which the step was traced.
            update = partial(_fused_update(learner, members)[1], learner)
            return target.compiling_for("cuda", card)(update)

        epochs = by_member_count(choose)
        return dataclasses.replace(learner, fused_epochs=lambda _, *given: epochs(*given))

    @property
    def is_native(self) -> bool:
        return self._wants_native and native.is_available()

    def describe(self, platform: str, members: int, axis_name: tuple[str, ...]) -> str:
        if platform == "cpu" and self.is_native:
            return "dense layers in C++"
        if platform == "cpu":
            return "dense layers in JAX" + ", as C++ couldn't be built here" * self._wants_native
        if not self.fuses:
            return "the plain update"
        return _fused_update(dataclasses.replace(self._learner, axis_name=axis_name), members)[0]


def _fused_update(learner: Learner, members: int) -> tuple[str, Callable[..., Any]]:
    from purejaxppo.trainer import fused_update  # Pallas is slow to import

    is_elementwise = learner.config.optimizer in ELEMENTWISE
    if members >= MANY_MEMBERS and is_elementwise and not learner.axis_name:
        name, update = "for all epochs", fused_update.kernel_for_all_epochs
    else:
        name, update = "a minibatch", fused_update.kernel_a_minibatch
    return f"the fused update, one kernel {name}", partial(update, members=members)


def _obstacle(learner: Learner) -> str | None:
    model, config, actions = learner.model, learner.config, learner.model.actions
    obstacles = {
        "memory": config.memory,
        "extensions": learner.extensions,
        "another distribution than the usual": not actions.is_plain,
        "a network of your own": config.network is not None,
        "an encoder with weights": not model.has_plain_inputs,
        "an activation of your own": config.activation not in ACTIVATIONS,
        "bfloat16": config.compute_dtype != "float32",
        "a network without hidden layers": not config.hidden,
        "shared layers beside a critic's own inputs": config.shared
        and model.spaces.critic is not None,
        "discrete and Box actions together": 0 < actions.num_stds < actions.num_outputs,
    }
    for obstacle in filter(obstacles.get, obstacles):
        return obstacle
    first_layers = [x for name, x in model.param_shapes.items() if name in ("actor_0", "critic_0")]
    elements = 0 if actions.num_stds else sum(len(spaces.choice_counts(x)) for x in actions.parts)
    features = max(layer["kernel"].shape[0] for layer in first_layers)
    sizes = len(config.hidden), max(config.hidden), features, actions.num_outputs, elements
    for (name, most), size in zip(_MOST.items(), sizes, strict=True):
        if size > most:
            return f"more than {most} {name}, and here there are {size}"
    return None


def _gpus() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def _refusal(cause: str) -> UsageError:
    return UsageError(f'kernels = "fused" {cause}. Use kernels = "plain".')


def _compare_with_plain(learner: Learner, card: target.Card, extra: Collection[str]) -> None:
    small = dataclasses.replace(
        learner, config=learner.config.replace(epochs=2, minibatches=2, kl_stop=False)
    )
    hyper = jax.tree.map(jnp.float32, Hyper(extra=dict.fromkeys(extra, 0.5)))

    def change(update: Callable[..., Any], given: tuple[LearnerState, Samples]) -> jax.Array:
        after, _ = update(small, *given, hyper, jax.random.key(0))
        return ravel_pytree(after.params)[0] - ravel_pytree(given[0].params)[0]

    device = _gpus()[0] if card == "present" else None
    # Adam's first step is a gradient's sign, which rounding to TF32 on one side alone would flip.
    with jax.default_device(device), jax.default_matmul_precision("highest"):
        given = jax.jit(partial(_invented_samples, small))(jax.random.key(0))
        expected = jax.jit(partial(change, run_epochs))(given)
        for name, update in dict(_fused_update(small, n) for n in (1, MANY_MEMBERS)).items():
            try:
                with target.compiling_for("cuda", card):
                    found = jax.block_until_ready(jax.jit(partial(change, update))(given))
            except UsageError:
                raise
            # Neither Pallas nor the compiler has an error type of its own.
            except Exception as error:
                cause = f"{type(error).__name__}: {str(error).strip().splitlines()[0][:200]}"
                raise _refusal(f"can't run this policy's loss on this GPU ({cause})") from error
            gap = float(jnp.linalg.norm(found - expected) / jnp.linalg.norm(expected))
            if not (gap <= _CHECK_TOLERANCE or jnp.array_equal(found, expected)):
                raise _refusal(
                    f"failed its check: {name} is {gap:.0%} away from the plain one. An objective "
                    "that mixes samples, as by a mean, would do that"
                )


def _invented_samples(learner: Learner, key: jax.Array) -> tuple[LearnerState, Samples]:
    """A new policy's own actions on random observations, with some samples invalid."""
    model, shape = learner.model, (2 * _CHECKED_SAMPLES, 1)
    state, (obs_key, action_key, noise_key) = learner.init(key), jax.random.split(key, 3)

    def invent(part: Any) -> jax.Array:
        low, high = (jnp.broadcast_to(x, shape + part.shape) for x in spaces.finite_range(part))
        value = jax.random.uniform(obs_key, low.shape, jnp.float32, low, high)
        return (value if spaces.is_real(part) else value.round()).astype(spaces.dtype_of(part))

    inputs, first = jax.tree.map(invent, model.spaces), jnp.zeros(shape, bool)
    carry, old, value, _ = model.apply(state.params, model.blank_carry(shape[0]), inputs, first)
    action = old.sample(model.actions.noise(action_key, shape))
    advantage, error, chance = jax.random.normal(noise_key, (3, *shape), jnp.float32)
    log_prob, target_value = old.log_prob(action), value + error
    return state, Samples(
        carry, inputs, first, chance > -1, action, old, log_prob, value, advantage, target_value
    )
