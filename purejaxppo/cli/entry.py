"""The `purejaxppo` command: how it starts, and how it ends."""

import gc
import os
import sys
import warnings
from collections.abc import Sequence

from purejaxppo.cli.output import allow_any_text
from purejaxppo.cli.parser import parse
from purejaxppo.config import UsageError


def program() -> int:
    """`main` as a process of its own."""
    # Importing and tracing make millions of objects that stay, and collecting finds few to free.
    gc.set_threshold(100_000, 20, 20)
    status = main()
    gc.freeze()  # or they would all be visited once more on the way out
    return status


def main(argv: Sequence[str] | None = None) -> int:
    allow_any_text()
    try:
        command = parse(sys.argv[1:] if argv is None else argv)
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            command()
    except UsageError as error:
        print(f"purejaxppo: {error}", file=sys.stderr, flush=True)
        return os._exit(2) if _has_peers() else 2
    except KeyboardInterrupt:
        print("purejaxppo: interrupted", file=sys.stderr, flush=True)
        os._exit(130)  # XLA's threads may still be at work, and would abort a normal exit
    except Exception:
        if not _has_peers():
            raise
        sys.excepthook(*sys.exc_info())
        print("purejaxppo: if another process died, start all again with resume.", file=sys.stderr)
        os._exit(1)
    return 0


def _show_warning(message: object, *_: object, **__: object) -> None:
    cache = sys.modules.get("purejaxppo.runner.compilation_cache")
    if not (cache and cache.evict_corrupt_entry(str(message))):
        print(f"Warning: {message}", file=sys.stderr)


def _has_peers() -> bool:
    """A normal exit would then wait minutes for processes that aren't coming."""
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()
