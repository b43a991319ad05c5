"""The colours that the figures and the page share."""

# Okabe and Ito's colours, which colour-blind readers can tell apart, with grey for yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#888888")
# For the further curves that a viewer ticks, or that join a dashboard.
MORE_COLOURS = (
    "#332288",
    "#999933",
    "#882255",
    "#44AA99",
    "#8B4513",
    "#AA44DD",
    "#EE3377",
    "#225522",
)


def dash_pattern(number: int) -> list[int]:
    """The lengths of a line's strokes and gaps, which differ for every number. 0 is solid."""
    first = [[], [9, 5], [2, 4], [18, 5]]
    if number < len(first):
        return first[number]
    return [10, 4] + [2, 4] * (number - 3)  # a dash, and more and more dots
