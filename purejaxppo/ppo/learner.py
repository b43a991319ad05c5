"""What is fixed about one policy, and how its network is called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from purejaxppo.config import AxisName, Config, Hyper, Number, PyTree
from purejaxppo.kernels.batching import member_by_member
from purejaxppo.networks.model import Model, Outputs, sort_inputs
from purejaxppo.ppo.extension import ExtensionLoss, Extensions
from purejaxppo.ppo.normalisers import Moments, ObsStats, normalise_obs, start_obs_stats
from purejaxppo.ppo.objectives import Objective
from purejaxppo.ppo.state import LearnerState, Metrics

if TYPE_CHECKING:
    from purejaxppo.ppo.rollout import Rollout


@dataclass(frozen=True)
class Learner:
    """One policy's settings and functions. The trainer builds it from `Config`."""

    name: str
    config: Config
    model: Model  # actor and critic
    objective: Objective  # the policy's loss for each sample: see objectives.py
    adapts_kl: bool  # the objective has a KL penalty, whose weight follows `kl_rule`
    make_optimizer: Callable[[Number], optax.GradientTransformation]  # from a learning rate
    postprocess: Callable[["Rollout", Hyper], "Rollout"]  # the user's, or else no change
    is_finite: Callable[[PyTree], jax.Array]  # a gradient step is skipped unless this holds
    extensions: Extensions | None = None
    extension_loss: ExtensionLoss | None = None  # theirs, during an iteration
    axis_name: AxisName = ()
    # `run_epochs` as a GPU kernel, around the same `sample_losses` and `apply_gradient`.
    fused_epochs: Callable[..., tuple[LearnerState, Metrics]] | None = None

    def init(self, key: jax.Array) -> LearnerState:
        params = member_by_member(self.model.init)(key)
        extension_states: dict[str, PyTree] = {}
        if self.extensions:
            trained, extension_states = self.extensions.init(jax.random.fold_in(key, 1))
            params = {**params, "extensions": trained} if trained else params
        rule = self.config.scaling
        return LearnerState(
            params=params,
            opt_state=self.make_optimizer(1.0).init(ravel_pytree(params)[0]),
            obs_stats=start_obs_stats(self.model.spaces, self.model.normalised_parts(), rule),
            return_stats=Moments.start(rule=rule),
            lr_multiplier=jnp.ones((), jnp.float32),
            kl_multiplier=jnp.ones((), jnp.float32),
            extensions=extension_states,
        )

    def unused_settings(self) -> set[str]:
        """Those that matter only to a part of the algorithm that is switched off."""
        config, unused = self.config, set() if self.config.normalize_reward else {"reward_clip"}
        unused |= set() if self.adapts_kl else {"kl_rule", "kl_coef"}
        return (
            unused if self.adapts_kl or config.kl_stop or config.kl_lr else unused | {"kl_target"}
        )


class EachPolicy(Protocol):
    """The loop over policies: `function(learner, *its own entry of each argument)` for each.

    Arguments and results have an entry for each policy. Most runs have just one.
    """

    def __call__(self, function: Callable[..., Any], *by_policy: Any) -> Any: ...


class Observation(NamedTuple):
    """What a policy sees at one step. It has a row for each of its agents in each environment."""

    own: PyTree
    joint: PyTree  # all agents' observations for a central critic, or None
    first: jax.Array  # this step begins an episode


def forward(
    model: Model, params: PyTree, obs_stats: ObsStats, carry: PyTree, obs: Observation
) -> Outputs:
    """The network on one step [rows, ...], as a window of length 1."""
    inputs, first = jax.tree.map(lambda x: x[:, None], (sort_inputs(obs.own, obs.joint), obs.first))
    carry, *outputs = model.apply(params, carry, normalise_obs(obs_stats, inputs), first)
    return Outputs(carry, *jax.tree.map(lambda x: x[:, 0], outputs))
