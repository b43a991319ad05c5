"""The one page that both the report and the dashboard show."""

import json
import re
from importlib.resources import files
from typing import Any

# They are joined into one script, in this order, and so share their top-level names.
_SCRIPTS = (
    "state.js",
    "dom.js",
    "view.js",
    "saving.js",
    "charts.js",
    "curves.js",
    "ranking.js",
    "settings.js",
    "runs.js",
    "tasks.js",
    "live.js",
    "main.js",
)


def as_json(content: Any) -> str:
    """JSON that can stand inside a script element, since no name in it can close that element."""
    text = json.dumps(content, allow_nan=False, separators=(",", ":"))
    return text.replace("<", "\\u003c")


def build_page(content: dict[str, Any] | None) -> str:
    """The whole page as HTML. If `content` is None, the page polls its server for it."""
    folder = files(__name__)
    parts = {
        "style": (folder / "page.css").read_text("utf-8"),
        "plotly": (files("plotly") / "package_data/plotly.min.js").read_text("utf-8"),
        "scripts": "\n".join((folder / name).read_text("utf-8") for name in _SCRIPTS),
        "content": as_json(content),
    }
    template = (folder / "page.html").read_text("utf-8")
    # All slots are filled in one pass, since a run's name may itself look like a {{slot}}.
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], template)
