"""For each kind of environment, what draws its states."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from purejaxppo.config import PyTree, UsageError
from purejaxppo.environments import timing
from purejaxppo.environments.adapter import Adapter
from purejaxppo.viz.video import scenes

# By the name of gymnax's module: what draws the task, and its steps in a second.
_CLASSIC_CONTROL = {
    "cartpole": (scenes.cartpole, 50),
    "pendulum": (scenes.pendulum, 20),
    "acrobot": (scenes.acrobot, 10),
    "mountain_car": (scenes.mountain_car, 30),
    "continuous_mountain_car": (scenes.mountain_car, 30),
}
USUAL_RATE = 10  # steps in a second, for an environment that declares none


class Renderer(NamedTuple):
    draw: Callable[[Any, Any, Any], Any]  # from state, params and observation, all on the host
    steps_a_second: float


@contextmanager
def renderer_for(env: Any, params: PyTree = None) -> Iterator[Renderer]:
    """Open a renderer for a JAX environment, whose `params` may set how long a step lasts."""
    is_adapter = isinstance(env, Adapter)
    inner = env.unwrapped if is_adapter else env
    model = _mujoco_model(env)
    if model is None:
        yield _renderer_without_mujoco(env if hasattr(env, "render") else inner)
        return
    from purejaxppo.viz.video.mujoco_scene import MujocoScene

    with closing(MujocoScene(model)) as scene:
        if not is_adapter:
            yield Renderer(scene, _declared_rate(env, params))
        elif hasattr(env, "agents"):  # MABrax, around a brax environment
            yield Renderer(lambda state, *_: scene(state[0]), 1 / float(inner.env.dt))
        else:
            yield Renderer(scene, 1 / float(inner.dt))


def _mujoco_model(env: Any) -> Any:
    """The MuJoCo model to draw the environment from, or None."""
    if isinstance(env, Adapter):
        holder = getattr(env.unwrapped, "sys", env.unwrapped)  # brax keeps it in `sys`
        return getattr(holder, "mj_model", None)
    if hasattr(env, "render"):  # a user's own `render` is preferred
        return None
    return getattr(env, "mj_model", None)


def _declared_rate(env: Any, params: PyTree) -> float:
    """The environment's steps a second: its `render_fps`, or else from its step's duration."""
    seconds = timing.seconds_per_step(env, params)
    rate = USUAL_RATE if seconds is None else 1 / seconds
    return getattr(env, "render_fps", rate)


def _renderer_without_mujoco(env: Any) -> Renderer:
    """A renderer from the environment's own `render`, or from our drawing of a known task."""
    # A library's environment is known by the module of its class, or of one of its bases.
    modules = [base.__module__ for base in type(env).__mro__]
    if any(module.startswith("jaxmarl.environments.mpe") for module in modules):
        return Renderer(lambda state, *_: scenes.particles(env, state[0]), steps_a_second=6)
    if any(module.startswith("jaxmarl.environments.smax") for module in modules):
        return Renderer(lambda state, *_: scenes.battle(env, state[0]), steps_a_second=5)
    if hasattr(env, "render") and not modules[0].startswith("jaxmarl."):
        rate = getattr(env, "render_fps", USUAL_RATE)
        return Renderer(lambda state, params, obs: env.render(state, params), rate)
    for module in modules:
        package, _, name = module.rpartition(".")
        if package == "gymnax.environments.classic_control":
            return _classic_control_renderer(name)
        if package == "gymnax.environments.minatar":
            return Renderer(lambda state, params, obs: scenes.channels(obs), steps_a_second=12)
    raise UsageError(
        f"{type(env).__name__} can't be drawn: it has no method render(state, params) that returns "
        "an image, and no MuJoCo model as its attribute mj_model."
    )


def _classic_control_renderer(name: str) -> Renderer:
    scene, rate = _CLASSIC_CONTROL[name]
    return Renderer(lambda state, params, obs: scene(state, params), rate)
