"""What a run says of its members, after training and when they are evaluated again."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import DIAL, Dial, tiny

import purejaxppo as pj
from experiments.benchmarks.invented_run import invent_run
from purejaxppo import cli
from purejaxppo.cli.output import print_study


class Wasteful(Dial):
    def step(self, key, time, action, params):
        time, step = super().step(key, time, action, params)
        return time, step._replace(info={"discarded": 1.0, "level": params["level"]})


@pytest.fixture(scope="module")
def unevaluated(tmp_path_factory):
    """Its members are paid 2 and 3 at each of an episode's 4 steps."""
    folder = tmp_path_factory.mktemp("runs") / "run"
    settings = tiny(1, seeds=1, eval_episodes=0, rank_by="-info/level", out=folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", pytest.fail)
        return pj.run(f"{__file__}:Wasteful", sweep={"env_params.level": [2.0, 3.0]}, **settings)


def test_neither_no_evaluation_nor_a_users_column_counts_as_trouble(unevaluated, capsys):
    assert unevaluated.metrics["info/discarded"].tolist() == [1, 1]
    assert not unevaluated.summary.diverged.any()
    assert cli.main(["resume", str(unevaluated.path)]) == 0
    assert "nan" not in "".join(capsys.readouterr()).lower()
    assert (
        "the mean info/level in the last tenth of training, since there is no final"
        in unevaluated._repr_html_()
    )


def test_members_are_evaluated_with_other_parameters_options_or_environment(unevaluated):
    def returns(**changes):
        return unevaluated.evaluate(episodes=2, **changes).eval_return.tolist()

    assert returns(env_params={"level": 5.0}, max_steps=3) == [15, 15]
    assert returns(env_options={"max_steps": 6}) == [12, 18]
    assert returns(env=Dial(level=7.0)) == [28, 28]
    with pytest.raises(pj.UsageError, match="Did you mean 'level'"):
        returns(env_params={"levl": 5.0})


@pytest.mark.filterwarnings("ignore:.*has changed since")
def test_the_command_does_too_and_takes_code_that_has_moved(unevaluated, tmp_path, capsys):
    def evaluate(*flags):
        assert cli.main(["eval", str(unevaluated.path), "--episodes=2", *flags]) == 0
        return capsys.readouterr().out

    def returns(*flags):
        return [each["eval_return"] for each in json.loads(evaluate("--json", *flags))["members"]]

    assert returns("--env-params.level", "5", "--max-steps", "3") == [15, 15]
    assert returns("--eval-env-options.max_steps=6") == [12, 18]
    assert returns("--eval-env", DIAL, "--eval-env-options.level=7.0") == [28, 28]
    moved = shutil.copy(__file__, tmp_path)
    printed = evaluate("--env", f"{moved}:Wasteful").splitlines()
    assert [line.split()[-2] for line in printed[:3]] == ["eval_return", "8", "12"]
    assert printed[3] == "Member 0 is the best, with the lowest eval_info/level."


def test_a_summary_with_many_of_the_environments_numbers_stays_readable(tmp_path):
    def edit(metrics, outcomes, manifest):
        outcomes |= {f"eval_info/achievement_{i}": np.array([i, 1, 1]) for i in range(60)}
        metrics["info/achievement_7"] = metrics["entropy"]

    run = pj.load(invent_run(tmp_path, 2, edit, seeds=3, rank_by="-info/achievement_7"))
    _, head, *_, more, best = repr(run).splitlines()
    assert head.split()[3:] == ["eval_info/achievement_7", "eval_return", "diverged"]
    assert more == "Its summary has 59 more columns, such as eval_info/achievement_0."
    assert best == "Member 1 ties with 1 more for the lowest eval_info/achievement_7."
    assert run.summary.shape == (3, 65)
    with pd.option_context("display.max_columns", 6):
        assert "eval_return  diverged" in repr(run.summary)


def test_a_games_results_are_shown_without_their_sums(tmp_path):
    results = [f"eval_info/{name}" for name in ("win", "draw", "loss")]

    def edit(metrics, outcomes, manifest):
        outcomes |= {name + end: np.ones(3) for name in results for end in ("", "/sum")}

    _, head, *_, more = repr(pj.load(invent_run(tmp_path, 2, edit, seeds=3))).splitlines()
    assert head.split()[3:-2] == results
    assert more == "Its summary has 3 more columns, such as eval_info/win/sum."


def test_a_studys_result_names_what_ranked_it(capsys):
    trial = {"trial": 4, "settings": {"lr": 0.1}, "scores": [3, 2], "outcome": "finished"}
    check = {"seeds": [1, 2], "eval_return": 40, "eval_info/cost": 2.5, "diverged": 0}
    result = {"path": "", "best": trial, "trials": [trial], "check": check}
    print_study(result | {"rank_by": "-info/cost"}, as_json=False)
    head, _, verdict, _ = capsys.readouterr().out.splitlines()
    assert head.split() == ["trial", "lr", "eval_info/cost"]
    assert verdict.startswith("Trial 4 scores 2.5 in eval_info/cost, where the lowest is best, on")
