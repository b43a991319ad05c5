"""An environment's fingerprint: what it declares, and what it computes from which data."""

import os
from collections.abc import Mapping
from typing import Any

import jax
from gymnasium.spaces import Box

from purejaxppo.environments import spaces
from purejaxppo.environments.adapter import Adapter
from purejaxppo.environments.games import Seat
from purejaxppo.environments.host.simulators import HostAdapter
from purejaxppo.environments.vector import JaxVectorEnv, VectorEnv
from purejaxppo.fingerprints import Fingerprint, differences
from purejaxppo.fingerprints.digests import Digest
from purejaxppo.fingerprints.objects import entry_of, fingerprint_of, without_changing_data
from purejaxppo.fingerprints.programs import program_fingerprint


def environment_fingerprint(envs: VectorEnv) -> Fingerprint:
    """`envs` must be without randomisation and wrappers, which are settings of their own."""
    env = envs.env
    found = _of_object(env)
    made = env.made if isinstance(env, Adapter) else None
    if made and not found["code"] and _is_as_made(env, found):
        # A library's id says what it is, and a newer version of the library is no other task.
        options = entry_of(dict(sorted(made.options.items())))
        found = {"name": made.env_id, "code": {}, "data": {"its options": options}}
    else:
        if isinstance(env, HostAdapter):
            found = without_changing_data(*map(fingerprint_of, env.examples()))
        if isinstance(envs, JaxVectorEnv):
            with jax.default_prng_impl("threefry2x32"):
                found["program"] = program_fingerprint(*envs.trace_one_copy())
        # Otherwise an object that a library has built would pass for the library's id.
        found["code"] = found["code"] or {"the object": ""}
        found["name"] = made.env_id if made else _name(env)
    return found | {"declared": _declared(envs)}


def _own_object(env: Any) -> Any:
    if isinstance(env, Seat):
        return _own_object(env.game)
    return env.unwrapped if isinstance(env, Adapter) else env


def _of_object(env: Any) -> Fingerprint:
    if isinstance(env, Seat):
        return _of_object(env.game)
    if isinstance(env, Adapter):
        return fingerprint_of(env.unwrapped)
    # A class that follows our own protocol is the user's, even if they have installed it.
    return fingerprint_of(env, {type(env).__module__.partition(".")[0]} - {"purejaxppo"})


def _is_as_made(env: Adapter, found: Fingerprint) -> bool:
    """Whether its id and options tell all: none names a file, and nothing was changed since."""
    assert env.made
    if _names_a_file(env.made.options):
        return False
    return env.made.fingerprint is None or not differences(env.made.fingerprint, found)


def _names_a_file(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_names_a_file, value.values()))
    return isinstance(value, str | os.PathLike) and os.path.exists(value)  # noqa: PTH110


def _name(env: Any) -> str:
    own = _own_object(env)
    if isinstance(env, HostAdapter):
        spec = getattr(own, "spec", None)
        if isinstance(getattr(spec, "id", None), str):
            return f"gymnasium/{spec.id}"  # type: ignore[union-attr]
        own = getattr(own, "own", own.unwrapped)  # within PettingZoo's adapter, or any wrappers
    return type(own).__name__


def _declared(envs: VectorEnv) -> dict[str, Any]:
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
