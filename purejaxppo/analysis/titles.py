"""The titles that tables, figures and the page share."""

from purejaxppo.analysis.curves import SPEED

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
