"""The page's parts on speed and memory."""

from collections.abc import Iterable
from statistics import geometric_mean, median
from typing import Any

import numpy as np

from experiments.benchmarks.feature_workloads import FEATURES, SIZES, Shape
from experiments.benchmarks.workloads import ACCELERATOR, BASELINES, COMPARED, CPU, ROBOTS, Workload
from experiments.manual.gpu import on_accelerators
from experiments.manual.results import Entries, hardware, on_cpu, table, with_range

_UNMEASURED = "**This is unmeasured.**"
_INTERFACES = ("command", "run", "bare")


def workloads() -> str:
    rows = []
    for name, work in CPU.items():
        more = [f"{key} {value}" for key, value in (work.more or {}).items() if value]
        if work.settings()["normalize_obs"]:  # a robot, with many settings
            more = [_layers(work.hidden)]
            if work.settings()["layer_norm"]:
                more.append("LayerNorm")
            more.append("normalisation")
        seeds = f"{work.seeds}"
        if name in ("seeds", "grid"):
            seeds += f" ({ACCELERATOR[name].seeds:,})"
        shape = f"{work.num_envs:,} × {work.rollout_steps}"
        rows.append(
            [name, work.env, seeds, shape, work.minibatches, ", ".join([work.activation, *more])]
        )
    return table(
        "Workload | Environment | Seeds (on a GPU) | Envs × steps | Minibatches | Network", rows
    )


def comparison() -> str:
    entries = on_cpu("speed")
    compared = {name: entries[name] for name in COMPARED}
    rows = []
    for name, entry in compared.items():
        speeds = [_speed(entry, way) for way in ("command", "library", "plain", "rejax")]
        rows.append([name, *speeds])
    heads = "Workload | Command | Library | Plain | rejax"
    return (
        f"{hardware(entries.values())}\n\n{_with_ratios(heads, rows, compared, 'rejax', 'plain')}"
    )


def shapes() -> str:
    entries = on_cpu("shapes")
    rows = []
    for entry in entries.values():
        work = Workload(**entry["workload"])
        network = f"{_layers(work.hidden)} {work.activation}"
        shape = f"{work.seeds} × {work.num_envs} × {work.rollout_steps}"
        speeds = (_speed(entry, x, ranges=False) for x in ("command", "rejax"))
        flops = entry["command"]["flops_a_step"] * entry["command"]["steps_per_second"]
        share = f"{flops / 1e9 / entry['peak_gigaflops']:.0%}"
        rows.append([work.env, shape, str(work.minibatches), network, *speeds, share])
    heads = "Environment | Members × envs × steps | Minibatches | Layers | Command | rejax"
    return _with_ratios(f"{heads} | Of the ceiling", rows, entries, "rejax")


def robots() -> str:
    entries = {name: on_cpu("speed")[name] for name in ROBOTS}
    rows = []
    for name, entry in entries.items():
        rows.append([name, _speed(entry, "command"), _speed(entry, "brax")])
    return _with_ratios("Workload | Command | Brax", rows, entries, "brax")


def baseline_speeds() -> str:
    entries = {name: on_cpu("speed")[name] for name in BASELINES}
    rows = []
    for entry in entries.values():
        work = Workload(**entry["workload"])
        shape = f"{work.seeds} × {work.num_envs} × {work.rollout_steps}"
        described = [f"{work.algorithm.upper()}, {work.env}", shape, _layers(work.hidden)]
        rows.append([*described, _speed(entry, "command"), _speed(entry, "rejax")])
    heads = "Workload | Members × envs × steps | Layers | Command | rejax"
    return _with_ratios(heads, rows, entries, "rejax")


def others() -> str:
    """The workloads that no other table shows."""
    rows = []
    for name, entry in on_cpu("speed").items():
        if name in (*COMPARED, *ROBOTS, *BASELINES):
            continue
        if "command" in entry and "release" not in entry:
            rows.append([name, _speed(entry, "command")])
        if "mingru" in entry:
            rows.append([f"{name}, with mingru", _speed(entry, "mingru")])
    return table("Workload | Command", rows)


def _layers(widths: Iterable[int]) -> str:
    return "×".join(str(width) for width in widths)


def _speed(entry: dict[str, Any], contender: str, ranges: bool = True) -> str:
    if contender not in entry:
        return ""
    runs = [run / 1000 for run in entry[contender]["runs"]]
    digits = 1 if median(runs) < 20 else 0
    return with_range(runs if ranges else [median(runs)], digits)


def _with_ratios(heads: str, rows: list[list[str]], entries: Entries, *peers: str) -> str:
    means = ["geometric mean"] + [""] * (len(rows[0]) - 1)
    for peer in peers:
        heads += f" | ÷ {peer}"
        ratios = []
        for row, entry in zip(rows, entries.values(), strict=True):
            if "command" in entry and peer in entry:
                ratios.append(speed_ratio(entry, peer))
                row.append(f"**{ratios[-1]:.2f}**")
            else:
                row.append("")
        means.append(f"**{geometric_mean(ratios):.2f}**" if ratios else "")
    return table(heads, [*rows, means])


def speed_ratio(entry: dict[str, Any], peer: str) -> float:
    return entry["command"]["steps_per_second"] / entry[peer]["steps_per_second"]


def against_release() -> str:
    entries = {n: x for n, x in on_cpu("speed").items() if "command" in x and "release" in x}
    if not entries:
        return _UNMEASURED
    rows = []
    for name, entry in entries.items():
        row = [name, _speed(entry, "command"), _speed(entry, "release")]
        row.append(f"**{speed_ratio(entry, 'release'):.2f}**")
        for figure in ("compile_seconds", "process_peak_mb"):
            row.append(f"{entry['command'][figure]} / {entry['release'][figure]}")
        rows.append(row)
    commits = " and ".join(sorted({x["release"]["commit"] for x in entries.values()}))
    heads = "Workload | Command | Release | ÷ release | Compilation, s | Process peak, MB"
    return f"{hardware(entries.values())} The release is commit {commits}.\n\n{table(heads, rows)}"


def features() -> str:
    entries = on_cpu("features")
    if not entries:
        return _UNMEASURED
    parts = [hardware(entries.values())]
    heads = "Kind | Feature | Command | Share | `pj.run` | Share | Bare | Share | Compilation, s"
    for size in SIZES:
        rows = []
        used = set()
        for name, feature in FEATURES.items():
            found = [entries.get(f"{name}, {size}, {each}") for each in _INTERFACES]
            if any(found):
                rows.append([feature.kind, name, *_feature_cells(found)])
                used |= {_describe_shape(Shape(**x["shape"])) for x in found if x}
        if rows:
            parts.append(f"The {size} shape has {'; or '.join(sorted(used))}.")
            parts.append(table(heads, rows))
    return "\n\n".join(parts)


def _feature_cells(by_interface: list[dict[str, Any] | None]) -> list[str]:
    cells = []
    compilations = []
    for entry in by_interface:
        if entry is None:
            cells += ["", ""]
            compilations.append("–")
        else:
            cells += [f"{entry['steps_per_second'] / 1000:.1f}", f"{entry['share_of_ceiling']:.0%}"]
            compilations.append(
                f"{entry['compile_seconds']}{' (warm)' if entry['is_warm'] else ''}"
            )
    return [*cells, " / ".join(compilations)]


def _describe_shape(shape: Shape) -> str:
    return (
        f"{shape.seeds} × {shape.num_envs} × {shape.rollout_steps} members, environments and "
        f"steps, {shape.inputs} inputs, {shape.actions} actions, and layers of "
        + _layers(shape.hidden)
    )


def calls() -> str:
    entries = on_cpu("calls")
    rows = []
    if not entries:
        return _UNMEASURED
    for name, entry in sorted(entries.items()):
        call, size = name.split(", ")
        first, again = 1000 * entry["first_seconds"], 1000 * entry["again_seconds"]
        rows.append([f"`{call}`", size, f"{first:,.0f}", f"{again:,.2f}"])
    heads = "Call | Shape | First, ms | Again, ms"
    return f"{hardware(entries.values())}\n\n{table(heads, rows)}"


def host() -> str:
    entries = on_cpu("host")
    rows = []
    for entry in entries.values():
        work = entry["workload"]
        ours, theirs = (np.divide(entry[name]["runs"], 1000) for name in ("command", "sb3"))
        turns = ours / theirs
        ratio = f"**{median(ours) / median(theirs):.1f}** ({turns.min():.1f}–{turns.max():.1f})"
        shape = f"{work['num_envs']} × {work['rollout_steps']:,}"
        speeds = (with_range(x.tolist(), 1) for x in (ours, theirs))
        rows.append([work["env"].partition("/")[2], shape, work["minibatches"], *speeds, ratio])
    peer = "Stable-Baselines3 {version} had torch {torch} and Python {python}.".format(
        **entry["sb3"]
    )
    heads = "Environment | Envs × steps | Minibatches | Command | Stable-Baselines3 | Ratio"
    return f"{hardware(entries.values())} {peer}\n\n{table(heads, rows)}"


def profile() -> str:
    parts = []
    for entries in [on_cpu("speed"), *on_accelerators()]:
        rows = []
        entries = {n: x for n, x in entries.items() if n not in (*BASELINES, *ROBOTS)}
        for name, entry in entries.items():
            command = entry["command"]
            ceiling = ["", "", ""]
            if "flops_a_step" in command and "peak_gigaflops" in entry:
                most = 1e9 * entry["peak_gigaflops"] / command["flops_a_step"]
                reached = f"**{command['steps_per_second'] / most:.0%}**"
                ceiling = [f"{entry['peak_gigaflops']:,}", f"{most / 1000:.0f}", reached]
            order = ("gradient", "epochs", "rollout", "values", "waiting", "other")
            shares = [
                f"{command['shares'][part]:.0%}" if "shares" in command else "" for part in order
            ]
            rows.append([name, *ceiling, *shares])
        heads = "Workload | Peak GFLOP/s | Ceiling | Reached | Gradient | Rest of the epochs | "
        heads += "Rollout | Values | Waiting | Other"
        parts.append(f"{hardware(entries.values())}\n\n{table(heads, rows)}")
    return "\n\n".join(parts)


def memory() -> str:
    figures = ("process_peak_mb", "device_buffers_mb", "compile_seconds")
    rows = []
    for name in (*COMPARED, *ROBOTS):
        entry = on_cpu("speed")[name]
        sides = [entry[contender] for contender in ("command", "rejax") if contender in entry]
        row = [name]
        for figure in figures:
            row.append(" / ".join(str(side[figure]) for side in sides))
        rows.append(row)
    return table("Workload | Process peak, MB | Device buffers, MB | Compilation, s", rows)


def start() -> str:
    entries = on_cpu("start")
    rows = []
    for name, entry in entries.items():
        cache = name.partition(", ")[2]
        ratios = []
        for other in ("rejax, cold", f"release, {cache}"):
            if other in entries:
                ratio = median(entry["seconds"]) / median(entries[other]["seconds"])
                ratios.append(f"{ratio:.2f}")
            else:
                ratios.append("")
        figures = [max(entry["process_peak_mb"]), min(entry["worst_return"])]
        rows.append([name, with_range(entry["seconds"], 1), *ratios, *figures])
    heads = "Process, cache | Seconds | ÷ rejax, cold | ÷ release | Peak, MB | Worst seed"
    return f"{hardware(entries.values())}\n\n{table(heads, sorted(rows))}"


def folder() -> str:
    entries = on_cpu("runs")
    cost, growth = entries["overhead"], entries["growth"]
    seconds = {name: with_range(x, 1) for name, x in cost["seconds"].items()}
    rows = [[f"{int(n):,}", *x.values()] for n, x in growth["by_members"].items()]
    heads = "Members | Training, s | Whole process, s | Peak, MB | Folder, MB"
    return (
        f"{hardware([cost, growth])}\n\n"
        f"With its logs and checkpoints, the command trains {cost['members']} members in "
        f"{seconds['command']} seconds. That is {cost['command_over_placed']:.2f} times as long as "
        "`ppo.train` alone, sharded and batched in the same way, and "
        f"{cost['command_over_bare']:.2f} times a bare `jit(vmap(ppo.train))`. "
        f"This table shows how a run of {growth['iterations']} iterations grows with its members:"
        f"\n\n{table(heads, rows)}"
    )


def report() -> str:
    entries = on_cpu("report")
    rows = [[n, x["megabytes"], x["write_seconds"], x["draw_seconds"]] for n, x in entries.items()]
    heads = "Members | MB | Written in, s | Drawn in, s"
    return f"{hardware(entries.values())}\n\n{table(heads, rows)}"
