"""Members that can share one compiled program, with the inputs that tell them apart."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from purejaxppo.config import Config, Hyper, Ranking, UsageError, blaming, parsers, settings
from purejaxppo.config.extra import Reads
from purejaxppo.core.state import TrainState
from purejaxppo.environments import spaces
from purejaxppo.environments.env import Env, PyTree
from purejaxppo.environments.host.simulators import HostAdapter
from purejaxppo.environments.params import checked_changes, with_parts
from purejaxppo.environments.randomized import RandomizedVectorEnv
from purejaxppo.environments.registry import adapt, make
from purejaxppo.experiment.members import Member
from purejaxppo.experiment.sweeps import Axis, Range
from purejaxppo.trainer import declared
from purejaxppo.trainer.layouts import Layout, layout_of
from purejaxppo.trainer.trainer import Trainer

# Each group is traced before any trains, and compiled apart.
MOST_GROUPS = 256


@dataclass
class MemberGroup:
    trainer: Trainer
    members: list[Member]
    inputs: PyTree  # seeds, hyper and env_params, as host arrays [members, ...]
    prng_impl: str  # JAX's name for the random generator

    def rows_of(self, members: Sequence[int]) -> list[int]:
        """Where the members with these numbers stand in `inputs`."""
        row_of = {member.index: row for row, member in enumerate(self.members)}
        return [row_of[member] for member in members]

    def inputs_of(self, row: int) -> PyTree:
        return jax.tree.map(lambda x: x[row], self.inputs)

    def layouts(self) -> dict[str, Layout]:
        """By policy."""
        return {name: layout_of(team.model) for name, team in self.trainer.teams.items()}

    def init(self, seed: jax.Array, hyper: Hyper, env_params: PyTree) -> TrainState:
        """One member's first state, from its inputs."""
        with jax.default_prng_impl(self.prng_impl):
            return self.trainer.init(jax.random.key(seed), hyper, env_params)


class Trainers:
    """Builds each environment and each `Trainer` once, however many members use it.

    `strict` is the trainers' own. `get_policy(setting, source, member)` gives the opponents and the
    teachers that the settings name.
    """

    def __init__(
        self,
        prng_impl: str | None = None,
        ranking: Ranking = Ranking(),  # noqa: B008
        *,
        strict: bool = True,
        get_policy: Callable[..., Any] | None = None,
    ) -> None:
        self._ranking, self._strict, self._get_policy = ranking, strict, get_policy
        self._prng_impl = prng_impl or jax.config.jax_default_prng_impl
        self._envs: dict[Hashable, Env] = {}
        self._trainers: dict[Hashable, Trainer] = {}

    def group(self, members: Sequence[Member]) -> list[MemberGroup]:
        """Build and check every trainer, so that no mistake waits for an earlier group."""
        alike: dict[Any, list[Member]] = {}
        for member in members:
            env_key = _key(member.env), _key(member.env_options)
            key = env_key, _key(vars(member.config)), jax.tree.structure(member.hyper)
            alike.setdefault(key, []).append(member)
        if len(alike) > MOST_GROUPS:
            raise UsageError(
                f"This sweep needs {len(alike):,} compilations, and the limit is {MOST_GROUPS}. "
                "Give fewer values to the settings that shape the program."
            )
        groups = []
        for key, own in alike.items():
            if key[0] not in self._envs:
                self._envs[key[0]] = build_env(own[0].env, own[0].env_options, self._ranking)
            if key not in self._trainers:
                self._trainers[key] = self._trainer(self._envs[key[0]], own[0].config)
            inputs = [_inputs(self._trainers[key], member) for member in own]
            stacked = jax.tree.map(lambda *xs: np.stack(xs), *inputs)
            groups.append(MemberGroup(self._trainers[key], own, stacked, self._prng_impl))
        return groups

    def _trainer(self, env: Env, config: Config) -> Trainer:
        if self._get_policy is None:
            return Trainer(env, config, strict=self._strict)
        changes = self._with_teachers(config.given, "")
        if config.policies:
            changes["policies"] = {
                name: {**own, **self._with_teachers(own, f"{number}-")}
                for number, (name, own) in enumerate(config.policies.items())
            }
        trainer = Trainer(env, config.replace(**changes), strict=self._strict)
        trainer.opponents.read = partial(self._get_policy, "opponent")
        return trainer

    def _with_teachers(self, given: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        """The setting `extensions`, if it is given, with a policy in place of each teacher."""
        assert self._get_policy
        entries = list(parsers.extensions("extensions", given.get("extensions")))
        for number, entry in enumerate(entries):
            if parsers.has_teacher(entry):
                source, member = entry["teacher"], entry.get("member", "best")
                with blaming("The teacher"):
                    teacher = self._get_policy(f"teacher-{prefix}{number}", source, member)
                entries[number] = {**entry, "teacher": teacher}
        return {"extensions": entries} if entries else {}


def check_sweep(groups: Sequence[MemberGroup]) -> None:
    for name in groups[0].members[0].swept:
        if not any(_has_effect(name, group) for group in groups):
            raise UsageError(
                f"A sweep over {name} would change nothing: with these settings no policy uses it, "
                "or each has its own value in policies, or schedule or randomize replaces it."
            )


def check_swept_extras(groups: Sequence[MemberGroup], sweep: Mapping[str, Axis]) -> None:
    """All that a sweep could draw must lie in the ranges that extensions declare."""
    for name, axis in sweep.items():
        values = [axis.low, axis.high] if isinstance(axis, Range) else [x.value for x in axis]
        for group in groups:
            for value in values:
                declared.check_extra(
                    group.trainer.teams, name, value, group.trainer.refuse, "sweep."
                )


def check_extras(groups: Sequence[MemberGroup]) -> None:
    """Once they have been traced: each name in `extra` must be read in one of the groups."""
    reads = Reads()
    reads.names = {name for group in groups for name in group.trainer.reads.names}
    for group in groups:
        reads.refuse_unread(group.trainer.extra_names(group.members[0].hyper))


def _inputs(trainer: Trainer, member: Member) -> PyTree:
    for name, value in spaces.named_parts(member.hyper).items():
        if np.ndim(value):
            raise settings.invalid(name, value, "one number, or a sweep for several")
    declared.check_hyper(trainer.teams, member.hyper, trainer.refuse)
    defaults = trainer.envs.default_params
    env_params = with_parts(defaults, checked_changes("env_params", defaults, member.env_params))
    for name in member.env_params if isinstance(trainer.envs, RandomizedVectorEnv) else ():
        if f"env_params.{name}" not in member.swept and trainer.envs.replaces(name):  # type: ignore[attr-defined]
            trainer.refuse(
                f"randomize replaces env_params.{name}, which would have no effect. Drop one, or "
                "for evaluation alone, set eval_env_params."
            )
    if member.env_params:
        _check_action_space(trainer.env, env_params, member)
    return np.uint32(member.seed), member.hyper, env_params


def _key(value: object) -> Hashable:
    """Something to look `value` up by. Arrays, and modules that hold lists, go by identity."""
    if isinstance(value, Mapping):
        return frozenset((name, _key(entry)) for name, entry in value.items())
    if type(value) is tuple:
        return tuple(map(_key, value))
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value


def _check_action_space(env: Env, params: PyTree, member: Member) -> None:
    if hasattr(env, "action_space_for") and env.action_space_for(params) != env.action_space:
        raise UsageError(
            f"env_params {dict(member.env_params)} would change the action space, which is fixed "
            "when the environment is built. Use env_options instead."
        )


def _has_effect(name: str, group: MemberGroup) -> bool:
    """Whether some policy of the group reads the setting with this dotted name."""
    config = group.members[0].config
    drawn = config.randomize if isinstance(config.randomize, Mapping) else {}
    if isinstance(config.schedule.get(name), tuple) or name in [f"env_params.{x}" for x in drawn]:
        return False
    if name.startswith("policies.") and name.count(".") > 1:
        _, policy, name = name.split(".", 2)
        return group.trainer.teams[policy].reads(name)
    hyper = group.members[0].hyper
    return any(
        team.reads(name)
        for policy, team in group.trainer.teams.items()
        if name
        not in {*config.policies.get(policy, {}), *settings.dotted(hyper.policies.get(policy, {}))}
    )


def build_env(env: Any, options: Mapping[str, Any], ranking: Ranking) -> Env:
    if options and not isinstance(env, str):
        raise UsageError("env_options can't change an environment that is already built.")
    built = make(env, **options) if isinstance(env, str) else adapt(env)
    if isinstance(built, HostAdapter):
        built.numbers.make_room(re.findall(r"^info/(.+?)(?:/sum)?$", ranking.metric))
    return built
