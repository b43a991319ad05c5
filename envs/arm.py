"""A worked example with a MuJoCo model: an arm holds an unknown payload at a target."""

from pathlib import Path

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from gymnasium import spaces
from mujoco import mjx

import purejaxppo as pj

Params = dict[str, float]
Observation = dict[str, jax.Array]

SUBSTEPS = 2  # of the physics, for each action


class Arm:
    """Two joints with motors, under gravity. The state is MJX's own, an `mjx.Data`.

    The robot senses its joints' angles, and is told where the target is. Only the simulator knows
    the joints' velocities and the payload's mass.

    Args:
        privileged: Show those to the actor too, as the part `hidden`. This is for a teacher.
    """

    action_space = spaces.Box(-1.0, 1.0, (2,), np.float32)  # shares of each motor's full torque
    max_steps = 50

    def __init__(self, privileged: bool = False) -> None:
        self.mj_model = mujoco.MjModel.from_xml_path(str(Path(__file__).with_name("arm.xml")))
        self.model = mjx.put_model(self.mj_model)
        self.payload_id = self.mj_model.body("payload").id
        self.seconds_per_step = SUBSTEPS * self.mj_model.opt.timestep
        self.default_params = {"payload": 0.5, "near": 1.0, "effort": 0.05, "jerk": 0.05}

        # The actor never sees a part that is named "critic".
        self.hidden_name = "hidden" if privileged else "critic"
        self.observation_space = spaces.Dict(
            {
                "angles": spaces.Box(-np.inf, np.inf, (2,), np.float32),
                "target": spaces.Box(-1.0, 1.0, (2,), np.float32),
                self.hidden_name: spaces.Box(-np.inf, np.inf, (3,), np.float32),
            }
        )

    def reset(self, key: jax.Array, params: Params) -> tuple[mjx.Data, Observation]:
        angles_key, x_key, z_key = jax.random.split(key, 3)
        angles = jax.random.uniform(angles_key, (2,), minval=-0.3, maxval=0.3)
        x = jax.random.uniform(x_key, minval=0.2, maxval=0.45)
        z = jax.random.uniform(z_key, minval=-0.35, maxval=0.1)
        data = mjx.make_data(self.mj_model)
        data = data.replace(qpos=angles, mocap_pos=jnp.array([[x, 0.0, z]]))
        return data, self._observe(data, params)

    def step(
        self, key: jax.Array, data: mjx.Data, action: jax.Array, params: Params
    ) -> tuple[mjx.Data, pj.TimeStep]:
        masses = self.model.body_mass.at[self.payload_id].set(params["payload"])
        model = self.model.replace(body_mass=masses)

        last_action = data.ctrl
        data = data.replace(ctrl=action)
        data = jax.lax.fori_loop(0, SUBSTEPS, lambda _, data: mjx.step(model, data), data)
        data = mjx.kinematics(model, data)  # `step` leaves the bodies' positions one step behind

        distance = jnp.linalg.norm(data.xpos[self.payload_id] - data.mocap_pos[0])
        terms = {
            "near": params["near"] * jnp.exp(-distance / 0.2),
            "effort": -params["effort"] * jnp.sum(action**2),
            "jerk": -params["jerk"] * jnp.sum((action - last_action) ** 2),
        }
        reward = sum(terms.values())
        info = {"reward": terms, "distance": distance}
        return data, pj.TimeStep(self._observe(data, params), reward, False, info=info)

    def _observe(self, data: mjx.Data, params: Params) -> Observation:
        return {
            "angles": data.qpos,
            "target": data.mocap_pos[0, ::2],  # x and z
            self.hidden_name: jnp.append(data.qvel, params["payload"]),
        }
