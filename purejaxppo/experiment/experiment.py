"""An experiment: its settings, sweep and seeds, and the members that they make."""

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
    settings: dict[str, Any]  # under `algorithms`, those that hold for one algorithm alone
    sweep: dict[str, sweeps.Axis]
    seeds: list[int]
    options: Options
    # Where a run's own copy of some code stands in: by the copy's name, the original's.
    copies: Mapping[str, str] = kind.Table()
    use_edits: bool = False  # a stored run takes its code and its task as they are now

    @cached_property
    def algorithms(self) -> list[str]:
        axis = self.sweep.get("algorithm")
        return chosen_algorithms(self.settings, axis and sweeps.as_written(axis))

    @cached_property
    def declared(self) -> dict[str, Setting]:
        """The settings that any of its algorithms reads."""
        return {name: x for each in self.algorithms for name, x in settings_of(each).items()}

    @cached_property
    def members(self) -> list[Member]:
        samples = self.options.samples
        points = sweeps.count_points(self.sweep, samples)
        if points * len(self.seeds) > MOST_MEMBERS:
            raise UsageError(
                f"{points:,} points × {len(self.seeds):,} seeds make {points * len(self.seeds):,} "
                f"members, and the limit is {MOST_MEMBERS:,}. Draw fewer points with samples."
            )
        if samples is None:
            return self.members_at(sweeps.grid(self.sweep))
        return self.members_at(sweeps.draw(self.sweep, samples, self.options.sample_seed))

    def members_at(self, points: Sequence[sweeps.Point], first: int = 0) -> list[Member]:
        """Each point with each seed, numbered from `first`. Seeds vary fastest."""
        labels = ({name: choice.label for name, choice in point.items()} for point in points)
        alike = map(Member.of, map(self.settings_at, points), labels)
        pairs = enumerate(((each, seed) for each in alike for seed in self.seeds), first)
        return [dataclasses.replace(each, index=i, seed=seed) for i, (each, seed) in pairs]

    def settings_at(self, point: sweeps.Point) -> dict[str, Any]:
        chosen = point["algorithm"].value if "algorithm" in point else self.algorithms[0]
        return self._read_by(algorithms.parse("algorithm", chosen), point)

    def check(self) -> None:
        """Refuse a name that no algorithm reads, and a range that leaves a setting's bounds."""
        own = kind.table("algorithms", self.settings.get("algorithms", {}))
        by_key = {algorithms.table_key(each): each for each in self.algorithms}
        if len(by_key) < len(self.algorithms):
            raise UsageError("Two of the algorithms' files have one name. Rename one of them.")
        for key, values in own.items():
            if key not in by_key:
                raise unknown_name("algorithm in algorithms:", key, by_key)
            for name in kind.table(f"algorithms.{key}", values):
                check_read(by_key[key], name)
        for name in [*(name for name in self.settings if name != "algorithms"), *self.sweep]:
            self.check_name(name)
        for name, axis in self.sweep.items():
            if isinstance(axis, sweeps.Range) and kind.own_name(name) in self.declared:
                for end in axis.low, axis.high:
                    self.declared[kind.own_name(name)].parse(name, end)

    def check_name(self, name: str) -> None:
        head, dot, _ = name.partition(".")
        if head in (*OPTION_FIELDS, "algorithms"):
            raise UsageError(f"{name} belongs to the run as a whole, and can't be swept.")
        if head not in (*self.declared, *ENV_SETTINGS):
            others = dict.fromkeys([*ENV_SETTINGS, "seed", "seeds", "sweep"]) | OPTION_FIELDS
            check_read(self.algorithms[0], head, others)
        if dot and not (self.declared[head].is_table if head in self.declared else head != "env"):
            raise UsageError(f"Unknown setting {name!r}: {head} is one value, not a table.")

    def table(self) -> dict[str, Any]:
        """What a file would hold, with every default spelled out, since defaults may change."""
        own = {algorithms.table_key(each): self._spelled_out(each) for each in self.algorithms}
        first, *others = own.values()
        table = {n: x for n, x in first.items() if all(n in y and y[n] == x for y in others)}
        if others:
            table["algorithms"] = {
                key: {name: x for name, x in values.items() if name not in table}
                for key, values in own.items()
            }
        start, count = self.seeds[0], len(self.seeds)
        is_count = self.seeds == list(range(start, start + count))
        seeds = {"seeds": count, "seed": start} if is_count else {"seeds": self.seeds}
        sweep = {name: sweeps.as_written(axis) for name, axis in self.sweep.items()}
        return with_text_replaced(
            table | seeds | vars(self.options) | {"sweep": sweep}, self.copies
        )

    def _read_by(self, algorithm: str, point: sweeps.Point) -> dict[str, Any]:
        settings, declared = dict(self.settings), settings_of(algorithm)
        own = settings.pop("algorithms", {}).get(algorithms.table_key(algorithm), {})
        settings = overlaid(settings, own)
        for name, choice in point.items():
            settings = merged(settings, name, choice.value)
        read = {name: x for name, x in settings.items() if name in (*declared, *ENV_SETTINGS)}
        return read | {"algorithm": algorithm}

    def _spelled_out(self, algorithm: str) -> dict[str, Any]:
        """Every setting that all of this algorithm's members share, defaults included."""
        given = self._read_by(algorithm, {})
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
        """The defaults that follow a setting which differs between members or policies."""
        declared = settings_of(algorithm)
        varying = set()
        in_tables = kind.dotted(given).keys() - given.keys()
        for dotted_name in [*self.sweep, *in_tables]:
            name = kind.own_name(dotted_name)
            if name in declared:
                for implied in declared[name].implies.values():
                    varying |= implied.keys()
        if self.sweep.keys() & {"total_steps", "rollout_steps", "num_envs"}:
            varying |= batch_defaults(algorithm, given).keys()
        return varying


def chosen_algorithms(settings: Mapping[str, Any], swept: Any) -> list[str]:
    named = swept if sweeps.is_list(swept) else [settings.get("algorithm", algorithms.DEFAULT)]
    return [*dict.fromkeys(algorithms.parse("algorithm", each) for each in named)]
