"""The environments as a rollout steps them: by policy, restarting themselves, and keeping score."""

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
    """The environments' state during a rollout."""

    episodes: Episodes
    statistics: dict[str, jax.Array]  # by policy: the sums of `_count`, for each row
    info: dict[str, jax.Array]  # by policy: the sums of `_count_info`, for each environment


class Randomness(NamedTuple):
    step_key: jax.Array
    start: Deferred  # a new episode for each environment, of which only ended ones are used
    levels: jax.Array | None = None  # of those, where an extension has chosen them


class TeamEnvs:
    """The `TrainingEnvs` of one iteration."""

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
        self._envs, self._axis_name, self._levels = wrapped(envs, teams), axis_name, levels
        self._teams, self._params, self._count = teams, params, count
        self.rollout_steps, self._pool_size = config.rollout_steps, config.reset_pool
        self.rows = {name: count * len(team.agents) for name, team in teams.items()}

    def begin_scoring(self, under_way: Episodes) -> ScoredEpisodes:
        statistics = {
            name: jnp.zeros((len(_counted(team)), self.rows[name]), jnp.float32)
            for name, team in self._teams.items()
        }
        shape = 2, 2 * len(under_way.info_sums), self._count
        logging = self._teams if under_way.info_sums else ()
        info = {name: jnp.zeros(shape, jnp.float32) for name in logging}
        return ScoredEpisodes(under_way, statistics, info)

    def draw(self, keys: jax.Array) -> Randomness:
        step_keys, reset_keys = keys[:, 0], keys[:, 1]
        if self._envs.on_host:  # its simulators draw their own starts
            return Randomness(step_keys, Deferred(None, lambda _: None))
        if self._levels is not None:
            chosen = Deferred((self._levels, reset_keys), self._reset_to)
            return Randomness(step_keys, chosen, self._levels)
        if self._pool_size is None:
            return Randomness(step_keys, Deferred(reset_keys, self._reset))
        pool_key, choice_key = jax.random.split(reset_keys[0])
        with jax.named_scope("environment"):
            pool = self._envs.reset(pool_key, self._params, self._pool_size)
        choices = jax.random.randint(choice_key, (len(keys), self._count), 0, self._pool_size)
        from_pool = Deferred(choices, lambda rows: take_rows(pool, rows), ahead=False)
        return Randomness(step_keys, from_pool)

    def kernel_rows(self, scored: ScoredEpisodes) -> PyTree:
        return self._envs.kernel_rows(scored.episodes)

    def observe(self, scored: ScoredEpisodes) -> dict[str, Observation]:
        obs, first = scored.episodes.obs, scored.episodes.steps == 0
        return {name: team.observe(obs, first) for name, team in self._teams.items()}

    def step(
        self, scored: ScoredEpisodes, decisions: dict[str, Decision], randomness: Randomness
    ) -> tuple[ScoredEpisodes, dict[str, Feedback]]:
        actions: dict[str, PyTree] = {}
        for name, team in self._teams.items():
            # A policy that gives NaN has its updates discarded. The environment isn't to blame.
            action = guards.made_finite(decisions[name].action)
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
        feedback, statistics = {}, {}
        for name, team in self._teams.items():
            own = team.to_rows(outcomes)
            next_obs = _next_observation(team, outcomes)
            info = own.info if team.extensions.by_name else {}
            level = team.repeat(stepped.level)
            feedback[name] = Feedback(
                next_obs, own.reward, own.terminated, own.truncated, own.valid, info, level
            )
            if noiseless is not None:
                seen = guards.made_finite(team.to_rows(noiseless))
                feedback[name] = feedback[name]._replace(noiseless_obs=seen)
            statistics[name] = scored.statistics[name] + _count(team, own, decisions[name].obs)
        info = {
            name: sums + _count_info(self._teams[name], stepped, outcomes)
            for name, sums in scored.info.items()
        }
        restarted = episodes.restart(self._envs, stepped, randomness.start.get)
        if randomness.levels is not None and stepped.level is not None:
            level = jnp.where(episodes.has_ended(stepped), randomness.levels, stepped.level)
            restarted = restarted.replace(level=level)
        return ScoredEpisodes(restarted, statistics, info), feedback

    def metrics(self, scored: ScoredEpisodes) -> dict[str, Metrics]:
        metrics = {}
        for name, team in self._teams.items():
            sums = jax.lax.psum(scored.statistics[name].sum(1), self._axis_name)
            totals = dict(zip(_counted(team), sums, strict=True))
            metrics[name] = {
                metric: ratio_or_nan(total, totals["episodes"])
                if metric in ("episode_return", "episode_length")
                else total.astype(jnp.int32)
                for metric, total in totals.items()
            }
        for name, by_env in scored.info.items():
            means = ratio_or_nan(*jax.lax.psum(by_env.sum(-1), self._axis_name))
            metrics[name] |= dict(zip(metric_names(scored.episodes.info_sums), means, strict=True))
        return metrics

    def have_lost_steps(self, scored: ScoredEpisodes) -> jax.Array:
        """For each environment, whether a NaN or an infinity has cost it a step."""
        name, team = next(iter(self._teams.items()))
        counts = scored.statistics[name][_counted(team).index("nonfinite_steps")]
        return counts.reshape(self._count, -1).any(axis=1)

    @jax.named_scope("environment")
    def _reset(self, key: jax.Array) -> Start:
        return self._envs.reset(key, self._params, self._count)

    @jax.named_scope("environment")
    def _reset_to(self, levels_and_key: tuple[jax.Array, jax.Array]) -> Start:
        return self._envs.reset_to(*levels_and_key, self._params)


def _next_observation(team: Team, outcomes: dict[str, Outcome]) -> Observation:
    obs = {agent: each.next_obs for agent, each in outcomes.items()}
    if team.config.central_critic:
        obs = {agent: episodes.blank(outcomes[agent].terminated, obs[agent]) for agent in obs}
    return team.observe(obs, first=jnp.zeros_like(outcomes[team.agents[0]].valid))


def _counted(team: Team) -> list[str]:
    names = ["episodes", "episode_return", "episode_length", "nonfinite_steps"]
    return names if team.model.spaces.mask is None else [*names, "empty_masks"]


def _count(team: Team, outcome: Outcome, obs: Observation) -> jax.Array:
    """One step's share of each of `_counted`, for each row."""
    finished, mask = outcome.finished, sort_inputs(obs.own).mask
    counts = [finished, finished * outcome.episode_return, finished * outcome.episode_length]
    counts.append(outcome.broken)
    if mask is not None:
        counts.append(team.model.actions.nothing_allowed(mask, finished.shape) & outcome.valid)
    return jnp.stack(counts, dtype=jnp.float32)


def _count_info(team: Team, stepped: Episodes, outcomes: dict[str, Outcome]) -> jax.Array:
    """The finite `info` metrics of whole episodes that end here, and which those are.

    An episode counts when its last agent leaves, since only then is a team's win known.
    """
    finished = episodes.has_ended(stepped) & episodes.any_of(x.finished for x in outcomes.values())
    metrics = episodes.info_metrics(stepped, outcomes, team.agents)
    values = jnp.stack([metrics[name] for name in metric_names(stepped.info_sums)])
    counts = finished[None] & jnp.isfinite(values)
    return jnp.stack([jnp.where(counts, values, 0.0), counts.astype(jnp.float32)])
