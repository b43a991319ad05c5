"""The ways to train and to use a run, each timed. `features.py` gives each a new process."""

import contextlib
import io
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

import purejaxppo as pj
from experiments.benchmarks.arithmetic import count_multiply_adds
from purejaxppo.cli.entry import program
from purejaxppo.experiment.members import Member
from purejaxppo.experiment.plan import plan
from purejaxppo.kernels.target import compiling_for

_REPEAT_SECONDS = 0.5  # a call is repeated for so long, and at least once


def command(file: Path, out: Path) -> dict[str, float]:
    sys.argv[1:] = ["train", str(file), "--out", str(out), "--json"]
    printed, said = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(said):
        status = program()
    if status != 0:
        raise RuntimeError(said.getvalue())
    result = json.loads(printed.getvalue())
    return _figures(result["steps_per_second"], result["compile_seconds"])


def run(file: Path, out: Path) -> dict[str, float]:
    result = pj.run(file, out=out, progress=False)
    return _figures(result.steps_per_second, result.compile_seconds)


def bare(file: Path, out: Path) -> dict[str, float]:
    """A user's own `jit(vmap(train))`, with JAX's defaults, and so without a cache."""
    jax.config.update("jax_enable_compilation_cache", False)
    members = plan(file, {}).members
    trainer = _trainer(members[0])

    def train(key: jax.Array) -> Any:
        state, metrics = trainer.train(key, members[0].hyper)
        return [each.params for each in state.learners.values()], metrics

    keys = jax.random.split(jax.random.key(0), len(members))
    started = time.perf_counter()
    compiled = jax.jit(jax.vmap(train)).lower(keys).compile()
    compile_seconds = time.perf_counter() - started
    seconds = _seconds(lambda: compiled(keys))
    return _figures(len(members) * trainer.config.total_steps / seconds, compile_seconds)


TRAININGS = {"command": command, "run": run, "bare": bare}


def flops_a_step(file: Path) -> int:
    """In the products and convolutions of plain JAX, for each step of an environment."""
    [member, *_] = plan(file, {"kernels": "plain"}).members
    trainer = _trainer(member)
    with compiling_for("cpu"):
        state = jax.eval_shape(trainer.init, jax.random.key(0), member.hyper)
        jaxpr = jax.make_jaxpr(trainer.step)(state).jaxpr
    # Tracing keeps what nothing reads, such as the critic's layers while the policy acts.
    jaxpr, _ = dce_jaxpr(jaxpr, used_outputs=True)
    return round(2 * count_multiply_adds(jaxpr) / trainer.config.batch_steps)


CALLS = ("evaluate", "policy.act", "pj.load", "compare")


def call(name: str, folder: Path) -> dict[str, float]:
    """One of `CALLS` on a stored run: the first time, with any compilation, and then again."""
    function = _prepare_call(name, folder)
    first = _seconds(function)
    again = [_seconds(function)]
    while sum(again) < _REPEAT_SECONDS:
        again.append(_seconds(function))
    return {"first_seconds": round(first, 4), "again_seconds": round(median(again), 7)}


def _prepare_call(name: str, folder: Path) -> Callable[[], Any]:
    if name == "pj.load":
        return lambda: pj.load(folder)
    if name == "compare":
        return lambda: pj.compare(folder).table()
    stored = pj.load(folder)
    if name == "evaluate":
        return stored.evaluate
    policy: Any = stored.policy()
    [member, *_] = plan(folder / "experiment.toml", {}).members
    obs = np.zeros(member.env_options["inputs"], np.float32)
    return lambda: policy.act(obs)


def _trainer(member: Member) -> pj.Trainer:
    return pj.Trainer(pj.make(member.env, **member.env_options), member.config)


def _seconds(function: Callable[[], Any]) -> float:
    started = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - started


def _figures(steps_per_second: float, compile_seconds: float) -> dict[str, float]:
    return {
        "steps_per_second": round(steps_per_second),
        "compile_seconds": round(compile_seconds, 1),
    }
