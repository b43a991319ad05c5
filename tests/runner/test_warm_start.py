"""Weights mean something only with their spaces and normalisers."""

import json
import shutil

import numpy as np
import pytest
from gymnasium.spaces import Box, MultiDiscrete, Tuple
from helpers import KEY, PLAIN_PPO, ROOT, Noise, tiny
from store_runs import COMMON, KINDS, answers

import purejaxppo as pj

OBS = np.array([3, 4], np.int32)
SETTINGS = tiny(2, seeds=1, normalize_obs=False)


def task(low=-1.0, high=1.0, largest=10, start=0):
    actions = Tuple([MultiDiscrete([2, 3], start=[start, 0]), Box(low, high, (2,))])
    return Noise(Box(0, largest, (2,), np.int32), actions)


@pytest.fixture(scope="module")
def source():
    return pj.run(task(), **SETTINGS, initial_std=0.01, lr=0.01)


def test_actions_and_values_carry_over_to_other_bounds_and_raw_rewards(source):
    changes = {"normalize_reward": False, "lr": 0, "init_from": source.path}
    old, new = source.policy(), pj.run(task(-2.0, 6.0), **SETTINGS, **changes).policy()
    assert old.return_stats.std > 1.5
    for key in (None, KEY):
        for was, now in zip(old.act(OBS, key=key)[0], new.act(OBS, key=key)[0], strict=True):
            np.testing.assert_allclose(now, was, atol=1e-5)
    assert new.value(OBS) == pytest.approx(float(old.value(OBS)), rel=1e-4)


@pytest.mark.parametrize(
    ("env", "message"), [(task(largest=20), "obs .* 10.* 20"), (task(start=1), "action.0 ")]
)
def test_a_space_that_changes_the_weights_meaning_is_refused(source, env, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.run(env, **SETTINGS, init_from=source.path)
    with pytest.raises(pj.UsageError, match=message):
        pj.load(source.path, env=env).evaluate()
    with pytest.raises(pj.UsageError, match=message):
        pj.resume(source.path, env=env)


def test_a_run_of_format_1_lends_its_weights_with_their_scaling():
    stored = ROOT / "tests/stored/format-1/kinds/whole_numbers"
    expected = json.loads((stored / "expected.json").read_text())
    settings = PLAIN_PPO | COMMON | KINDS["whole_numbers"][1]
    settings |= {"frozen": True, "init_from": stored / "run"}
    with pytest.warns(RuntimeWarning, match="doesn't record its spaces"):
        run = pj.run(expected["env"], **settings)
    for name, found in answers(run, expected["env"]).items():
        np.testing.assert_allclose(found, expected["answers"][name], 1e-4, 1e-5)


def test_format_1_has_its_bounds_from_a_built_in_environment(tmp_path):
    old = pj.load(shutil.copytree(ROOT / "tests/stored/format-1/brackets", tmp_path / "old"))
    settings = tiny(1, seeds=1, frozen=True, env_options={"max_torque": 8.0}, init_from=old.path)
    new, obs = pj.run("Pendulum-v1", **settings), np.float32([0.6, 0.8, 1])
    assert new.policy().act(obs)[0] == pytest.approx(np.asarray(old.policy().act(obs)[0]), rel=1e-4)
