"""Deferring the signals that would end the process, until there is a checkpoint."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Within this block, a signal such as Ctrl-C is only noted, in the list that this yields.

    The block should watch that list, and save and leave once it isn't empty. The first signal is
    then sent again, and has its usual effect. A Ctrl-C that follows another signal isn't deferred,
    so the user can always stop at once.
    """
    received: list[int] = []
    previous_handlers: dict[int, Any] = {}
    process_id = os.getpid()

    def note(number: int, frame: FrameType | None) -> None:
        """The signal handler: add the signal to `received`, and raise only on a second Ctrl-C."""
        if os.getpid() != process_id:
            # This is a worker that was forked within the block, and has inherited this handler.
            signal.signal(number, previous_handlers[number])
            signal.raise_signal(number)
            return
        received.append(number)
        if number == signal.SIGINT and len(received) > 1:
            raise KeyboardInterrupt

    # Python lets only the main thread set handlers.
    if threading.current_thread() is threading.main_thread():
        for number in _signals_to_defer():
            previous_handlers[number] = signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
        # The program's own handler has returned, but training has stopped all the same.
        raise KeyboardInterrupt


def _signals_to_defer() -> list[int]:
    numbers: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        # None means a handler that was set outside Python, and couldn't be put back.
        if signal.getsignal(number) not in (signal.SIG_IGN, None):
            numbers.append(number)
    # A closed terminal sends SIGHUP, and job schedulers send the others ahead of a time limit.
    # Windows has none of them. If the program handles one itself, it doesn't end the process.
    for name in ("SIGHUP", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) is signal.SIG_DFL:
            numbers.append(getattr(signal, name))
    return numbers
