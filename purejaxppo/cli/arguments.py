"""The arguments and the help of each command in `commands.py`.

Each public function declares a command with `add_command`, and gives it its flags. `argv` holds the
words that were typed, since a flag such as --policies.sender.lr is added only if it is among them.
A flag's help ends with its default, in brackets.
"""

import argparse
from collections.abc import Mapping, Sequence

from purejaxppo.cli import commands, flags
from purejaxppo.cli.flags import AddCommand, add_flag
from purejaxppo.config import OPTION_FIELDS, SETTINGS
from purejaxppo.config.declarations import Setting
from purejaxppo.config.options import FOR_PLAYING

_ENV_IDS = (
    "CartPole-v1, brax/hopper, jaxmarl/MPE_simple_spread_v3, playground/CartpoleBalance, "
    "gymnasium/Acrobot-v1 or file.py:Class"
)
_EVALUATION_HELP = {
    "env_options": flags.ENV_HELP["env_options"],
    "env_params": "Play with other parameters, as in --env-params.gravity 20.",
    "max_steps": "Stop each episode after this many steps.",
}
_EXECUTES_RUN = "It executes the code that the run names, so use it only on a run that you trust."
_EXECUTES_NETWORK = (
    "It executes the run's code if the run has a network or an algorithm of its own, or is of "
    "format 3 or older. So use it only on a run that you trust."
)
_EXECUTES_EXPERIMENT = (
    "It executes the code that the experiment names. If the opponent or the teacher is a run, it "
    "executes that run's code too."
)


def add_train(add_command: AddCommand, argv: Sequence[str]) -> None:
    summary = "Train seeds and sweeps, and save them as a run."
    parser = add_command("train", commands.train, summary, _EXECUTES_EXPERIMENT)
    add_flag(parser, "seeds", metavar="N", help="How many seeds, or a list such as 3,5,8. [1]")
    add_flag(parser, "seed", metavar="N", help="The first seed. [0]")
    _add_experiment(parser, argv, OPTION_FIELDS)
    _add_launch(parser)


def add_resume(add_command: AddCommand, argv: Sequence[str]) -> None:
    summary = "Continue a run or a study, or extend it."
    parser = add_command("resume", commands.resume, summary, _EXECUTES_RUN)
    add_flag(parser, "total_steps", metavar="N", help="Extend a run to this many steps.")
    add_flag(parser, "trials", metavar="N", help="Extend a study to this many trials.")
    changeable = {}
    for name, field in (OPTION_FIELDS | SETTINGS).items():
        if field.may_change and name != "total_steps":
            changeable[name] = field
    flags.add_fields(parser, changeable)
    flags.add_json(parser)
    _add_launch(parser)
    _add_run(parser, argv)


def add_eval(add_command: AddCommand, argv: Sequence[str]) -> None:
    summary = "Play new episodes with each member of a run."
    parser = add_command("eval", commands.evaluate, summary, _EXECUTES_RUN)
    add_flag(parser, "episodes", metavar="N", help="How many episodes each member plays. [128]")
    add_flag(
        parser,
        "seed",
        metavar="N",
        help="The seed of the episodes. 0 repeats those of the run's summary. [1]",
    )
    add_flag(parser, "eval_env", help="Play in another environment, with the same spaces.")
    for name, text in _EVALUATION_HELP.items():
        add_flag(parser, name, help=text)
        add_flag(parser, f"eval_{name}", help=argparse.SUPPRESS)  # `train` spells it this way.
    flags.add_fields(parser, _options("max_memory_gb"))
    flags.add_json(parser)
    _add_policy_choice(parser)
    _add_run(parser, argv)


def add_export(add_command: AddCommand, argv: Sequence[str]) -> None:
    summary = "Write a policy for use without purejaxppo."
    parser = add_command("export", commands.export, summary, _EXECUTES_NETWORK)
    parser.add_argument(
        "--out",
        required=True,
        metavar="FILE",
        help="The file to write. Its ending chooses the format: policy.jax or policy.onnx.",
    )
    add_flag(parser, "opset", metavar="N", help="The version of ONNX's operators. [23]")
    _add_member(parser)
    _add_policy_choice(parser)
    _add_run(parser, argv)


def add_debug(add_command: AddCommand, argv: Sequence[str]) -> None:
    summary = "Name the line that gave a run's first NaN or infinity."
    parser = add_command("debug", commands.debug, summary, _EXECUTES_RUN)
    add_flag(parser, "member", metavar="N", help="A member's number. [the first that had one]")
    _add_run(parser, argv)


def add_video(add_command: AddCommand, argv: Sequence[str]) -> None:
    summary = "Write one episode of a member as a video."
    parser = add_command("video", commands.video, summary, _EXECUTES_RUN)
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="The file to write, which ends in .gif, .mp4 or .webp. [RUN/videos/member-N.gif]",
    )
    add_flag(parser, "seed", metavar="N", help="The seed of the episode. [0]")
    add_flag(parser, "steps", metavar="N", help="Play at most this many steps. [1000]")
    _add_member(parser)
    _add_policy_choice(parser)
    _add_run(parser, argv)


def add_tune(add_command: AddCommand, argv: Sequence[str]) -> None:
    summary = "Search a sweep with Optuna, and train the winner again on fresh seeds."
    parser = add_command("tune", commands.tune, summary, _EXECUTES_EXPERIMENT)
    add_flag(parser, "trials", metavar="N", help="How many choices of settings to try. [32]")
    add_flag(parser, "batch", metavar="N", help="How many trials train side by side. [8]")
    add_flag(parser, "seeds", metavar="N", help="How many seeds each trial trains, or a list. [3]")
    add_flag(parser, "seed", metavar="N", help="The first of those seeds. [1000]")
    add_flag(parser, "check_seeds", metavar="N", help="How many fresh seeds the winner trains. [8]")
    parser.add_argument(
        "--no-prune", dest="prune", action="store_false", help="Don't stop trials that fall behind."
    )
    _add_experiment(parser, argv, _options(*FOR_PLAYING))


def add_benchmark(add_command: AddCommand, argv: Sequence[str]) -> None:
    summary = "Find the fastest settings for an experiment on this machine."
    parser = add_command("benchmark", commands.benchmark, summary, _EXECUTES_EXPERIMENT)
    add_flag(parser, "seeds", metavar="N", help="How many seeds will train. [1]")
    _add_experiment(parser, argv, _options("samples", "max_memory_gb"), has_folder=False)


def add_listings(add_command: AddCommand) -> None:
    """Declare the commands `presets` and `algorithms`."""
    parser = add_command("presets", commands.presets, "List the presets, or print one as a file.")
    parser.add_argument("name", nargs="?", help="The preset to print.")

    summary = "List the algorithms, or print one to edit."
    parser = add_command("algorithms", commands.algorithms, summary)
    parser.add_argument("name", nargs="?", help="The algorithm whose code to print.")


def add_check_env(add_command: AddCommand, argv: Sequence[str]) -> None:
    summary = "Test an environment with random actions."
    parser = add_command("check-env", commands.check_env, summary)
    parser.add_argument("env", help=f"An id such as {_ENV_IDS}.")
    add_flag(parser, "steps", metavar="N", help="How many steps each of 8 copies plays. [200]")
    add_flag(parser, "seed", metavar="N", help="The seed of the episodes. [0]")
    add_flag(parser, "env_options", help=flags.ENV_HELP["env_options"])
    flags.add_dotted(parser, argv)


def _add_experiment(
    parser: argparse.ArgumentParser,
    argv: Sequence[str],
    options: Mapping[str, Setting],
    has_folder: bool = True,
) -> None:
    """Add the experiment, a flag for each of its settings, and these `options` of the run."""
    parser.usage = "%(prog)s EXPERIMENT [--seeds N] [--sweep NAME=A,B] [--SETTING X]"
    parser.epilog = (
        "Defaults are in brackets. A name with dots sets one entry of a table, as in "
        "--policies.sender.lr 1e-3."
    )
    parser.add_argument(
        "experiment", help=f"A preset, a TOML or YAML file, or an id such as {_ENV_IDS}."
    )
    parser.add_argument(
        "--sweep",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME=A,B",
        help="A setting's values, or a range to draw from: clip=0.1..0.3, lr=log:1e-4..1e-2.",
    )
    if has_folder:
        parser.usage += " [--out DIR]"
        parser.add_argument(
            "--out", metavar="DIR", help="A new folder for the results. [runs/NAME-DATE-TIME]"
        )
        parser.add_argument(
            "--resume",
            action="store_true",
            help="If --out already holds this same experiment, continue it.",
        )
        _add_use_edits(parser)
    flags.add_json(parser)
    for name, text in flags.ENV_HELP.items():
        add_flag(parser, name, help=text)
    # Listing the settings imports the algorithms and JAX, which other commands needn't wait for.
    if _is_typed_command(parser, argv):
        flags.add_settings(parser, flags.algorithms_in(argv))
    flags.add_fields(parser.add_argument_group("the run as a whole"), options)
    flags.add_dotted(parser, argv)


def _add_run(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """Add the argument for a run's folder, and the flags that say where its code has moved.

    Call this last, since it adds any typed flag that is still unknown and names code.
    """
    parser.add_argument("run", help="The run's folder.")
    _add_use_edits(parser)
    parser.epilog = "If your code has moved, give its new place: --env new/place.py:Class."
    if _is_typed_command(parser, argv):
        flags.add_moved_code(parser, argv)
    flags.add_dotted(parser, argv)


def _add_use_edits(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--use-edits",
        action="store_true",
        help="Use your code and its data as they are now, even if they have changed since "
        "training.",
    )


def _add_member(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "member", metavar="N", help="A member's number, or best. [0]")


def _add_policy_choice(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say which of a member's policies acts, and how."""
    parser.add_argument(
        "--best",
        action="store_true",
        help="Take the policy that scored best during training, and not the last.",
    )
    add_flag(parser, "step", metavar="N", help="Take the policy that keep_every kept at this step.")
    flags.add_greedy(parser)


def _add_launch(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `train` and `resume` share: `--report`, and those for a cluster."""
    parser.add_argument("--report", action="store_true", help="Write report.html after training.")
    group = parser.add_argument_group("several processes, on one machine or many")
    group.add_argument(
        "--distributed", action="store_true", help="Join the other processes of a SLURM or TPU job."
    )
    add_flag(
        group,
        "coordinator",
        type=str,
        metavar="HOST:PORT",
        help="The address of process 0. Outside SLURM and TPUs, give this and the next two.",
    )
    add_flag(group, "processes", metavar="N", help="How many processes there are.")
    add_flag(group, "process_id", metavar="N", help="This process's number, from 0.")


def _options(*names: str) -> dict[str, Setting]:
    return {name: OPTION_FIELDS[name] for name in names}


def _is_typed_command(parser: argparse.ArgumentParser, argv: Sequence[str]) -> bool:
    """Whether `parser` belongs to the command that the user typed."""
    name = parser.prog.split()[-1]  # `prog` is such as "purejaxppo train".
    return len(argv) > 0 and argv[0] == name
