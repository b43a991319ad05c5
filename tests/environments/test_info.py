"""The environment's own metrics, in training and evaluation, and ranking by them."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DIAL, KEY, AsAgents, Clock, Dial, small, tiny

import purejaxppo as pj
from purejaxppo import cli


class Relay(AsAgents):
    """One agent leaves after a step, and the team's result comes two steps later."""

    def __init__(self):
        super().__init__(early=Clock(9, ends_at=1), late=Clock(9, ends_at=3))

    def step(self, key, state, action, params):
        state, step = super().step(key, state, action, params)
        info = {"won": state["late"] == 3, "height": {"early": 1.0, "late": 4.0}}
        return state, step._replace(info=info)


def test_a_time_step_keeps_its_info():
    step = pj.TimeStep(1.0, 2.0, False, info={"x": 3.0})
    assert pj.TimeStep(*step) == step != pj.TimeStep(1.0, 2.0, False)
    copies = step._replace(reward=0), pickle.loads(pickle.dumps(step)), jax.jit(lambda x: x)(step)
    assert [each.info for each in copies] == [{"x": 3.0}] * 3


def test_the_last_value_and_the_sum_are_of_whole_episodes_across_rollouts():
    ppo = pj.PPO(Dial(max_steps=12), small(3))
    state, metrics = ppo.train(KEY)
    np.testing.assert_array_equal(metrics["info/time"], [np.nan, 12, 12])
    np.testing.assert_array_equal(metrics["info/time/sum"], [np.nan, 78, 78])
    assert "info/params/level" in metrics and "info/pair" not in metrics
    assert ppo.evaluate(state, KEY, episodes=2, metric="info/time/sum", max_steps=3).tolist() == [
        6,
        6,
    ]
    with pytest.raises(pj.UsageError, match="Did you mean 'info/time'"):
        ppo.evaluate(state, KEY, metric="info/tim")


def test_a_teams_result_counts_for_agents_that_left_before_it():
    metrics = pj.PPO(Relay(), small(1)).train(KEY)[1]
    assert metrics["early/info/won"] == metrics["late/info/won"] == 1
    assert (metrics["early/info/height"], metrics["late/info/height/sum"]) == (1, 12)


@pytest.mark.parametrize("info", [{"x": "text"}, [1.0], {3: 1.0}])
def test_info_that_is_no_table_of_numbers_is_refused(info):
    class Wrong(Clock):
        def step(self, key, time, action, params):
            return time, pj.TimeStep(jnp.zeros(1), 0.0, False, info=info)

    with pytest.raises(pj.UsageError, match="step's info"):
        pj.PPO(Wrong())


LEVELS = {"env_params.level": [2.0, 1.0, 3.0]}


def test_the_best_member_and_its_best_policy_go_by_rank_by():
    settings = tiny(4, seeds=1, eval_every=1, eval_episodes=4, rank_by="-info/params/level")
    run = pj.run(DIAL, sweep=LEVELS, **settings)
    assert run.summary["eval_info/params/level/sum"].tolist() == [8, 4, 12]
    assert run.summary["best_eval_info/params/level"].tolist() == [2, 1, 3]
    assert run.metrics["eval_info/time"].tolist() == [4] * 12
    assert run.policy("best").obs_stats.actor.mean == 1


def test_pbt_and_tune_go_by_rank_by(tmp_path, capsys):
    settings = tiny(4, seeds=1, eval_episodes=4, rank_by="-info/params/level")
    settings["schedule"] = {"env_params.level": f"{__file__}:level_from_extra"}
    sweep = {"extra.level": [2.0, 1.0, 3.0]}
    run = pj.run(DIAL, sweep=sweep, pbt_every=2, **settings)
    assert run.metrics[run.metrics.step == 96].pbt_parent.tolist() == [0, 1, 1]
    assert run.summary["pbt_extra.level"][2] in (pytest.approx(4), pytest.approx(1 / 4))

    flags = ["--trials=3", "--check-seeds=3", "--seeds=1", "--no-prune", "--json"]
    source = tmp_path / "search.toml"
    source.write_text((run.path / "experiment.toml").read_text().replace("pbt_every = 2", ""))
    assert not cli.main(["tune", str(source), *flags, f"--out={tmp_path}/study"])
    found = json.loads(capsys.readouterr().out)
    assert (found["best"]["settings"], found["best"]["scores"][-1]) == ({"extra.level": 1}, 1)
    assert found["check"]["eval_info/params/level"] == 1


def level_from_extra(progress, hyper):
    return hyper.extra["level"]


def test_evaluation_may_sample_its_actions():
    run = pj.run(DIAL, eval_sampled=True, **tiny(1, seeds=1, lr=0))
    assert run.summary["eval_info/right/sum"][0] == pytest.approx(2, abs=0.5)
    assert run.evaluate(seed=0).equals(run.summary)
    assert run.evaluate(greedy=True)["eval_info/right/sum"][0] in (0, 4)  # one observation


def test_evaluation_may_play_other_parameters_or_another_environment():
    settings = tiny(1, seeds=1, eval_episodes=2, randomize={"level": "10..20"})
    run = pj.run(DIAL, eval_env_params={"level": 5}, eval_max_steps=3, **settings)
    assert run.summary.eval_return[0] == 15 and run.metrics.episode_return[0] > 40
    assert run.evaluate(episodes=2).eval_return[0] == 15


def test_a_run_without_evaluation_finishes_soundly():
    run = pj.run(DIAL, **tiny(4, seeds=1, eval_episodes=0))
    assert run.summary.eval_return.isna().all() and not run.summary.diverged.any()
    assert pj.resume(run.path).compile_seconds == run.compile_seconds


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rank_by": "info/rihgt"}, "Did you mean 'info/right'"),
        ({"rank_by": "entropy"}, "use info/NAME"),
        ({"eval_env": "CartPole-v1"}, "needs the same agents and spaces"),
        ({"eval_env_params.levle": 2}, "Did you mean 'level'"),
        ({"eval_episodes": 0, "eval_every": 2}, "no effect with eval_episodes = 0"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.run(DIAL, **tiny(**settings))
