"""Copies of another library's environment, which differ from it in an attribute."""

import copy
from types import MethodType
from typing import Any

NO_LIMIT = 2**31 - 1


def copy_with(env: Any, link: str = "env", /, **attributes: Any) -> Any:
    """They are set on the innermost environment. Each wrapper holds the next under `link`."""
    twin = copy.copy(env)
    for name, value in vars(env).items():
        if isinstance(value, MethodType) and value.__self__ is env:
            setattr(twin, name, MethodType(value.__func__, twin))
    if getattr(env, "unwrapped", env) is not env:
        attributes = {link: copy_with(getattr(env, link), link, **attributes)}
    vars(twin).update(attributes)
    return twin


def without(env: Any, unwanted: Any, link: str = "env") -> Any:
    """`env` less its wrappers of the `unwanted` classes. Those that remain are copies."""
    if link not in vars(env) or getattr(env, "unwrapped", None) is env:
        return env
    inner = without(getattr(env, link), unwanted, link)
    if isinstance(env, unwanted):
        return inner
    outer = copy.copy(env)
    setattr(outer, link, inner)
    return outer
