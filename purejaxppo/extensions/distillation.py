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
    """Teaches the policy to act as a trained teacher would, in the states that the policy visits.

        loss = −distillation_coef · log π(a | s),   where the teacher samples a

    That is the cross-entropy from the teacher to the student. `extra.distillation_coef` is usually
    scheduled down to 0. Only the teacher's action is needed, so the two networks may differ in any
    way. The teacher gets the present observation, without the student's `obs_noise` and `history`.

    Args:
        teacher: A run's folder, a policy's file, or a `Policy`, for the same actions.
        member: The run's member to learn from.
        reads: Where the teacher's parts are in this run's observation. With `{"hidden": "critic"}`,
            its part `hidden` is the one called `critic` here. A part that isn't listed has the
            same name in both. A dotted name, such as `"critic.payload"`, reaches into a Dict. For
            a teacher whose observation is no Dict, give one name in place of the dict.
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
        self.teacher = teacher
        self.reads = reads
        names = reads.values() if isinstance(reads, Mapping) else [reads]
        if reads is not None and not all(isinstance(name, str) for name in names):
            raise pj.UsageError(
                f'reads must be a table of names, such as {{hidden = "critic"}}, not {reads!r}.'
            )
        if isinstance(teacher, str | os.PathLike):
            if Path(teacher).expanduser().is_file():
                self.teacher = pj.load_policy(teacher)
            else:
                self.teacher = pj.load(teacher).policy(member)

    def init(self, key: jax.Array, spaces: Spaces) -> dict[str, Any]:
        """Check that the teacher fits this run. The state holds it, and its memory in each row."""
        teacher = self.teacher
        if not isinstance(teacher, pj.Policy):  # a run of several policies gives them by name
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
        """Ask the teacher for its action at each step, and keep those for `loss`."""
        teacher = state["teacher"]

        def teacher_step(carry: Any, step: tuple[Any, jax.Array, jax.Array]) -> tuple[Any, Any]:
            obs, first, key = step
            carry = jax.tree.map(lambda x: jnp.where(first, jnp.zeros_like(x), x), carry)
            action, carry = teacher.act(self._for_teacher(teacher, obs), carry, key)
            return carry, action

        obs = rollout.noiseless_obs
        if obs is None:  # the run has no noise
            obs = context.newest_obs(rollout.obs)
        keys = jax.random.split(context.key, rollout.first.shape)
        step_all_rows = jax.vmap(teacher_step)
        carry, actions = jax.lax.scan(step_all_rows, state["rows"], (obs, rollout.first, keys))
        return state | {"rows": carry}, rollout.replace(extra={"teacher": actions}), {}

    def loss(
        self, state: Any, outputs: Outputs, minibatch: Minibatch, context: Context
    ) -> tuple[Any, ...]:
        """The weighted cross-entropy of each sample, [samples]."""
        cross_entropy = -outputs.distribution.log_prob(minibatch.extra["teacher"])
        weight = context.hyper.extra["distillation_coef"]
        return weight * cross_entropy, {"distillation/cross_entropy": cross_entropy}

    def _student_names(self, teacher_space: gymnasium.Space) -> dict[str, str]:
        """Map each part that the teacher reads to its name in this run's observation.

        The name "" stands for a whole observation.
        """
        if not isinstance(teacher_space, gymnasium.spaces.Dict):
            if isinstance(self.reads, Mapping):
                raise pj.UsageError(
                    "the teacher's observation is no Dict, so give one name, as in "
                    'reads = "critic".'
                )
            return {"": self.reads or ""}

        student_names = {name: name for name in teacher_space if name != "critic"}
        if isinstance(self.reads, str):
            raise pj.UsageError(
                f"reads must be a table by the teacher's parts, {list(student_names)}."
            )
        for name, student_name in (self.reads or {}).items():
            if name not in student_names:
                raise pj.UsageError(
                    f"reads names {name!r}, but the teacher acts on the parts "
                    f"{list(student_names)}."
                )
            student_names[name] = student_name
        return student_names

    def _for_teacher(self, teacher: pj.Policy, obs: Any) -> Any:
        """Rearrange this run's observation into the one that the teacher expects."""
        parts = _named_parts(obs)
        student_names = self._student_names(teacher.observation_space)
        if "" in student_names:
            return parts[student_names[""]]
        return {name: parts[student_name] for name, student_name in student_names.items()}

    def _check_parts(self, teacher_space: gymnasium.Space, student_space: gymnasium.Space) -> None:
        """Refuse a run that lacks a part that the teacher reads, or has it in another shape."""
        teacher_parts = _named_parts(teacher_space)
        student_parts = _named_parts(student_space)
        student_names = self._student_names(teacher_space)
        if "action_mask" in student_parts and "action_mask" not in student_names:
            raise pj.UsageError("the teacher reads no action_mask, so it may choose illegally.")
        for teacher_name, student_name in student_names.items():
            # The empty name stands for the whole observation.
            wanted = f"part {teacher_name!r}" if teacher_name else "observation"
            found = f"part {student_name!r}" if student_name else "observation"
            if student_name not in student_parts:
                names = [other for other in student_parts if other]
                raise pj.UsageError(
                    f"the teacher reads its {wanted} from this run's {found}, but the parts here "
                    f"are {names}. Name the right one in reads."
                )
            teacher_part = teacher_parts[teacher_name]
            student_part = student_parts[student_name]
            if not _fits(teacher_part, student_part):
                raise pj.UsageError(
                    f"the teacher's {wanted} is {teacher_part}, but this run's {found} is "
                    f"{student_part}. Name one that fits in reads."
                )


def _named_parts(obs: Any) -> dict[str, Any]:
    """The parts of an observation or its space by dotted name. The empty name is the whole."""
    if not isinstance(obs, Mapping):
        # A teacher whose adapter put more parts beside this array knows it as "observed".
        return {"": obs, "observed": obs}
    parts: dict[str, Any] = {"": obs}
    waiting = list(obs.items())
    while waiting:
        name, part = waiting.pop(0)
        parts[name] = part
        if isinstance(part, Mapping):
            waiting += [(f"{name}.{key}", inner) for key, inner in part.items()]
    return parts


def _fits(teacher: Any, student: Any) -> bool:
    """Whether the teacher's space and the student's are the same, apart from a Box's bounds."""
    if isinstance(teacher, gymnasium.spaces.Box):
        return isinstance(student, gymnasium.spaces.Box) and teacher.shape == student.shape
    if isinstance(teacher, gymnasium.spaces.Dict) and isinstance(student, gymnasium.spaces.Dict):
        if set(teacher) != set(student):
            return False
        return all(_fits(teacher[name], student[name]) for name in teacher)
    if isinstance(teacher, gymnasium.spaces.Tuple) and isinstance(student, gymnasium.spaces.Tuple):
        if len(teacher) != len(student):
            return False
        return all(_fits(teacher[i], student[i]) for i in range(len(teacher)))
    return bool(teacher == student)
