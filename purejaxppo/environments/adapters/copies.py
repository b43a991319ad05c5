"""Copies of another library's environment, which differ from it in an attribute."""

import copy
from types import MethodType
from typing import Any

NO_LIMIT = 2**31 - 1  # a time limit that no episode reaches


def copy_with(env: Any, link: str = "env", /, **attributes: Any) -> Any:
    """A shallow copy of `env` and its wrappers, with `attributes` set on the innermost.

    `link` is the attribute in which each wrapper holds the environment within it.
    """
    copied = copy.copy(env)
    # A bound method that is kept in an attribute would still read the original.
    for name, value in vars(env).items():
        if isinstance(value, MethodType) and value.__self__ is env:
            setattr(copied, name, MethodType(value.__func__, copied))
    is_wrapper = getattr(env, "unwrapped", env) is not env
    if is_wrapper:
        vars(copied)[link] = copy_with(getattr(env, link), link, **attributes)
    else:
        vars(copied).update(attributes)
    return copied


def without_wrappers(env: Any, unwanted: Any, link: str = "env") -> Any:
    """`env` without its wrappers of the `unwanted` classes. The remaining wrappers are copies.

    `link` is the attribute in which each wrapper holds the environment within it.
    """
    if link not in vars(env) or getattr(env, "unwrapped", None) is env:
        return env
    inner = without_wrappers(getattr(env, link), unwanted, link)
    if isinstance(env, unwanted):
        return inner
    outer = copy.copy(env)
    setattr(outer, link, inner)
    return outer
