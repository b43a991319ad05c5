"""The environments as a rollout steps them.

They take and give arrays by policy, restart the episodes that end, and sum up those episodes'
returns and lengths for the metrics.

A `Team` is the agents that follow one policy. A *level* is the seed of an episode's `reset`. A
`Deferred` is a call that is made only when its result is needed.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.config import AxisName, Config, PyTree
from purejaxppo.core.learner import Observation
from purejaxppo.core.rollout import Decision, Feedback
from purejaxppo.core.state import Metrics
from purejaxppo.core.statistics import ratio_or_nan
from purejaxppo.environments import episodes
from purejaxppo.environments.episodes import Episodes, Outcome
from purejaxppo.environments.info import metric_names
from purejaxppo.environments.vector import Start, VectorEnv
from purejaxppo.kernels.accelerators.scan import Deferred
from purejaxppo.kernels.packing import take_rows
from purejaxppo.networks import sort_inputs
from purejaxppo.trainer import guards
from purejaxppo.trainer.teams import Team
from purejaxppo.trainer.wrapped_envs import noiseless_obs, wrapped


class ScoredEpisodes(NamedTuple):
    """The environments' state during a rollout, with the sums from which the metrics come."""

    episodes: Episodes
    statistics: dict[str, jax.Array]  # by policy: sums of `_step_statistics`, [statistics, rows]
    info: dict[str, jax.Array]  # by policy: sums of `_step_info`, [2, metrics, envs]


class Randomness(NamedTuple):
    """All that is random in one step of the environments. It is drawn before the rollout."""

    step_key: jax.Array
    start: Deferred  # a new episode for each environment, used only where the last one has ended
    levels: jax.Array | None = None  # the levels of those episodes, if an extension chose them


class TeamEnvs:
    """The environments of one iteration, in the form of the core's `TrainingEnvs`.

    Args:
        envs: The environments, without the wrappers for delay, repeats, noise and history.
        teams: What is fixed about each policy, by its name.
        config: The run's settings.
        params: The environment's parameters in this iteration.
        count: The number of environments on this device.
        axis_name: The axes of the devices over which the environments are split, if any.
        levels: The levels that extensions have chosen, [steps, envs].
    """

    def __init__(
        self,
        envs: VectorEnv,
        teams: Mapping[str, Team],
        config: Config,
        params: PyTree,
        count: int,
        axis_name: AxisName = (),
        levels: jax.Array | None = None,
    ) -> None:
        self._envs = wrapped(envs, teams)
        self._teams = teams
        self._params = params
        self._count = count
        self._axis_name = axis_name
        self._levels = levels
        self._pool_size = config.reset_pool
        self.rollout_steps = config.rollout_steps
        self.rows = {name: count * len(team.agents) for name, team in teams.items()}

    def begin_scoring(self, under_way: Episodes) -> ScoredEpisodes:
        """The state in which a rollout begins: the episodes so far, and sums of 0."""
        statistics = {}
        for name, team in self._teams.items():
            shape = (len(_statistic_names(team)), self.rows[name])
            statistics[name] = jnp.zeros(shape, jnp.float32)
        info = {}
        if under_way.info_sums:
            num_metrics = len(metric_names(under_way.info_sums))
            for name in self._teams:
                info[name] = jnp.zeros((2, num_metrics, self._count), jnp.float32)
        return ScoredEpisodes(under_way, statistics, info)

    def draw(self, keys: jax.Array) -> Randomness:
        """The `Randomness` of each step, stacked, from `keys` [steps, 2]."""
        step_keys = keys[:, 0]
        reset_keys = keys[:, 1]
        if self._envs.on_host:  # its simulators draw their own starts
            return Randomness(step_keys, Deferred(None, lambda _: None))
        if self._levels is not None:
            starts = Deferred((self._levels, reset_keys), self._reset_to)
            return Randomness(step_keys, starts, self._levels)
        if self._pool_size is None:
            return Randomness(step_keys, Deferred(reset_keys, self._reset))

        # With `reset_pool`, a few starts are computed once, and each step picks among them.
        pool_key, choice_key = jax.random.split(reset_keys[0])
        with jax.named_scope("environment"):
            pool = self._envs.reset(pool_key, self._params, self._pool_size)
        choices = jax.random.randint(choice_key, (len(keys), self._count), 0, self._pool_size)
        starts = Deferred(choices, lambda rows: take_rows(pool, rows), ahead=False)
        return Randomness(step_keys, starts)

    def kernel_rows(self, scored: ScoredEpisodes) -> PyTree:
        """The state's arrays with a row for each environment, if our compiler can step them."""
        return self._envs.kernel_rows(scored.episodes)

    def observe(self, scored: ScoredEpisodes) -> dict[str, Observation]:
        """What each policy sees now, [rows, ...]."""
        obs = scored.episodes.obs
        first = scored.episodes.steps == 0
        return {name: team.observe(obs, first) for name, team in self._teams.items()}

    def step(
        self, scored: ScoredEpisodes, decisions: dict[str, Decision], randomness: Randomness
    ) -> tuple[ScoredEpisodes, dict[str, Feedback]]:
        """Take each policy's actions, and begin a new episode wherever one ends.

        Returns:
            The next state, and for each policy the rewards and the rest, [rows, ...].
        """
        actions: dict[str, PyTree] = {}
        for name, team in self._teams.items():
            # A policy that gives NaN has its updates discarded. The environment never sees the NaN.
            action = guards.zero_nonfinite(decisions[name].action)
            actions |= team.from_rows(team.model.actions.clip(action))
        stepped, outcomes = episodes.step(
            self._envs,
            scored.episodes,
            actions,
            randomness.step_key,
            self._params,
            guards.step_guard(),
        )

        noiseless = noiseless_obs(scored.episodes.env_state)
        feedback = {}
        statistics = {}
        for name, team in self._teams.items():
            outcome = team.to_rows(outcomes)
            feedback[name] = Feedback(
                _next_observation(team, outcomes),
                outcome.reward,
                outcome.terminated,
                outcome.truncated,
                outcome.valid,
                outcome.info if team.extensions.by_name else {},  # only extensions read it
                team.repeat(stepped.level),
            )
            if noiseless is not None:
                noiseless_rows = guards.zero_nonfinite(team.to_rows(noiseless))
                feedback[name] = feedback[name]._replace(noiseless_obs=noiseless_rows)
            of_this_step = _step_statistics(team, outcome, decisions[name].obs)
            statistics[name] = scored.statistics[name] + of_this_step
        info = {}
        for name, sums in scored.info.items():
            info[name] = sums + _step_info(self._teams[name], stepped, outcomes)

        restarted = episodes.restart(self._envs, stepped, randomness.start.get)
        if randomness.levels is not None and stepped.level is not None:
            level = jnp.where(episodes.has_ended(stepped), randomness.levels, stepped.level)
            restarted = restarted.replace(level=level)
        return ScoredEpisodes(restarted, statistics, info), feedback

    def metrics(self, scored: ScoredEpisodes) -> dict[str, Metrics]:
        """Each policy's metrics of the episodes that ended in the rollout, as scalars."""
        metrics: dict[str, Metrics] = {}
        for name, team in self._teams.items():
            sums = jax.lax.psum(scored.statistics[name].sum(1), self._axis_name)
            totals = dict(zip(_statistic_names(team), sums, strict=True))
            metrics[name] = {}
            for metric, total in totals.items():
                if metric in ("episode_return", "episode_length"):
                    metrics[name][metric] = ratio_or_nan(total, totals["episodes"])
                else:
                    metrics[name][metric] = total.astype(jnp.int32)
        for name, by_env in scored.info.items():
            sums, counts = jax.lax.psum(by_env.sum(-1), self._axis_name)
            means = ratio_or_nan(sums, counts)
            metrics[name] |= dict(zip(metric_names(scored.episodes.info_sums), means, strict=True))
        return metrics

    def have_lost_steps(self, scored: ScoredEpisodes) -> jax.Array:
        """Whether each environment has lost a step to a NaN or an infinity, [envs]."""
        # A broken step is broken for all agents, so any one policy's counts will do.
        name, team = next(iter(self._teams.items()))
        counts = scored.statistics[name][_statistic_names(team).index("nonfinite_steps")]
        return counts.reshape(self._count, -1).any(axis=1)

    @jax.named_scope("environment")
    def _reset(self, key: jax.Array) -> Start:
        return self._envs.reset(key, self._params, self._count)

    @jax.named_scope("environment")
    def _reset_to(self, levels_and_key: tuple[jax.Array, jax.Array]) -> Start:
        levels, key = levels_and_key
        return self._envs.reset_to(levels, key, self._params)


def _next_observation(team: Team, outcomes: dict[str, Outcome]) -> Observation:
    """What the policy would see after the step, if no episode were restarted."""
    obs = {agent: outcome.next_obs for agent, outcome in outcomes.items()}
    if team.config.central_critic:  # it is shown zeros for an agent that has left
        obs = {agent: episodes.blank(outcomes[agent].terminated, obs[agent]) for agent in obs}
    return team.observe(obs, first=jnp.zeros_like(outcomes[team.agents[0]].valid))


def _statistic_names(team: Team) -> list[str]:
    names = ["episodes", "episode_return", "episode_length", "nonfinite_steps"]
    if team.model.spaces.mask is not None:
        names.append("empty_masks")
    return names


def _step_statistics(team: Team, outcome: Outcome, obs: Observation) -> jax.Array:
    """What one step adds to each of `_statistic_names`, [statistics, rows]."""
    finished = outcome.finished
    mask = sort_inputs(obs.own).mask
    statistics = [
        finished,
        finished * outcome.episode_return,
        finished * outcome.episode_length,
        outcome.broken,
    ]
    if mask is not None:
        statistics.append(team.model.actions.nothing_allowed(mask, finished.shape) & outcome.valid)
    return jnp.stack(statistics, dtype=jnp.float32)


def _step_info(team: Team, stepped: Episodes, outcomes: dict[str, Outcome]) -> jax.Array:
    """What one step adds to the sums and the counts of the `info` metrics, [2, metrics, envs].

    An episode counts when its last agent leaves, since only then is a team's win known. A value
    that isn't finite doesn't count.
    """
    has_ended = episodes.has_ended(stepped)
    finished = has_ended & episodes.any_of(outcome.finished for outcome in outcomes.values())
    metrics = episodes.info_metrics(stepped, outcomes, team.agents)
    values = jnp.stack([metrics[name] for name in metric_names(stepped.info_sums)])
    is_counted = finished[None] & jnp.isfinite(values)
    return jnp.stack([jnp.where(is_counted, values, 0.0), is_counted.astype(jnp.float32)])
