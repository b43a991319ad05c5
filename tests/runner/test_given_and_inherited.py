"""What the user gives wins over what is handed down, and a score leaves nothing out."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces as gym
from helpers import DIAL, KEY, NOISE, ROOT, Noise, final_state, small, tiny
from stored_envs import Real

import purejaxppo as pj
from purejaxppo.cli import main
from purejaxppo.experiment.plan import plan
from purejaxppo.search.tune import describe_check

REAL = "stored_envs:Real"
SAC = {"algorithm": "sac", "hidden": [16], "batch_size": 32, "buffer_size": 4096, "lr": 1e-2}
SAC |= {"learning_starts": 128, "updates_per_step": 1}


class Wider(Real):
    action_space = gym.Box(-3.0, 6.0, (2,))


class Rare(Noise):
    """Pays 3,000 for one step in 200, and 0.01 for the rest. Or it mostly gives NaN."""

    max_steps = 1
    default_params = {"nan_share": 0.0}

    def step(self, key, state, action, params):
        chance = jax.random.uniform(key)
        reward = jnp.where(chance > 0.995, 3000.0, 0.01)
        reward = jnp.where(chance < params["nan_share"], jnp.nan, reward)
        return None, pj.TimeStep(self.reset(key, params)[1], reward, False)


def test_a_member_with_episodes_of_nan_has_no_score_and_a_clipped_reward_is_logged():
    sweep = {"env_params.nan_share": [0.0, 0.2]}
    with pytest.warns(RuntimeWarning) as caught:
        run = pj.run(
            Rare(), **tiny(1, seeds=1, num_envs=64, total_steps=512), reward_clip=2.0, sweep=sweep
        )
    assert any("so it has no score" in str(each.message) for each in caught)
    assert run.summary.eval_return.isna().tolist() == [False, True]
    assert run.summary.diverged.tolist() == [False, True]

    count = round((run.metrics.episode_return[0] - 0.01) * 512 / 3000)
    scale = np.std([3000.0] * count + [0.01] * (512 - count))
    assert count > 0
    assert run.metrics.clipped_reward_share[0] == pytest.approx(1 - 2 * scale / 3000, abs=0.01)


def test_an_older_runs_score_of_some_episodes_is_none(tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/format-3/kinds/pqn/run", tmp_path / "run")
    summary = json.loads((run / "summary.json").read_text())
    summary["members"][0] |= {"eval_return": 100.0, "eval_nonfinite_share": 0.97}
    (run / "summary.json").write_text(json.dumps(summary))
    assert np.isnan(pj.load(run).summary.eval_return[0])
    with pytest.raises(pj.UsageError, match="No member"):
        pj.load(run).policy("best")


def test_tune_says_how_many_seeds_its_figure_has():
    check = {"seeds": [1, 2, 3], "diverged": 0, "eval_return": 7.0}
    summary = {"best": {"trial": 4}, "rank_by": None, "check": check}
    assert describe_check(summary) == "Trial 4 scores 7 on 3 fresh seeds."
    check |= {"diverged": 2, "eval_return": None}
    assert "no score on 3 fresh seeds, since 2 of them diverged" in describe_check(summary)


def test_what_is_given_for_evaluation_wins_over_trainings_parameters():
    sets = {"zero": {"env_options": {"level": 0.0}}, "stock": {"env_options": {"level": 1.0}}}
    sets["short"] = {"env_options": {"max_steps": 2}}
    run = pj.run(DIAL, **tiny(1, seeds=1), env_params={"level": 9.0}, eval_sets=sets)
    scores = [run.summary[f"eval_{x}return"][0] for x in ("", "zero/", "stock/", "short/")]
    assert scores == [36, 0, 4, 18]


def test_a_given_value_wins_over_a_files_other_way_to_set_it(tmp_path):
    file = tmp_path / "a.toml"
    file.write_text(
        f"env = '{DIAL}'\nenv_params.level = 9\nrandomize.count = [1, 2]\n"
        "schedule = {lr = [1, 0], clip = [0.2, 0.1]}"
    )
    given = {"lr": 0.5, "env_options.level": 0, "env_params.count": 7}
    [member] = plan(file, given).members
    assert member.config.schedule == {"clip": (0.2, 0.1)} and member.config.randomize is None
    assert member.env_params == {"count": 7}


def test_a_given_deviation_wins_over_the_runs_and_one_that_is_not_given_does_not(tmp_path):
    def log_std(source, **settings):
        run = pj.run(source, **tiny(1, seeds=1) | {"lr": 0.0} | settings)
        return run, np.exp(run.policy().params["log_std"])

    first, learned = log_std(REAL, initial_std=0.5, lr=0.1, std_warmup=0)
    assert abs(learned - 0.5).min() > 0.01
    for given in 0.9, 0.5:
        run, std = log_std(REAL, init_from=first.path, initial_std=given)
        np.testing.assert_allclose(std, given, 1e-6)
    assert plan(run.path / "experiment.toml", {}).members[0].config.given["initial_std"] == 0.5
    run, std = log_std(first.path / "experiment.toml", init_from=first.path)
    np.testing.assert_allclose(std, learned, 1e-6)
    assert "initial_std" not in (run.path / "experiment.toml").read_text()


@pytest.fixture(scope="module")
def trained_sac():
    return pj.run(REAL, **SAC, total_steps=128 * 50, initial_std=0.5)


def test_sac_keeps_its_critics_its_temperature_and_its_score(trained_sac):
    before = trained_sac.summary.eval_return[0]
    assert before > -0.5
    again = SAC | {"total_steps": 128 * 4, "init_from": trained_sac.path, "lr": 1e-3}
    run = pj.run(REAL, **again)
    assert run.summary.eval_return[0] > before - 0.3
    assert run.metrics.alpha[0] == pytest.approx(trained_sac.metrics.alpha.iloc[-1], rel=0.2)

    run = pj.run(REAL, **again | {"lr": 0.0}, initial_alpha=0.25)
    old, new = final_state(trained_sac), final_state(run)
    assert all(np.array_equal(old[n], new[n]) for n in old if ".trained.critics." in n)
    assert run.metrics.alpha[0] == pytest.approx(0.25)


def test_a_squashed_policy_starts_with_the_same_actions_within_wider_bounds(trained_sac):
    policy, sac = trained_sac.policy(), pj.SAC(Wider(), pj.Config(hidden=(16,), buffer_size=512))
    started = sac.policy(sac.init(KEY, policy=policy))
    obs = jax.vmap(Real().observe)(jnp.linspace(-0.95, 0.95, 20))
    for keys in None, jax.random.split(KEY, 20):
        old, new = (jax.vmap(each.act)(obs, None, keys)[0] for each in (policy, started))
        assert np.abs(old - new).mean() < 0.04 and np.abs(old).mean() > 0.3


def test_an_extended_runs_rate_follows_the_new_length_however_it_falls():
    for how in {"anneal_lr": True, "lr": 1e-3}, {"schedule": {"lr": [1e-3, 0]}}:
        run = pj.run(NOISE, **tiny(2, seeds=1), **how)
        rates = pj.resume(run.path, total_steps=128).metrics.lr
        assert rates[2] == pytest.approx(1e-3 * (1 / 2 if "anneal_lr" in how else 1 / 3))


def test_a_run_that_cannot_learn_is_refused():
    with pytest.raises(pj.UsageError, match="learning_starts = 1,000, but the whole run has 896"):
        pj.run(REAL, algorithm="sac", total_steps=999)
    for space in gym.Box(0.0, 0.0, (2,)), gym.Discrete(1):
        with pytest.raises(pj.UsageError, match="nothing to learn"):
            pj.PPO(Noise(action_space=space), small())


def test_flags_that_belong_elsewhere_say_where(capsys):
    assert main(["resume", "anywhere", "--lr", "1e-4"]) == 2
    assert "--init-from RUN --lr" in capsys.readouterr().err
    assert main(["tune", NOISE, "--eval-episodes", "4", "--rank-by", "info/none"]) == 2
    assert "Unknown metric in rank_by" in capsys.readouterr().err
