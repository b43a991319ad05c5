"""Trains a teacher for the arm and a student of it, and tries each policy on a "robot".

The robot is the same XML in MuJoCo's own engine, and shares no code with training.

    python -m experiments.examples.arm_student
"""

import sys
from collections import deque
from pathlib import Path
from typing import Any

import gymnasium
import mujoco
import numpy as np
import onnxruntime

import purejaxppo as pj
from envs.arm import Arm

EXPERIMENT = Path(__file__).with_name("arm.toml")
MODEL = Path(__file__).parents[2] / "envs/arm.xml"
EPISODES = 100

TEACHER: dict[str, Any] = {
    "env_options": {"privileged": True},
    "obs_noise": 0,
    "action_delay": 0,
    "history": 1,
    "total_steps": 500_000,
}


class ArmWithoutCriticPart(Arm):
    def __init__(self) -> None:
        super().__init__()
        parts = dict(self.observation_space.spaces)
        del parts["critic"]
        self.observation_space = gymnasium.spaces.Dict(parts)

    def _observe(self, data: Any, params: Any) -> Any:
        obs = super()._observe(data, params)
        del obs["critic"]
        return obs


class OnnxPolicy:
    """An exported file, with the `act` of a `Policy`."""

    def __init__(self, path: Path) -> None:
        self.session = onnxruntime.InferenceSession(path)

    def act(self, obs: dict[str, np.ndarray], carry: Any) -> tuple[np.ndarray, Any]:
        if carry is None:
            carry = np.zeros(self.session.get_inputs()[-1].shape, np.float32)
        given = {"obs.angles": obs["angles"][None], "obs.target": obs["target"][None]}
        action, carry = self.session.run(["action", "next_carry"], given | {"carry": carry})
        return action[0], carry


def play(policy: Any, episode: int, is_teacher: bool) -> float:
    """One episode's return. A teacher sees everything, with no noise and no delay."""
    random = np.random.default_rng(episode)
    model = mujoco.MjModel.from_xml_path(str(MODEL))
    payload = random.uniform(0.1, 1.0)
    model.body("payload").mass = payload
    data = mujoco.MjData(model)
    data.qpos = random.uniform(-0.3, 0.3, 2)
    target = random.uniform([0.2, -0.35], [0.45, 0.1])
    noise, delay = (0.0, 0) if is_teacher else (0.005, episode % 2)

    on_their_way = deque([np.zeros(2)] * delay)
    total, carry = 0.0, None
    for _ in range(50):
        obs = {"angles": data.qpos + random.normal(0, noise, 2), "target": target}
        if is_teacher:
            obs["hidden"] = np.append(data.qvel, payload)
        action, carry = policy.act({name: x.astype(np.float32) for name, x in obs.items()}, carry)
        on_their_way.append(action)

        last_action = data.ctrl.copy()
        data.ctrl = on_their_way.popleft()
        mujoco.mj_step(model, data, nstep=2)
        mujoco.mj_kinematics(model, data)
        distance = np.linalg.norm(data.body("payload").xpos[::2] - target)
        costs = np.sum(data.ctrl**2) + np.sum((data.ctrl - last_action) ** 2)
        total += np.exp(-distance / 0.2) - 0.05 * costs
    return total


def report(name: str, policies: list[Any], is_teacher: bool = False) -> None:
    returns = []
    for policy in policies:
        returns.append(np.mean([play(policy, episode, is_teacher) for episode in range(EPISODES)]))
    print(f"{name}: mean {np.mean(returns):.2f}, by seed {np.round(returns, 2)}", flush=True)


def policies_of(run: pj.Run) -> list[Any]:
    return [run.policy(member) for member in run.summary.member]


def main(seeds: list[int]) -> None:
    teachers = policies_of(pj.run(EXPERIMENT, seeds=seeds, **TEACHER))
    report("teacher", teachers, is_teacher=True)

    students = []
    for seed, teacher in zip(seeds, teachers, strict=True):
        distillation = {"name": "distillation", "teacher": teacher, "reads": {"hidden": "critic"}}
        schedule = {"extra.distillation_coef": [1, 0]}
        students.append(pj.run(EXPERIMENT, seed=seed, extensions=[distillation], schedule=schedule))
    report("student", [run.policy() for run in students])
    files = [run.export(run.path / "policy.onnx") for run in students]
    report("student, in onnxruntime", [OnnxPolicy(path) for path in files])

    report("no teacher", policies_of(pj.run(EXPERIMENT, seeds=seeds)))
    plain = pj.run(EXPERIMENT, seeds=seeds, env=ArmWithoutCriticPart())
    report("no teacher and no critic part", policies_of(plain))


if __name__ == "__main__":
    main([int(seed) for seed in sys.argv[1:]] or [0, 1, 2])
