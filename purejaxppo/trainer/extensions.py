"""Running a policy's extensions: building each, keeping its state, and checking its answers.

A user's state is one pytree. Two keys of a dict are kept apart from the rest: `params` with the
network's, where the loss trains them, and `rows` with the environments, over which devices split.
"""

import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree, blaming
from purejaxppo.environments.vector import select, strongly_typed
from purejaxppo.kernels.batching import member_by_member
from purejaxppo.networks.model import Model, Outputs
from purejaxppo.ppo.extension import Context, ExtensionLoss, Minibatch, Spaces
from purejaxppo.ppo.rollout import Rollout
from purejaxppo.ppo.state import LearnerState, Metrics, TrainState
from purejaxppo.trainer import checks, extension_checks, guards

# Until the trainer has checked that the names are free, the extensions' metrics stand under this.
METRIC_PREFIX = "extension:"
DROPPED = METRIC_PREFIX  # the count of samples that they spoilt
SPOILT_SHARE = f"{METRIC_PREFIX}:"  # and the share whose losses weren't finite

Owned = tuple[str, str]  # a policy, and one of its extensions


class PolicyExtensions:
    """The `Extensions` of a `Learner`."""

    def __init__(self, entries: Sequence[Any], model: Model, spaces: Spaces) -> None:
        self._model, self._spaces = model, spaces
        self.by_name: dict[str, Any] = {}  # checkpoints store these names
        for extension in map(extension_checks.build, entries):
            name = type(extension).__name__
            self.by_name[f"{name}_{len(self.by_name)}" if name in self.by_name else name] = (
                extension
            )
        self.entries = dict(zip(self.by_name, entries, strict=True))
        self.param_shapes, _ = jax.eval_shape(lambda: self._init(jax.random.key(0)))

    def having(self, method: str) -> dict[str, Any]:
        return {name: each for name, each in self.by_name.items() if hasattr(each, method)}

    def init(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        return member_by_member(self._init)(key)

    def on_rollout(
        self, state: LearnerState, rollout: Rollout, context: Context
    ) -> tuple[LearnerState, Rollout, Metrics]:
        metrics: Metrics = {}
        dropped, axis_name = jnp.zeros((), jnp.int32), context._axis_name
        for name in self.having("on_rollout"):
            owner, own = f"{name}.on_rollout", _whole(name, state.params, state.extensions)
            shown = checks.as_given(self._model, rollout)
            answer = self._call(name, "on_rollout", context, own, shown)
            new, changed, measured = extension_checks.unpack(
                owner, answer, "state, rollout, metrics"
            )
            state = _stored(
                name, state, own, extension_checks.alike(owner, "state", own, new), axis_name
            )
            changed = checks.changed_rollout(owner, rollout, shown, changed)
            rollout, spoilt = guards.drop_spoilt(rollout, changed, axis_name)
            dropped += spoilt
            for metric, x in extension_checks.metrics(owner, measured, rollout.valid.shape).items():
                mean = context.mean(x, rollout.valid) if x.ndim else jax.lax.pmean(x, axis_name)
                metrics[f"{METRIC_PREFIX}{owner}:{metric}"] = mean
        return state, rollout, metrics | {DROPPED: dropped}

    def loss(self, state: LearnerState, context: Context) -> ExtensionLoss | None:
        def each_sample(params: PyTree, given: Any, key: jax.Array) -> tuple[jax.Array, Metrics]:
            count = len(given[1].valid)
            losses, metrics = jnp.zeros(count, jnp.float32), {}
            for name in self.having("loss"):
                owner, own = f"{name}.loss", _whole(name, params, state.extensions)
                answer = self._call(
                    name, "loss", dataclasses.replace(context, key=key), own, *given
                )
                more, measured = extension_checks.unpack(owner, answer, "losses, metrics")
                losses += extension_checks.losses(owner, more, count)
                for metric, x in extension_checks.metrics(owner, measured, (count,)).items():
                    metrics[f"{METRIC_PREFIX}{owner}:{metric}"] = x
            return losses, metrics

        def total(
            params: PyTree, outputs: Outputs, minibatch: Minibatch, windows: jax.Array
        ) -> tuple[jax.Array, Metrics]:
            shape, count, valid = (
                minibatch.valid.shape,
                minibatch.valid.size,
                minibatch.valid.ravel(),
            )
            given = outputs._replace(carry=None), checks.as_given(self._model, minibatch)
            given = jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), given)
            key = jax.random.fold_in(jax.random.fold_in(context.key, windows[0]), windows[-1])
            # A NaN would reach the gradient whatever its weight, so a first pass finds such
            # samples, and a sound one stands in for them.
            trial, _ = each_sample(*jax.lax.stop_gradient((params, given)), key)
            is_sound = jnp.isfinite(trial) | guards.is_debugging()
            stand_in = jnp.argmax(is_sound)

            def replaced(x: jax.Array) -> jax.Array:
                return select(is_sound, x, jnp.broadcast_to(x[stand_in], x.shape))

            outputs, minibatch = jax.tree.map(replaced, given)
            counts = valid & is_sound
            found = each_sample(params, (outputs, minibatch._replace(valid=counts)), key)
            losses, metrics = jax.tree.map(
                lambda x: jnp.where(counts, x, 0.0).reshape(shape), found
            )
            return losses, metrics | {
                SPOILT_SHARE: (valid & ~is_sound).reshape(shape).astype(jnp.float32)
            }

        return total if self.having("loss") else None

    def env_params(
        self, name: str, state: LearnerState, params: PyTree, context: Context
    ) -> PyTree:
        own = _whole(name, state.params, state.extensions)
        changed = self._call(name, "env_params", context, own, params)
        return extension_checks.alike(f"{name}.env_params", "params", params, changed, False)

    def _call(self, name: str, method: str, context: Context, *arguments: PyTree) -> Any:
        key = jax.random.fold_in(context.key, zlib.crc32(f"{name}.{method}".encode()) >> 1)
        with blaming(f"{name}.{method}"):
            # In new containers, so that a change in place can't hide from the checks.
            copies = jax.tree.map(lambda x: x, arguments)
            return getattr(self.by_name[name], method)(
                *copies, dataclasses.replace(context, key=key)
            )

    def _init(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        params, states = {}, {}
        for i, (name, extension) in enumerate(self.having("init").items()):
            with blaming(f"{name}.init"):
                own = strongly_typed(extension.init(jax.random.fold_in(key, i), self._spaces))
            extension_checks.check_params(name, own)
            if isinstance(own, Mapping) and "params" in own:
                own = dict(own)
                params[name] = own.pop("params")
            states[name] = own
        return params, states


def sharing_the_environment(groups: Mapping[str, Any]) -> dict[Owned, Owned]:
    """An extension that sets the one environment acts once, however many policies list it.

    So for each later policy's, this gives the first policy's, whose state it takes.
    """
    setting = [
        ((policy, name), group.extensions.entries[name])
        for policy, group in groups.items()
        for name in (group.extensions.having("env_params") if group.extensions else ())
    ]
    firsts = {own: next(x for x, other in setting if other == entry) for own, entry in setting}
    return {own: first for own, first in firsts.items() if first[0] != own[0]}


def with_one_state(state: TrainState, sharing: Mapping[Owned, Owned]) -> TrainState:
    learners = dict(state.learners)
    for (policy, name), (first, its_name) in sharing.items():
        own, theirs = learners[policy].extensions, learners[first].extensions.get(its_name)
        # State that is shaped by a policy's own spaces stays its own.
        if name in own and jax.tree.map(jnp.shape, own[name]) == jax.tree.map(jnp.shape, theirs):
            learners[policy] = learners[policy].replace(extensions=own | {name: theirs})
    return state.replace(learners=learners)


def with_rows(state: TrainState) -> TrainState:
    """Each extension's `rows` beside the rest of its state, as its methods get them."""
    learners = dict(state.learners)
    for policy, by_name in state.extension_rows.items():
        own = learners[policy].extensions
        joined = {name: own[name] | {"rows": rows} for name, rows in by_name.items()}
        learners[policy] = learners[policy].replace(extensions=own | joined)
    return state.replace(learners=learners, extension_rows={})


def without_rows(state: TrainState) -> TrainState:
    learners, rows = dict(state.learners), {}
    for policy, learner in state.learners.items():
        having = {n: dict(x) for n, x in learner.extensions.items() if _has(x, "rows")}
        if having:
            rows[policy] = {name: own.pop("rows") for name, own in having.items()}
            learners[policy] = learner.replace(extensions=learner.extensions | having)
    return state.replace(learners=learners, extension_rows=rows)


def _has(state: PyTree, key: str) -> bool:
    return isinstance(state, dict) and key in state


def _whole(name: str, params: PyTree, states: dict[str, PyTree]) -> PyTree:
    trained = params.get("extensions", {})
    return states[name] | {"params": trained[name]} if name in trained else states.get(name)


def _stored(
    name: str, learner: LearnerState, old: PyTree, new: PyTree, axis_name: tuple[str, ...]
) -> LearnerState:
    if name not in learner.extensions:
        return learner
    if axis_name:
        agreed = jax.tree.map(lambda a, b: a if a is b else _agreed(b, axis_name), old, new)
        new = agreed | {"rows": new["rows"]} if _has(new, "rows") else agreed
    if _has(new, "params"):
        new = dict(new)
        trained = learner.params["extensions"] | {name: new.pop("params")}
        learner = learner.replace(params=learner.params | {"extensions": trained})
    return learner.replace(extensions=learner.extensions | {name: new})


def _agreed(x: jax.Array, axis_name: tuple[str, ...]) -> jax.Array:
    """One value for all devices: the mean of floats, and else the first device's."""
    each = jax.lax.all_gather(x, axis_name)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return each[0]
    return jnp.where((each == each[:1]).all(0), each[0], each.mean(0))
