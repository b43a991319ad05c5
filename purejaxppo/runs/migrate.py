"""Converting what older formats stored into today's format. No file is changed.

A format is a version of the files in a run's folder. The manifest is the run's `run.json`, and
`described` is the dict of settings in it. A table is a nested dict of settings. A layout says what
a network's inputs and outputs stand for.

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

# An older run stored its `scaling` as a name. These are the ways in which the `ScalingRules` of
# each name differ from today's.
_BY_VALUES = {"balances_parts": False, "reads_stacks": False, "guards_constants": False}
_BY_TYPE = _BY_VALUES | {
    "reads_grids": False,
    "standardises_counts": False,
    "resolution": 0.0,
    "least_variance": 1e-8,
    "least_share_of_return": 0.0,
}
_SCALINGS = {"by_values": _BY_VALUES, "by_type": _BY_TYPE}
# What a run of format 1 or 2 trained with, if its manifest doesn't have the setting.
_BEFORE_IT_WAS_A_SETTING: dict[str, Any] = {"scaling": "by_type", "layer_norm": False}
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
    """A run's or a study's manifest, with the settings that its format didn't store."""
    if "experiment" not in stored:
        return stored
    described = experiment(stored["experiment"])
    if stored["format"] < 3:
        implicit = {"algorithm": "ppo"}
        for name, value in _BEFORE_IT_WAS_A_SETTING.items():
            if name not in described.get("sweep", {}):
                implicit[name] = value
        described = implicit | described
    if stored["format"] < 4:
        if "extra" in described and "level_replay" in values_in(described):
            described["extra"] = _REPLAY_DEFAULTS | described["extra"]
        described = _with_settings_new_to_ppo(described)
    return stored | {"experiment": described}


def _with_settings_new_to_ppo(described: dict[str, Any]) -> dict[str, Any]:
    """An older run's settings, with values added for the settings that PPO has gained since.

    They go into PPO's own table if there is one, and to the top level if PPO alone was trained.
    """
    tables = described.get("algorithms", {})
    if "ppo" in tables:
        tables = tables | {"ppo": _NEW_TO_PPO | tables["ppo"]}
        return described | {"algorithms": tables}
    sweep = described.get("sweep", {})
    trained = sweep.get("algorithm", [described.get("algorithm")])
    if trained == ["ppo"]:
        return _NEW_TO_PPO | described
    return described


def with_stored_defaults(given: Mapping[str, Any], described: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` settings of a resumed run, with the defaults that it began with.

    Args:
        given: The settings from the run's own file, or from a command that is given again.
        described: The experiment in the run's manifest.
    """
    settings = dict(given)
    if "planned_steps" in described:
        settings = _defaults_to_keep(described, given) | settings
    for key, stored_table in described.get("algorithms", {}).items():
        if "planned_steps" in stored_table:
            given_tables = dict(settings.get("algorithms", {}))
            kept = _defaults_to_keep({**described, **stored_table}, given)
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
    """The old defaults among one algorithm's `stored` settings, except those that are `given`."""
    kept = {"planned_steps": stored["planned_steps"]}
    if stored["planned_steps"] == 0:
        for name, default in (_NEW_TO_PPO | _OLD_PPO_DEFAULTS).items():
            if name not in given and stored.get(name) == default:
                kept[name] = default
    return kept


def layouts(stored: Mapping[str, Any], member: int) -> dict[str, Any] | None:
    """A member's layout for each policy, from a manifest of format 2 or 3. Otherwise None."""
    for entry in stored.get("layouts", ()):
        if member in entry["members"]:
            return entry["policies"]
    return None


def outcome(stored: dict[str, Any]) -> dict[str, Any]:
    """A member's results, without the scores of any evaluation in which an episode gave NaN.

    Up to format 3, such a score was the mean of the other episodes.
    """
    converted = dict(stored)
    for share_name, share in stored.items():
        if not (is_share(share_name) and share_name.endswith("nonfinite_share") and share):
            continue
        prefix = share_name.removesuffix("nonfinite_share")  # such as "eval_"
        # This matches the evaluation's return and its infos, for all policies or for a single one.
        score_pattern = re.compile(rf"(?!best_)(.+/)?{re.escape(prefix)}(return|info/.+)")
        for name in stored:
            if score_pattern.fullmatch(name):
                converted[name] = None
        converted["diverged"] = converted["diverged"] or prefix == "eval_"
    return converted


def experiment(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's stored settings, without a `pbt_factor` that was never used.

    A run without population-based training (PBT) stored the old default, 1.5. That would now be
    refused for having no effect.
    """
    converted = dict(stored)
    has_pbt = stored.get("pbt_every") not in (None, "none")
    if stored.get("pbt_factor") == 1.5 and not has_pbt:
        del converted["pbt_factor"]
    return converted


def settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of stored settings, with an old name for `scaling` turned into a dict of values."""
    converted = dict(stored)
    scaling = stored.get("scaling")
    if isinstance(scaling, str) and scaling in _SCALINGS:
        converted["scaling"] = _SCALINGS[scaling]

    policies = stored.get("policies")
    if isinstance(policies, Mapping):
        converted["policies"] = dict(policies)
        for policy, values in policies.items():
            if isinstance(values, Mapping):  # anything else is left for the parser to refuse
                converted["policies"][policy] = settings(values)
    return converted


def names(stored: Sequence[str]) -> dict[str, str]:
    """Map today's name of each array in a checkpoint to the name that it is stored under."""
    stored_names = {name: name for name in stored}
    if "ledger.diverged" not in stored:  # only formats 1 and 2 have this array
        return stored_names

    # A policy's name may contain dots, so the learners are found by an array that each one has.
    learners = []
    for name in stored:
        match = re.fullmatch(r"(state\.learners\..+)\.return_stats\.mean", name)
        if match:
            learners.append(re.escape(match[1]))
    any_learner = "|".join(learners)
    renames = [
        (r"^ledger\.", "host."),
        (r"\.obs_stats\.public\b", ".obs_stats.actor"),
        (r"\.obs_stats\.private\b", ".obs_stats.critic"),
        (rf"^({any_learner})\.((?:lr|kl)_multiplier)$", r"\1.algorithm.\2"),
    ]
    for pattern, replacement in renames:
        stored_names = {re.sub(pattern, replacement, new): old for new, old in stored_names.items()}
    return stored_names


def with_progress(stored: Arrays, planned_iterations: int) -> Arrays:
    """A checkpoint's arrays. If they lack `state.progress`, it is computed from the iteration."""
    progress = (stored["state.iteration"] - 1) / max(planned_iterations - 1, 1)
    return {"state.progress": progress.clip(0, 1).astype(np.float32)} | stored


def with_room_for(new_names: Sequence[str], params: Mapping[str, Any], opt_state: Arrays) -> Arrays:
    """The optimiser's vectors, with zeros for the parameters that an extension has gained since.

    Args:
        new_names: The names of the parameters that the checkpoint lacks.
        params: All of today's parameters, each [members, ...], in the order of the flat vector.
        opt_state: The stored arrays of the optimiser. Its vectors are [members, old size].

    Returns:
        Only those vectors, each [members, new size].
    """
    masks = []
    for name, param in params.items():
        size = math.prod(param.shape[1:])
        masks.append(np.full(size, name not in new_names))
    is_old = np.concatenate(masks)

    widened = {}
    for name, array in opt_state.items():
        if array.shape[1:] == (is_old.sum(),):
            widened[name] = np.zeros((len(array), len(is_old)), array.dtype)
            widened[name][:, is_old] = array
    return widened


def prng_impl(stored: Mapping[str, Any], first_arrays: Callable[[], Arrays | None]) -> str:
    """The name of the random generator that a run or study began with.

    Args:
        stored: Its manifest.
        first_arrays: Reads a checkpoint, if there is one. It is called only if the manifest names
            no generator, and then the size of the stored key tells which it was.
    """
    import jax

    if "prng_impl" in stored:
        return stored["prng_impl"]
    default = jax.config.jax_default_prng_impl
    arrays = first_arrays()
    if not arrays or "state.key" not in arrays:
        return default

    def key_shape(impl: str) -> tuple[int, ...]:
        return jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0, impl=impl))).shape

    for impl in (default, "threefry2x32", "rbg"):
        if key_shape(impl) == arrays["state.key"].shape[1:]:
            return impl
    return default


def read_orbax(path: Path) -> Arrays:
    """The arrays of a checkpoint of format 1, by name.

    orbax reads a temporary copy, since it would mistake some paths for patterns or for URLs.
    """
    import jax
    import orbax.checkpoint as ocp

    # This host reads alone, and must not wait for the others.
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(path, Path(folder, "checkpoint"), copy_function=shutil.copyfile)
        # If the run's own path was such a one, orbax never wrote the top-level manifest.
        if not (copy / "manifest.ocdbt").exists():
            shutil.copytree(path / "ocdbt.process_0", copy, dirs_exist_ok=True)
        stored = ocp.Checkpointer(handler, multiprocessing_options=alone).restore(copy)
    return {unquote(name): array for name, array in stored.items()}
