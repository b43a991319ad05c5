import numpy as np
import pytest
from helpers import ROOT

import purejaxppo as pj
from purejaxppo.config.references import resolve
from purejaxppo.experiment.plan import plan as plan_experiment
from purejaxppo.experiment.presets import PRESETS

FILE = """# Größe
env = "CartPole-v1"
seeds = 2
total_steps = 1e7
lr = 1
hidden = [32, 32]

[sweep]
clip = [0.1, 0.2]
policies.agent.gamma = [0.5, 0.9]

[policies.agent]
epochs = 2
"""


def plan(tmp_path, content, **changes):
    path = tmp_path / "my experiment.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return plan_experiment(path, changes).members


def test_a_file_expands_to_a_grid_with_seeds_varying_fastest(tmp_path):
    members = plan(tmp_path, FILE)
    found = [(m.index, m.hyper.clip, m.hyper.policies["agent"]["gamma"], m.seed) for m in members]
    assert found[:5] == [
        (0, 0.1, 0.5, 0), (1, 0.1, 0.5, 1), (2, 0.1, 0.9, 0), (3, 0.1, 0.9, 1), (4, 0.2, 0.5, 0),
    ]  # fmt: skip
    expected = pj.Config(total_steps=10**7, hidden=(32, 32), policies={"agent": {"epochs": 2}})
    assert {m.config for m in members} == {expected}
    assert members[0].hyper.lr == 1


def test_a_file_saved_on_windows_means_the_same(tmp_path):
    windows = FILE.replace("\n", "\r\n").encode("utf-8-sig")
    assert plan(tmp_path, windows) == plan(tmp_path, FILE)


def test_changes_win_over_the_file_and_keep_the_rest(tmp_path):
    changes = {"clip": 0.3, "seed": 7, "policies": {"agent": {"gamma": 0.1}}}
    members = plan(tmp_path, FILE, **changes, sweep={"lr": np.array([0.5, 0.25])})
    assert [(m.seed, m.hyper.lr) for m in members] == [(7, 0.5), (8, 0.5), (7, 0.25), (8, 0.25)]
    assert {(m.hyper.clip, m.hyper.policies["agent"]["gamma"]) for m in members} == {(0.3, 0.1)}
    assert members[0].config.policies == {"agent": {"epochs": 2}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FILE.encode("utf-16"), "isn't UTF-8"),
        (FILE.encode("cp1252"), "isn't UTF-8"),
        (FILE.replace('"', "”"), r"line 2.*straight quotes"),
        (FILE.replace("lr = ", "lr =\xa0"), r"lr =\\xa01"),
        (FILE.replace("seeds = 2", 'seeds = "2"'), "without quotes"),
        ("", "No environment"),
        ("env = 3", "env = 3"),
        (FILE.replace("hidden", "hiden"), "Did you mean 'hidden'"),
        (FILE.replace("0.1, 0.2", "0.1, -0.2"), "clip = -0.2"),
        (FILE.replace("0.1, 0.2", "0.1, 0.1"), "more than once"),
        (FILE.replace("0.1, 0.2", ""), "at least one value"),
        (FILE.replace("[0.1, 0.2]", "0.1"), "a list of values"),
        (FILE.replace("clip =", "seed ="), "Seeds aren't swept"),
        (FILE.replace("clip =", "lr.x ="), "lr is one value"),
        (FILE.replace("seeds = 2", "seeds = 0"), "seeds = 0"),
        (FILE.replace("seeds = 2", "seed = -1"), "seed = -1"),
        (FILE.replace("seeds = 2", "seeds = [1, 2]\nseed = 4"), "no effect"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "file",
)
def test_a_bad_file_names_the_cause(tmp_path, content, message):
    with pytest.raises(pj.UsageError, match=message):
        plan(tmp_path, content)


def test_code_is_found_beside_the_file_from_any_directory(tmp_path):
    (tmp_path / "nets.py").write_text("from flax.linen import Dense as Mine\n")
    content = 'env = "CartPole-v1"\nnetwork = "nets.py:Mine"\nnetwork_options = {features = 3}'
    [member] = plan(tmp_path, content)
    assert "parameters: 42" in pj.PPO(member.env, member.config).describe()


def test_the_preset_whose_robot_needs_a_download_names_real_things_and_builds_a_network():
    from mujoco_playground import registry

    [member] = plan_experiment("go1_joystick", {}).members
    task = member.env.removeprefix("playground/")
    assert resolve(member.config.randomize) is registry.get_domain_randomizer(task)
    assert pj.PPO("Pendulum-v1", member.config.replace(randomize=None)).describe()


@pytest.mark.parametrize(
    "source",
    [*sorted(PRESETS.keys() - {"go1_joystick"}), *sorted(ROOT.glob("experiments/examples/*.toml"))],
    ids=str,
)
def test_every_shipped_file_builds_a_trainer(source):
    member = plan_experiment(source, {}).members[-1]
    assert pj.Trainer(pj.make(member.env, **member.env_options), member.config).describe()
