"""The simulators of all members.

The compiled program can't hold a simulator. In its place, each member's state holds a *ticket* of
three integers, [handle, calls, seed]. The handle names the member's *share* of the pool: the
simulators that it steps. The number of calls shows whether a ticket is out of date.

The pool's methods take and return NumPy arrays with a leading axis of members.

A *group* is a set of simulators that step together, and a *row* is one simulator in it. A group
holds one share, or several. To *open* a share is to build and reset its simulators.
"""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from purejaxppo.config import PyTree, UsageError
from purejaxppo.environments.host.simulators import HostAdapter, HostStep, Simulators
from purejaxppo.environments.host.values import RandomActions


@dataclass(eq=False)
class _Share:
    """One member's simulators, which are some or all of the rows of a `_SimulatorGroup`."""

    handle: int
    seed: int
    count: int  # of simulators
    playing: np.ndarray | None  # in evaluation, which still play their one episode. Otherwise None.
    calls: int = 0  # to `step` and `restart` so far
    group: "_SimulatorGroup | None" = None  # None while it has no open simulators
    rows: Any = None  # the slice of the group's rows that are this share's


@dataclass(eq=False)
class _SimulatorGroup:
    """Simulators that step together, and the shares among which they are divided."""

    simulators: Simulators
    shares: list[_Share]
    obs: PyTree  # the latest, for all rows
    spare_actions: RandomActions  # for rows that are in no share, but have to step with the others


class Pool:
    """Opens, steps and closes simulators.

    Usually each member gets a group of its own. If the user has passed an environment that is
    already built, there is only that one group, and the members divide its rows among them.
    """

    def __init__(self, source: HostAdapter) -> None:
        self._source = source
        self._handles = itertools.count(1)
        self._shares: dict[int, _Share] = {}
        self._parked: list[Simulators] = []  # kept open between the rounds of an evaluation

    def reset(self, seeds: np.ndarray, count: int, once: bool) -> tuple[np.ndarray, PyTree]:
        """Give each member `count` simulators, and begin an episode in each.

        Args:
            seeds: [members].
            count: The number of simulators for each member.
            once: Each simulator plays a single episode, as in an evaluation.

        Returns:
            The tickets [members, 3], and the first observations [members, count, ...].
        """
        if once and count == 1:
            # Someone who trains with one simulator may be unable to open a second, as with a robot.
            in_training = [share for share in self._shares.values() if share.playing is None]
            self._close_simulators_of([share for share in in_training if share.count == 1])
        shares = [self._new_share(seed, count, once) for seed in seeds.tolist()]
        self._open(shares)
        return _tickets_of(shares), _stack([_observations_of(share) for share in shares])

    def step(
        self, tickets: np.ndarray, actions: PyTree, active: np.ndarray | None = None
    ) -> tuple[np.ndarray, HostStep, PyTree]:
        """Step each member's simulators, and restart those whose episodes end.

        Args:
            tickets: [members, 3].
            actions: [members, count, ...].
            active: [members, count], or None for all. A row that isn't active has just begun an
                episode, and is again at the start of one afterwards.

        Returns:
            The new tickets, the step's results, and the observations to act on next. Those
            differ from the results' observations where an episode has ended.
        """
        count = jax.tree.leaves(actions)[0].shape[1]
        shares, interrupted = self._shares_for_call(tickets, count)
        actions_by_share = {share: _rows(actions, i) for i, share in enumerate(shares)}
        inactive = {} if active is None else dict(zip(shares, ~active, strict=True))
        results: dict[_Share, tuple[HostStep, PyTree]] = {}
        for group in _groups_of(shares):
            if group.shares[0] in interrupted:
                # The actions were chosen for episodes that no longer exist.
                results |= {share: self._idle_step(share) for share in group.shares}
            else:
                results |= self._step_group(group, actions_by_share, inactive)
        if len(shares) == 1:  # `call_host` adds the members' axis, which costs less than stacking
            stepped, obs = results[shares[0]]
        else:
            stepped, obs = _stack([results[share] for share in shares])
        return _tickets_of(shares), stepped, obs

    def restart(self, tickets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, PyTree]:
        """Begin new episodes in `rows` [members, count], which the trainer has ended by itself.

        It returns the new tickets, and the observations of all rows.
        """
        shares, _ = self._shares_for_call(tickets, rows.shape[1])
        for share, ended in zip(shares, rows, strict=True):
            if ended.any() and share.group:
                ended_in_group = np.zeros(share.group.simulators.size, bool)
                ended_in_group[share.rows] = ended
                share.group.obs = share.group.simulators.restart(ended_in_group)
        return _tickets_of(shares), _stack([_observations_of(share) for share in shares])

    def still_playing(self, tickets: np.ndarray) -> np.ndarray:
        """In an evaluation, which simulators [members, count] haven't finished their episode."""
        return np.array([self._shares[handle].playing for handle in tickets[:, 0].tolist()])

    def render(self, ticket: np.ndarray) -> np.ndarray:
        """A picture of the first simulator, for one member's ticket."""
        group = self._shares[int(ticket[0])].group
        assert group
        return group.simulators.render()

    def release(self, tickets: np.ndarray, park: bool = False) -> None:
        """Forget these shares, and close their simulators, or with `park`, keep those for reuse."""
        shares = [self._shares.pop(handle) for handle in set(tickets[:, 0].tolist())]
        if park:
            self._parked += [group.simulators for group in _groups_of(shares)]
        else:
            self._close_simulators_of(shares)

    def end_playing(self) -> None:
        """Close the simulators of evaluations and videos, and keep those of training."""
        playing = [handle for handle, share in self._shares.items() if share.playing is not None]
        self._close_simulators_of([self._shares.pop(handle) for handle in playing])
        while self._parked:
            self._parked.pop().close()

    def close(self) -> None:
        """Close all simulators."""
        self.end_playing()
        self._close_simulators_of(list(self._shares.values()))
        self._shares.clear()

    def _new_share(self, seed: int, count: int, once: bool) -> _Share:
        """Register a share without opening it. With `once`, each simulator plays one episode."""
        playing = np.ones(count, bool) if once else None
        share = _Share(next(self._handles), seed, count, playing)
        self._shares[share.handle] = share
        return share

    def _open(self, shares: list[_Share]) -> None:
        """Give these shares simulators, at the start of their episodes."""
        if self._source.is_users_instance:
            self._close_simulators_of(list(self._shares.values()))
            self._open_group(shares)
        else:
            for share in shares:
                self._open_group([share])

    def _open_group(self, shares: list[_Share]) -> None:
        """Build or reuse a group of simulators, divide its rows among `shares`, and reset it."""
        count = shares[0].count
        size = self._source.size or count
        if self._parked and self._parked[-1].size == size:
            simulators = self._parked.pop()
        else:
            simulators = self._source.open(count)
        group = _SimulatorGroup(simulators, shares, None, RandomActions(self._source.action_space))
        seeds = []
        for i, share in enumerate(shares):
            share.group = group
            share.rows = slice(i * count, (i + 1) * count)
            # The seed includes the calls, so that a reopened share doesn't replay its episodes.
            first_seed = share.seed + share.calls * count
            seeds += [(first_seed + row) % 2**31 for row in range(count)]
        # `resize` repeats the seeds for any rows that are in no share.
        group.obs = simulators.reset(np.resize(seeds, simulators.size).tolist())

    def _close_simulators_of(self, shares: Sequence[_Share]) -> None:
        """Close the groups of these shares. Each share is reopened when it is next used."""
        for group in _groups_of(shares):
            for share in group.shares:
                share.group = None
            group.simulators.close()

    def _shares_for_call(
        self, tickets: np.ndarray, count: int
    ) -> tuple[list[_Share], list[_Share]]:
        """Find the share of each ticket, count this call, and open any share that is closed.

        It returns the shares, and those among them whose episodes have had to begin anew.
        """
        shares: list[_Share] = []
        for handle, calls, seed in tickets.tolist():
            share = self._shares.get(handle)
            if share is None or share.calls != calls:
                if calls:
                    raise UsageError(
                        "This state's simulators have moved on, and can't be rewound or copied. "
                        "Step only the newest state, with the PPO that made it."
                    )
                # Members of a `vmap` that have the same key get one ticket from one `reset`.
                # At their first step, each after the first gets a share of its own.
                share = self._new_share(seed, count, once=False)
            share.calls = calls % (2**31 - 1) + 1  # it must fit in an int32, and never be 0 again
            shares.append(share)
        groups = _groups_of(shares)
        if self._source.is_users_instance and groups and set(groups[0].shares) != set(shares):
            self._close_simulators_of(groups[0].shares)
        closed = [share for share in shares if share.group is None]
        interrupted = self._reopen(closed) if closed else []
        return shares, interrupted

    def _reopen(self, shares: list[_Share]) -> list[_Share]:
        """Open closed shares again, in new episodes.

        It returns those whose members hold observations from episodes that may no longer exist.
        """
        cut_short = [share for share in shares if share.calls > 1]
        if cut_short:
            warnings.warn(
                "Training's simulators were needed elsewhere, as for an evaluation, so it has "
                "dropped the episodes under way. Evaluate in a trainer with simulators of its own.",
                RuntimeWarning,
                stacklevel=1,
            )
        # `_shares_for_call` has already counted this call, and the seeds depend on the earlier ones
        # alone.
        for share in shares:
            share.calls -= 1
        self._open(shares)
        for share in shares:
            share.calls += 1
        # New simulators repeat a seed's first observations. The user's own may not.
        return shares if self._source.is_users_instance else cut_short

    def _step_group(
        self,
        group: _SimulatorGroup,
        actions: dict[_Share, PyTree],
        inactive: dict[_Share, np.ndarray],
    ) -> dict[_Share, Any]:
        """Step one group, and restart the episodes that end.

        `inactive` marks each share's rows that shouldn't advance. It returns, for each share, the
        step's results and the observations to act on next.
        """
        simulators = group.simulators
        first = group.shares[0]
        is_one_share = first.count == simulators.size
        is_evaluation = first.playing is not None

        if not is_one_share:
            stepped = simulators.step(_actions_for_all_rows(group, actions), None)
        elif inactive and not is_evaluation:
            stepped = simulators.step(actions[first], ~inactive[first])
        else:
            stepped = simulators.step(actions[first], first.playing)
        group.obs = stepped.obs

        ended = stepped.ended
        if inactive and not simulators.can_wait:
            # The inactive rows have had to step too, so they need another new episode.
            for share in group.shares:
                ended[share.rows] |= inactive[share]
        if is_evaluation:
            for share in group.shares:
                share.playing = share.playing & ~ended[share.rows]
        ended_rows_can_wait = is_evaluation and is_one_share and simulators.can_wait
        if not ended_rows_can_wait and ended.any():
            group.obs = simulators.restart(ended)

        if is_one_share:
            return {first: (stepped, group.obs)}
        return {share: _rows((stepped, group.obs), share.rows) for share in group.shares}

    def _idle_step(self, share: _Share) -> tuple[HostStep, PyTree]:
        """The results of a step in which the actions were ignored, and new episodes began."""
        obs = _observations_of(share)
        shape = (share.count, *self._source.agent_axis)
        stepped = HostStep(
            obs=obs,
            reward=np.zeros(shape, np.float32),
            terminated=np.zeros(shape, bool),
            truncated=np.zeros(shape, bool),
            idle=np.ones(share.count, bool),
            info=np.zeros((share.count, len(self._source.info_names)), np.float32),
        )
        return stepped, obs


def _actions_for_all_rows(group: _SimulatorGroup, actions: dict[_Share, PyTree]) -> PyTree:
    """The actions of the group's shares, and then random ones for any rows that are left."""
    parts = [actions[share] for share in group.shares]
    spare = group.simulators.size - group.shares[0].count * len(group.shares)
    if spare:
        spare_obs = _rows(group.obs, slice(-spare, None))
        parts.append(group.spare_actions(spare_obs, spare))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def _groups_of(shares: Sequence[_Share]) -> list[_SimulatorGroup]:
    """The open groups of these shares, each once."""
    return list(dict.fromkeys(share.group for share in shares if share.group))


def _tickets_of(shares: Sequence[_Share]) -> np.ndarray:
    return np.array([(share.handle, share.calls, share.seed) for share in shares], np.int32)


def _observations_of(share: _Share) -> PyTree:
    assert share.group
    return _rows(share.group.obs, share.rows)


def _rows(tree: PyTree, rows: slice | int) -> PyTree:
    if isinstance(tree, np.ndarray):  # the usual case, which is faster without `tree.map`
        return tree[rows]
    return jax.tree.map(lambda x: x[rows], tree)


def _stack(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.array(leaves), *trees)
