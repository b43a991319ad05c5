"""A policy with its normaliser as one file, for programs that don't have purejaxppo."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from purejaxppo.config import PyTree, UsageError, require_extra
from purejaxppo.config.settings import whole
from purejaxppo.environments import spaces
from purejaxppo.trainer.policy import JointPolicy, Policy
from purejaxppo.trainer.trainer import Trainer

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_CHECKED_OBSERVATIONS = 64
_ONNX_OPSET = 23


def export_policy(
    trainer: Trainer,
    policy: Policy | JointPolicy,
    path: Path,
    greedy: bool,
    opset: int | None = None,
    env_params: PyTree = None,
) -> bytes:
    """ONNX if `path` ends in .onnx, and otherwise `jax.export`'s format."""
    timing = _timing(trainer, trainer.envs.default_params if env_params is None else env_params)
    space = {agent: _for_actor(tree) for agent, tree in trainer.envs.obs_spaces.items()}
    space = space if trainer.envs.is_multi_agent else space.popitem()[1]
    obs = spaces.zeros(space)
    carry = jax.eval_shape(policy.act, obs)[1]
    blank, unravel = ravel_pytree(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), carry))

    def act(obs: PyTree, *more: jax.Array) -> Any:
        key = None if greedy else jax.random.key(more[-1])
        action, carry = policy.act(obs, unravel(more[0]) if blank.size else None, key)
        return (action, ravel_pytree(carry)[0]) if blank.size else action

    if path.suffix.lower() == ".onnx":
        if not greedy:
            raise UsageError(
                "ONNX takes greedy policies, but this one samples. Export to a .jax file, or ask "
                "for deterministic actions with --greedy, or greedy=True."
            )
        opset = whole(1)("opset", _ONNX_OPSET if opset is None else opset)
        return _as_onnx(act, space, [blank] * bool(blank.size), opset, timing)
    if opset is not None:
        raise UsageError(f"opset concerns ONNX, but {path.name} doesn't end in .onnx.")
    examples = [obs, *[blank] * bool(blank.size), *[np.uint32(0)] * (not greedy)]
    batch = jax.export.symbolic_shape("batch")
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*batch, *x.shape), x.dtype), examples)
    exported = jax.export.export(jax.jit(jax.vmap(act)), platforms=_PLATFORMS)(*shapes)
    # The format has no place for metadata, but it keeps the function's name.
    return bytes(dataclasses.replace(exported, fun_name=json.dumps(timing)).serialize())


def _timing(trainer: Trainer, params: PyTree) -> dict[str, float]:
    """How often the policy expects to be called: in steps, and in seconds where those are known."""
    repeats, named = trainer.config.action_repeat, spaces.named_parts(params)
    own = getattr(trainer.env, "unwrapped", trainer.env)
    own = getattr(own, "unwrapped", own) if trainer.envs.on_host else own
    name = "tau" if type(own).__name__.startswith("CartPole") else "dt"
    seconds: Any = named.get(name, getattr(own, name, None))
    if not (isinstance(seconds, int | float) or getattr(seconds, "shape", None) == ()):
        return {"action_repeat": repeats}
    period = float(seconds) * getattr(own, "action_repeat", 1) * repeats  # brax's wrapper has one
    return {"action_repeat": repeats, "seconds_between_calls": float(f"{period:.6g}")}


def _for_actor(tree: PyTree) -> PyTree:
    if not isinstance(tree, dict):
        return tree
    if spaces.is_bare(tree):
        return tree[spaces.BARE_KEY]
    return {name: part for name, part in tree.items() if name != spaces.CRITIC_KEY}


def _as_onnx(
    act: Callable[..., PyTree],
    space: PyTree,
    carry: list[Any],
    opset: int,
    timing: dict[str, float],
) -> bytes:
    """`carry` holds the blank one, or without memory or history, nothing."""
    require_extra("jax2onnx", "onnx", "ONNX")
    import jax2onnx
    import onnxruntime

    example = spaces.zeros(space, (1,)), *(x[None] for x in carry)
    # The converter patches jax.numpy while it traces, and jit's caches would keep its patches.
    traced, results = jax.make_jaxpr(jax.vmap(act), return_shape=True)(*example)
    inputs = _named(("obs", "carry"), example)
    outputs = _named(("action", "next_carry"), results if carry else [results])
    try:
        model: Any = jax2onnx.to_onnx(
            lambda *obs: jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *obs),
            [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs.values()],
            model_name="policy",
            opset=opset,
            input_names=list(inputs),
            output_names=list(outputs),
        )
        onnxruntime.set_default_logger_severity(3)
        session = onnxruntime.InferenceSession(model.SerializeToString())
    # A user's network may hold any operation, and the converter has no error type of its own.
    except Exception as error:
        raise UsageError(
            f"This policy can't be converted to ONNX opset {opset}: {str(error)[:200]}. "
            "Export to a .jax file."
        ) from error

    generator = np.random.default_rng(0)
    for _ in range(_CHECKED_OBSERVATIONS):
        obs = jax.tree.map(lambda part: _random(generator, part), space)
        feed = {
            name: np.asarray(x)[None] for name, x in _named(("obs", "carry"), (obs, *carry)).items()
        }
        expected = jax.tree.leaves(act(obs, *carry))
        carry = expected[-1:] if carry else []
        for theirs, ours in zip(session.run(None, feed), expected, strict=True):
            if not np.allclose(theirs[0], ours, rtol=1e-2, atol=1e-2):
                raise UsageError("The ONNX model acts unlike the policy. Export to a .jax file.")
    for name, value in timing.items():
        model.metadata_props.add(key=name, value=str(value))
    return model.SerializeToString()


def _named(names: Sequence[str], trees: Sequence[PyTree]) -> dict[str, Any]:
    parts = (spaces.named_parts({name: tree}) for name, tree in zip(names, trees, strict=False))
    return {path: x for each in parts for path, x in each.items()}


def _random(generator: np.random.Generator, part: Any) -> np.ndarray:
    value = generator.uniform(*spaces.finite_range(part))
    if not spaces.is_real(part):
        value = np.clip(np.round(value), *spaces.bounds(part))
    return np.asarray(value, spaces.dtype_of(part))
