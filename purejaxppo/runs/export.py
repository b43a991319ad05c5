"""A policy with its normaliser as one file, for programs that don't have purejaxppo."""

import dataclasses
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from purejaxppo.config import NetworkConfig, PyTree, UsageError, require_extra
from purejaxppo.config.settings import whole
from purejaxppo.environments import spaces
from purejaxppo.networks import Model
from purejaxppo.trainer.policy import JointPolicy, Policy

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_CHECKED_OBSERVATIONS = 64
_ONNX_OPSET = 23


def call_timing(action_repeat: int, seconds_per_step: float | None) -> dict[str, float]:
    """How often a policy expects to be called: in steps, and in seconds where those are known."""
    timing: dict[str, float] = {"action_repeat": action_repeat}
    if seconds_per_step is not None:
        timing["seconds_between_calls"] = float(f"{action_repeat * seconds_per_step:.6g}")
    return timing


def export_policy(
    policy: Policy | JointPolicy,
    path: Path,
    greedy: bool,
    opset: int | None,
    timing: dict[str, float],
) -> bytes:
    """ONNX if `path` ends in .onnx, and otherwise `jax.export`'s format.

    `timing` is from `call_timing`, and becomes the file's metadata.
    """
    is_onnx = path.suffix.lower() == ".onnx"
    if is_onnx:
        policy = _in_float32(policy)
    space = _obs_space(policy)
    obs = spaces.zeros(space)
    carry = jax.eval_shape(policy.act, obs)[1]
    blank, unravel = ravel_pytree(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), carry))
    has_carry = blank.size > 0
    carries = [blank] if has_carry else []

    def act(obs: PyTree, *more: jax.Array) -> Any:
        """After `obs` come the carry as one vector, if there is one, and the seed, if needed."""
        key = None if greedy else jax.random.key(more[-1])
        if not has_carry:
            return policy.act(obs, None, key)[0]
        action, carry = policy.act(obs, unravel(more[0]), key)
        return action, ravel_pytree(carry)[0]

    if is_onnx:
        if not greedy:
            raise UsageError(
                "ONNX takes greedy policies, but this one samples. Export to a .jax file, or ask "
                "for deterministic actions with --greedy, or greedy=True."
            )
        opset = whole(1)("opset", _ONNX_OPSET if opset is None else opset)
        return _as_onnx(act, space, carries, opset, timing)
    if opset is not None:
        raise UsageError(f"opset concerns ONNX, but {path.name} doesn't end in .onnx.")
    examples = [obs, *carries]
    if not greedy:
        examples.append(np.uint32(0))
    batch = jax.export.symbolic_shape("batch")
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*batch, *x.shape), x.dtype), examples)
    exported = jax.export.export(jax.jit(jax.vmap(act)), platforms=_PLATFORMS)(*shapes)
    # The format has no place for metadata, but it keeps the function's name.
    return bytes(dataclasses.replace(exported, fun_name=json.dumps(timing)).serialize())


def _in_float32(policy: Any) -> Any:
    """onnxruntime has few operations on bfloat16. The weights are float32 in either case."""
    if isinstance(policy, JointPolicy):
        return JointPolicy({name: _in_float32(own) for name, own in policy.policies.items()})
    model = policy.model
    if model.config.compute_dtype == "float32":
        return policy
    config = NetworkConfig.unchecked(vars(model.config) | {"compute_dtype": "float32"})
    model = Model(config, model.raw_obs_space, model.actions.tree, model.joint_space)
    return policy.replace(model=model)


def _obs_space(policy: Policy | JointPolicy) -> PyTree:
    """What the exported function takes: with several agents, a dict by agent."""
    if isinstance(policy, Policy):
        return _for_actor(policy.model.raw_obs_space)
    return {agent: _obs_space(own) for own in policy.policies.values() for agent in own.agents}


def _for_actor(tree: PyTree) -> PyTree:
    if not isinstance(tree, dict):
        return tree
    if spaces.is_bare(tree) and not isinstance(tree[spaces.BARE_KEY], dict):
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

    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # it warns of types that it then infers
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
            output_names=[f"unshaped_{name}" for name in outputs],
        )
        _shape_outputs(model.graph, outputs)
        onnxruntime.set_default_logger_severity(3)
        session = onnxruntime.InferenceSession(model.SerializeToString())
    # A user's network may hold any operation, and the converter has no error type of its own.
    except Exception as error:
        raise UsageError(
            f"This policy can't be converted to ONNX opset {opset}: {str(error)[:200]}. "
            "Export to a .jax file."
        ) from error

    _check_against(session, jax.jit(act), space, carry)
    for name, value in timing.items():
        model.metadata_props.add(key=name, value=str(value))
    return model.SerializeToString()


def _shape_outputs(graph: Any, outputs: dict[str, Any]) -> None:
    """The converter loses an output's last reshape where another use of that output undoes it."""
    from onnx import helper, numpy_helper

    for output, (name, like) in zip(graph.output, outputs.items(), strict=True):
        shape = numpy_helper.from_array(np.array(like.shape, np.int64), f"shape_of_{name}")
        graph.initializer.append(shape)
        graph.node.append(helper.make_node("Reshape", [output.name, shape.name], [name]))
        dtype = output.type.tensor_type.elem_type
        output.CopyFrom(helper.make_tensor_value_info(name, dtype, like.shape))


def _check_against(
    session: Any, act: Callable[..., PyTree], space: PyTree, carry: list[Any]
) -> None:
    """Refuse a conversion that answers otherwise than `act` along one random episode."""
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


def _named(names: Sequence[str], trees: Sequence[PyTree]) -> dict[str, Any]:
    parts = (spaces.named_parts({name: tree}) for name, tree in zip(names, trees, strict=False))
    return {path: x for each in parts for path, x in each.items()}


def _random(generator: np.random.Generator, part: Any) -> np.ndarray:
    value = generator.uniform(*spaces.finite_range(part))
    if not spaces.is_real(part):
        value = np.clip(np.round(value), *spaces.bounds(part))
    return np.asarray(value, spaces.dtype_of(part))
