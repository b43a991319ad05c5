"""Where a compiled program's time goes, and how fast the devices can multiply matrices."""

import re
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# The first pattern that a kernel's instruction matches names its part.
PARTS = {
    "waiting": r" all-reduce\S*\(",
    "gradient": r"kernel for the gradient|\bepochs\)*/.*(jvp|transpose)\(",
    "values": r"kernel for the values",
    "rollout": r"\brollout\)*/",
    "epochs": r"\bepochs\)*/|kernel for the (optimiser|shuffle)",
    "other": "",
}
_SIDE, _PRODUCTS, _TRIES = 512, 16, 100


def time_shares(program: Any, call: Callable[[], Any]) -> dict[str, Any]:
    """Each part's share of the time in kernels, and the longest kernels, over one `call`."""
    lines = {x[1]: x[0] for x in re.finditer(r"%([\w.\-]+) = .*", program.as_text())}
    durations = defaultdict(list)
    for event in _traced_events(call):
        name = event.name if event.name in lines else dict(event.stats).get("hlo_op")
        if name in lines and not re.search(r" (while|conditional|call)\(", lines[name]):
            durations[name].append(event.duration_ns)
    if not durations:
        return {}
    # On a CPU tracing adds the same to each kernel, and many do next to nothing else.
    overhead = np.percentile([*map(fmean, durations.values())], 20) if _on_cpu() else 0
    totals = Counter({name: max(sum(x) - overhead * len(x), 0) for name, x in durations.items()})
    whole, shares = totals.total(), dict.fromkeys(PARTS, 0.0)
    for name, total in totals.items():
        shares[next(part for part in PARTS if re.search(PARTS[part], lines[name]))] += total / whole
    return {
        "shares": {part: round(share, 3) for part, share in shares.items()},
        "longest": {name: round(total / whole, 3) for name, total in totals.most_common(5)},
    }


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _traced_events(call: Callable[[], Any]) -> Any:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            call()
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    planes = (each for each in trace.planes if _on_cpu() or each.name.startswith("/device:"))
    return (event for plane in planes for line in plane.lines for event in line.events)


def peak_gigaflops() -> float:
    """Large float32 products on all devices at once: the best of several tries."""
    from purejaxppo.runner import devices  # kept out of the peers' processes

    side = _SIDE if _on_cpu() else 8 * _SIDE
    chain = jax.jit(lambda x: jax.lax.fori_loop(0, _PRODUCTS, lambda _, y: y @ x, x))
    matrices = [jax.device_put(jnp.full((side, side), 1 / side), each) for each in devices.choose()]

    def seconds() -> float:
        started = time.perf_counter()
        jax.block_until_ready([chain(x) for x in matrices])
        return time.perf_counter() - started

    return round(
        len(matrices) * _PRODUCTS * 2 * side**3 / min(seconds() for _ in range(_TRIES)) / 1e9
    )


def flops_a_step(params: Any, epochs: int) -> int:
    """In the dense layers of a feed-forward policy, to act once and to learn in each epoch."""
    sizes = {name: layer["kernel"].size for name, layer in params.items() if name != "log_std"}
    forward = 2 * sum(sizes.values())
    into_the_observation = 2 * sum(size for name, size in sizes.items() if name.endswith("_0"))
    return forward + epochs * (3 * forward - into_the_observation)
