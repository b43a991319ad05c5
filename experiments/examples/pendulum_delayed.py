"""Trains with and without delay and history, and tries each policy on a "robot".

The robot is Gymnasium's pendulum behind a queue of actions, and shares no code with training.

    python experiments/examples/pendulum_delayed.py
"""

from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import onnxruntime

import purejaxppo as pj

EXPERIMENT = Path(__file__).with_suffix(".toml")
TRAININGS: dict[str, dict[str, Any]] = {
    "plain": {"action_delay": 0, "history": 1},
    "delay": {"history": 1},
    "delay and history": {},
}
DELAYS, EPISODES = range(5), 30

Act = Callable[[np.ndarray, Any], tuple[np.ndarray, Any]]  # as `Policy.act`


def mean_return(act: Act) -> float:
    robot, total = gymnasium.make("Pendulum-v1"), 0.0
    for episode in range(EPISODES):
        on_their_way = deque([np.zeros(1, np.float32)] * DELAYS[episode % len(DELAYS)])
        obs, carry, is_over = robot.reset(seed=episode)[0], None, False
        while not is_over:
            action, carry = act(obs, carry)
            on_their_way.append(action)
            obs, reward, _, is_over, _ = robot.step(on_their_way.popleft())
            total += float(reward)
    return total / EPISODES


def from_onnx(path: Path) -> Act:
    session = onnxruntime.InferenceSession(path)
    blank = np.zeros(session.get_inputs()[1].shape, np.float32)

    def act(obs: np.ndarray, carry: Any) -> tuple[np.ndarray, Any]:
        given = {"obs": obs[None], "carry": blank if carry is None else carry}
        action, carry = session.run(["action", "next_carry"], given)
        return action[0], carry

    return act


def report(name: str, acts: list[Any]) -> None:
    returns = np.array([mean_return(act) for act in acts])
    print(f"{name}: mean {returns.mean():.1f}, by seed {returns.round(1)}", flush=True)


if __name__ == "__main__":
    for name, changes in TRAININGS.items():
        run = pj.run(EXPERIMENT, **changes)
        report(name, [run.policy(member).act for member in run.summary.member])
    files = [
        run.export(run.path / f"{member}.onnx", member=member) for member in run.summary.member
    ]
    report("the same, in onnxruntime", [from_onnx(path) for path in files])
