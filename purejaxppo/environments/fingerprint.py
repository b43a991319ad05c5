"""An environment's fingerprint, by which a run tells whether its task has changed.

It covers the environment's code and data, the JAX program that it traces to, and what it declares.

A fingerprint is a dict of hashes and numbers, in which an *entry* stands for one value. An *id* is
a name such as `brax/hopper`, and `made` records the id and options that built an environment.
"""

import os
from collections.abc import Mapping
from typing import Any

import jax
from gymnasium.spaces import Box

from purejaxppo.environments import spaces
from purejaxppo.environments.adapter import Adapter, Made
from purejaxppo.environments.games import Seat
from purejaxppo.environments.host.simulators import HostAdapter, innermost
from purejaxppo.environments.vector import JaxVectorEnv, VectorEnv
from purejaxppo.fingerprints import Fingerprint, differences
from purejaxppo.fingerprints.digests import Digest
from purejaxppo.fingerprints.objects import entry_of, fingerprint_of, without_changing_data
from purejaxppo.fingerprints.programs import program_fingerprint


def environment_fingerprint(envs: VectorEnv) -> Fingerprint:
    """The fingerprint of the environment in `envs`.

    `envs` must be without randomisation and wrappers, which a run records among its settings.
    """
    env = envs.env
    fingerprint = _object_fingerprint(env)
    made = env.made if isinstance(env, Adapter) else None
    has_users_code = bool(fingerprint["code"])
    if made and not has_users_code and _is_described_by_its_id(made, fingerprint):
        # A library's id names the task, and a newer version of the library is the same task.
        options = entry_of(dict(sorted(made.options.items())))
        fingerprint = {"name": made.env_id, "code": {}, "data": {"its options": options}}
    else:
        if isinstance(env, HostAdapter):
            first, second = (fingerprint_of(example) for example in env.examples())
            fingerprint = without_changing_data(first, second)
        if isinstance(envs, JaxVectorEnv):
            with jax.default_prng_impl("threefry2x32"):
                fingerprint["program"] = program_fingerprint(*envs.trace_one_copy())
        if not fingerprint["code"]:
            # Without an entry, this object would be taken for one that was built from an id.
            fingerprint["code"] = {"the object": ""}
        fingerprint["name"] = made.env_id if made else _name(env)
    return fingerprint | {"declared": _declared(envs)}


def _without_adapters(env: Any) -> Any:
    """The user's or the library's own object, from within our adapters."""
    if isinstance(env, Seat):
        return _without_adapters(env.game)
    return env.unwrapped if isinstance(env, Adapter) else env


def _object_fingerprint(env: Any) -> Fingerprint:
    """The fingerprint of the code and data of the environment that is within our adapters."""
    if isinstance(env, Seat):
        return _object_fingerprint(env.game)
    if isinstance(env, Adapter):
        return fingerprint_of(env.unwrapped)
    # A class that follows our own protocol is the user's, even if they have installed it.
    package = type(env).__module__.partition(".")[0]
    return fingerprint_of(env, own_packages={package} - {"purejaxppo"})


def _is_described_by_its_id(made: Made, fingerprint: Fingerprint) -> bool:
    """Whether no option names a file, and the object hasn't been changed since it was built."""
    if _names_a_file(made.options):
        return False
    return made.fingerprint is None or not differences(made.fingerprint, fingerprint)


def _names_a_file(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(_names_a_file(entry) for entry in value.values())
    return isinstance(value, str | os.PathLike) and os.path.exists(value)  # noqa: PTH110


def _name(env: Any) -> str:
    """A name for messages: the environment's Gymnasium id, or else the name of its class."""
    inner = _without_adapters(env)
    if isinstance(env, HostAdapter):
        spec = getattr(inner, "spec", None)
        gymnasium_id = getattr(spec, "id", None)
        if isinstance(gymnasium_id, str):
            return f"gymnasium/{gymnasium_id}"
        inner = innermost(inner)
    return type(inner).__name__


def _declared(envs: VectorEnv) -> dict[str, Any]:
    """An entry for each of the environment's spaces, its time limit and its default parameters."""
    declared = {}
    for title, by_agent in ("observation", envs.obs_spaces), ("action", envs.action_spaces):
        digest = Digest()
        for path, part in spaces.named_parts(by_agent).items():
            digest.add_text(f"{path} {isinstance(part, Box)}")
            for bound in spaces.bounds(part):
                digest.add_array(bound)
        declared[f"the {title} space"] = digest.entry()
    declared["max_steps"] = int(getattr(envs.env, "max_steps", None) or 0)
    for name, value in spaces.named_parts(envs.default_params).items():
        if isinstance(value, jax.Array) and value.ndim == 0:
            value = float(f"{float(value):.6g}")
        declared[f"the default of env_params.{name}"] = entry_of(value)
    return declared
