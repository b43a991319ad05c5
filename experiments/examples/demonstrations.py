"""Cloning and `amp` on a hopper, from 50 episodes. It prints the figures of docs/demonstrations.md.

purejaxppo train hopper --out runs/demonstrator
python -m experiments.examples.demonstrations runs/demonstrator runs/demonstrations
"""

import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

import purejaxppo as pj

ENV = "brax/hopper"
SEEDS = [0, 1, 2]
SHARED: dict[str, Any] = {
    "hidden": (64, 64),
    "activation": "silu",
    "layer_norm": True,
    "optimizer": "adam",
    "epochs": 4,
    "stagger": True,
}
AFTER_CLONING = pj.Config(
    total_steps=2**20, num_envs=256, rollout_steps=64, minibatches=16, reset_pool=128, **SHARED
)
FINE_TUNING = pj.Hyper(
    lr=1e-4, critic_lr=1e-3, bounds_coef=0, gamma=0.995, gae_lambda=0.97, entropy_coef=0.002
)
FROM_SCRATCH: dict[str, Any] = SHARED | {
    "total_steps": 2_000_000,
    "num_envs": 128,
    "rollout_steps": 32,
    "minibatches": 8,
    "reset_pool": 64,
    "lr": 2e-3,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "entropy_coef": 0.002,
}
SCORED_AFTER = (0, 1, 2, 4, 8, 16, 32, 48, 64)  # iterations


def record(demonstrator: str, file: Path, greedy: bool) -> Path:
    episodes = pj.load(demonstrator).episodes(50, greedy=greedy)
    returns = [episode["reward"].sum() for episode in episodes]
    distances = [episode["info"]["x_position"][-1] for episode in episodes]
    print(f"{file.name}: return {np.mean(returns):.0f}, distance {np.mean(distances):.1f} m")
    return pj.save_episodes(file, episodes)


def clone_and_train(sampled: Path, greedy: Path) -> None:
    ppo, rows = pj.PPO(ENV, AFTER_CLONING), []

    def score(state: pj.TrainState) -> int:
        return round(float(ppo.evaluate(state, jax.random.key(1), episodes=32).mean()))

    def curve(state: pj.TrainState) -> dict[int, int]:
        scores = {0: score(state)}
        for iteration in range(1, AFTER_CLONING.iterations + 1):
            state, _ = ppo.step(state)
            if iteration in SCORED_AFTER:
                scores[iteration] = score(state)
        return scores

    for seed in SEEDS:
        key = jax.random.key(seed)
        print(f"seed {seed}, untrained: {score(ppo.init(key, FINE_TUNING))}", flush=True)
        for file, rates in [(sampled, [1e-4, 1e-3]), (greedy, [1e-4])]:
            policy = pj.clone(ppo, file, key=key, hyper=FINE_TUNING)
            for lr in rates:
                state = ppo.init(key, FINE_TUNING.replace(lr=lr), policy=policy)
                rows.append({"episodes": file.stem, "lr": lr, "seed": seed} | curve(state))
    print(pd.DataFrame(rows).sort_values(["episodes", "lr"]).to_string(index=False), flush=True)


def from_scratch(file: Path, out: Path) -> None:
    """A hopper that only stands earns about 1,000, so the distance is shown too."""
    amp = {"name": "amp", "demonstrations": file}
    sweep = {"extra.amp_task_weight": [0, 1]}
    styled = pj.run(
        ENV, seeds=SEEDS, extensions=[amp], sweep=sweep, out=out / "amp", **FROM_SCRATCH
    )
    plain = pj.run(ENV, seeds=SEEDS, out=out / "plain", **FROM_SCRATCH)
    summary = pd.concat([styled.summary, plain.summary])
    print(summary[[*sweep, "seed", "eval_return", "eval_info/x_position"]].to_string(index=False))


def main(demonstrator: str, out: Path) -> None:
    sampled = record(demonstrator, out / "sampled.npz", greedy=False)
    greedy = record(demonstrator, out / "greedy.npz", greedy=True)
    clone_and_train(sampled, greedy)
    from_scratch(sampled, out)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
