"""Signals that would end the process, held back until there is a checkpoint."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

# A closed terminal, and what schedulers send ahead of a time limit. Windows has none of them.
_OTHERS = [
    getattr(signal, name) for name in ("SIGHUP", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
]


@contextmanager
def held_back() -> Iterator[list[int]]:
    """Gives the list of signals that have come, and passes the first on at the end.

    A second Ctrl-C isn't held back.
    """
    received: list[int] = []
    handlers: dict[int, Any] = {}
    owner = os.getpid()

    def note(number: int, frame: FrameType | None) -> None:
        if os.getpid() != owner:  # a worker that was forked meanwhile
            signal.signal(number, handlers[number])
            return signal.raise_signal(number)
        received.append(number)
        if number == signal.SIGINT and len(received) > 1:
            raise KeyboardInterrupt
        return None

    if threading.current_thread() is threading.main_thread():
        fatal = [number for number in _OTHERS if signal.getsignal(number) is signal.SIG_DFL]
        for number in signal.SIGINT, signal.SIGTERM, *fatal:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                handlers[number] = signal.signal(number, note)
    try:
        yield received
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt  # the program's own handler let it pass, but training has stopped
