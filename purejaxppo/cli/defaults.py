"""Telling the user which settings an algorithm has chosen from the run's length."""

from purejaxppo.config import Config, algorithms
from purejaxppo.config.config import batch_defaults
from purejaxppo.experiment.experiment import Experiment


def describe_batch_defaults(experiment: Experiment) -> list[str]:
    """A sentence for each of the experiment's algorithms that has chosen any setting.

    For example: "For 3,000,000 steps, num_envs is 64 and minibatches is 8." Where the members of a
    sweep differ, it gives the lowest and the highest value.
    """
    first_seed = experiment.seeds[0]
    configs = [member.config for member in experiment.members if member.seed == first_seed]

    sentences = []
    for algorithm in experiment.algorithms:
        budgets = []
        values_by_name: dict[str, list[int]] = {}
        for config in configs:
            if config.algorithm == algorithm:
                budgets.append(config.planned_steps or config.total_steps)
                for name, value in _chosen_for(config).items():
                    values_by_name.setdefault(name, []).append(value)
        if not values_by_name:
            continue

        budget = f"{_range_as_text(budgets)} steps"
        if len(experiment.algorithms) > 1:
            budget += f" of {algorithms.label(algorithm)}"
        choices = [f"{name} is {_range_as_text(values)}" for name, values in values_by_name.items()]
        sentences.append(f"For {budget}, {' and '.join(choices)}.")
    return sentences


def _chosen_for(config: Config) -> dict[str, int]:
    """The settings in `config` that the algorithm chose from the run's length, with values."""
    chosen = {}
    for name, value in batch_defaults(config.algorithm, config.given).items():
        # Another setting may overrule the choice, as the objective a2c does for `minibatches`.
        if name not in config.given and getattr(config, name) == value:
            chosen[name] = value
    return chosen


def _range_as_text(values: list[int]) -> str:
    if min(values) == max(values):
        return f"{values[0]:,}"
    return f"{min(values):,} to {max(values):,}"
