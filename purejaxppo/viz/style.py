"""The colours that the figures and the page share."""

# Okabe and Ito's colours, which colour-blind readers can tell apart, with grey for yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#888888")
