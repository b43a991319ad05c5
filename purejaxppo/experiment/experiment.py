"""An experiment: its settings, sweep and seeds, and the members that they make.

A *point* of the sweep is one value for each swept setting. A *table* is a dict of settings, as a
TOML file holds them. The table `algorithms` has the settings that hold for only one algorithm.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from purejaxppo.config import (
    OPTION_FIELDS,
    Options,
    UsageError,
    algorithms,
    settings_of,
    unknown_name,
)
from purejaxppo.config import settings as kind
from purejaxppo.config.config import batch_defaults, check_read, implied_defaults
from purejaxppo.config.declarations import Setting
from purejaxppo.experiment import sweeps
from purejaxppo.experiment.files import with_text_replaced
from purejaxppo.experiment.members import ENV_SETTINGS, Member, merged, overlaid

MOST_MEMBERS = 100_000


@dataclass(frozen=True)
class Experiment:
    """What a run trains.

    Attributes:
        settings: The settings that aren't swept. Those that hold for only one algorithm are in
            the table `algorithms`.
        sweep: The values of each swept setting, by dotted name.
        seeds: Each point of the sweep is trained with each of these.
        options: The settings of the run as a whole.
        copies: Where a stored run uses its own copy of some code: the original's name, by the
            copy's name.
        use_edits: Whether a stored run uses its code and its task as they are now.
    """

    settings: dict[str, Any]
    sweep: dict[str, sweeps.Axis]
    seeds: list[int]
    options: Options
    copies: Mapping[str, str] = kind.Table()
    use_edits: bool = False

    @cached_property
    def algorithms(self) -> list[str]:
        """The algorithms that the experiment trains: one, or several if they are swept."""
        swept = None
        if "algorithm" in self.sweep:
            swept = sweeps.as_written(self.sweep["algorithm"])
        return chosen_algorithms(self.settings, swept)

    @cached_property
    def declared(self) -> dict[str, Setting]:
        """The settings that any of its algorithms reads."""
        declared: dict[str, Setting] = {}
        for algorithm in self.algorithms:
            declared |= settings_of(algorithm)
        return declared

    @cached_property
    def members(self) -> list[Member]:
        """A member for each seed at each point of the sweep's grid, or at each point drawn."""
        samples = self.options.samples
        num_points = sweeps.count_points(self.sweep, samples)
        num_members = num_points * len(self.seeds)
        if num_members > MOST_MEMBERS:
            raise UsageError(
                f"{num_points:,} points × {len(self.seeds):,} seeds make {num_members:,} "
                f"members, and the limit is {MOST_MEMBERS:,}. Draw fewer points with samples."
            )
        if samples is None:
            return self.members_at(sweeps.grid(self.sweep))
        return self.members_at(sweeps.draw(self.sweep, samples, self.options.sample_seed))

    def members_at(self, points: Sequence[sweeps.Point], first: int = 0) -> list[Member]:
        """Each point with each seed, numbered from `first`. Seeds vary fastest."""
        members: list[Member] = []
        for point in points:
            labels = {name: choice.label for name, choice in point.items()}
            template = Member.of(self.settings_at(point), labels)
            for seed in self.seeds:
                index = first + len(members)
                members.append(dataclasses.replace(template, index=index, seed=seed))
        return members

    def settings_at(self, point: sweeps.Point) -> dict[str, Any]:
        """The given settings of the members at one point of the sweep, as one flat table."""
        algorithm = point["algorithm"].value if "algorithm" in point else self.algorithms[0]
        return self._settings_for(algorithms.parse("algorithm", algorithm), point)

    def check(self) -> None:
        """Refuse a name that no algorithm reads, and a range that leaves a setting's bounds."""
        self._check_algorithm_tables()
        for name in self.settings:
            if name != "algorithms":
                self.check_name(name)
        for name in self.sweep:
            self.check_name(name)
        for name, axis in self.sweep.items():
            declaration = self.declared.get(kind.without_policy_prefix(name))
            if isinstance(axis, sweeps.Range) and declaration is not None:
                declaration.parse(name, axis.low)
                declaration.parse(name, axis.high)

    def check_name(self, name: str) -> None:
        """Refuse a name, which may be dotted, unless it is that of a member's setting."""
        head, dot, _ = name.partition(".")
        if head in OPTION_FIELDS or head == "algorithms":
            raise UsageError(f"{name} belongs to the run as a whole, and can't be swept.")
        if head not in self.declared and head not in ENV_SETTINGS:
            # This raises the error, which may suggest any name that an experiment file takes.
            other_names = dict.fromkeys([*ENV_SETTINGS, "seed", "seeds", "sweep"]) | OPTION_FIELDS
            check_read(self.algorithms[0], head, other_names)
        if head in self.declared:
            is_table = self.declared[head].is_table
        else:
            is_table = head in ("env_options", "env_params")
        if dot and not is_table:
            raise UsageError(f"Unknown setting {name!r}: {head} is one value, not a table.")

    def table(self) -> dict[str, Any]:
        """What a file would hold, with every default spelled out, since defaults may change."""
        by_algorithm = {}
        for algorithm in self.algorithms:
            by_algorithm[algorithms.table_key(algorithm)] = self._spelled_out(algorithm)
        table = _common_entries(list(by_algorithm.values()))
        if len(by_algorithm) > 1:
            differences = {}
            for key, values in by_algorithm.items():
                differences[key] = {name: values[name] for name in values if name not in table}
            table["algorithms"] = differences

        table |= _seeds_as_written(self.seeds)
        table |= vars(self.options)
        table["sweep"] = {name: sweeps.as_written(axis) for name, axis in self.sweep.items()}
        return with_text_replaced(table, self.copies)

    def _check_algorithm_tables(self) -> None:
        """Refuse an unknown algorithm or setting in the table `algorithms`."""
        tables = kind.table("algorithms", self.settings.get("algorithms", {}))
        by_key = {algorithms.table_key(algorithm): algorithm for algorithm in self.algorithms}
        if len(by_key) < len(self.algorithms):
            raise UsageError("Two of the algorithms' files have one name. Rename one of them.")
        for key, values in tables.items():
            if key not in by_key:
                raise unknown_name("algorithm in algorithms:", key, by_key)
            for name in kind.table(f"algorithms.{key}", values):
                check_read(by_key[key], name)

    def _settings_for(self, algorithm: str, point: sweeps.Point) -> dict[str, Any]:
        """The given settings that this algorithm reads.

        Its own table overrides the general settings, and the point overrides both.
        """
        declared = settings_of(algorithm)
        settings = dict(self.settings)
        tables = settings.pop("algorithms", {})
        settings = overlaid(settings, tables.get(algorithms.table_key(algorithm), {}))
        for name, choice in point.items():
            settings = merged(settings, name, choice.value)

        read = {}
        for name, value in settings.items():
            if name in declared or name in ENV_SETTINGS:
                read[name] = value
        read["algorithm"] = algorithm
        return read

    def _spelled_out(self, algorithm: str) -> dict[str, Any]:
        """Every setting that all of this algorithm's members share, defaults included."""
        given = self._settings_for(algorithm, {})
        declared = settings_of(algorithm)
        table: dict[str, Any] = {"env": None, "env_options": {}, "env_params": {}}
        for name, declaration in declared.items():
            is_inherited = self.options.init_from and declaration.is_first_value
            if not (declaration.is_stored_only or is_inherited):
                table[name] = declaration.default
        table |= implied_defaults(algorithm, given)
        for name in self._varying_defaults(algorithm, given):
            table.pop(name, None)

        for name, value in given.items():
            if name in declared and name not in self.sweep and not declared[name].is_stored_only:
                value = declared[name].parse(name, value)
            table[name] = value
        if batch_defaults(algorithm, given) and "total_steps" not in self.sweep:
            table.setdefault("planned_steps", table["total_steps"])

        for name in self.sweep:
            if not isinstance(table.get(name), Mapping):  # a swept table adds to the fixed one
                table.pop(name, None)
        return table

    def _varying_defaults(self, algorithm: str, given: Mapping[str, Any]) -> set[str]:
        """The settings whose defaults depend on a setting that varies by member or by policy."""
        declared = settings_of(algorithm)
        varying: set[str] = set()
        nested_names = kind.dotted(given).keys() - given.keys()
        for dotted_name in [*self.sweep, *nested_names]:
            name = kind.without_policy_prefix(dotted_name)
            if name in declared:
                for implied in declared[name].implies.values():
                    varying |= implied.keys()
        if self.sweep.keys() & {"total_steps", "rollout_steps", "num_envs"}:
            varying |= batch_defaults(algorithm, given).keys()
        return varying


def chosen_algorithms(settings: Mapping[str, Any], swept: Any) -> list[str]:
    """The algorithms to train, each once.

    Args:
        settings: The settings that aren't swept.
        swept: What the sweep has for `algorithm`, as it was written, or None.
    """
    named = swept if sweeps.is_list(swept) else [settings.get("algorithm", algorithms.DEFAULT)]
    parsed = [algorithms.parse("algorithm", algorithm) for algorithm in named]
    return list(dict.fromkeys(parsed))


def _common_entries(tables: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The entries that all the tables have, with the same value."""
    first, *others = tables
    common = {}
    for name, value in first.items():
        if all(name in other and other[name] == value for other in others):
            common[name] = value
    return common


def _seeds_as_written(seeds: list[int]) -> dict[str, Any]:
    """Consecutive seeds are written as their number and the first one, and others as a list."""
    first = seeds[0]
    if seeds == list(range(first, first + len(seeds))):
        return {"seeds": len(seeds), "seed": first}
    return {"seeds": seeds}
