"""Weights & Biases and MLflow: a copy of the table of metrics, with a run for each member.

Where they send it is up to their own settings, such as WANDB_MODE and MLFLOW_TRACKING_URI.
"""

import os
import re
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Protocol

from purejaxppo.config import Options, require_extra

Row = dict[str, Any]  # `step`, and each metric, or None where it isn't known
_PROJECT = "purejaxppo"
_MLFLOW_BATCH = 1000


class Tracker(Protocol):
    """One member's run."""

    id: str

    def log(self, rows: Sequence[Row]) -> None: ...

    def finish(self, outcome: Row, is_complete: bool) -> None: ...

    def fail(self) -> None: ...


class WandbRun:
    def __init__(self, folder: Path, name: str, settings: Row, known_id: str | None) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            group=os.environ.get("WANDB_RUN_GROUP", folder.name),
            name=name,
            config=settings,
            # Always given, since WANDB_RUN_ID would put all members into one run.
            id=known_id or os.urandom(8).hex(),
            resume="allow" if known_id else None,
            reinit="create_new",
            dir=folder,
            settings=wandb.Settings(console="off", silent=True, x_disable_stats=True),
        )
        self.id = self._run.id
        # W&B drops a row whose own step goes back, as it does after a resume.
        self._run.define_metric("*", step_metric="step")

    def log(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._run.log({name: x for name, x in row.items() if x is not None})

    def finish(self, outcome: Row, is_complete: bool) -> None:
        self._run.summary.update(dict(outcome))
        self._run.finish(exit_code=int(not is_complete))

    def fail(self) -> None:
        self._run.finish(exit_code=1)


class WandbSweepRun(WandbRun):
    """`wandb agent` allows one run, which the program may have begun to read its config."""

    def __init__(self, folder: Path, name: str, settings: Row, known_id: str | None) -> None:
        import wandb

        # It ends with the process, since other members may train after these.
        self._run = wandb.run or wandb.init(dir=folder, settings=wandb.Settings(console="off"))
        self._run.config.setdefaults(settings)
        self.id = self._run.id
        self._run.define_metric("*", step_metric="step")

    def finish(self, outcome: Row, is_complete: bool) -> None:
        self.log([dict(outcome)])  # a sweep reads its metric from the history


class MlflowRun:
    def __init__(self, folder: Path, name: str, settings: Row, known_id: str | None) -> None:
        import mlflow

        self._client, self._entities = mlflow.MlflowClient(), mlflow.entities
        if known_id:
            self.id = known_id
            self._client.update_run(known_id, status="RUNNING")
            return
        project = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        known = self._client.get_experiment_by_name(project)
        experiment = known.experiment_id if known else self._client.create_experiment(project)
        run = self._client.create_run(experiment, run_name=name, tags={"group": folder.name})
        self.id = run.info.run_id
        params = [
            self._entities.Param(_mlflow_name(k, settings), str(x)) for k, x in settings.items()
        ]
        try:
            self._client.log_batch(self.id, params=params)
        except Exception:
            self.fail()
            raise

    def log(self, rows: Sequence[Row]) -> None:
        now = round(1000 * time.time())
        points = [
            self._entities.Metric(_mlflow_name(name, row), float(value), now, row["step"])
            for row in rows
            for name, value in row.items()
            if name != "step" and value is not None
        ]
        for start in range(0, len(points), _MLFLOW_BATCH):
            self._client.log_batch(self.id, metrics=points[start : start + _MLFLOW_BATCH])

    def finish(self, outcome: Row, is_complete: bool) -> None:
        self.log([{"step": int(outcome["steps"])} | {f"final/{k}": x for k, x in outcome.items()}])
        self._client.set_terminated(self.id, "FINISHED" if is_complete else "KILLED")

    def fail(self) -> None:
        self._client.set_terminated(self.id, "FAILED")


TRACKERS: dict[str, Callable[..., Tracker]] = {"wandb": WandbRun, "mlflow": MlflowRun}


def takes_one_run(service: str) -> bool:
    return service == "wandb" and bool(os.environ.get("WANDB_SWEEP_ID"))


def chosen(options: Options) -> list[str]:
    return [name for name in TRACKERS if getattr(options, name)]


def check_trackers(options: Options) -> None:
    for name in chosen(options):
        require_extra(name, name, f"{name} = true")


def _mlflow_name(name: str, beside: Collection[str]) -> str:
    """Its file store takes names for paths, so `info/x` can't be the folder of `info/x/sum`."""
    name = re.sub("/", lambda slash: "." if name[: slash.start()] in beside else "/", name)
    return re.sub(r"[^\w./ -]", "_", name)
