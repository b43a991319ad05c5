"""The `purejaxppo` command: how it starts, and how it ends."""

import gc
import os
import sys
import warnings
from collections.abc import Sequence

from purejaxppo.cli.output import replace_unencodable_characters
from purejaxppo.cli.parser import parse
from purejaxppo.config import UsageError


def program() -> int:
    """Run `main` in a process that does nothing else, and return its exit status."""
    # Importing and tracing make millions of long-lived objects. The garbage collector would visit
    # them again and again, and free few, so it is told to run less often.
    gc.set_threshold(100_000, 20, 20)
    status = main()
    gc.freeze()  # Otherwise it would visit them all once more when Python exits.
    return status


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command.

    Args:
        argv: The words after `purejaxppo`. Without them, those that this process was started with.

    Returns:
        The exit status, which is 0 for success and 2 for a mistake in what was typed.
    """
    if argv is None:
        argv = sys.argv[1:]
    replace_unencodable_characters()
    try:
        command = parse(argv)
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            command()
    except UsageError as error:
        print(f"purejaxppo: {error}", file=sys.stderr, flush=True)
        if _is_distributed():
            os._exit(2)  # A normal exit would wait minutes for the other processes.
        return 2
    except KeyboardInterrupt:
        print("purejaxppo: interrupted", file=sys.stderr, flush=True)
        os._exit(130)  # XLA's threads may still be at work, and would abort a normal exit.
    except Exception:
        if not _is_distributed():
            raise
        sys.excepthook(*sys.exc_info())  # This prints the traceback.
        print("purejaxppo: if another process died, start all again with resume.", file=sys.stderr)
        os._exit(1)
    return 0


def _show_warning(message: object, *_: object, **__: object) -> None:
    """Print a warning without its file and line. For a corrupt cache entry, delete that instead."""
    # Importing the module would import JAX. If it isn't loaded yet, the warning isn't the cache's.
    cache = sys.modules.get("purejaxppo.runner.compilation_cache")
    if cache is not None and cache.evict_corrupt_entry(str(message)):
        return
    print(f"Warning: {message}", file=sys.stderr)


def _is_distributed() -> bool:
    """Whether this process has joined others. It doesn't import JAX to find out."""
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()
