"""The one error that stands for a user's mistake."""

import inspect
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# Other libraries' settings that have no single equivalent.
ADVICE = {
    "policy_kwargs": "Give its entries as settings: net_arch is hidden, activation_fn is "
    "activation, and a features extractor is encoder.",
    "policy": "The network follows from the spaces. To change it, set hidden, encoder or memory.",
    "batch_size": "Set minibatches, which is num_envs × rollout_steps divided by that size.",
    "log_std_init": "Set initial_std, which is its exponential, in half-widths of the Box.",
}


class UsageError(ValueError):
    """A setting, file or environment that can't work. The message says how to fix it."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> UsageError:
    """The error for a name that isn't among `known`, which may map names to their `Setting`."""
    by_lower_case = {option.lower(): option for option in known}
    typed = str(name).lower()
    word = typed.lstrip("-").replace("-", "_").partition(".")[0]
    if word in ADVICE and by_lower_case.keys() & {"minibatches", "--minibatches"}:
        return UsageError(f"Unknown {kind} {name!r}. {ADVICE[word]}")
    for option, declared in known.items() if isinstance(known, dict) else ():
        typed = option if word in getattr(declared, "aliases", ()) else typed
    nearest = get_close_matches(typed, by_lower_case, n=1) or [
        option for option in by_lower_case if len(typed) > 2 and typed in option
    ]
    if nearest:
        return UsageError(f"Unknown {kind} {name!r}. Did you mean {by_lower_case[nearest[0]]!r}?")
    choices = ", ".join(by_lower_case.values())
    fix = f"Choose from: {choices}." if choices else "There are none to choose from."
    return UsageError(f"Unknown {kind} {name!r}. {fix}")


def require_extra(package: str, extra: str, user: str) -> None:
    if find_spec(package) is None:
        raise UsageError(
            f"{user} needs the {extra} extra. "
            f'In a clone of purejaxppo, run: pip install ".[{extra}]"'
        )


@contextmanager
def blaming(owner: str) -> Iterator[None]:
    """Around a user's code: whatever it raises names `owner`, and the user's own line."""
    try:
        yield
    except Exception as error:
        not_theirs = *map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(__file__).parents[1])
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [each for each in frames if not each.filename.startswith(not_theirs)]
        place = f", at {theirs[-1].filename}:{theirs[-1].lineno}" if theirs else ""
        if isinstance(error, UsageError):
            raise UsageError(f"{owner}{place * owner.endswith('.py')}: {error}") from error
        cause = next(iter(str(error).strip().splitlines()), "")
        raise UsageError(f"{owner} failed{place}: {type(error).__name__}: {cause}") from error


def place_of(function: Any) -> str:
    """A function's name, with the file and line where it returns."""
    function = inspect.unwrap(getattr(function, "func", function))  # a partial has a `func`
    if not (code := getattr(function, "__code__", None)):
        return repr(function)
    last = max(line for *_, line in code.co_lines() if line)
    return f"{function.__name__}, at {code.co_filename}:{last},"
