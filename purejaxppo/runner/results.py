"""What a run gives back: tables, policies, and a record for JSON."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from purejaxppo import settings
from purejaxppo.algorithm.ppo import PPO
from purejaxppo.algorithm.state import TrainState
from purejaxppo.config import CONFIG_FIELDS, HYPER_FIELDS
from purejaxppo.population.members import Member

if TYPE_CHECKING:
    import pandas as pd

# By metric: what a count above zero means, and whether the member then counts as diverged.
_SIGNS_OF_TROUBLE = {
    "nonfinite_steps": ("the environment gave NaN or infinity; the step was left out", True),
    "discarded": ("an update wasn't finite, and was skipped", True),
    "empty_masks": ("an action mask allowed nothing, and was ignored", False),
}


@dataclass(frozen=True)
class Result:
    """One member's outcome."""

    member: Member
    ppo: PPO
    states: TrainState  # of the member's whole group
    slot: int
    metrics: dict[str, np.ndarray]  # [iterations]
    eval_returns: dict[str, float]  # by agent

    def troubles(self) -> Iterator[tuple[str, bool]]:
        """A sentence for each kind of trouble, and whether it is a divergence."""
        who = f"Member {self.member.index} (seed {self.member.seed})"
        for name, counts in self.metrics.items():
            policy, _, metric = name.rpartition("/")
            if metric in _SIGNS_OF_TROUBLE and counts.any():
                meaning, diverged = _SIGNS_OF_TROUBLE[metric]
                first, *later = np.flatnonzero(counts)
                when = f"iteration {first}" + (f" and {len(later)} more" if later else "")
                yield f"{who}{policy and f', policy {policy}'}, {when}: {meaning}.", diverged
        if not math.isfinite(sum(self.eval_returns.values())):
            yield f"{who}, evaluation: the environment gave NaN or infinity.", True

    def labels(self) -> dict[str, Any]:
        return {"member": self.member.index, "seed": self.member.seed, **self.member.swept}

    def outcome(self) -> dict[str, Any]:
        config = self.ppo.config
        by_agent = self.eval_returns if self.ppo._envs.is_multi_agent else {}
        return {
            "steps": config.iterations * config.batch_steps,
            "eval_return": sum(self.eval_returns.values()),
            **{f"{agent}/eval_return": value for agent, value in by_agent.items()},
            "diverged": any(diverged for _, diverged in self.troubles()),
        }

    def record(self) -> dict[str, Any]:
        """For JSON, with every setting resolved."""
        member = self.member
        chosen = {
            "env": member.env,
            "env_options": member.env_options,
            "env_params": member.env_params,
            **{name: getattr(member.config, name) for name in CONFIG_FIELDS},
            **{name: getattr(member.hyper, name) for name in HYPER_FIELDS},
            "policies": {
                name: {**fixed, **member.hyper.policies[name]}
                for name, fixed in member.config.policies.items()
            },
        }
        head = {"member": member.index, "seed": member.seed, "settings": chosen}
        return settings.plain(head | self.outcome())


class Run:
    """Trained members. A member is one seed with one choice of settings."""

    def __init__(self, results: list[Result], train_seconds: float, compile_seconds: float) -> None:
        self._results = sorted(results, key=lambda result: result.member.index)
        self.compile_seconds = compile_seconds
        self.steps_per_second = sum(each.outcome()["steps"] for each in results) / train_seconds

    @cached_property
    def summary(self) -> "pd.DataFrame":
        """A row for each member: seed, swept settings, steps, `eval_return` and `diverged`."""
        import pandas as pd  # slow to import, and the command line has no use for it

        return pd.DataFrame([each.labels() | each.outcome() for each in self._results])

    @cached_property
    def metrics(self) -> "pd.DataFrame":
        """A row for each member and iteration: seed, step, swept settings and metrics.

        Where `lr` or `kl_coef` is swept, the metric is `current_lr` or `current_kl_coef`.
        """
        import pandas as pd

        tables = []
        for result in self._results:
            config = result.ppo.config
            member, seed, *swept = result.labels().items()
            steps = np.arange(1, config.iterations + 1, dtype=np.int64) * config.batch_steps
            columns = dict([member, seed, ("step", steps), *swept])
            for name, values in result.metrics.items():
                columns[f"current_{name}" if name in columns else name] = values
            tables.append(pd.DataFrame(columns))
        return pd.concat(tables, ignore_index=True)

    def policy(self, member: int = 0) -> Any:
        """A member's final policy, as from `PPO.policy`."""
        result = self._results[settings.whole(0, len(self._results) - 1)("member", member)]
        state = jax.tree.map(lambda x: x[result.slot], result.states)
        # Off the training mesh, it can be used beside arrays on any device.
        return jax.device_put(jax.device_get(result.ppo.policy(state)))

    def __repr__(self) -> str:
        return f"Run at {self.steps_per_second:,.0f} steps/s\n{self.summary.to_string(max_rows=40)}"
