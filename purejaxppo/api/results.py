"""`Run`, a run's results. Its tables are read at once, and its policies when they are needed."""

from collections.abc import Callable, Mapping
from functools import cache, cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from purejaxppo.analysis.summary import return_last, shortened
from purejaxppo.analysis.tables import read_tables
from purejaxppo.config import local_path, settings
from purejaxppo.config.writing import write_output
from purejaxppo.experiment.experiment import Experiment
from purejaxppo.runner import compilation_cache
from purejaxppo.runs.directory import RunDirectory

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from purejaxppo.core.state import TrainState
    from purejaxppo.debugging.diagnosis import Diagnosis
    from purejaxppo.runner.saved import SavedMembers
    from purejaxppo.runner.stored_policies import StoredPolicies
    from purejaxppo.trainer.policy import JointPolicy, Policy
    from purejaxppo.viz.video.encoding import Video


class Run:
    """A run's results, as `run`, `resume` and `load` return them.

    A *member* is one seed with one choice of the swept settings. The tables are as they stood
    when the run was opened. Policies come from its newest checkpoints.

    Attributes:
        path: The run's folder.
        summary: A row for each member: `member`, `seed`, the swept settings, `steps`,
            `eval_return` and `diverged`. The environment's own numbers are `eval_info/NAME`.
            With `eval_every`, it also has `best_eval_return` and `best_steps`. Each of
            `eval_sets` adds `eval_NAME/return` and `eval_NAME/info/X`.
        metrics: A row for each member and iteration: `member`, `seed`, `step`, the swept
            settings, and metrics such as `episode_return`, `entropy` and `approx_kl`.
        steps_per_second: Environment steps of all members for each second of training, over
            all launches.
        compile_seconds: The time spent compiling, over all launches.
    """

    def __init__(self, directory: RunDirectory, experiment: Callable[[], Experiment]) -> None:
        self._directory = directory
        # Opening the experiment executes the run's code, so it waits until a method needs it.
        self._open_experiment = experiment
        self.path: Path = directory.path
        self._tables = read_tables(directory, self.path.name)
        self.summary: pd.DataFrame = return_last(self._tables.summary).copy()
        # The time is left out, so that two runs with the same results have equal tables.
        self.metrics: pd.DataFrame = self._tables.metrics.drop(columns="seconds")
        self.steps_per_second: float = directory.steps_per_second
        self.compile_seconds: float = directory.summary["compile_seconds"]

    def kept_steps(self, member: int = 0) -> list[int]:
        """The steps at which `keep_every` has kept a member's policy, in order.

        Args:
            member: The member's number.
        """
        number = settings.whole(0, self._directory.size - 1)("member", member)
        return self._directory.policies.steps(number)

    def policy(
        self, member: int | str = 0, *, best: bool = False, step: int | None = None
    ) -> "Policy | JointPolicy":
        """A member's trained policy, with its observation normaliser.

        It builds no environment, and executes the run's code only if the network or the algorithm
        was your own.

        Args:
            member: The member's number, or `"best"` for the one that didn't diverge and has the
                highest `eval_return`, or leads by the run's `rank_by`.
            best: Take the policy that scored best during training, and not the last. The run
                must have had `eval_every`.
            step: Take the policy that `keep_every` kept at this step, one of `kept_steps()`.

        Returns:
            A `Policy`, or with several agents a `JointPolicy`, as from `PPO.policy`.
        """
        return self._policies.policy(self._directory.choose(member), best, step)

    def evaluate(
        self,
        *,
        episodes: int = 128,
        greedy: bool | None = None,
        seed: int = 1,
        best: bool = False,
        step: int | None = None,
        env: Any = None,
        env_options: Mapping[str, Any] | None = None,
        env_params: Mapping[str, Any] | None = None,
        max_steps: int | None = None,
    ) -> pd.DataFrame:
        """Play new episodes with every member's policy.

        They are played as the run's own evaluation was. The arguments `env`, `env_options`,
        `env_params` and `max_steps` replace the run's options `eval_env`, `eval_env_options`,
        `eval_env_params` and `eval_max_steps`.

        Example:
            ```python
            run.evaluate(env_params={"gravity": 20.0}, max_steps=200)
            ```

        Args:
            episodes: How many each member plays.
            greedy: Take the deterministic action, or with `False`, sample. Without it, as the run
                was scored.
            seed: Chooses the episodes. 0 repeats the episodes of `summary`, by which the best
                member was chosen.
            best: Take the policy that scored best during training, and not the last. The run
                must have had `eval_every`.
            step: Take the policy that `keep_every` kept at this step, one of `kept_steps()`.
            env: Another environment with the same spaces, as an id or an instance. It takes
                none of the run's options or parameters.
            env_options: Arguments that build the environment, in place of those in training.
            env_params: Values for some of its parameters. The rest stay as each member's were,
                and none is randomised.
            max_steps: Stop each episode after so many steps.

        Returns:
            A table like `summary`, whose `eval_return` is the mean over these episodes.
        """
        given = {
            "eval_env": env,
            "eval_env_options": env_options,
            "eval_env_params": env_params,
            "eval_max_steps": max_steps,
        }
        changes = {name: value for name, value in given.items() if value is not None}
        with compilation_cache.in_use():
            outcomes = self._saved.evaluate(
                episodes=episodes, greedy=greedy, seed=seed, best=best, step=step, **changes
            )
        return return_last(self._directory.summary_table(outcomes))

    def episodes(
        self,
        n: int,
        *,
        member: int | str = 0,
        best: bool = False,
        step: int | None = None,
        greedy: bool | None = None,
        seed: int = 1,
    ) -> list[dict[str, Any]]:
        """Play whole episodes as `evaluate` does, and give them as data. It is for one agent.

        Args:
            n: How many to play.
            member: The member's number, or `"best"` for the one that didn't diverge and has the
                highest `eval_return`, or leads by the run's `rank_by`.
            best: Take the policy that scored best during training, and not the last. The run
                must have had `eval_every`.
            step: Take the policy that `keep_every` kept at this step, one of `kept_steps()`.
            greedy: Take the deterministic action, or with `False`, sample. Without it, as the run
                was scored.
            seed: Chooses the episodes, as in `evaluate`.

        Returns:
            For each episode, a dict of NumPy arrays [steps, ...]: `obs`, `action`, `reward`,
            `next_obs`, `terminated`, `truncated`, and a dict of them under `info`. Observations
            and actions are as `Policy.act` takes and gives them.
        """
        with compilation_cache.in_use():
            number = self._directory.choose(member)
            return self._saved.episodes(number, n, best, step, greedy, seed)

    def state(self, member: int | str = 0) -> "TrainState":
        """A member's whole training state, from its newest checkpoint.

        It has the optimiser's, the algorithm's and the extensions' own state, so a `Trainer` with
        the run's settings can `step` on from it. Simulators on the host begin new episodes.

        Args:
            member: The member's number, or `"best"` for the one that didn't diverge and has the
                highest `eval_return`, or leads by the run's `rank_by`.
        """
        with compilation_cache.in_use():
            return self._saved.whole_state(self._directory.choose(member))

    def export(
        self,
        path: str | PathLike[str],
        *,
        member: int | str = 0,
        best: bool = False,
        step: int | None = None,
        greedy: bool | None = None,
        opset: int | None = None,
    ) -> Path:
        """Write a policy to one file, for programs that don't have purejaxppo.

        Args:
            path: The file to write. A name that ends in `.onnx` gives ONNX, which takes a greedy
                policy, with or without memory. Any other gives what `jax.export.deserialize`
                reads.
            member: The member's number, or `"best"` for the one that didn't diverge and has the
                highest `eval_return`, or leads by the run's `rank_by`.
            best: Take the policy that scored best during training, and not the last. The run
                must have had `eval_every`.
            step: Take the policy that `keep_every` kept at this step, one of `kept_steps()`.
            greedy: Take the deterministic action. With `False`, the policy samples, and takes a
                uint32 seed for each row as its last argument. Without it, as the run was scored.
            opset: The version of ONNX's operators, for a runtime that lacks the usual 23.

        Returns:
            The file's path.
        """
        from purejaxppo.runs.export import call_timing, export_policy

        path = local_path(path)
        number = self._directory.choose(member)
        policy = self.policy(number, best=best, step=step)
        member_settings = self._directory.settings_of(number)

        # The file says how often the policy was called in training.
        record = self._policies.record(number)
        position = record["members"].index(number)
        seconds_per_step = record["seconds_per_step"][position]
        timing = call_timing(member_settings.get("action_repeat", 1), seconds_per_step)

        if greedy is None:
            greedy = not member_settings.get("eval_sampled")
        else:
            greedy = settings.switch("greedy", greedy)
        write_output(path, export_policy(policy, path, greedy, opset, timing))
        return path

    def plot(
        self,
        metric: str = "episode_return",
        *,
        by: str | None = None,
        statistic: str = "mean",
        x: str = "step",
        seeds: bool = False,
        points: int = 100,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """Draw learning curves, each with its confidence interval over seeds.

        There is a curve for each choice of the swept settings. At most the best 8 are drawn.

        Args:
            metric: The column of `metrics` to draw, such as `entropy` or `info/success`. With
                several agents, a name without its policy draws each policy's.
            by: A swept setting. There is then a curve for each of its values.
            statistic: How seeds are combined: `"mean"`, or `"iqm"` for the interquartile mean.
            x: What the horizontal axis counts: `"step"` or `"seconds"`.
            seeds: Also draw each member's own curve.
            points: The most points on a curve. Fewer make it smoother.
            ax: Matplotlib axes to draw on. Without them, a new figure is made.

        Returns:
            The Matplotlib figure.
        """
        from purejaxppo.viz.figure import Choices, draw_run

        grouping = [] if by is None else [by]
        choices = Choices(metric, grouping, statistic, x, seeds, points)
        return draw_run(self._tables, choices, ax)

    def video(
        self,
        path: str | PathLike[str] | None = None,
        *,
        member: int | str = 0,
        best: bool = False,
        step: int | None = None,
        greedy: bool | None = None,
        seed: int = 0,
        steps: int = 1000,
    ) -> "Video":
        """Play one episode as evaluation does, and write it as a video.

        Args:
            path: A file that ends in `.gif`, `.mp4` or `.webp`. Without it,
                `videos/member-N.gif` in the run's folder.
            member: The member's number, or `"best"` for the one that didn't diverge and has the
                highest `eval_return`, or leads by the run's `rank_by`.
            best: Take the policy that scored best during training, and not the last. The run
                must have had `eval_every`.
            step: Take the policy that `keep_every` kept at this step, one of `kept_steps()`.
            greedy: Take the deterministic action. With `False`, actions are sampled. Without it, as
                the run was scored.
            seed: Chooses the episode.
            steps: The most steps to play.

        Returns:
            The video, with its `path`, `steps` and `episode_return`. It plays in a notebook.
        """
        from purejaxppo.viz.video.encoding import Video
        from purejaxppo.viz.video.replay import record

        number = self._saved.choose(member)
        trainer, state, steps_trained = self._saved.state(number, best, step)
        if path is None:
            name = f"member-{number}"
            if best:
                name += "-best"
            if step is not None:
                name += f"-step-{steps_trained}"
            path = self.path / "videos" / f"{name}.gif"
        else:
            path = local_path(path)
        evaluation = self._saved.evaluation(number, greedy)
        with compilation_cache.in_use():
            played = record(trainer, state, evaluation, path.suffix, seed=seed, steps=steps)
        write_output(path, played.content)
        return Video(path, played.steps, played.episode_return, played.content)

    def debug(self, member: int | None = None) -> "Diagnosis":
        """Play again the first step that gave a NaN or an infinity, and name the line that made it.

        Args:
            member: The member's number. Without it, the member that met such a number first.

        Returns:
            The explanation, with the environment and the arguments of that step.
        """
        from purejaxppo.runner.debug import debug

        number = None if member is None else self._directory.choose(member)
        return debug(self._directory, self._saved, number)

    @cached_property
    def _saved(self) -> "SavedMembers":
        from purejaxppo.runner.saved import SavedMembers

        return SavedMembers(self._directory, self._open_experiment())

    @cached_property
    def _policies(self) -> "StoredPolicies":
        from purejaxppo.runner.stored_policies import StoredPolicies

        return StoredPolicies(self._directory, cache(self._open_experiment))

    def _repr_html_(self) -> str:
        from purejaxppo.viz.overview import run_as_html

        return run_as_html(self._tables, self.path)

    def __repr__(self) -> str:
        table, notes = shortened(self._tables.summary, self._directory.ranking, "Its summary")
        title = f"Run in {self.path}, at {self.steps_per_second:,.0f} steps/s"
        return "\n".join([title, table.to_string(max_rows=40), *notes])
