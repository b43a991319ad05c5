"""Write the settings page from the code: python -m experiments.manual.reference"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from purejaxppo.cli.flags import ENV_HELP, shown_default
from purejaxppo.config import OPTION_FIELDS, SETTINGS, algorithms, settings_of

PAGE = Path(__file__).parents[2] / "docs/settings.md"
_HEAD = """# Settings

<!-- Written by `make docs`, from the code. -->

A setting has the same name everywhere:

| Where | How to write it |
|---|---|
| An [experiment file](training.md#experiment-files) | `num_envs = 64`. To unset one, `"none"`. |
| The command | `purejaxppo train cartpole --num-envs 64` |
| Python | `pj.run("cartpole", num_envs=64)`, or `pj.Config(num_envs=64)` |

A **member** is one seed with one choice of settings, and a **run** is all the members that you
train together. [What training computes](iteration.md) says exactly what the settings do.
The shared settings are listed with PPO's defaults, and each algorithm's section gives its own.
"""
_CONFIG = "These fields of `pj.Config` shape the program, so each choice of them compiles once."
_HYPER = "These fields of `pj.Hyper` are traced, so a sweep or `vmap` over them compiles only once."
_OPTIONS = "These are for the command and `pj.run`. They hold for all members, and can't be swept."


def _section(title: str, text: str, fields: Mapping[str, Any]) -> str:
    rows = [f"\n## {title}\n\n{text}\n\n| Setting | Default | Meaning |\n|---|---|---|"]
    for name, field in fields.items():
        default = shown_default(field.default)
        rows.append(f"| `{name}` | {default and f'`{default}`'} | {field.help} |")
    return "\n".join(rows) + "\n"


def _algorithm(name: str) -> str:
    module, declared = algorithms.load(name), settings_of(name)
    text = str(module.__doc__).splitlines()[0]
    if changed := [
        f"`{x} = {shown_default(declared[x].default)}`" for x in module.DEFAULTS if x in declared
    ]:
        text += f"\n\nIts defaults differ from those above: {', '.join(changed)}."
    if lacking := [f"`{x}`" for x in module.LACKS if x in SETTINGS]:
        text += f"\n\nIt refuses {', '.join(lacking)}."
    own = {x: each for x, each in declared.items() if x in module.SETTINGS}
    traced = ", ".join(f"`{x}`" for x, each in own.items() if each.is_traced)
    searched = ", ".join(f"`{x} = {each.search}`" for x, each in declared.items() if each.search)
    text += f"\n\nWithout a sweep, [`tune`](search.md#tuning) searches {searched}."
    text += f"\n\nThese are its own settings, of which {traced} are hyperparameters."
    return _section(name.upper(), text, own)


def settings_page() -> str:
    shared = {name: each for name, each in SETTINGS.items() if not each.is_stored_only}
    run_wide = ", ".join(f"`{name}`" for name, each in shared.items() if each.is_run_wide)
    free = ", ".join(f"`{name}`" for name, x in (shared | OPTION_FIELDS).items() if x.may_change)
    members = {
        "algorithms": "[Settings for one algorithm](algorithms.md#comparing-algorithms) alone.",
        "seeds": "How many seeds, or a list of them. The default is 1.",
        "seed": "The first of so many seeds. The default is 0.",
        "sweep": "A table of [lists and ranges](search.md#sweeps), by setting.",
    }
    rows = "".join(f"| `{name}` | {text} |\n" for name, text in (ENV_HELP | members).items())
    return (
        f"{_HEAD}\n## Environment and members\n\n| Setting | Meaning |\n|---|---|\n{rows}"
        + _section("The program", _CONFIG, {n: x for n, x in shared.items() if not x.is_traced})
        + _section("Hyperparameters", _HYPER, {n: x for n, x in shared.items() if x.is_traced})
        + "".join(map(_algorithm, algorithms.BUILT_IN))
        + _section("The run as a whole", _OPTIONS, OPTION_FIELDS)
        + "\n## What may differ\n\nEach [policy](agents.md#policies) may have its own value of any "
        + f"setting but {run_wide}.\n"
        + f"\nWhen you [resume](runs.md#resuming) a run, only these may change: {free}.\n"
    )


if __name__ == "__main__":
    PAGE.write_text(settings_page(), encoding="utf-8")
