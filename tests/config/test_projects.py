"""A run keeps the code that it needs, and two projects never share a module."""

import importlib
import shutil
import sys

import pytest
from helpers import stop_at, tiny

import purejaxppo as pj
from purejaxppo.config.references import resolve

TASK = """
from helpers import Clock
import parts.length

class Task(Clock):
    default_params = Clock.default_params | {"ends_at": parts.length.STEPS}

    def step(self, key, time, action, params):
        from helper import PAY

        return super().step(key, time, action, params | {"reward": PAY})
"""


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    yield
    for name in [x for x in sys.modules if x.partition(".")[0] in ("helper", "parts")]:
        del sys.modules[name]


def project(folder, pay):
    (folder / "parts").mkdir(parents=True)
    files = {"task": TASK, "helper": f"PAY = {pay}", "unused": "", "parts/one": "ONE = 1"}
    files["parts/length"] = "from .one import ONE as STEPS"
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)
    return f"{folder}/task.py:Task"


def test_two_projects_each_get_their_own_helper(tmp_path, monkeypatch):
    envs = [project(tmp_path / "v1", 1), project(tmp_path / "v2", 100)]
    with pytest.raises(pj.UsageError, match="Move that import to the top"):
        pj.run(envs[0], **tiny(1, seeds=1), sweep={"env": envs})
    envs = [project(tmp_path / "v3", 1), project(tmp_path / "v4", 100)]
    for task in tmp_path / "v3/task.py", tmp_path / "v4/task.py":
        task.write_text("from helper import PAY" + TASK.replace("from helper import PAY", ""))
    monkeypatch.syspath_prepend(tmp_path / "v3")  # as if the user's script stood there
    del sys.modules["helper"]
    importlib.import_module("helper")
    run = pj.run(envs[0], **tiny(1, seeds=1), sweep={"env": envs})
    assert run.summary.eval_return.tolist() == [1, 100]


def test_local_imports_are_kept_and_an_edit_to_one_is_noticed(tmp_path, single_steps):
    env = project(tmp_path / "project", 1)
    path = pj.run(env, **tiny(2, seeds=1), callback=stop_at(32)).path
    kept = sorted(file.name for file in path.glob("code/**/*.*"))
    assert kept == ["helper.py", "length.py", "one.py", "task.py"]

    (tmp_path / "project/helper.py").write_text("PAY = 2")
    with pytest.warns(RuntimeWarning, match="what it imports has changed"):
        assert pj.load(path).evaluate(episodes=1).eval_return[0] == 1
    shutil.move(tmp_path / "project", tmp_path / "elsewhere")
    assert pj.resume(path).summary.eval_return[0] == 1


def test_a_neighbour_hides_no_library(tmp_path):
    for name in ("json", "numpy", "by_name"):
        (tmp_path / f"{name}.py").write_text("IS_LOCAL = True")
    (tmp_path / "main.py").write_text(
        "import importlib, json, numpy\n"
        "modules = json, numpy, importlib.import_module('by_name')\n"
        "found = [hasattr(x, 'IS_LOCAL') for x in modules]"
    )
    assert resolve(f"{tmp_path}/main.py:found") == [False, False, True]
