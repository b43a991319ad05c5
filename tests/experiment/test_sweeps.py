import json

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from helpers import NOISE, Clock, assert_same, room_for_two, small, tiny

import purejaxppo as pj
from purejaxppo.cli import flags
from purejaxppo.experiment.plan import plan


def drawn(sweep, **changes):
    members = plan("CartPole-v1", {"sweep": sweep, "samples": 2000} | changes).members
    return pd.DataFrame([member.swept for member in members])


def test_ranges_give_their_distributions():
    typed = ["lr=log:1e-4..1e-2", "gamma=0..1", "epochs=1..4", "env_params.n=int:-1 .. 1"]
    table = drawn(flags.read_sweep([*typed, "activation=tanh,relu"]))
    assert scipy.stats.kstest(table.lr, scipy.stats.loguniform(1e-4, 1e-2).cdf).pvalue > 0.01
    assert scipy.stats.kstest(table.gamma, "uniform").pvalue > 0.01
    for name, values in ("epochs", [1, 2, 3, 4]), ("env_params.n", [-1, 0, 1]):
        assert sorted(set(table[name])) == values
        assert scipy.stats.chisquare(table[name].value_counts()).pvalue > 0.01
    assert abs(np.corrcoef(table.gamma, table.activation == "relu")[0, 1]) < 0.07


def test_draws_are_distinct_and_the_same_in_every_version():
    sweep = {"clip": "0.1..0.3", "lr": "log:1e-4..1e-2"}
    # From 0.8444 and 0.7580, the first two numbers of random.Random(0).
    assert drawn(sweep, samples=1).iloc[0].tolist() == [0.26888, 0.0032803]
    assert drawn(sweep, samples=1, sample_seed=1).iloc[0, 0] != 0.26888
    assert sorted(drawn({"epochs": [1, 2, 3]}, samples=3).epochs) == [1, 2, 3]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sweep": {"epochs": [1, 2]}, "samples": 3}, "only 2 different points"),
        ({"samples": 3}, "needs a sweep"),
        ({"sweep": {"gamma": "0.9..1.0001"}, "samples": 2}, "gamma = 1.0001"),
        ({"sweep": {"lr": "2..1"}, "samples": 2}, "lower end first"),
        ({"sweep": {"lr": "0,1..0,2"}, "samples": 2}, "or a range such as"),
        ({"sweep": {"epochs": "1..2.5"}, "samples": 2}, "whole numbers"),
        ({"sweep": {"eval_every": [1, 2]}}, "can't be swept"),
        ({"sweep": dict.fromkeys(["lr", "clip", "kl_coef"], range(1, 1001))}, "1,000,000,000 mem"),
        ({"sweep": {"hidden": range(1, 300)}}, "299 compilations, and the limit is 256"),
        ({"sweep": {"env_params": [{"a": 1}]}, "env_params.a": 2}, "a is both set and swept"),
        ({"pbt_factor": 2}, "no effect without pbt_every"),
        ({"pbt_every": 2}, "at least 2 members"),
        ({"pbt_every": 2, "sweep": {"epochs": [1, 2]}}, "epochs can't be swept with pbt_every"),
        ({"num_envs": 2**24, "total_steps": 2**35, "max_memory_gb": 8}, r"13.\d GB.* is 8 GB"),
        ({"num_envs": 2**25, "total_steps": 2**35}, r"limit is 2\^30"),
        ({"pbt_every": 2, "seeds": 100, "max_memory_gb": 1e-3}, "all 100 members train at once"),
    ],
)
def test_a_search_that_cant_work_is_refused_at_once(changes, message, compilations):
    with pytest.raises(pj.UsageError, match=message):
        pj.run(NOISE, **changes)
    assert not compilations


def test_a_sweep_compiles_once_for_each_static_choice(compilations):
    sweep = {"lr": "log:1e-4..1e-2", "env_params.reward": "1..2", "epochs": [1, 2]}
    run = pj.run(pj.PPO(Clock(max_steps=3), small()), sweep=sweep, samples=7)
    assert sum("advance" in each["fun_name"] for each in compilations) == 2
    np.testing.assert_allclose(run.summary.eval_return, 3 * run.summary["env_params.reward"], 1e-5)


def test_members_that_dont_fit_together_train_in_equal_batches():
    together = pj.run(NOISE, **tiny(10))
    batched = pj.run(NOISE, **tiny(10, seeds=5), max_memory_gb=room_for_two())
    lists = sorted(batched.path.glob("checkpoints/*/members.json"))
    assert [json.loads(path.read_text()) for path in lists] == [[0, 1], [2, 3], [4]]
    pd.testing.assert_frame_equal(batched.metrics.query("seed < 3"), together.metrics, atol=1e-4)
    assert_same(batched.policy(2), together.policy(2), 1e-4)
    with pytest.raises(pj.UsageError, match=r"One member needs at least .* GB, but the limit"):
        pj.run(NOISE, **tiny(10, seeds=1), max_memory_gb=1e-5)


def test_a_diverged_member_is_flagged_and_never_the_best():
    # The second's rewards overflow its value loss, and it is paid the most.
    env = Clock(max_steps=64)
    config = small(normalize_reward=False, rollout_steps=64)
    ppo = pj.PPO(env, config)
    with pytest.warns(RuntimeWarning, match=r"Member 1 \(seed 0\), iteration \d.*wasn't finite"):
        run = pj.run(ppo, gamma=1.0, gae_lambda=1.0, sweep={"env_params.reward": [1, 9e17]})
    assert run.summary.diverged.tolist() == [False, True]
    assert run.summary.eval_return[1] > run.summary.eval_return[0]
    assert_same(run.policy("best"), run.policy(0))
