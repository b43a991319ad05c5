"""A run's opponents and teachers. It keeps each as a policy's file, so that it can be moved."""

from pathlib import Path
from typing import Any

from purejaxppo.config import UsageError
from purejaxppo.config.references import is_object
from purejaxppo.config.settings import values_in
from purejaxppo.experiment import definition
from purejaxppo.experiment.files import at_place, copy_of, map_values, source_file
from purejaxppo.fingerprints.functions import digest_of
from purejaxppo.runner.stored_policies import StoredPolicies
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.trainer.loading import build_policies, load_policy
from purejaxppo.trainer.policy import JointPolicy, Policy
from purejaxppo.trainer.policy_file import read_policy

AnyPolicy = Policy | JointPolicy


class GivenPolicies:
    """Without `run_code`, a policy that needs code of the user's own is refused."""

    def __init__(self, folder: Path, run_code: bool = True) -> None:
        self._folder, self._run_code = folder, run_code
        self._read: dict[Path, AnyPolicy] = {}  # by the file that keeps each

    def get(self, setting: str, source: Any, member: int | str = "best") -> Any:
        """The policy that `source` stands for: a run's folder, a file, or a policy itself."""
        is_text = isinstance(source, str)
        # Of an object, the run's settings keep no more than the name of its class.
        text = source if is_text else f"<object: {type(source).__name__}>"
        file = self._folder / "given" / f"{setting}-{digest_of(f'{text} {member}')[:8]}.npz"
        if not is_text:
            if isinstance(source, AnyPolicy):
                self._read[file] = source
            return source
        if file not in self._read:
            is_kept = file.exists() and not (_holds_objects(file) and not is_object(source))
            self._read[file] = self._kept(file) if is_kept else self._new(setting, source, member)
        return self._read[file]

    def keep(self) -> None:
        """Write those that have been asked for, with copies of the files of code that they name."""
        for file, policy in self._read.items():
            if not file.exists():
                policy.save(file)
                definition.keep_code(read_policy(file).own_code(), self._folder)

    def _kept(self, file: Path) -> AnyPolicy:
        stored = read_policy(file)
        code = stored.own_code()
        if any(code.values()) and not self._run_code:
            raise definition.untrusted_code()
        return build_policies(stored, map_values(code, self._own_copy))

    def _own_copy(self, value: Any) -> Any:
        source = source_file(value)
        return value if source is None else at_place(value, copy_of(source, self._folder))

    def _new(self, setting: str, source: str, member: int | str) -> AnyPolicy:
        if is_object(source):
            raise UsageError(f"{setting} was a Python object, and wasn't kept. Give it again.")
        if Path(source).is_file():
            return load_policy(source)
        run = RunDirectory(source)
        described = run.manifest["experiment"]
        policies = StoredPolicies(
            run, lambda: definition.reopen(run.path, described, {}, self._run_code)
        )
        return policies.policy(run.choose(member), best=False, step=None)


def _holds_objects(file: Path) -> bool:
    """Then only its source knows how to name them."""
    return any(map(is_object, values_in(read_policy(file).own_code())))
