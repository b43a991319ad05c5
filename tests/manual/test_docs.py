import inspect
import re
import sys
import types

import jax
import pytest
from helpers import ROOT

import purejaxppo as pj
from experiments.manual import api, gpu, readme, reference, results, text, walkthrough
from purejaxppo import core
from purejaxppo.experiment.plan import plan
from purejaxppo.experiment.presets import PRESETS, describe_preset

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    """The examples. A block with a title is an excerpt of the source, and isn't one."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def example_pages():
    quick = "agents", "extending", "recipes"  # they compile much and train little
    return [
        pytest.param(page, id=page.name, marks=[pytest.mark.optimised] * (page.stem not in quick))
        for page in PAGES
        if blocks(page, "python")
    ]


@pytest.mark.parametrize("page", example_pages())
def test_a_pages_examples_run_and_pass_their_own_assertions(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for code in blocks(page, "python"):
        exec(compile(code, str(page), "exec"), vars(module))
    assert "pj" in vars(module)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_a_pages_experiment_files_are_valid_and_its_links_lead_somewhere(page, tmp_path):
    for block in blocks(page, "toml"):
        (tmp_path / "example.toml").write_text(block)
        assert plan(tmp_path / "example.toml", {}).members
    without_code = re.sub(r"`[^`\n]+`", "", prose(page))
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", without_code):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(linked), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_generated_pages_are_what_the_code_and_the_results_say():
    assert reference.PAGE.read_text() == reference.settings_page(), "Run make docs."
    assert walkthrough.PAGE.read_text() == walkthrough.walkthrough_page(), "Run make docs."
    assert api.PAGE.read_text() == api.api_page(), "Run make docs."
    assert readme.PAGE.read_text() == readme.readme_page(), "Run make docs."
    for page in text.PAGES:
        assert page.read_text() == text.filled_in(page), "Run make docs."


def test_a_cards_results_reach_the_page():
    def entry(**runs):
        card = {"platform": "gpu", "device": "Card", "matmul_precision": "default"}
        host = {"cores": 1, "processor": "x86", "jax": "0", "python": "3"}
        timed = {name: {"runs": x, "steps_per_second": x[1]} for name, x in runs.items()}
        return {"hardware": card | host} | timed

    entries = {
        "clear": entry(command=[1e6, 2e6, 3e6], bfloat16=[4e6, 5e6, 6e6], rejax=[1e6] * 3),
        "overlapping": entry(command=[1e6, 2e6, 5e6], bfloat16=[4e6, 5e6, 6e6]),
        "crashed": entry(command=[1e6] * 3) | {"failed": {"bfloat16": "exit status 1"}},
    }
    row = "| bfloat16 | 5.00 (4.00–6.00), **5.0×** | 5.00 (4.00–6.00) | failed |"
    assert row in gpu._speeds(entries)


def test_the_api_reference_has_every_public_name():
    page = api.TEMPLATE.read_text()
    entries = re.findall(r"^\$reference (\w+)(?: .*)?$", page, re.MULTILINE)
    assert sorted(entries) == sorted(pj.__all__)
    assert all(f"`pj.{name}`" in page for name in pj.__all__)
    parts = [n for n, x in vars(core).items() if n[0] != "_" and type(x) is not types.ModuleType]
    assert [name for name in parts if f"`{name}`" not in page] == []


def test_the_api_reference_shows_each_parameter_of_a_function_in_order():
    page = api.api_page()
    for name in pj.__all__:
        function = getattr(pj, name)
        if inspect.isclass(function):
            continue
        [signature] = re.findall(rf"^### `pj.{name}`\n\n```py\npj.(.*?)\n```", page, re.S | re.M)
        namespace = {}
        # A default may name a constant of its own module.
        without_defaults = re.sub(r" = [\w.]+", " = None", signature)
        exec(f"from __future__ import annotations\ndef {without_defaults}: ...", namespace)
        shown = inspect.signature(namespace[name]).parameters.values()
        real = inspect.signature(function).parameters.values()
        assert [(p.name, p.kind, p.default is p.empty) for p in shown] == [
            (p.name, p.kind, p.default is p.empty) for p in real
        ]


def test_the_manuals_whole_algorithm_passes_the_trainers_checks(tmp_path):
    code = blocks(ROOT / "docs/own_algorithm.md", "py")[0]
    (tmp_path / "mine.py").write_text(code)
    trainer = pj.Trainer("CartPole-v1", pj.Config(algorithm=tmp_path / "mine.py"))
    assert "value_loss" in jax.eval_shape(trainer.train, jax.random.key(0))[1]


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_is_valid_and_says_so_if_it_is_unmeasured(name):
    steps, scored = plan(name, {}).members[0].config.total_steps, results.current_scores().get(name)
    assert ("Unmeasured" in describe_preset(name)) == (not scored)
    if scored:
        assert ("Never run at full" in describe_preset(name)) == (scored["steps"] < 0.9 * steps)
