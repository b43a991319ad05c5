"""Input as people really give it trains, or gets a message that names the cause."""

import subprocess

import jax
import pytest
import yaml
from gymnasium.spaces import Box
from helpers import KEY, NOISE, ROOT, Noise, assert_same, small, tiny

import purejaxppo as pj
from purejaxppo.analysis.baselines import read_baselines
from purejaxppo.experiment.plan import plan

YAML = """
env: CartPole-v1
total_steps: 1e6
lr: 3e-4
memory: null
anneal_lr: no
env_params: {tau: 1e-2}
schedule:
  entropy_coef: [1e-2, 0]
sweep:
  kl_target: [1e-3, 0.01]
"""


def test_yaml_means_the_same_as_a_file_and_as_pyyaml_reads_it(tmp_path):
    (tmp_path / "run.yaml").write_text(YAML)
    loaded = yaml.safe_load(YAML)
    assert loaded["lr"] == "3e-4"
    for experiment in plan(tmp_path / "run.yaml", {}), plan(loaded.pop("env"), loaded):
        first, second = experiment.members
        assert (first.hyper.lr, first.config.total_steps) == (3e-4, 1_000_000)
        assert (first.config.schedule["entropy_coef"], first.config.anneal_lr) == ((0.01, 0), False)
        assert [first.swept, second.swept] == [{"kl_target": 0.001}, {"kl_target": 0.01}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1e-3\nlr: 1e-2", "sets lr twice"),
        ("env: a\n\tlr: 1", "isn't valid YAML.*line 2"),
        ("- lr", "settings by name"),
        ("env: !!python/object/apply:os.getcwd []", "isn't valid YAML"),
    ],
)
def test_a_wrong_yaml_file_is_explained(text, message, tmp_path):
    (tmp_path / "run.yml").write_text(text)
    with pytest.raises(pj.UsageError, match=message):
        plan(tmp_path / "run.yml", {})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy_kwargs": {"net_arch": [8]}}, "net_arch is hidden"),
        ({"batch_size": 64}, "Set minibatches"),
        ({"lr": lambda progress: progress}, "give schedule.lr"),
        (
            {"memory": "transformer", "window": 10**6, "rollout_steps": 10**6, "total_steps": 4e6},
            "Set window",
        ),
        ({"reset_pool": 1e9}, "Lower reset_pool"),
        ({"eval_episodes": 1e9}, "Lower eval_episodes"),
    ],
)
def test_these_are_refused_by_name_before_compiling(settings, message, monkeypatch):
    monkeypatch.setattr("purejaxppo.runner.programs.Programs.compile", None)
    with pytest.raises(pj.UsageError, match=message):
        pj.run(NOISE, **tiny(max_memory_gb=12) | settings)


@pytest.mark.parametrize("name", ["reset_pool", "opponent_pool", "epochs"])
def test_a_range_of_any_count_draws_whole_numbers(name):
    members = plan("CartPole-v1", {"sweep": {name: "16..256"}, "samples": 4}).members
    assert all(type(member.swept[name]) is int for member in members)


def test_a2c_takes_one_step_on_each_rollout_unless_told_otherwise():
    def steps(config):
        return config.epochs, config.minibatches

    assert (
        steps(pj.Config(objective="a2c")) == steps(pj.Config().replace(objective="a2c")) == (1, 1)
    )
    assert steps(pj.Config(objective="a2c", epochs=4)) == (4, 1)
    sizes = {"num_envs": 16, "rollout_steps": 64, "hidden": [8], "eval_episodes": 0}
    run = pj.run(NOISE, sweep={"objective": ["clip", "a2c"]}, total_steps=1024, **sizes)
    members = plan(run.path / "experiment.toml", {}).members
    assert [steps(x.config) for x in members] == [steps(pj.Config()), (1, 1)]
    assert pj.resume(run.path, total_steps=2048).summary.steps.tolist() == [2048] * 2


def test_policies_of_equal_trainers_are_alike_as_pytrees_and_others_are_not():
    def policy(key, env=None, **settings):
        ppo = pj.PPO(env or Noise(), small(**settings))
        return ppo.policy(ppo.init(key))

    first, second = policy(KEY), policy(jax.random.key(1))
    added = jax.tree.map(lambda a, b: a + b, first, second)
    assert_same(added.params, jax.tree.map(lambda a, b: a + b, first.params, second.params))
    assert jax.tree.structure(first) != jax.tree.structure(policy(KEY, activation="relu"))
    boxes = (Noise(action_space=Box(0, x, (1,))) for x in (1e-9, 2e-9))
    assert len({jax.tree.structure(policy(KEY, env)) for env in boxes}) == 2


@pytest.mark.parametrize(
    "line",
    [
        "Road;10,5;1250,25",
        "Road;10,5;1.250,25",
        "Road;10.5;1 250,25",
        'Road,10.5,"1,250.25"',
        "Road\t10,5\t1250,25",
    ],
)
def test_baselines_from_a_spreadsheet_in_any_language(line, tmp_path):
    (tmp_path / "baselines.csv").write_text(f"task{line[4]}low{line[4]}high\n{line}\n")
    assert read_baselines(tmp_path / "baselines.csv") == {"Road": (10.5, 1250.25)}


def test_make_builds_again_a_venv_that_was_left_without_pip(tmp_path):
    for name in "Makefile", "pyproject.toml", "requirements.txt":
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").touch()
    planned = subprocess.check_output(
        ["make", "-n", "train", "PYTHON=python3"], cwd=tmp_path, text=True
    )
    assert '"python3" -m venv .venv' in planned


def test_slurms_share_of_the_memory_is_the_limit(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    with pytest.raises(pj.UsageError, match=r"limit is 0\.052 GB"):
        pj.run(NOISE, **tiny(num_envs=10**6, total_steps=8e6))
