"""The colours that the figures and the page share."""

# Okabe and Ito's colours, which colour-blind readers can tell apart, with grey for yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#888888")
# The page uses these when a viewer ticks more curves, or when more runs join a dashboard.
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
    simple_patterns = [[], [9, 5], [2, 4], [18, 5]]
    if number < len(simple_patterns):
        return simple_patterns[number]
    dash, dot = [10, 4], [2, 4]
    return dash + dot * (number - 3)
