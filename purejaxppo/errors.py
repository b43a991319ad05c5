"""The one error that stands for a user's mistake."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(ValueError):
    """A setting, file or environment that can't work. The message says how to fix it."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> UsageError:
    """The error for a name that isn't among `known`, offering the nearest one."""
    by_lower_case = {option.lower(): option for option in known}
    typed = str(name).lower()
    nearest = get_close_matches(typed, by_lower_case, n=1) or [
        option for option in by_lower_case if len(typed) > 2 and typed in option
    ]
    if nearest:
        return UsageError(f"Unknown {kind} {name!r}. Did you mean {by_lower_case[nearest[0]]!r}?")
    choices = ", ".join(by_lower_case.values())
    fix = f"Choose from: {choices}." if choices else "There are none to choose from."
    return UsageError(f"Unknown {kind} {name!r}. {fix}")
