"""`purejaxppo debug`: what a run knows of its first NaN or infinity, and playing that again."""

from collections.abc import Iterator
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
from purejaxppo.runs.warnings import Event, logged_events
from purejaxppo.trainer.evaluation import Player, Scores

_CANT_REPLAY = (
    "A simulator on the host, or a game in turns, can't be played again from one of its steps. "
    "Check the numbers in its own step."
)


def debug(directory: RunDirectory, saved: SavedMembers, member: int | None) -> Diagnosis:
    """Explain the earliest such number of `member`, or without one, of the whole run."""
    members = range(directory.size) if member is None else [member]
    events = [x for x in logged_events(directory) if x.member in members and x.is_nonfinite]
    with jax.default_prng_impl(directory.prng_impl):
        if events:
            # Within an iteration, the rollout comes before the update.
            first = min(events, key=lambda x: (x.iteration, x.metric == "discarded", x.member))
            if first.metric == "discarded":
                return _of_update(directory, first)
            return _of_rollout(directory, saved, first)
        for number in members:
            if directory.outcome(number).get("eval_nonfinite_share"):
                return _of_evaluation(directory, saved, number)
    who = "This run" if member is None else f"Member {member}"
    return Diagnosis(f"{who} has met no NaN or infinity, in training or in its main evaluation.")


def _of_update(directory: RunDirectory, event: Event) -> Diagnosis:
    text = (
        f"{_who(directory, event.member)}, iteration {event.iteration}: the update made a NaN or "
        "an infinity, and was skipped. Until then, the environment had given only finite numbers."
    )
    if names := list(_nonfinite_metrics(directory, event)):
        text += f"\nThese metrics weren't finite there: {', '.join(names)}."
    text += (
        "\nLower lr, and look for huge observations or rewards. If the loss or the network is your "
        "own, look for a log, a square root or a division at 0, whose gradient isn't finite."
    )
    return Diagnosis(text, "update", event.member)


def _nonfinite_metrics(directory: RunDirectory, event: Event) -> Iterator[str]:
    table = directory.metric_files.read()
    assert table is not None
    row = np.flatnonzero(table["member"].to_numpy() == event.member)[event.iteration]
    for name, value in table.slice(row, 1).to_pylist()[0].items():
        # These have no value in an iteration without an ended episode, or without an evaluation.
        may_be_missing = any(x in name for x in ("episode_", "info/", "eval_"))
        if isinstance(value, float) and not np.isfinite(value) and not may_be_missing:
            yield name


def _of_rollout(directory: RunDirectory, saved: SavedMembers, event: Event) -> Diagnosis:
    member, kept = event.member, directory.bad_calls.description(event.member)
    when = f"{_who(directory, member)}, iteration {event.iteration}"
    trainer = saved.trainer(member)
    if kept is not None and kept["method"] is not None:
        when = f"{_who(directory, member)}, iteration {kept['iteration']}"
        call = BadCall(kept["method"], kept["field"], {})
        return _played_again(
            trainer.envs, call, directory.bad_calls.arguments(member), member, when
        )

    text = f"{when}: a step was lost to a NaN or an infinity.\n"
    own = directory.settings_of(member)
    if not can_replay(trainer.envs):
        return Diagnosis(text + _CANT_REPLAY, member=member)
    if kept is None:
        seed = directory.labels["seed"][member]
        advice = (
            f"The run hasn't kept that step. Train seed {seed} again by itself, and debug that."
        )
        return Diagnosis(text + advice, member=member)
    if own.get("extensions") or own.get("postprocess") or own.get("policies"):
        cause = "Played again, the environment gave none. So an extension or postprocess made it."
        return Diagnosis(text + cause, "extension", member)
    return Diagnosis(
        text + "Played again, it was finite, so it depends on rounding.", member=member
    )


def _of_evaluation(directory: RunDirectory, saved: SavedMembers, member: int) -> Diagnosis:
    when = f"{_who(directory, member)}, evaluation"
    trainer, state, _ = saved.state(member, best=False)
    evaluation = saved.evaluation(member)
    text = f"{when}: an episode gave a NaN or an infinity.\n"
    if not can_replay(evaluation.envs):
        return Diagnosis(text + _CANT_REPLAY, member=member)
    params, key = evaluation.params(state), evaluation_key(state, np.uint32(0))

    def play(envs: VectorEnv) -> Scores:
        player = Player(envs, trainer.teams, evaluation.greedy)
        return player.scores(state.learners, params, key, evaluation.episodes, evaluation.max_steps)

    call = search_evaluation(evaluation.envs, play, params)
    if call is None:
        return Diagnosis(text + "Played again, the environment gave none.", member=member)
    return _played_again(evaluation.envs, call, named_parts(call.arguments), member, when)


def _played_again(
    envs: VectorEnv, call: BadCall, arrays: dict[str, Any], member: int, when: str
) -> Diagnosis:
    """`arrays` are the call's arguments, as plain arrays by their dotted names."""
    assert isinstance(envs, JaxVectorEnv)
    key, actions, params = envs.argument_types()
    types = {"key": key, "params": params}
    if call.method == "step":
        types |= {"state": envs.state_types, "actions": actions}
    if missing := sorted(named_parts(types).keys() - arrays.keys()):
        raise UsageError(
            f"The environment now takes {missing[0]}, which the kept step doesn't have."
        )
    plain = jax.tree.unflatten(jax.tree.structure(types), [arrays[x] for x in named_parts(types)])
    return diagnose(envs, call._replace(arguments=with_types(plain, types)), member, when)


def _who(directory: RunDirectory, member: int) -> str:
    return f"Member {member} (seed {directory.labels['seed'][member]})"
