"""`purejaxppo debug`: finding a run's first NaN or infinity, and playing that step again."""

from typing import Any

import jax
import numpy as np

from purejaxppo.config import UsageError
from purejaxppo.debugging.diagnosis import Diagnosis, diagnose
from purejaxppo.debugging.search import BadCall, can_replay, search_evaluation
from purejaxppo.environments.spaces import named_parts
from purejaxppo.environments.vector import JaxVectorEnv, VectorEnv
from purejaxppo.kernels.keys import with_types
from purejaxppo.runner.evaluation import evaluation_key
from purejaxppo.runner.saved import SavedMembers
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.runs.warnings import Problem, logged_problems
from purejaxppo.trainer.evaluation import Player, Scores

_CANT_REPLAY = (
    "A simulator on the host, or a game in turns, can't be played again from one of its steps. "
    "Check the numbers in its own step."
)


def debug(directory: RunDirectory, saved: SavedMembers, member: int | None) -> Diagnosis:
    """Explain the earliest NaN or infinity of one `member`, or with None, of the whole run.

    Training is searched first, and then the main evaluation.
    """
    members = range(directory.size) if member is None else [member]
    problems = []
    for problem in logged_problems(directory):
        if problem.member in members and problem.is_nonfinite:
            problems.append(problem)

    with jax.default_prng_impl(directory.prng_impl):
        if problems:
            first = min(problems, key=_order_in_time)
            if first.metric == "discarded":
                return _diagnose_update(directory, first)
            return _diagnose_rollout(directory, saved, first)
        for candidate in members:
            if directory.outcome(candidate).get("eval_nonfinite_share"):
                return _diagnose_evaluation(directory, saved, candidate)
    who = "This run" if member is None else f"Member {member}"
    return Diagnosis(f"{who} has met no NaN or infinity, in training or in its main evaluation.")


def _order_in_time(problem: Problem) -> tuple[int, bool, int]:
    """A key that sorts problems by time. Within an iteration, the rollout precedes the update."""
    is_in_update = problem.metric == "discarded"
    return problem.iteration, is_in_update, problem.member


def _diagnose_update(directory: RunDirectory, problem: Problem) -> Diagnosis:
    """Explain an update that was skipped because it made a NaN or an infinity."""
    text = (
        f"{_member_name(directory, problem.member)}, iteration {problem.iteration}: the update "
        "made a NaN or an infinity, and was skipped. Until then, the environment had given only "
        "finite numbers."
    )
    names = _nonfinite_metrics(directory, problem)
    if names:
        text += f"\nThese metrics weren't finite there: {', '.join(names)}."
    text += (
        "\nLower lr, and look for huge observations or rewards. If the loss or the network is your "
        "own, look for a log, a square root or a division at 0, whose gradient isn't finite."
    )
    return Diagnosis(text, "update", problem.member)


def _nonfinite_metrics(directory: RunDirectory, problem: Problem) -> list[str]:
    """The names of the metrics that weren't finite in the problem's iteration."""
    table = directory.metric_files.read()
    assert table is not None
    rows_of_member = np.flatnonzero(table["member"].to_numpy() == problem.member)
    [row] = table.slice(rows_of_member[problem.iteration], 1).to_pylist()
    names = []
    for name, value in row.items():
        # These are NaN in any iteration in which no episode ended, or which had no evaluation.
        may_be_missing = "episode_" in name or "info/" in name or "eval_" in name
        if isinstance(value, float) and not np.isfinite(value) and not may_be_missing:
            names.append(name)
    return names


def _diagnose_rollout(directory: RunDirectory, saved: SavedMembers, problem: Problem) -> Diagnosis:
    """Explain a NaN or an infinity in a rollout, by repeating the environment's call if saved."""
    member = problem.member
    stored_call = directory.bad_calls.description(member)
    who = _member_name(directory, member)
    trainer = saved.trainer(member)
    if stored_call is not None and stored_call["method"] is not None:
        when = f"{who}, iteration {stored_call['iteration']}"
        call = BadCall(stored_call["method"], stored_call["field"], {})
        return _replay_call(trainer.envs, call, directory.bad_calls.arguments(member), member, when)

    text = f"{who}, iteration {problem.iteration}: a step was lost to a NaN or an infinity.\n"
    if not can_replay(trainer.envs):
        return Diagnosis(text + _CANT_REPLAY, member=member)
    if stored_call is None:
        seed = directory.labels["seed"][member]
        text += f"The run hasn't kept that step. Train seed {seed} again by itself, and debug that."
        return Diagnosis(text, member=member)
    settings = directory.settings_of(member)
    if settings.get("extensions") or settings.get("postprocess") or settings.get("policies"):
        text += "Played again, the environment gave none. So an extension or postprocess made it."
        return Diagnosis(text, "extension", member)
    text += "Played again, it was finite, so it depends on rounding."
    return Diagnosis(text, member=member)


def _diagnose_evaluation(directory: RunDirectory, saved: SavedMembers, member: int) -> Diagnosis:
    """Play the member's evaluation again, and explain its first call that wasn't finite."""
    when = f"{_member_name(directory, member)}, evaluation"
    trainer, state, _ = saved.state(member, best=False)
    evaluation = saved.evaluation(member)
    text = f"{when}: an episode gave a NaN or an infinity.\n"
    if not can_replay(evaluation.envs):
        return Diagnosis(text + _CANT_REPLAY, member=member)
    params = evaluation.params(state)
    key = evaluation_key(state, np.uint32(0))

    def play(envs: VectorEnv) -> Scores:
        player = Player(envs, trainer.teams, evaluation.greedy)
        return player.scores(state.learners, params, key, evaluation.episodes, evaluation.max_steps)

    call = search_evaluation(evaluation.envs, play, params)
    if call is None:
        return Diagnosis(text + "Played again, the environment gave none.", member=member)
    return _replay_call(evaluation.envs, call, named_parts(call.arguments), member, when)


def _replay_call(
    envs: VectorEnv, call: BadCall, arrays: dict[str, Any], member: int, when: str
) -> Diagnosis:
    """Repeat one call of the environment's reset or step, to find the line that made the NaN.

    `arrays` are the call's arguments by their dotted names. `when` names the member and the moment,
    for the message.
    """
    assert isinstance(envs, JaxVectorEnv)
    key_type, action_types, param_types = envs.argument_types()
    types = {"key": key_type, "params": param_types}
    if call.method == "step":
        types |= {"state": envs.state_types, "actions": action_types}
    names = named_parts(types).keys()
    missing = sorted(names - arrays.keys())
    if missing:
        raise UsageError(
            f"The environment now takes {missing[0]}, which the kept step doesn't have."
        )
    arguments = jax.tree.unflatten(jax.tree.structure(types), [arrays[name] for name in names])
    return diagnose(envs, call._replace(arguments=with_types(arguments, types)), member, when)


def _member_name(directory: RunDirectory, member: int) -> str:
    return f"Member {member} (seed {directory.labels['seed'][member]})"
