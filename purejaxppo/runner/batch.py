"""Members that train together: their state on the devices, and what the host tracks of them.

A batch is the members that train at once. They belong to one group, which is the members that can
share compiled code. Each array's first axis has a row for each member. A step is lost if the
environment gives a NaN or an infinity in it.
"""

import time
from collections.abc import Sequence
from functools import partial

import jax
import numpy as np

from purejaxppo.config import PyTree
from purejaxppo.core.state import TrainState
from purejaxppo.environments import spaces
from purejaxppo.environments.host.callback import interruptibly, own_errors
from purejaxppo.runner import processes, transfer
from purejaxppo.runner.placement import MAX_CHUNK_ITERATIONS
from purejaxppo.runner.programs import Programs
from purejaxppo.runs.checkpoints import Arrays, StateArrays

# A chunk is the iterations that one call of the compiled program trains. It should take about this
# long: enough to hide the host's work, and little enough for the progress bar and for Ctrl-C.
_CHUNK_SECONDS = 0.5
# An iteration fails if more than half of it is lost to NaNs. A member counts as diverged while
# this many of its latest iterations have all failed.
_PATIENCE = 3


class MemberBatch:
    """Members of one group that train at once.

    Args:
        programs: The group's compiled programs.
        inputs: What `init` takes, with a row for each member of the whole group.
        rows: The rows of `inputs` that belong to this batch.
        saved: What `arrays` returned, to continue from. If it holds only some parts, such as the
            weights, the others come from `init`. Without it, training begins at the start.

    Attributes:
        state: The members' `TrainState`, on the devices.
        host_stats: NumPy arrays [members, ...] that the host updates. Checkpoints include them.
        best: The arrays [members, ...] of each member's best policy so far. They are saved too.
        before_nonfinite: Each member's state just before it first lost a step to a NaN in the
            latest chunk. It means nothing for a member that lost none.
    """

    @own_errors()
    def __init__(
        self, programs: Programs, inputs: PyTree, rows: Sequence[int], saved: Arrays | None = None
    ) -> None:
        self.programs = programs
        self.size = len(rows)
        self.start_time = time.perf_counter()
        self._chunk_iterations = 1
        self.host_stats = {
            "diverged": np.zeros(self.size, bool),
            "is_failing": np.zeros(self.size, bool),  # Whether its latest iteration failed.
            # This begins at 1, so a member whose very first iteration fails has diverged.
            "patience": np.ones(self.size, np.int32),
            "seconds": np.zeros(self.size),
        }
        self.best: Arrays = {}
        self.before_nonfinite: PyTree = None
        self.state: PyTree = None

        # Simulators on the host can't be saved, so they always need `init` to start them.
        if saved and "state.key" in saved and not programs.trainer.envs.on_host:
            saved_state = transfer.under("state", saved)
            self.state = transfer.place(saved_state, programs.abstract_state)
        else:
            batch_inputs = {}
            for name, values in spaces.named_parts(inputs).items():
                batch_inputs[name] = values[list(rows)]
            init = programs.compiled["init"]
            self.state = init(*transfer.place(batch_inputs, programs.inputs))
            if saved:
                self._overwrite_state(range(self.size), saved)
        if saved:
            self.host_stats |= transfer.under("host", saved)
            self.best = transfer.under("best", saved)

    def restore(self, rows: Sequence[int], saved: StateArrays) -> None:
        """Make the members in these `rows` continue from `saved`, which has a row for each."""
        self._overwrite_state(rows, saved)
        for name, values in transfer.under("host", saved).items():
            if name in self.host_stats:
                self.host_stats[name][list(rows)] = values

    def _overwrite_state(self, rows: Sequence[int], saved: StateArrays) -> None:
        """Copy the `saved` arrays into these members' `rows` of `self.state`."""
        structure = jax.tree.structure(self.state)
        parts = spaces.named_parts(self.state)
        self.state = None  # Now each old array is freed as soon as it is replaced in `parts`.
        for name, values in transfer.under("state", saved).items():
            field = name.partition(".")[0]
            if field in TrainState.BY_ENV and self.programs.trainer.envs.on_host:
                continue  # The simulators weren't saved, so their episodes start again.
            if name in parts and parts[name].size > 0:
                parts[name] = transfer.overwritten(parts[name], values, rows, self.size)
        self.state = jax.tree.unflatten(structure, parts.values())

    def close(self) -> None:
        """Free the devices' memory, and any simulators, for the next batch."""
        self.state = None
        self.before_nonfinite = None
        self.programs.trainer.envs.release_all()
        for evaluation in self.programs.evaluations.values():
            evaluation.envs.release_all()

    def arrays(self) -> StateArrays:
        """All that a checkpoint holds, as arrays [members, ...] by name.

        Save them before training any further, since the large ones are still on the devices.
        """
        return (
            transfer.with_prefix("state", transfer.fetch_state(self.state, self.size))
            | transfer.with_prefix("host", self.host_stats)
            | transfer.with_prefix("best", self.best)
        )

    def policy_arrays(self) -> Arrays:
        """The arrays that the members' policies need in order to act, such as their weights."""
        playing = transfer.for_playing(self.state)
        return transfer.with_prefix("state", transfer.fetch(playing, self.size))

    @own_errors()
    def train_chunk(self, most: int) -> Arrays:
        """Train for about `_CHUNK_SECONDS`, but for no more than `most` iterations.

        Returns:
            The metrics, each of shape [members, iterations].
        """
        iterations = min(self._chunk_iterations, most)
        start_time = time.perf_counter()
        self.before_nonfinite = None  # This frees its memory before the next one is made.
        advance = self.programs.compiled["advance"]
        state, device_metrics, self.before_nonfinite = advance(self.state, np.int32(iterations))
        metrics = {}
        for name, values in transfer.fetch(device_metrics, self.size).items():
            metrics[name] = values[:, :iterations]
        # JAX runs the program in the background, so an error in it may show only in `fetch`. The
        # new state is therefore taken only now.
        self.state = state

        self._track_divergence(metrics)
        metrics = self.programs.trainer.envs.renamed(metrics)
        self._resize_chunk(iterations, time.perf_counter() - start_time)
        return metrics

    def _track_divergence(self, metrics: Arrays) -> None:
        """Update which members count as diverged, from the share that each iteration lost."""
        prefixes = self.programs.trainer.metric_prefixes
        # With several policies, the one that lost most counts. The shape is [members, iterations].
        lost_share = np.max([metrics[f"{prefix}lost_share"] for prefix in prefixes], axis=0)
        for iteration in range(lost_share.shape[1]):
            is_failing = lost_share[:, iteration] > 0.5
            patience = np.where(is_failing, self.host_stats["patience"] - 1, _PATIENCE)
            self.host_stats |= {
                "patience": patience.clip(0).astype(np.int32),
                "is_failing": is_failing,
                "diverged": patience <= 0,
            }

    def _resize_chunk(self, iterations: int, seconds: float) -> None:
        """Choose the next chunk's length, given that the last `iterations` took `seconds`."""
        ideal = round(iterations * _CHUNK_SECONDS / seconds)
        allowed = min(max(ideal, 1), MAX_CHUNK_ITERATIONS)
        self._chunk_iterations = processes.all_reduce_max(allowed)

    def train(self, iterations: int) -> None:
        """Train for exactly this many iterations and drop the metrics, for a trial or a timing."""
        while iterations:
            iterations -= count_iterations(self.train_chunk(iterations))

    def evaluate(self) -> Arrays:
        """Evaluate the current policies, and return each score [members] by its name."""
        return evaluate(self.programs, self.state, self.size)

    def scores(self) -> np.ndarray:
        """Evaluate each member on the metric of `rank_by`, signed so that higher is better."""
        ranking = self.programs.options.ranking
        columns = _evaluate_set(self.programs, ranking.eval_set, self.state, self.size, seed=0)
        return ranking.sign * columns[ranking.eval_metric]

    def keep_best(self, scores: Arrays, steps: int) -> None:
        """Remember the current policy of each member whose score is its best so far.

        Args:
            scores: What `evaluate` returned.
            steps: How many steps the members have trained.
        """
        ranking = self.programs.options.ranking
        metric = ranking.eval_metric
        best_score = self.host_stats.get(f"best_{metric}", np.full(self.size, np.nan))
        gain = ranking.sign * (scores[metric] - best_score)
        is_better = (gain > 0) | np.isnan(best_score)
        if not is_better.any():
            return

        policies = transfer.fetch(transfer.learner_parts(self.state.learners), self.size)
        if not self.best:
            self.best = policies
        for name, array in policies.items():
            self.best[name][is_better] = array[is_better]

        results = {
            "eval_return": scores["eval_return"].astype(float),
            metric: scores[metric].astype(float),
            "steps": np.full(self.size, steps),
        }
        for name, values in results.items():
            previous = self.host_stats.get(f"best_{name}", values)
            self.host_stats[f"best_{name}"] = np.where(is_better, values, previous)


def count_iterations(metrics: Arrays) -> int:
    """The length of a chunk, from its `metrics` [members, iterations]."""
    any_metric = next(iter(metrics.values()))
    return any_metric.shape[1]


def evaluate(programs: Programs, state: PyTree, members: int, seed: int = 0) -> Arrays:
    """Play every evaluation with the first `members` policies in `state`.

    Returns:
        The columns of all evaluations, each of shape [members]. A score that isn't finite is NaN.
    """
    columns: Arrays = {}
    for eval_set in programs.evaluations:
        columns |= _evaluate_set(programs, eval_set, state, members, seed)
    return columns


@own_errors()
def _evaluate_set(
    programs: Programs, eval_set: str, state: PyTree, members: int, seed: int
) -> Arrays:
    """Play the evaluation named `eval_set`, and return each score [members] by its name.

    The shares of the episodes that were cut short or gave NaN are included only if they aren't 0.
    """
    evaluation = programs.evaluations[eval_set]
    program = programs.compiled[f"evaluate{eval_set}"]
    play = partial(program, transfer.for_playing(state), np.uint32(seed))
    on_devices = interruptibly(play) if programs.trainer.envs.on_host else play()
    results = transfer.fetch(on_devices, members)

    scores = {}
    for name in evaluation.names:
        scores[name] = np.where(np.isfinite(results[name]), results[name], np.float32("nan"))
    nonzero_shares = {name: results[name] for name in evaluation.shares if results[name].any()}
    return evaluation.envs.renamed(scores) | nonzero_shares
