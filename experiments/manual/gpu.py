"""The page's parts on GPUs."""

from statistics import geometric_mean
from typing import Any

from experiments.benchmarks.speed import CONTENDERS
from experiments.benchmarks.workloads import COMPARED
from experiments.manual.results import Entries, by_device, hardware, table, with_range


def on_accelerators() -> list[Entries]:
    return [x for device, x in by_device("speed").items() if not device.startswith("cpu")]


def gpu_speed() -> str:
    return "\n\n".join(map(_speeds, on_accelerators())) or "**GPU and TPU speed is unmeasured.**"


def _speeds(entries: Entries) -> str:
    def cell(entry: dict[str, Any], contender: str) -> str:
        if contender not in entry:
            return "failed" if contender in entry.get("failed", {}) else ""
        text = with_range([run / 1e6 for run in entry[contender]["runs"]], 2)
        # Beside the peer at its best, with or without command buffers.
        peers = [x["steps_per_second"] for name, x in entry.items() if name.startswith("rejax")]
        if peers and not contender.startswith("rejax"):
            text += f", **{entry[contender]['steps_per_second'] / max(peers):.1f}×**"
        return text

    rows = []
    for contender in CONTENDERS:
        cells = [cell(entry, contender) for entry in entries.values()]
        if any(cells):
            rows.append([contender, *cells])
    speeds = table(" | ".join(["Contender", *entries]), rows)
    legend = "Millions of steps a second, and the ratio to the faster row of rejax:"
    return f"{hardware(entries.values())} {legend}\n\n{speeds}"


def counts() -> str:
    entries = by_device("counts")["h100"]
    rows = []
    ratios = []
    for name in COMPARED:
        peer, ours = entries[name]["rejax"], entries[name]["plain"]
        ratios.append(peer["kernels"] / ours["kernels"])
        kernels = f"{ours['kernels']:,} (**{ratios[-1]:.1f}×** fewer)"
        buffers = f"{_megabytes(peer)} / {_megabytes(ours)}"
        rows.append([name, f"{peer['kernels']:,}", kernels, buffers])
    rows.append(["geometric mean", "", f"**{geometric_mean(ratios):.1f}×** fewer", ""])
    return table("Workload | rejax | Ours | Buffers, MB: rejax / ours", rows)


def other_counts() -> str:
    rows = []
    for name, entry in by_device("counts")["h100"].items():
        if name in COMPARED:
            continue
        for program, counted in entry.items():
            if program != "jax":  # that key holds the version
                rows.append([name, program, f"{counted['kernels']:,}", _megabytes(counted)])
    return table("Workload | Program | Kernels | Buffers, MB", rows)


def counted_with() -> str:
    return " and ".join(sorted({entry["jax"] for entry in by_device("counts")["h100"].values()}))


def _megabytes(program: dict[str, Any]) -> str:
    size = program["buffers_mb"]
    return f"{size:,.1f}" if size < 100 else f"{size:,.0f}"
