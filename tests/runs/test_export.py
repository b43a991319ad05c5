import json
import subprocess
import sys

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces as gym
from helpers import KEY, NOISE, AsAgents, Noise, assert_same, command, sample, small, tiny

import purejaxppo as pj
from purejaxppo.runs.export import export_policy

NESTED = gym.Dict(
    image=gym.Box(0, 255, (6, 6, 2), np.uint8),
    place=gym.Discrete(4),
    speed=gym.Box(-2.0, 2.0, (2,)),
    critic=gym.Box(0.0, 1.0, (2,)),
    action_mask=gym.MultiBinary(3),
)
MIXED = gym.Dict(move=gym.Discrete(3), push=gym.Box(-1.0, 3.0, (2,)))

WITHOUT_PUREJAXPPO = """
import json, pathlib, sys
sys.modules["purejaxppo"] = sys.modules["flax"] = None
import jax, numpy as np
policy = jax.export.deserialize(bytearray(pathlib.Path(sys.argv[1]).read_bytes()))
print(policy.call(np.array(json.load(sys.stdin), np.float32)).tolist())
"""


def exported_bytes(policy, path, greedy, opset=None):
    return export_policy(policy, path, greedy, opset, {"action_repeat": 1})


def as_stored(name, value):
    return np.asarray(value, np.int32 if name == "place" else NESTED[name].dtype)


def shaken(ppo):
    """An untrained policy with large weights, so that its actions depend on what it sees."""
    policy = ppo.policy(ppo.init(KEY))
    generator = np.random.default_rng(0)
    return jax.tree.map(
        lambda x: x + generator.uniform(0, 0.3, x.shape).astype(x.dtype) * (x.ndim > 0), policy
    )


def test_observations_near_100_get_the_same_actions_in_other_processes(tmp_path):
    run = pj.run(NOISE, **tiny(10))
    obs = np.random.default_rng(0).uniform(90, 110, (50, 3)).astype(np.float32)
    expected = jax.vmap(run.policy(1).act)(obs)[0].tolist()
    assert len(set(expected)) > 1

    done = command("export", run.path, "--member", 1, "--out", tmp_path / "policy.jax")
    line = [sys.executable, "-c", WITHOUT_PUREJAXPPO, done.stdout.strip()]
    printed = subprocess.check_output(line, input=json.dumps(obs.tolist()), text=True)
    assert json.loads(printed) == expected

    files = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    members = json.loads(command("eval", run.path, "--seed", 0, "--json").stdout)["members"]
    assert [each["eval_return"] for each in members] == pytest.approx(run.summary.eval_return)
    assert {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()} == files


def test_recurrent_agents_with_nested_spaces_act_alike_over_an_episode(tmp_path):
    env = AsAgents(seer=Noise(NESTED, MIXED), other=Noise())
    ppo = pj.PPO(env, small(memory="lstm", memory_size=4, central_critic=True))
    policy = shaken(ppo)
    exported = jax.export.deserialize(exported_bytes(policy, tmp_path / "a.jax", greedy=False))
    flat, carry = np.zeros((1, exported.in_avals[-2].shape[1]), np.float32), None
    for step in range(3):
        obs = {a: sample(jax.random.key(step), s) for a, s in env.observation_space.items()}
        del obs["seer"]["critic"]
        obs["seer"] = {name: as_stored(name, x) for name, x in obs["seer"].items()}
        action, carry = policy.act(obs, carry, jax.random.key(step))
        theirs, flat = exported.call(jax.tree.map(lambda x: x[None], obs), flat, np.uint32([step]))
        assert_same(jax.tree.map(lambda x: x[0], theirs), action, 1e-5)
    with pytest.raises(pj.UsageError, match="takes greedy policies"):
        exported_bytes(policy, tmp_path / "a.onnx", greedy=False)


@pytest.mark.parametrize("memory", ["lstm", "mingru", "transformer", "flax.linen:GRUCell"])
def test_onnxruntime_carries_memory_as_the_policy_does(tmp_path, memory):
    env = Noise(gym.Box(-1.0, 1.0, (3,)), gym.Box(-99.0, 99.0, (1,)))
    ppo = pj.PPO(env, small(memory=memory, memory_size=4, window=3, distribution="tanh_normal"))
    policy = shaken(ppo)
    session = onnxruntime.InferenceSession(exported_bytes(policy, tmp_path / "a.onnx", True))
    flat, carry, actions = np.zeros(session.get_inputs()[1].shape, np.float32), None, []
    for obs in np.float32([[1, 0, -1], *[[0, 0, 0]] * 4]):
        theirs, flat = session.run(["action", "next_carry"], {"obs": obs[None], "carry": flat})
        action, carry = policy.act(obs, carry)
        np.testing.assert_allclose(theirs[0], action, atol=1e-3)
        actions.append(float(action[0]))
    assert actions[1] != actions[2]  # by memory alone


def test_onnxruntime_acts_as_the_policy_does(tmp_path):
    ppo = pj.PPO(Noise(NESTED, MIXED), small())
    policy = shaken(ppo)
    model = exported_bytes(policy, tmp_path / "a.onnx", greedy=True)
    session, moves = onnxruntime.InferenceSession(model), set()
    for seed in range(12):
        obs = sample(jax.random.key(seed), NESTED)
        given = {f"obs.{n}": as_stored(n, x)[None] for n, x in obs.items() if n != "critic"}
        move, push = session.run(["action.move", "action.push"], given)
        assert_same({"move": move[0], "push": push[0]}, policy.act(obs)[0], 1e-4)
        moves.add(int(move[0]))
    assert len(moves) > 1


def test_layer_norm_converts_to_onnx_of_a_chosen_opset(tmp_path):
    ppo = pj.PPO("Pendulum-v1", small(layer_norm=True))
    policy, obs = ppo.policy(ppo.init(KEY)), np.float32([0.6, -0.8, 2.0])
    model = exported_bytes(policy, tmp_path / "a.onnx", greedy=True, opset=21)
    assert onnx.load_from_string(model).opset_import[0].version == 21
    [action] = onnxruntime.InferenceSession(model).run(None, {"obs": obs[None]})
    np.testing.assert_allclose(action[0], policy.act(obs)[0], 1e-4)
