import json
import random
import shutil
from functools import partial

import optuna
import pytest
from helpers import NOISE, ROOT, tiny, without
from optuna.storages.journal import JournalFileBackend

import purejaxppo as pj
from purejaxppo import cli
from purejaxppo.experiment.plan import plan
from purejaxppo.runner import machine
from purejaxppo.runs.checkpoints import Checkpoint
from purejaxppo.search import rounds, tune

# The return is known: three steps, each paying the swept reward.
CLOCK = f"{ROOT}/tests/helpers.py:Clock"
SEARCH = tiny(8, seeds=2, trials=9, batch=2, check_seeds=4, env_params={"ends_at": 3})
SEARCH |= {"sweep": {"env_params.reward": "1..2", "lr": "log:1e-4..1e-2"}}


@pytest.fixture(scope="module", autouse=True)
def no_global_settings():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "configure", lambda **_: None)
        yield


@pytest.fixture(scope="module")
def result():
    return tune.start(CLOCK, SEARCH, None, print).summary


def test_poor_trials_stop_early_and_the_best_is_checked_on_fresh_seeds(result):
    trials, best = result["trials"], result["best"]
    assert sorted(each["trial"] for each in trials) == list(range(9))
    for each in trials:
        assert each["scores"][0] == pytest.approx(3 * each["settings"]["env_params.reward"])
        assert (len(each["scores"]) == 4) == (each["outcome"] == "finished")
    assert sum(each["outcome"] == "stopped" for each in trials) >= 3
    assert best["scores"][-1] == max(each["scores"][0] for each in trials)
    assert result["check"]["seeds"] == [1002, 1003, 1004, 1005]
    assert result["check"]["eval_return"] == pytest.approx(best["scores"][-1])

    again = pj.run(f"{result['path']}/best.toml", seeds=4)
    assert again.summary.eval_return.tolist() == pytest.approx(result["check"]["eval_returns"])
    assert again.metrics.lr[0] == pytest.approx(best["settings"]["lr"])
    journal = JournalFileBackend(f"{result['path']}/trials.jsonl")
    study = optuna.load_study(study_name=None, storage=optuna.storages.JournalStorage(journal))
    assert study.best_trial.number == best["trial"]


def test_half_of_a_batch_goes_on_after_each_of_the_first_two_rounds():
    trials = tune.start(CLOCK, SEARCH | {"trials": 8, "batch": 8}, None, print).summary["trials"]
    assert [len(each["scores"]) for each in trials] == [4, 4, 2, 2, 1, 1, 1, 1]


def test_an_interrupted_study_goes_on_from_its_trials_checkpoints(result, tmp_path, monkeypatch):
    play, played = rounds.Rounds.play, []

    def interrupted(self, trials):
        played.append([each.rounds_done for each in trials])
        if len(played) == 3:
            raise KeyboardInterrupt
        return play(self, trials)

    monkeypatch.setattr(rounds.Rounds, "play", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tune.start(CLOCK, SEARCH, tmp_path, print)
    with (tmp_path / "trials.jsonl").open("a") as journal:
        journal.write('{"op_code": 5, "wor')
    assert tune.resume(tmp_path, {}, print).summary["trials"] == result["trials"]
    assert played[3] == played[2]
    assert max(played[3]) == 2


def test_a_study_that_stops_at_every_few_writes_equals_an_unbroken_one(tmp_path, monkeypatch):
    search = SEARCH | {"trials": 14, "batch": 4}  # past the sampler's first ten, which are random
    play, append = rounds.Rounds.play, JournalFileBackend.append_logs
    player = rounds.Rounds(plan(CLOCK, {n: search[n] for n in (*tiny(), "env_params")}), 4)
    monkeypatch.setattr(rounds.Rounds, "play", lambda _, trials: play(player, trials))
    monkeypatch.setattr(rounds.Rounds, "check", lambda _: [])
    unbroken, chance = tune.start(CLOCK, search, None, print).summary, random.Random(0)

    def write_and_perhaps_stop(self, logs):
        append(self, logs)
        if chance.random() < 0.2:
            raise KeyboardInterrupt

    monkeypatch.setattr(JournalFileBackend, "append_logs", write_and_perhaps_stop)
    go_on, stops, found = partial(tune.start, CLOCK, search, tmp_path, print), 0, None
    while found is None:
        try:
            found = go_on().summary
        except KeyboardInterrupt:
            go_on, stops = partial(tune.resume, tmp_path, {}, print), stops + 1
    assert stops > 20
    assert found["trials"] == unbroken["trials"]


def rewrite(trial, change):
    """The checkpoints of its last round."""
    for seed in range(len(trial.members)):
        arrays = change(trial.saved(seed))
        shutil.rmtree(trial.checkpoints.stored([seed])[0])
        trial.checkpoints.save([seed], Checkpoint(trial.rounds_done, arrays))


def test_a_trial_that_lacks_newer_state_goes_on_but_not_one_without_weights(tmp_path):
    player = rounds.Rounds(plan(CLOCK, tiny(8, seeds=2, clip=0.3, env_params={"ends_at": 3})), 2)
    trial = player.new_trial(0, {}, tmp_path)
    player.play([trial])
    rewrite(trial, lambda arrays: {n.replace("hyper.clip", "gone"): x for n, x in arrays.items()})
    assert player.play([trial]) == [3]
    for seed in (0, 1):
        assert trial.saved(seed)["state.hyper.clip"].tolist() == pytest.approx([0.3])
        assert trial.saved(seed)["state.iteration"].tolist() == [4]
    rewrite(trial, without(r"\.params\."))
    with pytest.raises(pj.UsageError, match=r"params\..* but has None"):
        player.play([trial])


@pytest.mark.filterwarnings("ignore:The checkpoint")
@pytest.mark.parametrize(("damaged", "rounds_done"), [([3], 2), ([2, 3], 0)])
def test_a_trial_goes_back_to_a_round_that_all_its_seeds_have(damaged, rounds_done, tmp_path):
    player = rounds.Rounds(plan(NOISE, tiny(8, seeds=2)), 2)
    trial = player.new_trial(0, {}, tmp_path)
    scores = [player.play([trial]) for _ in range(3)]
    for done in damaged:
        (tmp_path / f"1/{done}/arrays.npz").write_bytes(b"")
    trial = player.new_trial(0, {}, tmp_path)
    trial.go_on_from(3)
    assert trial.rounds_done == rounds_done
    assert [player.play([trial]) for _ in range(rounds_done, 3)] == scores[rounds_done:]


def test_the_command_extends_a_study(result, tmp_path, capsys):
    copy = shutil.copytree(result["path"], tmp_path / "study")
    assert cli.main(["resume", str(copy), "--trials", "11", "--json"]) == 0
    trials = json.loads(capsys.readouterr().out)["trials"]
    assert len(trials) == 11
    assert all(each in trials for each in result["trials"])


def test_a_trial_beside_newer_ones_trains_as_it_would_alone(tmp_path):
    player = rounds.Rounds(plan(NOISE, tiny(8, seeds=2)), 2)
    first, second, third, fourth = (player.new_trial(n, {}, tmp_path / str(n)) for n in range(4))
    scores = [player.play([first, third])[0]]
    scores += [player.play([second, first])[1] for _ in range(3)]
    assert (first.rounds_done, second.saved(1)["state.iteration"].tolist()) == (4, [6])
    assert player.play([second, fourth])[0] == scores[-1] != scores[0]


def test_diverged_invalid_and_oversized_trials_never_win():
    sweep = {"env_params.reward": [1.0, 1e38], "minibatches": [2, 7], "hidden": [[8], [10**6]]}
    search = {name: x for name, x in SEARCH.items() if name not in sweep}
    search |= {"sweep": sweep, "max_memory_gb": 0.01}
    trials = tune.start(CLOCK, search, None, print).summary["trials"]
    winner = {"env_params.reward": 1.0, "minibatches": 2, "hidden": "[8]"}
    assert trials[0]["settings"] == winner
    assert sorted(each["outcome"] for each in trials[1:]) == ["diverged"] + ["invalid"] * 6


def test_a_study_that_sweeps_code_by_a_relative_path_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    search = SEARCH | {"trials": 1, "sweep": SEARCH["sweep"] | {"env": ["tests/helpers.py:Clock"]}}
    tune.start(CLOCK, search, tmp_path, print)
    assert len(tune.resume(tmp_path, {"trials": 2}, print).summary["trials"]) == 2
