"""The tables that the page, the command and Python all show, each with its caption and notes."""

from purejaxppo.analysis.sheets.contents import MEMBER, runs, seeds
from purejaxppo.analysis.sheets.over_time import bands, curves, curves_of, nothing_to_draw, schedule
from purejaxppo.analysis.sheets.rankings import (
    MOST_COMPARED,
    RANKED_APART,
    Ranked,
    odds,
    rank_all,
    ranked,
    ranking,
)
from purejaxppo.analysis.sheets.studies import ACROSS_TASKS, across_tasks
