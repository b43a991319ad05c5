"""Write the API reference from the source.

In the template, a line `$reference NAME` stands for that name's signature and docstring. For a
class, `only` or `except` may follow, with the names of some methods. There, `__init__` stands for
the constructor, or for the fields of a class that has none.
"""

import ast
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[2] / "docs/api.md"
TEMPLATE = Path(__file__).with_name("api.md")
_LINE_LENGTH = 88
_LISTS = ("Args:", "Attributes:", "Raises:")
_PARAGRAPHS = ("Returns:", "Yields:", "Example:")


def api_page() -> str:
    template = TEMPLATE.read_text(encoding="utf-8")
    return re.sub(
        r"^\$reference (.+)$", lambda line: _entry(*line[1].split()), template, flags=re.MULTILINE
    )


def _entry(path: str, rule: str = "except", *listed: str) -> str:
    """The section on `purejaxppo.PATH`."""
    target = pkgutil.resolve_name(f"purejaxppo.{path}")
    name = _name_in_use(path)
    definition = _definition_of(target)
    if isinstance(definition, ast.FunctionDef):
        return _section(f"### `{name}`", _signature(name, definition), definition)

    methods = _methods_of(target)
    if rule == "only":
        shown = list(listed)
    else:
        public = [method for method in methods if not method.startswith("_")]
        shown = [method for method in ["__init__", *public] if method not in listed]

    constructor = ""
    if "__init__" in shown:
        shown.remove("__init__")
        if "__init__" in methods:
            constructor = _signature(name, methods["__init__"])
        else:
            constructor = _fields(target, definition)

    sections = [_section(f"### class `{name}`", constructor, definition)]
    for method in shown:
        full_name = f"{definition.name}.{method}"
        signature = _signature(full_name, methods[method])
        sections.append(_section(f"#### `{full_name}`", signature, methods[method]))
    return "\n\n".join(sections)


def _name_in_use(path: str) -> str:
    """How a user writes it: `pj.run`, `core.gae`, or `Diagnosis` for what is never imported."""
    parts = path.split(".")
    if len(parts) == 1:
        return f"pj.{path}"
    if len(parts) == 2:
        return path
    return parts[-1]


def _source_lines(target: Any) -> list[str]:
    return Path(inspect.getfile(inspect.unwrap(target))).read_text(encoding="utf-8").splitlines()


def _definition_of(target: Any) -> ast.FunctionDef | ast.ClassDef:
    """It is read from the source, where annotations still have the names that were written."""
    module = ast.parse("\n".join(_source_lines(target)))
    by_name = {}
    for node in module.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            by_name[node.name] = node  # the implementation replaces the overloads before it
    return by_name[target.__name__]


def _methods_of(cls: type) -> dict[str, ast.FunctionDef]:
    """With those that it inherits from the package's own classes."""
    methods: dict[str, ast.FunctionDef] = {}
    for owner in reversed(cls.__mro__):
        if not owner.__module__.startswith("purejaxppo."):
            continue
        for node in _definition_of(owner).body:
            if isinstance(node, ast.FunctionDef):
                methods[node.name] = node
    return methods


def _fields(cls: type, definition: ast.ClassDef) -> str:
    """The public fields as they are written, with the comments beside them."""
    source = _source_lines(cls)
    lines = []
    for node in definition.body:
        if isinstance(node, ast.AnnAssign) and not ast.unparse(node.target).startswith("_"):
            lines += source[node.lineno - 1 : node.end_lineno]
    if not lines:
        return ""
    return "\n".join([f"class {definition.name}:", *lines])


def _signature(name: str, function: ast.FunctionDef) -> str:
    returns = "" if function.returns is None else ast.unparse(function.returns)
    if any(ast.unparse(node).endswith("property") for node in function.decorator_list):
        return f"{name}: {returns}"

    ending = f") -> {returns}" if returns and function.name != "__init__" else ")"
    parameters = _parameters(function.args)
    one_line = f"{name}({', '.join(parameters)}{ending}"
    if len(one_line) <= _LINE_LENGTH:
        return one_line
    return "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), ending])


def _parameters(arguments: ast.arguments) -> list[str]:
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults: list[ast.expr | None] = [None] * (len(positional) - len(arguments.defaults))
    defaults += arguments.defaults

    parameters = []
    for argument, default in zip(positional, defaults, strict=True):
        if argument.arg not in ("self", "cls"):
            parameters.append(_parameter(argument, default))
            if arguments.posonlyargs and argument is arguments.posonlyargs[-1]:
                parameters.append("/")
    if arguments.vararg:
        parameters.append(f"*{ast.unparse(arguments.vararg)}")
    elif arguments.kwonlyargs:
        parameters.append("*")
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        parameters.append(_parameter(argument, default))
    if arguments.kwarg:
        parameters.append(f"**{ast.unparse(arguments.kwarg)}")
    return parameters


def _parameter(argument: ast.arg, default: ast.expr | None) -> str:
    if default is None:
        return ast.unparse(argument)
    return f"{ast.unparse(argument)} = {ast.unparse(default)}"


def _section(heading: str, signature: str, definition: ast.FunctionDef | ast.ClassDef) -> str:
    parts = [heading]
    if signature:
        parts.append(f"```py\n{signature}\n```")
    docstring = ast.get_docstring(definition)
    if docstring:
        parts.append(as_markdown(docstring))
    return "\n\n".join(parts)


def as_markdown(docstring: str) -> str:
    """Turn the sections of a docstring in Google's style into lists and paragraphs."""
    # The tests run `python` blocks, and a docstring's example is only a fragment.
    docstring = docstring.replace("```python", "```py")
    titles = "|".join(_LISTS + _PARAGRAPHS)
    section = re.compile(rf"^({titles})\n((?:\n*^    .*)+)", re.MULTILINE)
    return section.sub(lambda match: _docstring_section(match[1], match[2]), docstring)


def _docstring_section(title: str, body: str) -> str:
    body = textwrap.dedent(body)
    if title in _LISTS:
        # An item begins at the margin, and its further lines are indented.
        body = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", body, flags=re.MULTILINE)
    return f"**{title}**\n\n{body}"
