import json
import re

import pytest
from helpers import DIAL, NOISE, Dial, tiny

import purejaxppo as pj
from purejaxppo.cli import main

SETS = {"bright": {"env_params": {"level": 5}}, "long": {"env_options": {"max_steps": 9}}}


class Mirror(Dial):
    """Pays for the action 1, where `Dial` pays for none, and reports a number of its own."""

    def step(self, key, time, action, params):
        time, step = super().step(key, time, action, params)
        return time, step._replace(reward=action * 1.0, info={"ones": action})


MIRROR = f"{__file__}:Mirror"


@pytest.fixture(scope="module")
def run():
    settings = tiny(4, seeds=1, eval_every=2, eval_episodes=4, eval_max_steps=7, eval_sets=SETS)
    sweep = {"env_params.level": [3, 2]}
    return pj.run(DIAL, sweep=sweep, rank_by="-eval_long/return", **settings)


def test_each_set_is_played_during_training_and_at_the_end(run):
    expected = {
        "eval_return": [12, 8],
        "eval_bright/return": [20, 20],
        "eval_bright/info/params/level": [5, 5],
        "eval_long/return": [21, 14],  # each member keeps its level, for `eval_max_steps` steps
        "eval_long/info/time/sum": [28, 28],
    }
    assert run.summary[[*expected]].to_dict("list") == expected
    logged = run.metrics.dropna(subset="eval_long/return")
    assert logged.step.tolist() == [64, 128, 64, 128]
    assert logged[logged.step == 64][[*expected]].to_dict("list") == expected
    assert run.summary["eval_long/cut_share"].tolist() == [1, 1]
    assert not [name for name in run.metrics if name.endswith("cut_share")]
    assert run.plot("eval_bright/return").axes[0].lines[0].get_ydata()[-1] == 20


def test_a_set_ranks_the_members_and_their_best_policies(run):
    assert "Member 1 is the best, with the lowest eval_long/return" in repr(run)
    assert run.summary["best_eval_long/return"].tolist() == [21, 14]


def test_a_stored_run_plays_its_sets_again(run, capsys):
    assert main(["eval", str(run.path), "--episodes", "4", "--json"]) == 0
    members = json.loads(capsys.readouterr().out)["members"]
    assert [each["eval_long/return"] for each in members] == [21, 14]


def test_pbt_goes_by_a_number_that_only_a_set_has(capsys):
    flags = [f"--{name}={x}" for name, x in tiny(2, seeds=4, eval_episodes=16).items()]
    flags += ["--eval-sets.held-out.env", MIRROR, "--eval-sets.held-out.env-options.max_steps=9"]
    flags += ["--rank-by", "eval_held-out/info/ones/sum", "--eval-sampled", "--eval-every=1"]
    assert main(["train", DIAL, *flags, "--pbt-every=1", "--json"]) == 0
    metrics = pj.load(json.loads(capsys.readouterr().out)["path"]).metrics
    scores = metrics[metrics.step == 32]["eval_held-out/info/ones/sum"].to_numpy()
    parents = metrics[metrics.step == 64].pbt_parent.to_numpy()
    assert scores.min() < scores.max()
    assert scores[parents[scores == scores.min()]].max() == scores.max()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_sets": {"info": SETS["long"]}}, 'and not "info"'),
        ({"eval_sets": {"a/b": SETS["long"]}}, "letters, digits"),
        ({"eval_sets": {"hard": {}}}, "eval_sets.hard changes nothing"),
        ({"eval_sets": {"hard": "Pendulum-v1"}}, "use a table"),
        ({"eval_sets": {"hard": {"env_param": {}}}}, "Did you mean 'env_params'"),
        ({"eval_sets.hard.env_params.levle": 1}, "eval_sets.hard: Unknown parameter in env_params"),
        ({"eval_sets.hard.env": NOISE}, "eval_sets.hard: The environment for evaluation needs"),
        ({"eval_sets": SETS, "eval_episodes": 0}, "no effect with eval_episodes = 0"),
        ({"eval_sets": SETS, "rank_by": "eval_lnog/return"}, "Did you mean 'long'"),
        ({"eval_sets.m.env": MIRROR, "rank_by": "eval_m/info/one"}, "Did you mean 'info/ones'"),
    ],
)
def test_a_bad_set_is_refused_before_any_compilation(settings, message, tmp_path, monkeypatch):
    monkeypatch.delattr("purejaxppo.runner.programs.Programs.compile")
    with pytest.raises(pj.UsageError, match=re.escape(message)):
        pj.run(DIAL, out=tmp_path / "run", **tiny(1) | settings)
    assert not (tmp_path / "run").exists()
