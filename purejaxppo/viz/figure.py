"""Learning curves as a matplotlib figure."""

import io
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import EngFormatter
from matplotlib.transforms import ScaledTranslation

from purejaxppo.analysis import sheets
from purejaxppo.analysis.comparison import EnvComparison, grouped
from purejaxppo.analysis.groups import Band, Group
from purejaxppo.analysis.statistics import STATISTICS
from purejaxppo.analysis.tables import RunTables, by_environment
from purejaxppo.analysis.titles import STATISTIC_TITLES, TOTAL, title_of
from purejaxppo.config import UsageError, settings, unknown_name
from purejaxppo.viz.style import COLOURS, dash_pattern

PLAIN: Any = {"parse_math": False}  # a dollar in a name is no formula
_PANELS_A_ROW = 3
_LEGEND_ROW_INCHES, _X_LABEL_INCHES = 0.18, 0.5


class Choices(NamedTuple):
    metric: str
    by: Sequence[str]
    statistic: str
    x: str = "step"
    seeds: bool = False
    points: int = 100


def draw_run(run: RunTables, choices: Choices, ax: Any) -> Any:
    environments = [EnvComparison(parts) for parts in by_environment([run]).values()]
    settings.choice([*STATISTICS])("statistic", choices.statistic)
    for name in choices.by:
        if name not in run.swept:
            raise unknown_name("swept setting", name, run.swept)
    # Each environment has a panel in any case.
    return draw(environments, choices._replace(by=[x for x in choices.by if x != "env"]), ax)


def draw(
    environments: Sequence[EnvComparison], choices: Choices, ax: Any, labels: Sequence[str] = ()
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
    size = (6.4, 3.6) if len(panels) == 1 else (3.7 * columns, 2.8 * rows + 0.2)
    figure = new_figure(size) if ax is None else ax.figure
    colours, legends = dict(zip(labels, COLOURS, strict=False)), {}
    for i, (each, curves) in enumerate(panels, 1):
        own = figure.add_subplot(rows, columns, i) if ax is None else ax
        legends[own] = _panel(own, each, curves, choices, colours, is_alone=len(panels) == 1)
    shared = {name: line for legend in legends.values() for name, line in legend.items()}
    if len(panels) > 1 and len(shared) == max(map(len, legends.values())):
        add_legend(figure, shared, loc="outside lower center", ncols=min(len(shared), columns + 1))
    else:
        below = [_place_legend(own, legend, len(panels) == 1) for own, legend in legends.items()]
        if ax is None:
            figure.set_figheight(size[1] + rows * max(below) * _LEGEND_ROW_INCHES)
    return figure


def new_figure(size: tuple[float, float]) -> Any:
    figure = plt.figure(figsize=size, dpi=120, layout="constrained")
    if "inline" in matplotlib.get_backend():
        plt.close(figure)  # or a notebook would show it twice
    return figure


def as_picture(figure: Any, form: str, dpi: int = 200) -> bytes:
    """The content of a png, svg or pdf file. It closes the figure."""
    picture = io.BytesIO()
    with plt.rc_context({"pdf.fonttype": 42}):  # journals refuse matplotlib's usual Type 3 fonts
        figure.savefig(picture, format=form, dpi=dpi)
    plt.close(figure)
    return picture.getvalue()


def dress(ax: Any) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25, linewidth=0.6)


def add_legend(owner: Any, lines: dict[str, Any], **place: Any) -> None:
    if any(lines):
        box = owner.legend([*lines.values()], [*lines], frameon=False, fontsize=8.5, **place)
        for text in box.get_texts():
            text.set(**PLAIN)


def add_legend_below(ax: Any, lines: dict[str, Any], characters: int) -> int:
    """In as many columns as fit into a row of so many characters. Gives the number of rows."""
    columns = max(1, characters // (max(map(len, lines)) + 8))
    under_label = ax.transAxes + ScaledTranslation(0, -_X_LABEL_INCHES, ax.figure.dpi_scale_trans)
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": under_label}
    add_legend(ax, lines, ncols=columns, borderaxespad=0, **place)
    return math.ceil(len(lines) / columns)


def _panel(
    ax: Any,
    each: EnvComparison,
    found: Any,
    choices: Choices,
    colours: dict[str, str],
    is_alone: bool,
) -> dict[str, Any]:
    """Draws one environment, and gives its lines by name."""
    curves, series = found
    along, policies = {"step": "steps", "seconds": "seconds"}[choices.x], [x for _, x in series]
    [ranked] = sheets.rank_all([each], choices.by, choices.statistic)
    groups = ranked.labelled()
    # Each run's best comes before any second. In a legend, the order of the values reads better.
    firsts = [own[0] for own in grouped(groups, lambda x: groups[x].run)]
    labels = [*dict.fromkeys([*firsts, *groups])][: len(COLOURS)]
    labels.sort(key=lambda label: groups[label].members[0])
    shown = [groups[label] for label in labels]
    is_named = len(shown) > 1 or not (is_alone or len(policies) > 1)
    legend, has_bands, used = {}, False, []
    sound: list[np.ndarray] = []  # the values of members that didn't diverge
    for label, group in zip(labels, shown, strict=True):
        free = [colour for colour in COLOURS if colour not in used]
        unseen = [colour for colour in free if colour not in colours.values()]
        known = [colours[label]] if colours.get(label) in free else []
        used.append([*known, *unseen, *free][0])
        colours.setdefault(label, used[-1])
        for equals, band in _merged([*sheets.bands(group, curves, series, choices.statistic)]):
            p = policies.index(equals[0])
            style: dict[str, Any] = {"color": used[-1] if is_named else COLOURS[p % len(COLOURS)]}
            # The total comes last, and is the solid line.
            pattern = dash_pattern((p + 1) % len(policies) if "" in policies else p)
            style["linestyle"] = (0, [x / 2 for x in pattern]) if pattern else "-"
            for row in group.members if choices.seeds or group.run.is_pbt else ():
                if (values := curves[row].values.get(series[p])) is not None:
                    ax.plot(getattr(curves[row], along), values, lw=0.6, alpha=0.35, **style)
                    sound += [] if each.members.diverged[row] else [values]
            at, (value, low, high) = getattr(band, along), band.estimate
            sound += [value] if group.diverged < len(group.members) else []
            ax.fill_between(at, low, high, color=style["color"], alpha=0.2, linewidth=0)
            has_bands |= bool((high >= low).any())
            [line] = ax.plot(at, value, linewidth=1.8, marker="o" if len(at) == 1 else "", **style)
            names = [label] if is_named else []
            if len(policies) > 1:
                names.append(" = ".join(policy or TOTAL for policy in equals))
            if is_named and group.diverged:
                names.append(f"{group.diverged} diverged")
            legend[", ".join(names)] = line

    note = _describe(each, shown, choices.statistic, has_bands)
    if _keep_in_sight(ax, sound) and any(group.diverged for group in shown):
        note += ", off the chart"
    used_rows = {row for group in groups.values() for row in group.members}
    if left := len(each.members) - len(used_rows):
        note += f"; {left} members left out"
    if len(shown) < len(groups):
        note += f"; best {len(shown)} of {len(groups)}"
    fits_beside = is_alone and 1.5 * len(each.env) + len(note) <= 90
    ax.set_title(
        each.env, loc="left", fontsize=11, fontweight="bold", pad=6 if fits_beside else 16, **PLAIN
    )
    if fits_beside:
        ax.set_title(note, loc="right", fontsize=8, color="#555555")
    else:
        ax.text(0, 1.02, note, transform=ax.transAxes, fontsize=8, color="#555555", va="bottom")
    ax.set_xlabel({"steps": "Environment steps", "seconds": "Seconds of training"}[along])
    ax.set_ylabel(title_of(choices.metric, each.runs), **PLAIN)
    if along == "steps":
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.set_xlim(left=0)
    dress(ax)
    return legend


def _keep_in_sight(ax: Any, sound: list[np.ndarray]) -> bool:
    """Fits the axis to these values if diverged ones or wide bands would flatten them."""
    if not sound:
        return False
    values = np.concatenate(sound)
    low, high = np.nanmin(values), np.nanmax(values)
    span = high - low or abs(high) or 1
    if is_flattened := bool(ax.dataLim.height > 5 * span):
        ax.set_ylim(low - span / 2, high + span / 2)
    return is_flattened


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


def _describe(each: EnvComparison, shown: list[Group], statistic: str, has_bands: bool) -> str:
    counts = sorted({len({x.sample for x in g.rows if not x.diverged}) for g in shown} - {0})
    if len(shown) == 1 and shown[0].run.is_pbt:
        note = f"A population of {len(shown[0].members)}, and its mean"
    elif counts in ([], [1]):
        note = "One seed" if counts else "No seed has a score"
    else:
        seeds = " to ".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
        note = f"{STATISTIC_TITLES[statistic]} of {seeds} seeds"
        if has_bands:
            note += ", with 95% interval"
    diverged = int(each.members.diverged.sum())
    return f"{note}; {diverged} diverged" if diverged else note


def _place_legend(ax: Any, legend: dict[str, Any], is_wide: bool) -> int:
    """Gives the number of rows that it takes below the axes."""
    if len(legend) <= 4 and max(map(len, legend), default=0) <= 24:
        add_legend(ax, legend, loc="best")
        return 0
    return add_legend_below(ax, legend, 85 if is_wide else 45)
