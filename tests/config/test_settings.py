import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from helpers import SETTINGS

import purejaxppo as pj


def test_config_is_frozen_and_hashable():
    def build():
        return pj.Config(hidden=[8, 8], policies={"a": {"hidden": [4], "lr": 1}}, total_steps=1e7)

    assert build() == build()
    assert len({build(), build()}) == 1
    assert repr(build().total_steps) == "10000000"
    with pytest.raises(AttributeError):
        build().epochs = 1
    with pytest.raises(TypeError, match="read-only"):
        build().policies["b"] = {}


def test_hyper_is_a_pytree_of_numbers():
    doubled = jax.tree.map(lambda x: 2 * x, pj.Hyper(lr=1, policies={"a": {"clip": 0.25}}))
    assert (doubled.lr, doubled.policies) == (2, {"a": {"clip": 0.5}})


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        (pj.Config, {"num_env": 4}, "Did you mean 'num_envs'"),
        (pj.Config, {"lr": 1}, "lr belongs in Hyper"),
        (pj.Config, {"num_envs": 2.5}, "num_envs = 2.5 is not valid: use a whole number"),
        (pj.Config, {"epochs": True}, "epochs = True"),
        (pj.Config, {"total_steps": float("inf")}, "total_steps = inf"),
        (pj.Config, {"total_steps": 100}, "less than one rollout"),
        (pj.Config, {"hidden": [64, 0]}, "use widths of 1 to"),
        (pj.Config, {"activation": "Relu"}, "Did you mean 'relu'"),
        (pj.Config, {"anneal_lr": "no"}, "true or false"),
        (pj.Config, {"optimizer": optax.adam(1.0)}, "function of the learning rate"),
        (pj.Hyper, {"gamma": 99}, "gamma = 99 is not valid: use a number from 0 to 1"),
        (pj.Hyper, {"lr": float("nan")}, "lr = nan"),
        (pj.Hyper, {"lr": "fast"}, "lr = 'fast'"),
        (pj.Hyper, {"clip": np.array([0.1, -0.1])}, "clip"),
        (pj.Hyper, {"learning_rate": 1}, "Did you mean 'lr'"),
    ],
)
def test_a_bad_setting_names_itself_its_value_and_the_fix(kind, given, message):
    with pytest.raises(pj.UsageError, match=message):
        kind(**given)


def test_every_default_passes_its_own_check():
    for name, field in SETTINGS.items():
        default = field.default
        assert field.parse(name, default) == default


def test_importing_starts_no_backend_and_changes_no_setting():
    script = """
import os, jax
before = dict(jax.config.values), dict(os.environ)
import purejaxppo as pj
[getattr(pj, name) for name in pj.__all__], pj.Config(), pj.Hyper()
assert all(jax.config.values[name] == value for name, value in before[0].items())
assert dict(os.environ) == before[1]
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
print(jax.device_count())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "3"


@pytest.mark.parametrize(("algorithm", "given"), [("ppo", {}), ("sac", {"tau": 0.5})])
def test_a_hyper_shows_the_defaults_that_it_would_train_with(algorithm, given):
    hyper = pj.Hyper(**given)
    for name, value in vars(hyper.completed(algorithm)).items():
        assert getattr(hyper, name) == value
    assert not hasattr(hyper, "no_such_name")
