"""All that is known of older formats. It turns what they stored into today's, in memory.

Format 1 has orbax checkpoints, and records neither `scaling`, `layouts` nor the random generator.
Formats 1 and 2 knew PPO alone, name some arrays otherwise, and don't store the progress.
Formats 1 to 3 have no record of what they trained on. They store every array whole, with a file of
checksums beside them.
"""

import math
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from purejaxppo.config.eval_sets import is_share
from purejaxppo.config.settings import values_in

Arrays = dict[str, np.ndarray]

# By the name that a run stored: how its `ScalingRules` differ from today's.
_BY_VALUES = {"balances_parts": False, "reads_stacks": False, "guards_constants": False}
_BY_TYPE = _BY_VALUES | {
    "reads_grids": False,
    "standardises_counts": False,
    "resolution": 0.0,
    "least_variance": 1e-8,
    "least_share_of_return": 0.0,
}
_SCALINGS = {"by_values": _BY_VALUES, "by_type": _BY_TYPE}
# The defaults of `level_replay` up to format 3, which a run didn't store.
_REPLAY_DEFAULTS = {"replay_probability": 0.8, "replay_temperature": 0.3}
# PPO's settings that formats 1 to 3 didn't have, with the values that train as those did.
_NEW_TO_PPO = {"bounds_coef": 0.0, "std_warmup": 0.0, "planned_steps": 0}
# PPO's defaults up to format 3, where they differ from today's.
_OLD_PPO_DEFAULTS = {
    "activation": "tanh",
    "layer_norm": False,
    "lr": 1e-3,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "entropy_coef": 0.01,
}


def manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """A run's or a study's."""
    if "experiment" not in stored:
        return stored
    described = experiment(stored["experiment"])
    if stored["format"] < 3:
        is_swept = "scaling" in described.get("sweep", {})
        described = {"algorithm": "ppo"} | ({} if is_swept else {"scaling": "by_type"}) | described
    if stored["format"] < 4 and "extra" in described and "level_replay" in values_in(described):
        described["extra"] = _REPLAY_DEFAULTS | described["extra"]
    if stored["format"] < 4:
        if "ppo" in described.get("algorithms", {}):
            own = _NEW_TO_PPO | described["algorithms"]["ppo"]
            described["algorithms"] = described["algorithms"] | {"ppo": own}
        elif described.get("sweep", {}).get("algorithm", [described.get("algorithm")]) == ["ppo"]:
            described = _NEW_TO_PPO | described
    return stored | {"experiment": described}


def with_stored_defaults(given: Mapping[str, Any], described: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` settings of a run that goes on, with the defaults that it began with.

    Args:
        given: The settings from the run's own file, or from a command that is given again.
        described: The experiment in the run's manifest.
    """
    settings = dict(given)
    if "planned_steps" in described:
        settings = _defaults_to_keep(described, given) | settings
    for key, own in described.get("algorithms", {}).items():
        if "planned_steps" in own:
            given_tables = dict(settings.get("algorithms", {}))
            kept = _defaults_to_keep({**described, **own}, given)
            given_tables[key] = kept | dict(given_tables.get(key, {}))
            settings["algorithms"] = given_tables

    extra = {}
    for name, default in _REPLAY_DEFAULTS.items():
        if described.get("extra", {}).get(name) == default:
            extra[name] = default
    if extra:
        settings["extra"] = extra | dict(given.get("extra", {}))
    return settings


def _defaults_to_keep(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of one algorithm's `stored` settings that were defaults then, and aren't `given`."""
    kept = {"planned_steps": stored["planned_steps"]}
    if stored["planned_steps"] == 0:
        for name, default in (_NEW_TO_PPO | _OLD_PPO_DEFAULTS).items():
            if name not in given and stored.get(name) == default:
                kept[name] = default
    return kept


def layouts(stored: Mapping[str, Any], member: int) -> dict[str, Any] | None:
    """Formats 2 and 3 have these in place of `records`."""
    for each in stored.get("layouts", ()):
        if member in each["members"]:
            return each["policies"]
    return None


def outcome(stored: dict[str, Any]) -> dict[str, Any]:
    """Up to format 3, a score was the mean of those episodes that hadn't given NaN."""
    found = dict(stored)
    for share in stored:
        if is_share(share) and share.endswith("nonfinite_share") and stored[share]:
            prefix = share.removesuffix("nonfinite_share")
            score = re.compile(rf"(?!best_)(.+/)?{re.escape(prefix)}(return|info/.+)")
            found |= dict.fromkeys(filter(score.fullmatch, stored))
            found["diverged"] = found["diverged"] or prefix == "eval_"
    return found


def experiment(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Without PBT, a run stored the default `pbt_factor` of its day, which would now be refused."""
    is_unused = stored.get("pbt_factor") == 1.5 and stored.get("pbt_every") in (None, "none")
    return {name: x for name, x in stored.items() if not (is_unused and name == "pbt_factor")}


def settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """One member's, or one policy's, from a manifest or an experiment file."""
    found = dict(stored)
    if isinstance(found.get("scaling"), str):
        found["scaling"] = _SCALINGS.get(found["scaling"], found["scaling"])
    if isinstance(own := found.get("policies"), Mapping):
        found["policies"] = {
            n: settings(x) if isinstance(x, Mapping) else x for n, x in own.items()
        }
    return found


def names(stored: Sequence[str]) -> dict[str, str]:
    """By today's name of each array in a checkpoint, the name that it is stored under."""
    found = {name: name for name in stored}
    if "ledger.diverged" not in stored:
        return found
    ends = (re.fullmatch(r"(state\.learners\..+)\.return_stats\.mean", name) for name in stored)
    learners = "|".join(re.escape(end[1]) for end in ends if end)
    renames = [
        (r"^ledger\.", "host."),
        (r"\.obs_stats\.public\b", ".obs_stats.actor"),
        (r"\.obs_stats\.private\b", ".obs_stats.critic"),
        (rf"^({learners})\.((?:lr|kl)_multiplier)$", r"\1.algorithm.\2"),
    ]
    for pattern, new in renames:
        found = {re.sub(pattern, new, name): old for name, old in found.items()}
    return found


def with_progress(stored: Arrays, planned_iterations: int) -> Arrays:
    share = (stored["state.iteration"] - 1) / max(planned_iterations - 1, 1)
    return {"state.progress": share.clip(0, 1).astype(np.float32)} | stored


def with_room_for(new: Sequence[str], params: Mapping[str, Any], opt_state: Arrays) -> Arrays:
    """The optimiser's vectors, with zeros for the parameters that an extension has gained since."""
    is_old = np.concatenate(
        [np.full(math.prod(x.shape[1:]), name not in new) for name, x in params.items()]
    )
    widened = {}
    for name, x in opt_state.items():
        if x.shape[1:] == (is_old.sum(),):
            widened[name] = np.zeros((len(x), len(is_old)), x.dtype)
            widened[name][:, is_old] = x
    return widened


def prng_impl(stored: Mapping[str, Any], first_arrays: Callable[[], Arrays | None]) -> str:
    """The random generator that a run or study began with. Failing a record, a key's size tells."""
    import jax

    default = jax.config.jax_default_prng_impl
    if "prng_impl" in stored or not (saved := first_arrays()) or "state.key" not in saved:
        return stored.get("prng_impl", default)

    def fits(name: str) -> bool:
        data = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0, impl=name)))
        return data.shape == saved["state.key"].shape[1:]

    return next(filter(fits, (default, "threefry2x32", "rbg")), default)


def read_orbax(path: Path) -> Arrays:
    """orbax takes a path for a pattern or an address, so it reads a copy."""
    import jax
    import orbax.checkpoint as ocp

    # This host reads alone, and must not wait for the others.
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(path, Path(folder, "checkpoint"), copy_function=shutil.copyfile)
        if not (copy / "manifest.ocdbt").exists():  # under such a path, orbax never wrote it
            shutil.copytree(path / "ocdbt.process_0", copy, dirs_exist_ok=True)
        stored = ocp.Checkpointer(handler, multiprocessing_options=alone).restore(copy)
    return {unquote(name): array for name, array in stored.items()}
