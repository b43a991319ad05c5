"""Population-based training (Jaderberg et al. 2017, arXiv:1711.09846).

`PBT` keeps the scores on the host, and `evolve` plays a round on the devices. A score is a
member's recent return. NaN means not known yet, and −inf that it diverged.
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
from purejaxppo.config.settings import own_name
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

_MOST_HALVINGS = 8  # of a change that would leave a hyperparameter's range


def scheduler_for(experiment: Experiment) -> "PBT | None":
    every = experiment.options.pbt_every
    return PBT(experiment, every) if every else None


class PBT:
    """A `Scheduler`. It scores the mean return, summed over agents, since the last round.

    With `rank_by`, that metric stands in for the return. Where no episode ended, the last score
    stands. By member and policy, the host statistics hold `pbt_totals`, the sum of returns and the
    count of episodes, and `pbt_means`. Where members train on different tasks, the score is that
    of an evaluation, as it is where `rank_by` names an evaluation set.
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
        return {"evolve": jitted.trace(programs.abstract_state, *self._abstract_inputs(programs))}

    def before_chunk(self, batch: MemberBatch, iteration: int) -> None:
        shape = batch.size, len(batch.programs.trainer.teams)
        batch.host_stats.setdefault("pbt_totals", np.zeros((*shape, 2)))
        batch.host_stats.setdefault("pbt_means", np.full(shape, np.nan))
        is_due = iteration > 0 and iteration % self.every == 0
        self._parents = self._play_round(batch) if is_due else np.arange(batch.size, dtype=np.int32)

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

    def _abstract_inputs(self, programs: Programs) -> tuple[jax.ShapeDtypeStruct, dict[str, Any]]:
        """The `scores` and `moves` of `evolve`."""
        scores = programs.placement.for_each_slot(np.zeros(1, np.float32))
        pairs = programs.placement.for_each_slot(np.zeros((1, 2), np.float32))
        # JAX would sort a plain dict, and the order decides which key each name gets.
        return scores, OrderedDict.fromkeys(self._explored, pairs)

    def _play_round(self, batch: MemberBatch) -> np.ndarray:
        """Replace the worst members of the batch, and return each member's parent."""
        programs, stats = batch.programs, batch.host_stats
        returns, episodes = np.moveaxis(stats["pbt_totals"], -1, 0)
        means = np.divide(returns, episodes, out=stats["pbt_means"], where=episodes > 0)
        needs_evaluation = _tasks_differ(programs.trainer) or programs.options.ranking.eval_set
        if needs_evaluation and programs.evaluations:
            means[:] = batch.scores()[:, None]
        agents = np.array([len(team.agents) for team in programs.trainer.teams.values()])
        scores = np.full(programs.placement.slots, np.nan)
        is_unfit = stats["diverged"] | stats["is_failing"]
        scores[: batch.size] = np.where(is_unfit, -np.inf, (means * agents).sum(1))

        abstract_scores, abstract_moves = self._abstract_inputs(programs)
        placed = transfer.place({"": scores}, abstract_scores)
        moves = transfer.place(self._moves(batch), abstract_moves)
        batch.state, parents = programs.compiled["evolve"](batch.state, placed, moves)
        parents = processes.gather(parents)[: batch.size]
        stats |= {name: stats[name][parents] for name in ("diverged", "is_failing", "patience")}
        stats["pbt_means"] = means[parents]
        stats["pbt_totals"] = np.zeros_like(stats["pbt_totals"])
        return parents

    def _moves(self, batch: MemberBatch) -> Arrays:
        """By hyperparameter, the two values [members, 2] that a copy of each member may take."""
        present, factor, moves = self.summary(batch), self._options.pbt_factor, {}
        for name in self._explored:
            declarations = declarations_of(batch.programs.trainer.teams, name)
            pairs = [
                (moved(x, factor, declarations), moved(x, 1 / factor, declarations))
                for x in present[f"pbt_{name}"]
            ]
            moves[name] = np.array(pairs, np.float32)
        return moves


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


def _tasks_differ(trainer: Trainer) -> bool:
    """A better member then meets a better opponent or a harder task, and may score lower there."""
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
    """One round: the new state, and the member [members] that each one's state came from.

    `moves` has, by hyperparameter, the two values [members, 2] that a copy of each member may take.
    """
    # Iterations count up from 0, so training never uses this key.
    key = jax.random.fold_in(state.key[0], np.uint32(2**32 - 2))
    exploit_key, explore_key = jax.random.split(jax.random.fold_in(key, state.iteration[0]))
    parents = exploit(exploit_key, scores, fraction)
    # Each keeps its own key, so that a copy goes its own way.
    copied = jax.tree.map(lambda x: x[parents], state).replace(key=state.key)
    if not copies_episodes:
        copied = state.replace(learners=copied.learners, hyper=copied.hyper)
    is_copy = parents != jnp.arange(len(parents))
    moves = {name: pairs[parents] for name, pairs in moves.items()}
    return copied.replace(hyper=explore(explore_key, copied.hyper, is_copy, moves)), parents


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


def explore(key: jax.Array, hyper: Hyper, chosen: jax.Array, moves: Mapping[str, Any]) -> Hyper:
    """In the `chosen` members, each hyperparameter in `moves` takes one of its two values there."""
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
    """`value` times `factor`. If that leaves its range, times √factor, and so on."""
    value, is_near_one = float(value), any(each.is_near_one for each in declarations)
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
