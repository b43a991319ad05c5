"""An MJX model with other masses, friction or gains.

MJX is the MuJoCo physics simulator, written in JAX.
"""

from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

_INERTIAL = ("body_mass", "body_inertia", "body_subtreemass", "dof_armature")
# MuJoCo derives these from the inverse of the mass matrix. They set how soft constraints are.
_INVERSE_INERTIAL = ("body_invweight0", "dof_invweight0", "tendon_invweight0")


def scaled(model: Any, mj_model: Any, factors: Mapping[str, Any]) -> Any:
    """`model` with its masses, friction and actuators' gains multiplied by `factors`.

    Args:
        model: The MJX model.
        mj_model: The MuJoCo model that it was made from.
        factors: `mass`, `gain`, and perhaps `friction`.
    """
    mass = factors["mass"]
    changes = {name: getattr(model, name) * mass for name in _INERTIAL}
    changes |= {name: getattr(model, name) / mass for name in _INVERSE_INERTIAL}
    if "friction" in factors:
        for name in "geom_friction", "pair_friction":
            changes[name] = getattr(model, name) * factors["friction"]
    # A servo's stiffness is in both its gain and its bias: scaling one would move its target.
    is_muscle = mj_model.actuator_gaintype == int(mujoco.mjtGain.mjGAIN_MUSCLE)
    # Each actuator has a row of parameters. Its force is proportional to the first three, or for a
    # muscle, to those in columns 2 and 3.
    column = np.arange(mujoco.mjNGAIN)[None]
    is_force = np.where(is_muscle[:, None], (column == 2) | (column == 3), column < 3)
    for name in "actuator_gainprm", "actuator_biasprm":
        factor = is_force * factors["gain"] + ~is_force  # 1 where it isn't a force
        changes[name] = getattr(model, name) * factor
    return model.replace(**changes)


def default_factors(mj_model: Any, honours_condim: bool = True) -> dict[str, float]:
    """The default parameters: a factor of 1 for each thing that `scaled` can change.

    `friction` is left out if it has no effect in this model, so that a change to it is refused.
    `honours_condim` says whether the simulator leaves friction out of contacts that ask for none.
    """
    if _has_friction(mj_model, honours_condim):
        return {"mass": 1.0, "friction": 1.0, "gain": 1.0}
    return {"mass": 1.0, "gain": 1.0}


def _has_friction(mj_model: Any, honours_condim: bool) -> bool:
    """Whether any two shapes (geoms) of the model can touch in a contact that has friction."""
    flags = mujoco.mjtDisableBit
    if mj_model.opt.disableflags & (int(flags.mjDSBL_CONTACT) | int(flags.mjDSBL_CONSTRAINT)):
        return False
    # These arrays have an entry for each pair of geoms.
    may_collide = (mj_model.geom_contype[:, None] & mj_model.geom_conaffinity) != 0
    body = mj_model.body_weldid[mj_model.geom_bodyid]
    in_different_bodies = body[:, None] != body
    condim = np.maximum.outer(mj_model.geom_condim, mj_model.geom_condim)
    # A contact's condim is its number of dimensions: 1 without friction, and 3 or more with it.
    condims = [*condim[may_collide & in_different_bodies], *mj_model.pair_dim]
    lowest_with_friction = 3 if honours_condim else 1
    return max(condims, default=0) >= lowest_with_friction
