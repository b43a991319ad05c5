"""`Config` and `Hyper`: what a user names, and an algorithm's defaults for the rest."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import suppress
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
    """Another algorithm may read it."""


def settings_of(algorithm: str) -> dict[str, Setting]:
    """All that an algorithm reads, with its own defaults."""
    module = algorithms.load(algorithm)
    return {name: x for name, x in _declared(module).items() if name not in module.LACKS}


def check_read(algorithm: str, name: str, also_known: Mapping[str, Any] = kind.Table()) -> None:
    if name in (declared := settings_of(algorithm)):
        return
    readers = [each for each in algorithms.BUILT_IN if name in settings_of(each)]
    if readers and not (name in ADVICE and "minibatches" in declared):
        raise UnusedSetting(
            f"{algorithms.label(algorithm)} doesn't use {name}, which is for "
            f"{' and '.join(readers)}. Drop it, or choose another algorithm."
        )
    raise UnusedSetting(
        *unknown_name(
            "setting",
            name,
            {n: x for n, x in declared.items() if not x.is_stored_only} | dict(also_known),
        ).args
    )


def split_settings(algorithm: str, given: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
    """Sort one flat set of settings into those of `Config` and those of `Hyper`."""
    traced = {name for name, each in settings_of(algorithm).items() if each.is_traced}
    return tuple({n: x for n, x in given.items() if (n in traced) == side} for side in (0, 1))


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
    """What the algorithm's own `batch_defaults` chooses, if it has one."""
    module = algorithms.load(algorithm)
    if not hasattr(module, "batch_defaults"):
        return {}
    declared = _declared(module)

    def value_of(name: str) -> Any:
        return declared[name].parse(name, given.get(name, declared[name].default))

    budget = value_of("planned_steps")
    if budget == 0:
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
            self._resolve(algorithms.parse("algorithm", given["algorithm"]))
        else:
            _for_any_algorithm(self._resolve)

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed."""
        return type(self)(**self.given | changes)

    def for_network(self) -> NetworkConfig:
        """What a trained policy needs. It leaves out the functions that only training calls."""
        own = algorithms.load(self.algorithm).SETTINGS
        kept = {name: x for name, x in vars(self).items() if name in own and not callable(x)}
        kept |= {name: getattr(self, name) for name in NetworkConfig.declared()}
        return NetworkConfig.unchecked(kept | {"window": self.window_length})

    @property
    def batch_steps(self) -> int:
        """Environment steps in one iteration."""
        return self.num_envs * self.rollout_steps

    @property
    def iterations(self) -> int:
        return self.total_steps // self.batch_steps

    @property
    def window_length(self) -> int:
        """How many consecutive steps the network learns from at once."""
        return (self.window or self.rollout_steps) if self.memory else 1

    def __reduce__(self) -> tuple[Any, ...]:
        return _config, (self.given,)

    def _resolve(self, algorithm: str) -> None:
        parsed = _parsed(algorithm, self.given, is_traced=False)
        declared = _declared(algorithms.load(algorithm)).items()
        vars(self).clear()
        vars(self).update({name: x.default for name, x in declared if not x.is_traced})
        vars(self).update(implied_defaults(algorithm, parsed) | parsed)
        vars(self)["algorithm"] = algorithm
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
    algorithm: str | None  # whose defaults have completed it
    policies: Mapping[str, Mapping[str, Any]]  # values for single policies, by their names

    def __init__(self, **given: Any) -> None:
        _register_hyper()
        object.__setattr__(self, "algorithm", None)
        parsed = _for_any_algorithm(lambda each: _parsed(each, given, is_traced=True))
        vars(self).update({"extra": {}, "policies": {}} | parsed)

    def replace(self, **changes: Any) -> "Hyper":
        """A copy with some hyperparameters changed."""
        if self.algorithm is None:
            return Hyper(**vars(self) | changes)
        return self.with_values(**_parsed(self.algorithm, changes, is_traced=True))

    def with_values(self, **changes: Any) -> "Hyper":
        """As `replace`, without the checks, which would wait for the device."""
        return _hyper(self.algorithm, vars(self) | changes)

    def completed(self, algorithm: str) -> "Hyper":
        if self.algorithm == algorithm:
            return self
        defaults = {name: x.default for name, x in settings_of(algorithm).items() if x.is_traced}
        return _hyper(algorithm, defaults | _parsed(algorithm, vars(self), is_traced=True))

    def __getattr__(self, name: str) -> Any:
        for each in () if name.startswith("_") or self.algorithm else algorithms.BUILT_IN:
            with suppress(KeyError):
                return vars(self.completed(each))[name]
        raise AttributeError(
            f"{algorithms.label(self.algorithm or 'Hyper')} has no hyperparameter {name!r}."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _hyper, (self.algorithm, vars(self))


@lru_cache(64)
def _declared(module: ModuleType) -> dict[str, Setting]:
    """With those that it lacks, whose defaults the shared code goes by."""
    for name, each in module.SETTINGS.items():
        if name in SETTINGS | OPTION_FIELDS or not isinstance(each, Setting):
            raise UsageError(
                f"{module.__file__}: SETTINGS[{name!r}] must be a new name, for a core.setting or "
                "a core.hyperparameter. To change a shared setting's default, use DEFAULTS."
            )
    for name in {*module.DEFAULTS, *module.LACKS} - {*SETTINGS, "added_advantage"}:
        raise unknown_name(f"shared setting in {module.__file__}:", name, SETTINGS)
    return SETTINGS | module.SETTINGS | {
        name: dataclasses.replace(SETTINGS[name], default=SETTINGS[name].parse(name, default))
        for name, default in module.DEFAULTS.items()
    }  # fmt: skip


def _for_any_algorithm(attempt: Callable[[str], T]) -> T:
    """Until settings meet their algorithm, they are refused only if none could take them."""
    errors = []
    for algorithm in (*algorithms.BUILT_IN, *algorithms.files):
        try:
            return attempt(algorithm)
        except UsageError as error:
            errors.append(error)
    of_ours = errors[: len(algorithms.BUILT_IN)]
    raise next((error for error in of_ours if not isinstance(error, UnusedSetting)), errors[0])


def _parsed(algorithm: str, given: Mapping[str, Any], is_traced: bool) -> dict[str, Any]:
    declared, parsed = settings_of(algorithm), dict[str, Any]()
    for name, value in given.items():
        check_read(algorithm, name)
        if name == "policies":
            own = kind.table(name, value).items()
            by_policy = {key: _overrides(algorithm, key, x, is_traced) for key, x in own}
            parsed[name] = by_policy if is_traced else kind.freeze(by_policy)
        elif declared[name].is_traced == is_traced:
            parsed[name] = declared[name].parse(name, value)
        else:
            homes = ("Config", "Hyper") if is_traced else ("Hyper", "Config")
            raise UsageError(f"{name} belongs in {homes[0]}, not in {homes[1]}.")
    return parsed


def _overrides(algorithm: str, policy: str, given: Any, is_traced: bool) -> dict[str, Any]:
    """One policy's own values. In a `Config`, they may be hyperparameters too."""
    declared, place = settings_of(algorithm), f"policies.{policy}"
    allowed = {name: x for name, x in declared.items() if x.is_traced or not is_traced}
    for name in kind.table(place, given):
        if name in declared and declared[name].is_run_wide:
            raise UsageError(f"{place}.{name}: {name} is the same for all policies.")
        if name not in allowed:
            raise UnusedSetting(*unknown_name(f"setting in {place}:", name, allowed).args)
    return {name: allowed[name].parse(f"{place}.{name}", x) for name, x in given.items()}


def _config(given: Mapping[str, Any]) -> Config:
    return Config(**given)


def _hyper(algorithm: str | None, values: Mapping[str, Any]) -> Hyper:
    _register_hyper()
    hyper = Hyper.unchecked(values)
    object.__setattr__(hyper, "algorithm", algorithm)
    return hyper


@cache
def _register_hyper() -> None:
    """Make `Hyper` a pytree. It waits for the first one, so that reading runs needs no JAX."""
    import jax

    def flatten(hyper: Hyper) -> tuple[list[tuple[Any, Any]], Any]:
        names = tuple(sorted(vars(hyper)))
        children = [(jax.tree_util.GetAttrKey(name), vars(hyper)[name]) for name in names]
        return children, (hyper.algorithm, names)

    def unflatten(static: Any, values: Any) -> Hyper:
        return _hyper(static[0], dict(zip(static[1], values, strict=True)))

    jax.tree_util.register_pytree_with_keys(Hyper, flatten, unflatten)
    jax.tree_util.register_pytree_node_class(Extra)
