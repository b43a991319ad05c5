"""A report of 1,000 members × 1,000 invented iterations.

python -m experiments.benchmarks.report_size
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from experiments.benchmarks.browser import chromium, wait_until_drawn
from experiments.benchmarks.hardware import RESULTS, record
from experiments.benchmarks.invented_run import invent_run
from purejaxppo.viz.page.report import write_report

_GRID = {"lr": np.geomspace(1e-4, 1e-2, 10), "clip": np.linspace(0.1, 0.5, 5), "gamma": [0.9, 0.99]}
_RANGES = {"lr": "log:1e-4..1e-2", "clip": "0.1..0.5", "gamma": "0.9..0.99"}
LAYOUTS: dict[str, dict[str, Any]] = {
    "1,000 seeds": {"seeds": 1000},
    "100 points × 10 seeds": {"seeds": 10, "sweep": _GRID},
    "500 points × 2 seeds": {"seeds": 2, "sweep": _RANGES, "samples": 500},
}


def seconds_to_draw(browser: Any, report: Path) -> float:
    """From a new tab to the first frame after every chart is complete."""
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        started = time.perf_counter()
        page.goto(report.as_uri())
        wait_until_drawn(page)
        page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS)
    given = parser.parse_args()
    for name, layout in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as folder, chromium() as browser:
            invent_run(Path(folder), 1000, **layout)
            started = time.perf_counter()
            report = write_report([folder], None, replay=False, run_code=False)
            result = {
                "write_seconds": round(time.perf_counter() - started, 1),
                "megabytes": round(report.stat().st_size / 1e6, 1),
                "draw_seconds": round(
                    statistics.median(seconds_to_draw(browser, report) for _ in range(3)), 1
                ),
            }
        record("report", name, result, given.out)
        print(name, result, flush=True)


if __name__ == "__main__":
    main()
