import flax.linen as nn
import jax
import numpy as np
import pytest
from gymnasium import spaces as gym
from helpers import KEY, NOISE, AsAgents, Noise, assert_same, sample, small, tiny

import purejaxppo as pj
from purejaxppo.environments import spaces
from purejaxppo.environments.stored_spaces import space_from_json, space_to_json


class Narrow(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(x)


def untrained(env, **settings):
    ppo = pj.PPO(env, small(**settings))
    shapes, generator = jax.eval_shape(lambda: ppo.policy(ppo.init(KEY))), np.random.default_rng(0)
    return jax.tree.map(lambda x: generator.uniform(0.1, 1, x.shape).astype(x.dtype), shapes)


def test_a_space_is_the_same_after_json():
    tree = {
        "b": (gym.Discrete(3, start=-1), gym.MultiDiscrete([[2, 3]], start=[[1, 0]])),
        "a": gym.Box(np.array([-np.inf, 0.1]), np.array([0.3, np.inf]), dtype=np.float64),
        "bits": (gym.MultiBinary(2), gym.MultiBinary([2, 3]), gym.Box(0, 1, (2,), bool)),
        "pictures": (gym.Box(0, 255, (84, 84, 4), np.uint8), spaces.Flags(0.0, 1.0, (3,))),
        "exact": (
            gym.Box(np.float32(-1 / 3), np.float32(0.7), ()),
            gym.Box(-(2**62), 2**62, (1,), int),
        ),
    }
    stored = space_to_json(tree)
    found = space_from_json(stored)
    assert found == tree and list(found) == list(tree) and len(str(stored)) < 1500
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(tree), strict=True):
        assert (type(ours), ours.dtype) == (type(theirs), theirs.dtype)
        np.testing.assert_equal(spaces.bounds(ours), spaces.bounds(theirs))


def test_several_agents_policies_come_back_from_one_file(tmp_path):
    env = AsAgents(left=Noise(), right=Noise(action_space=gym.Box(-1.0, 2.0, (2,))))
    policy = untrained(env, central_critic=True, policies={"left": {"memory": "gru"}})
    loaded = pj.load_policy(policy.save(tmp_path / "both"))
    assert jax.tree.structure(loaded) == jax.tree.structure(policy)
    assert_same(loaded, policy)


def test_code_of_ones_own_is_given_again_and_checked(tmp_path):
    policy, obs = untrained(Noise(), network=Narrow), sample(KEY, Noise().observation_space)
    file = policy.save(tmp_path / "policy.npz")
    assert pj.load_policy(file, network=f"{__file__}:Narrow").value(obs) == policy.value(obs)
    with pytest.raises(pj.UsageError, match=r"network is code of your own \(Narrow\)"):
        pj.load_policy(file)

    class Other(nn.Module):
        @nn.compact
        def __call__(self, x):
            return -nn.Dense(3)(x)

    with pytest.raises(pj.UsageError, match="network isn't the one that the policy was trained"):
        pj.load_policy(file, network=Other)
    assert pj.load_policy(file, network=Other, use_edits=True).value(obs) != policy.value(obs)
    with pytest.raises(pj.UsageError, match="has no memory of your own"):
        pj.load_policy(file, network=Narrow, memory="gru")


def test_a_wrong_file_is_named(tmp_path):
    policy = untrained(Noise())
    content = policy.save(tmp_path / "policy.npz").read_bytes()
    np.savez(tmp_path / "pickled.npz", policy=np.array([print], object))
    flipped = content[:200] + bytes([content[200] ^ 1]) + content[201:]
    for name, changed in {"short": content[:-40], "empty": b"", "flipped": flipped}.items():
        (tmp_path / name).write_bytes(changed)
    for name in "short", "empty", "flipped", "pickled.npz":
        with pytest.raises(pj.UsageError, match=r"damaged, or is no file that policy\.save wrote"):
            pj.load_policy(tmp_path / name)
    with pytest.raises(pj.UsageError, match=r"pj\.load\(path\)\.policy\(\)"):
        pj.load_policy(tmp_path)
    with pytest.raises(pj.UsageError, match=r"run\.export"):
        policy.save(tmp_path / "policy.onnx")
    with pytest.raises(pj.UsageError, match="several policies side by side"):
        jax.tree.map(lambda x: np.stack([x, x]), policy).save(tmp_path / "two.npz")


def test_a_run_starts_from_a_file(tmp_path):
    policy = untrained(Noise())
    run = pj.run(NOISE, **tiny(1), lr=0.0, init_from=policy.save(tmp_path / "policy.npz"))
    assert_same(run.policy(2).params, policy.params)


def test_a_normaliser_is_fitted_without_the_critics_part():
    box = gym.Box(-9.0, 9.0, (1,))
    ppo = pj.PPO(Noise(gym.Dict({"seen": box, "critic": box})), small())
    policy = ppo.policy(ppo.init(KEY))
    fitted = policy.fit_normalizer({"seen": np.float32([[1], [3]])})
    assert fitted.obs_stats.actor["seen"].mean == 2
    assert_same(fitted.obs_stats.critic, policy.obs_stats.critic)
