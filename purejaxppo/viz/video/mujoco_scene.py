"""Pictures of robots, through MuJoCo's renderer, with no window."""

import copy
import os
import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import mujoco
import numpy as np

from purejaxppo.config import UsageError
from purejaxppo.viz.video.canvas import SIZE


class MujocoScene:
    """Draws the states of one MuJoCo model. Call it with a state, and `close` it at the end."""

    def __init__(self, model: Any) -> None:
        self._model = _prepared_for_drawing(model)
        self._data = mujoco.MjData(model)
        self._gl = _open_gl()
        self._context = mujoco.MjrContext(self._model, mujoco.mjtFontScale.mjFONTSCALE_100)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._scene = mujoco.MjvScene(self._model, maxgeom=10_000)
        for flag in mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION:
            self._scene.flags[flag] = False
        self._camera = mujoco.MjvCamera()
        mujoco.mjv_defaultFreeCamera(self._model, self._camera)
        if model.ncam:  # a model's first camera follows its robot
            self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
            self._camera.fixedcamid = 0

    def __call__(self, state: Any, *_: Any) -> np.ndarray:
        """The picture of a state, as uint8 [height, width, 3]."""
        if hasattr(state, "pipeline_state"):  # brax
            self._data.qpos = state.pipeline_state.q
        else:
            data = _data_of(state)
            for name in "qpos", "mocap_pos", "mocap_quat":
                setattr(self._data, name, getattr(data, name))
        mujoco.mj_forward(self._model, self._data)
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(
            self._model, self._data, mujoco.MjvOption(), None, self._camera, everything, self._scene
        )
        width, height = SIZE
        pixels = np.empty((height, width, 3), np.uint8)
        area = mujoco.MjrRect(0, 0, width, height)
        mujoco.mjr_render(area, self._scene, self._context)
        mujoco.mjr_readPixels(pixels, None, area, self._context)
        return pixels[::-1]  # OpenGL's first row is the bottom one

    def close(self) -> None:
        self._context.free()
        self._gl.free()


def _prepared_for_drawing(model: Any) -> Any:
    """A copy of the model that is bright, and quick to draw at our size."""
    model = copy.copy(model)
    model.vis.global_.offwidth, model.vis.global_.offheight = SIZE
    # Without a GPU, shadows and multisampling would take most of the time.
    model.vis.quality.offsamples = 0
    model.vis.quality.shadowsize = 0
    light = model.vis.headlight
    light.active = 1
    light.ambient = np.maximum(light.ambient, 0.45)  # brax's scenes are dim
    return model


def _data_of(state: Any) -> Any:
    """The `mjx.Data` that an environment's state is, or that it holds as `data`."""
    data = state.get("data") if isinstance(state, Mapping) else getattr(state, "data", state)
    if not hasattr(data, "mocap_quat"):
        raise UsageError(
            "To be drawn from mj_model, an environment's state must be an mjx.Data, or hold one "
            "as `data`. Otherwise give it a method render(state, params)."
        )
    return data


def _open_gl() -> Any:
    """An OpenGL context. `mujoco.Renderer` would need MUJOCO_GL set before brax was imported."""
    # A video of a host simulator sets MUJOCO_GL to egl, which `mujoco` may not have seen at import.
    wants_egl = sys.platform == "linux" and os.environ.get("MUJOCO_GL", "") in ("", "egl")
    try:
        backend = import_module("mujoco.egl" if wants_egl else "mujoco")
        context = backend.GLContext(*SIZE)
        context.make_current()
    # PyOpenGL reports a missing library as whatever error it first runs into.
    except Exception as error:
        raise UsageError(
            f"MuJoCo can't draw here ({error}). On Debian or Ubuntu, install OpenGL with: "
            "apt install libegl1 libopengl0 libgl1-mesa-dri"
        ) from error
    return context
