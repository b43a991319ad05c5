"""What a release stored must open in every later one. Add folders to `stored`, and change none."""

import json
import math
import re
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import PLAIN_PPO, ROOT, final_state
from store_runs import answers, first_resumed_rows

import purejaxppo as pj
from purejaxppo.environments.spaces import named_parts
from purejaxppo.experiment.plan import plan
from purejaxppo.runner import machine
from purejaxppo.runs.checkpoints import Checkpoints
from purejaxppo.search import tune


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "stored")


def test_a_stored_run_opens_whole_and_resumes(stored):
    expected = json.loads((stored / "expected.json").read_text())
    run, obs = pj.load(stored / "run"), np.array(expected["obs"])
    assert run.metrics.entropy.tolist() == expected["entropy"]
    for name in ("last", "best"):
        policy = run.policy(3, best=name == "best")
        assert jax.vmap(policy.act)(obs)[0].tolist() == expected[name]["actions"]
        np.testing.assert_allclose(jax.vmap(policy.value)(obs), expected[name]["values"], 1e-4)
    members = plan(stored / "run/experiment.toml", {}).members
    assert [member.hyper.lr for member in members] == expected["lr"]

    resumed = pj.resume(run.path)
    before = resumed.metrics.query("step <= 320").reset_index(drop=True)
    pd.testing.assert_frame_equal(before[list(run.metrics)], run.metrics, check_exact=True)
    assert resumed.metrics.step.tolist() == [*range(64, 513, 64)] * 4
    assert final_state(resumed)["state.learners.agent.opt_state.0.count"].tolist() == [16] * 4


@pytest.mark.parametrize(
    "kind",
    sorted((ROOT / "tests/stored").glob("format-*/kinds/*")),
    ids=lambda path: f"{path.parts[-3]}-{path.name}",
)
def test_each_kind_of_run_answers_and_resumes_as_its_release_did(kind, tmp_path):
    expected = json.loads((kind / "expected.json").read_text())
    run = pj.load(shutil.copytree(kind / "run", tmp_path / "run"))
    for name, found in answers(run, expected["env"]).items():
        np.testing.assert_allclose(found, expected["answers"][name], 1e-4, 1e-5, err_msg=name)
    rows = first_resumed_rows(pj.resume(run.path))
    if kind.parts[-3::2] == ("format-2", "extensions"):
        # Both learn by other rules now, so only the rollout is the release's.
        expected["resumed"] = {name: expected["resumed"][name] for name in ("step", "info/cost")}
        assert np.isfinite(rows[["policy_loss", "value_loss"]]).all(axis=None)
    if kind.parent.parent.name == "format-3" and kind.name.endswith("sac_muon"):
        # Muon now orthogonalises each critic's kernels, so the critics move a little otherwise.
        for name in ("actor_loss", "critic_loss", "q_value", "grad_norm", "entropy"):
            np.testing.assert_allclose(rows[name], expected["resumed"].pop(name), 0.1, err_msg=name)
    for name, values in expected["resumed"].items():
        np.testing.assert_allclose(rows[name], values, 1e-3, 1e-5, err_msg=name)


def test_a_stored_study_goes_on(stored, monkeypatch):
    monkeypatch.setattr(machine, "configure", lambda **_: None)
    result = tune.resume(stored / "study", {}, print).summary
    assert sorted(trial["trial"] for trial in result["trials"]) == [0, 1, 2]
    assert len(result["best"]["scores"]) == 4


def value_with_fixed_weights(ppo):
    """At a second step, so that the order of a cell's gates counts as a convolution's does."""

    def fixed(x):
        return np.sin(np.arange(math.prod(x.shape)) ** 2.0).reshape(x.shape).astype(np.float32)

    shapes = jax.eval_shape(lambda: ppo.policy(ppo.init(jax.random.key(0))))
    policy = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes)
    policy = policy.replace(params=jax.tree.map(lambda x: 0.3 * fixed(x), shapes.params))
    obs = abs(fixed(ppo.env.observation_space))
    return float(policy.value(obs, policy.act(obs)[1]))


def test_every_kind_of_layer_keeps_its_stored_name_shape_and_meaning(stored):
    for each in json.loads((stored / "networks.json").read_text()):
        ppo = pj.PPO(each["env"], pj.Config(**PLAIN_PPO | each["settings"]))
        parts = named_parts(ppo.teams["agent"].model.param_shapes)
        assert {name: list(x.shape) for name, x in parts.items()} == each["shapes"]
        assert value_with_fixed_weights(ppo) == pytest.approx(each["value"], abs=1e-4)


def test_a_stored_run_plays_after_its_libraries_have_changed(stored, monkeypatch):
    expected = pj.load(stored / "run").evaluate(episodes=4)
    require = Checkpoints.require

    def from_other_versions(*given):
        found = require(*given)
        changed = re.compile("opt_state|env_state|env_params.gravity|hyper.clip")
        kept = {name: x for name, x in found.arrays.items() if not changed.search(name)}
        assert len(kept) < len(found.arrays)
        return found._replace(arrays=kept)

    monkeypatch.setattr(Checkpoints, "require", from_other_versions)
    run = pj.load(stored / "run")
    pd.testing.assert_frame_equal(run.evaluate(episodes=4), expected)
    assert run.policy(3).act(np.zeros(4))[0] in (0, 1)
