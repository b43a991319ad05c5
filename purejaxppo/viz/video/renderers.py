"""For each kind of environment, what draws its states."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from purejaxppo.config import PyTree, UsageError
from purejaxppo.environments import timing
from purejaxppo.environments.adapter import Adapter
from purejaxppo.viz.video import scenes

_CLASSIC = {
    "cartpole": (scenes.cartpole, 50),
    "pendulum": (scenes.pendulum, 20),
    "acrobot": (scenes.acrobot, 10),
    "mountain_car": (scenes.mountain_car, 30),
    "continuous_mountain_car": (scenes.mountain_car, 30),
}
USUAL_RATE = 10


class Renderer(NamedTuple):
    draw: Callable[[Any, Any, Any], Any]  # from state, params and observation, all on the host
    steps_a_second: float


@contextmanager
def renderer_for(env: Any, params: PyTree = None) -> Iterator[Renderer]:
    is_adapter = isinstance(env, Adapter)
    inner = env.unwrapped if is_adapter else env
    if is_adapter:
        model = getattr(getattr(inner, "sys", inner), "mj_model", None)
    else:
        model = None if hasattr(env, "render") else getattr(env, "mj_model", None)
    if model is None:
        yield _flat_renderer(env if hasattr(env, "render") else inner)
        return
    from purejaxppo.viz.video.mujoco_scene import MujocoScene

    with closing(MujocoScene(model)) as scene:
        if not is_adapter:
            yield Renderer(scene, _own_rate(env, params))
        elif hasattr(env, "agents"):  # MABrax, around a brax environment
            yield Renderer(lambda state, *_: scene(state[0]), 1 / float(inner.env.dt))
        else:
            yield Renderer(scene, 1 / float(inner.dt))


def _own_rate(env: Any, params: PyTree) -> float:
    seconds = timing.seconds_per_step(env, params)
    return getattr(env, "render_fps", USUAL_RATE if seconds is None else 1 / seconds)


def _flat_renderer(env: Any) -> Renderer:
    homes = [base.__module__ for base in type(env).__mro__]
    if any(home.startswith("jaxmarl.environments.mpe") for home in homes):
        return Renderer(lambda state, *_: scenes.particles(env, state[0]), 6)
    if any(home.startswith("jaxmarl.environments.smax") for home in homes):
        return Renderer(lambda state, *_: scenes.battle(env, state[0]), 5)
    if hasattr(env, "render") and not homes[0].startswith("jaxmarl."):
        rate = getattr(env, "render_fps", USUAL_RATE)
        return Renderer(lambda state, params, _: env.render(state, params), rate)
    for family, _, name in (home.rpartition(".") for home in homes):
        if family == "gymnax.environments.classic_control":
            scene, rate = _CLASSIC[name]
            return Renderer(lambda state, params, _: scene(state, params), rate)  # noqa: B023
        if family == "gymnax.environments.minatar":
            return Renderer(lambda state, params, obs: scenes.channels(obs), 12)
    raise UsageError(
        f"{type(env).__name__} can't be drawn: it has no method render(state, params) that returns "
        "an image, and no MuJoCo model as its attribute mj_model."
    )
