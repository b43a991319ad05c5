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

from purejaxppo.config import ACTIVATIONS, Hyper, UsageError, settings_of
from purejaxppo.core import Learner, LearnerState, Rollout
from purejaxppo.core.learner import Observation
from purejaxppo.core.optimizers import ELEMENTWISE
from purejaxppo.core.rollout import Decision, Feedback, add_values
from purejaxppo.core.update import Epochs
from purejaxppo.environments import spaces
from purejaxppo.kernels import native, target
from purejaxppo.kernels.batching import by_member_count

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
    def __init__(self, learner: Learner, has_more_losses: bool, init: Callable[..., Any]) -> None:
        self._learner, self._init, self._is_checked = learner, init, False
        config = learner.config
        self._wants_native = config.kernels == "auto" and config.compute_dtype == "float32"
        self.fuses = config.kernels == "fused" and not config.frozen
        if self.fuses and (obstacle := _obstacle(learner, has_more_losses)):
            raise _refusal(f"doesn't cover {obstacle}")

    def check(self, learn: Callable[..., Any], extra: Collection[str]) -> None:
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
            thread.submit(
                _compare_with_plain, self._learner, self._init, learn, card, extra
            ).result()
        self._is_checked = True

    def with_update(self, learner: Learner) -> Learner:
        """With the update for the platform being traced."""
        is_fused = target.current().platform == "cuda" and self.fuses
        return _fusing(learner, target.current().card, None) if is_fused else learner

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
        return f"the fused update, one kernel {_fused_update(self._learner, members, axis_name)[0]}"


def _fusing(learner: Learner, card: target.Card, members: int | None) -> Learner:
    """Without `members`, it counts those of the enclosing `vmap`s."""

    def fused(epochs: Epochs) -> Callable[..., Any]:
        def choose(counted: int) -> Callable[..., Any]:
            # `vmap` calls this later, outside the context in which the step was traced.
            update = _fused_update(learner, members or counted, learner.axis_name)[1]
            return target.compiling_for("cuda", card)(partial(update, epochs, members or counted))

        return by_member_count(choose)

    return dataclasses.replace(learner, fused_epochs=fused)


def _fused_update(learner: Learner, members: int, axis_name: Any) -> tuple[str, Any]:
    from purejaxppo.trainer import fused_update  # Pallas is slow to import

    if members >= MANY_MEMBERS and learner.config.optimizer in ELEMENTWISE and not axis_name:
        return "for all epochs", fused_update.kernel_for_all_epochs
    return "a minibatch", fused_update.kernel_a_minibatch


def _obstacle(learner: Learner, has_more_losses: bool) -> str | None:
    model, config, actions = learner.model, learner.config, learner.model.actions
    obstacles = {
        "memory": config.memory,
        "extensions with a loss": has_more_losses,
        "other heads than an actor's and a critic's": [*model.heads] != ["actor", "critic"]
        or model.heads["critic"].size != 1,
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


def _compare_with_plain(
    learner: Learner, init: Any, learn: Any, card: target.Card, extra: Collection[str]
) -> None:
    config, declared = learner.config, settings_of(learner.config.algorithm)
    counts = {name: 2 for name in ("epochs", "minibatches") if name in declared}
    small = dataclasses.replace(learner, config=config.replace(**counts))
    hyper = Hyper(extra=dict.fromkeys(extra, 0.5)).completed(config.algorithm)

    def change(learner: Learner, given: tuple[LearnerState, Rollout]) -> jax.Array:
        after, _ = learn(learner, *given, jax.tree.map(jnp.float32, hyper), jax.random.key(0))
        return ravel_pytree(after.params)[0] - ravel_pytree(given[0].params)[0]

    device = _gpus()[0] if card == "present" else None
    # Adam's first step is a gradient's sign, which rounding to TF32 on one side alone would flip.
    with jax.default_device(device), jax.default_matmul_precision("highest"):
        given = jax.jit(partial(_invented_rollout, small, init))(jax.random.key(0))
        expected = jax.jit(partial(change, small))(given)
        for name, members in {_fused_update(small, n, ())[0]: n for n in (MANY_MEMBERS, 1)}.items():
            update = _fusing(small, card, members)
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
                    f"failed its check: one kernel {name} is {gap:.0%} away from the plain "
                    "update. A loss that mixes samples, as by a mean, would do that"
                )


def _invented_rollout(learner: Learner, init: Any, key: jax.Array) -> tuple[LearnerState, Rollout]:
    """A new policy's own actions on random observations, with some samples invalid."""
    model, shape = learner.model, (2, _CHECKED_SAMPLES)
    state, (obs_key, action_key, noise_key) = init(key), jax.random.split(key, 3)

    def invent(part: Any) -> jax.Array:
        low, high = (jnp.broadcast_to(x, shape + part.shape) for x in spaces.finite_range(part))
        value = jax.random.uniform(obs_key, low.shape, jnp.float32, low, high)
        return (value if spaces.is_real(part) else value.round()).astype(spaces.dtype_of(part))

    never = jnp.zeros(shape, bool)
    own, joint = jax.tree.map(invent, (model.obs_space, model.joint_space))
    obs = Observation(own, joint, never)
    carry, distribution, *_ = learner.apply(state, obs.own)
    action = distribution.sample(model.actions.noise(action_key, shape))
    reward, chance = jax.random.normal(noise_key, (2, *shape), jnp.float32)
    value = None if model.network.has_two_trunks else jnp.zeros(shape)
    decisions = Decision(obs, carry, carry, distribution, action, value)
    feedback = Feedback(obs, reward, never, never, chance > -1, {})
    return state, add_values(learner, state, decisions, feedback)
