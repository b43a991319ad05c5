"""A table as LaTeX that fits a paper's page, and in which a user's text stays text."""

import math
import re
import unicodedata

import pandas as pd

from purejaxppo.analysis.formats import HEADS, Lines, Sheet, as_cells
from purejaxppo.analysis.outside import OUTSIDE
from purejaxppo.config.algorithms import BUILT_IN

# Of an article's page, in the table's small type.
_LINES, _CHARACTERS = 38, 70
_FEWEST_CHARACTERS = 18  # in a column that is wrapped
# pdfLaTeX stops at these, and methods are often named by them.
_MATH = {
    "α": "alpha", "β": "beta", "γ": "gamma", "δ": "delta", "ε": "varepsilon", "ϵ": "epsilon",
    "ζ": "zeta", "η": "eta", "θ": "theta", "ι": "iota", "κ": "kappa", "λ": "lambda", "μ": "mu",
    "ν": "nu", "ξ": "xi", "π": "pi", "ρ": "rho", "σ": "sigma", "τ": "tau", "υ": "upsilon",
    "φ": "varphi", "ϕ": "phi", "χ": "chi", "ψ": "psi", "ω": "omega", "Γ": "Gamma", "Δ": "Delta",
    "Θ": "Theta", "Λ": "Lambda", "Ξ": "Xi", "Π": "Pi", "Σ": "Sigma", "Φ": "Phi", "Ψ": "Psi",
    "Ω": "Omega", "≥": "geq", "≤": "leq", "≠": "neq", "≈": "approx", "∼": "sim", "±": "pm",
    "×": "times", "·": "cdot", "∞": "infty", "√": "surd", "∇": "nabla", "∂": "partial", "∈": "in",
    "→": "rightarrow", "←": "leftarrow", "↑": "uparrow", "↓": "downarrow", "†": "dagger",
}  # fmt: skip
_TEXT = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "−": "$-$", "–": "--",
    "—": "---", "“": "``", "”": "''", "‘": "`", "’": "'", "ß": r"\ss{}", "ø": r"\o{}",
}  # fmt: skip
_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327"  # that every font has


def as_latex(sheet: Sheet) -> Lines:
    table = (sheet.table if sheet.brief is None else sheet.brief).reset_index(drop=True)
    if "diverged" in table and not table.diverged.any():
        table = table.drop(columns="diverged")
    for name in {"method", "other", "group"}.intersection(table):
        table[name] = table[name].map(_for_a_paper)
    # A heading above its rows takes less room than a column.
    block_names = [name for name in ("study", "environment", "task") if name in table]
    blocks = [", ".join(row) for row in table[block_names].to_numpy().tolist()]
    texts = as_cells(table).drop(columns=[HEADS[name] for name in block_names])
    numeric = {HEADS.get(name, name) for name in table.select_dtypes("number")}
    intervals = [HEADS.get(name, name) for name in table if f"{name}_low" in table]
    cells, width, height = _fitted(texts, numeric, stacked=intervals if len(intervals) > 1 else [])
    for row in sheet.bold:
        cells.loc[row, intervals[0]] = rf"\textbf{{{cells.loc[row, intervals[0]]}}}"

    caption = sheet.caption
    if sheet.bold:
        caption = caption.removesuffix(".") + "; bold marks an interval that overlaps no other."
    # In a paper of two columns, a starred table spans both.
    kind = "table*" if width > _CHARACTERS * 2 / 3 else "table"
    columns = "".join("r" if name in numeric else "l" for name in cells)
    heads = " & ".join(_escaped(name) for name in cells)
    end = f"\\bottomrule\n\\end{{tabular}}}}\n\\end{{{kind}}}\n"

    def begin(title: str) -> str:
        lines = [rf"\begin{{{kind}}}", r"\centering\small", rf"{title}\medskip"]
        lines.append(r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%")
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", rf"{heads} \\", ""]
        return "\n".join(lines)

    has_headings = len(set(blocks)) > 1
    between = {0: "% Needs \\usepackage{booktabs,graphicx}\n"}
    between[0] += begin(rf"\caption{{{_escaped(caption)}}}")
    lines_used = 0.0
    for row, block in enumerate(blocks):
        if lines_used + height > _LINES:
            between[row], lines_used = end + begin(r"\textit{Continued}\par"), 0
        if row in between or block != blocks[row - 1]:
            between[row] = between.get(row, "") + "\\midrule\n"
            if has_headings:
                heading = rf"\multicolumn{{{len(columns)}}}{{l}}{{\itshape {_escaped(block)}}}"
                between[row] += f"{heading} \\\\\n"
                lines_used += 1.5
        lines_used += height
    between[len(blocks)] = between.get(len(blocks), "") + end
    return Lines([" & ".join(row) + " \\\\\n" for row in cells.to_numpy().tolist()], between)


def _for_a_paper(label: str) -> str:
    """ "PPO" for "algorithm = ppo", and "mine" for "algorithm = mine.py"."""

    def algorithm(found: re.Match[str]) -> str:
        return found[1].upper() if found[1] in BUILT_IN else found[1].replace(".py", "")

    return re.sub(r"\balgorithm = ([^,]+)", algorithm, label).removesuffix(OUTSIDE)


def _fitted(
    texts: pd.DataFrame, numeric: set[str], stacked: list[str]
) -> tuple[pd.DataFrame, int, int]:
    """The cells with long names wrapped, the table's width in characters, and a row's lines."""
    widths = {name: _width(name, own, name in stacked) for name, own in texts.items()}
    wordy = [name for name in texts if name not in numeric]
    room = _CHARACTERS - sum(widths[name] + 2 for name in texts if name in numeric)
    most = max(room // max(len(wordy), 1), _FEWEST_CHARACTERS)

    cells, height = texts.map(_escaped), 2 if stacked else 1
    for name in stacked:
        cells[name] = texts[name].map(_stacked)
    for name in wordy:
        if widths[name] > most:
            breakable = cells[name].str.replace(r"(\\_|/)", r"\1\\allowbreak{}", regex=True)
            cells[name] = rf"\parbox[t]{{{most / 2:g}em}}{{\raggedright " + breakable + r"\strut}"
            height = max(height, math.ceil(1.2 * widths[name] / most))
    return cells, sum(min(width, most) + 2 for width in widths.values()), height


def _width(head: str, texts: pd.Series, is_stacked: bool) -> int:
    """In characters."""
    if is_stacked:
        texts = texts.map(lambda text: max(text.split(" ", 1), key=len))
    return max([len(head), *map(len, texts)])


def _stacked(text: str) -> str:
    """A value with its interval below it."""
    value, _, interval = map(_escaped, text.partition(" "))
    return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{value}\\\scriptsize {interval}\end{{tabular}}"


def _escaped(text: str) -> str:
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    return re.sub(r"-(?=-)|[^\w .,=()/+:;'\]-]|_|[^\x00-\x7f]", lambda x: _character(x[0]), text)


def _character(character: str) -> str:
    if character in "&%$#_{}":
        return f"\\{character}"
    if character in "[*`-":  # these would join the command or the dash beside them
        return f"{{{character}}}"
    if character in _MATH:
        return f"$\\{_MATH[character]}$"
    if character in _TEXT:
        return _TEXT[character]
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if character.isascii() or (character < "\u0180" and accents and accents[0] in _ACCENTS):
        return character
    plain = unicodedata.normalize("NFKC", character)  # such as 2 for ²
    fallback = letter if letter.isascii() else f"U+{ord(character):04X}"
    if plain != character:
        fallback = _escaped(plain)
    # XeLaTeX and LuaLaTeX take any character, while pdfLaTeX would stop.
    return rf"{{\ifdefined\Umathchar {character}\else {fallback}\fi}}"
