"""The option `eval_sets`, and the names of an evaluation's columns.

An evaluation *set* is a further evaluation with a name, in an environment or with parameters of its
own. A *column* is a metric's name in a run's results. A *table* is a dict of settings.
"""

import re
from typing import Any

from purejaxppo.config import settings as kind
from purejaxppo.config.errors import UsageError, unknown_name
from purejaxppo.config.settings import Table

# The pattern of a set's name. It excludes "info", since `eval_info/X` is the main evaluation's.
SET_NAME = r"(?!info(?:/|$))\w[\w-]*"
SET_FIELDS = ("env", "env_options", "env_params")
# The share of an evaluation's episodes that its limit on steps stopped, and the share that gave
# NaN, which leaves it without a score. A summary has these columns only where they aren't 0.
SHARES = ("cut_share", "nonfinite_share")


def eval_column(eval_set: str, name: str) -> str:
    """The column of a metric such as `return` in `eval_set`. The main evaluation's set is ""."""
    return f"eval_{eval_set}/{name}" if eval_set else f"eval_{name}"


def is_score(column: str) -> bool:
    """Whether a column holds any evaluation's score. An agent's name or `best_` may come first."""
    return bool(re.search(f"eval_({SET_NAME}/)?(return$|info/)", column))


def is_share(column: str) -> bool:
    """Whether a column holds the share of evaluated episodes that were stopped, or gave NaN."""
    return bool(re.fullmatch(f"eval_({SET_NAME}/)?({'|'.join(SHARES)})", column))


def params_by_dotted_name(name: str, value: Any) -> Table:
    """Parse a table of an environment's parameters. Nested keys are joined with dots."""
    params = kind.dotted(kind.table(name, value))
    return kind.freeze({key: kind.without_arrays(entry) for key, entry in params.items()})


def eval_sets(name: str, value: Any) -> Table:
    """Parse `eval_sets`. A set that is "none" is left out, so that a flag can drop a file's."""
    sets = {}
    for set_name, entry in kind.table(name, value).items():
        if entry not in (None, "none"):
            sets[set_name] = _eval_set(name, set_name, entry)
    return Table(sets)


def _eval_set(option: str, name: str, value: Any) -> Table:
    """Parse the set `name`: a table with any of `env`, `env_options` and `env_params`."""
    place = f"{option}.{name}"
    if not (isinstance(name, str) and re.fullmatch(SET_NAME, name)):
        raise UsageError(
            f"{place} can't name the columns eval_{name}/return and eval_{name}/info/X. Name a "
            'set with letters, digits, _ and -, and not "info".'
        )
    fields: dict[str, Any] = dict(kind.table(place, value))
    for field in fields:
        if field not in SET_FIELDS:
            raise unknown_name(f"setting in {place}:", field, SET_FIELDS)
    env_options = kind.table(f"{place}.env_options", fields.get("env_options", {}))
    env_params = params_by_dotted_name(f"{place}.env_params", fields.get("env_params", {}))
    if fields.get("env") is None and not env_options and not env_params:
        raise UsageError(f"{place} changes nothing. Give it env, env_options or env_params.")
    return Table(fields | {"env_options": env_options, "env_params": env_params})
