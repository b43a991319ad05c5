"""A policy as one file: NumPy's `.npz`, with a description as JSON in the array `policy`."""

import io
import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np

from purejaxppo.config import UsageError
from purejaxppo.config.writing import write_output
from purejaxppo.trainer.policy_description import own_code

FORMAT = 1
_DESCRIPTION = "policy"


class StoredPolicy(NamedTuple):
    """What a file or a run holds of a policy, or of several. Its dicts are by policy."""

    is_joint: bool
    networks: dict[str, dict[str, Any]]  # from `describe_network`
    arrays: dict[str, dict[str, np.ndarray]]  # by their paths in a `Policy`

    def own_code(self) -> dict[str, dict[str, Any]]:
        """By policy: the settings that name code of the user's own."""
        return {name: own_code(described) for name, described in self.networks.items()}


def write_policy(path: Path, policy: StoredPolicy) -> None:
    """Write the file. An array's name is its policy's number and its path, as in `0.params.x`."""
    if path.suffix.lower() in (".onnx", ".jax"):
        raise UsageError(
            f"{path.name} is a name for run.export. Save to a file such as policy.npz."
        )
    description = {"format": FORMAT, "is_joint": policy.is_joint, "networks": policy.networks}
    arrays: dict[str, Any] = {
        _DESCRIPTION: np.frombuffer(json.dumps(description).encode(), np.uint8)
    }
    for number, name in enumerate(policy.networks):
        for part, array in policy.arrays[name].items():
            # NumPy's files have no type for bfloat16 and its kin, which float32 holds without loss.
            is_user_defined = array.dtype.isbuiltin == 2
            arrays[f"{number}.{part}"] = array.astype(np.float32) if is_user_defined else array
    content = io.BytesIO()
    np.savez_compressed(content, **arrays)
    write_output(path, content.getvalue())


def read_policy(path: Path) -> StoredPolicy:
    """Read what `write_policy` wrote. It builds no network, and executes no code."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder. For a run's policy, use pj.load(path).policy().")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
            description = json.loads(stored[_DESCRIPTION].tobytes())
            arrays = {name: stored[name] for name in stored}
        file_format = description["format"]
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.") from None
    except (BadZipFile, EOFError, KeyError, TypeError, ValueError, zlib.error) as error:
        raise UsageError(f"{path} is damaged, or is no file that policy.save wrote.") from error
    if file_format != FORMAT:
        raise UsageError(
            f"{path} has format {file_format}, but this purejaxppo reads format {FORMAT}. If a "
            "later version wrote it, upgrade."
        )
    by_policy: dict[str, dict[str, np.ndarray]] = {}
    for number, name in enumerate(description["networks"]):
        prefix = f"{number}."
        by_policy[name] = {}
        for part, array in arrays.items():
            if part.startswith(prefix):
                by_policy[name][part.removeprefix(prefix)] = array
    return StoredPolicy(description["is_joint"], description["networks"], by_policy)
