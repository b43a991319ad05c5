"""Running a policy's extensions: building each, keeping its state, and checking its answers.

A user's state is one pytree. Two keys of a dict are kept apart from the rest: `params` with the
network's, where the loss trains them, and `rows` with the environments, over which devices split.
"""

import dataclasses
import inspect
import zlib
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.flatten_util import ravel_pytree

from purejaxppo.config import PyTree, UsageError, blaming, check_options, resolve
from purejaxppo.config.declarations import Setting
from purejaxppo.config.parsers import EXTENSIONS
from purejaxppo.core import Learner, LearnerState, Metrics, Rollout
from purejaxppo.core.extension import Context, Minibatch, Spaces
from purejaxppo.core.statistics import is_debugging
from purejaxppo.environments import spaces
from purejaxppo.environments.info import of_agent
from purejaxppo.environments.vector import VectorEnv, select, strongly_typed
from purejaxppo.kernels.batching import member_by_member
from purejaxppo.kernels.rows import over_rows
from purejaxppo.networks import Outputs
from purejaxppo.trainer import answers, guards

_METHODS = ("init", "env_params", "choose_levels", "on_rollout", "loss", "on_update")

Owned = tuple[str, str]  # a policy, and one of its extensions
Reports = dict[str, Metrics]  # by the method that gave them
States = dict[str, LearnerState]  # by policy


class Postprocess:
    """The setting `postprocess`, as an extension."""

    def __init__(self, function: Callable[..., Rollout]) -> None:
        self._function = function

    def on_rollout(self, state: None, rollout: Rollout, context: Context) -> tuple[Any, ...]:
        wants_hyper = "hyper" in inspect.signature(self._function).parameters
        return state, self._function(rollout, **{"hyper": context.hyper} if wants_hyper else {}), {}


class _NoPolicyGradient(struct.PyTreeNode):
    """For `outputs.distribution` in a loss, where a choice of the best action stands behind it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UsageError("this algorithm has no actor, so its distribution has no gradient.")


class Extensions:
    """All of one policy's, in order."""

    def __init__(self, learner: Learner, policy: str, envs: VectorEnv) -> None:
        self._learner, config = learner, learner.config
        self.by_name: dict[str, Any] = {}  # checkpoints store these names
        entries = () if config.frozen else config.extensions
        for extension in map(_build, entries):
            name = type(extension).__name__
            self.by_name[name + f"_{len(self.by_name)}" * (name in self.by_name)] = extension
        self.entries = dict(zip(self.by_name, entries, strict=True))
        if config.postprocess:
            self.by_name = {"postprocess": Postprocess(resolve(config.postprocess))} | self.by_name
        self.declared = _declared(self.by_name)
        self._spaces = _spaces(learner, policy, envs) if self.having("init") else None
        self.param_shapes, _ = jax.eval_shape(lambda: self._init(jax.random.key(0)))

    def having(self, method: str) -> dict[str, Any]:
        return {name: each for name, each in self.by_name.items() if hasattr(each, method)}

    @property
    def defaults(self) -> dict[str, Any]:
        """Of the numbers in `extra` that they declare. One without a default must be given."""
        defaults = {name: each[0].default for name, each in self.declared.items()}
        return {name: x for name, x in defaults.items() if x is not None}

    @property
    def data(self) -> dict[str, Any]:
        """What they have read from files: the attributes that each names in its `DATA`."""
        found = {}
        for name, extension in self.by_name.items():
            for attribute in getattr(extension, "DATA", ()):
                with blaming(f"{name}.DATA"):
                    found[f"{name}.{attribute}"] = getattr(extension, attribute)
        return found

    @property
    def change_the_task(self) -> bool:
        """Whether one sets the environment's parameters, or chooses its levels."""
        return bool(self.having("env_params") or self.having("choose_levels"))

    @property
    def read_noiseless_obs(self) -> bool:
        """Whether one asks for `rollout.noiseless_obs`, which the environments must then keep."""
        return any(getattr(each, "READS_NOISELESS_OBS", False) for each in self.by_name.values())

    def init(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """What they add to the network's parameters, and the rest of their states."""
        return member_by_member(self._init)(key) if self._spaces else ({}, {})

    def env_params(
        self, name: str, state: LearnerState, params: PyTree, context: Context
    ) -> PyTree:
        changed = self._call(name, "env_params", context, state, params)
        return answers.alike(f"{name}.env_params", "params", params, changed, same_types=False)

    def choose_levels(
        self, name: str, state: LearnerState, levels: jax.Array, context: Context
    ) -> tuple[LearnerState, jax.Array, Reports]:
        owner, axis_name = f"{name}.choose_levels", context._learner.axis_name
        answer = self._call(name, "choose_levels", context, state, levels)
        new, chosen, measured = answers.unpack(owner, answer, "state, levels, metrics")
        if not jnp.issubdtype(jnp.result_type(chosen), jnp.integer):
            raise UsageError(f"{owner} must return levels as whole numbers, which seed reset.")
        chosen = answers.alike(owner, "levels", levels, chosen)
        reports = {owner: jax.lax.pmean(answers.metrics(owner, measured, ()), axis_name)}
        return _stored(name, owner, state, new, axis_name), chosen, reports

    def on_rollout(
        self, state: LearnerState, rollout: Rollout, context: Context
    ) -> tuple[LearnerState, Rollout, jax.Array, Reports]:
        """Also counts the samples that they have spoilt."""
        reports, dropped, axis_name = (
            Reports(),
            jnp.zeros((), jnp.int32),
            context._learner.axis_name,
        )
        for name in self.having("on_rollout"):
            owner, shown = f"{name}.on_rollout", self._as_given(rollout)
            answer = self._call(name, "on_rollout", context, state, shown)
            new, changed, measured = answers.unpack(owner, answer, "state, rollout, metrics")
            state = _stored(name, owner, state, new, axis_name)
            changed = answers.changed_rollout(owner, rollout, shown, changed)
            rollout, spoilt = guards.drop_spoilt(rollout, changed, axis_name)
            dropped += spoilt
            reports[owner] = {
                metric: context.mean(x, rollout.valid) if x.ndim else jax.lax.pmean(x, axis_name)
                for metric, x in answers.metrics(owner, measured, rollout.valid.shape).items()
            }
        return state, rollout, dropped, reports

    def loss(self, state: LearnerState, context: Context) -> Callable[..., Any] | None:
        """For a minibatch, a function that gives their part of each sample's loss.

        That is [windows, steps], and comes with `Reports` and the share that is `spoilt`.
        """

        def each_sample(params: PyTree, given: Any, key: jax.Array) -> tuple[jax.Array, Reports]:
            count, own = len(given[1].valid), state.replace(params=params)
            losses, reports = jnp.zeros(count, jnp.float32), {}
            for name in self.having("loss"):
                owner, keyed = f"{name}.loss", dataclasses.replace(context, key=key)
                answer = self._call(name, "loss", keyed, own, *given)
                more, measured = answers.unpack(owner, answer, "losses, metrics")
                losses += answers.losses(owner, more, count)
                reports[owner] = answers.metrics(owner, measured, (count,))
            return losses, reports

        def by_sample(outputs: Outputs, minibatch: Minibatch) -> tuple[Outputs, Minibatch]:
            if "actor" not in outputs.heads:
                outputs = outputs._replace(distribution=_NoPolicyGradient())  # type: ignore[arg-type]
            arrays = {name: x for name, x in outputs.heads.items() if not callable(x)}
            given = outputs._replace(carry=None, heads=arrays), self._as_given(minibatch)
            return jax.tree.map(lambda x: x.reshape(minibatch.valid.size, *x.shape[2:]), given)

        def prepare(params: PyTree, windows: jax.Array, read: Callable[[], Any]) -> Any:
            """`read` gives the outputs and the minibatch of `windows`, as the result takes them."""
            key = jax.random.fold_in(jax.random.fold_in(context.key, windows[0]), windows[-1])

            # A NaN would reach the gradient whatever its weight, so a first pass finds such
            # samples, and a sound one stands in for them.
            def first_pass() -> tuple[jax.Array, Any]:
                given = by_sample(*read())
                return each_sample(params, given, key)[0], given

            trial, given = over_rows("the extensions' losses", first_pass, windows)
            is_sound = jnp.isfinite(trial) | is_debugging()
            stand_in = jax.tree.map(lambda x: x[jnp.argmax(is_sound)], given)
            return partial(total, key, is_sound, jax.lax.stop_gradient(stand_in))

        def total(
            key: jax.Array, is_sound: jax.Array, stand_in: Any, params: PyTree, *given: Any
        ) -> Any:
            shape, valid = given[1].valid.shape, given[1].valid.ravel()
            counts = valid & is_sound
            outputs, minibatch = jax.tree.map(
                lambda x, other: select(is_sound, x, jnp.broadcast_to(other, x.shape)),
                by_sample(*given),
                stand_in,
            )
            found = each_sample(params, (outputs, minibatch._replace(valid=counts)), key)
            losses, reports = jax.tree.map(lambda x: jnp.where(counts, x, 0).reshape(shape), found)
            return losses, reports | {
                "spoilt": (valid & ~is_sound).reshape(shape).astype("float32")
            }

        return prepare if self.having("loss") else None

    def on_update(self, state: LearnerState, context: Context) -> tuple[LearnerState, Any, Reports]:
        """Also says whether a change was left out, as not finite."""
        reports, is_refused, axis_name = Reports(), jnp.array(False), context._learner.axis_name
        for name in self.having("on_update"):
            owner, (vector, unravel) = f"{name}.on_update", ravel_pytree(state.params)
            flat: Any = jax.tree.leaves(state.opt_state)
            structure: Any = jax.tree.structure(state.opt_state)
            by_layer = [unravel(x) if x.shape == vector.shape else x for x in flat]
            old = state.params, jax.tree.unflatten(structure, by_layer)
            answer = self._call(name, "on_update", context, state, *old)
            own, *new, measured = answers.unpack(owner, answer, "state, params, opt_state, metrics")
            new = answers.agreed(
                answers.alike(owner, "(params, opt_state)", old, (*new,)), axis_name
            )
            is_sound = guards.are_finite(new) | is_debugging()
            params, opt_state = optax.tree.where(is_sound, new, old)
            pairs = zip(structure.flatten_up_to(opt_state), flat, strict=True)
            flat = [ravel_pytree(x)[0] if like.shape == vector.shape else x for x, like in pairs]
            state = state.replace(params=params, opt_state=jax.tree.unflatten(structure, flat))
            state, is_refused = _stored(name, owner, state, own, axis_name), is_refused | ~is_sound
            reports[owner] = jax.lax.pmean(answers.metrics(owner, measured, ()), axis_name)
        return state, is_refused, reports

    def _call(
        self, name: str, method: str, context: Context, state: LearnerState, *more: Any
    ) -> Any:
        key = jax.random.fold_in(context.key, zlib.crc32(f"{name}.{method}".encode()) >> 1)
        # In new containers, so that a change in place can't hide from the checks.
        copies = jax.tree.map(lambda x: x, (_whole(name, state), *more))
        context = dataclasses.replace(context, key=key, spaces=self._spaces, _state=state)
        with blaming(f"{name}.{method}"):
            return getattr(self.by_name[name], method)(*copies, context)

    def _init(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        params, states = {}, {}
        for i, (name, extension) in enumerate(self.having("init").items()):
            with blaming(f"{name}.init"):
                own = strongly_typed(extension.init(jax.random.fold_in(key, i), self._spaces))
            answers.check_params(name, own)
            if isinstance(own, Mapping) and "params" in own:
                own = dict(own)
                params[name] = own.pop("params")
            states[name] = own
        return {"extensions": params} if params else {}, states

    def _as_given(self, samples: Any) -> Any:
        """A rollout or minibatch with its observations in their own dtypes, and not narrowed."""
        space = self._learner.model.obs_space
        obs, next_obs = (
            jax.tree.map(lambda part, x: x.astype(spaces.dtype_of(part)), space, own)
            for own in (samples.obs, samples.next_obs)
        )
        replace = samples.replace if isinstance(samples, Rollout) else samples._replace
        return replace(obs=obs, next_obs=next_obs)


def sharing_the_environment(by_policy: Mapping[str, Extensions]) -> dict[Owned, Owned]:
    """An extension that sets the one environment acts once, however many policies list it.

    So for each later policy's, this gives the first policy's, whose state it takes.
    """
    setting = [
        ((policy, name), own.entries[name])
        for policy, own in by_policy.items()
        for name in own.having("env_params") | own.having("choose_levels")
    ]
    firsts = {own: next(x for x, other in setting if other == entry) for own, entry in setting}
    return {own: first for own, first in firsts.items() if first[0] != own[0]}


def with_one_state(states: States, sharing: Mapping[Owned, Owned]) -> States:
    states = dict(states)
    for (policy, name), (first, its_name) in sharing.items():
        own, theirs = states[policy].extensions, states[first].extensions.get(its_name)
        # State that is shaped by a policy's own spaces stays its own.
        if name in own and jax.tree.map(jnp.shape, own[name]) == jax.tree.map(jnp.shape, theirs):
            states[policy] = states[policy].replace(extensions=own | {name: theirs})
    return states


def with_rows(states: States, rows: Mapping[str, PyTree]) -> States:
    """Each extension's `rows` beside the rest of its state, as its methods get them."""
    states = dict(states)
    for policy, by_name in rows.items():
        own = states[policy].extensions
        joined = {name: own[name] | {"rows": x} for name, x in by_name.items()}
        states[policy] = states[policy].replace(extensions=own | joined)
    return states


def without_rows(states: States) -> tuple[States, dict[str, PyTree]]:
    states, rows = dict(states), {}
    for policy, state in states.items():
        if having := {n: dict(x) for n, x in state.extensions.items() if _has(x, "rows")}:
            rows[policy] = {name: own.pop("rows") for name, own in having.items()}
            states[policy] = state.replace(extensions=state.extensions | having)
    return states, rows


def _build(entry: Any) -> Any:
    """An extension from an entry of `Config.extensions`."""
    options = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
    source = options.pop("name")
    extension = resolve(EXTENSIONS.get(source, source) if isinstance(source, str) else source)
    label = getattr(extension, "__name__", type(extension).__name__)
    if isinstance(extension, type):
        check_options(extension, options, f"the extension {label}")
        with blaming(f"The extension {label}"):
            extension = extension(**options)
    elif options:
        raise UsageError(f"The extension {label} is already built, so it takes no arguments.")
    missing = [method for method in _METHODS if not hasattr(extension, method)]
    for name in (x for x in dir(type(extension)) if x not in _METHODS and x[0] != "_"):
        if callable(getattr(type(extension), name)):
            for meant in get_close_matches(name.lower(), missing, n=1, cutoff=0.85):
                raise UsageError(f"{label}.{name} would never be called. Did you mean {meant!r}?")
    if not set(_METHODS[1:]) - set(missing):
        raise UsageError(
            f"The extension {label} does nothing. It must be a class, or an object of one, with "
            f"one of the methods {', '.join(_METHODS[1:])}."
        )
    return extension


def _declared(extensions: Mapping[str, Any]) -> dict[str, list[Setting]]:
    """By a number's name in `extra`: its declaration in each extension that has one."""
    found: dict[str, list[Setting]] = {}
    for owner, extension in extensions.items():
        numbers = getattr(extension, "EXTRA", {})
        if not isinstance(numbers, Mapping):
            raise UsageError(f"{owner}.EXTRA must be a dict, with a core.hyperparameter by name.")
        for name, declared in numbers.items():
            place = f"{owner}.EXTRA[{name!r}]"
            if not (isinstance(declared, Setting) and declared.is_traced):
                raise UsageError(f"{place} must be a core.hyperparameter(default, range, help).")
            if declared.default is not None:
                declared.parse(f"The default of {place}", declared.default)
            found.setdefault(name, []).append(declared)
            if declared.default != found[name][0].default:
                raise UsageError(
                    f"{place} has another default than an earlier extension gives that name. "
                    "Rename one, or give both one default."
                )
    return found


def _spaces(learner: Learner, policy: str, envs: VectorEnv) -> Spaces:
    model, agent = learner.model, learner.agents[0]

    def examples(params: PyTree) -> tuple[jax.Array, ...]:
        inputs, first = spaces.zeros(model.spaces, (1, 1)), jnp.ones((1, 1), bool)
        outputs = model.apply(params, model.blank_carry(1), inputs, first)
        action = model.actions.as_vectors(spaces.zeros(model.actions.tree))
        return model.flatten_obs(inputs.actor), action, outputs.features

    declared = envs.env.observation_space, envs.env.action_space
    observation, action = (x[agent] if envs.is_multi_agent else x for x in declared)
    info = {name: x.shape for name, x in of_agent(envs.info_types, agent).items()}
    widths = (x.shape[-1] for x in jax.eval_shape(examples, model.param_shapes))
    return Spaces(policy, observation, action, info, *widths)


def _has(state: PyTree, key: str) -> bool:
    return isinstance(state, dict) and key in state


def _whole(name: str, state: LearnerState) -> PyTree:
    trained, own = state.params.get("extensions", {}), state.extensions.get(name)
    return own | {"params": trained[name]} if own is not None and name in trained else own


def _stored(
    name: str, owner: str, state: LearnerState, new: PyTree, axis_name: Any
) -> LearnerState:
    old = _whole(name, state)
    new = answers.alike(owner, "state", old, new)
    if name not in state.extensions:
        return state
    agreed = jax.tree.map(lambda a, b: a if a is b else answers.agreed(b, axis_name), old, new)
    new = agreed | {"rows": new["rows"]} if _has(new, "rows") else agreed
    if _has(new, "params"):
        trained = state.params["extensions"] | {name: new.pop("params")}
        state = state.replace(params=state.params | {"extensions": trained})
    return state.replace(extensions=state.extensions | {name: new})
