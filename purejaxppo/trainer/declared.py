"""The numbers that extensions declare in `EXTRA`, and the checks that keep them in their ranges."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from purejaxppo.config import Hyper, UsageError, resolve, settings_of
from purejaxppo.config.declarations import Setting
from purejaxppo.config.settings import dotted, own_name
from purejaxppo.trainer.teams import Team

Teams = Mapping[str, Team]
Refuse = Callable[[str], None]


def declarations_of(teams: Teams, name: str) -> list[Setting]:
    """All that is declared of a hyperparameter, such as `lr` or `policies.sender.extra.bonus`."""
    found = []
    for policy, team in teams.items():
        if name.startswith("policies.") and not name.startswith(f"policies.{policy}."):
            continue
        head, _, key = own_name(name).partition(".")
        if head == "extra":
            found += team.extensions.declared.get(key, [])
        elif head in settings_of(team.config.algorithm):
            found.append(settings_of(team.config.algorithm)[head])
    return found


def check_extra(teams: Teams, name: str, value: Any, refuse: Refuse, table: str = "") -> None:
    """One value of a number in `extra`. The message puts `table`, such as "sweep.", before it."""
    if not own_name(name).startswith("extra."):
        return  # an algorithm's numbers are checked as they are parsed
    for declared in declarations_of(teams, name):
        try:
            declared.parse(table + name, value)
        except UsageError as error:
            refuse(str(error))


def check_hyper(teams: Teams, hyper: Hyper, refuse: Refuse) -> None:
    for name, value in dotted({"extra": hyper.extra, "policies": hyper.policies}).items():
        check_extra(teams, name, value, refuse)


def check_schedule(teams: Teams, schedule: Mapping[str, Any], refuse: Refuse) -> None:
    for name, line in schedule.items():
        if own_name(name).startswith("extra.") and declarations_of(teams, name):
            for value in _values_along(resolve(line)):
                check_extra(teams, name, value, refuse, "schedule.")


def _values_along(line: Any) -> list[float]:
    if isinstance(line, tuple):
        return list(line)
    try:
        return [float(line(jnp.float32(progress))) for progress in np.linspace(0, 1, 11)]
    # It takes `hyper` too, or it has a mistake, which tracing will name.
    except Exception:
        return []
