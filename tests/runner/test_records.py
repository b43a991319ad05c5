"""A run knows what it trained on, and needs nothing outside its folder to give its policy."""

import json
import shutil

import numpy as np
import pytest
from helpers import ROOT, tiny

import purejaxppo as pj
from purejaxppo.cli import main
from purejaxppo.config.algorithms import FOLDER
from purejaxppo.runs.directory import RunDirectory

ARM = """
from pathlib import Path
import jax.numpy as jnp
from gymnasium import spaces
import purejaxppo as pj

class Arm:
    observation_space = spaces.Box(0.0, 9.0, (1,))
    action_space = spaces.Discrete(2)
    max_steps = 4
    default_params = None

    def __init__(self):
        self.gear = float((Path(__file__).parent / "gear.txt").read_text())

    def reset(self, key, params):
        return None, jnp.ones(1)

    def step(self, key, state, action, params):
        return None, pj.TimeStep(jnp.ones(1), self.gear, False)
"""
GAME = "pgx/tic_tac_toe"
ONE = tiny(1, seeds=1, eval_episodes=4)


@pytest.fixture
def arm(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "arm.py").write_text(ARM)
    (folder / "gear.txt").write_text("2")
    return pj.run(f"{folder}/arm.py:Arm", **ONE, out=tmp_path / "run"), folder


def test_changed_data_is_refused_by_name_until_the_user_takes_it(arm):
    run, folder = arm
    (folder / "arm.py").write_text(f"# A comment.\n{ARM}")
    assert pj.load(run.path).evaluate(episodes=4).eval_return[0] == 8

    (folder / "gear.txt").write_text("3")
    message = r"The task has changed.*Arm.gear \(2.0, then 3.0\)"
    with pytest.raises(pj.UsageError, match=message):
        pj.load(run.path).evaluate(episodes=4)
    with pytest.raises(pj.UsageError, match=message):
        pj.resume(run.path, total_steps=64)
    assert pj.load(run.path, use_edits=True).evaluate(episodes=4).eval_return[0] == 12

    before = RunDirectory(run.path).fingerprints(0)["env"]
    assert pj.resume(run.path, total_steps=64, use_edits=True).summary.eval_return[0] == 12
    after = RunDirectory(run.path).fingerprints(0)["env"]
    assert "earlier" not in before and len(after["earlier"]) == 1
    assert pj.load(run.path).evaluate(episodes=4).eval_return[0] == 12


def test_a_policy_loads_and_exports_without_its_environment(arm, tmp_path):
    run, folder = arm
    expected = run.policy().value(np.ones(1))
    shutil.rmtree(folder)
    shutil.rmtree(run.path / "code")
    assert pj.load(run.path).policy().value(np.ones(1)) == expected
    assert pj.load(run.path).export(tmp_path / "policy.jax").exists()


def test_an_edit_that_a_new_run_would_refuse_is_refused_on_resuming(arm):
    run, folder = arm
    masked = ARM.replace(
        "self.gear, False)", 'self.gear, False, info={"action_mask": jnp.ones(2)})'
    )
    (folder / "arm.py").write_text(masked)
    with pytest.raises(pj.UsageError, match="offers a mask that nothing would obey"):
        pj.resume(run.path, total_steps=64, use_edits=True)


def test_a_changed_cell_is_refused_and_an_unchanged_one_goes_on(tmp_path):
    def run_cell(reward="self.gear", sign="-"):
        variables = {"__name__": "__main__", "__file__": str(tmp_path / "cell")}
        exec(ARM.replace("1), self.gear", f"1), {reward}"), variables)
        objective = eval(f"lambda terms, hyper: {sign}terms.ratio * terms.advantage")
        env = variables["Arm"]()
        return pj.run(env, **ONE, objective=objective, out=tmp_path / "run", resume=True)

    (tmp_path / "gear.txt").write_text("2")
    assert run_cell().summary.equals(run_cell().summary)
    with pytest.raises(pj.UsageError, match=r"task has changed.*the code of Arm.step"):
        run_cell(reward="-self.gear")
    with pytest.raises(pj.UsageError, match=r"objective isn't what.*the code of <lambda>"):
        run_cell(sign="")
    assert pj.load(tmp_path / "run").policy().act(np.ones(1))[0] in (0, 1)


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """A run whose opponent and teacher are a run of an algorithm that tells when it is executed."""
    home = tmp_path_factory.mktemp("chain")
    folder, mine, witness = home / "runs", home / "mine.py", home / "executed"
    mine.write_text(f"{(FOLDER / 'ppo.py').read_text()}\nopen({str(witness)!r}, 'w').close()\n")
    first = pj.run(GAME, **ONE, algorithm=mine, self_play=False, out=folder / "first")
    teaching = [{"name": "distillation", "teacher": first.path}]
    settings = {"opponent": first.path, "self_play": False}
    pj.run(GAME, **ONE, **settings, extensions=teaching, out=folder / "second")
    mine.unlink()
    return folder, witness


def test_a_run_keeps_its_opponent_and_its_teacher(chain, tmp_path):
    stays = shutil.copytree(chain[0] / "second", tmp_path / "stays")
    expected = pj.resume(stays, total_steps=64).metrics
    moved = shutil.move(chain[0], tmp_path / "moved")
    try:
        alone = shutil.copytree(moved / "second", tmp_path / "alone")
        assert pj.resume(alone, total_steps=64).metrics.equals(expected)
        told = pj.load(alone, opponent=moved / "first")
        assert told.evaluate(episodes=4, seed=0).eval_return.equals(told.summary.eval_return)
    finally:
        shutil.move(moved, chain[0])


@pytest.mark.parametrize("is_old", [False, True])
def test_reading_a_run_executes_no_code_through_any_chain(chain, tmp_path, is_old):
    folder, witness = shutil.copytree(chain[0], tmp_path / "runs"), chain[1]
    second = folder / "second"
    for file in second / "experiment.toml", second / "run.json":  # its opponent has a new place
        file.write_text(file.read_text().replace(str(chain[0]), str(folder)))
    if is_old:
        shutil.rmtree(second / "given")
        for manifest in folder.glob("*/run.json"):
            stored = json.loads(manifest.read_text())
            del stored["records"]
            manifest.write_text(json.dumps(stored | {"format": 3}))
    witness.unlink(missing_ok=True)

    assert main(["report", str(folder), "--out", str(tmp_path / "report.html")]) == 0
    assert main(["compare", str(folder)]) == 0
    repr(pj.load(second))
    pj.load(second).policy()
    assert "--run-code" in (tmp_path / "report.html").read_text()
    for file in second.glob("given/*"):
        with pytest.raises(pj.UsageError, match=r"algorithm is code of your own \(mine.py\)"):
            pj.load_policy(file)
    assert not witness.exists()

    pj.load(folder / "first").policy()
    assert witness.exists()


@pytest.mark.parametrize(
    "name", ["train", "tune", "resume", "eval", "export", "video", "cross-play", "tournament"]
)
def test_a_command_that_executes_code_says_so(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    assert "executes" in capsys.readouterr().out


def test_an_older_run_gets_a_record_that_claims_nothing_of_its_earlier_steps(tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/format-3/kinds/pqn/run", tmp_path / "run")
    assert RunDirectory(run).fingerprints(0) is None
    pj.resume(run)
    assert RunDirectory(run).fingerprints(0)["env"]["earlier"] == ["unrecorded"]


def test_a_study_refuses_a_task_that_has_changed(arm, tmp_path):
    folder, out = arm[1], tmp_path / "study"
    search = {"sweep": {"lr": [1e-3]}, "seeds": 1, "check_seeds": 1, "out": out, "resume": True}
    pj.tune(f"{folder}/arm.py:Arm", **ONE | search)
    (folder / "gear.txt").write_text("3")
    with pytest.raises(pj.UsageError, match=r"The task has changed.*Arm\.gear"):
        pj.tune(f"{folder}/arm.py:Arm", **ONE | search)
