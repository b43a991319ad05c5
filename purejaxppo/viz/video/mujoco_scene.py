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
    def __init__(self, model: Any) -> None:
        self._model, self._data = copy.copy(model), mujoco.MjData(model)
        self._model.vis.global_.offwidth, self._model.vis.global_.offheight = SIZE
        # Without a GPU, shadows, reflections and multisampling take most of the time.
        self._model.vis.quality.offsamples = self._model.vis.quality.shadowsize = 0
        light = self._model.vis.headlight
        light.active, light.ambient = 1, np.maximum(light.ambient, 0.45)  # brax's scenes are dim
        self._gl = _open_gl()
        self._context = mujoco.MjrContext(self._model, mujoco.mjtFontScale.mjFONTSCALE_100)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._scene = mujoco.MjvScene(self._model, maxgeom=10_000)
        for flag in mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION:
            self._scene.flags[flag] = False
        self._camera = mujoco.MjvCamera()
        mujoco.mjv_defaultFreeCamera(self._model, self._camera)
        if model.ncam:  # a model's first camera follows its robot
            self._camera.type, self._camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, 0

    def __call__(self, state: Any, *_: Any) -> np.ndarray:
        if hasattr(state, "pipeline_state"):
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
        pixels, area = np.empty((SIZE[1], SIZE[0], 3), np.uint8), mujoco.MjrRect(0, 0, *SIZE)
        mujoco.mjr_render(area, self._scene, self._context)
        mujoco.mjr_readPixels(pixels, None, area, self._context)
        return pixels[::-1]

    def close(self) -> None:
        self._context.free()
        self._gl.free()


def _data_of(state: Any) -> Any:
    data = state.get("data") if isinstance(state, Mapping) else getattr(state, "data", state)
    if not hasattr(data, "mocap_quat"):
        raise UsageError(
            "To be drawn from mj_model, an environment's state must be an mjx.Data, or hold one "
            "as `data`. Otherwise give it a method render(state, params)."
        )
    return data


def _open_gl() -> Any:
    """`mujoco.Renderer` would need MUJOCO_GL set before brax was imported."""
    # A video of a host simulator sets it to egl, too late for a `mujoco` that is already imported.
    wants_egl = sys.platform == "linux" and os.environ.get("MUJOCO_GL", "") in ("", "egl")
    try:
        context = import_module("mujoco.egl" if wants_egl else "mujoco").GLContext(*SIZE)
        context.make_current()
    # PyOpenGL reports a missing library as whatever error it first runs into.
    except Exception as error:
        raise UsageError(
            f"MuJoCo can't draw here ({error}). On Debian or Ubuntu, install OpenGL with: "
            "apt install libegl1 libopengl0 libgl1-mesa-dri"
        ) from error
    return context
