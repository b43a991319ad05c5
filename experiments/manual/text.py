"""The two templates, with a table or a paragraph for each `$name`."""

from pathlib import Path
from string import Template

from experiments.benchmarks.hardware import ROOT
from experiments.manual import gpu, learning, speed

PAGES = ROOT / "docs/speed.md", ROOT / "docs/scores.md"


def filled_in(page: Path) -> str:
    template = Template(Path(__file__).with_name(page.name).read_text(encoding="utf-8"))
    parts = vars(speed) | vars(gpu) | vars(learning)
    return template.substitute({name: parts[name]() for name in template.get_identifiers()})
