"""Exporting a policy and its normaliser as one file, for programs that don't have purejaxppo.

The carry is what a policy remembers from one step to the next, such as a recurrent state.
"""

import dataclasses
import json
import logging
from collections.abc import Callable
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
        # Six significant digits turn 0.060000000000000005 into 0.06.
        timing["seconds_between_calls"] = float(f"{action_repeat * seconds_per_step:.6g}")
    return timing


def export_policy(
    policy: Policy | JointPolicy,
    path: Path,
    greedy: bool,
    opset: int | None,
    timing: dict[str, float],
) -> bytes:
    """Return the content of the exported file, without writing it.

    The exported function takes the observation, then the carry if the policy has memory or a
    history, and then a seed if it samples. It returns the action, and the next carry if it has
    one. The carry is one flat vector, and every array has a leading batch axis.

    Args:
        policy: The policy to export.
        path: If it ends in .onnx, the format is ONNX. Otherwise it is that of `jax.export`.
        greedy: Whether the policy takes its most likely action, or samples one.
        opset: The version of ONNX's operators, or None for the default.
        timing: The result of `call_timing`, which becomes the file's metadata.
    """
    is_onnx = path.suffix.lower() == ".onnx"
    if is_onnx:
        policy = _in_float32(policy)
    obs_space = _obs_space(policy)
    example_obs = spaces.zeros(obs_space)
    _, carry_shapes = jax.eval_shape(policy.act, example_obs)
    zero_carry = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), carry_shapes)
    flat_carry, unflatten_carry = ravel_pytree(zero_carry)
    has_carry = flat_carry.size > 0
    carry_args = [flat_carry] if has_carry else []

    def act(obs: PyTree, *carry_and_seed: jax.Array) -> Any:
        key = None if greedy else jax.random.key(carry_and_seed[-1])
        if not has_carry:
            action, _ = policy.act(obs, None, key)
            return action
        action, next_carry = policy.act(obs, unflatten_carry(carry_and_seed[0]), key)
        flat_next_carry, _ = ravel_pytree(next_carry)
        return action, flat_next_carry

    if is_onnx:
        if not greedy:
            raise UsageError(
                "ONNX takes greedy policies, but this one samples. Export to a .jax file, or ask "
                "for deterministic actions with --greedy, or greedy=True."
            )
        opset = whole(1)("opset", _ONNX_OPSET if opset is None else opset)
        return _as_onnx(act, obs_space, carry_args, opset, timing)

    if opset is not None:
        raise UsageError(f"opset concerns ONNX, but {path.name} doesn't end in .onnx.")
    example_args = [example_obs, *carry_args]
    if not greedy:
        example_args.append(np.uint32(0))
    return _as_jax_export(act, example_args, timing)


def _in_float32(policy: Any) -> Any:
    """The policy, set to compute in float32, since onnxruntime has few operations on bfloat16.

    The weights are stored in float32 either way.
    """
    if isinstance(policy, JointPolicy):
        return JointPolicy({name: _in_float32(part) for name, part in policy.policies.items()})
    model = policy.model
    if model.config.compute_dtype == "float32":
        return policy
    config = NetworkConfig.unchecked(vars(model.config) | {"compute_dtype": "float32"})
    model = Model(config, model.raw_obs_space, model.actions.tree, model.joint_space)
    return policy.replace(model=model)


def _obs_space(policy: Policy | JointPolicy) -> PyTree:
    """The space of what the exported function observes. With several agents it is a dict."""
    if isinstance(policy, Policy):
        return _actor_space(policy.model.raw_obs_space)
    space_by_agent = {}
    for team_policy in policy.policies.values():
        for agent in team_policy.agents:
            space_by_agent[agent] = _obs_space(team_policy)
    return space_by_agent


def _actor_space(space: PyTree) -> PyTree:
    """An observation space without the part that only the critic sees."""
    if not isinstance(space, dict):
        return space
    if spaces.is_bare(space) and not isinstance(space[spaces.BARE_KEY], dict):
        return space[spaces.BARE_KEY]
    return {name: part for name, part in space.items() if name != spaces.CRITIC_KEY}


def _as_jax_export(
    act: Callable[..., PyTree], example_args: list[PyTree], timing: dict[str, float]
) -> bytes:
    """Serialise `act` for batches of any size. `example_args` have no batch axis."""
    batch_shape = jax.export.symbolic_shape("batch")

    def batched(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*batch_shape, *array.shape), array.dtype)

    export = jax.export.export(jax.jit(jax.vmap(act)), platforms=_PLATFORMS)
    exported = export(*jax.tree.map(batched, example_args))
    # The format has no place for metadata, but it keeps the function's name.
    exported = dataclasses.replace(exported, fun_name=json.dumps(timing))
    return bytes(exported.serialize())


def _as_onnx(
    act: Callable[..., PyTree],
    obs_space: PyTree,
    carry_args: list[Any],
    opset: int,
    timing: dict[str, float],
) -> bytes:
    """Convert `act` for batches of one, and check the result.

    `carry_args` holds the first carry, or is empty if the policy has none.
    """
    require_extra("jax2onnx", "onnx", "ONNX")
    import jax2onnx
    import onnxruntime

    # This logger warns of missing types, which the converter then infers.
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    obs = spaces.zeros(obs_space, (1,))
    batched_carry_args = [carry[None] for carry in carry_args]
    # The converter patches jax.numpy while it traces, and jit's caches would keep those patches.
    # So `act` is traced beforehand, and the converter sees only its jaxpr.
    trace = jax.make_jaxpr(jax.vmap(act), return_shape=True)
    traced, results = trace(obs, *batched_carry_args)
    inputs = _onnx_inputs(obs, batched_carry_args)
    if carry_args:
        action, next_carry = results
        outputs = spaces.named_parts({"action": action}) | {"next_carry": next_carry}
    else:
        outputs = spaces.named_parts({"action": results})
    try:
        model: Any = jax2onnx.to_onnx(
            lambda *args: jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *args),
            [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in inputs.values()],
            model_name="policy",
            opset=opset,
            input_names=list(inputs),
            output_names=[f"unshaped_{name}" for name in outputs],
        )
        _reshape_outputs(model.graph, outputs)
        onnxruntime.set_default_logger_severity(3)  # Level 3 logs only errors.
        session = onnxruntime.InferenceSession(model.SerializeToString())
    # A user's network may hold any operation, and the converter has no error type of its own.
    except Exception as error:
        raise UsageError(
            f"This policy can't be converted to ONNX opset {opset}: {str(error)[:200]}. "
            "Export to a .jax file."
        ) from error

    _check_conversion(session, jax.jit(act), obs_space, carry_args)
    for name, value in timing.items():
        model.metadata_props.add(key=name, value=str(value))
    return model.SerializeToString()


def _onnx_inputs(obs: PyTree, carry_args: list[Any]) -> dict[str, Any]:
    """The arrays by their names in the ONNX model, such as `obs.image` and `carry`."""
    inputs = spaces.named_parts({"obs": obs})
    if carry_args:
        inputs["carry"] = carry_args[0]
    return inputs


def _reshape_outputs(graph: Any, outputs: dict[str, Any]) -> None:
    """Add a last node to each of the graph's outputs, which gives it its name and its shape.

    The converter drops an output's last reshape if another use of that output undoes it.
    """
    from onnx import helper, numpy_helper

    for output, (name, expected) in zip(graph.output, outputs.items(), strict=True):
        shape = numpy_helper.from_array(np.array(expected.shape, np.int64), f"shape_of_{name}")
        graph.initializer.append(shape)
        graph.node.append(helper.make_node("Reshape", [output.name, shape.name], [name]))
        dtype = output.type.tensor_type.elem_type
        output.CopyFrom(helper.make_tensor_value_info(name, dtype, expected.shape))


def _check_conversion(
    session: Any, act: Callable[..., PyTree], obs_space: PyTree, carry_args: list[Any]
) -> None:
    """Refuse an ONNX model whose outputs differ from those of `act` on random observations."""
    generator = np.random.default_rng(0)
    for _ in range(_CHECKED_OBSERVATIONS):
        obs = jax.tree.map(lambda part: _random_value(generator, part), obs_space)
        inputs = _onnx_inputs(obs, carry_args)
        batched_inputs = {name: np.asarray(array)[None] for name, array in inputs.items()}
        jax_outputs = jax.tree.leaves(act(obs, *carry_args))
        onnx_outputs = session.run(None, batched_inputs)
        for onnx_output, jax_output in zip(onnx_outputs, jax_outputs, strict=True):
            if not np.allclose(onnx_output[0], jax_output, rtol=1e-2, atol=1e-2):
                raise UsageError(
                    "The ONNX model doesn't act as the policy does. Export to a .jax file."
                )
        if carry_args:
            carry_args = [jax_outputs[-1]]


def _random_value(generator: np.random.Generator, space: Any) -> np.ndarray:
    """A random value from `space`, which is one leaf of an observation space."""
    low, high = spaces.finite_range(space)
    value = generator.uniform(low, high)
    if not spaces.is_real(space):
        value = np.clip(np.round(value), *spaces.bounds(space))
    return np.asarray(value, spaces.dtype_of(space))
