"""Paths are data, and ordinary folders lose no work."""

import errno
import fcntl
import os
import random
import shutil
import warnings
from collections import UserList
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NOISE, ROOT, assert_same_run, final_state, stop_at, tiny

import purejaxppo as pj
from purejaxppo import cli
from purejaxppo.runner import machine
from purejaxppo.runs import checkpoints
from purejaxppo.runs.checkpoints import Checkpoint, Checkpoints
from purejaxppo.viz.page.report import write_report

PIECES = [*"[]*?{}\\%#&'\" =,:;$!~é字-", "[a-z]", "%2F", "logs:", "..x", "\n", "-tmp"]


def odd_name(seed):
    return "".join(random.Random(seed).choices(PIECES, k=8)) + "."


@pytest.fixture(scope="module")
def whole():
    return pj.run(NOISE, **tiny())


@pytest.mark.parametrize(
    "name", ["[2026] thesis/hidden=[64,64]", "a\\b/gs:/c", f"{odd_name(0)}/{odd_name(1)}"]
)
def test_a_run_under_any_name_opens_and_resumes(name, whole, tmp_path, single_steps):
    out = tmp_path / name
    pj.run(NOISE, **tiny(), out=out, callback=stop_at(64), tensorboard=True)
    assert_same_run(pj.resume(out), whole)
    assert pj.load(out).policy().act(np.full(3, 100.0))[0] in range(3)
    assert write_report([out], None, replay=False, run_code=False).is_file()


def test_a_checkpoint_holds_any_array_under_any_name_in_any_folder(tmp_path):
    for seed in range(100):
        folder, name = tmp_path / odd_name(seed) / odd_name(-seed), f"state./{odd_name(seed)}"
        array = np.array([[1, 0, 1]], [np.uint32, bool, jnp.bfloat16, np.float16][seed % 4])
        Checkpoints(folder).save([0], Checkpoint(seed, {name: array}))
        np.testing.assert_equal(Checkpoints(folder).require([0]), (seed, {name: array.tolist()}))


def test_a_stored_run_that_orbax_left_without_its_root_manifest_opens(tmp_path):
    stored = ROOT / "tests/stored/format-1"
    run = pj.load(shutil.copytree(stored / "brackets", tmp_path / "[2026] thesis"))
    assert not list(run.path.glob("checkpoints/*/*/manifest.ocdbt"))
    assert final_state(run)["state.iteration"].tolist() == [2]
    assert pj.resume(run.path, total_steps=96).metrics.step.tolist() == [32, 64, 96]


def test_a_run_fails_if_its_checkpoint_cant_be_read_back(monkeypatch):
    monkeypatch.setattr(checkpoints.archive, "write", lambda file, _: file.write(b"PK\3\4 lost"))
    with pytest.raises(pj.UsageError, match="reads back unlike"):
        pj.run(NOISE, **tiny())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train cartpole --out gs://bucket/run", "Mount the bucket"),
        ("train cartpole --init-from s3://bucket/run", "is an address"),
        (f"train cartpole --out {'a' * 300}", "up to 255 bytes"),
        (f"train {'a' * 300}", "Unknown environment"),
        (f"resume {'a' * 300}", "up to 255 bytes"),
        ("train cartpole --out ~no-such-user/a", "home of a user"),
        ("report ~no-such-user/a", "home of a user"),
        ("train cartpole --epochs 1e10", "1 to 1048576"),
        ("train cartpole --hidden 1e30", "widths of 1 to"),
        ("train cartpole --hidden 1e7,1e7", "GB"),
        ("train cartpole --eval-every 1e10", "1 to 2147483647"),
        (f"train cartpole --hidden {'[' * 600}{']' * 600}", "hidden"),
        (f"train cartpole --env-options{'.a' * 600} 1", "32 deep"),
        ("train arrays.toml", "32 deep"),
        ("train tables.toml", "32 deep"),
    ],
    ids=lambda text: text[:40],
)
def test_the_impossible_exits_with_a_message(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "configure", lambda **_: None)
    Path("arrays.toml").write_text(f"hidden = {'[' * 600}{']' * 600}")
    Path("tables.toml").write_text(f"env_options{'.a' * 600} = 1")
    assert cli.main(arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert len(os.listdir()) == 2  # noqa: PTH208


def test_what_a_sync_tool_leaves_doesnt_stop_a_resume(whole, single_steps):
    path = pj.run(NOISE, **tiny(), callback=stop_at(64)).path
    shutil.copytree(path / "checkpoints/0", path / "checkpoints/0 (1)")
    shutil.copytree(path / "checkpoints/0/2", path / "checkpoints/0/2 (1)")
    shutil.copy(path / "metrics/000000.parquet", path / "metrics/000000 (1).parquet")
    (path / "summary.json").write_text("")
    with pytest.warns(RuntimeWarning, match="summary.json"):
        assert_same_run(pj.resume(path), whole)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_run_goes_on_where_files_cant_be_locked(code, tmp_path, monkeypatch):
    def no_flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", no_flock)
    (tmp_path / ".lock").write_text("12345\nanother-node\n")
    with pytest.warns(RuntimeWarning, match=r"can't lock .*\.lock"):
        assert pj.run(NOISE, **tiny(), out=tmp_path).summary.steps[0] == 320


def test_training_goes_on_while_a_reader_holds_its_files(whole, monkeypatch, single_steps):
    replace, is_held = Path.replace, [False]

    def as_on_windows(source, target):
        if is_held[0] and (target.exists() or source.name.isdecimal()):
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(source, target)

    def hold_for_a_while(rows):
        is_held[0] = 64 <= rows.step.max() < 256

    monkeypatch.setattr(Path, "replace", as_on_windows)
    monkeypatch.setattr("purejaxppo.config.writing._PAUSES", (0,))
    with pytest.warns(RuntimeWarning, match="summary.json: another program has it open"):
        run = pj.run(NOISE, **tiny(), checkpoint_seconds=0, callback=hold_for_a_while)
    assert_same_run(run, whole)
    assert sorted(path.name for path in run.path.glob("checkpoints/0/[0-9]*")) == ["10", "9"]


def test_hydras_lists_and_its_folder_are_taken_and_left_intact(whole, tmp_path):
    (tmp_path / ".hydra").mkdir()
    (tmp_path / "main.log").write_text("kept")
    with pytest.raises(pj.UsageError, match="minibatches"):
        pj.run(NOISE, **tiny(minibatches=7), out=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".hydra", "main.log"]
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        run = pj.run(NOISE, **tiny(hidden=UserList([8])), out=tmp_path)
    assert_same_run(run, whole)
    assert pj.resume(tmp_path).summary.steps[0] == 320
