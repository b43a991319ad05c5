"""Settings of a run as a whole. They can't be swept, and the pure trainer knows nothing of them."""

import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from purejaxppo.config import settings as kind
from purejaxppo.config.declarations import Settings, setting
from purejaxppo.config.errors import UsageError, unknown_name
from purejaxppo.config.eval_sets import eval_sets, params_by_dotted_name
from purejaxppo.config.paths import local_path
from purejaxppo.config.ranking import Ranking, rank_by, read_ranking

SEED = kind.whole(0, 2**32 - 1)
_COUNT = kind.optional(kind.whole(1))
_adjustable = partial(setting, may_change=True)  # an option that may change when a run is resumed
# A policy as text: `file.py:function`, `package.module:function`, or an object's stored name.
_POLICY_AS_TEXT = re.compile(r".+\.py:\w+|[\w.]{2,}:[A-Za-z_]\w*|<object: .*>")


def is_given_policy(source: Any) -> bool:
    """Whether `init_from` is a policy, a function that gives one, or the stored name of either."""
    if isinstance(source, str):
        return bool(_POLICY_AS_TEXT.fullmatch(source))
    return callable(source) or hasattr(source, "act")


def is_run(source: Any) -> bool:
    """Whether `init_from` is a run's folder, and neither a policy nor its file."""
    return not (is_given_policy(source) or local_path(source).is_file())


def _parse_init_from(name: str, value: Any) -> Any:
    """A policy or a function stays as it is, and a path becomes absolute."""
    if is_given_policy(value) and not (isinstance(value, str) and local_path(value).exists()):
        return value
    if not isinstance(value, str | os.PathLike):
        raise kind.invalid(name, value, "a run's folder or a policy's file, in quotes, or a policy")
    return str(local_path(value).absolute())


def _parse_member(name: str, value: Any) -> Any:
    return value if value == "best" else kind.whole(0)(name, value)


def _parse_names(name: str, value: Any) -> tuple[str, ...]:
    names = value.split(",") if isinstance(value, str) else value
    if not (kind.is_sequence(names) and names and all(isinstance(entry, str) for entry in names)):
        raise kind.invalid(name, value, "a list of policies' names")
    return tuple(names)


class Options(Settings):
    """The options of a run, such as when to evaluate. It takes keywords, and checks them."""

    samples: int | None = setting(
        None, _COUNT, "Draw this many points of the sweep at random, in place of its grid."
    )
    sample_seed: int = setting(0, SEED, "The seed of those draws.", needs="samples")
    pbt_every: int | None = setting(
        None, _COUNT, "Population-based training: iterations between rounds of copying."
    )
    pbt_fraction: float = setting(
        0.25,
        kind.number("a number above 0, up to 0.5", lambda x: (x > 0) & (x <= 0.5)),
        "The worst share of the members copies from the best share.",
        needs="pbt_every",
    )
    pbt_factor: float = setting(
        4.0,
        kind.number("a number from 1 to 100", lambda x: (x >= 1) & (x <= 100)),
        "A copy's swept hyperparameters are multiplied or divided by this. A smaller step "
        "is lost in the noise of the returns, and the population stays where it began.",
        needs="pbt_every",
    )
    eval_every: int | None = setting(
        None, _COUNT, "Evaluate after every so many iterations, and keep each member's best policy."
    )
    eval_episodes: int = setting(
        128, kind.whole(0), "Episodes that each evaluation plays. 0 turns evaluation off."
    )
    eval_max_steps: int | None = setting(
        None, _COUNT, "Stop each of those episodes after so many steps."
    )
    eval_sampled: bool = setting(
        False,
        kind.switch,
        "Evaluate with sampled actions, where deterministic ones would get stuck.",
    )
    eval_env: Any = setting(
        None,
        kind.optional(lambda _, env: env),
        "Evaluate in this environment, with the same spaces.",
    )
    eval_env_options: Mapping[str, Any] = setting(
        {}, kind.table, "Arguments that build the environment for evaluation."
    )
    eval_env_params: Mapping[str, Any] = setting(
        {},
        params_by_dotted_name,
        "Its parameters. With any of these three, evaluation isn't randomised.",
    )
    eval_sets: Mapping[str, Any] = setting(
        {},
        eval_sets,
        "Further evaluations by name, each with its own env, env_options or env_params. They "
        "give eval_NAME/return.",
    )
    rank_by: str | None = setting(
        None,
        kind.optional(rank_by),
        "What the best member, tune and PBT go by, in place of the return: info/NAME, "
        "info/NAME/sum or an evaluation set's column, after a - if the lowest is the best.",
    )
    init_from: Any = setting(
        None,
        kind.optional(_parse_init_from),
        "Start from the networks and normalisers of this run, of a policy or its file, or of the "
        "one that file.py:function makes from the trainer.",
    )
    init_member: int | str | None = setting(
        None,
        kind.optional(_parse_member),
        "Its member to start from, or best. Without it, the one with the same seed.",
        needs="init_from",
    )
    init_step: int | None = setting(
        None,
        kind.optional(kind.whole(0, 2**63 - 1)),
        "Start from the policy that keep_every saved at this step. Without it, from the last.",
        needs="init_from",
    )
    init_policies: tuple[str, ...] | None = setting(
        None,
        kind.optional(_parse_names),
        "The policies to take from it. Without it, all.",
        needs="init_from",
    )
    keep_every: int | None = _adjustable(
        None, _COUNT, "Keep the policy after every so many iterations, and after the last."
    )
    checkpoint_seconds: float = _adjustable(60.0, kind.non_negative, "Time between checkpoints.")
    tensorboard: bool = _adjustable(
        False,
        kind.switch,
        "Also write TensorBoard logs for each member.",
        aliases=("tensorboard_log",),
    )
    wandb: bool = _adjustable(
        False, kind.switch, "Also log each member as a run in Weights & Biases."
    )
    mlflow: bool = _adjustable(False, kind.switch, "Also log each member as a run in MLflow.")
    max_memory_gb: float | None = _adjustable(
        None,
        kind.optional(kind.positive),
        "Memory to fit within, on each accelerator or on the CPU. More members run in batches.",
    )

    def __init__(self, **given: Any) -> None:
        for name, option in OPTION_FIELDS.items():
            vars(self)[name] = option.parse(name, given.get(name, option.default))
        self._refuse_those_without_effect()
        if self.ranking.eval_set not in ("", *self.eval_sets):
            raise unknown_name("evaluation set in rank_by:", self.ranking.eval_set, self.eval_sets)

    @property
    def ranking(self) -> Ranking:
        """`rank_by`, taken apart."""
        return read_ranking(self.rank_by)

    def played_in(self, eval_set: str) -> tuple[Any, Any, Any]:
        """The `env`, `env_options` and `env_params` of a named evaluation, or of the main one.

        `eval_set` is a key of `eval_sets`, or "" for the main evaluation.
        """
        if not eval_set:
            return self.eval_env, self.eval_env_options, self.eval_env_params
        fields = self.eval_sets[eval_set]
        return fields.get("env"), fields["env_options"], fields["env_params"]

    def for_playing(self) -> "Options":
        """A copy that keeps only the options for evaluating a run, with defaults for the rest."""
        return Options(**{name: getattr(self, name) for name in FOR_PLAYING})

    def _refuse_those_without_effect(self) -> None:
        for name, option in OPTION_FIELDS.items():
            if option.needs is None or getattr(self, option.needs) is not None:
                continue
            if getattr(self, name) != option.default:
                raise UsageError(f"{name} has no effect without {option.needs}. Set that too.")
        if self.eval_episodes == 0:
            for name in OPTION_FIELDS:
                # Presets set eval_sampled, and their evaluation can still be turned off.
                if name.startswith("eval_") and name != "eval_sampled" and getattr(self, name):
                    raise UsageError(
                        f"{name} has no effect with eval_episodes = 0. Drop one of them."
                    )
        for name in ("init_member", "init_step"):
            if getattr(self, name) is not None and not is_run(self.init_from):
                raise UsageError(f"{name} has no effect, since init_from is no run. Drop it.")


OPTION_FIELDS = Options.declared()
_OF_EVALUATION = [
    name for name in OPTION_FIELDS if name.startswith("eval_") and name != "eval_every"
]
FOR_PLAYING = (*_OF_EVALUATION, "rank_by", "max_memory_gb")  # they apply to a trained run too
ADJUSTABLE = tuple(name for name, option in OPTION_FIELDS.items() if option.may_change)
