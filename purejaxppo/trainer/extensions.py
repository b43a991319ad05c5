"""Calling a policy's extensions in order, and checking what each returns.

An *extension* is a class whose methods the trainer calls at fixed points, to add a bonus or a loss.
`owner` names such a method for error messages, as in "RND.on_rollout". A *level* is the seed of an
episode's `reset`.
"""

import dataclasses
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.flatten_util import ravel_pytree

from purejaxppo.config import PyTree, UsageError, blaming, resolve
from purejaxppo.core import Learner, LearnerState, Metrics, Rollout
from purejaxppo.core.extension import Context, Minibatch
from purejaxppo.core.statistics import is_debugging
from purejaxppo.environments import spaces
from purejaxppo.environments.vector import VectorEnv, select, strongly_typed
from purejaxppo.kernels.batching import member_by_member
from purejaxppo.kernels.rows import over_rows
from purejaxppo.networks import Outputs
from purejaxppo.trainer import answers, extension_setup, extension_state, guards
from purejaxppo.trainer.extension_state import ExtensionId

Reports = dict[str, Metrics]  # by the method that gave them, such as "RND.on_rollout"
Samples = tuple[Outputs, Minibatch]  # every array is [samples, ...]


class _NoPolicyGradient(struct.PyTreeNode):
    """What a loss gets as `outputs.distribution` if the algorithm acts on Q-values, as PQN does."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UsageError("this algorithm has no actor, so its distribution has no gradient.")


class Extensions:
    """All of one policy's extensions.

    Attributes:
        by_name: The extensions, in the order in which they are called.
        entries: The entry of `Config.extensions` from which each was built, by the same names.
        declared: For each name in `hyper.extra`, the extensions' declarations of it.
        param_shapes: The shapes of what they add to the network's parameters.
    """

    def __init__(self, learner: Learner, policy: str, envs: VectorEnv) -> None:
        self._learner = learner
        config = learner.config
        entries = () if config.frozen else config.extensions
        self.by_name = extension_setup.build_extensions(entries)
        self.entries = dict(zip(self.by_name, entries, strict=True))
        if config.postprocess:
            postprocess = extension_setup.Postprocess(resolve(config.postprocess))
            self.by_name = {"postprocess": postprocess} | self.by_name
        self.declared = extension_setup.declared_extras(self.by_name)
        self._spaces = None
        if self.with_method("init"):
            self._spaces = extension_setup.spaces_for_init(learner, policy, envs)
        self.param_shapes, _ = jax.eval_shape(lambda: self._init(jax.random.key(0)))

    def with_method(self, method: str) -> list[str]:
        """The names of those extensions that have this method."""
        return [name for name, extension in self.by_name.items() if hasattr(extension, method)]

    @property
    def defaults(self) -> dict[str, Any]:
        """The default of each number in `hyper.extra` that an extension declares with one."""
        defaults = {}
        for name, declarations in self.declared.items():
            if declarations[0].default is not None:
                defaults[name] = declarations[0].default
        return defaults

    @property
    def data(self) -> dict[str, Any]:
        """What the extensions have read from files: the attributes that each names in `DATA`."""
        data = {}
        for name, extension in self.by_name.items():
            for attribute in getattr(extension, "DATA", ()):
                with blaming(f"{name}.DATA"):
                    data[f"{name}.{attribute}"] = getattr(extension, attribute)
        return data

    @property
    def change_the_task(self) -> bool:
        """Whether any extension sets the environment's parameters, or chooses its levels."""
        return bool(self.with_method("env_params") or self.with_method("choose_levels"))

    @property
    def read_noiseless_obs(self) -> bool:
        """Whether any extension asks for `rollout.noiseless_obs`, so that it must be kept."""
        extensions = self.by_name.values()
        return any(getattr(extension, "READS_NOISELESS_OBS", False) for extension in extensions)

    def init(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """The parameters that the extensions add to the network's, and their other state."""
        if not self.with_method("init"):
            return {}, {}
        return member_by_member(self._init)(key)

    def env_params(
        self, name: str, state: LearnerState, params: PyTree, context: Context
    ) -> PyTree:
        """The environment's `params`, after the extension `name` has changed them."""
        changed = self._call(name, "env_params", context, state, params)
        owner = f"{name}.env_params"
        return answers.checked_like(owner, "params", params, changed, same_types=False)

    def choose_levels(
        self, name: str, state: LearnerState, levels: jax.Array, context: Context
    ) -> tuple[LearnerState, jax.Array, Reports]:
        """Let the extension `name` replace some of the `levels` [steps, envs]."""
        owner = f"{name}.choose_levels"
        axis_name = context._learner.axis_name
        answer = self._call(name, "choose_levels", context, state, levels)
        new_state, chosen, metrics = answers.unpack(owner, answer, "state, levels, metrics")
        if not jnp.issubdtype(jnp.result_type(chosen), jnp.integer):
            raise UsageError(f"{owner} must return levels as whole numbers, which seed reset.")
        chosen = answers.checked_like(owner, "levels", levels, chosen)
        metrics = jax.lax.pmean(answers.checked_metrics(owner, metrics, ()), axis_name)
        state = extension_state.write(state, name, new_state, owner, axis_name)
        return state, chosen, {owner: metrics}

    def on_rollout(
        self, state: LearnerState, rollout: Rollout, context: Context
    ) -> tuple[LearnerState, Rollout, jax.Array, Reports]:
        """Let each extension read and change the rollout, before the algorithm learns from it.

        Returns:
            The next state, the changed rollout, the number of samples that were masked because an
            extension put a NaN or an infinity into them, and the extensions' metrics.
        """
        axis_name = context._learner.axis_name
        total_masked = jnp.zeros((), jnp.int32)
        reports: Reports = {}
        for name in self.with_method("on_rollout"):
            owner = f"{name}.on_rollout"
            shown = self._with_declared_dtypes(rollout)
            answer = self._call(name, "on_rollout", context, state, shown)
            new_state, changed, metrics = answers.unpack(owner, answer, "state, rollout, metrics")
            state = extension_state.write(state, name, new_state, owner, axis_name)
            changed = answers.checked_rollout(owner, rollout, shown, changed)
            rollout, num_masked = guards.mask_nonfinite(rollout, changed, axis_name)
            total_masked += num_masked

            means = {}
            metrics = answers.checked_metrics(owner, metrics, rollout.valid.shape)
            for metric, value in metrics.items():
                if value.ndim == 0:
                    means[metric] = jax.lax.pmean(value, axis_name)
                else:
                    means[metric] = context.mean(value, rollout.valid)
            reports[owner] = means
        return state, rollout, total_masked, reports

    def loss(self, state: LearnerState, context: Context) -> Callable[..., Any] | None:
        """The extensions' losses as one function, for `run_epochs`, or None if none has a loss.

        A loss that is NaN for one sample would make the whole gradient NaN, even with a weight of
        0. So the losses are computed twice for each minibatch. `_prepare_loss` finds such samples,
        and `_masked_losses`, which is differentiated, puts a finite sample in their place.
        """
        if not self.with_method("loss"):
            return None
        return partial(self._prepare_loss, state, context)

    def on_update(self, state: LearnerState, context: Context) -> tuple[LearnerState, Any, Reports]:
        """Let each extension change the weights and the optimiser's state, after learning.

        Returns:
            The next state, whether a change was discarded because it wasn't finite, and the
            extensions' metrics.
        """
        axis_name = context._learner.axis_name
        is_discarded = jnp.array(False)
        reports: Reports = {}
        for name in self.with_method("on_update"):
            owner = f"{name}.on_update"
            old = (state.params, _opt_state_by_layer(state))
            answer = self._call(name, "on_update", context, state, *old)
            new_state, params, opt_state, metrics = answers.unpack(
                owner, answer, "state, params, opt_state, metrics"
            )
            new = answers.checked_like(owner, "(params, opt_state)", old, (params, opt_state))
            new = answers.synchronised(new, axis_name)

            is_finite = guards.are_finite(new) | is_debugging()
            params, opt_state = optax.tree.where(is_finite, new, old)
            state = state.replace(params=params, opt_state=_flat_opt_state(opt_state, state))
            state = extension_state.write(state, name, new_state, owner, axis_name)
            is_discarded = is_discarded | ~is_finite
            reports[owner] = jax.lax.pmean(answers.checked_metrics(owner, metrics, ()), axis_name)
        return state, is_discarded, reports

    def _call(
        self, name: str, method: str, context: Context, state: LearnerState, *arguments: Any
    ) -> Any:
        """Call `method(its own state, *arguments, context)` of one extension."""
        # The key follows from the names, and so doesn't depend on which other extensions there are.
        key = jax.random.fold_in(context.key, zlib.crc32(f"{name}.{method}".encode()) >> 1)
        context = dataclasses.replace(context, key=key, spaces=self._spaces, _state=state)
        arguments = answers.copy_containers((extension_state.read(state, name), *arguments))
        with blaming(f"{name}.{method}"):
            return getattr(self.by_name[name], method)(*arguments, context)

    def _init(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """Call each extension's `init`. Returns their trained `params`, and their other state."""
        params = {}
        states = {}
        for number, name in enumerate(self.with_method("init")):
            with blaming(f"{name}.init"):
                state = self.by_name[name].init(jax.random.fold_in(key, number), self._spaces)
                state = strongly_typed(state)
            answers.check_params(name, state)
            if isinstance(state, Mapping) and "params" in state:
                state = dict(state)
                params[name] = state.pop("params")
            states[name] = state
        if not params:
            return {}, states
        return {"extensions": params}, states

    def _prepare_loss(
        self,
        state: LearnerState,
        context: Context,
        params: PyTree,
        windows: jax.Array,
        read: Callable[[], tuple[Outputs, Minibatch]],
    ) -> Callable[..., Any]:
        """Find a minibatch's samples whose loss isn't finite, and return the loss that skips them.

        Args:
            state: The policy's state before the updates.
            context: What the extensions are given in this iteration.
            params: The parameters before this gradient step.
            windows: The numbers of the minibatch's windows, [windows].
            read: It gives the network's outputs and the minibatch, as [windows, steps, ...].

        Returns:
            `_masked_losses`, as a function of the parameters, the outputs and the minibatch.
        """
        key = jax.random.fold_in(context.key, windows[0])
        key = jax.random.fold_in(key, windows[-1])
        context = dataclasses.replace(context, key=key)

        def first_pass() -> tuple[jax.Array, Samples]:
            samples = self._as_samples(*read())
            losses, _ = self._sum_losses(state.replace(params=params), context, *samples)
            return losses, samples

        losses, samples = over_rows("the extensions' losses", first_pass, windows)
        is_finite = jnp.isfinite(losses) | is_debugging()
        finite_sample = jax.tree.map(lambda x: x[jnp.argmax(is_finite)], samples)
        finite_sample = jax.lax.stop_gradient(finite_sample)
        return partial(self._masked_losses, state, context, is_finite, finite_sample)

    def _masked_losses(
        self,
        state: LearnerState,
        context: Context,
        is_finite: jax.Array,
        finite_sample: Samples,
        params: PyTree,
        outputs: Outputs,
        minibatch: Minibatch,
    ) -> tuple[jax.Array, PyTree]:
        """The losses and metrics [windows, steps], which are 0 for invalid or non-finite samples.

        Beside the extensions' reports, the metric `spoilt` is 1 for each non-finite sample.
        """
        shape = minibatch.valid.shape
        valid = minibatch.valid.ravel()
        is_used = valid & is_finite

        def replace_nonfinite(values: jax.Array, finite_value: jax.Array) -> jax.Array:
            return select(is_finite, values, jnp.broadcast_to(finite_value, values.shape))

        def mask(values: jax.Array) -> jax.Array:
            return jnp.where(is_used, values, 0).reshape(shape)

        samples = self._as_samples(outputs, minibatch)
        outputs, minibatch = jax.tree.map(replace_nonfinite, samples, finite_sample)
        losses, reports = self._sum_losses(
            state.replace(params=params), context, outputs, minibatch._replace(valid=is_used)
        )
        losses, reports = jax.tree.map(mask, (losses, reports))
        is_nonfinite = (valid & ~is_finite).reshape(shape)
        return losses, reports | {"spoilt": is_nonfinite.astype("float32")}

    def _sum_losses(
        self, state: LearnerState, context: Context, outputs: Outputs, minibatch: Minibatch
    ) -> tuple[jax.Array, Any]:
        """The sum of all extensions' losses for each sample [samples], and their metrics."""
        count = len(minibatch.valid)
        total = jnp.zeros(count, jnp.float32)
        reports = {}
        for name in self.with_method("loss"):
            owner = f"{name}.loss"
            answer = self._call(name, "loss", context, state, outputs, minibatch)
            losses, metrics = answers.unpack(owner, answer, "losses, metrics")
            total += answers.checked_losses(owner, losses, count)
            reports[owner] = answers.checked_metrics(owner, metrics, (count,))
        return total, reports

    def _as_samples(self, outputs: Outputs, minibatch: Minibatch) -> Samples:
        """What an extension's `loss` is given: [windows, steps, ...] becomes [samples, ...]."""
        if "actor" not in outputs.heads:
            outputs = outputs._replace(distribution=_NoPolicyGradient())  # type: ignore[arg-type]
        array_heads = {name: head for name, head in outputs.heads.items() if not callable(head)}
        outputs = outputs._replace(carry=None, heads=array_heads)
        minibatch = self._with_declared_dtypes(minibatch)
        count = minibatch.valid.size
        return jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), (outputs, minibatch))

    def _with_declared_dtypes(self, samples: Any) -> Any:
        """A rollout or minibatch, with its observations cast back to the dtypes of their space.

        A rollout may store them in narrower dtypes, to save memory.
        """

        def cast(part: Any, values: jax.Array) -> jax.Array:
            return values.astype(spaces.dtype_of(part))

        space = self._learner.model.obs_space
        obs = jax.tree.map(cast, space, samples.obs)
        next_obs = jax.tree.map(cast, space, samples.next_obs)
        if isinstance(samples, Rollout):
            return samples.replace(obs=obs, next_obs=next_obs)
        return samples._replace(obs=obs, next_obs=next_obs)


def find_duplicates(by_policy: Mapping[str, Extensions]) -> dict[ExtensionId, ExtensionId]:
    """Find the extensions that change the environment, and that an earlier policy lists too.

    There is only one environment, so such an extension must act once, however many policies list
    it. The result maps each duplicate to the original, which is the one that acts.
    """
    seen: list[tuple[ExtensionId, Any]] = []  # each with its entry in the settings
    duplicates = {}
    for policy, extensions in by_policy.items():
        names = extensions.with_method("env_params") + extensions.with_method("choose_levels")
        for name in names:
            entry = extensions.entries[name]
            originals = [other for other, other_entry in seen if other_entry == entry]
            if originals and originals[0][0] != policy:
                duplicates[policy, name] = originals[0]
            seen.append(((policy, name), entry))
    return duplicates


def _opt_state_by_layer(state: LearnerState) -> PyTree:
    """The optimiser's state, with each of its flat vectors cut into the shapes of the parameters.

    An optimiser may work on one vector of all parameters, but an extension thinks in layers.
    """
    vector, unravel = ravel_pytree(state.params)
    return jax.tree.map(lambda x: unravel(x) if x.shape == vector.shape else x, state.opt_state)


def _flat_opt_state(by_layer: PyTree, state: LearnerState) -> PyTree:
    """The reverse of `_opt_state_by_layer`: `by_layer` in the structure of `state.opt_state`."""
    num_params = sum(leaf.size for leaf in jax.tree.leaves(state.params))

    def flatten(stored: jax.Array, changed: PyTree) -> jax.Array:
        if stored.shape != (num_params,):
            return changed
        vector, _ = ravel_pytree(changed)
        return vector

    return jax.tree.map(flatten, state.opt_state, by_layer)
