import base64
import io
import re

import nbclient
import nbformat
import pytest
from helpers import ROOT, needs_opengl
from PIL import Image

# What replaces each notebook's sizes, and how many figures and videos it must then show.
# Each run draws one figure as it trains.
REDUCED = {
    "quickstart": ("SEEDS, STEPS = 2, 20_000", 2, 1),
    "search": ("SEEDS, POPULATION, STEPS = 2, 4, 14_000", 6, 0),
    "custom": ("SEEDS, STEPS = 2, 4096", 2, 1),
    "own_algorithm": ("SEEDS, STEPS = 2, 2048", 2, 0),
    "brax": ("SEEDS, ENVS, STEPS = 1, 16, 1024", 2, 1),
    "memory_and_agents": ("SEEDS, STEPS = 1, 2048", 4, 1),
}
NOTEBOOKS = sorted({path.stem for path in ROOT.glob("notebooks/*.ipynb")} - {"meta_learning"})


@pytest.fixture(autouse=True)
def inline_figures(monkeypatch):
    """Importing envpool chooses a backend without figures, which a kernel would inherit."""
    monkeypatch.delenv("MPLBACKEND", raising=False)


def outputs_of(name, sizes):
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
    [cell] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    cell.source += f"\n{sizes}"
    nbclient.execute(notebook, cwd=ROOT / "notebooks", timeout=600)
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@pytest.mark.optimised
def test_both_kinds_of_meta_learning_find_the_known_answer():
    outputs = outputs_of("meta_learning", "POPULATION, META_STEPS = 8, 15")
    found = re.findall(r"lean = (\S+)", "".join(output.get("text", "") for output in outputs))
    assert [float(x) for x in found] == pytest.approx([-0.6, -0.6], abs=0.15)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 1


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_opengl] * (name == "brax")) for name in NOTEBOOKS]
)
def test_a_notebook_runs_and_shows_its_figures_and_videos(name):
    sizes, figures, videos = REDUCED[name]
    outputs = outputs_of(name, sizes)
    assert "steps/s" in "".join(output.get("text", "") for output in outputs)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == figures
    html = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert "95% confidence interval" in html
    gifs = re.findall(r"data:image/gif;base64,([^\"]+)", html)
    assert len(gifs) == videos
    assert all(Image.open(io.BytesIO(base64.b64decode(gif))).n_frames > 1 for gif in gifs)
