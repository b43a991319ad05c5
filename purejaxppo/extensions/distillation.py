"""Kickstarting from a teacher (Schmitt et al. 2018, arXiv:1803.03835).

The teacher may see more than its student, as in Chen et al. 2019, arXiv:1912.12294.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import gymnasium
import jax
import jax.numpy as jnp

import purejaxppo as pj
from purejaxppo import core
from purejaxppo.core import Context, Minibatch, Outputs, Spaces


class Distillation:
    """Adds the cross-entropy from a teacher's actions to the student's, on the student's states.

    `extra.distillation_coef` is its weight, which is usually scheduled down to 0. It is
    estimated from an action that the teacher samples, so their networks may differ in any way.
    The teacher gets the present observation, without the student's `obs_noise` and `history`.

    Args:
        teacher: A run's folder, a policy's file, or a `Policy`, for the same actions.
        member: The run's member to learn from.
        reads: Where the teacher's parts are in this run's observation. With `{"hidden": "critic"}`,
            its part `hidden` is the one called `critic` here. A part that isn't listed has the
            same name in both. A dotted name, such as `"critic.payload"`, reaches into a Dict. For
            a teacher whose observation is no Dict, give one name in place of the table.
    """

    EXTRA: ClassVar = {
        "distillation_coef": core.hyperparameter(
            1.0, core.non_negative, "Weight of the cross-entropy."
        ),
    }
    READS_NOISELESS_OBS = True

    def __init__(
        self, teacher: Any, member: int | str = "best", reads: Mapping[str, str] | str | None = None
    ) -> None:
        self.teacher, self.reads = teacher, reads
        names = reads.values() if isinstance(reads, Mapping) else [reads]
        if reads is not None and not all(isinstance(name, str) for name in names):
            raise pj.UsageError(
                f'reads must be a table of names, such as {{hidden = "critic"}}, not {reads!r}.'
            )
        if isinstance(teacher, str | os.PathLike):
            is_file = Path(teacher).expanduser().is_file()
            self.teacher = pj.load_policy(teacher) if is_file else pj.load(teacher).policy(member)

    def init(self, key: jax.Array, spaces: Spaces) -> dict[str, Any]:
        teacher = self.teacher
        if not isinstance(teacher, pj.Policy):
            teacher = teacher[spaces.policy]
        if not _fits(teacher.action_space, spaces.action):
            raise pj.UsageError(
                f"the teacher doesn't act in {spaces.action}, but in {teacher.action_space}."
            )
        self._check_parts(teacher.observation_space, spaces.observation)
        example = self._for_teacher(teacher, spaces.observation.sample())
        _, carry = jax.eval_shape(teacher.act, example)
        return {"teacher": teacher, "rows": jax.tree.map(jnp.zeros_like, carry)}

    def on_rollout(self, state: Any, rollout: pj.Rollout, context: Context) -> tuple[Any, ...]:
        teacher = state["teacher"]

        def advise(carry: Any, step: tuple[Any, jax.Array, jax.Array]) -> tuple[Any, Any]:
            obs, first, key = step
            carry = jax.tree.map(lambda x: jnp.where(first, jnp.zeros_like(x), x), carry)
            action, carry = teacher.act(self._for_teacher(teacher, obs), carry, key)
            return carry, action

        obs = rollout.noiseless_obs
        if obs is None:  # the run has no noise
            obs = context.newest_obs(rollout.obs)
        keys = jax.random.split(context.key, rollout.first.shape)
        carry, actions = jax.lax.scan(jax.vmap(advise), state["rows"], (obs, rollout.first, keys))
        return state | {"rows": carry}, rollout.replace(extra={"teacher": actions}), {}

    def loss(
        self, state: Any, outputs: Outputs, minibatch: Minibatch, context: Context
    ) -> tuple[Any, ...]:
        cross_entropy = -outputs.distribution.log_prob(minibatch.extra["teacher"])
        weight = context.hyper.extra["distillation_coef"]
        return weight * cross_entropy, {"distillation/cross_entropy": cross_entropy}

    def _sources(self, teacher_space: gymnasium.Space) -> dict[str, str]:
        """For each part that the teacher acts on, its name here. "" is a whole observation."""
        if not isinstance(teacher_space, gymnasium.spaces.Dict):
            if isinstance(self.reads, Mapping):
                raise pj.UsageError(
                    "the teacher's observation is no Dict, so give one name, as in "
                    'reads = "critic".'
                )
            return {"": self.reads or ""}

        sources = {name: name for name in teacher_space if name != "critic"}
        if isinstance(self.reads, str):
            raise pj.UsageError(f"reads must be a table by the teacher's parts, {list(sources)}.")
        for name, source in (self.reads or {}).items():
            if name not in sources:
                raise pj.UsageError(
                    f"reads names {name!r}, but the teacher acts on the parts {list(sources)}."
                )
            sources[name] = source
        return sources

    def _for_teacher(self, teacher: pj.Policy, obs: Any) -> Any:
        parts = _named_parts(obs)
        sources = self._sources(teacher.observation_space)
        if "" in sources:
            return parts[sources[""]]
        return {name: parts[source] for name, source in sources.items()}

    def _check_parts(self, teacher_space: gymnasium.Space, own_space: gymnasium.Space) -> None:
        theirs, own = _named_parts(teacher_space), _named_parts(own_space)
        sources = self._sources(teacher_space)
        if "action_mask" in own and "action_mask" not in sources:
            raise pj.UsageError("the teacher reads no action_mask, so it may choose illegally.")
        for name, source in sources.items():
            wanted = f"part {name!r}" if name else "observation"
            found = f"part {source!r}" if source else "observation"
            if source not in own:
                raise pj.UsageError(
                    f"the teacher reads its {wanted} from this run's {found}, but the parts here "
                    f"are {[x for x in own if x]}. Name the right one in reads."
                )
            if not _fits(theirs[name], own[source]):
                raise pj.UsageError(
                    f"the teacher's {wanted} is {theirs[name]}, but this run's {found} is "
                    f"{own[source]}. Name one that fits in reads."
                )


def _named_parts(obs: Any) -> dict[str, Any]:
    """An observation or its space under "", and all within its Dicts under their dotted names."""
    if not isinstance(obs, Mapping):
        return {"": obs, "observed": obs}  # its name where an adapter puts more beside it
    parts: dict[str, Any] = {"": obs}
    waiting = list(obs.items())
    while waiting:
        name, part = waiting.pop(0)
        parts[name] = part
        if isinstance(part, Mapping):
            waiting += [(f"{name}.{key}", inner) for key, inner in part.items()]
    return parts


def _fits(theirs: Any, own: Any) -> bool:
    """Whether two spaces are the same, but for the bounds of their Boxes."""
    if isinstance(theirs, gymnasium.spaces.Box):
        return isinstance(own, gymnasium.spaces.Box) and theirs.shape == own.shape
    if isinstance(theirs, gymnasium.spaces.Dict) and isinstance(own, gymnasium.spaces.Dict):
        return set(theirs) == set(own) and all(_fits(theirs[key], own[key]) for key in theirs)
    if isinstance(theirs, gymnasium.spaces.Tuple) and isinstance(own, gymnasium.spaces.Tuple):
        return len(theirs) == len(own) and all(map(_fits, theirs, own))
    return bool(theirs == own)
