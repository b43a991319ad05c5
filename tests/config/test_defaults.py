"""Defaults that follow the budget, and runs that keep the defaults that they began with."""

import jax
import numpy as np
import pytest
from helpers import small

import purejaxppo as pj
from purejaxppo.experiment import definition, rerun
from purejaxppo.experiment.plan import plan, plan_table
from purejaxppo.experiment.presets import PRESETS
from purejaxppo.runs import migrate

ENV = {"env": "Pendulum-v1"}
OLD_DEFAULTS = {
    "num_envs": 16,
    "minibatches": 4,
    "activation": "tanh",
    "layer_norm": False,
    "lr": 1e-3,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "entropy_coef": 0.01,
}


def batches(experiment):
    return [(member.config.num_envs, member.config.minibatches) for member in experiment.members]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"total_steps": 1024}, (16, 4)),
        ({}, (16, 4)),
        ({"total_steps": 2 * 16 * 64 * 400 - 1}, (16, 4)),
        ({"total_steps": 2 * 16 * 64 * 400}, (32, 4)),
        ({"total_steps": 3e6}, (64, 8)),
        ({"total_steps": 5e7}, (1024, 16)),
        ({"total_steps": 1e10}, (1024, 16)),
        ({"total_steps": 5e7, "rollout_steps": 2048}, (32, 16)),
        ({"total_steps": 5e7, "num_envs": 100}, (100, 4)),
        ({"total_steps": 5e7, "minibatches": 2}, (1024, 2)),
        ({"total_steps": 5e7, "objective": "a2c"}, (1024, 1)),
    ],
)
def test_the_batch_grows_with_the_budget(given, expected):
    config = pj.Config(**given)
    assert (config.num_envs, config.minibatches) == expected
    table = plan_table(ENV | given, {}).table()
    assert (table["num_envs"], table["minibatches"]) == expected


def test_other_algorithms_keep_their_own_batch():
    short = pj.Config(algorithm="pqn")
    assert short.replace(total_steps=5e7).num_envs == short.num_envs


@pytest.mark.parametrize(
    "sweep",
    [
        {},
        {"rollout_steps": [32, 64]},
        {"objective": ["clip", "a2c"]},
        {"algorithm": ["ppo", "sac"]},
    ],
)
def test_an_extended_run_keeps_its_batch(sweep, tmp_path):
    given = ENV | {"total_steps": 2_000_000, "sweep": sweep}
    begun = plan_table(given, {})
    definition.keep(begun, tmp_path)
    described = definition.describe(begun)
    longer = {"total_steps": 50_000_000}
    assert batches(definition.reopen(tmp_path, described, longer)) == batches(begun)
    given_again = rerun.continued(plan_table(given | longer, {}), tmp_path, described, False)
    assert batches(given_again) == batches(begun)


def test_a_sweep_of_budgets_gives_each_its_own_batch():
    swept = plan_table(ENV | {"sweep": {"total_steps": [500_000, 3_000_000]}}, {})
    assert batches(plan_table(swept.table(), {})) == batches(swept) == [(16, 4), (64, 8)]


@pytest.mark.parametrize("sweep", [{}, {"objective": ["clip", "spo"]}])
def test_an_older_runs_command_goes_on_with_the_older_defaults(sweep, tmp_path):
    command = ENV | {"total_steps": 5_000_000, "num_envs": 256, "sweep": sweep}
    stored = definition.describe(plan_table(OLD_DEFAULTS | command, {}))
    for name in ["bounds_coef", "std_warmup", "planned_steps"]:
        del stored[name]
    if sweep:
        del stored["minibatches"]  # it followed the objective
    described = migrate.manifest({"format": 3, "experiment": stored})["experiment"]
    member = rerun.continued(plan_table(command, {}), tmp_path, described, False).members[0]
    expected = OLD_DEFAULTS | {"num_envs": 256, "bounds_coef": 0, "std_warmup": 0}
    assert {name: member.settings()[name] for name in expected} == expected


@pytest.mark.parametrize("dropped", [{"lr": 1e-3}, {"num_envs": 32}, {"bounds_coef": 0}])
def test_a_setting_that_is_no_longer_given_makes_another_experiment(dropped, tmp_path):
    described = definition.describe(plan_table(ENV | dropped, {}))
    with pytest.raises(pj.UsageError, match=f"another experiment: {next(iter(dropped))} is"):
        rerun.continued(plan_table(ENV, {}), tmp_path, described, False)


def test_a_preset_keeps_its_batch_at_any_length():
    for name in PRESETS:
        assert batches(plan(name, {"total_steps": 10**9})) == batches(plan(name, {})), name


def test_the_deviation_is_held_during_the_warmup_and_learned_after_it():
    ppo = pj.PPO("Pendulum-v1", small(iterations=5, initial_std=0.5))
    _, metrics = ppo.train(jax.random.key(0), pj.Hyper(std_warmup=0.6, entropy_coef=10.0))
    deviation = np.asarray(metrics["action_std"])  # at a progress of 0, 0.25, 0.5, 0.75 and 1
    np.testing.assert_allclose(deviation[:3], 0.5, rtol=1e-6)
    assert 0.501 < deviation[3] < deviation[4]
