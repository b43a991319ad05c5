"""The choice of devices, and what a run says about it."""

import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest
from helpers import KEY, NOISE, ROOT, Clock, as_flags, small, tiny

import purejaxppo as pj
from experiments import accelerator
from experiments.benchmarks import speed, workloads
from purejaxppo.cli.entry import main
from purejaxppo.experiment.plan import plan
from purejaxppo.runner import advice, benchmark
from purejaxppo.runner.programs import Programs

CARD = SimpleNamespace(platform="gpu", device_kind="Test card")


def on_a_card(trainer):
    placement = SimpleNamespace(devices=[CARD])
    return [SimpleNamespace(trainer=trainer, placement=placement)]


@pytest.mark.slow
def test_run_uses_every_core_after_jax_has_started_and_leaves_its_devices_alone():
    script = """
import jax, purejaxppo as pj
from helpers import NOISE, tiny
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.runner import devices
devices.count_cores = lambda: 3
obs = jax.numpy.full(3, 100.0)
run = pj.run(NOISE, **tiny(2))
assert run.policy(2).act(obs)[0].devices() == obs.devices()
assert run.evaluate(seed=0).eval_return.tolist() == run.summary.eval_return.tolist()
print(RunDirectory(run.path).manifest["launches"][0]["devices"], jax.device_count())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "tests", text=True)
    assert printed.split() == ["3", "1"]


def test_a_run_on_a_gpu_names_its_card():
    assert advice.describe_hardware(on_a_card(pj.PPO(Clock(), small()))).endswith("Test card")


@pytest.mark.parametrize(
    ("changes", "warns"), [({}, True), ({"seeds": 8}, False), ({"num_envs": 256}, False)]
)
def test_one_tiny_member_on_a_gpu_is_told_of_the_cpu(changes, warns):
    members = plan("CartPole-v1", {"num_envs": 4} | changes).members
    said = " ".join(advice.warnings_for(members, on_a_card(pj.PPO(Clock(), small()))))
    assert ("JAX_PLATFORMS=cpu" in said) == warns


@pytest.mark.parametrize(("seeds", "warns"), [(2, True), (16, False)])
def test_a_run_that_is_too_narrow_for_a_gpu_is_told_what_to_raise(seeds, warns):
    members = plan("CartPole-v1", {"num_envs": 16, "seeds": seeds}).members
    said = " ".join(advice.warnings_for(members, on_a_card(pj.PPO(Clock(), small()))))
    assert ("only 32 environments" in said and "--num-envs" in said) == warns


def test_a_costly_reset_on_a_gpu_is_told_of_the_pool():
    class Settling(Clock):
        def reset(self, key, params):
            return jax.lax.fori_loop(0, 5000, lambda _, x: x + 1, 0), super().reset(KEY, params)[1]

    def said(env, **settings):
        members = plan("CartPole-v1", {"seeds": 16}).members
        return " ".join(advice.warnings_for(members, on_a_card(pj.PPO(env, small(**settings)))))

    assert "Set reset_pool" in said(Settling())
    assert said(Settling(), reset_pool=8) == said(Clock()) == ""


def test_a_sweep_that_the_compiler_finds_too_large_trains_in_smaller_batches(monkeypatch):
    compile_, sizes = Programs.compile, []

    def with_room_for(most):
        def compile_or_refuse(programs):
            sizes.append(programs.size)
            if programs.size > most:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in hbm")
            compile_(programs)

        monkeypatch.setattr(Programs, "compile", compile_or_refuse)

    with_room_for(3)
    assert pj.run(NOISE, **tiny(2, seeds=12)).summary.steps.tolist() == [64] * 12
    assert sizes == [12, 6, 3]
    with_room_for(0)
    with pytest.raises(pj.UsageError, match="One member needs more memory than the compiler"):
        pj.run(NOISE, **tiny(2))


def test_with_a_home_that_cant_be_written_xla_is_given_no_folder():
    script = """
import jax
from jax._src.compiler import get_compile_options
from purejaxppo.cli.entry import main
assert main("train CartPole-v1 --total-steps 1024 --eval-episodes 0".split()) == 0
options = get_compile_options(1, 1).executable_build_options.debug_options
assert not options.xla_gpu_per_fusion_autotune_cache_dir
"""
    variables = {name: x for name, x in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    variables |= {"HOME": os.devnull, "XDG_CACHE_HOME": os.devnull}
    done = subprocess.run(
        [sys.executable, "-c", script], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    assert "with compiled kernels" in done.stdout + done.stderr


def centred(terms, hyper):
    return -terms.ratio * (terms.advantage - terms.advantage.mean())


def test_the_benchmark_names_the_fastest_choice_and_what_was_declined(monkeypatch, capsys):
    measure = benchmark._speed

    def speed(compiled):
        [(group, _)] = compiled
        config = group.trainer.config
        assert len(group.members) == 3
        assert measure(compiled) > 0
        return 100 + 50 * (config.physics == "vmap") + 2 * (config.compute_dtype == "bfloat16")

    monkeypatch.setattr(benchmark, "_speed", speed)
    monkeypatch.setattr("purejaxppo.runner.machine.configure", lambda **_: None)
    assert main(["benchmark", NOISE, *as_flags(tiny(2)), "--objective", f"{__file__}:centred"]) == 0
    *table, compiled, declined, verdict = capsys.readouterr().out.splitlines()
    assert [row.split()[:4] for row in table[1:]] == [
        ["auto", "float32", "vmap", "150"],
        ["plain", "bfloat16", "auto", "102"],
        ["auto", "float32", "auto", "100"],
        ["plain", "float32", "auto", "100"],
    ]
    assert "the rollout" in compiled
    assert declined == "It declined the gradient, since sub reads a sum over all rows."
    assert verdict.endswith(": --kernels auto --compute-dtype float32 --physics vmap")


@pytest.mark.parametrize(
    ("platform", "cores", "most"), [("tpu", 96, 1), ("gpu", 2, 1), ("gpu", 16, 8)]
)
def test_the_accelerator_command_fits_the_machine_and_begins_with_the_peer(platform, cores, most):
    given = SimpleNamespace(out=ROOT, peer=ROOT, repeats=3)
    stages = [*accelerator.stages(given, {"platform": platform, "cores": cores})]
    assert [*stages[0]] == ["seeds: command, rejax"]
    lines = [line for stage in stages for line in stage.values()]
    assert max(map(len, stages)) <= most
    assert {line[line.index("--at-once") + 1] for line in lines if "--at-once" in line} == {
        str(most)
    }


def test_on_a_tpu_one_contender_ends_before_the_next_starts(monkeypatch):
    alive = []

    def start(*_):
        assert all(process.poll() is not None for process in alive)
        script = "from experiments.benchmarks.serving import *; serve(lambda: 1); answer({})"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
        alive.append(subprocess.Popen([sys.executable, "-c", script], **pipes))
        return alive[-1]

    monkeypatch.setattr(speed, "describe_hardware", lambda: {"platform": "tpu"})
    monkeypatch.setattr(speed, "_start", start)
    result = speed.race(workloads.drawn(0), ["command", "rejax"], ROOT, repeats=2, at_once=4)
    assert [len(result[name]["runs"]) for name in ("command", "rejax")] == [2, 2]
