"""Write the settings page from the code: python -m experiments.manual.reference"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from purejaxppo.cli.flags import ENV_HELP, shared_settings, shown_default
from purejaxppo.config import OPTION_FIELDS, SETTINGS, algorithms, settings_of

PAGE = Path(__file__).parents[2] / "docs/settings.md"
_HEAD = """# Settings

<!-- Written by `make docs`, from the code. -->

Use this page to look up a setting's meaning and default. A setting has the same name everywhere:

| Where | How to write it |
|---|---|
| An [experiment file](training.md#experiment-files) | `num_envs = 64`. To unset one, `"none"`. |
| The command | `purejaxppo train cartpole --num-envs 64` |
| Python | `pj.run("cartpole", num_envs=64)`, or `pj.Config(num_envs=64)` |

A **member** is one seed with one choice of settings, and a **run** is all the members that you
train together. [What an iteration computes](iteration.md) says exactly what the settings do.
The shared settings are listed with PPO's defaults. Each other algorithm's section says where
its defaults differ.
"""
_CONFIG = "These are the fields of `pj.Config`. Each new choice of them compiles a new program."
_HYPER = "These are the fields of `pj.Hyper`. A sweep or a `vmap` over them compiles only once."
_OPTIONS = "These are for the command and `pj.run`. They hold for all members, and can't be swept."
_AUTOMATIC = "[automatic](training.md#the-defaults)"  # for a default that follows total_steps
_MEMBERS = {
    "algorithms": "[Settings for one algorithm](algorithms.md#comparing-algorithms) alone.",
    "seeds": "How many seeds, or a list of them. The default is 1.",
    "seed": "The first seed, where `seeds` is a count. The default is 0.",
    "sweep": "A table of [lists and ranges](search.md#sweeps), by setting.",
}


def settings_page() -> str:
    shared = shared_settings(_AUTOMATIC)
    of_config = {name: field for name, field in shared.items() if not field.is_traced}
    of_hyper = {name: field for name, field in shared.items() if field.is_traced}

    sections = [_HEAD, _environment_and_members()]
    sections.append(_section("The program", _CONFIG, of_config))
    sections.append(_section("Hyperparameters", _HYPER, of_hyper))
    for name in algorithms.BUILT_IN:
        sections.append(_algorithm(name, shared))
    sections.append(_section("The run as a whole", _OPTIONS, OPTION_FIELDS))
    sections.append(_what_may_differ(shared))
    return "\n".join(sections)


def _environment_and_members() -> str:
    lines = ["## Environment and members", "", "| Setting | Meaning |", "|---|---|"]
    for name, meaning in (ENV_HELP | _MEMBERS).items():
        lines.append(f"| `{name}` | {meaning} |")
    return "\n".join(lines) + "\n"


def _section(title: str, text: str, fields: Mapping[str, Any]) -> str:
    lines = [f"## {title}", "", text, "", "| Setting | Default | Meaning |", "|---|---|---|"]
    for name, field in fields.items():
        default = shown_default(field.default)
        if default and default != _AUTOMATIC:
            default = f"`{default}`"
        lines.append(f"| `{name}` | {default} | {field.help} |")
    return "\n".join(lines) + "\n"


def _algorithm(algorithm: str, shared: Mapping[str, Any]) -> str:
    module = algorithms.load(algorithm)
    declared = settings_of(algorithm)
    paragraphs = [str(module.__doc__).splitlines()[0]]

    if algorithm != algorithms.DEFAULT:
        defaults = []
        for name, field in shared.items():
            if name in declared and declared[name].default != field.default:
                defaults.append(f"{name} = {shown_default(declared[name].default)}")
        paragraphs.append(f"These defaults differ from PPO's: {_listed(defaults)}.")

    refused = [name for name in module.LACKS if name in SETTINGS]
    if refused:
        paragraphs.append(f"It refuses {_listed(refused)}.")

    ranges = [f"{name} = {field.search}" for name, field in declared.items() if field.search]
    paragraphs.append(f"Without a sweep, [`tune`](search.md#tuning) searches {_listed(ranges)}.")

    fields = {name: field for name, field in declared.items() if name in module.SETTINGS}
    traced = [name for name, field in fields.items() if field.is_traced]
    paragraphs.append(
        f"These are its own settings. Of them, {_listed(traced)} are hyperparameters."
    )
    return _section(algorithm.upper(), "\n\n".join(paragraphs), fields)


def _what_may_differ(shared: Mapping[str, Any]) -> str:
    run_wide = [name for name, field in shared.items() if field.is_run_wide]
    changeable = [name for name, field in {**shared, **OPTION_FIELDS}.items() if field.may_change]
    return (
        "## What may differ\n\n"
        "With several agents, each [policy](agents.md#policies) may have its own value of any "
        f"setting except {_listed(run_wide)}.\n\n"
        "When you [resume](runs.md#resuming) a run, only these may change: "
        f"{_listed(changeable)}.\n"
    )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    PAGE.write_text(settings_page(), encoding="utf-8")
