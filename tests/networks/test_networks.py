import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from gymnasium.spaces import Box, Dict, Discrete
from helpers import KEY, Noise, as_numpy, differ, member, small

import purejaxppo as pj
from envs.probe_action import ActionProbe
from purejaxppo.environments.spaces import named_parts
from purejaxppo.kernels.target import compiling_for


class LinenTable(nn.Module):
    width: int

    @nn.compact
    def __call__(self, obs):
        return nn.Embed(2, self.width)(obs)


class NnxTable(nnx.Module):
    def __init__(self, width, rngs):
        self.table = nnx.Embed(2, width, rngs=rngs)

    def __call__(self, obs):
        return self.table(obs)


class Whole(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Embed(2, 2)(obs), nn.Embed(2, 1)(obs)


@pytest.mark.parametrize(
    ("settings", "parameters"),
    [
        ({"network": LinenTable(5)}, 2 * 10 + 12 + 6),
        ({"network": NnxTable, "network_options": {"width": 5}}, 2 * 10 + 12 + 6),
        ({"network": NnxTable(5, nnx.Rngs(0)), "shared": True}, 10 + 12 + 6),
        ({"encoder": LinenTable, "encoder_options": {"width": 5}}, 2 * (10 + 48) + 18 + 9),
        ({"network": Whole}, 4 + 2),
    ],
)
def test_a_users_module_is_what_learns(settings, parameters):
    ppo = pj.PPO(ActionProbe(), small(30, **settings))
    states, _ = jax.vmap(lambda key: ppo.train(key, pj.Hyper(lr=0.05)))(jax.random.split(KEY, 2))
    for i in range(2):
        policy = ppo.policy(member(states, i))
        assert [policy.act(cue)[0] for cue in (0, 1)] == [0, 1]
        assert sum(x.size for x in as_numpy(policy.params)) == parameters


def test_nnx_weights_are_stored_by_their_names():
    rngs = nnx.Rngs(0)
    layers = nnx.Sequential(NnxTable(3, rngs), nnx.Linear(3, 3, use_bias=False, rngs=rngs))
    ppo = pj.PPO(ActionProbe(), small(network=layers))
    start = ppo.init(KEY)
    before, after = (
        named_parts(state.learners["agent"].params["actor_body"])
        for state in (start, jax.jit(ppo.step)(start)[0])
    )
    assert [*after] == ["nnx.layers.0.table.embedding", "nnx.layers.1.kernel"]
    assert all(differ(before[name], after[name]) for name in after)


def test_an_nnx_class_starts_afresh_for_each_seed_and_role():
    ppo = pj.PPO(ActionProbe(), small(network=NnxTable, network_options={"width": 3}))
    one, other = (ppo.init(jax.random.key(s)).learners["agent"].params for s in (0, 1))
    assert differ(one["actor_body"], other["actor_body"])
    assert differ(one["actor_body"], one["critic_body"])


def test_a_network_gets_the_observation_in_the_environments_own_form():
    seen = []

    class Spy(nn.Module):
        def __call__(self, obs):
            seen.append(jax.tree.map(lambda x: (x.shape[1:], x.dtype), obs))
            return obs["gear"][:, None] * 1.0

    space = Dict(gear=Discrete(3), pixels=Box(0, 255, (3, 8, 8), np.uint8))
    jax.eval_shape(pj.PPO(Noise(space), small(network=Spy())).train, KEY)
    assert len(seen) > 2
    assert all(x == {"gear": ((), np.int32), "pixels": ((3, 8, 8), np.uint8)} for x in seen)


def test_one_part_can_have_its_own_encoder():
    env = Noise(Dict(inner=Dict(cue=Discrete(2)), speed=Box(0, 1, (3,))))
    ppo = pj.PPO(env, small(encoder={"inner": {"cue": LinenTable(5)}}))
    assert "obs.inner.cue: Discrete(2) -> as it is, LinenTable" in ppo.describe()
    assert ppo.teams["agent"].model.param_shapes["actor_0"]["kernel"].shape == (5 + 3, 8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": nn.BatchNorm(use_running_average=False)}, "batch_stats"),
        ({"network": nn.Dropout(0.5, deterministic=False)}, "no dropout"),
        ({"network": lambda rngs: nnx.Dropout(0.5, rngs=rngs)}, "no dropout"),
        ({"network": nn.Sequential([jnp.ravel])}, r"features of shape \(2, n\)"),
        ({"network": LinenTable, "network_options": {"widht": 1}}, "Did you mean 'width'"),
        ({"network": LinenTable}, "missing a required argument: 'width'"),
        ({"network": lambda: "text"}, "Flax module"),
        ({"network": "missing.py:Net"}, "doesn't exist"),
        ({"network_options": {"width": 1}}, "no effect"),
    ],
)
def test_a_network_that_cant_work_is_explained(settings, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.PPO(Noise(), small(**settings))


def test_bfloat16_reaches_the_convolution_the_layers_and_memory_but_not_the_heads():
    config = small(hidden=(12,), memory="gru", memory_size=10, compute_dtype="bfloat16")
    model = pj.PPO("Breakout-MinAtar", config).teams["agent"].model
    apply = compiling_for("cpu")(lambda p: model.network.apply({"params": p}, *model._example()))
    program = jax.jit(apply)
    products = re.findall(
        r"dot_general.*: \((.*)\) ->", program.lower(model.param_shapes).as_text()
    )
    kernels = {re.search(r", tensor<(.*)>", each)[1] for each in products}
    hidden = {"36x16xbf16", "1600x12xbf16", "12x30xbf16", "10x30xbf16"}
    assert kernels == hidden | {"10x3xf32", "10x1xf32"}
