"""Flow Policy Optimization. McAllister et al. 2025, arXiv:2507.21053.

The policy is a flow: it turns noise into an action by following a learned velocity for a few
steps. Such a policy has no `log_prob`. So in PPO's ratio, the flow matching loss takes its place.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

from purejaxppo import core
from purejaxppo.core import Config, Hyper, Learner, LearnerState, Metrics, PyTree, Rollout
from purejaxppo.networks import ActionSpace, Head, Outputs


class Velocity(nn.Module):
    """v(features, x, t), where `point` holds x and then t."""

    size: int

    @nn.compact
    def __call__(self, features: jax.Array, point: jax.Array) -> jax.Array:
        hidden = nn.silu(nn.Dense(64)(jnp.concatenate([features, point], -1)))
        return nn.Dense(self.size, kernel_init=nn.initializers.zeros)(hidden)


class Flow(struct.PyTreeNode):
    """From noise at t = 0 to an action at t = 1, by Euler's method."""

    velocity: Any
    actions: ActionSpace = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)

    def sample(self, noise: list[jax.Array]) -> PyTree:
        x = jnp.concatenate(noise, -1)
        for step in range(self.steps):
            t = jnp.full_like(x[..., :1], step / self.steps)
            x = x + self.velocity(jnp.concatenate([x, t], -1)) / self.steps
        return self.actions.from_vectors(x)

    def mode(self) -> PyTree:
        """Where the middle of the noise leads."""
        leading = self.velocity.features.shape[:-1]
        return self.sample([jnp.zeros((*leading, self.actions.num_outputs))])


def heads(config: Config, actions: ActionSpace) -> dict[str, Head]:
    if actions.has_choices:
        raise core.UsageError(f"A flow takes continuous actions, but these are {actions.tree}.")
    size = actions.num_outputs
    return {
        "velocity": Head(size, module=Velocity(size), inputs=size + 1),
        "critic": Head(1, trunk="critic", is_value=True),
    }


def interpret(config: Config, heads: dict[str, Any], actions: ActionSpace, mask: PyTree) -> Any:
    return Flow(heads["velocity"], actions, config.flow_steps), heads["critic"][..., 0]


def init(learner: Learner, state: LearnerState, key: jax.Array) -> PyTree:
    return {}


def act(learner: Learner, outputs: Outputs, hyper: Hyper) -> Any:
    return outputs.distribution


class Sample(NamedTuple):
    """`noise` and `time` have an axis of draws, which the old and the new policy both get."""

    action: jax.Array
    noise: jax.Array
    time: jax.Array
    old_error: jax.Array
    advantage: jax.Array
    target: jax.Array


def flow_error(outputs: Outputs, action: jax.Array, noise: jax.Array, time: jax.Array) -> Any:
    """For each draw, the flow matching loss: the error in the noise that the velocity implies."""
    velocity_at: Any = outputs.heads["velocity"]
    errors = []
    for draw in range(noise.shape[-2]):
        start, t = noise[..., draw, :], time[..., draw, :]
        x = (1 - t) * start + t * action
        velocity = velocity_at(jnp.concatenate([x, t], -1))
        errors.append(((x - t * velocity - start) ** 2).mean(-1))
    return jnp.stack(errors, -1)


def learn(
    learner: Learner, state: LearnerState, rollout: Rollout, hyper: Hyper, key: jax.Array
) -> tuple[LearnerState, Metrics]:
    noise_key, time_key, epochs_key = jax.random.split(key, 3)
    rollout = rollout.replace(reward=learner.scale_rewards(state, rollout.reward, hyper))
    advantage, target = core.lambda_returns(rollout, hyper.gamma, hyper.gae_lambda)

    action = learner.actions.as_vectors(rollout.action)
    shape = *rollout.valid.shape, learner.config.draws
    noise = jax.random.normal(noise_key, (*shape, action.shape[-1]))
    time = jax.random.uniform(time_key, (*shape, 1))
    old_error = flow_error(learner.apply(state, rollout.obs), action, noise, time)

    samples = Sample(action, noise, time, old_error, advantage, target)
    return core.run_epochs(
        learner, state, rollout, samples, loss, hyper, epochs_key, standardise=("advantage",)
    )


def loss(params: PyTree, outputs: Outputs, sample: Sample, hyper: Hyper) -> Any:
    """PPO's, with r = exp(old error − new error) for each draw.

    A worse action's error could grow without bound, so there a quadratic penalty takes the clip's
    place, as in Simple Policy Optimization (Xie et al. 2025, arXiv:2401.16025).
    """
    error = flow_error(outputs, sample.action, sample.noise, sample.time)
    ratio = jnp.exp(jnp.clip(sample.old_error - error, -3.0, 3.0))
    advantage = sample.advantage[..., None]
    clipped = jnp.minimum(ratio, 1 + hyper.clip) * advantage
    penalised = ratio * advantage - jnp.abs(advantage) * (ratio - 1) ** 2 / (2 * hyper.clip)
    policy_loss = -jnp.where(advantage > 0, clipped, penalised).mean(-1)
    value_loss = 0.5 * (outputs.value - sample.target) ** 2
    return policy_loss + 0.5 * value_loss, {"flow_error": error.mean(-1), "value_loss": value_loss}


FAMILY = "fpo"
DEFAULTS = {"epochs": 8}
LACKS = (
    *("distribution", "distribution_outputs", "state_dependent_std", "initial_std"),
    *("memory", "memory_size", "memory_options", "window", "added_advantage"),
)
SETTINGS = {
    "flow_steps": core.setting(8, core.whole(1), "Euler steps from noise to an action."),
    "draws": core.setting(8, core.whole(1), "Draws of noise and time for each action's loss."),
    "gae_lambda": core.hyperparameter(0.95, core.fraction, "GAE's λ."),
    "clip": core.hyperparameter(0.05, core.positive, "How far the ratio may leave 1."),
}
CHARTS = {"flow_error": {"title": "Flow matching loss"}, "value_loss": {"title": "Value loss"}}
SIGNS: list[Any] = []
