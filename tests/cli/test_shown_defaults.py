"""The command shows PPO's own defaults, and says which settings were chosen for the user."""

import re

import pytest

from purejaxppo import cli
from purejaxppo.cli.defaults import describe_batch_defaults
from purejaxppo.config import SETTINGS, settings_of
from purejaxppo.experiment.plan import plan


def test_help_shows_ppos_defaults_and_no_number_for_those_that_it_chooses(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    with pytest.raises(SystemExit):
        cli.main(["train", "--help"])
    text = capsys.readouterr().out

    def shown(flag):
        return re.search(rf"^  --{flag} X\s.*\[(.*)\]$", text, re.MULTILINE)[1]

    for name in "lr", "gamma", "activation":
        assert shown(name) == str(settings_of("ppo")[name].default) != str(SETTINGS[name].default)
    assert shown("num-envs") == shown("minibatches") == "automatic"
    assert text.count("are PPO's") == 1


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "For 3,000,000 steps, num_envs is 64 and minibatches is 8."),
        ({"num_envs": 128}, "For 3,000,000 steps, minibatches is 16."),
        ({"minibatches": 8}, "For 3,000,000 steps, num_envs is 64."),
        ({"objective": "a2c"}, "For 3,000,000 steps, num_envs is 64."),
        ({"num_envs": 64, "minibatches": 8}, ""),
        ({"algorithm": "pqn"}, ""),
        ({"sweep": {"num_envs": [16, 64]}}, "For 3,000,000 steps, minibatches is 4 to 8."),
        (
            {"minibatches": 2, "sweep": {"algorithm": ["pqn", "ppo"]}},
            "For 3,000,000 steps of ppo, num_envs is 64.",
        ),
    ],
)
def test_only_the_settings_that_the_algorithm_chose_are_announced(changes, expected):
    experiment = plan("CartPole-v1", {"total_steps": 3_000_000, "seeds": 2} | changes)
    assert " ".join(describe_batch_defaults(experiment)) == expected


def test_a_sweep_over_the_runs_length_is_announced_in_one_sentence():
    experiment = plan("CartPole-v1", {"minibatches": 2, "sweep": {"total_steps": [1e5, 3e6]}})
    assert describe_batch_defaults(experiment) == [
        "For 100,000 to 3,000,000 steps, num_envs is 16 to 64."
    ]
