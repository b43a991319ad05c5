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

_MOST_ROWS_SHOWN = 64
_TRIALS_SHOWN = 10
_IN_ASCII = {"−": "-", "–": "-", "“": '"', "”": '"', "×": "x", "±": "+-", "…": "..."}


def allow_any_text() -> None:
    """Where the output isn't UTF-8, a character that it lacks is replaced, and stops nothing."""
    codecs.register_error("purejaxppo", _replace_character)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="purejaxppo")


def _replace_character(error: UnicodeError) -> tuple[str | bytes, int]:
    assert isinstance(error, UnicodeEncodeError)
    character, after = error.object[error.start], error.start + 1
    if character in _IN_ASCII:
        return _IN_ASCII[character], after
    if "\udc80" <= character <= "\udcff":  # how Python holds a byte of a path that it can't decode
        return character.encode(errors="surrogateescape"), after
    return character.encode("ascii", "backslashreplace").decode(), after


@contextlib.contextmanager
def quiet_stdout() -> Iterator[None]:
    """Whatever an environment or a native library prints must not end up in the results."""
    sys.stdout.flush()
    results = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(results, 1)
        os.close(results)


def member_records(experiment: Experiment, outcomes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return settings.plain(
        [
            {"member": member.index, "seed": member.seed, "settings": member.settings()} | outcome
            for member, outcome in zip(experiment.members, outcomes, strict=True)
        ]
    )


def print_table(table: "pd.DataFrame") -> None:
    rows = {"max_rows": _MOST_ROWS_SHOWN, "min_rows": _MOST_ROWS_SHOWN}
    print(table.to_string(index=False, float_format="{:.5g}".format, **rows))


def print_summary(summary: "pd.DataFrame", ranking: Ranking) -> None:
    from purejaxppo.analysis.summary import shortened

    table, notes = shortened(summary, ranking, "--json")
    print_table(table.drop(columns="eval_return") if _is_unevaluated(table) else table)
    for sentence in notes:
        print(sentence)


def _is_unevaluated(summary: "pd.DataFrame") -> bool:
    return bool(summary.eval_return.isna().all() and not summary.diverged.any())


def print_sheet(table: "pd.DataFrame") -> None:
    from purejaxppo.analysis.formats import as_cells, words_below

    with contextlib.suppress(BrokenPipeError):  # `| head` has all that it wants
        print(as_cells(table).to_string(index=False), flush=True)
    print(words_below(table), file=sys.stderr)


def print_study(result: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result))
        return
    import pandas as pd

    from purejaxppo.search.tune import describe_check

    ranking = read_ranking(result["rank_by"])
    metric, is_return = ranking.eval_metric, ranking == Ranking()
    head = "score" if is_return else metric
    rows = [
        {"trial": each["trial"], **each["settings"], head: each["scores"][-1]}
        for each in result["trials"][:_TRIALS_SHOWN]
        if each["outcome"] == "finished"
    ]
    print_table(pd.DataFrame(rows))
    print(describe_check(result))
    print(f"Train it with: purejaxppo train {shlex.quote(str(Path(result['path'], 'best.toml')))}")


def print_benchmark(result: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result))
        return
    import pandas as pd

    from purejaxppo.runner.benchmark import as_flags

    rows = [
        x["settings"]
        | {
            "steps/s": f"{x['steps_per_second']:,.0f}",
            "compiled in": f"{x['compile_seconds']:.0f} s",
        }
        for x in result["choices"]
        if "refused" not in x
    ]
    print_table(pd.DataFrame(rows))
    for refusal in dict.fromkeys(x["refused"] for x in result["choices"] if "refused" in x):
        print(f"Left out: {refusal}")
    if result["compiled"]:
        print(f"The compiler made a kernel of {', '.join(result['compiled'])}.")
    for name, reason in result["declined"]:
        print(f"It declined {name}, since {reason}.")
    print(f"Best on {result['device']}: {as_flags(result['best'])}")
