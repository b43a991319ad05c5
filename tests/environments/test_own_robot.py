"""The example arm, and what a MuJoCo model of one's own needs from the package."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, Clock, film, needs_opengl, small, tiny
from PIL import Image

import purejaxppo as pj
from purejaxppo.kernels.rows import COMPILED, outcomes
from purejaxppo.viz.video.renderers import renderer_for

mujoco = pytest.importorskip("mujoco")
Arm = pytest.importorskip("envs.arm").Arm

READS_A_MODEL = """
from pathlib import Path
from helpers import Clock

def make():
    return Clock(4, reward={} * float(Path(__file__).with_name("gear.xml").read_text()))
"""


def test_the_arm_moves_and_pays_as_mujoco_itself_says():
    env, action = Arm(), np.float32([0.5, -0.25])
    params = env.default_params | {"payload": 0.9, "near": 2.0, "effort": 0.1, "jerk": 0.3}
    start, _ = jax.jit(env.reset)(KEY, params)
    _, result = jax.jit(env.step)(KEY, start, jnp.asarray(action), params)

    env.mj_model.body("payload").mass = 0.9
    data = mujoco.MjData(env.mj_model)
    data.qpos, data.ctrl = start.qpos, action
    mujoco.mj_step(env.mj_model, data, nstep=2)
    mujoco.mj_kinematics(env.mj_model, data)
    distance = np.linalg.norm(data.body("payload").xpos - start.mocap_pos[0])

    assert env.seconds_per_step == pytest.approx(data.time)
    np.testing.assert_allclose(result.obs["angles"], data.qpos, atol=1e-4)
    np.testing.assert_allclose(result.obs["critic"], [*data.qvel, 0.9], atol=1e-3)
    terms = {"near": 2 * np.exp(-distance / 0.2), "effort": -0.1 * 0.3125, "jerk": -0.3 * 0.3125}
    assert jax.tree.map(float, result.info["reward"]) == pytest.approx(terms, abs=1e-4)
    assert result.reward == pytest.approx(sum(terms.values()), abs=1e-4)


class Swinging(Clock):
    """The arm's model without its physics, which would take long to compile."""

    seconds_per_step = 0.04

    def __init__(self):
        super().__init__(3)
        arm = Arm()
        self.mj_model, self.data = arm.mj_model, mujoco.mjx.make_data(arm.mj_model)

    def reset(self, key, params):
        time, obs = super().reset(key, params)
        return {"time": time, "data": self.data}, obs

    def step(self, key, state, action, params):
        time, result = super().step(key, state["time"], action, params)
        data = state["data"].replace(qpos=state["data"].qpos + 0.5)
        return {"time": time, "data": data}, result


@needs_opengl
def test_an_environment_with_a_model_is_drawn_at_its_own_pace():
    video = Image.open(io.BytesIO(film(Swinging()).content))
    assert (video.n_frames, video.info["duration"]) == (4, 40)
    first = np.asarray(video.convert("RGB"))[24:]
    video.seek(3)
    assert (first != np.asarray(video.convert("RGB"))[24:]).any(-1).mean() > 0.01

    env = Swinging()
    with renderer_for(env) as renderer:
        assert renderer.draw(env.data, None, None).std() > 5
        with pytest.raises(pj.UsageError, match=r"must be an mjx\.Data, or hold one as `data`"):
            renderer.draw(np.zeros(2), None, None)


def test_a_model_in_place_of_an_environment_points_to_the_manual(tmp_path):
    (tmp_path / "arm.xml").write_text("<mujoco/>")
    for name in "arm.xml", "robots/arm.URDF", str(tmp_path / "arm.xml"):
        for call in pj.make, pj.run:
            with pytest.raises(pj.UsageError, match=r"robot's model.*docs/own_robot\.md"):
                call(name)


def test_a_runs_copy_of_its_environment_finds_its_model(tmp_path):
    (tmp_path / "gear.xml").write_text("3")
    (tmp_path / "robot.py").write_text(READS_A_MODEL.format(1))
    run = pj.run(f"{tmp_path}/robot.py:make", **tiny(1, seeds=1))
    (tmp_path / "robot.py").write_text(READS_A_MODEL.format(2))
    with pytest.warns(RuntimeWarning, match="uses its own copy"):
        assert pj.load(run.path).evaluate().eval_return.tolist() == [12]


def test_a_rollout_with_delayed_actions_is_one_kernel():
    trainer = pj.PPO(Clock(4), small(1, action_delay="0..2"))
    assert ("the rollout", COMPILED) in outcomes(jax.make_jaxpr(trainer.train)(KEY).jaxpr)
