"""What "best" means: the option `rank_by`."""

import re
from typing import Any, NamedTuple

from purejaxppo.config.settings import invalid

_WRITTEN = re.compile(r"(-?)(?:(?:eval_)?(info/.+)|(?:eval_|episode_)?return)")


class Ranking(NamedTuple):
    metric: str = "episode_return"  # as training logs it
    sign: int = 1  # −1 where the lowest is the best

    @property
    def eval_metric(self) -> str:
        return "eval_return" if self.metric == "episode_return" else f"eval_{self.metric}"


def read_ranking(written: str | None) -> Ranking:
    found = _WRITTEN.fullmatch(written or "return") if isinstance(written, str | None) else None
    if not found:
        wanted = "info/NAME, info/NAME/sum or episode_return, after a - if the lowest is the best"
        raise invalid("rank_by", written, wanted)
    return Ranking(found[2] or "episode_return", -1 if found[1] else 1)


def rank_by(name: str, value: Any) -> str:
    metric, sign = read_ranking(value)
    return "-" * (sign < 0) + metric
