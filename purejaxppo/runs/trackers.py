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

Row = dict[str, Any]  # It holds `step` and each metric. A metric without a value is None.
_PROJECT = "purejaxppo"
_MLFLOW_BATCH = 1000  # MLflow takes at most this many values in one request.


class Tracker(Protocol):
    """One member's run at a tracking service.

    Each class is built from the run's `folder`, a `name` to show, the member's `settings`, and the
    `known_id` from an earlier launch, if any. It continues the run with that id if the service
    still has it. Otherwise it begins a new run, and `id` differs from `known_id`.
    """

    id: str

    def log(self, rows: Sequence[Row]) -> None:
        """Send rows of metrics, in the order of their steps."""

    def finish(self, outcome: Row, is_complete: bool) -> None:
        """Send the member's row of the summary, and end the run as finished or as stopped early."""

    def fail(self) -> None:
        """End the run as failed."""


class WandbRun:
    """A `Tracker` for Weights & Biases."""

    def __init__(self, folder: Path, name: str, settings: Row, known_id: str | None) -> None:
        """Continue the W&B run with `known_id`, or begin one if there is none or it was deleted."""
        import wandb

        def begin(known_id: str | None) -> Any:
            return wandb.init(
                project=os.environ.get("WANDB_PROJECT") or _PROJECT,
                group=os.environ.get("WANDB_RUN_GROUP") or folder.name,
                name=name,
                config=settings,
                # Without an id here, WANDB_RUN_ID would put all members into one run.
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
        # W&B drops a row if its built-in step goes back, as steps can on resuming. So our step
        # is logged as an ordinary metric, and used as the x-axis.
        self._run.define_metric("*", step_metric="step")

    def log(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._run.log({name: value for name, value in row.items() if value is not None})

    def finish(self, outcome: Row, is_complete: bool) -> None:
        self._run.summary.update(dict(outcome))
        self._run.finish(exit_code=0 if is_complete else 1)

    def fail(self) -> None:
        self._run.finish(exit_code=1)


class WandbSweepRun(WandbRun):
    """A `Tracker` for a trial of a W&B sweep, in which `wandb agent` allows only one run.

    The user's program may already have begun that run, to read its config.
    """

    def __init__(self, folder: Path, name: str, settings: Row, known_id: str | None) -> None:
        import wandb

        # The run ends only with the process, since other members may train after these.
        self._run = wandb.run or wandb.init(dir=folder, settings=wandb.Settings(console="off"))
        self._run.config.setdefaults(settings)
        self.id = self._run.id
        self._run.define_metric("*", step_metric="step")

    def finish(self, outcome: Row, is_complete: bool) -> None:
        self.log([dict(outcome)])  # A sweep reads its metric from the logged rows.


class MlflowRun:
    """A `Tracker` for MLflow."""

    def __init__(self, folder: Path, name: str, settings: Row, known_id: str | None) -> None:
        import mlflow

        self._client = mlflow.MlflowClient()
        self._entities = mlflow.entities
        if known_id and _has_mlflow_run(self._client, known_id):
            self.id = known_id
            self._client.update_run(known_id, status="RUNNING")
            return
        experiment = _mlflow_experiment(self._client)
        run = self._client.create_run(experiment, run_name=name, tags={"group": folder.name})
        self.id = run.info.run_id
        params = []
        for setting, value in settings.items():
            params.append(self._entities.Param(_mlflow_name(setting, settings), str(value)))
        try:
            self._client.log_batch(self.id, params=params)
        except Exception:
            self.fail()
            raise

    def log(self, rows: Sequence[Row]) -> None:
        milliseconds = round(1000 * time.time())
        points = []
        for row in rows:
            for name, value in row.items():
                if name == "step" or value is None:
                    continue
                key = _mlflow_name(name, row)
                points.append(self._entities.Metric(key, float(value), milliseconds, row["step"]))
        for start in range(0, len(points), _MLFLOW_BATCH):
            self._client.log_batch(self.id, metrics=points[start : start + _MLFLOW_BATCH])

    def finish(self, outcome: Row, is_complete: bool) -> None:
        row: Row = {"step": int(outcome["steps"])}
        for name, value in outcome.items():
            row[f"final/{name}"] = value
        self.log([row])
        self._client.set_terminated(self.id, "FINISHED" if is_complete else "KILLED")

    def fail(self) -> None:
        self._client.set_terminated(self.id, "FAILED")


TRACKERS: dict[str, Callable[..., Tracker]] = {"wandb": WandbRun, "mlflow": MlflowRun}


def takes_one_run(service: str) -> bool:
    """Whether all members must share one run at this service, as they do in a W&B sweep."""
    return service == "wandb" and bool(os.environ.get("WANDB_SWEEP_ID"))


def enabled_services(options: Options) -> list[str]:
    """The names of the services that the options turn on."""
    return [name for name in TRACKERS if getattr(options, name)]


def check_trackers(options: Options) -> None:
    """Raise a `UsageError` if a service is turned on, but its library isn't installed."""
    for name in enabled_services(options):
        require_extra(name, name, f"{name} = true")


def _has_mlflow_run(client: Any, run_id: str) -> bool:
    """Whether this MLflow store has the run, and neither it nor its experiment was deleted."""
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
    """The id of the experiment that MLflow's environment variables choose.

    The experiment is created if it doesn't exist, and restored if it was deleted.
    """
    from mlflow.exceptions import MlflowException

    experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
    if experiment_id:
        experiment = client.get_experiment(experiment_id)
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
                # Another job may have created it in the meantime.
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        experiment = client.get_experiment_by_name(name)
    if experiment.lifecycle_stage != "active":
        _restore_empty(client, experiment)
    return experiment.experiment_id


def _restore_empty(client: Any, experiment: Any) -> None:
    """Restore a deleted experiment, but keep its runs deleted.

    A deleted experiment keeps its name, so no new one could have that name.
    """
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


def _mlflow_name(name: str, all_names: Collection[str]) -> str:
    """`name` in a form that MLflow accepts.

    Its file store uses names as paths, and `info/x` can't be both a file and a folder. So if
    `info/x` is among `all_names`, then `info/x/sum` becomes `info/x.sum`.
    """
    characters = list(name)
    for index, character in enumerate(name):
        if character == "/" and name[:index] in all_names:
            characters[index] = "."
    return re.sub(r"[^\w./ -]", "_", "".join(characters))
