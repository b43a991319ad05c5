"""One iteration: a rollout of all policies together, and then each one's learning."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.config import AxisName, Config, Hyper, PyTree
from purejaxppo.config.extra import Extra, Reads
from purejaxppo.config.settings import Table
from purejaxppo.core.extension import Context
from purejaxppo.core.learner import Learner
from purejaxppo.core.rollout import collect_rollout
from purejaxppo.core.state import LearnerState, Metrics, TrainState
from purejaxppo.environments import episodes
from purejaxppo.environments.randomized import RandomizedVectorEnv
from purejaxppo.environments.spaces import named_parts
from purejaxppo.environments.vector import VectorEnv, strongly_typed
from purejaxppo.kernels.hardware import device_memory
from purejaxppo.trainer import answers, extensions
from purejaxppo.trainer.learning import Experience, learn_from
from purejaxppo.trainer.levels import LevelChoice
from purejaxppo.trainer.schedule import Schedule, scheduled_hyper, scheduled_params
from purejaxppo.trainer.self_play import Opponents
from purejaxppo.trainer.simulator import TeamSimulator
from purejaxppo.trainer.teams import Team
from purejaxppo.trainer.training_envs import TeamEnvs
from purejaxppo.trainer.wrapped_envs import wrapped


class Now(NamedTuple):
    """What holds in one iteration, once schedules and curricula have had their say."""

    progress: jax.Array
    scheduled: Metrics
    env_params: PyTree
    hypers: dict[str, Hyper]  # by policy
    states: dict[str, LearnerState]  # with their extensions' rows


class _SetUp(NamedTuple):
    """What stands ready before an iteration's rollout. The dicts are by policy."""

    now: Now
    learners: dict[str, Learner]
    states: dict[str, LearnerState]
    level_metrics: dict[str, Any]
    envs: TeamEnvs
    rollout_key: jax.Array
    update_keys: list[jax.Array]


class Iteration:
    """The first state, and the step from one state to the next."""

    def __init__(
        self,
        envs: VectorEnv,
        teams: Mapping[str, Team],
        config: Config,
        refuse: Callable[[str], None],
    ) -> None:
        self._refuse = refuse
        self._envs, self._teams, self._config, self.reads = envs, teams, config, Reads()
        self.schedule = Schedule(config, envs.default_params, list(teams))
        for fault in self.schedule.faults:
            refuse(fault)
        self.opponents = Opponents(envs, list(teams.values()), config)
        self._sharing = extensions.sharing_the_environment(
            {n: x.extensions for n, x in teams.items()}
        )
        self._levels = LevelChoice(envs, teams, config, self._sharing)
        self._check_writers(self.schedule.written_params)

    def first_state(self, key: jax.Array, hyper: Hyper, env_params: PyTree) -> TrainState:
        run_key, env_key, *policy_keys = jax.random.split(key, 2 + len(self._teams))
        teams, config = self._teams.items(), self._config
        rows = {name: config.num_envs * len(team.agents) for name, team in teams}
        first = {name: team.init(k) for (name, team), k in zip(teams, policy_keys, strict=True)}
        self._check_size([own.algorithm for own in first.values()])
        learners, one_row = extensions.without_rows(first)
        state = TrainState(
            key=run_key,
            iteration=jnp.zeros((), jnp.int32),
            progress=jnp.zeros((), jnp.float32),
            hyper=hyper,
            env_params=strongly_typed(env_params),
            learners=learners,
            episodes=None,  # type: ignore[arg-type]
            carries={name: team.model.blank_carry(rows[name]) for name, team in teams},
            discounted_returns={name: jnp.zeros(rows[name], jnp.float32) for name in rows},
            extension_rows={name: _repeated(one, rows[name]) for name, one in one_row.items()},
            past_selves={},
        )
        state = self.opponents.remember(state.replace(past_selves=self.opponents.empty_pool(state)))
        envs = wrapped(self.opponents.in_training(self._envs, state), self._teams)
        params, levels = self._now(state, ()).env_params, self._levels.first(env_key)
        begun = episodes.begin(envs, env_key, params, config.num_envs, config.stagger, levels)
        return state.replace(episodes=begun)

    def step(self, state: TrainState, axis_name: AxisName) -> tuple[TrainState, Metrics]:
        device = jax.lax.axis_index(axis_name) if axis_name else None
        state = self.opponents.remember(state)
        now, learners, states, of_levels, envs, rollout_key, update_keys = self._set_up(
            state, axis_name, device
        )
        start = envs.begin_scoring(state.episodes), state.carries
        (scored, carries), decisions, feedback = collect_rollout(
            learners, states, now.hypers, envs, start, rollout_key
        )

        returns, scores = dict(state.discounted_returns), envs.metrics(scored)
        metrics = {
            f"schedule/{n}": x.astype("float32") for n, x in now.scheduled.items() if not x.ndim
        }
        for (name, team), own_key in zip(self._teams.items(), update_keys, strict=True):
            simulator = self._without_simulator or TeamSimulator(
                envs, name, start[0], rollout_key, decisions[name].action
            )
            learner = dataclasses.replace(learners[name], simulator_or_reason=simulator)
            states[name], returns[name], own = learn_from(
                Experience(decisions[name], feedback[name], scores[name]),
                team, learner, states[name], returns[name], now.hypers[name], own_key,
            )  # fmt: skip
            own = answers.merged(own, of_levels[name])
            metrics |= {f"{name}/" * self._envs.is_multi_agent + n: x for n, x in own.items()}

        states, extension_rows = extensions.without_rows(states)
        return state.replace(
            iteration=state.iteration + 1,
            progress=now.progress,
            learners=extensions.with_one_state(states, self._sharing),
            episodes=scored.episodes,
            carries=carries,
            discounted_returns=returns,
            extension_rows=extension_rows,
        ), metrics

    def replay_rollout(self, state: TrainState, device: int | None) -> jax.Array:
        """Play the rollout of `step` alone, and say which environments lost a step to a NaN.

        If the environments were split over devices, `state` holds those of this `device`.
        """
        own = self._set_up(state, (), device)
        start = own.envs.begin_scoring(state.episodes), state.carries
        (scored, _), _, _ = collect_rollout(
            own.learners, own.states, own.now.hypers, own.envs, start, own.rollout_key
        )
        return own.envs.have_lost_steps(scored)

    def _set_up(self, state: TrainState, axis_name: AxisName, device: Any) -> _SetUp:
        key = jax.random.fold_in(state.key, state.iteration)
        if device is not None:
            key = jax.random.fold_in(key, device)
        rollout_key, *update_keys = jax.random.split(key, 1 + len(self._teams))
        now, playing = self._now(state, axis_name), self.opponents.in_training(self._envs, state)
        learners = {name: x.learner_at(now.progress, axis_name) for name, x in self._teams.items()}
        count = len(state.episodes.steps)
        states, levels, of_levels = self._levels.choose(
            playing, now.env_params, learners, now.states, now.hypers, key, count
        )
        envs = TeamEnvs(
            playing, self._teams, self._config, now.env_params, count, axis_name, levels
        )
        return _SetUp(now, learners, states, of_levels, envs, rollout_key, update_keys)

    @property
    def _without_simulator(self) -> str | None:
        """Why an algorithm can't step the environments by itself, if it can't."""
        if self._envs.on_host:
            return "it needs a JAX environment"
        if len(self._teams) > 1:
            return 'it needs one policy for all agents: set policy_of = "shared"'
        return None

    def _now(self, state: TrainState, axis_name: AxisName) -> Now:
        # In a run that was extended, the progress waits until the longer run has caught up.
        share = jnp.minimum(state.iteration / max(self._config.iterations - 1, 1), 1.0)
        share = share.astype(jnp.float32)
        progress = jnp.maximum(share, state.progress)
        hyper = state.hyper.with_values(extra=Extra(state.hyper.extra, self.reads))
        values = self.schedule.values(progress, share, hyper)
        hyper, params = scheduled_hyper(hyper, values), scheduled_params(state.env_params, values)
        hypers = {name: team.hyper_at(hyper, state.iteration) for name, team in self._teams.items()}
        states = extensions.with_rows(state.learners, state.extension_rows)

        writers = self.schedule.written_params
        for i, (name, team) in enumerate(self._teams.items()):
            for extension in team.extensions.having("env_params"):
                if (name, extension) in self._sharing:
                    continue
                # Without the device's number, so that all devices get the same parameters.
                key = jax.random.fold_in(jax.random.fold_in(state.key, state.iteration), 2**30 + i)
                learner, before = team.learner_at(progress, axis_name), named_parts(params)
                context = Context(key, hypers[name], progress, {}, learner, states[name])
                params = team.extensions.env_params(extension, states[name], params, context)
                written = {
                    n: extension for n, x in named_parts(params).items() if x is not before[n]
                }
                self._check_writers(written, writers)
                writers |= written
        return Now(progress, values, params, hypers, states)

    def _check_size(self, kept_by_algorithms: PyTree) -> None:
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(kept_by_algorithms))
        if size > device_memory():
            self._refuse(
                f"The algorithm's state, such as a replay buffer, takes {size / 1e9:.3g} GB, but "
                f"this device has room for {device_memory() / 1e9:.3g} GB. Make it smaller, as "
                "with buffer_size."
            )

    def _check_writers(self, new: Mapping[str, str], earlier: Mapping[str, str] = Table()) -> None:
        """By each of `env_params` that they write: who does."""
        for name, writer in new.items():
            is_drawn = isinstance(self._envs, RandomizedVectorEnv) and self._envs.replaces(name)
            if other := earlier.get(name, "randomize" * is_drawn):
                self._refuse(
                    f"{writer} and {other} both set env_params.{name}, so one would have no effect "
                    "or a false log. Drop one, or let a function in randomize scale the parameter."
                )


def _repeated(one: PyTree, rows: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (rows, *x.shape)), one)
