"""Short-Horizon Actor-Critic. Xu et al. 2022, arXiv:2204.07137.

The actor follows the gradient of its return through the simulator, for one rollout's length. The
critic stands for all that comes later. It needs a JAX environment with smooth rewards.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo import core
from purejaxppo.core import Config, Hyper, Learner, LearnerState, Metrics, PyTree, Rollout
from purejaxppo.networks import ActionDistribution, ActionSpace, Head, Outputs


def heads(config: Config, actions: ActionSpace) -> dict[str, Head]:
    if actions.has_choices:
        raise core.UsageError(f"A gradient needs continuous actions, but these are {actions.tree}.")
    return {
        "actor": Head(actions.num_outputs, gain=0.01),
        "critic": Head(1, trunk="critic", is_value=True),
    }


def interpret(config: Config, heads: dict[str, Any], actions: ActionSpace, mask: PyTree) -> Any:
    return actions.distribution(heads["actor"], heads["log_std"], mask), heads["critic"][..., 0]


def init(learner: Learner, state: LearnerState, key: jax.Array) -> PyTree:
    """The actor has an optimiser's state of its own, since it takes far fewer steps."""
    return learner.init_optimizer(state.params)


def act(learner: Learner, outputs: Outputs, hyper: Hyper) -> ActionDistribution:
    return outputs.distribution


def simulated_return(
    learner: Learner, state: LearnerState, params: PyTree, hyper: Hyper, key: jax.Array
) -> jax.Array:
    """Σ γᵗ r + γʰ V(s), from where the rollout began, as a function of the actor's `params`."""
    simulator = learner.simulator
    rows = len(jax.tree.leaves(simulator.observe(simulator.start))[0])

    def step(carry: Any, inputs: Any) -> tuple[Any, jax.Array]:
        (env_state, discount), (key, is_last) = carry, inputs
        action_key, step_key = jax.random.split(key)
        policy = learner.apply(state, simulator.observe(env_state), params).distribution
        action = policy.sample(learner.actions.noise(action_key, (rows,)))
        env_state, result = simulator.step(env_state, action, step_key)

        # This is the critic of `state`, so the gradient passes through it, and doesn't train it.
        value = learner.apply(state, result.next_obs).value
        bootstraps = (result.truncated | is_last) & ~result.terminated
        reward = learner.scale_rewards(state, result.reward, hyper)
        earned = discount * (reward + hyper.gamma * jnp.where(bootstraps, value, 0.0))
        discount = jnp.where(result.terminated | result.truncated, 1.0, hyper.gamma * discount)
        return (env_state, discount), jnp.where(result.valid, earned, 0.0)

    steps = learner.config.rollout_steps
    inputs = jax.random.split(key, steps), jnp.arange(steps) == steps - 1
    _, earned = jax.lax.scan(step, (simulator.start, jnp.ones(rows)), inputs)
    return earned.mean()


class Sample(NamedTuple):
    target: jax.Array


def learn(
    learner: Learner, state: LearnerState, rollout: Rollout, hyper: Hyper, key: jax.Array
) -> tuple[LearnerState, Metrics]:
    """One step for the actor through the simulator, and then epochs for the critic."""
    actor_key, critic_key = jax.random.split(key)

    def actor_loss(params: PyTree) -> tuple[jax.Array, Metrics]:
        loss = -simulated_return(learner, state, params, hyper, actor_key)
        return loss, {"actor_loss": loss}

    params, actor_opt_state, of_actor = core.gradient_step(
        learner, actor_loss, state.params, state.algorithm, hyper
    )
    state = state.replace(params=params, algorithm=actor_opt_state)

    rollout = rollout.replace(reward=learner.scale_rewards(state, rollout.reward, hyper))
    samples = Sample(core.lambda_returns(rollout, hyper.gamma, hyper.td_lambda)[1])
    state, of_critic = core.run_epochs(learner, state, rollout, samples, loss, hyper, critic_key)
    lost_share = jnp.maximum(of_actor["lost_share"], of_critic["lost_share"])
    return state, of_critic | of_actor | {"lost_share": lost_share}


def loss(params: PyTree, outputs: Outputs, sample: Sample, hyper: Hyper) -> Any:
    value_loss = 0.5 * (outputs.value - sample.target) ** 2
    return value_loss, {"value_loss": value_loss}


FAMILY = "shac"
DEFAULTS = {
    "num_envs": 32,
    "rollout_steps": 16,
    "lr": 3e-3,
    "activation": "silu",
    "layer_norm": True,
    "distribution": "tanh_normal",
}
LACKS = (
    *("shared", "central_critic", "memory", "memory_size", "memory_options", "window"),
    "added_advantage",
)
SETTINGS = {"td_lambda": core.hyperparameter(0.95, core.fraction, "The λ of the critic's targets.")}
CHARTS = {"actor_loss": {"title": "Actor's loss"}, "value_loss": {"title": "Value loss"}}
SIGNS: list[Any] = []
