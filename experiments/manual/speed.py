"""The page's parts on speed and memory."""

from statistics import geometric_mean, median

import numpy as np

from experiments.benchmarks.workloads import ACCELERATOR, COMPARED, CPU
from experiments.manual.gpu import on_accelerators
from experiments.manual.results import Entries, by_device, hardware, on_cpu, table, with_range


def workloads() -> str:
    rows = []
    for name, work in CPU.items():
        more = [f"{key} {value}" for key, value in (work.more or {}).items()]
        seeds = f"{work.seeds}" + f" ({ACCELERATOR[name].seeds:,})" * (name in ("seeds", "grid"))
        shape = f"{work.num_envs:,} × {work.rollout_steps}"
        rows.append(
            [name, work.env, seeds, shape, work.minibatches, ", ".join([work.activation, *more])]
        )
    return table(
        "Workload | Environment | Seeds (on a GPU) | Envs × steps | Minibatches | Network", rows
    )


def comparison() -> str:
    on_cpus = (x for device, x in by_device("speed").items() if device.startswith("cpu"))
    return "\n\n".join(map(_comparison, on_cpus))


def _comparison(entries: Entries) -> str:
    rows, ratios, contenders = [], [], ("command", "library", "rejax")
    for name, entry in entries.items():
        runs = {c: np.divide(entry[c]["runs"], 1000) for c in contenders if c in entry}
        row = [name, *(with_range(runs[c].tolist()) if c in runs else "" for c in contenders), ""]
        if "rejax" in runs:
            ratios.append(median(runs["command"]) / median(runs["rejax"]))
            turns = runs["command"] / runs["rejax"]
            row[-1] = f"**{ratios[-1]:.2f}** ({turns.min():.2f}–{turns.max():.2f})"
        rows.append(row)
        if "mingru" in entry:
            speeds = [run / 1000 for run in entry["mingru"]["runs"]]
            rows.append([f"{name}, with minGRU", with_range(speeds), "", "", ""])
    rows.insert(len(COMPARED), ["geometric mean", "", "", "", f"**{geometric_mean(ratios):.2f}**"])
    text = table("Workload | Command | Library | rejax | Command ÷ rejax", rows)
    return f"{hardware(entries.values())}\n\n{text}"


def host() -> str:
    entries, rows = on_cpu("host"), []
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
        for name, entry in entries.items():
            own, ceiling = entry["command"], ["", "", ""]
            if "flops_a_step" in own:
                most = 1e9 * entry["peak_gigaflops"] / own["flops_a_step"]
                reached = f"**{own['steps_per_second'] / most:.0%}**"
                ceiling = [f"{entry['peak_gigaflops']:,}", f"{most / 1000:.0f}", reached]
            order = ("products", "epochs", "environment", "rollout", "waiting", "other")
            shares = [f"{own['shares'][part]:.0%}" if "shares" in own else "" for part in order]
            rows.append([name, *ceiling, *shares])
        heads = "Workload | Peak GFLOP/s | Ceiling | Reached | Products | Rest of the epochs | "
        heads += "Environment | Rest of the rollout | Waiting | Other"
        parts.append(f"{hardware(entries.values())}\n\n{table(heads, rows)}")
    return "\n\n".join(parts)


def memory() -> str:
    figures, rows = ("process_peak_mb", "device_buffers_mb", "compile_seconds"), []
    for name in COMPARED:
        ours, theirs = (on_cpu("speed")[name][each] for each in ("command", "rejax"))
        rows.append([name, *(f"{ours[figure]} / {theirs[figure]}" for figure in figures)])
    return table("Workload | Process peak, MB | Device buffers, MB | Compilation, s", rows)


def start() -> str:
    entries, rows = on_cpu("start"), []
    for name, entry in entries.items():
        share = median(entry["seconds"]) / median(entries["rejax, cold"]["seconds"])
        figures = [max(entry["process_peak_mb"]), min(entry["worst_return"])]
        rows.append([name, with_range(entry["seconds"], 1), f"{share:.2f}", *figures])
    heads = "Process, cache | Seconds | ÷ rejax, cold | Peak, MB | Worst seed"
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
        f"Over {growth['iterations']} iterations:\n\n{table(heads, rows)}"
    )


def kills() -> str:
    entries, names = on_cpu("kills"), ("SIGKILL", "SIGTERM", "SIGINT")
    rows = [
        [kind, *(x["signals"].get(name, 0) for name in names), x["equal_copies"]]
        for kind, x in entries.items()
    ]
    heads = " | ".join(["Kind", *names, "Copies finished, all equal"])
    return f"{hardware(entries.values())}\n\n{table(heads, rows)}"


def report() -> str:
    entries = on_cpu("report")
    rows = [[n, x["megabytes"], x["write_seconds"], x["draw_seconds"]] for n, x in entries.items()]
    heads = "Members | MB | Written in, s | Drawn in, s"
    return f"{hardware(entries.values())}\n\n{table(heads, rows)}"
