"""An algorithm as a user's own file, and several in one sweep."""

import ast
import json
import pickle
import re
import shutil
import tomllib

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import KEY, NOISE, ROOT, Noise, assert_same, assert_same_run, small, stop_at, tiny

import purejaxppo as pj
from purejaxppo import core, networks
from purejaxppo.cli import main
from purejaxppo.config import algorithms
from purejaxppo.experiment.plan import plan
from purejaxppo.runner.placement import Placement

EXAMPLES = [ROOT / f"experiments/examples/{name}.py" for name in ("dqn", "ppg", "hl_gauss")]
FROM_SCRATCH = [ROOT / f"experiments/examples/{name}.py" for name in ("fpo", "shac")]
# A hyperparameter, a setting, state and a metric of its own.
EDITS = {
    "SETTINGS = {\n": """SETTINGS = {
    "pace": core.hyperparameter(1.0, core.positive, "100% of a step."),
    "counts": core.setting(False, core.switch, "Count."),
""",
    'return {"lr_multiplier"': 'return {"distance": 0.0, "lr_multiplier"',
    "    return state, metrics | adapted": """
    distance = state.algorithm["distance"] + hyper.pace * config.counts
    state = state.replace(algorithm=state.algorithm | {"distance": distance})
    return state, {"distance": distance} | metrics | adapted""",
}


def copy(folder, edits=(), name="ppo"):
    text = (algorithms.FOLDER / f"{name}.py").read_text()
    for old, new in dict(edits).items():
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    (folder / "mine.py").write_text(text)
    return str(folder / "mine.py")


@pytest.fixture(autouse=True)
def no_global_settings(monkeypatch):
    monkeypatch.setattr("purejaxppo.runner.machine.configure", lambda **_: None)


@pytest.mark.parametrize(
    "path", [*algorithms.FOLDER.glob("[a-z]*.py"), *EXAMPLES, *FROM_SCRATCH], ids=lambda x: x.name
)
def test_an_algorithm_uses_public_names_alone(path):
    text = path.read_text()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("purejaxppo"):
            home = {"purejaxppo": pj, "purejaxppo.core": core, "purejaxppo.networks": networks}
            assert all(hasattr(home[node.module], each.name) for each in node.names)
    assert not re.search(r"\._(?!_|replace)|learner\.model", text)


def test_the_printed_copy_gives_our_numbers_and_takes_our_presets(tmp_path, capfd):
    assert main(["algorithms", "ppo"]) == 0
    (tmp_path / "mine.py").write_text(capfd.readouterr().out)
    ours, mine = (pj.run(NOISE, **tiny(), algorithm=x) for x in ("ppo", tmp_path / "mine.py"))
    assert_same_run(ours, mine)
    [ours], [mine] = (
        plan("breakout", x).members for x in ({}, {"algorithm": tmp_path / "mine.py"})
    )
    assert ours.settings() | {"algorithm": 0} == mine.settings() | {"algorithm": 0}
    assert main(["algorithms"]) == 0
    listed = [line.split()[0] for line in capfd.readouterr().out.splitlines()]
    assert listed == ["ppo", "pqn", "reppo", "sac"]


def test_its_own_settings_reach_flags_sweeps_and_pbt_and_the_run_keeps_its_copy(
    tmp_path, capsys, single_steps
):
    mine, out = copy(tmp_path, EDITS), tmp_path / "run"
    flags = [f"--{name}={x}" for name, x in tiny(2, seeds=1).items()]
    flags += ["--algorithm", mine, "--counts", "--sweep", "pace=2,3", "--pbt-every=4", "--json"]
    assert main(["train", NOISE, *flags, f"--out={out}"]) == 0
    assert json.loads(capsys.readouterr().out)["members"][1]["settings"]["pace"] == 3
    assert pj.load(out).metrics.distance.tolist() == [2, 4, 3, 6]
    with pytest.raises(SystemExit):
        main(["train", "--algorithm", mine, "--help"])
    assert "100% of a step." in capsys.readouterr().out

    (tmp_path / "mine.py").write_text("raise SystemExit")
    with pytest.warns(RuntimeWarning, match="its own copy"):
        resumed = pj.resume(out, total_steps=32 * 5)
    assert resumed.metrics.query("step == 128").distance.tolist() == [8, 12]
    last = resumed.metrics.query("step == 160")
    parents = last.pbt_parent.to_numpy()
    np.testing.assert_allclose(last.distance, np.array([8, 12])[parents] + last.pbt_pace, 1e-6)

    # Reading the run executes neither file.
    [kept] = out.glob("code/*/mine.py")
    kept.write_text("raise SystemExit")
    assert len(pj.compare(out).table()) == 1 and pj.load(out)._repr_html_()
    assert main(["report", str(out)]) == 0
    assert "names code of its own" in (out / "report.html").read_text()


def test_it_works_as_a_pure_function_and_its_devices_keep_one_state(tmp_path):
    local = {"hyper.pace * config.counts": "hyper.pace * rollout.reward.mean()"}
    config = small(num_envs=256, algorithm=copy(tmp_path, EDITS | local))
    trainer = pj.Trainer(Noise(), config)
    placement = Placement(trainer, 1, jax.devices())
    hyper = jax.tree.map(lambda x: np.full(1, x), pj.Hyper(pace=2.0))
    state, *_ = placement.advance(placement.init(np.zeros(1, np.uint32), hyper, None), 2)
    distance = state.learners["agent"].algorithm["distance"]
    assert [float(x.data[0]) for x in distance.addressable_shards] == [float(distance[0])] * 4
    policy = trainer.policy(jax.tree.map(lambda x: x[0], jax.device_get(state.replace(key=None))))
    assert_same(pickle.loads(pickle.dumps(policy)).act(np.ones(3)), policy.act(np.ones(3)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def act(", "def acts(", "lacks act"),
        ("import math", "import maths", "at {line}: ModuleNotFoundError"),
        ("hyper.gae_lambda)", "hyper.lam)", "at {line}: .*no hyperparameter 'lam'"),
        ('heads["critic"][..., 0]', 'heads["critic"]', "interpret, at {line}, .* for each sample"),
        ('heads["actor"], h', 'heads["policy"], h', "at {line}: KeyError"),
        ("    return outputs.distribution\n", "    return outputs.value\n", "act, at {line}, must"),
        (
            "(clipped - target) ** 2)",
            "(clipped - target[:3]) ** 2)",
            "at {line}: .*broadcast",
        ),
        (
            '"entropy": entropy,',
            '"entropy": entropy.mean(),',
            "loss, at .*entropy the shape \\(\\)",
        ),
        (
            "advantage, target, rollout.valid)",
            "advantage, target[0], rollout.valid)",
            "samples.target has",
        ),
        (
            "state, metrics | adapted",
            "state.replace(algorithm=0), metrics | adapted",
            "learn, at {line}, .* structure",
        ),
        (
            '"explained_variance": fit',
            '"explained_variance": target',
            "learn, at {line}, gave the metric",
        ),
        ('"explained_variance": fit', '"episodes": fit', "'episodes', but that name is taken"),
        ('"kl_multiplier": 1.0}', '"kl_multiplier": 1}', "learn, at .*kl_multiplier.* a float"),
        ('"kl_coef": core.hyper', '"lr": core.hyper', "use DEFAULTS"),
    ],
)
def test_a_mistake_names_its_line_before_anything_compiles(
    old, new, message, tmp_path, monkeypatch
):
    monkeypatch.setattr("purejaxppo.runner.programs.Programs.compile", None)
    mine = copy(tmp_path, {old: new})
    text = (tmp_path / "mine.py").read_text()
    line = text[: text.index(new)].count("\n") + 1
    with pytest.raises(pj.UsageError, match=message.replace("{line}", f"{mine}:{line}")):
        pj.run(NOISE, **tiny(), algorithm=mine, objective="clip_kl")


def test_a_sweep_gives_each_algorithm_its_own_defaults_and_resumes(tmp_path, single_steps):
    settings = tiny(3, seeds=1, sweep={"algorithm": ["ppo", "pqn"]}, clip=0.1, q_lambda=0.3)
    settings["algorithms"] = {"pqn": {"gamma": 0.5}}
    whole = pj.run(NOISE, **settings)
    stored = tomllib.loads((whole.path / "experiment.toml").read_text())
    ppo, pqn = stored["algorithms"].values()
    of_ppo = pj.Config().activation
    assert of_ppo != "relu"
    assert (ppo["activation"], ppo["clip"], ppo["gamma"]) == (of_ppo, 0.1, 0.995)
    assert (pqn["activation"], pqn["q_lambda"], pqn["gamma"]) == ("relu", 0.3, 0.5)
    assert "clip" not in pqn and stored["num_envs"] == 4
    assert whole.metrics.groupby("algorithm").td_loss.count().tolist() == [0, 3]
    assert [*pj.compare(whole).table("ranking")][:4] == ["environment", "rank", "algorithm", "mean"]
    resumed = pj.resume(pj.run(NOISE, **settings, callback=stop_at(32)).path)
    pd.testing.assert_frame_equal(resumed.metrics, whole.metrics)

    again = plan(whole.path / "experiment.toml", {"gamma": 0.7}).members
    assert [(x.hyper.gamma, x.config.activation) for x in again] == [(0.7, of_ppo), (0.7, "relu")]
    with pytest.raises(pj.UsageError, match="doesn't use tau, which is for sac"):
        plan(NOISE, settings | {"tau": 0.1})


def test_a_preset_gives_each_algorithm_its_own_tuning_or_else_its_defaults():
    ppo, pqn = plan("cartpole", {"sweep": {"algorithm": ["ppo", "pqn"]}}).members
    assert [x.settings() for x in (ppo, pqn)] == [
        plan(x, {}).members[0].settings() for x in ("cartpole", "cartpole_pqn")
    ]
    [sac] = plan("ant", {"algorithm": "sac"}).members
    assert (sac.env, sac.config.num_envs, sac.config.reset_pool) == ("brax/ant", 8, 128)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda x: x.name)
def test_an_edited_copy_learns(path, tmp_path):
    class Choose(Noise):
        def step(self, key, state, action, params):
            return None, pj.TimeStep(self.reset(key, params)[1], action == 2, True)

    config = pj.Config(algorithm=shutil.copy(path, tmp_path), total_steps=64 * 32, num_envs=8)
    trainer = pj.Trainer(Choose(), config.replace(rollout_steps=8, hidden=(8,)))
    state, metrics = trainer.train(KEY, pj.Hyper(lr=0.02))
    assert metrics["episode_return"][0] < 0.6 and metrics["episode_return"][-4:].mean() > 0.85
    assert trainer.policy(state).value(np.full(3, 100.0)) > 0.5
