"""Optimisers by name, and what they see of an ensemble."""

import jax
import numpy as np
import numpy_algorithms
import optax
import pytest
from gymnasium.spaces import Box
from helpers import KEY, Noise, as_float64, assert_same, member
from jax.flatten_util import ravel_pytree
from numpy_muon import NumpyMuon

import purejaxppo as pj
from purejaxppo.algorithms import sac as algorithm
from purejaxppo.core import Transition
from purejaxppo.core.optimizers import flat_optimizer


@pytest.mark.parametrize(
    "name", ["adam", "adamw", "adamax", "adamaxw", "amsgrad", "nadam", "nadamw", "adabelief"]
)
def test_adams_family_has_one_epsilon(name):
    """The first step is proportional to g / (|g| + ε), so a gradient of ε gives half of it."""
    params, grads = np.zeros(2, np.float32), np.float32([1e-5, 1.0])
    optimizer = flat_optimizer(name, params, 1.0)
    (small, large), _ = optimizer.update(grads, optimizer.init(params), params)
    assert small / large == pytest.approx(0.5, abs=0.03)


def two_networks(seed):
    generator = np.random.default_rng(seed)
    sizes = np.float32([1, 30])  # unlike each other, so that a shared norm would show

    def draw(*shape):
        return (generator.normal(size=(*shape, 2)) * sizes).astype(np.float32).T

    return {"params": {"hidden": {"kernel": draw(4, 3), "bias": draw(4)}}}


def steps(name, params, all_grads, state=None):
    optimizer = flat_optimizer(name, params, 0.1)
    vector, unravel = ravel_pytree(params)
    state = optimizer.init(vector) if state is None else state
    update = jax.jit(optimizer.update)
    for grads in all_grads:
        updates, state = update(ravel_pytree(grads)[0], state, vector)
        vector += updates
    return unravel(vector)


@pytest.mark.parametrize(
    "name", ["muon", "lamb", "lars", "adafactor", "novograd", "sm3", optax.fromage]
)
def test_each_network_of_an_ensemble_moves_as_it_would_alone(name):
    params, *grads = map(two_networks, range(3))
    together = steps(name, params, grads)
    for i in range(2):
        assert_same(member(together, i), steps(name, member(params, i), member(grads, i)), 1e-4)


def test_an_ensembles_new_state_does_not_pull_it_back_to_untrained_weights():
    """A stored run that lacks the state resumes with one that `init` made."""
    name, (untrained, params, grads) = "schedule_free_adamw", map(two_networks, range(3))
    state = flat_optimizer(name, untrained, 0.1).init(ravel_pytree(untrained)[0])
    assert_same(steps(name, params, [grads], state), steps(name, params, [grads]))


def test_sac_with_muon_equals_numpys(monkeypatch):
    bounds = np.float32([-3, 0.5]), np.float32([1, 0.75])
    config = pj.Config(
        total_steps=32,
        num_envs=4,
        rollout_steps=8,
        hidden=(4,),
        batch_size=32,
        buffer_size=32,
        learning_starts=0,
        normalize_obs=False,
        activation="tanh",
        optimizer="muon",
    )
    sac = pj.SAC(Noise(Box(-1.0, 4.0, (2,)), Box(*bounds)), config)
    first = sac.init(KEY, pj.Hyper(lr=0.02, gamma=0.9, tau=0.2))
    learner, own = sac.teams["agent"].learner, first.learners["agent"]
    state = own.replace(algorithm=own.algorithm["trained"])
    update = jax.jit(lambda state, batch: algorithm.update(learner, state, batch, first.hyper, KEY))
    of_actor, of_critics = NumpyMuon(), (NumpyMuon(), NumpyMuon())

    def descend(loss, weights, lr):
        grads = numpy_algorithms.gradient(loss, weights)
        if "actor_head.kernel" in weights:
            return of_actor.step(weights, grads, lr)
        each = [x.step(member(weights, i), member(grads, i), lr) for i, x in enumerate(of_critics)]
        return jax.tree.map(lambda *x: np.stack(x), *each)

    def parts(state):
        return [as_float64(x) for x in (state.params, *state.algorithm[:2])]

    monkeypatch.setattr(numpy_algorithms, "descend", descend)
    generator = np.random.default_rng(0)
    noise = np.asarray(jax.random.normal(KEY, (2, 32, 2)), float)
    for _ in range(3):
        batch = Transition(
            obs=generator.uniform(-1, 4, (32, 2)),
            action=generator.uniform(*bounds, (32, 2)),
            reward=generator.normal(size=32),
            next_obs=generator.uniform(-1, 4, (32, 2)),
            terminated=generator.random(32) < 0.2,
            valid=np.ones(32, bool),
            steps=np.ones(32, int),
        )
        given = float(state.algorithm.log_alpha), batch._asdict(), noise, bounds
        *expected, _ = numpy_algorithms.sac_update(*parts(state), *given, 0.9, 0.2, 0.02)
        state, _ = update(state, batch)
        for found, wanted in zip(parts(state), expected, strict=True):
            for name, x in found.items():
                np.testing.assert_allclose(x, wanted[name], atol=2e-5, err_msg=name)
