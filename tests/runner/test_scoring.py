"""A run is evaluated, shown and exported as it was scored, on episodes that didn't choose it."""

import json

import jax
import numpy as np
import pytest
from helpers import DIAL, NOISE, tiny

import purejaxppo as pj
from purejaxppo.cli.entry import main

RANDOM = {"lr": 0, "eval_sampled": True, "eval_env_params": {"level": 3}, "eval_max_steps": 3}


@pytest.fixture(scope="module")
def sampled():
    return pj.run(DIAL, **tiny(1, seeds=1), **RANDOM)


def test_evaluate_samples_if_the_run_was_scored_so(sampled, capsys, monkeypatch):
    assert sampled.evaluate()["eval_info/right"][0] == pytest.approx(0.5, abs=0.2)
    assert sampled.evaluate(greedy=True)["eval_info/right"][0] in (0, 1)
    monkeypatch.setattr("purejaxppo.runner.machine.configure", lambda **_: None)
    for flags, is_greedy in ([], False), (["--greedy"], True):
        main(["eval", str(sampled.path), "--json", *flags])
        [member] = json.loads(capsys.readouterr().out)["members"]
        assert (member["eval_info/right"] in (0, 1)) == is_greedy


def test_so_does_its_export(sampled, tmp_path):
    policy = jax.export.deserialize(bytearray(sampled.export(tmp_path / "policy.jax").read_bytes()))
    actions = policy.call(np.ones((64, 1), "f"), np.arange(64, dtype="I"))
    assert set(actions.tolist()) == {0, 1}
    with pytest.raises(pj.UsageError, match="greedy=True"):
        sampled.export(tmp_path / "policy.onnx")


def test_its_video_plays_what_evaluation_played(monkeypatch):
    picture = np.arange(192, dtype="B").reshape(8, 8, 3)
    monkeypatch.setattr("helpers.Dial.render", lambda *_: picture, raising=False)
    video = pj.run("helpers:Dial", **tiny(1, seeds=1), **RANDOM).video()
    assert (video.steps, video.episode_return) == (3, 9)


def test_the_summary_gives_the_share_of_episodes_that_were_cut(sampled):
    assert sampled.summary.eval_cut_share.tolist() == [1]
    assert "eval_cut_share" not in sampled.evaluate(max_steps=4)
    # Each step ends an episode with a chance of 0.15.
    run = pj.run(NOISE, **tiny(2, eval_max_steps=2, eval_episodes=1024))
    np.testing.assert_allclose(run.summary.eval_cut_share, 0.85**2, atol=0.05)


def test_evaluate_plays_other_episodes_than_those_that_chose_the_best():
    run = pj.run(NOISE, **tiny(2))
    assert (run.evaluate().eval_return != run.summary.eval_return).all()
    assert (run.evaluate(seed=0).eval_return == run.summary.eval_return).all()
