"""One contender on one workload, in a process of its own. `speed.py` starts these."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax

from experiments.benchmarks import profile
from experiments.benchmarks.hardware import peak_megabytes
from experiments.benchmarks.serving import answer, serve
from experiments.benchmarks.workloads import (
    ACCELERATOR,
    CPU,
    EPOCHS,
    HIDDEN,
    LR,
    MAX_GRAD_NORM,
    Workload,
)

Train = Callable[[jax.Array], Any]


def command(work: Workload, settings: dict[str, Any]) -> None:
    """The programs, devices and flags of the command, without the run's folder."""
    from purejaxppo.config.options import Options
    from purejaxppo.experiment.groups import Trainers
    from purejaxppo.experiment.plan import plan
    from purejaxppo.training import devices, machine
    from purejaxppo.training.batch import MemberBatch
    from purejaxppo.training.programs import Programs

    machine.configure()
    members = plan(work.env, work.settings() | {"kernels": "plain"} | settings).members
    [group] = Trainers().group(members)
    # The peer doesn't evaluate either.
    programs = Programs(group, Options(eval_episodes=0), available=devices.choose(members))
    programs.compile()
    new_batch = partial(MemberBatch, programs, group.inputs, range(len(members)))

    def train() -> None:
        batch, left = new_batch(), work.iterations
        while left:
            left -= next(iter(batch.train_chunk(left).values())).shape[1]
        batch.close()

    facts = _serve(train) | _compiled(programs.compiled.values(), programs.compile_seconds)
    if work in [*CPU.values(), *ACCELERATOR.values()]:
        batch = new_batch()
        facts |= profile.time_shares(programs.compiled["advance"], lambda: batch.train_chunk(1))
    [policy_group, *_] = group.ppo.groups.values()
    if work.more is None and not group.ppo.envs.on_host:
        facts["flops_a_step"] = profile.flops_a_step(policy_group.model.param_shapes, EPOCHS)
    if settings.get("kernels") == "fused":
        members_a_device = programs.placement.members_a_device
        facts["measured"] = {"shape": policy_group.kernels.shape(), "members": members_a_device}
    answer(facts)


def library(work: Workload, settings: dict[str, Any]) -> None:
    """A user's own `jit(vmap(ppo.train))`, with JAX's default settings."""
    _serve_over_seeds(library_train(work, settings), work)


def rejax(work: Workload, settings: dict[str, Any]) -> None:
    _serve_over_seeds(rejax_train(work), work)


def library_train(work: Workload, settings: dict[str, Any]) -> Train:
    import purejaxppo as pj
    from purejaxppo.experiment.plan import plan

    member = plan(work.env, work.settings() | settings | {"seeds": 1}).members[0]
    ppo = pj.PPO(work.env, member.config)

    def train(key: jax.Array) -> Any:
        state, metrics = ppo.train(key, member.hyper)
        return [each.params for each in state.learners.values()], metrics

    return train


def rejax_train(work: Workload) -> Train:
    from rejax import PPO

    algorithm = PPO.create(
        env=work.env,
        total_timesteps=work.steps_a_seed,
        eval_freq=work.steps_a_seed,
        skip_initial_evaluation=True,
        num_envs=work.num_envs,
        num_steps=work.rollout_steps,
        num_epochs=EPOCHS,
        num_minibatches=work.minibatches,
        learning_rate=LR,
        max_grad_norm=MAX_GRAD_NORM,
        agent_kwargs={"activation": work.activation, "hidden_layer_sizes": HIDDEN},
    ).replace(eval_callback=lambda *_: ())

    def train(key: jax.Array) -> Any:
        state, _ = algorithm.train(key)
        # Both networks are returned, so that none of the work is compiled away.
        return state.actor_ts.params, state.critic_ts.params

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
    contender = {each.__name__: each for each in (command, library, rejax)}[sys.argv[1]]
    contender(Workload(*json.loads(sys.argv[2])), json.loads(sys.argv[3]))
