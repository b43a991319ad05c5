"""One contender on one workload, in a process of its own. `speed.py` starts these."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from queue import Queue
from threading import Thread
from typing import Any

import jax
import numpy as np

from experiments.benchmarks import profile
from experiments.benchmarks.hardware import peak_megabytes
from experiments.benchmarks.serving import answer, serve
from experiments.benchmarks.workloads import (
    ACCELERATOR,
    BATCH_SIZE,
    BUFFER_SIZE,
    CPU,
    EPOCHS,
    LR,
    MAX_GRAD_NORM,
    Workload,
)

Train = Callable[[jax.Array], Any]
_BRAX_EPOCHS = 1000  # more than any race has turns


def command(work: Workload, settings: dict[str, Any]) -> None:
    """The programs, devices and flags of the command, without the run's folder."""
    from purejaxppo.config.options import Options
    from purejaxppo.experiment.groups import Trainers
    from purejaxppo.experiment.plan import plan
    from purejaxppo.runner import machine
    from purejaxppo.runner.batch import MemberBatch
    from purejaxppo.runner.programs import Programs

    machine.configure()
    members = plan(work.env, work.settings() | settings).members
    [group] = Trainers().group(members)
    # The peer doesn't evaluate either.
    programs = Programs(group, Options(eval_episodes=0))
    programs.compile()
    new_batch = partial(MemberBatch, programs, group.inputs, range(len(members)))
    kept = new_batch() if work.starts_once else None

    def train() -> None:
        batch = kept or new_batch()
        batch.train(work.iterations)
        if batch is not kept:
            batch.close()

    facts = _serve(train) | _compiled(programs.compiled.values(), programs.compile_seconds)
    if json.dumps(work) in map(json.dumps, [*CPU.values(), *ACCELERATOR.values()]):
        batch = kept or new_batch()
        facts |= profile.time_shares(programs.compiled["advance"], lambda: batch.train_chunk(1))
    [team, *_] = group.trainer.teams.values()
    if work.algorithm == "ppo" and work.more is None and not group.trainer.envs.on_host:
        facts["flops_a_step"] = profile.flops_a_step(team.model.param_shapes, EPOCHS)
    answer(facts)


def library(work: Workload, settings: dict[str, Any]) -> None:
    """A user's own `jit(vmap(ppo.train))`, with JAX's default settings."""
    _serve_over_seeds(library_train(work, settings), work)


def rejax(work: Workload, settings: dict[str, Any]) -> None:
    _serve_over_seeds(rejax_train(work), work)


def brax(work: Workload, settings: dict[str, Any]) -> None:
    """Brax's own PPO, with a device for each core. It trains one epoch for each request."""
    jax.config.update("jax_num_cpu_devices", len(os.sched_getaffinity(0)))
    from brax.envs import get_environment
    from brax.training.agents.ppo import networks, train

    # It copies its state to the devices with a function that jax 0.10 dropped.
    def replicated(tree: Any, devices: Any) -> Any:
        spread = jax.NamedSharding(jax.sharding.Mesh(devices, "i"), jax.P("i"))
        return jax.device_put(jax.tree.map(lambda x: np.stack([x] * len(devices)), tree), spread)

    vars(jax).setdefault("device_put_replicated", replicated)
    layers = {f"{role}_hidden_layer_sizes": work.hidden for role in ("policy", "value")}
    asked, finished, started = Queue[None](), Queue[bool](), time.perf_counter()

    def after_an_epoch(*_: Any) -> None:
        finished.put(True)
        asked.get()

    def run() -> None:
        try:
            train.train(
                get_environment(work.env.partition("/")[2], backend="positional"),
                num_timesteps=_BRAX_EPOCHS * work.steps_a_seed,
                num_evals=_BRAX_EPOCHS + 1,
                run_evals=False,
                episode_length=1000,
                num_envs=work.num_envs,
                unroll_length=work.rollout_steps,
                batch_size=work.num_envs // work.minibatches,
                num_minibatches=work.minibatches,
                num_updates_per_batch=EPOCHS,
                learning_rate=LR,
                max_grad_norm=MAX_GRAD_NORM,
                normalize_observations=True,
                network_factory=partial(
                    networks.make_ppo_networks, activation=jax.nn.tanh, **layers
                ),
                policy_params_fn=after_an_epoch,
            )
        finally:
            finished.put(False)

    def epoch() -> None:
        asked.put(None)
        if not finished.get():
            os._exit(1)

    Thread(target=run, daemon=True).start()
    finished.get()  # its first call comes before any training
    epoch()
    seconds = time.perf_counter() - started
    answer(_serve(epoch) | {"compile_seconds": round(seconds, 1)})


def library_train(work: Workload, settings: dict[str, Any]) -> Train:
    import purejaxppo as pj
    from purejaxppo.experiment.plan import plan

    member = plan(work.env, work.settings() | settings | {"seeds": 1}).members[0]
    ppo = pj.Trainer(work.env, member.config)

    def train(key: jax.Array) -> Any:
        state, metrics = ppo.train(key, member.hyper)
        return [each.params for each in state.learners.values()], metrics

    return train


def rejax_train(work: Workload) -> Train:
    import rejax

    layers = {"activation": work.activation, "hidden_layer_sizes": tuple(work.hidden)}
    on_policy = {
        "num_steps": work.rollout_steps,
        "num_epochs": EPOCHS,
        "num_minibatches": work.minibatches,
    }
    replay = {"buffer_size": BUFFER_SIZE, "batch_size": BATCH_SIZE, "fill_buffer": 0}
    own: dict[str, Any] = {
        "ppo": on_policy | {"agent_kwargs": layers},
        "pqn": on_policy,  # its network is always 64 × 64, with LayerNorm and ReLU
        "sac": replay | {"num_epochs": work.minibatches, "hidden_layer_sizes": tuple(work.hidden)},
    }
    algorithm = (
        rejax.get_algo(work.algorithm)
        .create(
            env=work.env,
            total_timesteps=work.steps_a_seed,
            eval_freq=work.steps_a_seed,
            skip_initial_evaluation=True,
            num_envs=work.num_envs,
            learning_rate=LR,
            max_grad_norm=MAX_GRAD_NORM,
            **own[work.algorithm],
        )
        .replace(eval_callback=lambda *_: ())
    )

    def train(key: jax.Array) -> Any:
        state, _ = algorithm.train(key)
        # All networks are returned, so that none of the work is compiled away.
        return [x.params for name, x in vars(state).items() if name.endswith("_ts")]

    return train


def over_seeds(train: Train, work: Workload) -> tuple[Train, jax.Array]:
    key = jax.random.PRNGKey(0)
    return (jax.vmap(train), jax.random.split(key, work.seeds)) if work.seeds > 1 else (train, key)


def buffer_bytes(program: Any) -> int:
    """What XLA reserves for one call, on all its devices together."""
    sizes = program.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    devices = jax.tree.leaves(program.output_shardings)[0].num_devices
    return devices * (held + sizes.temp_size_in_bytes)


def _serve_over_seeds(train: Train, work: Workload) -> None:
    train, keys = over_seeds(train, work)
    started = time.perf_counter()
    program = jax.jit(train).lower(keys).compile()
    facts = _compiled([program], time.perf_counter() - started)
    answer(_serve(lambda: program(keys)) | facts)


def _serve(train: Callable[[], Any]) -> dict[str, Any]:
    serve(lambda: jax.block_until_ready(train()))
    return {"process_peak_mb": peak_megabytes()}


def _compiled(programs: Iterable[Any], seconds: float) -> dict[str, Any]:
    megabytes = max(map(buffer_bytes, programs)) / 1e6
    return {"compile_seconds": round(seconds, 1), "device_buffers_mb": round(megabytes, 2)}


if __name__ == "__main__":
    contender = {each.__name__: each for each in (command, library, rejax, brax)}[sys.argv[1]]
    contender(Workload(*json.loads(sys.argv[2])), json.loads(sys.argv[3]))
