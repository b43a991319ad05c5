"""What `run.debug()` returns: where a NaN or an infinity came from, and how to repeat it.

A *bad* number is a NaN or an infinity. A bad call is a call of the environment that gave one.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from purejaxppo.debugging.origin import Line, Origin, find_origins
from purejaxppo.debugging.search import BadCall
from purejaxppo.environments.spaces import named_parts
from purejaxppo.environments.vector import JaxVectorEnv
from purejaxppo.trainer.guards import LARGEST_REWARD


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Where a run's first NaN or infinity came from. Print it to read the explanation.

    `env.step(*arguments)`, or `env.reset(*arguments)`, makes the same call without `jit`, so
    `print` and a debugger work in it.

    Attributes:
        text: The explanation.
        source: `"step"` or `"reset"` of the environment, `"extension"` or `"update"`. It is None
            if there was no such number, or if its source can't be told.
        member: The member that met it.
        field: The part of the environment's result that wasn't finite, such as `obs.speed`.
        file: The file of the line that made it.
        line: The number of that line.
        env: The environment, or None if the number didn't come from it.
        arguments: `(key, state, action, params)` of `step`, or `(key, params)` of `reset`.
    """

    text: str
    source: str | None = None
    member: int | None = None
    field: str | None = None
    file: str | None = None
    line: int | None = None
    env: Any = None
    arguments: tuple[Any, ...] = ()

    def __repr__(self) -> str:
        return self.text


def diagnose(envs: JaxVectorEnv, call: BadCall, member: int, when: str) -> Diagnosis:
    """Play a bad call again, one operation at a time, and explain what went wrong in it.

    Args:
        envs: The environments in which it happened.
        call: The call of `step` or `reset` that gave the number.
        member: The member that made the call.
        when: The first words of the text, such as "Member 0, iteration 7".
    """

    def play(arguments: dict[str, Any]) -> dict[str, Any]:
        return envs.call_one_copy(call.method, arguments)

    results, origins = find_origins(play, call.arguments)
    arguments = envs.as_users_see(call.arguments)
    inputs = {
        "state": arguments.get("state"),
        "action": arguments.get("actions"),
        "params": arguments["params"],
    }
    value = named_parts(results)[call.field]
    sentences = [
        f"{when}: the environment's {call.method} gave {call.field} = {_array_as_text(value)}."
    ]

    line = None
    if call.field in origins:
        origin = origins[call.field]
        line = _users_line(origin)
        sentences += _describe_origin(origin, line)
    else:
        sentences.append(_explain_without_origin(np.asarray(value), inputs))
    if call.method == "step":
        sentences.append(f"The action was {_parts_as_text(arguments['actions'])}.")

    names = ("key", "state", "actions", "params") if call.method == "step" else ("key", "params")
    return Diagnosis(
        text="\n".join(sentences),
        source=call.method,
        member=member,
        field=call.field,
        file=line.file if line else None,
        line=line.number if line else None,
        env=envs.env,
        arguments=tuple(arguments[name] for name in names),
    )


def _users_line(origin: Origin) -> Line | None:
    """The innermost line that isn't in an installed library, or failing that, the innermost."""
    for line in origin.lines:
        if not line.is_installed:
            return line
    return origin.lines[0] if origin.lines else None


def _describe_origin(origin: Origin, line: Line | None) -> list[str]:
    """Lines of text that name the operation that made a bad number, and quote its source `line`."""
    inputs = ", ".join(_array_as_text(value) for value in origin.inputs)
    sentence = f"It was made by {origin.operation}({inputs})"
    if origin.passes:
        passes = " within ".join(f"pass {count + 1} of a loop" for count in origin.passes[::-1])
        sentence += f", in {passes}"
    if line is None:
        return [f"{sentence}."]
    sentences = [f"{sentence}, here:", *_as_traceback_lines(line)]
    if line != origin.lines[0]:
        sentences += [
            "That line calls a library, in which it is here:",
            *_as_traceback_lines(origin.lines[0]),
        ]
    return sentences


def _explain_without_origin(value: np.ndarray, inputs: dict[str, Any]) -> str:
    """The explanation for a bad `value` that no operation of the call has made."""
    if np.isfinite(value).all():
        if np.abs(value).max() >= LARGEST_REWARD:
            return f"A reward must be below {LARGEST_REWARD:g}, so that its square fits in float32."
        return "Played alone, the call gives finite numbers, so the fault depends on rounding."
    for name, array in named_parts(inputs).items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            return (
                f"No operation in this call made it. It was given {name} = {_array_as_text(array)}."
            )
    return "No operation made it, so it is a constant in the environment's code or data."


def _as_traceback_lines(line: Line) -> list[str]:
    """The line in the format of Python's tracebacks, which editors can follow."""
    return [f'  File "{line.file}", line {line.number}, in {line.function}', f"    {line.code}"]


def _parts_as_text(tree: Any) -> str:
    """A pytree on one line, such as "left = 0.5, right = 1.". A lone array gets no name."""
    parts = named_parts(tree)
    if list(parts) == [""]:
        return _array_as_text(parts[""])
    return ", ".join(f"{name} = {_array_as_text(array)}" for name, array in parts.items())


def _array_as_text(array: Any) -> str:
    text = np.array2string(np.asarray(array), precision=4, threshold=12, separator=", ")
    return " ".join(text.split())
