"""The digest (short hash) of a function. It ignores comments, docstrings, annotations and layout.

It is a hash of the function's syntax tree, so that all versions of Python agree on it. If the
function has no source, or its file has been edited since it was imported, its bytecode is hashed.
"""

import ast
import bisect
import dis
import linecache
from collections.abc import Iterator
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from types import CodeType
from typing import Any

# These fields of a syntax tree don't change what the code does.
_IGNORED_FIELDS = ("annotation", "returns", "type_comment", "type_params", "kind", "ctx")
# These instructions depend on the layout, or on what else was compiled with the function.
_IGNORED_INSTRUCTIONS = ("NOP", "PUSH_NULL", "EXTENDED_ARG")


def digest_of(text: str) -> str:
    """A hash of the text, as 16 hexadecimal digits."""
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def function_digest(code: CodeType) -> str:
    """The digest of the function whose `__code__` is `code`."""
    # `linecache` reads the file, and also knows the cells of a notebook.
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename))
    trees_by_line, code_by_line = _functions_in(source)
    line = code.co_firstlineno

    # The source only describes the running function if it compiles to the same bytecode.
    bytecode = _bytecode_text(code)
    matches_source = any(_bytecode_text(other) == bytecode for other in code_by_line.get(line, ()))
    if not matches_source:
        return digest_of(bytecode)
    return digest_of(repr(trees_by_line.get(line, bytecode)))


def is_same_code(first: Path, second: Path) -> bool:
    """Whether two Python files differ at most in comments, docstrings, annotations and layout."""
    if first.read_bytes() == second.read_bytes():
        return True
    try:
        first_tree = ast.parse(first.read_bytes())
        second_tree = ast.parse(second.read_bytes())
    except (SyntaxError, ValueError):
        return False
    return bool(_normalise_tree(first_tree) == _normalise_tree(second_tree))


def names_used(code: CodeType, instructions: tuple[str, ...]) -> list[str]:
    """The names that some bytecode `instructions` refer to, in a function and in those inside it.

    For example, "LOAD_GLOBAL" gives the global variables that it reads. Each name is listed once.
    """
    names = []
    for nested in _with_nested_code(code):
        for instruction in dis.get_instructions(nested):
            if instruction.opname in instructions and instruction.argval not in names:
                names.append(instruction.argval)
    return names


@lru_cache(32)
def _functions_in(source: str) -> tuple[dict[int, list[Any]], dict[int, list[CodeType]]]:
    """Two dicts from a line's number to the functions that begin on it in `source`.

    The first has their syntax trees, and the second their compiled code. Both are empty if `source`
    isn't valid Python.
    """
    try:
        module = ast.parse(source)
        module_code = compile(module, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}, {}
    trees_by_line: dict[int, list[Any]] = {}
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            # Python counts a function's first decorator as its first line.
            decorators = getattr(node, "decorator_list", [])
            first_line = decorators[0].lineno if decorators else node.lineno
            trees_by_line.setdefault(first_line, []).append(_normalise_tree(node))
    code_by_line: dict[int, list[CodeType]] = {}
    for code in _with_nested_code(module_code):
        code_by_line.setdefault(code.co_firstlineno, []).append(code)
    return trees_by_line, code_by_line


def _normalise_tree(node: Any) -> Any:
    """A syntax tree as nested lists, without the parts that have no effect when it runs."""
    if isinstance(node, list):
        return [_normalise_tree(child) for child in node if not _is_docstring(child)]
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields: list[Any] = [type(node).__name__]
    for name, value in ast.iter_fields(node):
        # Empty fields are left out, since a newer Python may have added some.
        if name not in _IGNORED_FIELDS and value not in (None, []):
            fields.append([name, _normalise_tree(value)])
    return fields


def _is_docstring(node: Any) -> bool:
    """Whether the statement is only a string, which counts as a docstring wherever it stands."""
    if not isinstance(node, ast.Expr):
        return False
    return isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def _with_nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and the code of every function that is defined inside it, at any depth."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested_code(constant)


def _bytecode_text(code: CodeType) -> str:
    """The function's instructions as text that is the same in every process."""
    instructions = []
    for instruction in dis.get_instructions(code):
        if instruction.opname not in _IGNORED_INSTRUCTIONS:
            instructions.append(instruction)
    offsets = [instruction.offset for instruction in instructions]

    lines = []
    for instruction in instructions:
        argument = instruction.argval
        if instruction.opcode in dis.hasjrel:
            # A jump's target becomes a position among the instructions that were kept.
            argument = bisect.bisect_left(offsets, argument)
        elif isinstance(argument, CodeType):
            argument = _bytecode_text(argument)
        elif isinstance(argument, frozenset):
            argument = sorted(repr(element) for element in argument)
        # Python 3.11 chooses between these two by whether the same file imports the name.
        name = instruction.opname.replace("LOAD_METHOD", "LOAD_ATTR")
        lines.append(f"{name} {argument!r}")
    return "\n".join(lines)
