"""Learning curves as a matplotlib figure."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import EngFormatter

from purejaxppo.config import settings
from purejaxppo.config.errors import UsageError, unknown_name
from purejaxppo.viz import sheets
from purejaxppo.viz.comparison import EVERYTHING, Band, Comparison, Group
from purejaxppo.viz.ranking import rank
from purejaxppo.viz.statistics import STATISTICS
from purejaxppo.viz.style import COLOURS, STATISTIC_TITLES, TITLES, TOTAL
from purejaxppo.viz.tables import RunTables

PLAIN: Any = {"parse_math": False}  # a dollar in a name is no formula
_DASHES = ("-", "--", ":", "-.")
_PANELS_A_ROW = 3


class Choices(NamedTuple):
    metric: str
    by: Sequence[str]
    statistic: str
    x: str = "step"
    seeds: bool = False
    points: int = 100


def draw_run(run: RunTables, choices: Choices, ax: Any) -> Any:
    comparison = Comparison([run])
    settings.choice([*STATISTICS])("statistic", choices.statistic)
    for name in choices.by:
        if name not in comparison.levels:
            raise unknown_name("swept setting", name, comparison.levels)
    return draw([comparison], choices._replace(by=choices.by or [EVERYTHING]), ax)


def draw(
    environments: Sequence[Comparison], choices: Choices, ax: Any, labels: Sequence[str] = ()
) -> Any:
    """A panel for each environment that has the metric.

    A label has one colour in all, and the first colours go to `labels`.
    """
    settings.choice(["step", "seconds"])("x", choices.x)
    points = settings.whole(2)("points", choices.points)
    found = [(each, sheets.curves_of(each, choices.metric, points)) for each in environments]
    panels = [(each, curves) for each, curves in found if curves[1]]
    if not panels and not any(choices.metric in each.metrics() for each, _ in found):
        raise sheets.nothing_to_draw(environments, choices.metric)
    panels = panels or found
    if ax is not None and len(panels) > 1:
        raise UsageError("Each environment needs axes of its own. Drop ax, or choose one env.")

    columns = min(len(panels), _PANELS_A_ROW)
    rows = math.ceil(len(panels) / columns)
    size = (6.4, 3.8) if len(panels) == 1 else (3.7 * columns, 3.0 * rows + 0.4)
    figure = new_figure(size) if ax is None else ax.figure
    colours, legends = dict(zip(labels, COLOURS, strict=False)), {}
    for i, (each, curves) in enumerate(panels, 1):
        own = figure.add_subplot(rows, columns, i) if ax is None else ax
        legends[own] = _panel(own, each, curves, choices, colours, is_alone=len(panels) == 1)
    shared = {name: line for legend in legends.values() for name, line in legend.items()}
    if len(panels) > 1 and len(shared) == max(map(len, legends.values())):
        add_legend(figure, shared, loc="outside lower center", ncols=min(len(shared), columns + 1))
    else:
        for own, legend in legends.items():
            add_legend(own, legend, **_legend_place(legend, is_wide=len(panels) == 1))
    return figure


def new_figure(size: tuple[float, float]) -> Any:
    figure = plt.figure(figsize=size, dpi=120, layout="constrained")
    if "inline" in matplotlib.get_backend():
        plt.close(figure)  # or a notebook would show it twice
    return figure


def dress(ax: Any) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25, linewidth=0.6)


def add_legend(owner: Any, lines: dict[str, Any], **place: Any) -> None:
    if any(lines):
        box = owner.legend([*lines.values()], [*lines], frameon=False, fontsize=8.5, **place)
        for text in box.get_texts():
            text.set(**PLAIN)


def _panel(
    ax: Any, each: Comparison, found: Any, choices: Choices, colours: dict[str, str], is_alone: bool
) -> dict[str, Any]:
    """Draws one environment, and gives its lines by name."""
    curves, series = found
    along, policies = {"step": "steps", "seconds": "seconds"}[choices.x], [x for _, x in series]
    groups = [place.group for place in rank(each, each.groups(*choices.by), choices.statistic)]
    shown = sorted(groups[: len(COLOURS)], key=lambda group: _position(each, choices.by, group))
    is_named = len(shown) > 1 or not (is_alone or len(policies) > 1)
    legend, has_bands, used = {}, False, []
    for group in shown:
        free = [colour for colour in COLOURS if colour not in used]
        unseen = [colour for colour in free if colour not in colours.values()]
        known = [colours[group.label]] if colours.get(group.label) in free else []
        used.append([*known, *unseen, *free][0])
        colours.setdefault(group.label, used[-1])
        bands = sheets.bands(each, [group], curves, series, choices.statistic)
        for equals, band in _merged([(policy, band) for _, policy, band in bands]):
            p = policies.index(equals[0])
            style = {"color": used[-1] if is_named else COLOURS[p % len(COLOURS)]}
            style["linestyle"] = _DASHES[(p + ("" in policies)) % len(policies) % len(_DASHES)]
            for own in (curves[row] for row in group.members if choices.seeds or group.is_pbt):
                if series[p] in own.values:
                    values = own.values[series[p]]
                    ax.plot(getattr(own, along), values, linewidth=0.6, alpha=0.35, **style)
            at, (value, low, high) = getattr(band, along), band.estimate
            ax.fill_between(at, low, high, color=style["color"], alpha=0.2, linewidth=0)
            has_bands |= bool((high >= low).any())
            [line] = ax.plot(at, value, linewidth=1.8, marker="o" * (len(at) == 1), **style)
            who = " = ".join(policy or TOTAL for policy in equals)
            names = [group.label] * is_named + [who] * (len(policies) > 1)
            names += [f"{group.diverged} diverged"] * (is_named and group.diverged > 0)
            legend[", ".join(names)] = line

    note = _describe(each, shown, choices.statistic, has_bands)
    note += "; environments pooled" * (
        "env" in each.levels and not {EVERYTHING, "env"} & {*choices.by}
    )
    note += f"; best {len(shown)} of {len(groups)}" * (len(shown) < len(groups))
    ax.set_title(
        each.env, loc="left", fontsize=11, fontweight="bold", pad=6 if is_alone else 16, **PLAIN
    )
    if is_alone:
        ax.set_title(note, loc="right", fontsize=8, color="#555555")
    else:
        ax.text(0, 1.02, note, transform=ax.transAxes, fontsize=8, color="#555555", va="bottom")
    ax.set_xlabel({"steps": "Environment steps", "seconds": "Seconds of training"}[along])
    ax.set_ylabel(TITLES.get(choices.metric, choices.metric), **PLAIN)
    if along == "steps":
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.set_xlim(left=0)
    dress(ax)
    return legend


def _merged(bands: list[tuple[str, Band]]) -> list[tuple[list[str], Band]]:
    """Policies with one reward have one curve, and the last drawn would hide the others."""
    merged: list[tuple[list[str], Band]] = []
    for policy, band in bands:
        for names, other in merged:
            first, second = band.estimate.value, other.estimate.value
            if first.shape == second.shape and np.allclose(first, second, 1e-5, 0, equal_nan=True):
                names.append(policy)
                break
        else:
            merged.append(([policy], band))
    return merged


def _describe(each: Comparison, shown: list[Group], statistic: str, has_bands: bool) -> str:
    counts = sorted({len(group.scores) for group in shown} - {0})
    if len(shown) == 1 and shown[0].is_pbt:
        note = f"A population of {len(shown[0].members)}, and its mean"
    elif counts in ([], [1]):
        note = "One seed" if counts else "No seed has a score"
    else:
        seeds = " to ".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
        note = f"{STATISTIC_TITLES[statistic]} of {seeds} seeds" + ", with 95% interval" * has_bands
    diverged = int(each.members.diverged.sum())
    return note + f"; {diverged} diverged" * (diverged > 0)


def _position(each: Comparison, by: Sequence[str], group: Group) -> list[int]:
    """The order of the values, which reads better in a legend than that of the scores."""
    first = group.members[0]
    return [*(each.levels[name].cat.codes[first] for name in by if name in each.levels), first]


def _legend_place(legend: dict[str, Any], is_wide: bool) -> dict[str, Any]:
    longest = max(map(len, legend), default=0)
    if len(legend) <= 4 and longest <= 24:
        return {"loc": "best"}
    columns = 2 if is_wide and longest <= 44 else 1
    return {
        "loc": "upper center",
        "bbox_to_anchor": (0.5, -0.17 if is_wide else -0.25),
        "ncols": columns,
    }
