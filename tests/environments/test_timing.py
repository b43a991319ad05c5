"""The control period is declared or known, and otherwise left out."""

import gymnasium
import gymnax
import pytest
from gymnasium import wrappers
from gymnax.environments.classic_control import Pendulum
from gymnax.wrappers import purerl
from helpers import Dial

import purejaxppo as pj
from purejaxppo.environments.registry import adapt
from purejaxppo.environments.timing import seconds_per_step
from purejaxppo.experiment.groups import Trainers
from purejaxppo.experiment.plan import plan
from purejaxppo.runner.records import networks_record


def period(env):
    env = adapt(env)
    return seconds_per_step(env, env.default_params)


class Forwarding:
    """Repeats each action 4 times, and shows all else of its environment, with the parameters."""

    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)

    def step(self, key, state, action, params):
        for _ in range(4):
            state, result = self.env.step(key, state, action, params)
        return state, result


class Declaring(Forwarding):
    def seconds_per_step(self, params):
        return 4 * self.env.seconds_per_step(params)


class GymnaxSkip(purerl.GymnaxWrapper):
    def step(self, key, state, action, params):
        for _ in range(4):
            obs, state, *rest = self._env.step(key, state, action, params)
        return obs, state, *rest


class PendulumSkip(Pendulum):
    def step_env(self, key, state, action, params):
        for _ in range(4):
            obs, state, *rest = super().step_env(key, state, action, params)
        return obs, state, *rest


class GymnasiumSkip(gymnasium.Wrapper):
    def step(self, action):
        return [self.env.step(action) for _ in range(4)][-1]


def with_attributes(env, **attributes):
    vars(env).update(attributes)
    return env


def host_pendulum():
    return gymnasium.make("Pendulum-v1")


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: "Pendulum-v1", 0.05),
        (lambda: pj.make("CartPole-v1", tau=0.01), 0.01),
        (lambda: "MountainCar-v0", None),
        (lambda: purerl.FlattenObservationWrapper(gymnax.make("Pendulum-v1")[0]), 0.05),
        (lambda: GymnaxSkip(Pendulum()), None),
        (lambda: purerl.FlattenObservationWrapper(GymnaxSkip(Pendulum())), None),
        (lambda: with_attributes(GymnaxSkip(Pendulum()), seconds_per_step=0.2), 0.2),
        (lambda: GymnaxSkip(with_attributes(Pendulum(), seconds_per_step=0.05)), None),
        (PendulumSkip, None),
        (lambda: Forwarding(pj.make("Pendulum-v1")), None),
        (lambda: Declaring(pj.make("Pendulum-v1")), 0.2),
        (lambda: with_attributes(Dial(), dt=0.1, tau=0.1, action_repeat=2), None),
        (lambda: with_attributes(Dial(), seconds_per_step=0.1, action_repeat=2), 0.1),
        (lambda: Forwarding(with_attributes(Dial(), seconds_per_step=0.1)), None),
        (lambda: "gymnasium/Pendulum-v1", 0.05),
        (lambda: "gymnasium/CartPole-v1", 0.02),
        (lambda: wrappers.ClipAction(host_pendulum()), 0.05),
        (lambda: wrappers.MaxAndSkipObservation(host_pendulum(), 4), None),
        (lambda: wrappers.ClipAction(GymnasiumSkip(host_pendulum())), None),
        (lambda: with_attributes(GymnasiumSkip(host_pendulum()), seconds_per_step=0.2), 0.2),
        (lambda: gymnasium.vector.SyncVectorEnv([host_pendulum] * 2), 0.05),
        (lambda: gymnasium.vector.SyncVectorEnv([lambda: GymnasiumSkip(host_pendulum())]), None),
    ],
)
def test_the_period_is_right_or_absent(build, expected):
    assert period(build()) == expected


def test_the_period_follows_a_members_parameters():
    env = pj.make("Pendulum-v1")
    assert seconds_per_step(env, env.default_params.replace(dt=0.01)) == 0.01


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"sweep": {"env_params.dt": [0.01, 0.02]}}, [0.01, 0.02]),
        ({"schedule": {"env_params.dt": [0.05, 0.02]}}, [0.02]),
        ({"schedule": {"env_params.dt": lambda progress, hyper: hyper.clip / 20}}, [0.01]),
        ({"randomize": {"dt": "0.01..0.02"}}, [None]),
        ({"randomize": {"g": "9.0..11.0"}}, [0.05]),
    ],
)
def test_a_run_records_the_period_that_it_ends_with_if_that_is_one_number(settings, expected):
    [group] = Trainers().group(plan("Pendulum-v1", settings).members)
    assert networks_record(group)["seconds_per_step"] == expected


@pytest.mark.parametrize("declared", [0, -1.0, float("nan"), "0.1", True, [0.1, 0.2]])
def test_a_period_that_is_no_positive_number_is_refused(declared):
    with pytest.raises(pj.UsageError, match=r"Dial\.seconds_per_step must be a positive number"):
        period(with_attributes(Dial(), seconds_per_step=declared))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "seconds"), [("brax/inverted_pendulum", 0.02), ("playground/CartpoleBalance", 0.01)]
)
def test_physics_is_known_only_behind_the_librarys_own_wrappers(name, seconds):
    stock = pj.make(name)
    from brax.envs import Wrapper
    from brax.envs.wrappers.training import EpisodeWrapper

    class Skip(Wrapper):
        def step(self, state, action):
            return self.env.step(self.env.step(state, action), action)

    task = stock.unwrapped
    for env, expected in [
        (task, seconds),
        (EpisodeWrapper(task, 100, 3), 3 * seconds),
        (Skip(task), None),
        (EpisodeWrapper(Skip(task), 100, 3), None),
        (EpisodeWrapper(with_attributes(Skip(task), seconds_per_step=0.5), 100, 3), 1.5),
    ]:
        stock.unwrapped = env  # to adapt each would trace its physics again
        assert period(stock) == pytest.approx(expected)
