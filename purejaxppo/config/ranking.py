"""What "best" means: the option `rank_by`.

Members are ranked by a metric of the main evaluation, or of a further, named one: a *set*.
"""

import re
from typing import Any, NamedTuple

from purejaxppo.config.eval_sets import SET_NAME, eval_column
from purejaxppo.config.settings import invalid

# Its groups are a minus sign, an evaluation set, and the metric. The first two may be empty.
_WRITTEN = re.compile(rf"(-?)(?:eval_({SET_NAME})/|eval_|episode_(?=return))?(return|info/.+)")


class Ranking(NamedTuple):
    """The metric by which members are ranked."""

    metric: str = "episode_return"  # as training logs it
    sign: int = 1  # −1 where the lowest is the best
    eval_set: str = ""  # without one, the main evaluation

    @property
    def eval_metric(self) -> str:
        """The metric's column in an evaluation, such as `eval_return`."""
        return eval_column(self.eval_set, self.metric.removeprefix("episode_"))


def read_ranking(written: str | None) -> Ranking:
    """Parse a value of `rank_by`. None stands for the return."""
    found = None
    if written is None or isinstance(written, str):
        found = _WRITTEN.fullmatch(written or "return")
    if not found:
        wanted = "info/NAME, info/NAME/sum, episode_return, eval_SET/return or eval_SET/info/NAME"
        raise invalid("rank_by", written, f"{wanted}, after a - if the lowest is the best")
    minus, eval_set, name = found.groups("")
    metric = "episode_return" if name == "return" else name
    return Ranking(metric, sign=-1 if minus else 1, eval_set=eval_set)


def rank_by(name: str, value: Any) -> str:
    """The parser of `rank_by`. It gives one spelling for each ranking, so that runs compare."""
    ranking = read_ranking(value)
    metric = ranking.eval_metric if ranking.eval_set else ranking.metric
    return f"-{metric}" if ranking.sign < 0 else metric
