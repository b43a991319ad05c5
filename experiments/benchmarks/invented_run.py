"""A run's folder with invented curves and no checkpoints, to try the report at any size."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from purejaxppo.experiment.plan import plan
from purejaxppo.runner import launch
from purejaxppo.runner.recorder import Recorder

_LEVELS = {
    "entropy": 0.5, "approx_kl": 0.01, "clip_fraction": 0.1, "explained_variance": 0.7,
    "kl_coef": 1.0, "episode_length": 100.0, "policy_loss": 0.01, "value_loss": 0.1,
}  # fmt: skip


def invent_run(
    folder: Path, iterations: int, edit: Callable[..., object] | None = None, **changes: Any
) -> Path:
    """The return rises towards 1000 × `clip`, faster with a higher `lr`, under noise.

    `edit(metrics, outcomes, manifest)` may change what is written. A metric is
    [members, iterations], and an outcome [members].
    """
    experiment = plan("CartPole-v1", {"total_steps": 1024 * iterations} | changes)
    members, noise = experiment.members, np.random.default_rng(0)
    shape, time = (len(members), iterations), np.arange(1, iterations + 1)
    lr, clip = (np.array([[getattr(m.hyper, name)] for m in members]) for name in ("lr", "clip"))
    luck = noise.normal(1, 0.1, (len(members), 1))
    returns = 1000 * clip * luck * (1 - np.exp(-3000 * lr * time / iterations))
    metrics: dict[str, Any] = {
        name: level * noise.uniform(0.8, 1.2, shape) for name, level in _LEVELS.items()
    }
    metrics |= {
        "episode_return": returns + noise.normal(0, 10, shape),
        "episodes": noise.integers(1, 9, shape),
        "seconds": np.broadcast_to(time / 10, shape),
    }
    metrics = {name: values.astype(np.float32) for name, values in metrics.items()}
    outcomes = {
        "steps": np.full(len(members), 1024 * iterations),
        "eval_return": returns[:, -1],
        "diverged": np.zeros(len(members), bool),
    }
    with launch.starting(experiment, folder, "") as (_, directory):
        if edit:
            edit(metrics, outcomes, directory.manifest)
            directory.save_manifest()
        recorder = Recorder(directory, experiment.options, dict.fromkeys(metrics, np.float32))
        recorder.add(range(len(members)), 1024 * time, metrics)
        directory.metric_files.flush()
        recorder.summarise(range(len(members)), outcomes, 1024 * returns.size, iterations / 10)
    return folder
