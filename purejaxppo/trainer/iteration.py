"""One iteration: a rollout of all policies together, and then each one's learning.

A `Team` holds what is fixed about one policy. An extension's *rows* are the part of its state that
it keeps for each row. A *level* is the seed of an episode's `reset`. A *duplicate* is an extension
that changes the environment, and that an earlier policy lists too, so it is skipped.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.config import AxisName, Config, Hyper, PyTree
from purejaxppo.config.extra import Extra, Reads
from purejaxppo.core.extension import Context
from purejaxppo.core.learner import Learner
from purejaxppo.core.rollout import collect_rollout
from purejaxppo.core.state import LearnerState, Metrics, TrainState
from purejaxppo.environments import episodes
from purejaxppo.environments.randomized import RandomizedVectorEnv
from purejaxppo.environments.spaces import named_parts
from purejaxppo.environments.vector import VectorEnv, strongly_typed
from purejaxppo.kernels.hardware import device_memory
from purejaxppo.trainer import answers, extension_state
from purejaxppo.trainer.extensions import find_duplicates
from purejaxppo.trainer.learning import Experience, learn_from
from purejaxppo.trainer.levels import LevelChoice
from purejaxppo.trainer.schedule import Schedule, scheduled_hyper, scheduled_params
from purejaxppo.trainer.self_play import Opponents
from purejaxppo.trainer.simulator import TeamSimulator
from purejaxppo.trainer.teams import Team
from purejaxppo.trainer.training_envs import ScoredEpisodes, TeamEnvs
from purejaxppo.trainer.wrapped_envs import wrapped

# It is folded into the iteration's key, to give the extensions' `env_params` keys of their own.
_ENV_PARAMS_STREAM = 2**30


class ScheduledValues(NamedTuple):
    """The values for one iteration, after schedules and curricula have changed them."""

    progress: jax.Array  # from 0 in the first iteration to 1 in the last
    by_name: Metrics  # the value of each entry of `Config.schedule`
    env_params: PyTree
    hypers: dict[str, Hyper]  # by policy


class _Setup(NamedTuple):
    """All that is prepared before an iteration's rollout. The dicts are by policy."""

    scheduled: ScheduledValues
    learners: dict[str, Learner]
    learner_states: dict[str, LearnerState]  # with their extensions' rows
    level_metrics: dict[str, Any]
    envs: TeamEnvs
    start: ScoredEpisodes  # the environments' state before the rollout
    rollout_key: jax.Array
    update_keys: dict[str, jax.Array]


class Iteration:
    """Gives the first `TrainState`, and the step from one state to the next.

    Args:
        envs: The environments to train in.
        teams: What is fixed about each policy, by its name.
        config: The run's settings.
        refuse: It is called with a message about settings that would train the wrong thing.
    """

    def __init__(
        self,
        envs: VectorEnv,
        teams: Mapping[str, Team],
        config: Config,
        refuse: Callable[[str], None],
    ) -> None:
        self._envs = envs
        self._teams = teams
        self._config = config
        self._refuse = refuse
        self.reads = Reads()
        self.metric_prefixes = {name: f"{name}/" if envs.is_multi_agent else "" for name in teams}

        self.schedule = Schedule(config, envs.default_params, list(teams))
        for fault in self.schedule.faults:
            refuse(fault)
        self.opponents = Opponents(envs, list(teams.values()), config)
        self._duplicates = find_duplicates({name: team.extensions for name, team in teams.items()})
        self._levels = LevelChoice(envs, teams, config, self._duplicates)
        self._check_one_writer(self.schedule.written_params, earlier={})

    def first_state(self, key: jax.Array, hyper: Hyper, env_params: PyTree) -> TrainState:
        """The state before any training: new networks, and a new episode in each environment."""
        config = self._config
        run_key, env_key, *policy_keys = jax.random.split(key, 2 + len(self._teams))

        learner_states = {}
        for (name, team), policy_key in zip(self._teams.items(), policy_keys, strict=True):
            learner_states[name] = team.init(policy_key)
        self._check_fits_on_device(
            [learner_state.algorithm for learner_state in learner_states.values()]
        )
        learner_states, first_extension_row = extension_state.without_rows(learner_states)

        carries = {}
        discounted_returns = {}
        extension_rows = {}
        for name, team in self._teams.items():
            rows = config.num_envs * len(team.agents)
            carries[name] = team.model.blank_carry(rows)
            discounted_returns[name] = jnp.zeros(rows, jnp.float32)
            if name in first_extension_row:
                extension_rows[name] = _repeat_row(first_extension_row[name], rows)

        state = TrainState(
            key=run_key,
            iteration=jnp.zeros((), jnp.int32),
            progress=jnp.zeros((), jnp.float32),
            hyper=hyper,
            env_params=strongly_typed(env_params),
            learners=learner_states,
            episodes=None,  # type: ignore[arg-type]
            carries=carries,
            discounted_returns=discounted_returns,
            extension_rows=extension_rows,
            past_selves={},
        )
        state = state.replace(past_selves=self.opponents.empty_pool(state))
        state = self.opponents.remember(state)

        # The episodes come last, since their opponents and parameters depend on the state so far.
        envs = wrapped(self.opponents.in_training(self._envs, state), self._teams)
        params = self._scheduled_values(state, ()).env_params
        levels = self._levels.first(env_key)
        under_way = episodes.begin(envs, env_key, params, config.num_envs, config.stagger, levels)
        return state.replace(episodes=under_way)

    def step(self, state: TrainState, axis_name: AxisName) -> tuple[TrainState, Metrics]:
        """Collect one rollout with all policies together, and then let each learn from its part.

        Args:
            state: The state before the iteration.
            axis_name: The axes of the devices over which the environments are split, if any.

        Returns:
            The next state, and the iteration's metrics as scalars.
        """
        device = jax.lax.axis_index(axis_name) if axis_name else None
        state = self.opponents.remember(state)
        setup = self._set_up(state, axis_name, device)

        (scored, carries), decisions, feedback = _collect_rollout(setup, state.carries)
        episode_metrics = setup.envs.metrics(scored)

        metrics = {}
        for name, value in setup.scheduled.by_name.items():
            if value.ndim == 0:
                metrics[f"schedule/{name}"] = value.astype("float32")

        learner_states = dict(setup.learner_states)
        discounted_returns = dict(state.discounted_returns)
        for name, team in self._teams.items():
            simulator = self._simulator_or_reason(setup, name, decisions[name].action)
            learner = dataclasses.replace(setup.learners[name], simulator_or_reason=simulator)
            learner_states[name], discounted_returns[name], policy_metrics = learn_from(
                Experience(decisions[name], feedback[name], episode_metrics[name]),
                team,
                learner,
                learner_states[name],
                discounted_returns[name],
                setup.scheduled.hypers[name],
                setup.update_keys[name],
            )
            policy_metrics = answers.merge_metrics(policy_metrics, setup.level_metrics[name])
            for metric, value in policy_metrics.items():
                metrics[self.metric_prefixes[name] + metric] = value

        learner_states, extension_rows = extension_state.without_rows(learner_states)
        next_state = state.replace(
            iteration=state.iteration + 1,
            progress=setup.scheduled.progress,
            learners=extension_state.copy_to_duplicates(learner_states, self._duplicates),
            episodes=scored.episodes,
            carries=carries,
            discounted_returns=discounted_returns,
            extension_rows=extension_rows,
        )
        return next_state, metrics

    def replay_rollout(self, state: TrainState, device: int | None) -> jax.Array:
        """Play the rollout of `step` again, without learning, to find a NaN.

        Args:
            state: The state before the iteration.
            device: If the environments were split over devices, the one whose part `state` holds.

        Returns:
            Whether each environment lost a step to a NaN or an infinity, [envs].
        """
        setup = self._set_up(state, (), device)
        (scored, _), _, _ = _collect_rollout(setup, state.carries)
        return setup.envs.have_lost_steps(scored)

    def _set_up(self, state: TrainState, axis_name: AxisName, device: Any) -> _Setup:
        """Prepare a rollout: its random keys, scheduled values, opponents and levels.

        `device` is the number of this device, or None if the environments aren't split.
        """
        key = jax.random.fold_in(state.key, state.iteration)
        if device is not None:
            key = jax.random.fold_in(key, device)
        rollout_key, *update_keys = jax.random.split(key, 1 + len(self._teams))

        scheduled = self._scheduled_values(state, axis_name)
        envs = self.opponents.in_training(self._envs, state)
        learners = {}
        for name, team in self._teams.items():
            learners[name] = team.learner_at(scheduled.progress, axis_name)
        learner_states = extension_state.with_rows(state.learners, state.extension_rows)

        num_envs = len(state.episodes.steps)  # on this device
        learner_states, levels, level_metrics = self._levels.choose(
            envs, scheduled.env_params, learners, learner_states, scheduled.hypers, key, num_envs
        )
        team_envs = TeamEnvs(
            envs, self._teams, self._config, scheduled.env_params, num_envs, axis_name, levels
        )
        return _Setup(
            scheduled=scheduled,
            learners=learners,
            learner_states=learner_states,
            level_metrics=level_metrics,
            envs=team_envs,
            start=team_envs.begin_scoring(state.episodes),
            rollout_key=rollout_key,
            update_keys=dict(zip(self._teams, update_keys, strict=True)),
        )

    def _simulator_or_reason(
        self, setup: _Setup, policy: str, actions: PyTree
    ) -> TeamSimulator | str:
        """What lets an algorithm step the environments by itself, or the reason why it can't."""
        if self._envs.on_host:
            return "it needs a JAX environment"
        if len(self._teams) > 1:
            return 'it needs one policy for all agents: set policy_of = "shared"'
        return TeamSimulator(setup.envs, policy, setup.start, setup.rollout_key, actions)

    def _scheduled_values(self, state: TrainState, axis_name: AxisName) -> ScheduledValues:
        """This iteration's progress, hyperparameters and environment parameters."""
        last_iteration = max(self._config.iterations - 1, 1)
        share_done = jnp.minimum(state.iteration / last_iteration, 1.0).astype(jnp.float32)
        # Extending a run lowers `share_done`. The progress then waits until that has caught up.
        progress = jnp.maximum(share_done, state.progress)

        hyper = state.hyper.with_values(extra=Extra(state.hyper.extra, self.reads))
        values = self.schedule.values(progress, share_done, hyper)
        hyper = scheduled_hyper(hyper, values)
        env_params = scheduled_params(state.env_params, values)
        hypers = {name: team.hyper_at(hyper, state.iteration) for name, team in self._teams.items()}

        env_params = self._apply_curricula(state, env_params, hypers, progress, axis_name)
        return ScheduledValues(progress, values, env_params, hypers)

    def _apply_curricula(
        self,
        state: TrainState,
        env_params: PyTree,
        hypers: Mapping[str, Hyper],
        progress: jax.Array,
        axis_name: AxisName,
    ) -> PyTree:
        """The environment's parameters, after each extension's `env_params` has changed them."""
        learner_states = extension_state.with_rows(state.learners, state.extension_rows)
        writers = self.schedule.written_params
        for number, (name, team) in enumerate(self._teams.items()):
            learner_state = learner_states[name]
            for extension in team.extensions.with_method("env_params"):
                if (name, extension) in self._duplicates:
                    continue
                # The key omits the device's number, so that all devices get the same parameters.
                key = jax.random.fold_in(state.key, state.iteration)
                key = jax.random.fold_in(key, _ENV_PARAMS_STREAM + number)
                learner = team.learner_at(progress, axis_name)
                context = Context(key, hypers[name], progress, {}, learner, learner_state)

                before = named_parts(env_params)
                env_params = team.extensions.env_params(
                    extension, learner_state, env_params, context
                )
                written = {}
                for param, value in named_parts(env_params).items():
                    if value is not before[param]:
                        written[param] = extension
                self._check_one_writer(written, earlier=writers)
                writers |= written
        return env_params

    def _check_fits_on_device(self, algorithm_states: PyTree) -> None:
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(algorithm_states))
        if size > device_memory():
            self._refuse(
                f"The algorithm's state, such as a replay buffer, takes {size / 1e9:.3g} GB, but "
                f"this device has room for {device_memory() / 1e9:.3g} GB. Make it smaller, as "
                "with buffer_size."
            )

    def _check_one_writer(self, writers: Mapping[str, str], earlier: Mapping[str, str]) -> None:
        """Refuse an environment parameter that is set twice, as by a schedule and an extension.

        `writers` and `earlier` each map a parameter's name to the name of whoever sets it.
        """
        for name, writer in writers.items():
            if name in earlier:
                other = earlier[name]
            elif isinstance(self._envs, RandomizedVectorEnv) and self._envs.replaces(name):
                other = "randomize"
            else:
                continue
            self._refuse(
                f"{writer} and {other} both set env_params.{name}, so one would have no effect "
                "or a false log. Drop one, or let a function in randomize scale the parameter."
            )


def _collect_rollout(setup: _Setup, carries: dict[str, PyTree]) -> Any:
    return collect_rollout(
        setup.learners,
        setup.learner_states,
        setup.scheduled.hypers,
        setup.envs,
        (setup.start, carries),
        setup.rollout_key,
    )


def _repeat_row(row: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), row)
