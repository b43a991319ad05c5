"""An MJX model with other masses, friction or gains."""

from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

_INERTIAL = ("body_mass", "body_inertia", "body_subtreemass", "dof_armature")
# The compiler derives these from the inverse of the mass matrix. They set how soft constraints are.
_INVERSE_INERTIAL = ("body_invweight0", "dof_invweight0", "tendon_invweight0")


def scaled(model: Any, mj_model: Any, factors: Mapping[str, Any]) -> Any:
    """`mj_model` is what `model` was made from."""
    mass = factors["mass"]
    changes = {name: getattr(model, name) * mass for name in _INERTIAL}
    changes |= {name: getattr(model, name) / mass for name in _INVERSE_INERTIAL}
    if "friction" in factors:
        for name in "geom_friction", "pair_friction":
            changes[name] = getattr(model, name) * factors["friction"]
    # A servo's stiffness is in both its gain and its bias: scaling one would move its target.
    is_muscle = mj_model.actuator_gaintype == int(mujoco.mjtGain.mjGAIN_MUSCLE)
    column = np.arange(mujoco.mjNGAIN)[None]
    is_force = np.where(is_muscle[:, None], (column == 2) | (column == 3), column < 3)
    for name in "actuator_gainprm", "actuator_biasprm":
        changes[name] = getattr(model, name) * (is_force * factors["gain"] + ~is_force)
    return model.replace(**changes)


def stock_factors(mj_model: Any, honours_condim: bool = True) -> dict[str, float]:
    """Friction is left out where nothing can rub, so that a change to it is refused."""
    factors = {"mass": 1.0, "friction": 1.0, "gain": 1.0}
    lowest_condim = 3 if honours_condim else 1  # 1 is a contact without friction
    collides = (mj_model.geom_contype[:, None] & mj_model.geom_conaffinity) != 0
    body = mj_model.body_weldid[mj_model.geom_bodyid]
    condim = np.maximum.outer(mj_model.geom_condim, mj_model.geom_condim)
    condims = [*condim[collides & (body[:, None] != body)], *mj_model.pair_dim]
    flags = mujoco.mjtDisableBit
    off = mj_model.opt.disableflags & (int(flags.mjDSBL_CONTACT) | int(flags.mjDSBL_CONSTRAINT))
    if off or max(condims, default=0) < lowest_condim:
        del factors["friction"]
    return factors
