"""A table as LaTeX that fits a paper's page, and in which a user's text stays text."""

import math
import re
from typing import NamedTuple

import pandas as pd

from purejaxppo.analysis.formats import HEADS, Sheet, as_cells

# Of an article's page, in the table's small type.
_LINES, _CHARACTERS = 42, 70
_FEWEST_CHARACTERS = 18  # in a column that is wrapped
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
        "×": r"$\times$", "“": "``", "”": "''",
    }
)  # fmt: skip


class Latex(NamedTuple):
    """The parts of a table, which the page puts together from the rows that it shows."""

    heads: list[str]  # of the first float, and of those that continue it
    foot: str
    headings: list[str]  # of each row's block
    rows: list[list[str]]
    rows_a_page: int


def as_latex(sheet: Sheet) -> str:
    """The first-ranked scores are in bold. `saving.js` does the same with the parts."""
    parts, pages = latex_parts(sheet), []
    for start in range(0, len(parts.rows), parts.rows_a_page) or [0]:
        lines, before = [parts.heads[start > 0]], None
        shown = slice(start, start + parts.rows_a_page)
        for heading, row in zip(parts.headings[shown], parts.rows[shown], strict=True):
            if "rank" in sheet.table and row[0] == "1":
                row[2] = rf"\textbf{{{row[2]}}}"
            lines += [heading] * (heading != before) + [" & ".join(row) + r" \\"]
            before = heading
        pages.append("\n".join([*lines, parts.foot]))
    return "".join(pages)


def latex_parts(sheet: Sheet) -> Latex:
    table = sheet.table if sheet.brief is None else sheet.brief
    # A heading above its rows takes less room than a column.
    block = next((name for name in ("study", "environment", "task") if name in table), None)
    blocks = table[block] if block else pd.Series("", table.index)
    is_idle = "diverged" in table and not table.diverged.any()
    table = table.drop(columns=[*filter(None, [block]), *["diverged"] * is_idle])
    texts = as_cells(table)
    numeric = {HEADS.get(name, name) for name in table.select_dtypes("number")}
    intervals = [HEADS.get(name, name) for name in table if f"{name}_low" in table]
    stacked = intervals if len(intervals) > 1 else []
    widths = {name: _width(name, own, name in stacked) for name, own in texts.items()}
    wordy = [name for name in texts if name not in numeric]
    room = _CHARACTERS - sum(widths[name] + 2 for name in texts if name in numeric)
    most = max(room // max(len(wordy), 1), _FEWEST_CHARACTERS)

    cells, height = texts.map(_escaped), 1 + bool(stacked)
    for name in stacked:
        cells[name] = texts[name].map(_stacked)
    for name in (name for name in wordy if widths[name] > most):
        box = rf"\parbox[t]{{{most / 2:g}em}}{{\raggedright "
        cells[name] = box + cells[name].str.replace(r"(\\_|/)", r"\1\\allowbreak{}", regex=True)
        cells[name] += r"\strut}"
        height = max(height, math.ceil(1.2 * widths[name] / most))

    columns = "".join("r" if name in numeric else "l" for name in cells)
    top = [
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        " & ".join(map(_escaped, cells.columns)) + r" \\",
    ]
    # In a paper of two columns, a starred table spans both.
    kind = "table" + "*" * (sum(min(x, most) + 2 for x in widths.values()) > _CHARACTERS * 2 / 3)
    begin = ["% Needs \\usepackage{booktabs,graphicx}", rf"\begin{{{kind}}}", r"\centering\small"]
    captions = rf"\caption{{{_escaped(sheet.caption)}}}\medskip", r"\textit{Continued}\par\medskip"
    heading = rf"\midrule\multicolumn{{{len(columns)}}}{{l}}{{{{\itshape %s}}}} \\"
    lines = _LINES - len(sheet.caption) // _CHARACTERS
    is_headed = blocks.nunique() > 1
    # A row's share of the headings.
    height += 1.5 * is_headed * blocks.nunique() / max(len(blocks), 1)
    return Latex(
        ["\n".join([*begin, caption, *top]) for caption in captions],
        "\n".join([r"\bottomrule", r"\end{tabular}}", rf"\end{{{kind}}}", ""]),
        [heading % _escaped(x) if is_headed else r"\midrule" for x in blocks],
        cells.to_numpy().tolist(),
        max(int(lines / height), 4),
    )


def _width(head: str, texts: pd.Series, is_stacked: bool) -> int:
    """In characters."""
    parts = (part for text in texts for part in (text.split(" ", 1) if is_stacked else [text]))
    return max(len(head), *map(len, parts), 0)


def _stacked(text: str) -> str:
    """A value with its interval below it."""
    value, _, interval = map(_escaped, text.partition(" "))
    return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{value}\\\scriptsize {interval}\end{{tabular}}"


def _escaped(text: str) -> str:
    return re.sub(r"-(?=-)", "-\0", " ".join(text.split())).translate(_LATEX).replace("\0", "{}")
