"""Members that can share one compiled program, with the inputs that tell them apart.

Such members form a *group*. A *teacher* is the trained policy that the extension `distillation`
imitates. `extra` holds the hyperparameters of extensions and of users' own code.
"""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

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

# Every group is traced before any trains, and each is compiled on its own.
MOST_GROUPS = 256


@dataclass
class MemberGroup:
    """Members that differ only in their seeds, hyperparameters and environment parameters."""

    trainer: Trainer
    members: list[Member]
    inputs: PyTree  # seeds, hyper and env_params, as host arrays [members, ...]
    prng_impl: str  # JAX's name for the random generator

    def rows_of(self, members: Sequence[int]) -> list[int]:
        """Where the members with these numbers stand in `inputs`."""
        row_of = {member.index: row for row, member in enumerate(self.members)}
        return [row_of[member] for member in members]

    def inputs_of(self, row: int) -> PyTree:
        """One member's seed, `Hyper` and `env_params`."""
        return jax.tree.map(lambda x: x[row], self.inputs)

    def layouts(self) -> dict[str, Layout]:
        """What the inputs and outputs of each policy's network stand for, by the policy's name."""
        return {name: layout_of(team.model) for name, team in self.trainer.teams.items()}

    def init(self, seed: jax.Array, hyper: Hyper, env_params: PyTree) -> TrainState:
        """One member's first state, from its inputs."""
        with jax.default_prng_impl(self.prng_impl):
            return self.trainer.init(jax.random.key(seed), hyper, env_params)


class _Program(NamedTuple):
    """Members share a compiled program if all of this is equal."""

    env: Hashable
    config: Hashable
    hyper_structure: Any


class Trainers:
    """Builds each environment and each `Trainer` once, however many members use it.

    Args:
        prng_impl: JAX's name for the random generator. Without it, JAX's default.
        ranking: The metric that ranks the members, which a simulator on the host must then log.
        strict: As for `Trainer`.
        get_policy: `get_policy(setting, source, member)` loads an opponent or a teacher.
    """

    def __init__(
        self,
        prng_impl: str | None = None,
        ranking: Ranking = Ranking(),  # noqa: B008
        *,
        strict: bool = True,
        get_policy: Callable[..., Any] | None = None,
    ) -> None:
        self._prng_impl = prng_impl or jax.config.jax_default_prng_impl
        self._ranking = ranking
        self._strict = strict
        self._get_policy = get_policy
        self._envs: dict[Hashable, Env] = {}
        self._trainers: dict[_Program, Trainer] = {}

    def group(self, members: Sequence[Member]) -> list[MemberGroup]:
        """Sort `members` into groups.

        Every trainer is built and checked here, so that no mistake shows only after another group
        has trained.
        """
        by_program: dict[_Program, list[Member]] = {}
        for member in members:
            by_program.setdefault(_program_of(member), []).append(member)
        if len(by_program) > MOST_GROUPS:
            raise UsageError(
                f"This sweep needs {len(by_program):,} compilations, and the limit is "
                f"{MOST_GROUPS}. Give fewer values to the settings that shape the program."
            )

        groups = []
        for program, alike in by_program.items():
            first = alike[0]
            if program.env not in self._envs:
                self._envs[program.env] = build_env(first.env, first.env_options, self._ranking)
            if program not in self._trainers:
                self._trainers[program] = self._build_trainer(self._envs[program.env], first.config)
            trainer = self._trainers[program]
            inputs = [_inputs(trainer, member) for member in alike]
            stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *inputs)
            groups.append(MemberGroup(trainer, alike, stacked, self._prng_impl))
        return groups

    def _build_trainer(self, env: Env, config: Config) -> Trainer:
        """A `Trainer` for `config`, with its teachers loaded, and able to load its opponent."""
        if self._get_policy is None:
            return Trainer(env, config, strict=self._strict)
        changes = self._load_teachers(config.given, prefix="")
        if config.policies:
            changes["policies"] = {}
            for number, (name, values) in enumerate(config.policies.items()):
                loaded = self._load_teachers(values, prefix=f"{number}-")
                changes["policies"][name] = {**values, **loaded}
        trainer = Trainer(env, config.replace(**changes), strict=self._strict)
        trainer.opponents.read = partial(self._get_policy, "opponent")
        return trainer

    def _load_teachers(self, given: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        """The setting `extensions`, if `given` has it, with a policy in place of each teacher."""
        assert self._get_policy
        entries = list(parsers.extensions("extensions", given.get("extensions")))
        for number, entry in enumerate(entries):
            is_distillation = isinstance(entry, Mapping) and entry["name"] == "distillation"
            if is_distillation and "teacher" in entry:
                label = f"teacher-{prefix}{number}"
                with blaming("The teacher"):
                    teacher = self._get_policy(label, entry["teacher"], entry.get("member", "best"))
                entries[number] = {**entry, "teacher": teacher}
        return {"extensions": entries} if entries else {}


def build_env(env: Any, options: Mapping[str, Any], ranking: Ranking) -> Env:
    """The `Env` for the settings `env` and `env_options`. It logs the metric of `ranking`."""
    if options and not isinstance(env, str):
        raise UsageError("env_options can't change an environment that is already built.")
    built = make(env, **options) if isinstance(env, str) else adapt(env)
    if isinstance(built, HostAdapter):
        # This is [NAME] for the metrics info/NAME and info/NAME/sum, and [] for the return.
        info_names = re.findall(r"^info/(.+?)(?:/sum)?$", ranking.metric)
        built.numbers.make_room(info_names)  # so that the simulators report those entries of `info`
    return built


def check_sweep(groups: Sequence[MemberGroup]) -> None:
    """Refuse a sweep over a setting that has no effect in any group."""
    for name in groups[0].members[0].swept:
        if not any(_has_effect(name, group) for group in groups):
            raise UsageError(
                f"A sweep over {name} would change nothing: with these settings no policy uses it, "
                "or each has its own value in policies, or schedule or randomize replaces it."
            )


def check_swept_extras(groups: Sequence[MemberGroup], sweep: Mapping[str, Axis]) -> None:
    """Check that each value that a sweep could give a number in `extra` is in its range."""
    for name, axis in sweep.items():
        if isinstance(axis, Range):
            values = [axis.low, axis.high]
        else:
            values = [choice.value for choice in axis]
        for group in groups:
            trainer = group.trainer
            for value in values:
                declared.check_extra(trainer.teams, name, value, trainer.refuse, prefix="sweep.")


def check_extras(groups: Sequence[MemberGroup]) -> None:
    """Refuse a name in `extra` that no group has read. Call it once JAX has traced every group."""
    reads = Reads()
    for group in groups:
        reads.names |= group.trainer.reads.names
    for group in groups:
        reads.refuse_unread(group.trainer.extra_names(group.members[0].hyper))


def _program_of(member: Member) -> _Program:
    return _Program(
        env=(_hashable(member.env), _hashable(member.env_options)),
        config=_hashable(vars(member.config)),
        hyper_structure=jax.tree.structure(member.hyper),
    )


def _hashable(value: object) -> Hashable:
    """A key to look `value` up by. For an array, or a module that holds a list, it is its `id`."""
    if isinstance(value, Mapping):
        return frozenset((name, _hashable(entry)) for name, entry in value.items())
    if type(value) is tuple:
        return tuple(_hashable(entry) for entry in value)
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value


def _inputs(trainer: Trainer, member: Member) -> PyTree:
    """A member's seed, `Hyper` and `env_params`, checked against its trainer."""
    for name, value in spaces.named_parts(member.hyper).items():
        if np.ndim(value) > 0:
            raise settings.invalid(name, value, "one number, or a sweep for several")
    declared.check_hyper(trainer.teams, member.hyper, trainer.refuse)

    envs = trainer.envs
    changes = checked_changes("env_params", envs.default_params, member.env_params)
    env_params = with_parts(envs.default_params, changes)
    if isinstance(envs, RandomizedVectorEnv):
        for name in member.env_params:
            # `check_sweep` has its own message for a parameter that is swept.
            if f"env_params.{name}" not in member.swept and envs.replaces(name):
                trainer.refuse(
                    f"randomize replaces env_params.{name}, which would have no effect. Drop one, "
                    "or for evaluation alone, set eval_env_params."
                )
    if member.env_params:
        _check_action_space(trainer.env, env_params, member)
    return np.uint32(member.seed), member.hyper, env_params


def _check_action_space(env: Env, params: PyTree, member: Member) -> None:
    """Refuse `params` that would give the environment another action space."""
    if hasattr(env, "action_space_for") and env.action_space_for(params) != env.action_space:
        raise UsageError(
            f"env_params {dict(member.env_params)} would change the action space, which is fixed "
            "when the environment is built. Use env_options instead."
        )


def _has_effect(name: str, group: MemberGroup) -> bool:
    """Whether some policy of the group reads the setting with this dotted name."""
    config = group.members[0].config
    hyper = group.members[0].hyper
    teams = group.trainer.teams
    # A list of points replaces the setting, while a function may read it from `hyper`.
    if isinstance(config.schedule.get(name), tuple):
        return False
    if isinstance(config.randomize, Mapping):
        randomized = [f"env_params.{param}" for param in config.randomize]
        if name in randomized:
            return False
    if name.startswith("policies.") and name.count(".") > 1:
        _, policy, setting = name.split(".", 2)
        return teams[policy].reads(setting)

    for policy, team in teams.items():
        own_config = config.policies.get(policy, {})
        own_hyper = settings.dotted(hyper.policies.get(policy, {}))
        has_own_value = name in own_config or name in own_hyper
        if not has_own_value and team.reads(name):
            return True
    return False
