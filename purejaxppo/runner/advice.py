"""What a run says about its own speed before it trains.

A group is the members that can share compiled code, and each group has one `Programs`. A kernel is
a function that this package's own compiler has turned into fast code for the CPU.
"""

from collections.abc import Iterator, Sequence

from purejaxppo.environments.vector import VectorEnv
from purejaxppo.experiment.members import Member
from purejaxppo.kernels.cost import count_operations
from purejaxppo.kernels.rows import COMPILED
from purejaxppo.runner import devices
from purejaxppo.runner.programs import Programs

# An accelerator has thousands of cores, and a step of one environment uses few of them.
_FEWEST_ENVS = 256
# A reset is worth a warning if it costs at least this many steps. For a cheaper one, `reset_pool`
# wouldn't halve the time.
_COSTLY_RESET_IN_STEPS = 3
# It must also have at least this many operations, however cheap a step is.
_COSTLY_RESET_IN_OPERATIONS = 2000


def describe_hardware(programs: Sequence[Programs]) -> str:
    """The devices and kernels in use, as "2 CPU cores, as 2 JAX devices, with compiled kernels"."""
    used = max((group_programs.placement.devices for group_programs in programs), key=len)
    hardware = devices.describe(used)
    if used[0].platform != "cpu":
        return hardware

    compiled = set()
    declined = set()
    for group_programs in programs:
        for name, outcome in group_programs.kernels:
            if outcome == COMPILED:
                compiled.add(name)
            else:
                declined.add(name)
    if not compiled:
        return f"{hardware}, in plain JAX"
    if not declined:
        return f"{hardware}, with compiled kernels"
    return f"{hardware}, with compiled kernels, but not for {' or '.join(sorted(declined))}"


def warnings_for(members: Sequence[Member], programs: Sequence[Programs]) -> Iterator[str]:
    """Yield a warning for each setting that wastes an accelerator. A CPU gets none."""
    device = programs[0].placement.devices[0]
    if device.platform == "cpu":
        return
    environments = sum(member.config.num_envs for member in members)
    if devices.is_tiny(members[0].config, len(members)):
        yield (
            f"One member this small leaves the {device.device_kind} idle most of the time, and "
            "a CPU is likely faster: set JAX_PLATFORMS=cpu, or raise --num-envs or --seeds."
        )
    elif environments < _FEWEST_ENVS and not programs[0].trainer.envs.on_host:
        yield (
            f"This run steps only {environments} environments at once, which is too few to keep "
            f"the {device.device_kind} busy. Raise --num-envs or --seeds."
        )
    for envs in _envs_that_reset_at_every_step(programs):
        reset_jaxpr, step_jaxpr = envs.trace()
        reset_cost = count_operations(reset_jaxpr)
        step_cost = count_operations(step_jaxpr)
        if reset_cost >= max(_COSTLY_RESET_IN_STEPS * step_cost, _COSTLY_RESET_IN_OPERATIONS):
            yield (
                f"A reset of this environment costs about {reset_cost / step_cost:.0f} steps, and "
                "an accelerator computes one for every step. Set reset_pool, such as to 256."
            )


def _envs_that_reset_at_every_step(programs: Sequence[Programs]) -> list[VectorEnv]:
    """The JAX environments without a `reset_pool`. One that groups share is listed once."""
    envs_by_id = {}
    for group_programs in programs:
        trainer = group_programs.trainer
        if not trainer.config.reset_pool and not trainer.envs.on_host:
            envs_by_id[id(trainer.env)] = trainer.envs
    return list(envs_by_id.values())
