"""The digest of one Python function, which ignores comments, docstrings, annotations and layout.

It comes from the syntax tree of the source, so that all versions of Python agree on it. A function
that has no source, or whose file has been edited since it ran, goes by its bytecode.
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

_IGNORED_FIELDS = ("annotation", "returns", "type_comment", "type_params", "kind", "ctx")
# These depend on the layout, or on what else was compiled together with the function.
_IGNORED_OPERATIONS = ("NOP", "PUSH_NULL", "EXTENDED_ARG")


def digest_of(text: str) -> str:
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def function_digest(code: CodeType) -> str:
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename))  # a notebook's cells are there too
    bytecode = _bytecode(code)
    trees, compiled = _definitions(source)
    if any(_bytecode(each) == bytecode for each in compiled.get(code.co_firstlineno, ())):
        return digest_of(repr(trees.get(code.co_firstlineno, bytecode)))
    return digest_of(bytecode)


def is_same_code(first: Path, second: Path) -> bool:
    """Whether two files differ in no more than comments, docstrings and layout."""
    if first.read_bytes() == second.read_bytes():
        return True
    try:
        trees = [ast.parse(file.read_bytes()) for file in (first, second)]
    except (SyntaxError, ValueError):
        return False
    return bool(_plain_tree(trees[0]) == _plain_tree(trees[1]))


def names_used(code: CodeType, operations: tuple[str, ...]) -> list[str]:
    """The names that these operations read, in the function and in those within it."""
    names = []
    for each in _nested(code):
        for instruction in dis.get_instructions(each):
            if instruction.opname in operations:
                names.append(instruction.argval)
    return list(dict.fromkeys(names))


def _plain_tree(node: Any) -> Any:
    """A syntax tree as nested lists, without what has no effect when it runs."""
    if isinstance(node, list):
        return [_plain_tree(each) for each in node if not _is_docstring(each)]
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields: list[Any] = [type(node).__name__]
    for name, value in ast.iter_fields(node):
        if name not in _IGNORED_FIELDS and value not in (None, []):
            fields.append([name, _plain_tree(value)])
    return fields


@lru_cache(32)
def _definitions(source: str) -> tuple[dict[int, list[Any]], dict[int, list[CodeType]]]:
    """The functions in a file by their first lines, as syntax trees and compiled."""
    try:
        module = ast.parse(source)
        top = compile(module, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}, {}
    trees: dict[int, list[Any]] = {}
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            decorators = getattr(node, "decorator_list", [])
            first_line = decorators[0].lineno if decorators else node.lineno
            trees.setdefault(first_line, []).append(_plain_tree(node))
    compiled: dict[int, list[CodeType]] = {}
    for code in _nested(top):
        compiled.setdefault(code.co_firstlineno, []).append(code)
    return trees, compiled


def _is_docstring(node: Any) -> bool:
    """Any statement that is nothing but text counts."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
    return False


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _bytecode(code: CodeType) -> str:
    kept = [each for each in dis.get_instructions(code) if each.opname not in _IGNORED_OPERATIONS]
    offsets = [each.offset for each in kept]
    lines = []
    for instruction in kept:
        argument = instruction.argval
        if instruction.opcode in dis.hasjrel:
            argument = bisect.bisect_left(offsets, argument)
        elif isinstance(argument, CodeType):
            argument = _bytecode(argument)
        elif isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))
        lines.append(f"{instruction.opname.replace('LOAD_METHOD', 'LOAD_ATTR')} {argument!r}")
    return "\n".join(lines)
