"""Weights & Biases and MLflow: a copy of the table of metrics, with a run for each member.

Where they send it is up to their own settings, such as WANDB_MODE and MLFLOW_TRACKING_URI.
"""

import os
import re
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Protocol

from purejaxppo.config import Options, require_extra

Row = dict[str, Any]  # `step`, and each metric, or None where it isn't known
_PROJECT = "purejaxppo"
_MLFLOW_BATCH = 1000


class Tracker(Protocol):
    """One member's run. Its `id` is a new one if the service no longer has the known one."""

    id: str

    def log(self, rows: Sequence[Row]) -> None: ...

    def finish(self, outcome: Row, is_complete: bool) -> None: ...

    def fail(self) -> None: ...


class WandbRun:
    def __init__(self, folder: Path, name: str, settings: Row, known_id: str | None) -> None:
        import wandb

        def begin(known_id: str | None) -> Any:
            return wandb.init(
                project=os.environ.get("WANDB_PROJECT") or _PROJECT,
                group=os.environ.get("WANDB_RUN_GROUP") or folder.name,
                name=name,
                config=settings,
                # Always given, since WANDB_RUN_ID would put all members into one run.
                id=known_id or os.urandom(8).hex(),
                resume="allow" if known_id else None,
                reinit="create_new",
                dir=folder,
                settings=wandb.Settings(console="off", silent=True, x_disable_stats=True),
            )

        try:
            self._run = begin(known_id)
        except wandb.errors.Error as error:
            # W&B never takes a deleted run's id again, and has no error type for that.
            if known_id is None or "deleted" not in str(error):
                raise
            self._run = begin(None)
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
        if known_id and _has_mlflow_run(self._client, known_id):
            self.id = known_id
            self._client.update_run(known_id, status="RUNNING")
            return
        experiment = _mlflow_experiment(self._client)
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


def _has_mlflow_run(client: Any, run_id: str) -> bool:
    """Not if it or its experiment was deleted, or if this is another store."""
    from mlflow.exceptions import MlflowException

    try:
        run = client.get_run(run_id).info
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return False
    experiment = client.get_experiment(run.experiment_id)
    return run.lifecycle_stage == "active" and experiment.lifecycle_stage == "active"


def _mlflow_experiment(client: Any) -> str:
    """The id of the experiment that MLflow's variables choose, ready to take runs."""
    from mlflow.exceptions import MlflowException

    given_id, name = (os.environ.get(f"MLFLOW_EXPERIMENT_{each}") for each in ("ID", "NAME"))
    if given_id:
        experiment = client.get_experiment(given_id)
        if name and name != experiment.name:
            warnings.warn(
                f"Logging to {experiment.name!r}, which MLFLOW_EXPERIMENT_ID names, and not to "
                f"{name!r}, which MLFLOW_EXPERIMENT_NAME names.",
                RuntimeWarning,
                stacklevel=2,
            )
    else:
        name = name or _PROJECT
        if client.get_experiment_by_name(name) is None:
            try:
                return client.create_experiment(name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another job was quicker
                    raise
        experiment = client.get_experiment_by_name(name)
    if experiment.lifecycle_stage != "active":
        _restore_empty(client, experiment)
    return experiment.experiment_id


def _restore_empty(client: Any, experiment: Any) -> None:
    """A deleted experiment keeps its name, so no new one can have it. Its runs stay deleted."""
    from mlflow.entities import ViewType

    ids = [experiment.experiment_id]
    page = client.search_runs(ids, run_view_type=ViewType.ALL)
    old_runs = list(page)
    while page.token:
        page = client.search_runs(ids, run_view_type=ViewType.ALL, page_token=page.token)
        old_runs += page
    client.restore_experiment(experiment.experiment_id)
    for run in old_runs:
        client.delete_run(run.info.run_id)
    warnings.warn(
        f"MLflow's experiment {experiment.name!r} was deleted. It is restored to take this run, "
        "and its earlier runs stay deleted.",
        RuntimeWarning,
        stacklevel=2,
    )


def _mlflow_name(name: str, beside: Collection[str]) -> str:
    """Its file store takes names for paths, so `info/x` can't be the folder of `info/x/sum`."""
    name = re.sub("/", lambda slash: "." if name[: slash.start()] in beside else "/", name)
    return re.sub(r"[^\w./ -]", "_", name)
