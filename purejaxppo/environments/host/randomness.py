"""Seeding the random generators that the seed of an environment's `reset` doesn't reach."""

import random
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import spaces

_DEEPEST = 4  # how many levels of attributes are searched
_LONGEST_CONTAINER = 1000  # a longer one is taken to hold data, and isn't searched
_SEEDABLE = np.random.Generator, np.random.RandomState, random.Random, spaces.Space


def seed_held_generators(env: Any, seed: int) -> None:
    """Seed the generators and spaces that `env` and its wrappers hold, each differently."""
    layers = [env]
    while layers[-1] is not layers[-1].unwrapped:
        layers.append(layers[-1].env)
    # This creates Gymnasium's own generator, so that it is seeded below even if `reset` doesn't
    # pass its seed on.
    layers[-1].np_random = np.random.default_rng()

    generators: list[Any] = []
    seen: set[int] = set()
    for layer in reversed(layers):
        generators.extend(_find_generators(layer, _DEEPEST, seen))
    seeds = np.random.SeedSequence(seed).spawn(len(generators))
    for generator, seed_sequence in zip(generators, seeds, strict=True):
        if isinstance(generator, np.random.Generator):
            bit_generator_class = type(generator.bit_generator)
            generator.bit_generator.state = bit_generator_class(seed_sequence).state
        else:
            generator.seed(int(seed_sequence.generate_state(1)[0]))


def _find_generators(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    """Each random generator or space within `value`. `seen` has the ids of objects searched."""
    if isinstance(value, _SEEDABLE):
        yield value
        return
    if depth == 0 or id(value) in seen or isinstance(value, type | ModuleType):
        return
    seen.add(id(value))
    children = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
    if isinstance(children, dict):
        children = list(children.values())
    if len(children) <= _LONGEST_CONTAINER:
        for child in children:
            yield from _find_generators(child, depth - 1, seen)


class GlobalGenerators:
    """A member's own state for `np.random` and `random`, which some simulators draw from.

    Within `with`, those modules use this state. Afterwards they have their earlier one again.
    """

    def __init__(self, seed: int) -> None:
        self._numpy: Any = np.random.MT19937(seed)
        self._python = random.Random(seed).getstate()

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *error: object) -> None:
        self._swap()

    def _swap(self) -> None:
        """Exchange the state that this object holds with that of `np.random` and `random`."""
        numpy = np.random.get_bit_generator()
        python = random.getstate()
        np.random.set_bit_generator(self._numpy)
        random.setstate(self._python)
        self._numpy = numpy
        self._python = python
