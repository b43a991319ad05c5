"""One episode of a saved member, played a step at a time and drawn."""

import itertools
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax

from purejaxppo.config import SEED, PyTree, UsageError, settings
from purejaxppo.core.state import TrainState
from purejaxppo.environments import episodes
from purejaxppo.environments.episodes import Episodes
from purejaxppo.environments.host.callback import own_errors
from purejaxppo.environments.host.vector import Round, Watcher
from purejaxppo.environments.randomized import RandomizedVectorEnv
from purejaxppo.environments.registry import vectorise
from purejaxppo.environments.vector import SOLE_AGENT, VectorEnv
from purejaxppo.runner.evaluation import Evaluation
from purejaxppo.trainer.evaluation import Player
from purejaxppo.trainer.trainer import Trainer
from purejaxppo.viz.video import encoding
from purejaxppo.viz.video.renderers import USUAL_RATE, renderer_for

_MOST_FRAMES_A_SECOND = 30


class Replay(NamedTuple):
    """A video file's content, with the length and the return of the episode that it shows."""

    content: bytes
    steps: int
    episode_return: float


def record(
    trainer: Trainer,
    state: TrainState,
    evaluation: Evaluation,
    suffix: str,
    *,
    seed: int = 0,
    steps: int = 1000,
    seconds: float = math.inf,
) -> Replay:
    """Play one episode as evaluation would, and encode it at the environment's own pace.

    Args:
        trainer: The member's trainer.
        state: The member's state.
        evaluation: Its environments, their parameters, and whether actions are greedy.
        suffix: The video file's suffix, such as ".gif".
        seed: The episode's seed.
        steps: The video ends after at most this many steps.
        seconds: The video ends after at most this many seconds.
    """
    encoding.check_format(suffix)
    key = jax.random.key(SEED("seed", seed))
    steps = settings.whole(1)("steps", steps)
    if evaluation.max_steps:
        steps = min(steps, evaluation.max_steps)

    eval_envs = evaluation.envs
    params = evaluation.params(state)
    if isinstance(eval_envs, RandomizedVectorEnv):
        # The parameters are drawn here, since the renderer must know them too.
        params_seed = jax.random.bits(jax.random.fold_in(key, 0), (2,), "uint32")
        params = eval_envs.drawn(params_seed, params)
        eval_envs = trainer.fixed_envs
    state = state.replace(env_params=params)

    open_envs = _open_on_host if eval_envs.on_host else _open_in_jax
    with open_envs(trainer, eval_envs, state) as (envs, draw, env_steps_a_second):
        steps_a_second = env_steps_a_second / trainer.config.action_repeat
        steps_per_frame = math.ceil(steps_a_second / _MOST_FRAMES_A_SECOND)
        last_step = int(min(steps, seconds * steps_a_second))
        player = Player(envs, trainer.teams, evaluation.greedy)
        steps_played = 0
        episode_return = 0.0

        # The encoder pulls one picture at a time, so that they needn't all be in memory.
        def pictures() -> Iterator[tuple[Any, str]]:
            """Play the episode, and yield the picture and the caption of each shown step."""
            nonlocal steps_played, episode_return
            snapshots = itertools.islice(_play_episode(player, state, key), last_step + 1)
            for step, snapshot in enumerate(snapshots):
                steps_played = step
                episode_return = sum(float(returns[0]) for returns in snapshot.returns.values())
                is_due = step % steps_per_frame == 0 or step == last_step
                if is_due or episodes.has_ended(snapshot)[0]:
                    env_state, obs = player.wrapped_envs.unwrapped(snapshot.env_state, snapshot.obs)
                    yield draw(env_state, obs), f"step {step}    return {episode_return:.5g}"

        content = encoding.encode(pictures(), suffix, steps_a_second / steps_per_frame)
    return Replay(content, steps_played, episode_return)


def _play_episode(player: Player, state: TrainState, key: jax.Array) -> Iterator[Episodes]:
    """Yield a snapshot of one episode at its start, and after each of its steps."""
    envs = player.wrapped_envs
    params = jax.device_get(state.env_params)
    snapshot, carries = jax.jit(partial(player.begin, count=1))(key, params)
    start = (snapshot.env_state, snapshot.obs)

    play_step = jax.jit(partial(player.step, state.learners, env_params=params))
    # While the episode goes on, this only blanks the observations of agents that have left.
    clear_leavers = jax.jit(lambda snapshot: episodes.restart(envs, snapshot, lambda: start))
    yield snapshot
    for step in itertools.count(1):
        snapshot, carries, outcomes = play_step(snapshot, carries, jax.random.fold_in(key, step))
        if outcomes[envs.agents[0]].broken[0]:
            raise UsageError(f"The environment or the policy gave NaN or infinity by step {step}.")
        yield snapshot
        if episodes.has_ended(snapshot)[0]:
            return
        snapshot = clear_leavers(snapshot)


@contextmanager
def _open_in_jax(trainer: Trainer, eval_envs: VectorEnv, state: TrainState) -> Iterator[Any]:
    """Yield the environments to play in, a function that draws them, and their steps a second."""
    envs: Any = trainer.opponents.fixed(eval_envs)
    params = jax.device_get(state.env_params)
    with renderer_for(eval_envs.env, params) as renderer:

        def draw(env_state: PyTree, obs: PyTree) -> Any:
            if not envs.is_multi_agent:
                obs = obs[SOLE_AGENT]
            batch_of_one = jax.device_get((envs.unpacked(env_state, 1), obs))
            env_state, obs = jax.tree.map(lambda array: array[0, ...], batch_of_one)
            return renderer.draw(env_state, params, obs)

        yield envs, draw, renderer.steps_a_second


@contextmanager
def _open_on_host(trainer: Trainer, eval_envs: VectorEnv, state: TrainState) -> Iterator[Any]:
    """Yield a simulator on the host, a function that draws it, and its steps a second."""
    # Gymnasium would give MuJoCo a window, which fails where there is no screen.
    if sys.platform == "linux" and "mujoco" in sys.modules:
        os.environ.setdefault("MUJOCO_GL", "egl")
    source = eval_envs.env.for_video()
    source.is_strict = eval_envs.env.is_strict
    pooled: Any = eval_envs if source is eval_envs.env else vectorise(source)
    envs = Round(pooled, Watcher())

    def draw(env_state: PyTree, obs: PyTree) -> Any:
        jax.block_until_ready((env_state, obs))  # so that the simulator has taken its step
        try:
            return envs.render(env_state)
        # A missing library or screen comes as any error, from pygame, MuJoCo or OpenGL.
        except Exception as error:
            raise UsageError(f"The environment can't be drawn: {error}") from error

    try:
        with own_errors():
            yield envs, draw, source.frames_a_second or USUAL_RATE
    finally:
        envs.pool.end_playing()
