"""Every form of the update against the same independent float64 NumPy version."""

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from helpers import KEY, Noise, small, unoptimised
from numpy_ppo import ACTIVATIONS, NumpyPPO

import purejaxppo as pj
from purejaxppo.config import ACTIVATIONS as BUILT_IN_ACTIVATIONS
from purejaxppo.core import minibatches
from purejaxppo.environments.spaces import named_parts
from purejaxppo.kernels.shuffle import permutation
from purejaxppo.kernels.target import compiling_for

HYPER = {
    "gamma": 0.9, "gae_lambda": 0.8, "clip": 0.05, "entropy_coef": 0.03, "value_coef": 0.7,
    "max_grad_norm": 0.8, "kl_target": 0.001, "kl_coef": 0.6, "reward_clip": 1.5,
    "bounds_coef": 0.4, "std_warmup": 0.0,
}  # fmt: skip
NETWORK = {"hidden": (5,), "activation": "tanh", "layer_norm": False, "shared": False}
# The other choices that `NumpyPPO` makes, whatever PPO's defaults are.
UPDATE = {
    "optimizer": "adam",
    "anneal_lr": True,
    "normalize_obs": True,
    "normalize_reward": True,
    "normalize_advantage": True,
    "noise_steps": 1,
}


def compare_with_numpy(monkeypatch, features, actions, masked, value_clip, iterations, **settings):
    rollouts, orders = [], []

    def record_rollout(rollout):
        fields = ("obs", "next_obs", "action", "reward", "terminated", "truncated")
        jax.debug.callback(rollouts.append, {name: getattr(rollout, name) for name in fields})
        return rollout

    def record_order(key, n):
        order = permutation(key, n)
        jax.debug.callback(orders.append, order, ordered=True)
        return order

    monkeypatch.setattr(minibatches, "permutation", record_order)
    settings = NETWORK | UPDATE | settings
    config = small(iterations, postprocess=record_rollout, **settings)
    settings |= HYPER | {"value_clip": value_clip}
    if isinstance(actions, Box):
        settings["bounds"], flags = (actions.low, actions.high), 1
    else:
        settings["choices"] = np.atleast_1d(getattr(actions, "n", None) or actions.nvec).tolist()
        flags = sum(settings["choices"])
    parts = {"x": Box(-1.0, 4.0, (features,))} | (
        {"action_mask": MultiBinary(flags)} if masked else {}
    )
    ppo = pj.PPO(Noise(Dict(parts), actions), config)
    with unoptimised():
        state = ppo.init(KEY, pj.Hyper(lr=0.03, value_clip=value_clip, **HYPER))
    reference = NumpyPPO(named_parts(state.learners["agent"].params), settings, config.num_envs)

    # Adam multiplies the rounding of a gradient near 0 by lr / ε = 3,000. A large network has some.
    tolerance = 2e-5 if sum(x.size for x in reference.w.values()) < 100 else 2e-4
    clip_fractions = []
    for i in range(iterations):
        orders.clear()
        state, metrics = ppo.step(state)
        jax.effects_barrier()
        rollout = jax.tree.map(np.asarray, rollouts[-1])
        mask = rollout["obs"].get("action_mask", np.ones((*rollout["reward"].shape, flags)))
        rollout |= {"obs": rollout["obs"]["x"], "next_obs": rollout["next_obs"]["x"], "mask": mask}
        lr = 0.03 * (1 - i / iterations)
        expected = reference.update(rollout, np.reshape(orders, (config.epochs * 2, -1)), lr)

        for name, value in expected.items():
            assert metrics[name] == pytest.approx(value, rel=1e-3, abs=1e-6), name
        for name, weights in named_parts(state.learners["agent"].params).items():
            np.testing.assert_allclose(weights, reference.w[name], atol=tolerance, err_msg=name)
        clip_fractions.append(expected["clip_fraction"])

    assert max(clip_fractions) > 0
    assert all(any(each[end].any() for each in rollouts) for end in ("terminated", "truncated"))


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize(
    ("actions", "objective", "value_clip"),
    [(Discrete(3), "clip", np.inf), (Box(-1.0, 1.0, (2,)), "clip_kl", 0.05)],
)
def test_whole_iterations_equal_numpys(platform, actions, objective, value_clip, monkeypatch):
    with compiling_for(platform):
        compare_with_numpy(monkeypatch, 3, actions, False, value_clip, 3, objective=objective)


def test_muon_as_the_presets_use_it_equals_numpys(monkeypatch):
    network = {"hidden": (6, 4), "activation": "silu", "layer_norm": True}
    with compiling_for("cpu"):
        compare_with_numpy(
            monkeypatch,
            features=3,
            actions=Box(-1.0, 1.0, (2,)),
            masked=False,
            value_clip=np.inf,
            iterations=2,
            objective="clip",
            optimizer="muon",
            **network,
        )


@pytest.mark.parametrize("seed", range(len(BUILT_IN_ACTIVATIONS)))
def test_the_update_equals_numpys_for_random_shapes_and_options(seed, monkeypatch):
    """The seeds take turns at what must be covered, and draw the rest."""
    assert set(ACTIVATIONS) == set(BUILT_IN_ACTIVATIONS)
    rng = np.random.default_rng(seed)
    # One side is wider than a kernel's tile. With several, NumPy's differences would take long.
    sides = rng.integers(4, 9, rng.integers(2, 4))
    sides[seed % len(sides)] = rng.integers(65, 80)
    low = rng.uniform(-3, 0, rng.integers(1, 4)).astype(np.float32)
    choices = Discrete(rng.integers(2, 20)), MultiDiscrete(rng.integers(2, 5, 3))
    actions = (*choices, Box(low, low + rng.uniform(1, 4, low.shape).astype(np.float32)))[seed % 3]

    with compiling_for("cpu"):
        compare_with_numpy(
            monkeypatch,
            features=int(sides[0]),
            actions=actions,
            masked=seed in (0, 1, 3),
            value_clip=rng.choice([np.inf, 0.05]),
            iterations=2,
            hidden=sides[1:].tolist(),
            activation=BUILT_IN_ACTIVATIONS[seed],
            layer_norm=seed in (1, 2, 4),
            shared=seed in (2, 3),
            objective=str(rng.choice(["clip", "clip_kl"])),
            num_envs=int(rng.integers(4, 12)),
            epochs=1,
        )
