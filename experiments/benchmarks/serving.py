"""A contender's side of a race. It needs no JAX, since one contender's Python has none.

It says "ready" once compiled, and then times one training for each line of its input.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any


def serve(train: Callable[[], Any]) -> None:
    answer("ready")
    for line in sys.stdin:
        if line.strip() == "finish":
            break
        started = time.perf_counter()
        train()
        answer(time.perf_counter() - started)


def answer(value: Any) -> None:
    print(json.dumps(value), file=sys.__stdout__, flush=True)
