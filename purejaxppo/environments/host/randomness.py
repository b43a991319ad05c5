"""The random state that the seed of an environment's `reset` doesn't reach."""

import random
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import spaces

_DEEPEST = 4  # attributes of attributes that are searched
_LONGEST_CONTAINER = 1000


def seed_own_generators(env: Any, seed: int) -> None:
    """Seed the generators and spaces that `env` and its wrappers hold, each differently."""
    layers, seen = [env], set[int]()
    while layers[-1] is not layers[-1].unwrapped:
        layers.append(layers[-1].env)
    layers[-1].np_random = np.random.default_rng()  # for a `reset` that doesn't pass its seed on
    found = [x for layer in reversed(layers) for x in _generators(layer, _DEEPEST, seen)]
    for generator, own in zip(found, np.random.SeedSequence(seed).spawn(len(found)), strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            generator.seed(int(own.generate_state(1)[0]))


def _generators(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    if isinstance(
        value, np.random.Generator | np.random.RandomState | random.Random | spaces.Space
    ):
        yield value
    elif depth and id(value) not in seen and not isinstance(value, type | ModuleType):
        seen.add(id(value))
        held = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
        held = list(held.values()) if isinstance(held, dict) else held
        for each in held if len(held) <= _LONGEST_CONTAINER else ():
            yield from _generators(each, depth - 1, seen)


class GlobalGenerators:
    """Within this, `np.random` and `random` are a member's own. Outside it they are untouched."""

    def __init__(self, seed: int) -> None:
        self._numpy: Any = np.random.MT19937(seed)
        self._python = random.Random(seed).getstate()

    def swap(self, *_: object) -> None:
        numpy, python = np.random.get_bit_generator(), random.getstate()
        np.random.set_bit_generator(self._numpy)
        random.setstate(self._python)
        self._numpy, self._python = numpy, python

    __enter__ = __exit__ = swap
