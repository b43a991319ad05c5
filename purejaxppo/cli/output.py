"""Standard output, which holds a command's results and nothing else."""

import codecs
import contextlib
import io
import json
import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from purejaxppo.config import Ranking, read_ranking, settings
from purejaxppo.experiment.experiment import Experiment

if TYPE_CHECKING:
    import pandas as pd

_STDOUT = 1  # These two are file descriptors.
_STDERR = 2
_MOST_ROWS_SHOWN = 64
_TRIALS_SHOWN = 10
_IN_ASCII = {"−": "-", "–": "-", "“": '"', "”": '"', "×": "x", "±": "+-", "…": "..."}


def replace_unencodable_characters() -> None:
    """Replace each character that the output's encoding lacks, where Python would raise."""
    codecs.register_error("purejaxppo", _replace_character)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="purejaxppo")


def _replace_character(error: UnicodeError) -> tuple[str | bytes, int]:
    """What to write for a character that can't be encoded, and the position to go on from."""
    assert isinstance(error, UnicodeEncodeError)
    character = error.object[error.start]
    next_position = error.start + 1
    if character in _IN_ASCII:
        return _IN_ASCII[character], next_position
    # Python uses this range for those bytes of a path that it couldn't decode.
    if "\udc80" <= character <= "\udcff":
        return character.encode(errors="surrogateescape"), next_position
    return character.encode("ascii", "backslashreplace").decode(), next_position


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Within the block, send to standard error whatever is printed to standard output.

    So nothing that an environment prints ends up among the results. Native libraries write to the
    file descriptor and not to `sys.stdout`, so both are redirected.
    """
    sys.stdout.flush()
    original_stdout = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original_stdout, _STDOUT)
        os.close(original_stdout)


def member_records(experiment: Experiment, outcomes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For `--json`, each member's number, seed and settings, with its entry of `outcomes`."""
    records = []
    for member, outcome in zip(experiment.members, outcomes, strict=True):
        record = {"member": member.index, "seed": member.seed, "settings": member.settings()}
        records.append(record | outcome)
    return settings.plain(records)


def print_summary(summary: "pd.DataFrame", ranking: Ranking) -> None:
    """Print a run's `summary`, which has a row for each member. A long one is shortened."""
    from purejaxppo.analysis.summary import shortened

    table, notes = shortened(summary, ranking, "--json")
    was_not_evaluated = table.eval_return.isna().all() and not table.diverged.any()
    if was_not_evaluated:
        table = table.drop(columns="eval_return")
    _print_table(table)
    for sentence in notes:
        print(sentence)


def print_sheet(table: "pd.DataFrame") -> None:
    """Print a table of `pj.compare`. Its caption and its notes go to standard error."""
    from purejaxppo.analysis.formats import as_cells, words_below

    # A reader such as `head` closes the pipe once it has enough lines.
    with contextlib.suppress(BrokenPipeError):
        print(as_cells(table).to_string(index=False), flush=True)
    print(words_below(table), file=sys.stderr)


def print_study(result: Mapping[str, Any], as_json: bool) -> None:
    """Print the best trials in `result`, a study's summary, and how to train the winner."""
    if as_json:
        print(json.dumps(result))
        return
    import pandas as pd

    from purejaxppo.search.tune import describe_check

    ranking = read_ranking(result["rank_by"])
    is_ranked_by_return = ranking == Ranking()
    score_column = "score" if is_ranked_by_return else ranking.eval_metric
    rows = []
    for trial in result["trials"][:_TRIALS_SHOWN]:
        if trial["outcome"] == "finished":
            last_score = trial["scores"][-1]
            rows.append({"trial": trial["trial"], **trial["settings"], score_column: last_score})
    _print_table(pd.DataFrame(rows))
    print(describe_check(result))
    winner = Path(result["path"], "best.toml")
    print(f"Train it with: purejaxppo train {shlex.quote(str(winner))}")


def print_benchmark(result: Mapping[str, Any], as_json: bool) -> None:
    """Print the speed of each choice of settings in `result`, and the flags of the fastest."""
    if as_json:
        print(json.dumps(result))
        return
    import pandas as pd

    from purejaxppo.runner.benchmark import as_flags

    rows = []
    refusals = []
    for choice in result["choices"]:
        if "refused" in choice:
            refusals.append(choice["refused"])
        else:
            row = dict(choice["settings"])
            row["steps/s"] = f"{choice['steps_per_second']:,.0f}"
            row["compiled in"] = f"{choice['compile_seconds']:.0f} s"
            rows.append(row)
    _print_table(pd.DataFrame(rows))
    for refusal in dict.fromkeys(refusals):
        print(f"Left out: {refusal}")
    if result["compiled"]:
        print(f"The compiler made a kernel of {', '.join(result['compiled'])}.")
    for name, reason in result["declined"]:
        print(f"It declined {name}, since {reason}.")
    print(f"Best on {result['device']}: {as_flags(result['best'])}")


def _print_table(table: "pd.DataFrame") -> None:
    text = table.to_string(
        index=False,
        float_format="{:.5g}".format,
        max_rows=_MOST_ROWS_SHOWN,
        min_rows=_MOST_ROWS_SHOWN,
    )
    print(text)
