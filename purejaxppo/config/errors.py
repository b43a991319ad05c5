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
    """The error for a name that isn't among `known`. It suggests the nearest, or lists them all.

    Args:
        kind: What was named, as in "Unknown `kind` 'x'".
        name: What the user wrote.
        known: The valid names. If it is a dict of `Setting`s, their aliases are recognised too.
    """
    by_lower_case = {option.lower(): option for option in known}
    typed = str(name).lower()
    as_setting = typed.lstrip("-").replace("-", "_").partition(".")[0]
    # The advice is in terms of minibatches and the like, so it is given only where they exist.
    has_minibatches = "minibatches" in by_lower_case or "--minibatches" in by_lower_case
    if as_setting in ADVICE and has_minibatches:
        return UsageError(f"Unknown {kind} {name!r}. {ADVICE[as_setting]}")

    if isinstance(known, dict):
        for option, declaration in known.items():
            if as_setting in getattr(declaration, "aliases", ()):
                typed = option
    nearest = get_close_matches(typed, by_lower_case, n=1)
    if not nearest and len(typed) > 2:
        nearest = [option for option in by_lower_case if typed in option]
    if nearest:
        return UsageError(f"Unknown {kind} {name!r}. Did you mean {by_lower_case[nearest[0]]!r}?")

    choices = ", ".join(by_lower_case.values())
    fix = f"Choose from: {choices}." if choices else "There are none to choose from."
    return UsageError(f"Unknown {kind} {name!r}. {fix}")


def require_extra(package: str, extra: str, user: str) -> None:
    """If `package` isn't installed, say that the feature `user` needs our optional `extra`."""
    if find_spec(package) is None:
        raise UsageError(
            f"{user} needs the {extra} extra. "
            f'In a clone of purejaxppo, run: pip install ".[{extra}]"'
        )


@contextmanager
def blaming(owner: str) -> Iterator[None]:
    """Turn any error of the user's code within into a `UsageError` that names `owner` and the line.

    Args:
        owner: What is being called, such as "RND.loss" or "mine.py".
    """
    try:
        yield
    except UsageError as error:
        # The message explains itself. A whole file is too vague a place, so that gets the line too.
        place = _users_line(error) if owner.endswith(".py") else ""
        raise UsageError(f"{owner}{place}: {error}") from error
    except Exception as error:
        lines = str(error).strip().splitlines()
        cause = lines[0] if lines else ""
        place = _users_line(error)
        raise UsageError(f"{owner} failed{place}: {type(error).__name__}: {cause}") from error


def place_of(function: Any) -> str:
    """A function's name for a message, with its file and its last line, where it returns."""
    function = inspect.unwrap(getattr(function, "func", function))  # a partial has a `func`
    code = getattr(function, "__code__", None)
    if code is None:
        return repr(function)
    last_line = max(line for _, _, line in code.co_lines() if line)
    return f"{function.__name__}, at {code.co_filename}:{last_line},"


def _users_line(error: Exception) -> str:
    """The traceback's innermost line that is in no library, as ", at FILE:LINE", or else ""."""
    this_package = str(Path(__file__).parents[1])
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), this_package)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(libraries):
            return f", at {frame.filename}:{frame.lineno}"
    return ""
