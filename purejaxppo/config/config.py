"""`Config` and `Hyper`: what a user names, and an algorithm's defaults for the rest.

A setting's *declaration* holds its default, its parser and its help. A setting `is_traced` if it is
a hyperparameter, which belongs in `Hyper`. All others belong in `Config`.
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from types import ModuleType
from typing import Any, Self, TypeVar

from purejaxppo.config import algorithms
from purejaxppo.config import settings as kind
from purejaxppo.config.declarations import Setting
from purejaxppo.config.errors import ADVICE, UsageError, unknown_name
from purejaxppo.config.extra import Extra
from purejaxppo.config.options import OPTION_FIELDS
from purejaxppo.config.shared import SETTINGS, NetworkConfig, SharedHyper, TrainingConfig

T = TypeVar("T")


class UnusedSetting(UsageError):
    """The algorithm has no setting of this name, though another algorithm may have."""


def settings_of(algorithm: str) -> dict[str, Setting]:
    """The declarations of all settings that an algorithm reads, with its own defaults."""
    module = algorithms.load(algorithm)
    declared = _declared(module)
    return {name: declared[name] for name in declared if name not in module.LACKS}


def check_read(algorithm: str, name: str, also_known: Mapping[str, Any] = kind.Table()) -> None:
    """Raise `UnusedSetting` unless the algorithm reads the setting `name`.

    Args:
        algorithm: A built-in algorithm's name, or a file's path.
        name: The setting's name, without dots.
        also_known: Further names that the message may suggest.
    """
    declared = settings_of(algorithm)
    if name in declared:
        return
    readers = [other for other in algorithms.BUILT_IN if name in settings_of(other)]
    # A user of PPO who writes `batch_size` needs the advice about `minibatches`, and not SAC.
    has_better_advice = name in ADVICE and "minibatches" in declared
    if readers and not has_better_advice:
        raise UnusedSetting(
            f"{algorithms.label(algorithm)} doesn't use {name}, which is for "
            f"{' and '.join(readers)}. Drop it, or choose another algorithm."
        )
    suggestions: dict[str, Any] = {}
    for known_name, declaration in declared.items():
        if not declaration.is_stored_only:
            suggestions[known_name] = declaration
    suggestions.update(also_known)
    error = unknown_name("setting", name, suggestions)
    raise UnusedSetting(*error.args)


def split_settings(
    algorithm: str, given: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Sort one flat table of settings into those of `Config` and those of `Hyper`."""
    declared = settings_of(algorithm)
    for_config = {}
    for_hyper = {}
    for name, value in given.items():
        if name in declared and declared[name].is_traced:
            for_hyper[name] = value
        else:
            for_config[name] = value
    return for_config, for_hyper


def implied_defaults(algorithm: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that follow from the `given` settings, such as `num_envs` from `total_steps`."""
    declared = settings_of(algorithm)
    implied = batch_defaults(algorithm, given)
    for name, declaration in declared.items():
        value = given.get(name, declaration.default)
        if isinstance(value, str):
            implied |= declaration.implies.get(value, {})
    return implied


def batch_defaults(algorithm: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The algorithm's defaults for `num_envs` and the like, given the run's length, if any."""
    module = algorithms.load(algorithm)
    if not hasattr(module, "batch_defaults"):
        return {}
    declared = _declared(module)

    def value_of(name: str) -> Any:
        return declared[name].parse(name, given.get(name, declared[name].default))

    budget = value_of("planned_steps")
    if budget == 0:  # the run is older than these defaults
        return {}
    if budget is None:
        budget = value_of("total_steps")
    num_envs = value_of("num_envs") if "num_envs" in given else None
    return module.batch_defaults(budget, value_of("rollout_steps"), num_envs)


class Config(TrainingConfig, NetworkConfig):
    """Settings that change a shape or the program. Each distinct `Config` compiles once.

    It takes keywords alone, such as `Config(num_envs=64, hidden=(128, 128))`, checks them at once,
    and can't be changed afterwards. What it doesn't name takes the algorithm's default.
    The settings reference lists them all.
    """

    __slots__ = ("given",)
    given: dict[str, Any]

    def __init__(self, **given: Any) -> None:
        object.__setattr__(self, "given", given)
        if "algorithm" in given:
            algorithm = algorithms.parse("algorithm", given["algorithm"])
            self._set_values(algorithm)
        else:
            _for_any_algorithm(self._set_values)

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed."""
        return type(self)(**(self.given | changes))

    def for_network(self) -> NetworkConfig:
        """What a trained policy needs. It leaves out the functions that only training calls."""
        algorithm_settings = algorithms.load(self.algorithm).SETTINGS
        kept = {}
        for name, value in vars(self).items():
            if name in algorithm_settings and not callable(value):
                kept[name] = value
        for name in NetworkConfig.declared():
            kept[name] = getattr(self, name)
        kept["window"] = self.window_length
        return NetworkConfig.unchecked(kept)

    @property
    def batch_steps(self) -> int:
        """Environment steps in one iteration."""
        return self.num_envs * self.rollout_steps

    @property
    def iterations(self) -> int:
        """How many times a run collects a rollout and learns from it."""
        return self.total_steps // self.batch_steps

    @property
    def window_length(self) -> int:
        """How many consecutive steps the network learns from at once."""
        if not self.memory:
            return 1
        return self.window or self.rollout_steps

    def __reduce__(self) -> tuple[Any, ...]:
        return _config, (self.given,)

    def _set_values(self, algorithm: str) -> None:
        """Give every attribute its value: the given one, or else this algorithm's default."""
        parsed = _parse_all(algorithm, self.given, is_traced=False)
        values = {}
        for name, declaration in _declared(algorithms.load(algorithm)).items():
            if not declaration.is_traced:
                values[name] = declaration.default
        values |= implied_defaults(algorithm, parsed)
        values |= parsed
        values["algorithm"] = algorithm
        if values["planned_steps"] is None:
            values["planned_steps"] = values["total_steps"]
        vars(self).clear()  # an attempt with another algorithm may have left its values
        vars(self).update(values)
        self._check_sizes()

    def _check_sizes(self) -> None:
        """Refuse sizes of the run, the rollout and the window that don't fit together."""
        if self.total_steps < self.batch_steps:
            raise UsageError(
                f"total_steps = {self.total_steps} is less than one rollout: num_envs "
                f"{self.num_envs} × rollout_steps {self.rollout_steps} = {self.batch_steps}. "
                "Raise total_steps or shrink the rollout."
            )
        if self.batch_steps > 2**30:
            raise UsageError(
                f"num_envs × rollout_steps = {self.batch_steps:,}, and the limit is 2^30. "
                "Lower either."
            )
        if self.iterations >= 2**31:
            raise UsageError(
                f"total_steps = {self.total_steps} takes {self.iterations} iterations, and the "
                "limit is 2^31 - 1. Raise num_envs or rollout_steps."
            )
        if self.window is not None and self.window > self.rollout_steps:
            raise UsageError(
                f"window = {self.window} is longer than rollout_steps = {self.rollout_steps}. "
                "Shorten the window or lengthen the rollout."
            )


class Hyper(SharedHyper):
    """Hyperparameters. They are traced: change them or `vmap` over them without compiling again.

    It takes keywords alone, such as `Hyper(lr=3e-4, gamma=0.98)`, and is a pytree of those. What
    it doesn't name takes the algorithm's default. The settings reference lists them all.
    """

    __slots__ = ("algorithm",)
    algorithm: str | None  # the algorithm whose defaults it holds, or None before `completed`
    policies: Mapping[str, Mapping[str, Any]]  # values for single policies, by their names

    def __init__(self, **given: Any) -> None:
        _register_hyper()
        object.__setattr__(self, "algorithm", None)
        parsed = _for_any_algorithm(lambda algorithm: _parse_all(algorithm, given, is_traced=True))
        vars(self).update({"extra": {}, "policies": {}} | parsed)

    def replace(self, **changes: Any) -> "Hyper":
        """A copy with some hyperparameters changed."""
        if self.algorithm is None:
            return Hyper(**(vars(self) | changes))
        parsed = _parse_all(self.algorithm, changes, is_traced=True)
        return self.with_values(**parsed)

    def with_values(self, **changes: Any) -> "Hyper":
        """Like `replace`, but without the checks, which would wait for the device."""
        return _hyper(self.algorithm, vars(self) | changes)

    def completed(self, algorithm: str) -> "Hyper":
        """A copy that also holds the algorithm's default for each hyperparameter not given."""
        if self.algorithm == algorithm:
            return self
        values = {}
        for name, declaration in settings_of(algorithm).items():
            if declaration.is_traced:
                values[name] = declaration.default
        values |= _parse_all(algorithm, vars(self), is_traced=True)
        return _hyper(algorithm, values)

    def __getattr__(self, name: str) -> Any:
        """The default of a hyperparameter that wasn't given, while the algorithm is unknown.

        It comes from the first algorithm that has this one and all the given ones.
        """
        if not name.startswith("_") and self.algorithm is None:
            for algorithm in (*algorithms.BUILT_IN, *algorithms.files):
                try:
                    declared = _declared(algorithms.load(algorithm))
                except UsageError:  # a faulty file that was tried earlier has no bearing here
                    continue
                takes_given = vars(self).keys() <= settings_of(algorithm).keys()
                if takes_given and name in declared and declared[name].is_traced:
                    return declared[name].default
        owner = algorithms.label(self.algorithm or "Hyper")
        raise AttributeError(f"{owner} has no hyperparameter {name!r}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return _hyper, (self.algorithm, vars(self))


@lru_cache(64)
def _declared(module: ModuleType) -> dict[str, Setting]:
    """The shared settings and the algorithm's own, with the algorithm's defaults.

    Those that it ignores (its `LACKS`) are included, since shared code reads their defaults.
    """
    _check_declarations(module)
    declared = SETTINGS | module.SETTINGS
    for name, default in module.DEFAULTS.items():
        shared = SETTINGS[name]
        declared[name] = dataclasses.replace(shared, default=shared.parse(name, default))
    return declared


def _check_declarations(module: ModuleType) -> None:
    """Refuse an algorithm's file whose `SETTINGS`, `DEFAULTS` or `LACKS` has a wrong name."""
    for name, declaration in module.SETTINGS.items():
        is_taken = name in SETTINGS or name in OPTION_FIELDS
        if is_taken or not isinstance(declaration, Setting):
            raise UsageError(
                f"{module.__file__}: SETTINGS[{name!r}] must be a new name, for a core.setting or "
                "a core.hyperparameter. To change a shared setting's default, use DEFAULTS."
            )
    for name in [*module.DEFAULTS, *module.LACKS]:
        # `added_advantage` is no setting, but a field of the rollout that an algorithm may lack.
        if name not in SETTINGS and name != "added_advantage":
            raise unknown_name(f"shared setting in {module.__file__}:", name, SETTINGS)


def _for_any_algorithm(attempt: Callable[[str], T]) -> T:
    """Call `attempt` with each known algorithm, and return the first result that it gives.

    Settings that name no algorithm are thus refused only if no algorithm could take them.
    """
    errors = []
    for algorithm in (*algorithms.BUILT_IN, *algorithms.files):
        try:
            return attempt(algorithm)
        except UsageError as error:
            errors.append(error)
    # An algorithm that knew the name, and refused the value, has the most useful message.
    for built_in_error in errors[: len(algorithms.BUILT_IN)]:
        if not isinstance(built_in_error, UnusedSetting):
            raise built_in_error
    raise errors[0]


def _parse_all(algorithm: str, given: Mapping[str, Any], is_traced: bool) -> dict[str, Any]:
    """Check the keywords of a `Hyper` if `is_traced`, or else those of a `Config`."""
    declared = settings_of(algorithm)
    parsed: dict[str, Any] = {}
    for name, value in given.items():
        check_read(algorithm, name)
        if name == "policies":
            by_policy = {}
            for policy, values in kind.table(name, value).items():
                by_policy[policy] = _parse_for_policy(algorithm, policy, values, is_traced)
            # JAX must see a `Hyper`'s dicts as pytrees, whereas a `Config` must be hashable.
            parsed[name] = by_policy if is_traced else kind.freeze(by_policy)
        elif declared[name].is_traced == is_traced:
            parsed[name] = declared[name].parse(name, value)
        elif is_traced:
            raise UsageError(f"{name} belongs in Config, not in Hyper.")
        else:
            raise UsageError(f"{name} belongs in Hyper, not in Config.")
    return parsed


def _parse_for_policy(algorithm: str, policy: str, given: Any, is_traced: bool) -> dict[str, Any]:
    """Check one policy's own values. In a `Config`, they may be hyperparameters too."""
    declared = settings_of(algorithm)
    allowed = declared
    if is_traced:
        allowed = {name: declared[name] for name in declared if declared[name].is_traced}

    prefix = f"policies.{policy}"
    for name in kind.table(prefix, given):
        if name in declared and declared[name].is_run_wide:
            raise UsageError(f"{prefix}.{name}: {name} is the same for all policies.")
        if name not in allowed:
            error = unknown_name(f"setting in {prefix}:", name, allowed)
            raise UnusedSetting(*error.args)
    return {name: allowed[name].parse(f"{prefix}.{name}", value) for name, value in given.items()}


# Pickles refer to the next two functions by name, so the names must stay.
def _config(given: Mapping[str, Any]) -> Config:
    return Config(**given)


def _hyper(algorithm: str | None, values: Mapping[str, Any]) -> Hyper:
    """A `Hyper` with exactly these values, which aren't checked."""
    _register_hyper()
    hyper = Hyper.unchecked(values)
    object.__setattr__(hyper, "algorithm", algorithm)
    return hyper


@cache
def _register_hyper() -> None:
    """Make `Hyper` a pytree. It isn't done on import, so that reading runs needs no JAX."""
    import jax

    def flatten(hyper: Hyper) -> tuple[list[tuple[Any, Any]], Any]:
        names = tuple(sorted(vars(hyper)))
        children = [(jax.tree_util.GetAttrKey(name), vars(hyper)[name]) for name in names]
        return children, (hyper.algorithm, names)

    def unflatten(static: Any, values: Any) -> Hyper:
        algorithm, names = static
        return _hyper(algorithm, dict(zip(names, values, strict=True)))

    jax.tree_util.register_pytree_with_keys(Hyper, flatten, unflatten)
    jax.tree_util.register_pytree_node_class(Extra)
