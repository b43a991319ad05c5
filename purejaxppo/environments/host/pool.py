"""The simulators of all members. Each member holds a ticket for its share: [handle, calls, seed].

Every method takes and gives NumPy arrays with a leading axis of members.
"""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from purejaxppo.config import PyTree, UsageError
from purejaxppo.environments.host.simulators import HostAdapter, Simulators, Stepped
from purejaxppo.environments.host.values import RandomActions


@dataclass(eq=False)
class _Share:
    handle: int
    seed: int
    count: int
    playing: np.ndarray | None  # in evaluation, the rows whose one episode is under way
    calls: int = 0
    bank: "_Bank | None" = None  # None once its simulators have been taken away
    rows: Any = None  # a slice of the bank's


@dataclass(eq=False)
class _Bank:
    simulators: Simulators
    shares: list[_Share]
    obs: PyTree  # the latest, for all rows
    spare_actions: RandomActions


class Pool:
    """A member's simulators are its own, unless it is lent a part of the user's vector of them."""

    def __init__(self, source: HostAdapter) -> None:
        self._source, self._handles = source, itertools.count(1)
        self._shares: dict[int, _Share] = {}
        self._parked: list[Simulators] = []  # between the rounds of an evaluation

    def reset(self, seeds: np.ndarray, count: int, once: bool) -> tuple[np.ndarray, PyTree]:
        """Tickets and first observations. With `once`, each simulator plays a single episode."""
        if once and count == 1:  # a lone simulator may be the only one that there can be
            self._evict([x for x in self._shares.values() if x.count == 1 and x.playing is None])
        shares = [self._new_share(seed, count, once) for seed in seeds.tolist()]
        self._open(shares)
        return _tickets(shares), _stack([_observed(share) for share in shares])

    def step(
        self, tickets: np.ndarray, actions: PyTree, active: np.ndarray | None = None
    ) -> tuple[np.ndarray, Stepped, PyTree]:
        """Also gives the observations to go on from, which differ where an episode has ended.

        Rows that aren't `active` have just begun an episode, and are left at the start of one.
        """
        shares, interrupted = self._claim(tickets, jax.tree.leaves(actions)[0].shape[1])
        by_share = {share: _rows(actions, i) for i, share in enumerate(shares)}
        resting = {} if active is None else dict(zip(shares, ~active, strict=True))
        results: dict[_Share, tuple[Stepped, PyTree]] = {}
        for bank in _banks(shares):
            if bank.shares[0] in interrupted:
                results |= {share: self._idle(share) for share in bank.shares}
            else:
                results |= self._step_bank(bank, by_share, resting)
        if len(shares) == 1:  # `call_host` adds the axis, which costs less
            return _tickets(shares), *results[shares[0]]
        stepped, obs = _stack([results[share] for share in shares])
        return _tickets(shares), stepped, obs

    def restart(self, tickets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, PyTree]:
        """New episodes where the trainer has ended one that the simulator hasn't."""
        shares, _ = self._claim(tickets, rows.shape[1])
        for share, own in zip(shares, rows, strict=True):
            if own.any() and share.bank:
                marked = np.zeros(share.bank.simulators.size, bool)
                marked[share.rows] = own
                share.bank.obs = share.bank.simulators.restart(marked)
        return _tickets(shares), _stack([_observed(share) for share in shares])

    def still_playing(self, tickets: np.ndarray) -> np.ndarray:
        return np.array([self._shares[handle].playing for handle in tickets[:, 0].tolist()])

    def render(self, ticket: np.ndarray) -> np.ndarray:
        bank = self._shares[int(ticket[0])].bank
        assert bank
        return bank.simulators.render()

    def release(self, tickets: np.ndarray, park: bool = False) -> None:
        """With `park`, the simulators stay open for the next `reset`."""
        shares = [self._shares.pop(handle) for handle in set(tickets[:, 0].tolist())]
        if park:
            self._parked += [bank.simulators for bank in _banks(shares)]
        else:
            self._evict(shares)

    def end_playing(self) -> None:
        """Close all simulators but those of training."""
        playing = [handle for handle, x in self._shares.items() if x.playing is not None]
        self._evict([self._shares.pop(handle) for handle in playing])
        while self._parked:
            self._parked.pop().close()

    def close(self) -> None:
        self.end_playing()
        self._evict(list(self._shares.values()))
        self._shares.clear()

    def _new_share(self, seed: int, count: int, once: bool) -> _Share:
        share = _Share(next(self._handles), seed, count, np.ones(count, bool) if once else None)
        self._shares[share.handle] = share
        return share

    def _open(self, shares: list[_Share]) -> None:
        source, count = self._source, shares[0].count
        if source.is_sole:
            self._evict(list(self._shares.values()))
        for together in [shares] if source.is_sole else [[share] for share in shares]:
            fits = self._parked and self._parked[-1].size == (source.size or count)
            simulators = self._parked.pop() if fits else source.open(count)
            bank = _Bank(simulators, together, None, RandomActions(source.action_space))
            for i, share in enumerate(together):
                share.bank, share.rows = bank, slice(i * count, (i + 1) * count)
            # A share that comes back after an interruption mustn't replay its first episodes.
            seeds = [(x.seed + x.calls * count + i) % 2**31 for x in together for i in range(count)]
            bank.obs = simulators.reset(np.resize(seeds, simulators.size).tolist())

    def _evict(self, shares: Sequence[_Share]) -> None:
        for bank in _banks(shares):
            for share in bank.shares:
                share.bank = None
            bank.simulators.close()

    def _claim(self, tickets: np.ndarray, count: int) -> tuple[list[_Share], list[_Share]]:
        """The shares, all open, and those of them whose episodes have had to begin anew."""
        shares: list[_Share] = []
        for handle, calls, seed in tickets.tolist():
            share = self._shares.get(handle)
            if share is None or share.calls != calls:
                if calls:
                    raise UsageError(
                        "This state's simulators have moved on, and can't be rewound or copied. "
                        "Step only the newest state, with the PPO that made it."
                    )
                # Members of a `vmap` that share a key share one `reset`, and part here.
                share = self._new_share(seed, count, False)
            share.calls = calls % (2**31 - 1) + 1
            shares.append(share)
        banks = _banks(shares)
        if self._source.is_sole and banks and set(banks[0].shares) != set(shares):
            self._evict(banks[0].shares)
        closed = [share for share in shares if share.bank is None]
        return shares, self._reopen(closed) if closed else []

    def _reopen(self, shares: list[_Share]) -> list[_Share]:
        cut_short = [share for share in shares if share.calls > 1]
        if cut_short:
            warnings.warn(
                "Training's simulators were needed elsewhere, as for an evaluation, so it has "
                "dropped the episodes under way. Evaluate in a trainer with simulators of its own.",
                RuntimeWarning,
                stacklevel=1,
            )
        for share in shares:
            share.calls -= 1
        self._open(shares)
        for share in shares:
            share.calls += 1
        # New simulators repeat a seed's first observations. The user's own may not.
        return shares if self._source.is_sole else cut_short

    def _step_bank(
        self, bank: _Bank, actions: dict[_Share, PyTree], resting: dict[_Share, np.ndarray]
    ) -> dict[_Share, Any]:
        simulators, first = bank.simulators, bank.shares[0]
        is_whole = first.count == simulators.size
        parts = [actions[share] for share in bank.shares]
        if spare := simulators.size - first.count * len(parts):
            parts.append(bank.spare_actions(_rows(bank.obs, slice(-spare, None)), spare))
        joined = parts[0] if is_whole else jax.tree.map(lambda *x: np.concatenate(x), *parts)
        playing = ~resting[first] if resting and first.playing is None else first.playing
        stepped = simulators.step(joined, playing if is_whole else None)
        bank.obs, ended = stepped.obs, stepped.ended
        for share in bank.shares if resting and not simulators.can_wait else ():
            ended[share.rows] |= resting[share]  # they have had to step too
        if first.playing is not None:
            for share in bank.shares:
                share.playing = share.playing & ~ended[share.rows]
        if not (first.playing is not None and is_whole and simulators.can_wait) and ended.any():
            bank.obs = simulators.restart(ended)
        if is_whole:
            return {first: (stepped, bank.obs)}
        return {share: _rows((stepped, bank.obs), share.rows) for share in bank.shares}

    def _idle(self, share: _Share) -> tuple[Stepped, PyTree]:
        obs, no = _observed(share), np.zeros((share.count, *self._source.agent_axis), bool)
        info = np.zeros((share.count, len(self._source.info_names)), "f4")
        return Stepped(obs, no.astype("f4"), no, no, np.ones(share.count, bool), info), obs


def _banks(shares: Sequence[_Share]) -> list[_Bank]:
    return list(dict.fromkeys(share.bank for share in shares if share.bank))


def _tickets(shares: Sequence[_Share]) -> np.ndarray:
    return np.array([(share.handle, share.calls, share.seed) for share in shares], np.int32)


def _observed(share: _Share) -> PyTree:
    assert share.bank
    return _rows(share.bank.obs, share.rows)


def _rows(tree: PyTree, rows: slice | int) -> PyTree:
    return tree[rows] if isinstance(tree, np.ndarray) else jax.tree.map(lambda x: x[rows], tree)


def _stack(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *x: np.array(x), *trees)
