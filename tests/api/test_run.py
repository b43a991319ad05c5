import flax.linen as nn
import jax
import numpy as np
import pytest
from helpers import Clock, Noise, assert_same, small

import purejaxppo as pj
from purejaxppo.experiment.groups import Trainers
from purejaxppo.experiment.plan import plan


@pytest.fixture(scope="module")
def run():
    sweep = {"lr": [0.0, 0.01], "hidden": [[4], [4, 4]]}
    return pj.run(pj.PPO(Noise(), small(3)), seeds=2, seed=5, sweep=sweep)


def test_the_tables_are_tidy(run):
    columns = ["member", "seed", "lr", "hidden", "steps", "eval_return", "diverged"]
    assert list(run.summary) == columns
    assert run.summary.member.tolist() == list(range(8))
    assert run.summary.seed.tolist() == [5, 6] * 4
    assert run.summary.hidden.tolist() == ["[4]", "[4]", "[4, 4]", "[4, 4]"] * 2
    assert list(run.metrics)[:5] == ["member", "seed", "step", "lr", "hidden"]
    last = run.metrics.query("member == 7")
    assert last.step.tolist() == [32, 64, 96]
    assert last.lr.tolist() == [0.01] * 3
    np.testing.assert_allclose(last.current_lr, [0.01, 0.02 / 3, 0.01 / 3], rtol=1e-6)


def test_a_member_is_the_plain_train_call_with_its_seed(run):
    ppo = pj.PPO(Noise(), small(3, hidden=(4,)))
    state, metrics = ppo.train(jax.random.key(6), pj.Hyper(lr=0.01))
    assert_same(run.policy(member=5), ppo.policy(state), 1e-4)
    np.testing.assert_allclose(run.metrics.query("member == 5").entropy, metrics["entropy"], 1e-5)
    assert run.policy(5).act(np.full(3, 100.0))[0] == ppo.policy(state).act(np.full(3, 100.0))[0]
    with pytest.raises(pj.UsageError, match="member = 8"):
        run.policy(8)


def test_environment_parameters_can_be_set_and_swept():
    env = Clock(max_steps=4, reward=1)  # a default written as a whole number
    sweep = {"env_params.reward": [2, 0.25]}
    run = pj.run(pj.PPO(env, small()), env_params={"ends_at": 3}, sweep=sweep)
    assert run.summary.eval_return.tolist() == [6, 0.75]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sweep": {"minibatches": [2, 5]}}, "minibatches = 5"),
        ({"sweep": {"gamma": [0.9, 1.1]}}, "gamma = 1.1"),
        ({"sweep": {"objective": ["clip", lambda terms, hyper: 0.0]}}, "one for each sample"),
        ({"sweep": {"lr": [1]}, "lr": 2}, "both set and swept"),
        ({"env_params": {"rewrd": 1}}, "Did you mean 'reward'"),
        ({"env_params": {"reward": "high"}}, "env_params.reward = 'high'"),
        ({"env_options": {"size": 1}}, "already built"),
        ({"lr": np.ones(2)}, "a sweep for several"),
        ({"sweep": {"kl_coef": [1, 2]}}, "kl_coef would change nothing"),
        ({"sweep": {"lr": [1, 2]}, "policies": {"agent": {"lr": 1}}}, "lr would change nothing"),
        ({"gama": 0.9}, "Did you mean 'gamma'"),
    ],
)
def test_a_mistake_anywhere_stops_the_run_before_it_compiles(changes, message, compilations):
    with pytest.raises(pj.UsageError, match=message):
        pj.run(pj.PPO(Clock(), small()), **changes)
    assert not compilations


def test_unhashable_modules_can_be_swept_and_get_labels_of_their_own():
    networks = [nn.Sequential([nn.Dense(width)]) for width in (2, 3)]
    members = plan(Noise(), {"seeds": 2, "sweep": {"network": networks}}).members
    assert [len(group.members) for group in Trainers().group(members)] == [2, 2]
    assert [member.swept["network"] for member in members[::2]] == [
        "Sequential #0",
        "Sequential #1",
    ]


def test_progress_shows_return_speed_and_time_left(capsys):
    pj.run(pj.PPO(Clock(max_steps=4), small()), progress=True)
    printed = capsys.readouterr()
    assert not printed.out
    assert all(word in printed.err for word in ("100%", "return 4,", "steps/s", "00:00 left"))
