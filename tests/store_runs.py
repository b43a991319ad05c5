"""Store a stopped run of each kind, with what this version makes of it. Public API only.

With a release installed: python tests/store_runs.py tests/stored/format-N/kinds [KIND ...]
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import purejaxppo as pj

BATCH_STEPS, STOPPED_AT = 32, 4
COMMON = {"num_envs": 4, "rollout_steps": 8, "epochs": 2, "minibatches": 2, "hidden": [4]}
COMMON |= {"total_steps": 6 * BATCH_STEPS, "lr": 0.02, "eval_every": 2}
POLICY_OF = {"left": "pair", "right": "pair", "judge": "judge"}
SAC = {"algorithm": "sac", "buffer_size": 96, "batch_size": 8, "learning_starts": 8}
KINDS = {
    "gru": ("Signal", {"memory": "gru", "memory_size": 3, "window": 4, "shared": True}),
    "lstm": ("Signal", {"memory": "lstm", "memory_size": 3, "objective": "clip_kl"}),
    "agents": ("ThreeAgents", {"central_critic": True, "policy_of": POLICY_OF}),
    "pbt": ("Signal", {"pbt_every": 2, "seeds": 2, "sweep": {"gamma": [0.8, 0.95]}}),
    "whole_numbers": ("WholeNumbers", {"stagger": True}),
    "images": ("Pictures", {"encoder": "cnn", "shared": True}),
    "masked_and_real": ("MaskedAndReal", {}),
    "plain": ("Signal", {"layer_norm": True, "schedule": {"entropy_coef": [0.1, 0.0]}}),
    "picture_and_parts": ("PictureAndParts", {"hidden": [2], "shared": True}),
    "separate_agents": ("ThreeAgents", {"objective": "a2c"}),
    "extensions": (
        "Costly",
        {
            "extensions": [{"name": name, "hidden": 4} for name in ("rnd", "lagrangian")],
            "extra": {"cost_limit": 1},
        },
    ),
    "pqn": ("Signal", {"algorithm": "pqn", "memory": "mingru", "memory_size": 3}),
    "sac": ("Real", SAC),
    "robot": ("Real", {"history": 2, "action_delay": 1, "obs_noise": 0.1, "distribution": "beta"}),
    "transformer": ("Signal", {"memory": "transformer", "memory_size": 4, "window": 4}),
    "levels": ("Signal", {"extensions": [{"name": "level_replay", "capacity": 8}]}),
    "adamw": ("Real", {"optimizer": "adamw"}),
    "sac_muon": ("Real", SAC | {"optimizer": "muon"}),
    "copied_ppo": ("Real", {"algorithm": "ppo"}),
    "copied_sac_muon": ("Real", SAC | {"optimizer": "muon"}),
}
COPIED = ("copied_ppo", "copied_sac_muon")  # these train with a printed copy of their algorithm


def answers(run, env_id):
    """The last member's actions, values and carries along one fixed series of observations."""
    env, policy = pj.make(env_id), run.policy(len(run.summary) - 1)
    found, carry = {"actions": [], "values": [], "carries": []}, None
    is_sac = "alpha" in run.metrics  # whose policy has no value
    for signal in np.float32([-0.85, 0.35, 0.95, -0.15]):
        obs = env.observe(jax.numpy.asarray(signal))
        value = None if is_sac else policy.value(obs, carry)
        action, carry = policy.act(obs, carry)
        for name, tree in zip(found, (action, value, carry), strict=True):
            found[name] += [float(x) for leaf in jax.tree.leaves(tree) for x in np.ravel(leaf)]
    return found


def first_resumed_rows(run):
    return run.metrics[run.metrics.step == (STOPPED_AT + 1) * BATCH_STEPS]


def printed_copy(algorithm, folder):
    command = [sys.executable, "-m", "purejaxppo", "algorithms", algorithm]
    path = Path(folder, f"my_{algorithm}.py")
    path.write_bytes(subprocess.check_output(command))
    return str(path)


def store(folder, env_id, settings):
    def stop(rows):
        return rows.step.max() >= STOPPED_AT * BATCH_STEPS

    unused = ("epochs", "minibatches") if settings.get("algorithm") == "sac" else ()
    common = {name: x for name, x in COMMON.items() if name not in unused}
    # The printed file is then gone, as on a colleague's machine, and the run has only its own copy.
    with tempfile.TemporaryDirectory() as scratch:
        if folder.name in COPIED:
            settings = settings | {"algorithm": printed_copy(settings["algorithm"], scratch)}
        run = pj.run(env_id, **common | settings, out=folder / "run", callback=stop)
    (run.path / ".lock").unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        resumed = pj.resume(shutil.copytree(run.path, Path(scratch, "run")))
    expected = {"env": env_id, "answers": answers(pj.load(run.path), env_id)}
    expected["resumed"] = first_resumed_rows(resumed).to_dict("list")
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for kind, (name, settings) in KINDS.items():
        if kind in (sys.argv[2:] or KINDS) and not Path(sys.argv[1], kind).exists():
            store(Path(sys.argv[1], kind), f"stored_envs:{name}", settings)
