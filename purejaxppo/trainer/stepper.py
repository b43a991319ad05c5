"""What stands around the algorithm's iteration: schedules, opponents, scores and guards."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import AxisName, Config, Hyper, PyTree, refuse_unless_stored
from purejaxppo.config.extra import Extra, Reads
from purejaxppo.config.settings import Table, own_name
from purejaxppo.environments import episodes
from purejaxppo.environments.randomized import RandomizedVectorEnv
from purejaxppo.environments.spaces import named_parts
from purejaxppo.environments.vector import VectorEnv, strongly_typed
from purejaxppo.ppo import schedules
from purejaxppo.ppo.algorithm import extension_context, iteration
from purejaxppo.ppo.learner import Learner
from purejaxppo.ppo.state import Metrics, TrainState
from purejaxppo.trainer import extensions, guards
from purejaxppo.trainer.extension_checks import named_freely
from purejaxppo.trainer.policy_groups import PolicyGroup, each_policy
from purejaxppo.trainer.schedule import Schedule, scheduled_hyper, scheduled_params
from purejaxppo.trainer.self_play import Opponents
from purejaxppo.trainer.training_envs import GroupedEnvs


class Stepper:
    """The first state, and the step from one state to the next."""

    def __init__(self, envs: VectorEnv, groups: Mapping[str, PolicyGroup], config: Config) -> None:
        self._envs, self._groups, self._config, self._reads = envs, groups, config, Reads()
        self._schedule = Schedule(config.schedule, envs.default_params, list(groups))
        self._sharing = extensions.sharing_the_environment(groups)
        self.opponents = Opponents(envs, list(groups.values()), config)
        self._check_writers(self._schedule.written_params)

    def first_state(self, key: jax.Array, hyper: Hyper, env_params: PyTree) -> TrainState:
        run_key, env_key, *policy_keys = jax.random.split(key, 2 + len(self._groups))
        groups, config = self._groups.items(), self._config
        rows = {name: config.num_envs * len(group.agents) for name, group in groups}
        state = extensions.without_rows(
            TrainState(
                key=run_key,
                iteration=jnp.zeros((), jnp.int32),
                progress=jnp.zeros((), jnp.float32),
                hyper=hyper,
                env_params=strongly_typed(env_params),
                learners={
                    n: g.learner.init(k) for (n, g), k in zip(groups, policy_keys, strict=True)
                },
                episodes=None,  # type: ignore[arg-type]
                carries={name: group.model.blank_carry(rows[name]) for name, group in groups},
                discounted_returns={name: jnp.zeros(rows[name], jnp.float32) for name in rows},
                extension_rows={},
                past_selves={},
            )
        )
        by_row = {name: _repeated(one, rows[name]) for name, one in state.extension_rows.items()}
        state = state.replace(extension_rows=by_row, past_selves=self.opponents.empty_pool(state))
        state = self.opponents.remember(state)
        now, _ = self._as_of_now(state, {name: group.learner for name, group in groups})
        envs = self.opponents.in_training(self._envs, state)
        first = episodes.begin(envs, env_key, now.env_params, config.num_envs, config.stagger)
        return state.replace(episodes=first)

    def step(self, before: TrainState, axis_name: AxisName) -> tuple[TrainState, Metrics]:
        key = jax.random.fold_in(before.key, before.iteration)
        if axis_name:
            key = jax.random.fold_in(key, jax.lax.axis_index(axis_name))
        learners = {name: group.kernels.learner(axis_name) for name, group in self._groups.items()}
        dropped: dict[str, jax.Array] = {}
        learners = {name: guards.guard_postprocess(x, dropped) for name, x in learners.items()}
        now, scheduled = self._as_of_now(self.opponents.remember(before), learners)
        count, playing = len(before.episodes.steps), self.opponents.in_training(self._envs, now)
        envs = GroupedEnvs(playing, self._groups, self._config, now.env_params, count, axis_name)

        state: Any = now.replace(episodes=envs.begin_scoring(before.episodes))
        state, learned = iteration(partial(each_policy, learners), envs, state, key)
        state, learned = guards.restore_overflowed_statistics(before, state, learned, axis_name)

        metrics = {
            f"schedule/{name}": x.astype(jnp.float32) for name, x in scheduled.items() if not x.ndim
        }
        for name, played in envs.metrics(state.episodes).items():
            own = played | learned[name]
            own = self._with_losses_counted(own, name, dropped.get(name, 0))
            prefix = f"{name}/" if self._envs.is_multi_agent else ""
            metrics |= {
                prefix + n: x for n, x in named_freely(own, extensions.METRIC_PREFIX).items()
            }
        after = state.replace(
            episodes=state.episodes.episodes, hyper=before.hyper, env_params=before.env_params
        )
        return extensions.with_one_state(extensions.without_rows(after), self._sharing), metrics

    def final_env_params(self, state: TrainState) -> PyTree:
        if not any(name.startswith("env_params.") for name in self._config.schedule):
            return state.env_params
        values = self._schedule.values(jnp.ones((), jnp.float32), self._noting_reads(state.hyper))
        return scheduled_params(state.env_params, values)

    def has_no_rate_left(self, hyper: Hyper, progress: float) -> bool:
        """Whether a schedule has brought a learning rate to 0 for good."""
        values = self._schedule.values(jnp.float32(progress), hyper) if progress >= 1 else {}
        return any(own_name(name) == "lr" and x == 0 for name, x in values.items())

    def extra_names(self, hyper: Hyper) -> set[str]:
        own = map(own_name, (*named_parts(hyper), *self._config.schedule))
        return {name.removeprefix("extra.") for name in own if name.startswith("extra.")}

    def unread_extras(self, hyper: Hyper) -> dict[str, str]:
        """Once a step has been traced, a sentence for each `extra` that it didn't read."""
        sentences = {}
        for name in sorted(self.extra_names(hyper) - self._reads.names):
            nearest = get_close_matches(name, self._reads.names, n=1, cutoff=0.4)
            advice = (
                f"Did you mean extra.{nearest[0]}?" if nearest else "Add its extension, or drop it."
            )
            sentences[name] = f"Nothing reads extra.{name}. {advice}"
        return sentences

    def _as_of_now(
        self, state: TrainState, learners: Mapping[str, Learner]
    ) -> tuple[TrainState, Metrics]:
        """The state with the numbers and parameters of its iteration, and the scheduled values."""
        state, hyper = extensions.with_rows(state), self._noting_reads(state.hyper)
        progress = schedules.progress(self._config, state)
        values = self._schedule.values(progress, hyper)
        hyper, params = scheduled_hyper(hyper, values), scheduled_params(state.env_params, values)
        writers = self._schedule.written_params
        for i, (name, group) in enumerate(self._groups.items()):
            for extension in group.extensions.having("env_params") if group.extensions else ():
                if (name, extension) in self._sharing:
                    continue
                learner, own, before = learners[name], state.learners[name], named_parts(params)
                # Without the device's number, so that all devices get the same parameters.
                key = jax.random.fold_in(jax.random.fold_in(state.key, state.iteration), 2**30 + i)
                numbers = schedules.current_hyper(learner, own, hyper, state.iteration)
                context = extension_context(learner, own, key, numbers, progress, {})
                assert group.extensions
                params = group.extensions.env_params(extension, own, params, context)
                written = {
                    n: extension for n, x in named_parts(params).items() if x is not before[n]
                }
                self._check_writers(written, writers)
                writers |= written
        return state.replace(progress=progress, hyper=hyper, env_params=params), values

    def _check_writers(self, new: Mapping[str, str], earlier: Mapping[str, str] = Table()) -> None:
        """By each of `env_params` that they write: who does."""
        for name, writer in new.items():
            is_drawn = isinstance(self._envs, RandomizedVectorEnv) and self._envs.replaces(name)
            if other := earlier.get(name, "randomize" * is_drawn):
                refuse_unless_stored(
                    f"{writer} and {other} both set env_params.{name}, so one would have no effect "
                    "or a false log. Drop one, or let a function in randomize scale the parameter."
                )

    def _with_losses_counted(self, own: Metrics, policy: str, dropped: Any) -> Metrics:
        """`lost_share` is of the steps or of the updates, whichever lost more to bad numbers."""
        own, steps = dict(own), self._config.batch_steps * len(self._groups[policy].agents)
        in_losses = jnp.round(own.pop(extensions.SPOILT_SHARE, 0.0) * steps).astype(jnp.int32)
        own["nonfinite_steps"] += dropped + own.pop(extensions.DROPPED, 0) + in_losses
        of_steps = own["nonfinite_steps"].astype(jnp.float32) / steps
        return own | {"lost_share": jnp.minimum(jnp.fmax(own.get("lost_share", 0.0), of_steps), 1)}

    def _noting_reads(self, hyper: Hyper) -> Hyper:
        return hyper.replace(extra=Extra(hyper.extra, self._reads))


def _repeated(one: PyTree, rows: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (rows, *x.shape)), one)
