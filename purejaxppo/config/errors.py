"""The one error that stands for a user's mistake."""

import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path

# Other libraries' names, where the nearest spelling would be the wrong advice or none.
_SYNONYMS = {
    "learning_rate": "lr",
    "n_steps": "rollout_steps",
    "num_steps": "rollout_steps",
    "clip_range": "clip",
    "target_kl": "kl_target",
    "vf_coef": "value_coef",
    "ent_coef": "entropy_coef",
    "n_epochs": "epochs",
    "n_envs": "num_envs",
    "total_timesteps": "total_steps",
    "clip_range_vf": "value_clip",
    "net_arch": "hidden",
    "activation_fn": "activation",
    "tensorboard_log": "tensorboard",
}
# And those that have no single equivalent.
_ADVICE = {
    "policy_kwargs": "Give its entries as settings: net_arch is hidden, activation_fn is "
    "activation, and a features extractor is encoder.",
    "policy": "The network follows from the spaces. To change it, set hidden, encoder or memory.",
    "batch_size": "Set minibatches, which is num_envs × rollout_steps divided by that size.",
    "log_std_init": "Set initial_std, which is its exponential, in half-widths of the Box.",
}
_is_reopening = ContextVar("is_reopening", default=False)


class UsageError(ValueError):
    """A setting, file or environment that can't work. The message says how to fix it."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> UsageError:
    """The error for a name that isn't among `known`, offering the nearest one."""
    by_lower_case = {option.lower(): option for option in known}
    typed = str(name).lower()
    advice = _ADVICE.get(typed.lstrip("-").replace("-", "_").partition(".")[0])
    if advice and by_lower_case.keys() & {"minibatches", "--minibatches"}:
        return UsageError(f"Unknown {kind} {name!r}. {advice}")
    for theirs, ours in _SYNONYMS.items():
        for spell in (str, lambda word: f"--{word.replace('_', '-')}"):
            if typed == spell(theirs) and spell(ours) in by_lower_case:
                typed = spell(ours)
    nearest = get_close_matches(typed, by_lower_case, n=1) or [
        option for option in by_lower_case if len(typed) > 2 and typed in option
    ]
    if nearest:
        return UsageError(f"Unknown {kind} {name!r}. Did you mean {by_lower_case[nearest[0]]!r}?")
    choices = ", ".join(by_lower_case.values())
    fix = f"Choose from: {choices}." if choices else "There are none to choose from."
    return UsageError(f"Unknown {kind} {name!r}. {fix}")


def refuse_unless_stored(message: str) -> None:
    """For what would train the wrong thing. A run that was stored with it still opens."""
    if not _is_reopening.get():
        raise UsageError(message)


def is_reopening() -> bool:
    return _is_reopening.get()


@contextmanager
def reopening() -> Iterator[None]:
    """Around the rebuilding of a stored run's environments and trainers."""
    token = _is_reopening.set(True)
    try:
        yield
    finally:
        _is_reopening.reset(token)


def require_extra(package: str, extra: str, user: str) -> None:
    if find_spec(package) is None:
        raise UsageError(
            f"{user} needs the {extra} extra. "
            f'In a clone of purejaxppo, run: pip install ".[{extra}]"'
        )


@contextmanager
def blaming(owner: str) -> Iterator[None]:
    """Around a user's code: whatever it raises names `owner`, and the user's own line."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{owner}: {error}") from error
    except Exception as error:
        not_theirs = *map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(__file__).parents[1])
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [each for each in frames if not each.filename.startswith(not_theirs)]
        place = f", at {theirs[-1].filename}:{theirs[-1].lineno}" if theirs else ""
        cause = next(iter(str(error).strip().splitlines()), "")
        raise UsageError(f"{owner} failed{place}: {type(error).__name__}: {cause}") from error
