"""What a run says about its own speed before it trains."""

from collections.abc import Iterator, Sequence

from purejaxppo.experiment.members import Member
from purejaxppo.kernels.cost import count_operations
from purejaxppo.kernels.rows import COMPILED
from purejaxppo.runner import devices
from purejaxppo.runner.programs import Programs

# Below this many steps' worth, a pool of starts wouldn't halve the time.
_COSTLY_RESET = 3
_FEWEST_OPERATIONS = 2000  # of a reset that is worth a word, whatever a step costs


def describe_path(programs: Sequence[Programs]) -> str:
    """Such as "2 CPU cores, as 2 JAX devices, with compiled kernels"."""
    used = max((each.placement.devices for each in programs), key=len)
    if used[0].platform != "cpu":
        return devices.describe(used)
    outcomes = set().union(*(each.kernels for each in programs))
    declined = sorted({name for name, outcome in outcomes if outcome != COMPILED})
    if all(outcome != COMPILED for _, outcome in outcomes):
        return f"{devices.describe(used)}, in plain JAX"
    exceptions = f", but not for {' or '.join(declined)}" if declined else ""
    return f"{devices.describe(used)}, with compiled kernels{exceptions}"


def warnings_for(members: Sequence[Member], programs: Sequence[Programs]) -> Iterator[str]:
    device = programs[0].placement.devices[0]
    if device.platform == "cpu":
        return
    if devices.is_tiny(members[0].config, len(members)):
        yield (
            f"One member this small leaves the {device.device_kind} waiting for its launches, and "
            "a CPU is likely faster: set JAX_PLATFORMS=cpu, or raise --num-envs or --seeds."
        )
    trainers = (each.trainer for each in programs if not each.trainer.config.reset_pool)
    for envs in {
        id(trainer.env): trainer.envs for trainer in trainers if not trainer.envs.on_host
    }.values():
        reset, step = map(count_operations, envs.trace())
        if reset >= max(_COSTLY_RESET * step, _FEWEST_OPERATIONS):
            yield (
                f"A reset of this environment costs about {reset / step:.0f} steps, and an "
                "accelerator computes one for every step. Set reset_pool, such as to 256."
            )
