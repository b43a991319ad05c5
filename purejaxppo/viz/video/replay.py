"""One episode of a saved member, played a step at a time and drawn."""

import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator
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
    """At the environment's own pace, and for at most `steps` and `seconds`."""
    encoding.check_format(suffix)
    key, steps = jax.random.key(SEED("seed", seed)), settings.whole(1)("steps", steps)
    steps, scored_in = min(steps, evaluation.max_steps or steps), evaluation.envs
    params = evaluation.params(state)
    if isinstance(scored_in, RandomizedVectorEnv):
        params = scored_in.drawn(
            jax.random.bits(jax.random.fold_in(key, 0), (2,), "uint32"), params
        )
        scored_in = trainer.fixed_envs
    state = state.replace(env_params=params)
    stage = _on_host if scored_in.on_host else _in_jax
    played = Replay(b"", 0, 0.0)

    def pictures(player: Player, draw: Callable[..., Any]) -> Iterator[tuple[Any, str]]:
        nonlocal played
        for step, moment in enumerate(itertools.islice(_moments(player, state, key), last + 1)):
            played = Replay(b"", step, sum(float(x[0]) for x in moment.returns.values()))
            if step % stride == 0 or step == last or episodes.has_ended(moment)[0]:
                picture = draw(*player.wrapped_envs.unwrapped(moment.env_state, moment.obs))
                yield picture, f"step {step}    return {played.episode_return:.5g}"

    with stage(trainer, scored_in, state) as (envs, draw, rate):
        rate /= trainer.config.action_repeat
        stride = math.ceil(rate / _MOST_FRAMES_A_SECOND)
        last = int(min(steps, seconds * rate))
        frames = pictures(Player(envs, trainer.teams, evaluation.greedy), draw)
        content = encoding.encode(frames, suffix, rate / stride)
    return played._replace(content=content)


def _moments(player: Player, state: TrainState, key: jax.Array) -> Iterator[Episodes]:
    """One episode, from its start to its last state."""
    learners, params = state.learners, jax.device_get(state.env_params)
    moment, carries = jax.jit(partial(player.begin, count=1))(key, params)
    envs, start = player.wrapped_envs, (moment.env_state, moment.obs)

    play_step = jax.jit(partial(player.step, learners, params=params))
    clear_leavers = jax.jit(lambda moment: episodes.restart(envs, moment, lambda: start))
    yield moment
    for step in itertools.count(1):
        moment, carries, outcomes = play_step(moment, carries, jax.random.fold_in(key, step))
        if outcomes[envs.agents[0]].broken[0]:
            raise UsageError(f"The environment or the policy gave NaN or infinity by step {step}.")
        yield moment
        if episodes.has_ended(moment)[0]:
            return
        moment = clear_leavers(moment)


@contextmanager
def _in_jax(trainer: Trainer, scored_in: VectorEnv, state: TrainState) -> Iterator[Any]:
    envs: Any = trainer.opponents.fixed(scored_in)
    params = jax.device_get(state.env_params)

    def draw(env_state: PyTree, obs: PyTree) -> Any:
        obs = obs if envs.is_multi_agent else obs[SOLE_AGENT]
        copies = jax.device_get((envs.unpacked(env_state, 1), obs))
        env_state, obs = jax.tree.map(lambda x: x[0, ...], copies)
        return renderer.draw(env_state, params, obs)

    with renderer_for(scored_in.env, params) as renderer:
        yield envs, draw, renderer.steps_a_second


@contextmanager
def _on_host(trainer: Trainer, scored_in: VectorEnv, state: TrainState) -> Iterator[Any]:
    # Gymnasium would give MuJoCo a window, which fails where there is no screen.
    if sys.platform == "linux" and "mujoco" in sys.modules:
        os.environ.setdefault("MUJOCO_GL", "egl")
    source = scored_in.env.for_video()
    source.is_strict = scored_in.env.is_strict
    pooled: Any = scored_in if source is scored_in.env else vectorise(source)
    envs = Round(pooled, Watcher())

    def draw(env_state: PyTree, obs: PyTree) -> Any:
        jax.block_until_ready((env_state, obs))  # its callbacks have run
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
