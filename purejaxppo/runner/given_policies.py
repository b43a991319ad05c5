"""The trained policies that a run is given, as opponents or as teachers."""

from pathlib import Path
from typing import Any

from purejaxppo.config import UsageError
from purejaxppo.config.references import is_object_placeholder
from purejaxppo.config.settings import values_in
from purejaxppo.experiment import definition
from purejaxppo.experiment.files import copy_of, map_values, source_file, with_file_replaced
from purejaxppo.fingerprints.functions import digest_of
from purejaxppo.runner.stored_policies import StoredPolicies
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.trainer.loading import build_policies, load_policy
from purejaxppo.trainer.policy import JointPolicy, Policy
from purejaxppo.trainer.policy_file import read_policy

AnyPolicy = Policy | JointPolicy


class GivenPolicies:
    """Loads opponents and teachers, and keeps a copy of each in the run's folder, under `given/`.

    With the copies, the run can be moved, and no longer depends on where they came from.

    Args:
        folder: The run's folder.
        run_code: If False, a policy that needs the user's own code is refused.
    """

    def __init__(self, folder: Path, run_code: bool = True) -> None:
        self._folder = folder
        self._run_code = run_code
        self._loaded: dict[Path, AnyPolicy] = {}  # The key is the path of the policy's copy.

    def get(self, setting: str, source: Any, member: int | str = "best") -> Any:
        """The policy that `source` stands for. It comes from the run's copy, if there is one.

        Args:
            setting: The setting that names it, such as `opponent`.
            source: The path of a run or of a policy's file. Any other object is returned as it is.
            member: Which member, if `source` is a run.
        """
        copy = self._path_of_copy(setting, source, member)
        if not isinstance(source, str):
            if isinstance(source, AnyPolicy):
                self._loaded[copy] = source
            return source
        if copy not in self._loaded:
            # If the policy was built from Python objects, only its source can name them again. So
            # its copy is used only when the source was an object too, and is gone.
            if copy.exists() and (not _needs_objects(copy) or is_object_placeholder(source)):
                self._loaded[copy] = self._load_copy(copy)
            else:
                self._loaded[copy] = load_given_policy(setting, source, member, self._run_code)
        return self._loaded[copy]

    def keep(self) -> None:
        """Write a copy of each policy that `get` has returned, and of the code that it names."""
        for copy, policy in self._loaded.items():
            if not copy.exists():
                policy.save(copy)
                definition.keep_code(read_policy(copy).own_code(), self._folder)

    def _path_of_copy(self, setting: str, source: Any, member: int | str) -> Path:
        """Where the run keeps its copy of the policy that these arguments of `get` name."""
        # A run's settings store an object as this text, so a resumed run finds the same path.
        text = source if isinstance(source, str) else f"<object: {type(source).__name__}>"
        digest = digest_of(f"{text} {member}")[:8]
        return self._folder / "given" / f"{setting}-{digest}.npz"

    def _load_copy(self, copy: Path) -> AnyPolicy:
        """Build the policy in the file `copy`, with the run's copies of any code that it needs."""
        stored = read_policy(copy)
        code = stored.own_code()
        if any(code.values()) and not self._run_code:
            raise definition.untrusted_code()
        return build_policies(stored, map_values(code, self._point_to_copied_code))

    def _point_to_copied_code(self, value: Any) -> Any:
        """If `value` names a file of code, make it name the run's copy of that file."""
        file = source_file(value)
        if file is None:
            return value
        return with_file_replaced(value, copy_of(file, self._folder))


def load_given_policy(
    setting: str, source: Any, member: int | str = "best", run_code: bool = True
) -> Any:
    """Load a policy from `source`, which is the path of a policy's file or of a run.

    A `source` that is no string is returned as it is. `setting` names it in errors, and `member`
    chooses among a run's members. Without `run_code`, a run that needs the user's code is refused.
    """
    if not isinstance(source, str):
        return source
    if is_object_placeholder(source):
        raise UsageError(f"{setting} was a Python object, and wasn't kept. Give it again.")
    if Path(source).is_file():
        return load_policy(source)
    run = RunDirectory(source)
    described = run.manifest["experiment"]
    policies = StoredPolicies(run, lambda: definition.reopen(run.path, described, {}, run_code))
    return policies.policy(run.choose(member), best=False, step=None)


def _needs_objects(policy_file: Path) -> bool:
    """Whether the policy's network or algorithm was given as a Python object, and not by name."""
    code = read_policy(policy_file).own_code()
    return any(is_object_placeholder(value) for value in values_in(code))
