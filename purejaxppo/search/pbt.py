"""Population-based training (Jaderberg et al. 2017, arXiv:1711.09846).

Every few iterations there is a *round*. The worst members copy the weights and hyperparameters of
the best (`exploit`), and then change those hyperparameters a little (`explore`).

`PBT` keeps the scores on the host, and `evolve` carries out a round on the devices. A score is a
member's recent return. NaN means that it isn't known yet, and −inf that the member diverged.

The batch is all the members, which train at once. A chunk is the iterations that they train in one
call of the compiled program. A member's parent is the member that it copied, or else itself.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from purejaxppo.config import Hyper, UsageError
from purejaxppo.config.declarations import Setting
from purejaxppo.config.settings import without_policy_prefix
from purejaxppo.core.state import TrainState
from purejaxppo.environments.spaces import named_parts
from purejaxppo.experiment.experiment import Experiment
from purejaxppo.runner import processes, transfer
from purejaxppo.runner.batch import MemberBatch
from purejaxppo.runner.evaluation import check_ranking
from purejaxppo.runner.programs import Programs
from purejaxppo.runs.checkpoints import Arrays
from purejaxppo.trainer.declared import declarations_of
from purejaxppo.trainer.trainer import Trainer

_MOST_HALVINGS = 8  # How often `moved` may take the square root of a factor that is too large.


def scheduler_for(experiment: Experiment) -> "PBT | None":
    """The scheduler that the experiment asks for with `pbt_every`, or None."""
    every = experiment.options.pbt_every
    return PBT(experiment, every) if every else None


class PBT:
    """The `Scheduler` that holds a round every `every` iterations.

    A member's score is its mean return since the last round, summed over its agents. If none of its
    episodes has ended since then, it keeps its last score. `rank_by` may name another metric.
    The score comes from an evaluation if `rank_by` names an evaluation set, or if the members train
    on different tasks.

    It keeps two arrays in the batch's `host_stats`, so that they are in each checkpoint:

    - `pbt_totals` [members, policies, 2] has the sum of returns and the number of episodes.
    - `pbt_means` [members, policies] has the mean returns at the last round.
    """

    setting = "pbt_every"

    def __init__(self, experiment: Experiment, every: int) -> None:
        _check_population(experiment)
        self.every = every
        self._options = experiment.options
        self._explored = tuple(experiment.sweep)  # the names of the hyperparameters
        explored = {f"pbt_{name}": np.float32 for name in self._explored}
        self.column_types: Mapping[str, DTypeLike] = {"pbt_parent": np.int32, **explored}

    def trace(self, programs: Programs) -> dict[str, jax.stages.Traced]:
        """Check the options, and trace `evolve`, so that it is compiled with the other programs."""
        if not self._options.ranking.eval_set:
            check_ranking(self._options, programs.trainer.envs)
        if _tasks_differ(programs.trainer) and not self._options.eval_episodes:
            programs.trainer.refuse(
                "In self-play, or with an extension that sets env_params or chooses levels, each "
                "member trains on a task of its own, so pbt_every ranks by evaluation. "
                "Raise eval_episodes."
            )
        play_round = partial(
            evolve,
            fraction=self._options.pbt_fraction,
            copies_episodes=not programs.trainer.envs.on_host,
        )
        shardings = programs.placement.state_sharding, programs.placement.by_member
        jitted = jax.jit(play_round, out_shardings=shardings)
        scores, moves = self._abstract_inputs(programs)
        return {"evolve": jitted.trace(programs.abstract_state, scores, moves)}

    def before_chunk(self, batch: MemberBatch, iteration: int) -> None:
        """Hold a round, if one is due before this iteration."""
        shape = batch.size, len(batch.programs.trainer.teams)
        batch.host_stats.setdefault("pbt_totals", np.zeros((*shape, 2)))
        batch.host_stats.setdefault("pbt_means", np.full(shape, np.nan))
        if iteration > 0 and iteration % self.every == 0:
            self._parents = self._play_round(batch)
        else:
            self._parents = np.arange(batch.size, dtype=np.int32)

    def after_chunk(self, batch: MemberBatch, metrics: Arrays) -> Arrays:
        """Add the chunk's episodes to the totals, and return PBT's own metrics.

        All metrics have the shape [members, iterations]. `pbt_parent` is the member that was
        copied, and `pbt_NAME` is the value that a hyperparameter had.
        """
        totals = self._totals(batch, metrics)
        iterations = totals.shape[1]
        # They are added in order, so that the rounding doesn't depend on the sizes of the chunks.
        for iteration in range(iterations):
            batch.host_stats["pbt_totals"] = batch.host_stats["pbt_totals"] + totals[:, iteration]

        # A round comes only before a chunk. So in later iterations, each member is its own parent.
        themselves = np.arange(batch.size, dtype=np.int32)
        parents = [self._parents] + [themselves] * (iterations - 1)
        columns = {"pbt_parent": np.column_stack(parents)}
        for name, values in self.summary(batch).items():
            columns[name] = np.repeat(values[:, None], iterations, axis=1)
        return columns

    def _totals(self, batch: MemberBatch, metrics: Arrays) -> np.ndarray:
        """The sum of returns and the number of episodes, as [members, iterations, policies, 2]."""
        ranking = self._options.ranking
        # The metric of an evaluation set may not exist in training.
        metric = "episode_return" if ranking.eval_set else ranking.metric

        def by_policy(name: str) -> np.ndarray:
            prefixes = batch.programs.trainer.metric_prefixes
            return np.stack([metrics[prefix + name] for prefix in prefixes], axis=-1)

        means = ranking.sign * by_policy(metric)
        episodes = np.where(np.isfinite(means), by_policy("episodes"), 0)
        sums = np.where(episodes > 0, means * episodes, 0.0)
        return np.stack([sums, episodes], axis=-1)

    def summary(self, batch: MemberBatch) -> Arrays:
        """The present values [members] of the hyperparameters that are explored."""
        numbers = named_parts(batch.state.hyper)
        return transfer.fetch({f"pbt_{name}": numbers[name] for name in self._explored}, batch.size)

    def _abstract_inputs(self, programs: Programs) -> tuple[jax.ShapeDtypeStruct, dict[str, Any]]:
        """The shapes and shardings of the arguments `scores` and `moves` of `evolve`."""
        scores = programs.placement.for_each_slot(np.zeros(1, np.float32))
        pairs = programs.placement.for_each_slot(np.zeros((1, 2), np.float32))
        # JAX would sort a plain dict, and the order decides which key each name gets.
        return scores, OrderedDict.fromkeys(self._explored, pairs)

    def _play_round(self, batch: MemberBatch) -> np.ndarray:
        """Replace the worst members of the batch, and return each member's parent."""
        programs = batch.programs
        stats = batch.host_stats
        return_sums = stats["pbt_totals"][..., 0]
        episodes = stats["pbt_totals"][..., 1]
        # Where no episode has ended, `out` keeps the mean of the last round.
        means = np.divide(return_sums, episodes, out=stats["pbt_means"], where=episodes > 0)
        needs_evaluation = _tasks_differ(programs.trainer) or programs.options.ranking.eval_set
        if needs_evaluation and programs.evaluations:
            means[:] = batch.scores()[:, None]
        agents_per_policy = np.array([len(team.agents) for team in programs.trainer.teams.values()])
        scores = np.full(programs.placement.slots, np.nan)
        is_unfit = stats["diverged"] | stats["is_failing"]
        scores[: batch.size] = np.where(is_unfit, -np.inf, (means * agents_per_policy).sum(1))

        abstract_scores, abstract_moves = self._abstract_inputs(programs)
        placed_scores = transfer.place({"": scores}, abstract_scores)
        moves = transfer.place(self._candidate_values(batch), abstract_moves)
        batch.state, parents = programs.compiled["evolve"](batch.state, placed_scores, moves)
        parents = processes.gather(parents)[: batch.size]

        for name in ("diverged", "is_failing", "patience"):
            stats[name] = stats[name][parents]
        stats["pbt_means"] = means[parents]
        stats["pbt_totals"] = np.zeros_like(stats["pbt_totals"])
        return parents

    def _candidate_values(self, batch: MemberBatch) -> Arrays:
        """By hyperparameter, the two values [members, 2] that a copy of each member may take."""
        present = self.summary(batch)
        factor = self._options.pbt_factor
        moves = {}
        for name in self._explored:
            declarations = declarations_of(batch.programs.trainer.teams, name)
            pairs = [
                (moved(value, factor, declarations), moved(value, 1 / factor, declarations))
                for value in present[f"pbt_{name}"]
            ]
            moves[name] = np.array(pairs, np.float32)
        return moves


def _check_population(experiment: Experiment) -> None:
    """Raise a `UsageError` unless there are several members, and only hyperparameters are swept."""
    if len(experiment.members) < 2:
        raise UsageError("pbt_every needs at least 2 members. Add seeds, samples or a sweep.")
    traced = [name for name, setting in experiment.declared.items() if setting.is_traced]
    for name in experiment.sweep:
        if without_policy_prefix(name).partition(".")[0] not in traced:
            raise UsageError(
                f"{name} can't be swept with pbt_every: members that copy each other may "
                f"differ only in {', '.join(traced)}."
            )


def _tasks_differ(trainer: Trainer) -> bool:
    """Whether a member's task depends on how well it plays, as in self-play or a curriculum.

    A better member then meets a harder task, so the returns of training can't be compared.
    """
    is_changed = any(team.extensions.change_the_task for team in trainer.teams.values())
    return is_changed or trainer.opponents.plays_itself


def evolve(
    state: TrainState,
    scores: jax.Array,
    moves: Mapping[str, jax.Array],
    *,
    fraction: float,
    copies_episodes: bool = True,
) -> tuple[TrainState, jax.Array]:
    """One round of exploiting and exploring.

    Args:
        state: The members' states, with a leading axis of members.
        scores: [members]. Higher is better.
        moves: By hyperparameter, the two values [members, 2] that a copy of each member may take.
        fraction: The share of the members that count as the best, and as the worst.
        copies_episodes: A copy also takes over the episodes under way. On the host it can't.

    Returns:
        The new states, and the member [members] that each one's state came from.
    """
    # Iterations count up from 0, so training never uses this key.
    key = jax.random.fold_in(state.key[0], np.uint32(2**32 - 2))
    exploit_key, explore_key = jax.random.split(jax.random.fold_in(key, state.iteration[0]))
    parents = exploit(exploit_key, scores, fraction)
    # Each member keeps its own key, so that a copy doesn't repeat its parent's random draws.
    copied = jax.tree.map(lambda x: x[parents], state).replace(key=state.key)
    if not copies_episodes:
        copied = state.replace(learners=copied.learners, hyper=copied.hyper)
    is_copy = parents != jnp.arange(len(parents))
    moves = {name: pairs[parents] for name, pairs in moves.items()}
    return copied.replace(hyper=explore(explore_key, copied.hyper, is_copy, moves)), parents


def exploit(key: jax.Array, scores: jax.Array, fraction: float) -> jax.Array:
    """Choose each member's parent, which is the member itself if it copies nobody.

    The worst `fraction`, and all that diverged, each draw one of the best `fraction`. A member
    whose score is NaN neither copies nor is copied, and none copies a member of equal score.
    """
    is_ranked = jnp.isfinite(scores)
    # The 1e-3 keeps a product that should be whole from being rounded down to one less.
    cutoff = jnp.maximum(jnp.floor(fraction * is_ranked.sum() + 1e-3), 1).astype(jnp.int32)
    best_first = jnp.argsort(jnp.where(is_ranked, -scores, jnp.inf))
    donors = best_first[jax.random.randint(key, scores.shape, 0, cutoff)]
    rank = jnp.argsort(best_first)  # 0 for the best
    is_among_worst = rank >= is_ranked.sum() - cutoff
    takes_copy = is_among_worst & (scores < scores[donors])
    return jnp.where(takes_copy, donors, jnp.arange(len(scores)))


def explore(key: jax.Array, hyper: Hyper, chosen: jax.Array, moves: Mapping[str, Any]) -> Hyper:
    """In the `chosen` members, set each hyperparameter in `moves` to one of its two values."""
    keys = dict(zip(moves, jax.random.split(key, len(moves)), strict=True))

    def perturb(path: jax.tree_util.KeyPath, value: jax.Array) -> jax.Array:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name not in moves:
            return value
        takes_first = jax.random.bernoulli(keys[name], shape=value.shape)
        new = jnp.where(takes_first, moves[name][:, 0], moves[name][:, 1])
        return jnp.where(chosen, new, value)

    return jax.tree.map_with_path(perturb, hyper)


def moved(value: float, factor: float, declarations: Sequence[Setting]) -> float:
    """`value` times `factor`. If that leaves the setting's range, it tries √factor, and so on.

    For a setting that lies near 1, such as `gamma`, it is the distance from 1 that is multiplied.
    """
    value = float(value)
    is_near_one = any(declared.is_near_one for declared in declarations)
    for _ in range(_MOST_HALVINGS):
        new = 1 - (1 - value) * factor if is_near_one else value * factor
        with np.errstate(over="ignore"):
            new = float(np.float32(new))  # as training will have it
        if _is_in_range(new, declarations):
            return new
        factor **= 0.5
    return value


def _is_in_range(value: float, declarations: Sequence[Setting]) -> bool:
    try:
        for declared in declarations:
            declared.parse("value", value)
    except UsageError:
        return False
    return True
