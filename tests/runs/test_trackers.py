"""W&B and MLflow, offline: every member's every row, across groups and a resume."""

import json

import mlflow
import pytest
import wandb
from helpers import DIAL, NOISE, stop_at, tiny

import purejaxppo as pj


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb"))
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    yield
    wandb.teardown()


def wandb_runs(folder):
    """By id: the config and the rows, from the files that `wandb sync` would send."""
    from wandb.proto.wandb_internal_pb2 import Record

    runs = {}
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        for record in map(Record.FromString, leveldb_records(path.read_bytes())):
            if record.HasField("run"):
                config = {x.key: json.loads(x.value_json) for x in record.run.config.update}
                rows = runs.setdefault(record.run.run_id, (config, []))[1]
            elif record.HasField("history"):
                rows.append(
                    {
                        x.key or x.nested_key[0]: json.loads(x.value_json)
                        for x in record.history.item
                    }
                )
    return runs


def leveldb_records(data, block=32768):
    at, record = 7, b""  # after W&B's own header
    while at < len(data):
        if block - at % block < 7:
            at += block - at % block
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or the last piece
            yield record
            record = b""


def test_each_member_has_a_run_with_all_its_rows(offline, single_steps):
    sweep = {"hidden": [[8], [4]]}
    settings = {name: x for name, x in tiny(10, seeds=2).items() if name != "hidden"}
    run = pj.run(NOISE, sweep=sweep, wandb=True, callback=stop_at(96), **settings)
    run = pj.resume(run.path, mlflow=True)  # a service that joins late gets the earlier rows too

    client = mlflow.MlflowClient()
    in_mlflow = client.search_runs([client.get_experiment_by_name("purejaxppo").experiment_id])
    in_wandb = wandb_runs(run.path).values()
    assert len(in_mlflow) == len(in_wandb) == 4
    for member, expected in run.metrics.groupby("member"):
        expected = [*zip(expected.step, expected.entropy, strict=True)]
        [(config, rows)] = [each for each in in_wandb if each[0]["member"] == member]
        assert (config["seed"], config["hidden"]) == (member % 2, run.summary.hidden[member])
        assert sorted((row["step"], row["entropy"]) for row in rows) == expected

        [own] = [each for each in in_mlflow if each.data.params["member"] == str(member)]
        points = client.get_metric_history(own.info.run_id, "entropy")
        assert sorted((x.step, x.value) for x in points) == expected
        assert own.data.metrics["final/eval_return"] == run.summary.eval_return[member]
        assert own.info.status == "FINISHED"


def test_a_service_that_fails_costs_only_a_warning(offline, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nothing:at-all")
    with pytest.warns(RuntimeWarning, match="Logging to mlflow failed"):
        run = pj.run(NOISE, mlflow=True, **tiny(10))
    assert run.summary.eval_return.notna().all()


@pytest.fixture
def in_files(offline, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")

    def runs():
        client = mlflow.MlflowClient()
        found = client.search_runs([client.get_experiment_by_name("purejaxppo").experiment_id])
        return client, found

    return runs


def test_mlflows_file_store_takes_a_number_beside_its_sum(in_files):
    pj.run(DIAL, mlflow=True, **tiny(3, seeds=1))
    client, [own] = in_files()
    for name, value in ("info/time", 4), ("info/time.sum", 10):
        assert [x.value for x in client.get_metric_history(own.info.run_id, name)] == [value] * 3
    assert (own.info.status, own.data.metrics["final/eval_info/time.sum"]) == ("FINISHED", 10)


def test_a_logger_that_fails_ends_its_runs(in_files, monkeypatch):
    monkeypatch.setattr("purejaxppo.runs.trackers.MlflowRun.log", None)
    with pytest.warns(RuntimeWarning, match="Logging to mlflow failed"):
        pj.run(NOISE, mlflow=True, **tiny(2))
    assert [each.info.status for each in in_files()[1]] == ["FAILED"] * 3


@pytest.fixture(params=["sqlite", "files"])
def client(request, offline):
    if request.param == "files":
        request.getfixturevalue("in_files")
    return mlflow.MlflowClient()


def logged_steps(client, experiment):
    """For each run that isn't deleted."""
    return [
        sorted(x.step for x in client.get_metric_history(run.info.run_id, "entropy"))
        for run in client.search_runs([experiment])
    ]


@pytest.mark.parametrize("deleted", ["experiment", "run"])
def test_mlflow_gets_every_row_after_a_deletion(client, single_steps, deleted):
    run = pj.run(NOISE, mlflow=True, callback=stop_at(32), **tiny(3, seeds=1))
    experiment = client.get_experiment_by_name("purejaxppo").experiment_id
    if deleted == "run":
        client.delete_run(client.search_runs([experiment])[0].info.run_id)
        pj.resume(run.path)
    else:
        client.delete_experiment(experiment)
        with pytest.warns(RuntimeWarning, match="was deleted. It is restored"):
            pj.resume(run.path)
    assert logged_steps(client, experiment) == [[32, 64, 96]]


def test_mlflow_follows_the_experiments_id_and_another_store(
    client, single_steps, monkeypatch, tmp_path
):
    mine = client.create_experiment("mine")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", mine)
    run = pj.run(NOISE, mlflow=True, callback=stop_at(32), **tiny(3, seeds=1))
    assert logged_steps(client, mine) == [[32]]
    assert client.get_experiment_by_name("purejaxppo") is None

    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "another").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    pj.resume(run.path)
    client = mlflow.MlflowClient()
    experiment = client.get_experiment_by_name("purejaxppo").experiment_id
    assert logged_steps(client, experiment) == [[32, 64, 96]]


def test_a_deleted_wandb_run_is_replaced_by_one_with_every_row(offline, single_steps, monkeypatch):
    run = pj.run(NOISE, wandb=True, callback=stop_at(32), **tiny(3, seeds=1))
    [deleted], init = wandb_runs(run.path), wandb.init

    def refusing(**options):
        """Stands in for the server, which offline mode never asks."""
        if options["id"] == deleted:
            raise wandb.errors.CommError(f"run {deleted} was previously created and deleted")
        return init(**options)

    monkeypatch.setattr(wandb, "init", refusing)
    pj.resume(run.path)
    [(_, rows)] = [each for name, each in wandb_runs(run.path).items() if name != deleted]
    assert [row["step"] for row in rows] == [32, 64, 96]


def test_under_a_sweeps_agent_the_one_run_gets_the_members_mean(offline, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "trial")
    run = pj.run(NOISE, wandb=True, **tiny(3, seeds=2))
    wandb.finish()
    [(_, (*rows, last))] = wandb_runs(run.path).values()
    assert list(wandb_runs(run.path)) == ["trial"]
    assert [row["entropy"] for row in rows] == pytest.approx(
        run.metrics.groupby("step").entropy.mean().tolist()
    )
    assert last["eval_return"] == pytest.approx(run.summary.eval_return.mean())
