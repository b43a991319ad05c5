"""The option `eval_sets`, and the names of an evaluation's columns."""

import re
from typing import Any

from purejaxppo.config import settings as kind
from purejaxppo.config.errors import UsageError, unknown_name
from purejaxppo.config.settings import Table

# `eval_info/X` is the main evaluation's, so no set may be called so.
SET_NAME = r"(?!info(?:/|$))\w[\w-]*"
SET_FIELDS = ("env", "env_options", "env_params")
# Of an evaluation's episodes: those that its limit on steps stopped, and those that gave NaN,
# which leave it without a score. A summary has them only where they aren't 0.
SHARES = ("cut_share", "nonfinite_share")


def eval_column(eval_set: str, name: str) -> str:
    """For a `name` such as `return` or `info/X`. The main evaluation is the set ""."""
    return f"eval_{eval_set}/{name}" if eval_set else f"eval_{name}"


def is_score(column: str) -> bool:
    """Of any evaluation, also where an agent's name or `best_` comes before it."""
    return bool(re.search(f"eval_({SET_NAME}/)?(return$|info/)", column))


def is_share(column: str) -> bool:
    return bool(re.fullmatch(f"eval_({SET_NAME}/)?({'|'.join(SHARES)})", column))


def params_by_dotted_name(name: str, value: Any) -> Table:
    numbers = kind.dotted(kind.table(name, value)).items()
    return kind.freeze({key: x.tolist() if hasattr(x, "tolist") else x for key, x in numbers})


def eval_sets(name: str, value: Any) -> Table:
    """A set that is "none" is left out, so that a flag can drop one of a file's."""
    given = kind.table(name, value).items()
    return Table({key: _eval_set(name, key, x) for key, x in given if x not in (None, "none")})


def _eval_set(option: str, name: str, value: Any) -> Table:
    place = f"{option}.{name}"
    if not (isinstance(name, str) and re.fullmatch(SET_NAME, name)):
        raise UsageError(
            f"{place} can't name the columns eval_{name}/return and eval_{name}/info/X. Name a "
            'set with letters, digits, _ and -, and not "info".'
        )
    own: dict[str, Any] = dict(kind.table(place, value))
    for field in own.keys() - set(SET_FIELDS):
        raise unknown_name(f"setting in {place}:", field, SET_FIELDS)
    for field, parse in ("env_options", kind.table), ("env_params", params_by_dotted_name):
        own[field] = parse(f"{place}.{field}", own.get(field, {}))
    if own.get("env") is None and not (own["env_options"] or own["env_params"]):
        raise UsageError(f"{place} changes nothing. Give it env, env_options or env_params.")
    return Table(own)
