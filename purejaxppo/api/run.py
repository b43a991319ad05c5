"""`pj.run`, `pj.resume` and `pj.load`."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd

from purejaxppo.api.live import LiveCurve, in_notebook
from purejaxppo.api.results import Run
from purejaxppo.config.settings import invalid
from purejaxppo.experiment import definition
from purejaxppo.experiment.plan import plan
from purejaxppo.runner import compilation_cache, launch
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.runs.files import Folder
from purejaxppo.runs.warnings import describe_warnings

Callback = Callable[[pd.DataFrame], object]


def run(
    experiment: Any,
    *,
    seeds: int | Iterable[int] | None = None,
    seed: int | None = None,
    sweep: Mapping[str, Any] | None = None,
    out: Folder | None = None,
    resume: bool = False,
    callback: Callback | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> Run:
    """Train an experiment, save it in a folder, and evaluate it.

    Each seed with each choice of the swept settings is one *member* of the run. Members train
    side by side, on all devices. Compiled programs are kept on disk, in the command's cache, so
    another process that changes only seeds or hyperparameters needn't compile them again.

    Example:
        ```python
        run = pj.run("CartPole-v1", seeds=4, sweep={"lr": [3e-4, 1e-3]}, total_steps=100_000)
        print(run.summary)
        ```

    Args:
        experiment: What to train: a preset's name such as `"cartpole"`, the path of a TOML
            file, an environment's id such as `"CartPole-v1"`, an environment, or a `PPO`.
        seeds: How many seeds to train, or a list of them. Without it, the experiment's own,
            or else one.
        seed: The first seed, where `seeds` is a count. Without it, the experiment's own, or
            else 0.
        sweep: Values to try, by setting, as in `{"clip": [0.1, 0.2]}`. Every combination is
            trained. A range such as `"log:1e-4..1e-2"` needs `samples`, the number of points
            to draw.
        out: A new or empty folder for the run. Without it, `runs/NAME-DATE-TIME`.
        resume: If `out` holds this same experiment, go on with it, or return it if it has
            finished. Only the settings that `pj.resume` can change may differ from the stored
            run's. `use_edits` works as in `pj.resume`.
        callback: Called about twice a second with the new rows of `Run.metrics`. If it returns
            `True`, those members stop, and are saved so that `resume` can go on with them.
        progress: Whether to show a progress bar, and in a notebook, the learning curve as it
            grows. Without it, they show in a terminal or a notebook.
        **settings: Whatever an experiment file may hold: the fields of `Config` and `Hyper`,
            `env_options`, `env_params`, and options of the run such as `eval_every`. They
            replace the experiment's.

    Returns:
        The trained run.

    Raises:
        UsageError: A setting is unknown or invalid, or `out` holds something else.
    """
    rerun = launch.Rerun(resume, use_edits=settings.pop("use_edits", False))
    if seeds is not None:
        settings["seeds"] = seeds
    if seed is not None:
        settings["seed"] = seed
    if sweep is not None:
        settings["sweep"] = sweep
    planned = plan(experiment, settings)
    name = definition.short_name(experiment)
    with compilation_cache.in_use(), launch.launching(planned, out, name, rerun) as started:
        return _train(started, progress, callback)


def resume(
    path: Folder,
    *,
    callback: Callback | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> Run:
    """Go on from a run's checkpoints, as if it had never stopped.

    Args:
        path: The run's folder.
        callback: Called with the new rows of `Run.metrics`, as in `run`. Returning `True` stops
            those members again.
        progress: Whether to show a progress bar. Without it, one shows in a terminal or a
            notebook.
        **settings: A higher `total_steps` extends the run. `kernels`, `physics`,
            `checkpoint_seconds`, `tensorboard`, `wandb`, `mlflow` and `max_memory_gb` may change
            too. A Python object that no file can name, such as an environment instance or a
            lambda, must be given again, as in `env=MyEnv()`. Such an object is refused if its
            code or data has changed. If a file was edited, the run's own copy of it is used.
            `use_edits=True` takes objects and files as they are now. The environment's
            parameters stay the run's.

    Returns:
        The run, with its earlier metrics and the new ones.

    Raises:
        UsageError: The task or any other setting would change, or no checkpoint can be used.
    """
    with compilation_cache.in_use(), launch.resuming(path, settings) as resumed:
        return _train(resumed, progress, callback)


def load(path: Folder, **objects: Any) -> Run:
    """Open a run, whether it has finished or is still training.

    Opening it and reading its tables execute nothing that the run names. `evaluate` and `video` do,
    and so do `policy` and `export` if the network or the algorithm was your own. Use those only on
    runs that you trust.

    Args:
        path: The run's folder.
        **objects: Python objects that the run was given and that no file can name, as in
            `env=MyEnv()`. `evaluate` and `video` need them, and a policy needs those that its
            network is built from. With `use_edits=True`, they may have changed since training.

    Returns:
        The run as it stands now.

    Raises:
        UsageError: The folder holds no run, or one of a later format.
    """
    directory = RunDirectory(path)
    if objects:
        launch.reopened(directory, objects)  # A mistake in them raises now, and not on first use.
    return Run(directory, lambda: launch.reopened(directory, objects))


def _train(started: launch.Launch, progress: bool | None, callback: Callback | None) -> Run:
    """Train a new or a resumed run, and return its results."""
    if callback is not None and not callable(callback):
        raise invalid("callback", callback, "a function of the new rows of metrics")
    from purejaxppo.search import pbt  # It is slow to import, and `load` doesn't need it.

    def read_run_so_far() -> Run:
        return Run(RunDirectory(started.directory.path), lambda: started.experiment)

    curve = LiveCurve(read_run_so_far)

    def draw_and_call(rows: pd.DataFrame) -> object:
        curve.draw_if_due()
        return None if callback is None else callback(rows)

    scheduler = pbt.scheduler_for(started.experiment)
    if in_notebook() and (progress is None or progress):
        started.train(scheduler, progress, draw_and_call)
        curve.draw()
    else:
        started.train(scheduler, progress, callback)

    directory = RunDirectory(started.directory.path)  # It is read again, now that it has results.
    for sentence in describe_warnings(directory):
        warnings.warn(sentence, RuntimeWarning, stacklevel=3)
    # If the user edits a file from now on, this run goes on using the code that it trained with.
    trained = dataclasses.replace(started.experiment, use_edits=False)
    return Run(directory, lambda: definition.without_edits(trained, directory.path))
