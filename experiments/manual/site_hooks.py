"""MkDocs hooks that let one set of Markdown files serve both the repository and the site.

Links are written for the repository. A file outside docs/ that a page links to becomes a page too.
"""

import json
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
# Code matches first, so that code which looks like a link is left alone.
_LINK = re.compile(
    r"^```.*?^```|`[^`\n]+`|\]\((?P<path>[^)#:\s]+)(?=[)#])", re.DOTALL | re.MULTILINE
)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    waiting = ["README.md", *(f"docs/{page.src_uri}" for page in files.documentation_pages())]
    seen = set(waiting)
    while waiting:
        path = waiting.pop()
        markdown, linked = _relink(_as_markdown(path), path)
        known = files.get_file_from_path(_place_in_site(path))
        if known:
            known.content_string = markdown
        else:
            files.append(File.generated(config, _place_in_site(path), content=markdown))
        for target in sorted(linked - seen):
            # A link to nothing gets no page, and so fails the strict build.
            if not target.startswith("docs/") and (ROOT / target).is_file():
                waiting.append(target)
                seen.add(target)
    return files


def _place_in_site(path: str) -> str:
    if path == "README.md":
        return "index.md"
    if path.endswith(".ipynb"):
        return path.removesuffix(".ipynb") + ".md"
    if path.startswith("docs/") or path in ("CONTRIBUTING.md", "CHANGELOG.md"):
        return path.removeprefix("docs/")
    return f"source/{path}.md"


def _as_markdown(path: str) -> str:
    text = (ROOT / path).read_text(encoding="utf-8")
    if path.endswith(".md"):
        return text
    if path.endswith(".ipynb"):
        cells = []
        for cell in json.loads(text)["cells"]:
            source = "".join(cell["source"])
            cells.append(_fenced(source, "python") if cell["cell_type"] == "code" else source)
        cells.insert(1, f"To run this page, open `{path}`.")
        return "\n\n".join(cells)
    return f"# `{path}`\n\n{_fenced(text, Path(path).suffix.removeprefix('.'))}"


def _fenced(code: str, language: str) -> str:
    return f"```{language}\n{code.rstrip()}\n```"


def _relink(markdown: str, path: str) -> tuple[str, set[str]]:
    """The page with its links as the site needs them, and the repository's files that they name."""
    linked = set()
    folder = posixpath.dirname(_place_in_site(path)) or "."

    def relink(match: re.Match[str]) -> str:
        if not match["path"]:
            return match[0]
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), match["path"]))
        linked.add(target)
        return "](" + posixpath.relpath(_place_in_site(target), folder)

    return _LINK.sub(relink, markdown), linked
