"""The benchmark's workloads, and how a contender reports to it.

All use separate 64×64 actor and critic networks, 4 epochs, float32 and no normalisation.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

LR, MAX_GRAD_NORM, EPOCHS = 2.5e-4, 0.5, 4


class Workload(NamedTuple):
    env: str
    seeds: int
    num_envs: int
    rollout_steps: int
    minibatches: int
    activation: str
    iterations: int

    @property
    def steps_a_seed(self) -> int:
        return self.iterations * self.num_envs * self.rollout_steps


CPU = {
    "one": Workload("CartPole-v1", 1, 4, 128, 4, "tanh", 400),
    "seeds": Workload("CartPole-v1", 64, 4, 128, 4, "tanh", 20),
    "wide": Workload("CartPole-v1", 1, 2048, 32, 32, "tanh", 8),
    "grid": Workload("Breakout-MinAtar", 1, 64, 128, 8, "relu", 20),
}
ACCELERATOR = CPU | {
    "seeds": CPU["seeds"]._replace(seeds=2048),
    "wide": CPU["wide"]._replace(iterations=80),
    "grid": CPU["grid"]._replace(seeds=256),
}


def serve(train: Callable[[], Any], programs: list[Any], compile_seconds: float) -> None:
    """Warm up, time `train` once for each line of input, and then report memory."""
    import jax

    def answer(value: Any) -> None:
        print(json.dumps(value), flush=True)

    jax.block_until_ready(train())
    answer("ready")
    for _ in sys.stdin:
        started = time.perf_counter()
        jax.block_until_ready(train())
        answer(time.perf_counter() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    answer(
        {
            "compile_seconds": round(compile_seconds, 1),
            "process_peak_mb": round(peak * (1 if sys.platform == "darwin" else 1024) / 1e6),
            "device_buffers_mb": round(max(map(_buffer_bytes, programs)) / 1e6, 2),
        }
    )


def _buffer_bytes(program: Any) -> int:
    """What XLA reserves for one call, on all its devices together."""
    import jax

    sizes = program.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    devices = jax.tree.leaves(program.output_shardings)[0].num_devices
    return devices * (held + sizes.temp_size_in_bytes)
