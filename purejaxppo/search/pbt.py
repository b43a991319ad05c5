"""Population-based training (Jaderberg et al. 2017, arXiv:1711.09846).

`PBT` keeps the scores on the host, and `evolve` plays a round on the devices. A score is a
member's recent return. NaN means not known yet, and −inf that it diverged.
"""

from collections.abc import Collection, Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from purejaxppo.config import Hyper, UsageError, algorithms, settings_of
from purejaxppo.config.settings import fraction as fraction_of_one
from purejaxppo.config.settings import own_name
from purejaxppo.core.state import TrainState
from purejaxppo.environments.spaces import named_parts
from purejaxppo.experiment.experiment import Experiment
from purejaxppo.runner import processes, transfer
from purejaxppo.runner.batch import MemberBatch
from purejaxppo.runner.evaluation import check_ranking
from purejaxppo.runner.programs import Programs
from purejaxppo.runs.checkpoints import Arrays


def scheduler_for(experiment: Experiment) -> "PBT | None":
    every = experiment.options.pbt_every
    return PBT(experiment, every) if every else None


class PBT:
    """A `Scheduler`. It scores the mean return, summed over agents, since the last round.

    With `rank_by`, that metric stands in for the return. Where no episode ended, the last score
    stands. By member and policy, the host statistics hold `pbt_totals`, the sum of returns and the
    count of episodes, and `pbt_means`. In self-play each member wins half its games, so there the
    score is that of an evaluation, as it is where `rank_by` names an evaluation set.
    """

    setting = "pbt_every"

    def __init__(self, experiment: Experiment, every: int) -> None:
        _check(experiment)
        self.every, self._options, self._explored = every, experiment.options, (*experiment.sweep,)
        explored = {f"pbt_{name}": np.float32 for name in self._explored}
        self.column_types: Mapping[str, DTypeLike] = {"pbt_parent": np.int32, **explored}

    def trace(self, programs: Programs) -> dict[str, jax.stages.Traced]:
        if not self._options.ranking.eval_set:
            check_ranking(self._options, programs.trainer.envs)
        if programs.trainer.opponents.plays_itself and not self._options.eval_episodes:
            raise UsageError("In self-play, pbt_every ranks by evaluation. Raise eval_episodes.")
        play_round = partial(
            evolve,
            explored=self._explored,
            fraction=self._options.pbt_fraction,
            factor=self._options.pbt_factor,
            copies_episodes=not programs.trainer.envs.on_host,
        )
        shardings = programs.placement.state_sharding, programs.placement.by_member
        jitted = jax.jit(play_round, out_shardings=shardings)
        return {"evolve": jitted.trace(programs.abstract_state, _abstract_scores(programs))}

    def before_chunk(self, batch: MemberBatch, iteration: int) -> None:
        shape = batch.size, len(batch.programs.trainer.teams)
        batch.host_stats.setdefault("pbt_totals", np.zeros((*shape, 2)))
        batch.host_stats.setdefault("pbt_means", np.full(shape, np.nan))
        is_due = iteration > 0 and iteration % self.every == 0
        self._parents = _play_round(batch) if is_due else np.arange(batch.size, dtype=np.int32)

    def after_chunk(self, batch: MemberBatch, metrics: Arrays) -> Arrays:
        """Count the chunk's episodes, and give who copied whom and the numbers that each used."""
        prefixes, ranking = batch.programs.trainer.metric_prefixes, self._options.ranking
        metric = "episode_return" if ranking.eval_set else ranking.metric  # training may lack it
        episodes, means = (
            np.stack([metrics[prefix + name] for prefix in prefixes], axis=-1)
            for name in ("episodes", metric)
        )
        means = ranking.sign * means
        episodes = np.where(np.isfinite(means), episodes, 0)
        totals = np.stack([np.where(episodes > 0, means * episodes, 0.0), episodes], axis=-1)
        count = totals.shape[1]
        for iteration in range(count):  # in order, so that chunking can't change the rounding
            batch.host_stats["pbt_totals"] = batch.host_stats["pbt_totals"] + totals[:, iteration]

        themselves = np.arange(batch.size, dtype=np.int32)
        return {"pbt_parent": np.column_stack([self._parents, *[themselves] * (count - 1)])} | {
            name: np.repeat(values[:, None], count, axis=1)
            for name, values in self.summary(batch).items()
        }

    def summary(self, batch: MemberBatch) -> Arrays:
        """The present values of the numbers that are explored."""
        numbers = named_parts(batch.state.hyper)
        return transfer.fetch({f"pbt_{name}": numbers[name] for name in self._explored}, batch.size)


def _check(experiment: Experiment) -> None:
    if len(experiment.members) < 2:
        raise UsageError("pbt_every needs at least 2 members. Add seeds, samples or a sweep.")
    traced = [name for name, each in experiment.declared.items() if each.is_traced]
    for name in experiment.sweep:
        if own_name(name).partition(".")[0] not in traced:
            raise UsageError(
                f"{name} can't be swept with pbt_every: members that copy each other may "
                f"differ only in {', '.join(traced)}."
            )


def _abstract_scores(programs: Programs) -> jax.ShapeDtypeStruct:
    return programs.placement.for_each_slot(np.zeros(1, np.float32))


def _play_round(batch: MemberBatch) -> np.ndarray:
    """Replace the worst members of the batch, and return each member's parent."""
    programs, stats = batch.programs, batch.host_stats
    returns, episodes = np.moveaxis(stats["pbt_totals"], -1, 0)
    means = np.divide(returns, episodes, out=stats["pbt_means"], where=episodes > 0)
    if programs.trainer.opponents.plays_itself or programs.options.ranking.eval_set:
        means[:] = batch.scores()[:, None]
    agents = np.array([len(team.agents) for team in programs.trainer.teams.values()])
    scores = np.full(programs.placement.slots, np.nan)
    is_unfit = stats["diverged"] | stats["is_failing"]
    scores[: batch.size] = np.where(is_unfit, -np.inf, (means * agents).sum(1))

    placed = transfer.place({"": scores}, _abstract_scores(programs))
    batch.state, parents = programs.compiled["evolve"](batch.state, placed)
    parents = processes.gather(parents)[: batch.size]
    stats |= {name: stats[name][parents] for name in ("diverged", "is_failing", "patience")}
    stats["pbt_means"] = means[parents]
    stats["pbt_totals"] = np.zeros_like(stats["pbt_totals"])
    return parents


def evolve(
    state: TrainState,
    scores: jax.Array,
    *,
    explored: Collection[str],
    fraction: float,
    factor: float,
    copies_episodes: bool = True,
) -> tuple[TrainState, jax.Array]:
    """One round: the new state, and the member [members] that each one's state came from."""
    # Iterations count up from 0, so training never uses this key.
    key = jax.random.fold_in(state.key[0], np.uint32(2**32 - 2))
    exploit_key, explore_key = jax.random.split(jax.random.fold_in(key, state.iteration[0]))
    parents = exploit(exploit_key, scores, fraction)
    # Each keeps its own key, so that a copy goes its own way.
    copied = jax.tree.map(lambda x: x[parents], state).replace(key=state.key)
    if not copies_episodes:
        copied = state.replace(learners=copied.learners, hyper=copied.hyper)
    is_copy = parents != jnp.arange(len(parents))
    return copied.replace(
        hyper=explore(explore_key, copied.hyper, is_copy, explored, factor)
    ), parents


def exploit(key: jax.Array, scores: jax.Array, fraction: float) -> jax.Array:
    """The worst `fraction`, and all that diverged, each pick one of the best `fraction`.

    A member without a score neither gives nor takes, and none takes from its equal.
    """
    ranked = jnp.isfinite(scores)
    share = jnp.maximum(jnp.floor(fraction * ranked.sum() + 1e-3), 1).astype(jnp.int32)
    best_first = jnp.argsort(jnp.where(ranked, -scores, jnp.inf))
    donors = best_first[jax.random.randint(key, scores.shape, 0, share)]
    is_poor = jnp.argsort(best_first) >= ranked.sum() - share
    return jnp.where(is_poor & (scores < scores[donors]), donors, jnp.arange(len(scores)))


def explore(
    key: jax.Array, hyper: Hyper, chosen: jax.Array, names: Collection[str], factor: float
) -> Hyper:
    """In the `chosen` members, multiply or divide each of the named hyperparameters by `factor`."""
    keys = dict(zip(names, jax.random.split(key, len(names)), strict=True))

    def perturb(path: jax.tree_util.KeyPath, value: jax.Array) -> jax.Array:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name not in keys:
            return value
        change = jnp.where(jax.random.bernoulli(keys[name], shape=value.shape), factor, 1 / factor)
        declared = settings_of(hyper.algorithm or algorithms.DEFAULT)[
            own_name(name).partition(".")[0]
        ]
        if declared.parse is fraction_of_one and not declared.is_near_one:
            return jnp.where(chosen, jnp.minimum(value * change, 1.0), value)
        if declared.is_near_one:
            return jnp.where(chosen, jnp.maximum(1 - (1 - value) * change, 0.0), value)
        return jnp.where(chosen, value * change, value)

    return jax.tree.map_with_path(perturb, hyper)
