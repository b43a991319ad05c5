"""The one page that both the report and the dashboard show."""

import json
import re
from importlib.resources import files
from typing import Any

_SCRIPTS = (
    "state.js", "dom.js", "view.js", "saving.js", "charts.js", "curves.js", "ranking.js",
    "settings.js", "runs.js", "tasks.js", "live.js", "main.js",
)  # fmt: skip


def as_json(content: Any) -> str:
    """Fit to stand inside a script element."""
    return json.dumps(content, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def build_page(content: dict[str, Any] | None) -> str:
    """With no content, the page asks its server for it, again and again."""
    own = files(__name__)
    parts = {
        "style": (own / "page.css").read_text("utf-8"),
        "plotly": (files("plotly") / "package_data/plotly.min.js").read_text("utf-8"),
        "scripts": "\n".join((own / name).read_text("utf-8") for name in _SCRIPTS),
        "content": as_json(content),
    }
    template = (own / "page.html").read_text("utf-8")
    return re.sub(r"\{\{(\w+)\}\}", lambda found: parts[found[1]], template)
