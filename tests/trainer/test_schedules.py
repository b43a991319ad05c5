"""Schedules, curricula and domain randomisation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import DIAL, KEY, AsAgents, Dial, rewrite_checkpoint, rollout_of, small, tiny, without
from scipy import stats

import purejaxppo as pj
from purejaxppo.extensions import Curriculum


def reads_extra(terms, hyper):
    return 0 * terms.ratio + hyper.extra["x"]


def test_scheduled_values_are_the_ones_used_and_logged():
    schedule = {"lr": [4e-3, 2e-3], "extra.x": lambda p: p**2}
    schedule["env_params"] = {"level": [0, 4, 2], "count": [0, 3]}
    ppo = pj.PPO(Dial(), small(5, schedule=schedule, objective=reads_extra))
    state, metrics = ppo.train(KEY)
    for name, used, expected in [
        ("lr", "lr", [4e-3, 3.5e-3, 3e-3, 2.5e-3, 2e-3]),  # and not annealed as well
        ("extra.x", "policy_loss", np.linspace(0, 1, 5) ** 2),
        ("env_params.level", "info/params/level", [0, 2, 4, 3, 2]),
        ("env_params.count", "info/params/count", [0, 1, 2, 2, 3]),
    ]:
        np.testing.assert_allclose(
            [metrics[f"schedule/{name}"], metrics[used]], [expected] * 2, 1e-5
        )
    assert state.env_params["level"] == 1
    assert ppo.evaluate(state, KEY, episodes=1) == 4 * 2  # at the schedule's end


def test_each_policy_has_its_own_schedule_and_extra_under_vmap():
    config = small(
        objective=reads_extra,
        schedule={"policies.b.lr": lambda progress, hyper: hyper.lr * (1 + progress)},
        policies={"b": {"extra": {"x": 7}}},
    )
    ppo = pj.PPO(AsAgents(a=Dial(), b=Dial()), config)
    metrics = jax.vmap(lambda x: ppo.train(KEY, pj.Hyper(lr=x, extra={"x": x}))[1])(
        jnp.array([0.1, 0.2])
    )
    np.testing.assert_allclose(metrics["a/lr"], [[0.1, 0.05], [0.2, 0.1]], 1e-6)
    np.testing.assert_allclose(metrics["b/lr"], [[0.1, 0.2], [0.2, 0.4]], 1e-6)
    np.testing.assert_allclose(metrics["a/policy_loss"][:, 0], [0.1, 0.2], 1e-6)
    np.testing.assert_allclose(metrics["b/policy_loss"], 7, 1e-6)


def test_a_curriculum_rises_until_the_score_falls_short():
    ppo = pj.PPO(Dial(level=0.0), small(6, extensions=[Curriculum("level", start=4)]))
    hyper = pj.Hyper(extra={"curriculum_threshold": 10, "curriculum_step": 0.25})
    state, metrics = ppo.train(KEY, hyper)
    assert metrics["episode_return"].tolist() == [16, 12, 8, 12, 8, 12]
    assert metrics["curriculum/level/level"].tolist() == [0, 0.25, 0.5, 0.25, 0.5, 0.25]
    assert ppo.evaluate(state, KEY, episodes=1) == 0


@pytest.mark.parametrize(
    ("randomize", "law"),
    [
        ({"level": "2..6"}, stats.uniform(2, 4)),
        ({"level": "log:0.1..10"}, stats.loguniform(0.1, 10)),
        (lambda key, p: p | {"level": p["level"] + jax.random.normal(key)}, stats.norm(1)),
    ],
)
def test_each_episode_of_each_environment_draws_its_own_parameters(randomize, law):
    rollout = rollout_of(pj.PPO(Dial(), small(num_envs=256, randomize=randomize)))
    levels = rollout.reward.reshape(2, 4, -1)  # episodes, steps, environments
    np.testing.assert_allclose(levels, np.broadcast_to(levels[:, :1], levels.shape), atol=1e-6)
    np.testing.assert_allclose(
        rollout.obs[::4, :, 0], levels[:, 0], atol=1e-6
    )  # `reset` had them too
    assert len(np.unique(levels[:, 0])) > 500
    assert stats.kstest(levels[:, 0].ravel(), law.cdf).statistic < 0.1


def test_lists_and_whole_ranges_reach_every_value_and_given_parameters_are_not_drawn():
    ppo = pj.PPO(Dial(), small(randomize={"level": [5, 7], "count": "int:1..3"}))
    state = ppo.init(KEY)
    assert set(ppo.evaluate(state, KEY).tolist()) == {20, 28}
    assert set(ppo.evaluate(state, KEY, metric="info/params/count").tolist()) == {1, 2, 3}
    assert set(ppo.evaluate(state, KEY, env_params={"level": 2.0, "count": 1}).tolist()) == {8}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"schedule": {"entropy_cof": [1, 0]}}, "Did you mean 'entropy_coef'"),
        ({"schedule": {"env_params.levl": [1, 0]}}, "Did you mean 'env_params.level'"),
        ({"schedule": {"gamma": [0.9, 1.5]}}, "schedule.gamma = 1.5 is not valid"),
        ({"schedule": {"lr": 0.1}}, "a list of numbers"),
        ({"schedule": {"lr": lambda p: 1 if p < 0.5 else 0}}, "schedule of lr failed, at .*py:"),
        (
            {"schedule": {"lr": lambda p: jnp.ones(2)}},
            r"schedule of lr gives values of shape \(2,\)",
        ),
        ({"schedule": {"extra.y": [1, 0]}}, "Nothing reads extra.y"),
        ({"schedule": {"clip": [1, 2]}, "sweep": {"clip": [1, 2]}}, "would change nothing"),
        ({"randomize": {"levl": "1..2"}}, "Did you mean 'level'"),
        ({"randomize": {"level": "2..1"}}, "the lower end first"),
        ({"randomize": lambda key, params: params["level"]}, "must return parameters like"),
        ({"randomize": lambda params: params}, "randomize = <lambda> failed"),
        ({"randomize": {"level": [1, 2]}, "sweep": {"env_params.level": [1, 2]}}, "change nothing"),
        ({"env": "CartPole-v1", "randomize": {"max_steps_in_episode": [5, 9]}}, "the time limit"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.run(DIAL, **tiny(**settings))


def test_a_curriculum_with_two_policies_is_applied_as_it_is_logged():
    curriculum = {"name": "curriculum", "param": "a.level", "start": 0}
    ppo = pj.PPO(AsAgents(a=Dial(), b=Dial()), small(4, extensions=[curriculum]))
    # Alone, b would climb twice as fast.
    hyper = pj.Hyper(extra={"curriculum_threshold": -1, "curriculum_step": 0.25})
    _, metrics = ppo.train(KEY, hyper.replace(policies={"b": {"extra": {"curriculum_step": 0.5}}}))
    for name in "a/info/params/level", "a/curriculum/a.level/level", "b/curriculum/a.level/level":
        assert metrics[name].tolist() == [0, 0.25, 0.5, 0.75], name


@pytest.mark.parametrize("stored_progress", [True, False])
def test_a_schedule_never_goes_back_when_a_run_is_extended(stored_progress):
    run = pj.run(DIAL, schedule={"env_params.level": [0, 1, 1]}, **tiny(5))
    if not stored_progress:
        rewrite_checkpoint(run.path, without("state.progress"))
    levels = pj.resume(run.path, total_steps=50 * 32).metrics["info/params/level"]
    assert levels.tolist() == ([0, 0.5] + [1] * 48) * 3


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (lambda progress_remaining: 3e-4 * progress_remaining, "remains"),
        (lambda f: 3e-4 * f, "remains"),
        (optax.warmup_cosine_decay_schedule(0.0, 1e-3, 1000, 100_000), "count steps"),
        (optax.linear_schedule(1e-3, 0, 5000), "count steps"),
        (lambda t: optax.cosine_decay_schedule(1e-3, 5000)(t), "count steps"),
    ],
)
def test_another_librarys_form_of_schedule_is_shown_ours(line, cause):
    with pytest.raises(pj.UsageError, match=f"{cause}.*lambda progress:"):
        pj.PPO(Dial(), small(schedule={"lr": line}))


RAMP = {"env_params.level": [1, 20]}
CURRICULUM = {"extensions": [{"name": "curriculum", "param": "level", "start": 0}]}


@pytest.mark.parametrize(
    "settings",
    [
        {"schedule": RAMP, "randomize": {"level": "1..2"}},
        {"schedule": RAMP, "randomize": lambda key, x: x | {"level": jax.random.uniform(key)}},
        {"env_params": {"level": 20}, "randomize": {"level": "1..2"}},
        {"schedule": RAMP, **CURRICULUM},
        {"randomize": {"level": "1..2"}, **CURRICULUM},
    ],
)
def test_two_writers_of_one_parameter_are_refused(settings):
    with pytest.raises(pj.UsageError, match=r"env_params\.level"):
        pj.run(DIAL, **tiny(2), **settings)


def test_a_randomiser_that_scales_a_scheduled_parameter_has_both_effects():
    config = small(schedule=RAMP, randomize=lambda key, x: x | {"level": 2 * x["level"]})
    assert pj.PPO(Dial(), config).train(KEY)[1]["info/params/level"].tolist() == [2, 40]


def test_a_stored_run_with_two_writers_still_resumes(monkeypatch):
    with monkeypatch.context() as as_released:
        as_released.setattr("purejaxppo.trainer.trainer.Trainer.refuse", lambda self, fault: None)
        run = pj.run(DIAL, schedule=RAMP, randomize={"level": "1..2"}, **tiny(2, seeds=1))
    assert pj.resume(run.path, total_steps=96).summary.steps.tolist() == [96]
    assert pj.load(run.path).policy().act([1.0])[0] in (0, 1)


def test_a_policy_with_its_own_rate_is_annealed_beside_a_schedule():
    config = small(4, schedule={"lr": [0.3, 0]}, policies={"b": {"lr": 0.4}})
    _, metrics = pj.PPO(AsAgents(a=Dial(), b=Dial()), config).train(KEY)
    np.testing.assert_allclose(metrics["a/lr"], [0.3, 0.2, 0.1, 0], atol=1e-7)
    np.testing.assert_allclose(metrics["b/lr"], [0.4, 0.3, 0.2, 0.1], atol=1e-7)


def test_stepping_past_the_end_of_annealing_is_refused():
    ppo = pj.PPO(Dial(), small(1))
    state, _ = ppo.step(ppo.init(KEY))
    with pytest.raises(pj.UsageError, match="annealed to 0"):
        ppo.step(state)
    assert pj.PPO(Dial(), small(1, anneal_lr=False)).step(state)[0].iteration == 2
