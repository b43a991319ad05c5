"""Learning curves as a matplotlib figure.

A panel is the plot of one environment. A group is the seeds of one method, such as one value of
`lr`, and its band is its curve with the confidence interval. A series is the pair of a metric's
name and a policy's name.
"""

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
from purejaxppo.analysis.curves import Curves
from purejaxppo.analysis.groups import Band, Group
from purejaxppo.analysis.statistics import STATISTICS
from purejaxppo.analysis.tables import RunTables, Series, by_environment
from purejaxppo.analysis.titles import STATISTIC_TITLES, TOTAL, title_of
from purejaxppo.config import UsageError, settings, unknown_name
from purejaxppo.viz.style import COLOURS, dash_pattern

# Matplotlib would read a dollar sign in a user's name as the start of a formula.
NO_MATH: Any = {"parse_math": False}
NOTE_COLOUR = "#555555"
_PANELS_PER_ROW = 3
_LEGEND_ROW_INCHES = 0.18
_X_LABEL_INCHES = 0.5


class Choices(NamedTuple):
    """What to draw.

    Attributes:
        metric: The metric on the y axis.
        by: The settings whose values each get a curve. Without any, all that were varied do.
        statistic: How a curve combines its seeds: "mean" or "iqm".
        x: What the x axis counts: "step" or "seconds".
        seeds: Whether each seed also gets a thin line.
        points: The most points that a curve has.
    """

    metric: str
    by: Sequence[str]
    statistic: str
    x: str = "step"
    seeds: bool = False
    points: int = 100


def draw_run(run: RunTables, choices: Choices, ax: Any) -> Any:
    """Draw one run's curves on `ax`, or on a new figure if that is None. Returns the figure."""
    environments = [EnvComparison(parts) for parts in by_environment([run]).values()]
    settings.choice(list(STATISTICS))("statistic", choices.statistic)
    for name in choices.by:
        if name not in run.swept:
            raise unknown_name("swept setting", name, run.swept)
    # Each environment has a panel in any case.
    by = [name for name in choices.by if name != "env"]
    return draw(environments, choices._replace(by=by), ax)


def draw(
    environments: Sequence[EnvComparison], choices: Choices, ax: Any, labels: Sequence[str] = ()
) -> Any:
    """Draw a panel of curves for each environment that has the metric, and return the figure.

    Args:
        environments: The runs in each environment.
        choices: What to draw.
        ax: The axes for a single environment, or None for a new figure.
        labels: The labels that get the first colours. A label has one colour in all panels.
    """
    panels = _panels(environments, choices)
    is_alone = len(panels) == 1
    if ax is not None and len(panels) > 1:
        raise UsageError("Each environment needs axes of its own. Drop ax, or choose one env.")

    columns = min(len(panels), _PANELS_PER_ROW)
    rows = math.ceil(len(panels) / columns)
    size = (6.4, 3.6) if is_alone else (3.7 * columns, 2.8 * rows + 0.2)
    figure = new_figure(size) if ax is None else ax.figure
    colours = dict(zip(labels, COLOURS, strict=False))
    legends = {}
    for number, panel in enumerate(panels, start=1):
        panel_ax = figure.add_subplot(rows, columns, number) if ax is None else ax
        legends[panel_ax] = _draw_panel(panel_ax, panel, choices, colours, is_alone)

    all_lines: dict[str, Any] = {}
    for legend in legends.values():
        all_lines |= legend
    # If one panel has every label, a single legend serves all panels.
    if not is_alone and any(len(legend) == len(all_lines) for legend in legends.values()):
        ncols = min(len(all_lines), columns + 1)
        add_legend(figure, all_lines, loc="outside lower center", ncols=ncols)
        return figure

    legend_rows = 0
    for panel_ax, legend in legends.items():
        legend_rows = max(legend_rows, _place_legend(panel_ax, legend, is_wide=is_alone))
    if ax is None:
        figure.set_figheight(size[1] + rows * legend_rows * _LEGEND_ROW_INCHES)
    return figure


def new_figure(size: tuple[float, float]) -> Any:
    """An empty figure with this width and height in inches."""
    figure = plt.figure(figsize=size, dpi=120, layout="constrained")
    if "inline" in matplotlib.get_backend():
        plt.close(figure)  # or a notebook would show it twice
    return figure


def as_picture(figure: Any, form: str, dpi: int = 200) -> bytes:
    """The figure as a file's content. `form` is "png", "svg" or "pdf". It closes the figure."""
    picture = io.BytesIO()
    with plt.rc_context({"pdf.fonttype": 42}):  # journals refuse matplotlib's usual Type 3 fonts
        figure.savefig(picture, format=form, dpi=dpi)
    plt.close(figure)
    return picture.getvalue()


def style_axes(ax: Any) -> None:
    """Give the axes a light grid, and no frame at the top or on the right."""
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25, linewidth=0.6)


def add_legend(owner: Any, lines: dict[str, Any], **placement: Any) -> None:
    """Give a figure or axes a legend of `lines`, which are by name, unless no line has a name."""
    names = list(lines)
    if not any(names):
        return
    legend = owner.legend(list(lines.values()), names, frameon=False, fontsize=8.5, **placement)
    for text in legend.get_texts():
        text.set(**NO_MATH)


def add_legend_below(ax: Any, lines: dict[str, Any], characters: int) -> int:
    """Put a legend below the axes, in rows of so many characters. Returns the number of rows."""
    column_width = max(len(name) for name in lines) + 8  # the sample of a line takes room too
    columns = max(1, characters // column_width)
    under_label = ax.transAxes + ScaledTranslation(0, -_X_LABEL_INCHES, ax.figure.dpi_scale_trans)
    add_legend(
        ax,
        lines,
        ncols=columns,
        borderaxespad=0,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=under_label,
    )
    return math.ceil(len(lines) / columns)


class _Panel(NamedTuple):
    comparison: EnvComparison
    curves: list[Curves]  # one for each member
    series: list[Series]  # the metric with each policy that has it. The total's policy is "".

    @property
    def policies(self) -> list[str]:
        return [policy for _, policy in self.series]


def _panels(environments: Sequence[EnvComparison], choices: Choices) -> list[_Panel]:
    """The curves to draw for each environment. Those without the metric are left out."""
    settings.choice(["step", "seconds"])("x", choices.x)
    points = settings.whole(2)("points", choices.points)
    panels = []
    for comparison in environments:
        curves, series = sheets.curves_of(comparison, choices.metric, points)
        panels.append(_Panel(comparison, curves, series))
    with_curves = [panel for panel in panels if panel.series]
    if with_curves:
        return with_curves
    if not any(choices.metric in comparison.metrics() for comparison in environments):
        raise sheets.nothing_to_draw(environments, choices.metric)
    return panels  # the metric has no value yet, so they are drawn empty


def _draw_panel(
    ax: Any, panel: _Panel, choices: Choices, colours: dict[str, str], is_alone: bool
) -> dict[str, Any]:
    """Draw one environment, and return its lines by name."""
    [ranked] = sheets.rank_all([panel.comparison], choices.by, choices.statistic)
    groups = ranked.labelled()
    shown = _groups_to_show(groups)
    has_policies = len(panel.policies) > 1
    # Colours tell the groups apart. If there is only one group, they can tell its policies apart.
    legend_names_groups = len(shown) > 1 or not (is_alone or has_policies)
    group_colours = _assign_colours(list(shown), colours)

    legend = {}
    has_intervals = False
    healthy_values: list[np.ndarray] = []  # those of members that didn't diverge
    for label, group in shown.items():
        bands = sheets.bands(group, panel.curves, panel.series, choices.statistic)
        for policies, band in _merge_equal_bands(list(bands)):
            index = panel.policies.index(policies[0])
            colour = group_colours[label] if legend_names_groups else COLOURS[index % len(COLOURS)]
            style = {"color": colour, "linestyle": _line_style(panel.policies, index)}
            if choices.seeds or group.run.is_pbt:
                series = panel.series[index]
                healthy_values += _draw_members(ax, panel, group, series, choices.x, style)
            if group.diverged < len(group.members):
                healthy_values.append(band.estimate.value)
            if (band.estimate.high >= band.estimate.low).any():  # NaN compares as false
                has_intervals = True

            names = [label] if legend_names_groups else []
            if has_policies:
                names.append(" = ".join(policy or TOTAL for policy in policies))
            if legend_names_groups and group.diverged:
                names.append(f"{group.diverged} diverged")
            legend[", ".join(names)] = _draw_band(ax, band, choices.x, style)

    note = _describe(panel.comparison, list(shown.values()), choices.statistic, has_intervals)
    is_cut_off = _fit_y_axis(ax, healthy_values)
    if is_cut_off and any(group.diverged for group in shown.values()):
        note += ", off the chart"
    note += _describe_omissions(panel.comparison, groups, len(shown))
    _add_titles(ax, panel.comparison.env, note, is_alone)
    _label_axes(ax, choices.x, title_of(choices.metric, panel.comparison.runs))
    return legend


def _groups_to_show(groups: dict[str, Group]) -> dict[str, Group]:
    """As many of the best groups as there are colours. Each run's best is preferred to the rest."""
    by_run = grouped(groups, lambda label: groups[label].run)
    best_of_each_run = [labels[0] for labels in by_run]
    preferred = list(dict.fromkeys([*best_of_each_run, *groups]))
    chosen = preferred[: len(COLOURS)]
    # A legend reads better in the order of the swept values than in that of the scores.
    chosen.sort(key=lambda label: groups[label].members[0])
    return {label: groups[label] for label in chosen}


def _assign_colours(labels: list[str], colours: dict[str, str]) -> dict[str, str]:
    """A distinct colour for each label of one panel.

    `colours` holds the colour that each label first had in the figure. New labels are added to it.
    """
    assigned: dict[str, str] = {}
    for label in labels:
        free = [colour for colour in COLOURS if colour not in assigned.values()]
        never_used = [colour for colour in free if colour not in colours.values()]
        if colours.get(label) in free:
            assigned[label] = colours[label]
        elif never_used:
            assigned[label] = never_used[0]
        else:
            assigned[label] = free[0]
        colours.setdefault(label, assigned[label])
    return assigned


def _line_style(policies: list[str], index: int) -> Any:
    """Matplotlib's dash style for the policy at `index`. The total over policies is solid."""
    if "" in policies:  # the total comes last, and must get pattern 0, which is solid
        index = (index + 1) % len(policies)
    pattern = dash_pattern(index)
    if not pattern:
        return "-"
    return 0, [length / 2 for length in pattern]


def _x_values(curve: Curves | Band, x: str) -> np.ndarray:
    return curve.steps if x == "step" else curve.seconds


def _draw_members(
    ax: Any, panel: _Panel, group: Group, series: Series, x: str, style: dict[str, Any]
) -> list[np.ndarray]:
    """Draw a thin line for each member, and return the values of those that didn't diverge."""
    healthy_values = []
    for member in group.members:
        values = panel.curves[member].values.get(series)
        if values is None:
            continue
        ax.plot(_x_values(panel.curves[member], x), values, linewidth=0.6, alpha=0.35, **style)
        if not panel.comparison.members.diverged[member]:
            healthy_values.append(values)
    return healthy_values


def _draw_band(ax: Any, band: Band, x: str, style: dict[str, Any]) -> Any:
    """Draw a curve over its shaded interval, and return its line."""
    x_values = _x_values(band, x)
    value, low, high = band.estimate
    ax.fill_between(x_values, low, high, color=style["color"], alpha=0.2, linewidth=0)
    marker = "o" if len(x_values) == 1 else ""
    [line] = ax.plot(x_values, value, linewidth=1.8, marker=marker, **style)
    return line


def _fit_y_axis(ax: Any, healthy_values: list[np.ndarray]) -> bool:
    """Limit the y axis to `healthy_values` if diverged curves or wide bands would flatten them.

    Those are the curves of the members that didn't diverge. It returns whether it set a limit.
    """
    if not healthy_values:
        return False
    values = np.concatenate(healthy_values)
    low, high = np.nanmin(values), np.nanmax(values)
    span = (high - low) or abs(high) or 1
    is_flattened = bool(ax.dataLim.height > 5 * span)
    if is_flattened:
        ax.set_ylim(low - span / 2, high + span / 2)
    return is_flattened


def _merge_equal_bands(bands: list[tuple[str, Band]]) -> list[tuple[list[str], Band]]:
    """Merge the policies whose curves are equal, and return each band with its policies.

    Policies that share a reward have equal curves, and the last drawn would hide the others.
    """
    merged: list[tuple[list[str], Band]] = []
    for policy, band in bands:
        with_equal_band = [policies for policies, other in merged if _are_equal(band, other)]
        if with_equal_band:
            with_equal_band[0].append(policy)
        else:
            merged.append(([policy], band))
    return merged


def _are_equal(band: Band, other: Band) -> bool:
    first, second = band.estimate.value, other.estimate.value
    if first.shape != second.shape:
        return False
    return np.allclose(first, second, rtol=1e-5, atol=0, equal_nan=True)


def _describe(
    comparison: EnvComparison, shown: list[Group], statistic: str, has_intervals: bool
) -> str:
    """What a curve stands for, such as "Mean of 5 seeds, with 95% interval"."""
    counts = set()
    for group in shown:
        seeds = {row.sample for row in group.rows if not row.diverged}
        if seeds:
            counts.add(len(seeds))

    if len(shown) == 1 and shown[0].run.is_pbt:
        note = f"A population of {len(shown[0].members)}, and its mean"
    elif not counts:
        note = "No seed has a score"
    elif counts == {1}:
        note = "One seed"
    else:
        number = f"{min(counts)}" if len(counts) == 1 else f"{min(counts)} to {max(counts)}"
        note = f"{STATISTIC_TITLES[statistic]} of {number} seeds"
        if has_intervals:
            note += ", with 95% interval"
    diverged = int(comparison.members.diverged.sum())
    if diverged:
        note += f"; {diverged} diverged"
    return note


def _describe_omissions(comparison: EnvComparison, groups: dict[str, Group], num_shown: int) -> str:
    """The end of a panel's note, such as "; best 8 of 12", or "" if everything is drawn."""
    grouped_members: set[int] = set()
    for group in groups.values():
        grouped_members.update(group.members)
    num_left_out = len(comparison.members) - len(grouped_members)
    text = ""
    if num_left_out:
        text += f"; {num_left_out} members left out"
    if num_shown < len(groups):
        text += f"; best {num_shown} of {len(groups)}"
    return text


def _add_titles(ax: Any, env: str, note: str, is_alone: bool) -> None:
    """Write the environment's name above the axes, with the `note` beside it or below it."""
    fits_beside = is_alone and 1.5 * len(env) + len(note) <= 90
    pad = 6 if fits_beside else 16
    ax.set_title(env, loc="left", fontsize=11, fontweight="bold", pad=pad, **NO_MATH)
    if fits_beside:
        ax.set_title(note, loc="right", fontsize=8, color=NOTE_COLOUR)
    else:
        ax.text(0, 1.02, note, transform=ax.transAxes, fontsize=8, color=NOTE_COLOUR, va="bottom")


def _label_axes(ax: Any, x: str, y_label: str) -> None:
    if x == "step":
        ax.set_xlabel("Environment steps")
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    else:
        ax.set_xlabel("Seconds of training")
    ax.set_ylabel(y_label, **NO_MATH)
    ax.set_xlim(left=0)
    style_axes(ax)


def _place_legend(ax: Any, legend: dict[str, Any], is_wide: bool) -> int:
    """Put a small legend inside the axes, or a large one below. Returns the rows used below."""
    if len(legend) <= 4 and all(len(name) <= 24 for name in legend):
        add_legend(ax, legend, loc="best")
        return 0
    return add_legend_below(ax, legend, characters=85 if is_wide else 45)
