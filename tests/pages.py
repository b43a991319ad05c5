"""A real browser, and ways to read what the report and the dashboard show in it.

Tests import it before pytest loads it as a plugin, hence PYTEST_DONT_REWRITE.
"""

import io
import threading
from contextlib import contextmanager
from xml.etree import ElementTree

import pandas as pd
import pytest

from experiments.benchmarks.browser import CHROMIUM, chromium, wait_until_drawn
from purejaxppo.viz.page.dashboard import Dashboard
from purejaxppo.viz.page.report import write_report

ODD = "</script><b>&amp;$x$ %{y} {{style}}"


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip(
            "Chromium isn't installed, so the page wasn't tested. Set CHROMIUM to its path."
        )
    with chromium() as started:
        yield started


@pytest.fixture
def visit(browser):
    """Opens an address. The test fails on any console message, or a request to anywhere else."""
    problems = []
    with browser.new_context(viewport={"width": 1300, "height": 1000}) as context:

        def open_page(address):
            context.set_offline(address.startswith("file:") and not context.pages)
            page = context.new_page()
            page.on("console", lambda message: problems.append(message.text))
            page.on("pageerror", problems.append)
            own = (address.partition("#")[0], "data:", "blob:")
            page.on("request", lambda r: r.url.startswith(own) or problems.append(r.url))
            page.goto(address)
            wait_until_drawn(page)
            return page

        yield open_page
    assert not problems, problems


def report_of(*runs, **how):
    out = runs[0].parent / f"{runs[0].name}.html"
    return write_report(runs, out, **{"replay": False, "run_code": False} | how).as_uri()


def lines(page, chart="#curves"):
    """The named lines that are really in the picture."""
    drawn = "(c) => [...document.querySelectorAll(`${c} .scatterlayer .trace`)]"
    traces = page.evaluate(f"{drawn}.map((node) => node.__data__[0].trace._input)", chart)
    return {each["meta"]: each["y"] for each in traces if "meta" in each}


def colours(page):
    return page.eval_on_selector(
        "#curves", "(c) => Object.fromEntries(c.legend.map((x) => [x.text, x.color]))"
    )


def count_traces(page):
    return page.locator("#curves .scatterlayer .trace").count()


@contextmanager
def serving(*sources, run_code=False):
    with Dashboard(sources, 0, run_code) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def span(page, axis="x", chart="#curves"):
    return page.eval_on_selector(chart, f"(node) => node._fullLayout.{axis}axis.range")


def zoom(page, start, end):
    """Drags across the learning curves, between two shares of their width."""
    area = page.locator("#curves .nsewdrag")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + start * box["width"], box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], box["y"] + box["height"] / 2, steps=3)
    page.mouse.up()
    wait_for(page, "location.hash.includes('zoom')")


def wait_for(page, condition):
    """A dashboard is made to ask for news at once."""
    page.wait_for_function(f"() => (live.wake(), {condition})", polling=100, timeout=120_000)


def wait_for_text(page, selector, text):
    node = f"document.querySelector({selector!r})"
    wait_for(page, f"{node}?.checkVisibility() && {node}.textContent.includes({text!r})")


def verdicts(page):
    return page.locator(".verdict:visible").all_inner_texts()


def ranking(page):
    """Each row's cells: its rank, group, score, interval, seeds and so on."""
    rows = page.locator("#ranking tr:has(td)").all_inner_texts()
    return [[cell.strip() for cell in row.split("\t")] for row in rows]


def save(page, selector, kind):
    """Presses the button under a chart or a table, and gives the file's name and content."""
    with page.expect_download() as started:
        page.locator(selector).first.locator("xpath=ancestor::figure").locator(
            f"[data-save={kind}]"
        ).click()
    return started.value.suggested_filename, started.value.path().read_bytes()


def saved_table(page, selector):
    return pd.read_csv(io.BytesIO(save(page, selector, "CSV")[1]))


def texts_in(picture):
    return ["".join(x.itertext()) for x in ElementTree.fromstring(picture).findall(".//{*}text")]
