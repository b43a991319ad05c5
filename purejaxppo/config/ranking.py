"""What "best" means: the option `rank_by`."""

import re
from typing import Any, NamedTuple

from purejaxppo.config.eval_sets import SET_NAME, eval_column
from purejaxppo.config.settings import invalid

_WRITTEN = re.compile(rf"(-?)(?:eval_({SET_NAME})/|eval_|episode_(?=return))?(return|info/.+)")


class Ranking(NamedTuple):
    metric: str = "episode_return"  # as training logs it
    sign: int = 1  # −1 where the lowest is the best
    eval_set: str = ""  # without one, the main evaluation

    @property
    def eval_metric(self) -> str:
        return eval_column(self.eval_set, self.metric.removeprefix("episode_"))


def read_ranking(written: str | None) -> Ranking:
    found = _WRITTEN.fullmatch(written or "return") if isinstance(written, str | None) else None
    if not found:
        wanted = "info/NAME, info/NAME/sum, episode_return, eval_SET/return or eval_SET/info/NAME"
        raise invalid("rank_by", written, f"{wanted}, after a - if the lowest is the best")
    minus, eval_set, name = found.groups("")
    return Ranking("episode_return" if name == "return" else name, -1 if minus else 1, eval_set)


def rank_by(name: str, value: Any) -> str:
    ranking = read_ranking(value)
    return "-" * (ranking.sign < 0) + (ranking.eval_metric if ranking.eval_set else ranking.metric)
