"""Which members may be pooled and compared, when the user asks what some settings do.

A *level* is one value of each of those settings, and a *context* one of all the others. Contexts
are pooled only if every level has them all, so a difference can come from nothing but the level.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from purejaxppo.analysis.comparison import (
    ALGORITHM,
    FOLDER,
    NOTHING,
    RUN,
    TOTAL_STEPS,
    Choice,
    EnvComparison,
    defines_task,
)
from purejaxppo.analysis.wording import ABSENT

Level = tuple[tuple[str, str], ...]  # settings' names, with their values as text
Context = dict[Level, list[Choice]]
# These name a method as a whole, with whatever settings come with it.
_WHOLE_METHODS = {RUN, FOLDER, ALGORITHM, NOTHING}
_Item = TypeVar("_Item")


class Terms(NamedTuple):
    """What must be equal before any two scores compare."""

    task: Level
    steps: int | None
    scoring: Hashable


def terms(comparison: EnvComparison, choice: Choice, by: Sequence[str]) -> Terms:
    names = [name for name in comparison.settings if defines_task(name) and name not in by]
    steps = None if TOTAL_STEPS in by else comparison.lengths[choice]
    return Terms(level(choice, names), steps, choice.scoring)


def level(choice: Choice, names: Iterable[str]) -> Level:
    return tuple((name, choice.text(name)) for name in names if name != NOTHING)


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    found: dict[Hashable, list[_Item]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return [*found.values()]


def is_drawn(choice: Choice, by: Sequence[str]) -> bool:
    """Whether the others were drawn at random beside these settings, and so balance on average."""
    swept = {*choice.swept}
    return bool(choice.run.option("samples") and swept & {*by} and swept - {*by})


class Matching:
    """`studies` has, for each comparison that can be made, its contexts."""

    def __init__(self, comparison: EnvComparison, by: Sequence[str]) -> None:
        self._by, self.studies = by, list[list[Context]]()
        self.others = [
            name
            for name in comparison.settings
            if name not in (*by, TOTAL_STEPS) and not defines_task(name)
        ]
        has_setting = [x for x in comparison.choices if ABSENT not in dict(level(x, by)).values()]
        self._is_alone = len({level(choice, by) for choice in has_setting}) == 1
        designs = {
            own[0].run: self._design(own) for own in grouped(has_setting, lambda x: x.run.name)
        }
        for alike in grouped(has_setting, lambda x: terms(comparison, x, by)):
            # Runs that were made for each other match first, so that no other run takes part.
            for part in grouped(alike, lambda x: designs[x.run]):
                self._match(part)
            used = {x for study in self.studies for each in study for x in _choices(each)}
            self._match([choice for choice in alike if choice not in used])

    def _design(self, run: list[Choice]) -> Hashable:
        """What else a run sweeps."""
        if is_drawn(run[0], self._by):
            return run[0].run.name
        swept = [name for name in self.others if name in run[0].swept]
        return frozenset(level(choice, swept) for choice in run)

    def _match(self, choices: list[Choice]) -> None:
        names = self._context_names(choices)
        contexts = [
            self._levels(own)
            for own in grouped(choices, lambda x: is_drawn(x, self._by) or level(x, names))
        ]

        def study(context: Context) -> Hashable:
            """A run that sweeps the settings is a study of its own, which others can't dilute."""
            owners = {x.run.name for x in _choices(context) if self._sweeps(x)}
            return frozenset(context), frozenset(owners)

        for own in grouped(contexts, study):
            levels = {level(choice, self._by) for choice in _choices(own[0])}
            if len(levels) > 1 or (self._is_alone and len(contexts) == 1):
                self.studies.append(own)

    def _context_names(self, choices: list[Choice]) -> list[str]:
        """A setting of which the methods have no value in common is a part of those methods."""
        if not _WHOLE_METHODS & {*self._by}:
            return self.others
        methods = grouped(choices, lambda x: level(x, self._by))
        return [
            name
            for name in (self.others if methods and not self._is_alone else ())
            if set.intersection(*({x.text(name) for x in own} for own in methods))
        ]

    def _levels(self, context: list[Choice]) -> Context:
        """Where one method comes with several choices of its own settings, each is a level."""
        found = Context()
        for own in grouped(context, lambda x: level(x, self._by)):
            if not self._is_alone:
                own = max(grouped(own, self._purpose), key=lambda same: self._purpose(same[0]))
            others = [] if is_drawn(own[0], self._by) else self.others
            names = [name for name in others if len({x.text(name) for x in own}) > 1]
            for choice in own:
                found.setdefault(level(choice, [*self._by, *names]), []).append(choice)
        return found

    def _sweeps(self, choice: Choice) -> bool:
        return bool({*choice.swept} & {*self._by})

    def _purpose(self, choice: Choice) -> tuple[bool, int]:
        """Higher for a run that was made for this question than for one that happens to fit."""
        return self._sweeps(choice), -len({*choice.swept} & {*self.others})


def _choices(context: Context) -> list[Choice]:
    return [choice for own in context.values() for choice in own]
