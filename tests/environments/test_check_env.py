import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from helpers import ROOT, AsAgents, Noise

import purejaxppo as pj


class Faulty:
    observation_space = Dict(
        arm=Tuple([Discrete(3), Box(-1.0, 1.0, (2,))]), action_mask=MultiBinary(2)
    )
    action_space = Discrete(2)
    max_steps = 9
    default_params = None

    def __init__(self, **faults):
        self.faults = faults

    def value(self, name, time, usual):
        return self.faults[name](time) if name in self.faults else usual

    def reset(self, key, params):
        return 0, {"arm": (0, jnp.zeros(2)), "action_mask": jnp.ones(2, bool)}

    def step(self, key, time, action, params):
        time += 1
        obs = {
            "arm": (self.value("gear", time, 2), self.value("angles", time, jnp.ones(2))),
            "action_mask": self.value("mask", time, jnp.ones(2, bool)),
        }
        outcome = pj.TimeStep(self.value("obs", time, obs), self.value("reward", time, 1), False)
        return self.value("state", time, time), self.value("outcome", time, outcome)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            {"angles": lambda t: jnp.ones(3)},
            r"obs\.arm\.1 has shape \(3,\), but its space has \(2,\)",
        ),
        ({"gear": lambda t: 1.5}, r"obs\.arm\.0 has dtype float32"),
        ({"obs": lambda t: {"leg": t}}, r"keys \['leg'\]"),
        ({"reward": lambda t: jnp.ones(2)}, r"reward has shape \(2,\)"),
        ({"state": lambda t: jnp.ones(2)}, r"shape \(\) after reset, but \(2,\) after step"),
        ({"state": lambda t: "text"}, "state has type str"),
        ({"outcome": lambda t: (t, t, t)}, "pj.TimeStep"),
        (
            {"reward": lambda t: 1 if t > 3 else 0},
            "jitted, at .*test_check_env.py:\\d+: .* if t > 3",
        ),
        ({"reward": lambda t: jnp.zeros(t).sum()}, "can't be jitted"),
        ({"reward": lambda t: np.sin(t)}, "can't be jitted"),
    ],
)
@pytest.mark.parametrize("entry", [pj.check_env, pj.PPO])
def test_a_wrong_form_is_named_before_anything_compiles(entry, fault, message, compilations):
    with pytest.raises(pj.UsageError, match=message):
        entry(Faulty(**fault))
    assert not compilations


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            {"gear": lambda t: t},
            r"obs\.arm\.0 is 3, but must be .* 0 to 2 \(first seen at step 3\)",
        ),
        ({"angles": lambda t: jnp.array([0, t / 4])}, r"obs\.arm\.1 is 1\.25 at index \[1\]"),
        ({"reward": lambda t: 1 / (t - 4)}, r"reward is not finite \(first seen at step 4\)"),
        ({"mask": lambda t: jnp.full(2, t < 2)}, r"action_mask allows no action"),
    ],
)
def test_a_wrong_value_is_named_with_its_step(fault, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.check_env(Faulty(**fault), steps=20)


def test_a_pixel_out_of_range_is_seen_before_it_wraps_round():
    class TooBright(Noise):
        def reset(self, key, params):
            return None, jnp.array([0, 300])

    with pytest.raises(pj.UsageError, match=r"obs is 300 at index \[1\]"):
        pj.check_env(TooBright(Box(0, 255, (2,), np.uint8)), steps=1)


def test_every_faulty_leaf_is_listed_with_its_agent():
    env = AsAgents(good=Faulty(), bad=Faulty(gear=lambda t: 7, reward=lambda t: jnp.nan))
    with pytest.raises(pj.UsageError) as caught:
        pj.check_env(env, steps=3)
    lines = str(caught.value).splitlines()
    assert [line.split()[0] for line in lines] == ["obs.bad.arm.0", "reward.bad"]


@pytest.mark.parametrize(
    "env",
    [
        *(f"{ROOT}/envs/{name}" for name in (
            "corridor.py:Corridor", "masked_choice.py:MaskedChoice", "probe_action.py:ActionProbe",
            "probe_time_limit.py:TimeLimitProbe", "probe_value.py:ValueProbe",
            "referential_game.py:ReferentialGame",
        )),
        "CartPole-v1",
        "gymnasium/Pendulum-v1",
    ],
)  # fmt: skip
def test_sound_environments_pass(env):
    assert pj.check_env(env, steps=45) is None


@pytest.mark.parametrize(("env", "message"), [(object(), "not an environment"), (Noise, "class")])
def test_something_else_is_refused(env, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.PPO(env)
