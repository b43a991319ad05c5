"""`hyper.extra` as users' functions get it.

It holds the hyperparameters of extensions and of users' own code, by name.
"""

from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, Self

from purejaxppo.config.errors import UsageError


class Reads:
    """The names that code has asked for. A number that nothing asks for is probably misspelt."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def refuse_unread(self, given: Iterable[str]) -> None:
        """Raise a `UsageError` if any of the `given` names has never been asked for."""
        unread = sorted(set(given) - self.names)
        if not unread:
            return
        nearest = get_close_matches(unread[0], self.names, n=1, cutoff=0.4)
        fix = f"Did you mean extra.{nearest[0]}?" if nearest else "Add its extension, or drop it."
        raise UsageError(f"Nothing reads extra.{unread[0]}. {fix}")


class Extra(Mapping[str, Any]):
    """A read-only dict of numbers, and a pytree. It adds each name that is asked for to `reads`."""

    def __init__(self, numbers: Mapping[str, Any], reads: Reads) -> None:
        self._numbers = dict(numbers)
        self._reads = reads

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            others = f", only {', '.join(self)}" if self else ""
            raise UsageError(f"hyper.extra has no {name!r}{others}. Set extra.{name}.")
        return self._numbers[name]

    def __contains__(self, name: Any) -> bool:
        self._reads.names.add(name)
        return name in self._numbers

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __or__(self, numbers: Mapping[str, Any]) -> Self:
        return type(self)(self._numbers | dict(numbers), self._reads)

    def __ror__(self, numbers: Mapping[str, Any]) -> Self:
        return type(self)(dict(numbers) | self._numbers, self._reads)

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    def tree_flatten(self) -> tuple[list[Any], Reads]:
        return [self._numbers], self._reads

    @classmethod
    def tree_unflatten(cls, reads: Reads, children: Any) -> Self:
        return cls(children[0], reads)
