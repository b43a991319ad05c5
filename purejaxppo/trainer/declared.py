"""The numbers that extensions declare in `EXTRA`, and the checks that keep them in their ranges.

These are an extension's own hyperparameters, which it reads from `hyper.extra`. A `Team` holds one
policy's settings and extensions. `refuse(message)` reports a mistake.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from purejaxppo.config import Hyper, UsageError, resolve, settings_of
from purejaxppo.config.declarations import Setting
from purejaxppo.config.settings import dotted, without_policy_prefix
from purejaxppo.trainer.teams import Team

Teams = Mapping[str, Team]
Refuse = Callable[[str], None]


def declarations_of(teams: Teams, name: str) -> list[Setting]:
    """Each declaration of a hyperparameter, such as `lr` or `policies.sender.extra.bonus`.

    There may be several, since each policy has its own extensions.
    """
    setting, _, extra_name = without_policy_prefix(name).partition(".")
    declarations = []
    for policy, team in teams.items():
        if name.startswith("policies.") and not name.startswith(f"policies.{policy}."):
            continue
        if setting == "extra":
            declarations += team.extensions.declared.get(extra_name, [])
        elif setting in settings_of(team.config.algorithm):
            declarations.append(settings_of(team.config.algorithm)[setting])
    return declarations


def check_extra(teams: Teams, name: str, value: Any, refuse: Refuse, prefix: str = "") -> None:
    """Check one value of a number in `extra` against the range that its extensions declare.

    Args:
        teams: The policies, which hold the extensions.
        name: A dotted name. Any that isn't in `extra` was checked when it was parsed, and passes.
        value: The number.
        refuse: It is called with the message if the number is out of range.
        prefix: What the message puts before the name, such as "sweep.".
    """
    if not without_policy_prefix(name).startswith("extra."):
        return
    for declaration in declarations_of(teams, name):
        try:
            declaration.parse(prefix + name, value)
        except UsageError as error:
            refuse(str(error))


def check_hyper(teams: Teams, hyper: Hyper, refuse: Refuse) -> None:
    """Check each number in `hyper.extra`, and in the `extra` of single policies."""
    for name, value in dotted({"extra": hyper.extra, "policies": hyper.policies}).items():
        check_extra(teams, name, value, refuse)


def check_schedule(teams: Teams, schedule: Mapping[str, Any], refuse: Refuse) -> None:
    """Check that each schedule of a number in `extra` stays within that number's range."""
    for name, entry in schedule.items():
        if without_policy_prefix(name).startswith("extra.") and declarations_of(teams, name):
            for value in _sample_values(resolve(entry)):
                check_extra(teams, name, value, refuse, prefix="schedule.")


def _sample_values(schedule: Any) -> list[float]:
    """The points of a schedule that is a list, or 11 values of one that is a function."""
    if isinstance(schedule, tuple):
        return list(schedule)
    try:
        return [float(schedule(jnp.float32(progress))) for progress in np.linspace(0, 1, 11)]
    except Exception:
        # The function takes `hyper` too, or it has a mistake, which tracing will report.
        return []
