"""Colours and titles that the figures and the page share."""

from purejaxppo.viz.curves import SPEED

# Okabe and Ito's colours, which colour-blind readers can tell apart, with grey for yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#888888")
RETURNS = {"episode_return": "Training return", "eval_return": "Evaluation return"}
DIAGNOSTICS = {
    "approx_kl": "KL of an update",
    "kl_coef": "KL coefficient",
    "clip_fraction": "Clip fraction",
    "entropy": "Entropy",
    "action_std": "Action noise",
    "explained_variance": "Explained variance",
    "episode_length": "Episode length",
    SPEED: "Steps a second, for each member",
}
TITLES = RETURNS | DIAGNOSTICS
STATISTIC_TITLES = {"mean": "Mean", "iqm": "Interquartile mean"}
AGGREGATE_TITLES = {
    "iqm": "Interquartile mean",
    "median": "Median",
    "mean": "Mean",
    "optimality_gap": "Optimality gap",
}
TOTAL = "sum over agents"
