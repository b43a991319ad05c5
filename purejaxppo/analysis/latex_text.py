"""A user's text as LaTeX that prints it, and that never runs it as a command."""

import re
import unicodedata

# pdfLaTeX stops at these characters, and the names of methods often have them.
_MATH_COMMANDS = {
    "α": "alpha",
    "β": "beta",
    "γ": "gamma",
    "δ": "delta",
    "ε": "varepsilon",
    "ϵ": "epsilon",
    "ζ": "zeta",
    "η": "eta",
    "θ": "theta",
    "ι": "iota",
    "κ": "kappa",
    "λ": "lambda",
    "μ": "mu",
    "ν": "nu",
    "ξ": "xi",
    "π": "pi",
    "ρ": "rho",
    "σ": "sigma",
    "τ": "tau",
    "υ": "upsilon",
    "φ": "varphi",
    "ϕ": "phi",
    "χ": "chi",
    "ψ": "psi",
    "ω": "omega",
    "Γ": "Gamma",
    "Δ": "Delta",
    "Θ": "Theta",
    "Λ": "Lambda",
    "Ξ": "Xi",
    "Π": "Pi",
    "Σ": "Sigma",
    "Φ": "Phi",
    "Ψ": "Psi",
    "Ω": "Omega",
    "≥": "geq",
    "≤": "leq",
    "≠": "neq",
    "≈": "approx",
    "∼": "sim",
    "±": "pm",
    "×": "times",
    "·": "cdot",
    "∞": "infty",
    "√": "surd",
    "∇": "nabla",
    "∂": "partial",
    "∈": "in",
    "→": "rightarrow",
    "←": "leftarrow",
    "↑": "uparrow",
    "↓": "downarrow",
    "†": "dagger",
}
_TEXT_COMMANDS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "−": "$-$",
    "–": "--",
    "—": "---",
    "“": "``",
    "”": "''",
    "‘": "`",
    "’": "'",
    "ß": r"\ss{}",
    "ø": r"\o{}",
}
# Every font has these accents.
_COMMON_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327"
_END_OF_LATIN = "\u0180"  # The letters of European languages come before this character.
_NEEDS_CARE = re.compile(
    r"-(?=-)"  # A hyphen before another, since LaTeX joins them into a dash.
    r"|[^\w .,=()/+:;'\]-]"  # Any punctuation that isn't known to be harmless.
    r"|_"
    r"|[^\x00-\x7f]"  # Anything but ASCII.
)


def escape(text: str) -> str:
    """LaTeX that prints `text` on one line."""
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    return _NEEDS_CARE.sub(lambda match: _escape_character(match[0]), text)


def _escape_character(character: str) -> str:
    """The LaTeX that prints one character which could otherwise be misread or refused."""
    if character in "&%$#_{}":
        return f"\\{character}"
    if character in "[*`-":  # Without braces, these would join the command or dash beside them.
        return f"{{{character}}}"
    if character in _MATH_COMMANDS:
        return f"$\\{_MATH_COMMANDS[character]}$"
    if character in _TEXT_COMMANDS:
        return _TEXT_COMMANDS[character]
    if character.isascii() or _is_common_accented_letter(character):
        return character
    # XeLaTeX and LuaLaTeX take any character. pdfLaTeX would stop, so it gets a substitute.
    return rf"{{\ifdefined\Umathchar {character}\else {_substitute(character)}\fi}}"


def _is_common_accented_letter(character: str) -> bool:
    accents = unicodedata.normalize("NFD", character)[1:]
    return character < _END_OF_LATIN and len(accents) > 0 and accents[0] in _COMMON_ACCENTS


def _substitute(character: str) -> str:
    """What pdfLaTeX prints in place of a character that it lacks.

    That is a simpler form such as 2 for ², or else the letter without accents, or else its code.
    """
    simpler = unicodedata.normalize("NFKC", character)
    if simpler != character:
        return escape(simpler)
    letter = unicodedata.normalize("NFD", character)[0]
    if letter.isascii():
        return letter
    return f"U+{ord(character):04X}"
