import json
import os
import pty
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from helpers import ROOT, SETTINGS, command, without_xla_flags

from purejaxppo import cli
from purejaxppo.cli import commands, flags
from purejaxppo.experiment.presets import PRESETS
from purejaxppo.runner import compilation_cache, machine

TINY = ["envs/corridor.py:Corridor", "--total-steps", "2048", "--hidden", "8"]


def strict_json(text):
    def refuse(constant):
        raise ValueError(constant)

    return json.loads(text, parse_constant=refuse)


def test_json_is_one_object_a_pipe_is_quiet_and_new_numbers_hit_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    # A program that compiles very quickly, as this evaluation may, would not be stored.
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    done = command("train", *TINY, "--seeds", "2", "--sweep", "clip=0.1,0.2", "--lr=3e-4", "--json")
    result = strict_json(done.stdout)
    assert result["steps_per_second"] > 0 < result["compile_seconds"]
    last = result["members"][3]
    assert set(last) == {"member", "seed", "settings", "steps", "eval_return", "diverged"}
    assert (last["member"], last["seed"], last["steps"], last["diverged"]) == (3, 1, 2048, False)
    assert set(SETTINGS) < set(last["settings"])
    assert (last["settings"]["clip"], last["settings"]["lr"]) == (0.2, 3e-4)
    training, chosen = done.stderr.splitlines()
    assert training.startswith("Training 4 members on ")
    assert chosen == "For 2,048 steps, num_envs is 16 and minibatches is 4."

    stored = set(tmp_path.glob("*advance*"))
    [cut_short] = tmp_path.glob("*evaluate*")
    cut_short.write_bytes(cut_short.read_bytes()[:100])
    again = command("train", *TINY, "--seeds", "4", "--seed", "9", "--gamma", "0.5")
    assert "Warning" not in again.stderr
    assert cut_short.stat().st_size > 100
    assert "eval_return" in again.stdout
    assert stored
    assert set(tmp_path.glob("*advance*")) == stored


def test_the_cache_drops_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setattr(compilation_cache, "_MOST_BYTES", 25)
    for name, last_read in {"old-cache": 1, "read-cache": 9, "new-cache": 5, "notes": 0}.items():
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (last_read, 0))
    compilation_cache._prune(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"read-cache", "new-cache", "notes"}


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    done = command("train", *TINY, capture_output=False, stdout=subprocess.PIPE, stderr=theirs)
    os.close(theirs)
    assert done.returncode == 0
    assert b"steps/s, 00:00 left" in os.read(ours, 1 << 16)
    os.close(ours)


def test_ctrl_c_ends_the_command_quietly():
    line = [sys.executable, "-m", "purejaxppo", "train", *TINY, "--total-steps", "1e9"]
    # A runner in the background may have inherited an order to ignore Ctrl-C.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(line, cwd=ROOT, stderr=subprocess.PIPE, preexec_fn=heed) as process:
        try:
            assert process.stderr.readline().startswith(b"Training")
            assert process.stderr.readline().startswith(b"For 1,000,000,000 steps")
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=120)[1] == b"purejaxppo: interrupted\n"
        finally:
            process.kill()
    assert process.returncode == 130


def test_help_explains_every_setting_and_only_that_waits_for_jax():
    line = [sys.executable, "-X", "importtime", "-m", "purejaxppo", "train", "--help"]
    done = subprocess.run(line, capture_output=True, text=True, env=os.environ | {"COLUMNS": "400"})
    for name, field in SETTINGS.items():
        assert f"--{name.replace('_', '-')} " in done.stdout
        assert field.help in done.stdout
    done = subprocess.run([*line[:-2], "--help"], capture_output=True, text=True)
    assert not any(f" {name}\n" in done.stderr for name in ("jax", "gymnasium", "pandas"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train cartpole --lr -1e-3", "lr = -0.001 is not valid"),
        ("train cartpole --lr 0,001", "lr = '0,001' is not valid"),
        ("train cartpole --lr", "--lr: expected one argument"),
        ("train cartpole --num-env 4", "Did you mean '--num-envs'"),
        ("train cartpole --num-steps 4", "Did you mean '--rollout-steps'"),
        ("train cartpole --hidden 64 64", "--hidden 64,64"),
        ("train cartpole --sweep gamma=0.9,2", "gamma = 2 is not valid"),
        ("train cartpole --sweep gamma", "as in clip=0.1,0.2"),
        ("train cartpole --sweep lr=1 --sweep lr=2", "swept twice"),
        ("train cartpole --policies.agent.lrr 1", "Did you mean 'lr'"),
        ("train cartpole --minibatches 7", "Values that work"),
        ("train cartpol", "Did you mean 'cartpole'"),
        ("train CartPole-v0", "Did you mean 'CartPole-v1'"),
        ("train nowhere.toml", "No such file"),
        ("train", "experiment"),
        ("train cartpole --sweep lr=log:0..1 --samples 2", "one above 0"),
        ("train cartpole --sweep lr=1e-4..1e-2", "samples = 16"),
        ("train cartpole --coordinator here", "HOST:PORT"),
        ("resume nowhere", "There is no run at"),
        ("resume nowhere --lr 1", "--init-from RUN --lr"),
        ("eval nowhere --episode 3", "Did you mean '--episodes'"),
        ("tune cartpole --trials 0", "trials = 0"),
        ("tune cartpole --sweep gamma=0.9..1.1", "gamma = 1.1"),
        ("tune cartpole --sweep kl_coef=1..2", "would change nothing"),
        ("trian", "invalid choice"),
        ("presets hoper", "Did you mean 'hopper'"),
        ("check-env envs/corridor.py", "Name the class"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(line, message, capsys, monkeypatch):
    monkeypatch.setattr(machine, "configure", lambda **_: None)
    assert cli.main(line.split()) == 2
    printed = capsys.readouterr()
    [only] = printed.err.splitlines()
    assert message in only
    assert not printed.out


def test_check_env_passes_or_fails_by_status(tmp_path):
    passed = command("check-env", "envs/corridor.py:Corridor", "--env-options.length", "5")
    assert passed.returncode == 0
    assert "Discrete(5) -> one_hot" in passed.stdout

    source = Path(cli.__file__).parents[2] / "envs/corridor.py"
    (tmp_path / "bad.py").write_text(source.read_text().replace("Discrete(length)", "Discrete(2)"))
    failed = command("check-env", "bad.py:Corridor", cwd=tmp_path)
    assert failed.returncode == 2
    assert failed.stderr.startswith("purejaxppo: obs is 2, but must be")


@pytest.mark.optimised
def test_a_preset_compiles_with_the_commands_own_compiler_flags():
    """The other tests set their own. XLA's multi-output fusion aborts on this program."""
    line = "train space_invaders --seeds 4 --total-steps 8192 --json"
    finished = command(*line.split(), env=without_xla_flags(JAX_NUM_CPU_DEVICES="2"))
    assert finished.returncode == 0, finished.stderr
    assert [member["steps"] for member in strict_json(finished.stdout)["members"]] == [8192] * 4


def test_presets_are_listed_and_printed(capsys):
    cli.main(["presets"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(PRESETS)
    cli.main(["presets", "hopper"])
    assert 'env = "brax/hopper"' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--total_steps 1e7 --lr .5", {"total_steps": 1e7, "lr": 0.5}),
        ("--hidden 64,32 --memory gru", {"hidden": [64, 32], "memory": "gru"}),
        ("--shared --no-anneal-lr", {"shared": True, "anneal_lr": False}),
        ("--normalize-obs False --value-clip inf", {"normalize_obs": False, "value_clip": 1e999}),
        ("--policies.red-1.entropy-coef=0", {"policies.red-1.entropy_coef": 0}),
        ("--env-params.force -2", {"env_params.force": -2}),
    ],
)
def test_flags_are_read_as_people_type_them(line, expected, monkeypatch):
    seen = {}
    monkeypatch.setattr(commands, "train", lambda **given: seen.update(given))
    assert cli.main(["train", "cartpole", *line.split()]) == 0
    assert {name: seen[name] for name in expected} == expected


def test_sweeps_are_read_as_people_type_them():
    typed = ["entropy-coef=0, .5", "hidden=[8],[8,8]", "memory=none,gru", "shared=True,false"]
    assert flags.read_sweep(typed) == {
        "entropy_coef": [0, 0.5],
        "hidden": [[8], [8, 8]],
        "memory": ["none", "gru"],
        "shared": [True, False],
    }
