"""The README's figures. The rest of that page is written by hand."""

from statistics import geometric_mean

from experiments.benchmarks.hardware import ROOT
from experiments.benchmarks.workloads import COMPARED
from experiments.manual.results import on_cpu
from experiments.manual.speed import speed_ratio

PAGE = ROOT / "README.md"
_START = "<!-- `make docs` writes from here -->"
_END = "<!-- to here -->"


def readme_page() -> str:
    """The README as it stands, with the text between its two marks written from the results."""
    before, rest = PAGE.read_text(encoding="utf-8").split(_START)
    _, after = rest.split(_END)
    return f"{before}{_START}\n{_speed_summary()} {_END}{after}"


def _speed_summary() -> str:
    entries = on_cpu("speed")
    workloads = [speed_ratio(entries[name], "rejax") for name in COMPARED]
    shapes = [speed_ratio(entry, "rejax") for entry in on_cpu("shapes").values()]
    hopper = speed_ratio(entries["hopper"], "brax")
    ant = speed_ratio(entries["ant"], "brax")
    cores = entries["hopper"]["hardware"]["cores"]
    return (
        f"  On {cores} cores, [our benchmarks](docs/speed.md#on-a-cpu) train at "
        f"{_span(workloads)} times the speed of the JAX library rejax, and networks of random\n"
        f"  shapes at {_span(shapes)} times ({geometric_mean(shapes):.1f} in the geometric mean). "
        f"Brax's hopper and ant train at {hopper:.1f} and {ant:.1f} times the speed of its own PPO."
    )


def _span(ratios: list[float]) -> str:
    return f"{min(ratios):.1f} to {max(ratios):.1f}"
