"""From an id, or from another library's object, to an `Env`.

An *id* is a name such as `brax/hopper`. An *adapter* presents one library's environments as `Env`s.
"""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import gymnasium

from purejaxppo.config import (
    UsageError,
    check_options,
    is_reference,
    require_extra,
    resolve,
    unknown_name,
)
from purejaxppo.config.references import refuse_model_file
from purejaxppo.environments.adapter import Made
from purejaxppo.environments.games import Seat
from purejaxppo.environments.host.simulators import HostAdapter
from purejaxppo.environments.host.vector import HostVectorEnv
from purejaxppo.environments.vector import JaxVectorEnv, VectorEnv
from purejaxppo.fingerprints.objects import fingerprint_of

_REQUIRED = ("observation_space", "action_space", "reset", "step")
# By the prefix of an id: the package that it needs and the extra that installs it.
_LIBRARIES = {
    "gymnax": ("gymnax", None),
    "gymnasium": ("gymnasium", None),
    "ale": ("ale_py", "atari"),
    "envpool": ("envpool", "envpool"),
    "brax": ("brax", "brax"),
    "jaxmarl": ("jaxmarl", "jaxmarl"),
    "playground": ("mujoco_playground", "playground"),
    "craftax": ("craftax", "craftax"),
    "jumanji": ("jumanji", "jumanji"),
    "xminigrid": ("xminigrid", "xminigrid"),
    "navix": ("navix", "navix"),
    "pgx": ("pgx", "pgx"),
    "pettingzoo": ("pettingzoo", "pettingzoo"),
}
# The base classes of each library's environments, by where they live, and their adapters.
_BASE_CLASSES = {
    ("ale_py.vector_env", "AtariVectorEnv"): "ale",
    ("envpool.python.envpool", "EnvPoolMixin"): "envpool",
    ("gymnasium.vector", "VectorEnv"): "gymnasium_vector",
    ("gymnasium", "Env"): "gymnasium",
    ("pettingzoo", "ParallelEnv"): "pettingzoo",
    ("pettingzoo", "AECEnv"): "pettingzoo",
    ("brax.envs.base", "Env"): "brax",
    ("jaxmarl.environments.multi_agent_env", "MultiAgentEnv"): "jaxmarl",
    ("mujoco_playground", "MjxEnv"): "playground",
    ("craftax.environment_base.environment_bases", "EnvironmentAutoReset"): "craftax",
    ("craftax.environment_base.environment_bases", "EnvironmentNoAutoReset"): "craftax",
    ("pgx.core", "Env"): "pgx",
    ("jumanji.env", "Environment"): "jumanji",
    ("xminigrid.environment", "Environment"): "xminigrid",
    ("navix.environments.environment", "Environment"): "navix",
    ("navix.environments.wrappers", "ToGymnax"): "navix",
}
_ON_HOST = ("ale", "envpool", "gymnasium_vector", "gymnasium", "pettingzoo")
_WITH_PARAMS = ("craftax", "xminigrid", "navix")  # like gymnax, these may come as (env, params)


def make(env_id: str, /, **options: Any) -> Any:
    """Build an environment from an id.

    Args:
        env_id: Such as `CartPole-v1` (gymnax), `brax/hopper`, `jaxmarl/MPE_simple_spread_v3`,
            `playground/CartpoleBalance`, `craftax/Craftax-Symbolic-v1`, `jumanji/Snake-v1`,
            `pgx/othello`, `gymnasium/LunarLander-v3`, `pettingzoo/sisl/pursuit_v6`,
            `path/to/file.py:Class` or `package.module:Class`.
        **options: Arguments for the environment's constructor.

    Returns:
        An environment for `PPO`, `run` or `check_env`.
    """
    refuse_model_file(env_id)
    library, slash, name = env_id.partition("/")
    has_prefix = bool(slash) and library in _LIBRARIES and ".py:" not in env_id
    if is_reference(env_id) and not has_prefix:
        factory = resolve(env_id)
        if not callable(factory):
            raise UsageError(f"{env_id} must be a class, or a function that builds an environment.")
        check_options(factory, options, env_id)
        return _from_function(partial(factory, **options))
    if env_id.endswith(".py"):
        raise UsageError(f"Name the class in {env_id} too, as in {env_id}:MyEnv.")
    if not slash:
        library = "gymnax"
        name = env_id
    if library not in _LIBRARIES:
        raise unknown_name("environment library", library, _LIBRARIES)

    package, extra = _LIBRARIES[library]
    require_extra(package, str(extra), env_id)
    env = _adapter_module(library).make(name, **options)
    # On the host, each copy is built anew, so a change to this one would have no effect.
    fingerprint = None if isinstance(env, HostAdapter) else fingerprint_of(env.unwrapped)
    env.made = Made(env_id.removeprefix("gymnax/"), options, fingerprint)
    return env


def adapt(env: Any) -> Any:
    """An `Env` from an id, another library's environment, an `Env`, or a function giving one."""
    if isinstance(env, str):
        return make(env)
    if isinstance(env, type) and _library_of_class(env) not in _ON_HOST:
        raise UsageError(f"Pass an environment, not its class: {env.__name__}().")
    is_factory = isinstance(env, type) or (callable(env) and not hasattr(env, "step"))
    if is_factory:
        check_options(env, {}, getattr(env, "__name__", "the environment"))
        return _from_function(env)
    if isinstance(env, tuple) and len(env) == 2:  # as gymnax.make returns
        env, params = env
        library = _library_of(env)
        if library not in _WITH_PARAMS:
            library = "gymnax"
        return _adapter_module(library).adapt(env, params)

    library = _library_of(env)
    if library:
        return _adapter_module(library).adapt(env)
    # Wrappers and forks of gymnax and JaxMARL share no base class, but in all of them
    # `action_space` is a method.
    if callable(getattr(env, "action_space", None)):
        library = "jaxmarl" if hasattr(env, "agents") else "gymnax"
        return _adapter_module(library).adapt(env)
    is_game_in_turns = hasattr(env, "to_move") and getattr(env, "players", None) != 1
    if is_game_in_turns:
        seat = Seat(env)
        vectorise(seat)  # this reports a mistake in its shapes more clearly than playing would
        seat.faults = seat.check_turns()
        return seat
    return env


def vectorise(env: Any) -> VectorEnv:
    """Check an `Env` against its spaces, without running it, and vectorise it."""
    if isinstance(env, HostAdapter):
        return HostVectorEnv(env)
    missing = [name for name in _REQUIRED if not hasattr(env, name)]
    if missing:
        raise UsageError(f"{type(env).__name__} is not an environment: no {', '.join(missing)}.")
    return JaxVectorEnv(env)


def _from_function(build: Callable[..., Any]) -> Any:
    """An `Env` or an adapter, from a function that builds environments.

    Simulators on the host are built again for each copy. A JAX environment is needed once.
    """
    first = build()
    library = _library_of(first)
    if library in _ON_HOST:
        return _adapter_module(library).from_function(build, first)
    return adapt(first)


def _library_of(env: Any) -> str:
    """The name of the adapter for `env`, or "" if it is from no library that we know."""
    if isinstance(env, gymnasium.vector.VectorEnv):
        env = env.unwrapped
    return _library_of_class(type(env))


def _library_of_class(env_class: type) -> str:
    """The name of the adapter for this class, or "" if it is from no library that we know."""
    for (module, base), library in _BASE_CLASSES.items():
        # A library that nobody has imported can't have made this object.
        if module in sys.modules and issubclass(env_class, getattr(sys.modules[module], base)):
            return library
    return ""


def _adapter_module(library: str) -> Any:
    return import_module(f"purejaxppo.environments.adapters.{library}")
