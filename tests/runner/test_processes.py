"""Real processes: killed, and working together."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pandas as pd
import pytest
from helpers import (
    KEY,
    NOISE,
    ROOT,
    as_flags,
    assert_same,
    assert_same_run,
    command,
    final_state,
    tiny,
    without_xla_flags,
)

import purejaxppo as pj

FLAGS = as_flags(tiny(120, seeds=5, eval_every=2, pbt_every=8, checkpoint_seconds=0))
FLAGS += ["--sweep", "lr=1e-3,1e-2"]


@contextmanager
def running(*arguments, **variables):
    line = [sys.executable, "-m", "purejaxppo", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(line, cwd=ROOT, env=os.environ | variables, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def saved_iteration(folder):
    names = [path.name for path in folder.glob("checkpoints/0/*")]
    return max((int(name) for name in names if name.isdigit()), default=0)


def wait_for_iteration(folder, iteration, process):
    while saved_iteration(folder) < iteration:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    quick = {"JAX_NUM_CPU_DEVICES": "2", "JAX_DISABLE_MOST_OPTIMIZATIONS": "True"}
    flags = [*FLAGS, "--checkpoint-seconds=60"]
    assert command("train", NOISE, *flags, "--out", folder, env=os.environ | quick).returncode == 0
    return pj.load(folder)


def test_kills_lose_and_repeat_nothing(whole, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    arguments = ["train", NOISE, *FLAGS, "--out", tmp_path]
    kills = [(signal.SIGKILL, 5, 0.0), (signal.SIGTERM, 20, 0.02), (signal.SIGKILL, 40, 0.045)]
    for number, earliest, delay in kills:
        # Only a new checkpoint shows that the new process holds the folder.
        iteration = max(earliest, saved_iteration(tmp_path) + 1)
        with running(*arguments) as process:
            wait_for_iteration(tmp_path, iteration, process)
            process.send_signal(signal.SIGSTOP)  # or it might finish during this check
            with pytest.raises(pj.UsageError, match="Another process"):
                pj.resume(tmp_path)
            process.send_signal(signal.SIGCONT)
            time.sleep(delay)
            process.send_signal(number)
            said = process.communicate(timeout=120)[1]
        assert process.returncode == -number
        assert ("purejaxppo resume" in said) == (number == signal.SIGTERM)
        assert not pj.load(tmp_path).metrics.duplicated(["member", "step"]).any()
        arguments = ["resume", tmp_path]
    assert command(*arguments, "--checkpoint-seconds=60").returncode == 0
    assert_same_run(pj.load(tmp_path), whole)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_two_hosts_write_one_run_and_resume_after_one_is_killed(whole, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    address = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", address)
    with ExitStack() as stack:
        train = ["train", NOISE, *FLAGS, "--out", tmp_path, "--coordinator", address]
        first, second = (
            stack.enter_context(running(*train, "--processes=2", "--process-id", i)) for i in (0, 1)
        )
        wait_for_iteration(tmp_path, 20, first)
        second.kill()
        assert "start all again with resume" in first.communicate(timeout=200)[1]

    # The second time, they find each other as under srun.
    port = free_port()
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", f"127.0.0.1:{port}")
    slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
    slurm |= {"SLURM_STEP_NUM_NODES": "1", "JAX_COORDINATOR_PORT": str(port)}
    with ExitStack() as stack:
        resume = ["resume", tmp_path, "--distributed", "--json", "--checkpoint-seconds=60"]
        both = [
            stack.enter_context(running(*resume, **slurm, SLURM_PROCID=i, SLURM_LOCALID=i))
            for i in "01"
        ]
        printed = [process.communicate(timeout=300) for process in both]
    assert [process.returncode for process in both] == [0, 0], printed
    assert len(json.loads(printed[0][0])["members"]) == 10
    assert not printed[1][0]
    run = pj.load(tmp_path)
    assert [each["processes"] for each in run._directory.manifest["launches"]] == [2, 2]
    pd.testing.assert_frame_equal(run.metrics, whole.metrics, atol=1e-4)
    assert_same(final_state(run), final_state(whole), 1e-4)


@pytest.mark.optimised
def test_the_commands_compiler_flags_change_only_the_rounding(tmp_path):
    shape = {"num_envs": 16, "rollout_steps": 8, "total_steps": 256, "epochs": 2}
    network = {"encoder": "flatten", "hidden": 16, "layer_norm": True, "memory": "gru"}
    flags = as_flags(shape | network | {"out": tmp_path})
    command("train", "Breakout-MinAtar", *flags, env=without_xla_flags(), check=True)
    ppo = pj.PPO("Breakout-MinAtar", pj.Config(**shape, **network, kernels="plain"))
    found, (_, expected) = pj.load(tmp_path).metrics, ppo.train(KEY)
    for name in ("episode_return", "policy_loss", "value_loss", "entropy", "grad_norm"):
        np.testing.assert_allclose(found[name], expected[name], 1e-3, 1e-5, err_msg=name)
