"""A table as CSV, as LaTeX and as short text. In each, a user's text stays text."""

import math
import re
from typing import Any, NamedTuple

import pandas as pd

from purejaxppo.analysis.comparison import as_text

# By it Excel knows a file for UTF-8.
BYTE_ORDER_MARK = "\ufeff"
_FORMULA = re.compile(r"\s*[=+\-@]")
_HEADS = {
    "rank": "Rank", "environment": "Environment", "run": "Run", "folder": "Folder",
    "mean": "Mean", "iqm": "IQM", "median": "Median", "optimality_gap": "Optimality gap",
    "seeds": "Seeds", "diverged": "Diverged", "beats_first": "Beats the first", "task": "Task",
    "method": "Method", "other": "Other", "probability": "Probability", "score": "Score",
    "status": "Status", "members": "Members", "steps": "Steps so far",
    "steps_planned": "Steps planned",
    "steps_per_second": "Steps a second", "devices": "Devices",
    "normalised": "Normalised", "score_of_0": "Score of 0", "score_of_1": "Score of 1",
    "group": "Group", "seed": "Seed",
}  # fmt: skip
_PROBABILITIES = ("beats_first", "probability")
# pdfLaTeX stops at these letters, and methods are often named by them.
_GREEK = {
    "α": "alpha", "β": "beta", "γ": "gamma", "δ": "delta", "ε": "varepsilon", "ϵ": "epsilon",
    "ζ": "zeta", "η": "eta", "θ": "theta", "ι": "iota", "κ": "kappa", "λ": "lambda", "μ": "mu",
    "ν": "nu", "ξ": "xi", "π": "pi", "ρ": "rho", "σ": "sigma", "τ": "tau", "υ": "upsilon",
    "φ": "varphi", "ϕ": "phi", "χ": "chi", "ψ": "psi", "ω": "omega", "Γ": "Gamma", "Δ": "Delta",
    "Θ": "Theta", "Λ": "Lambda", "Ξ": "Xi", "Π": "Pi", "Σ": "Sigma", "Φ": "Phi", "Ψ": "Psi",
    "Ω": "Omega",
}  # fmt: skip
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {mark: f"{{{mark}}}" for mark in "[*`"}  # after \\ or !, these would be commands
    | {letter: f"$\\{name}$" for letter, name in _GREEK.items()}
    | {
        "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
        "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "−": "$-$", "–": "--",
        "×": r"$\times$",
    }
)  # fmt: skip


class Sheet(NamedTuple):
    """A column X may have an interval, in X_low and X_high."""

    table: pd.DataFrame
    caption: str


def as_csv(table: pd.DataFrame) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, str) and _FORMULA.match(value):
            return f"'{value}"  # or a spreadsheet would run it
        return value

    safe = table.rename(columns=cell).astype(object).map(cell)
    # Any line ending within a cell is quoted only if both marks end the lines.
    return safe.to_csv(index=False, lineterminator="\r\n")


def as_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Text for people to read: numbers are rounded, and an interval joins its value."""
    cells = {}
    for name, values in table.items():
        if f"{name}_low" in table:
            ends = table[f"{name}_low"], table[f"{name}_high"]
            cells[name] = [*map(_with_interval, values, *ends)]
        elif name in _PROBABILITIES:
            cells[name] = [_rounded(value, decimals=2) for value in values]
        elif name.rpartition("_")[0] not in table or not name.endswith(("_low", "_high")):
            # A setting's column holds objects, and keeps the digits that tell its values apart.
            cells[name] = [*map(_rounded if values.dtype == float else _text, values)]
    return pd.DataFrame(cells).rename(columns=_HEADS)


def as_latex(sheet: Sheet) -> str:
    """A `table` that shrinks if the line is too short, with the first-ranked scores in bold."""
    table = sheet.table.drop(columns=[x for x, own in sheet.table.items() if _is_idle(x, own)])
    cells = as_cells(table).map(_escaped)
    if "rank" in table:
        [score] = cells.columns.intersection(["Mean", "IQM"])
        first = (table["rank"] == 1).fillna(False).to_numpy(bool)
        cells.loc[first, score] = r"\textbf{" + cells.loc[first, score] + "}"
    body = []
    for row, block in zip(cells.to_numpy(), _blocks(table), strict=True):
        body += [r"\midrule"] * block + [" & ".join(row) + r" \\"]
    numeric = {_HEADS.get(name, name) for name in table.select_dtypes("number")}
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{_escaped(sheet.caption)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{''.join('r' if name in numeric else 'l' for name in cells)}}}",
        r"\toprule",
        " & ".join(map(_escaped, cells.columns)) + r" \\",
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _is_idle(name: str, values: pd.Series) -> bool:
    """A page has no room for a column that says nothing, or only what the caption says."""
    if name == "environment":
        return values.nunique() == 1
    return (name == "diverged" and not values.any()) or (
        name == "beats_first" and values.isna().all()
    )


def _blocks(table: pd.DataFrame) -> list[bool]:
    """Whether each row is the first of its environment or task."""
    key = table.get("environment", table.get("task", pd.Series("", table.index)))
    return (key != key.shift()).tolist()


def _escaped(text: str) -> str:
    return re.sub(r"-(?=-)", "-\0", " ".join(text.split())).translate(_LATEX).replace("\0", "{}")


def _text(value: Any) -> str:
    if type(value) is int and value >= 10_000:
        return f"{value:,}"
    return "–" if value is None or value is pd.NA else as_text(value)


def _rounded(value: float, decimals: int | None = None) -> str:
    if not math.isfinite(value):
        return _text(value)
    text = f"{value:,.{decimals or 0}f}"
    if abs(value) >= 1e9 or (decimals is None and abs(value) < 1000):
        text = f"{value:.4g}"
    return text.replace("-", "−")


def _with_interval(value: float, low: float, high: float) -> str:
    """All three to the same decimal place."""
    if math.isnan(value):
        return _rounded(value)
    largest = max(abs(x) for x in (value, low, high) if not math.isnan(x))
    decimals = None if 0 < largest < 0.01 else 3 - sum(largest >= x for x in (10, 100, 1000))
    value_text, *ends = (_rounded(x, decimals) for x in (value, low, high))
    return f"{value_text} [{', '.join(ends)}]" if low <= high else value_text
