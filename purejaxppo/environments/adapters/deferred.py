"""Putting off an import that a dependency makes and seldom needs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import LazyLoader, find_spec
from types import SimpleNamespace
from typing import Any


@contextmanager
def deferring(name: str) -> Iterator[None]:
    """Inside this `with` block, `import name` gives a module that loads when it is first used."""
    spec: Any = None if name in sys.modules else find_spec(name)
    if spec:
        spec.loader = LazyLoader(spec.loader)

    def find_lazy_spec(wanted: str, *_: Any) -> Any:
        return spec if wanted == name else None

    # Python asks each finder in `sys.meta_path` in turn for a module.
    finder: Any = SimpleNamespace(find_spec=find_lazy_spec)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
