"""What an algorithm with several networks is given, and the critic's own shape."""

import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from helpers import KEY, ROOT, AsAgents, Noise, assert_same, differ, rollout_of, small, tiny
from numpy_algorithms import n_step_transition

import purejaxppo as pj
from purejaxppo import core
from purejaxppo.config.algorithms import FOLDER
from purejaxppo.environments.spaces import named_parts
from purejaxppo.runner.placement import Placement

EXAMPLES = ROOT / "experiments/examples"


class Homing:
    """A point begins at ±1, and moves by at most 0.3 a step. Only its last place counts."""

    observation_space, action_space = Box(-9.0, 9.0, (2,)), Box(-0.3, 0.3, (1,))
    max_steps, default_params = None, None

    def reset(self, key, params):
        state = jnp.array([jax.random.rademacher(key), 0.0])
        return state, state

    def step(self, key, state, action, params):
        state += jnp.array([action[0], 1.0])
        is_last = state[1] == 4
        return state, pj.TimeStep(state, -jnp.where(is_last, state[0] ** 2, 0.0), is_last)


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "sac", "return_steps": 3, "batch_size": 64, "learning_starts": 128,
         "buffer_size": 4096, "updates_per_step": 1, "initial_alpha": 0.03},
        {"algorithm": "reppo", "bins": 31, "epochs": 2, "minibatches": 4},
        {"algorithm": EXAMPLES / "shac.py"},
        {"algorithm": EXAMPLES / "fpo.py", "flow_steps": 2, "draws": 2},
    ],
    ids=["sac", "reppo", "shac", "fpo"],
)  # fmt: skip
def test_it_learns_a_task_of_several_steps(settings):
    config = pj.Config(total_steps=128 * 60, num_envs=16, rollout_steps=8, hidden=(16,), **settings)
    trainer = pj.Trainer(Homing(), config)
    state, _ = trainer.train(KEY, pj.Hyper(lr=0.01))
    # To stand still costs 1, and one step in the right direction leaves 0.49.
    assert trainer.evaluate(state, KEY, episodes=16).mean() > -0.15


def test_a_flow_is_saved_loaded_and_exported(tmp_path):
    file = shutil.copy(EXAMPLES / "fpo.py", tmp_path)
    run = pj.run(Homing(), **tiny(1, seeds=1), algorithm=file, flow_steps=2, draws=2, lr=0.1)
    policy, obs = run.policy(), np.float32([0.5, 1])
    action = policy.act(obs)[0]
    assert abs(action) > 1e-4 and policy.act(obs, key=KEY)[0] != action
    assert pj.load_policy(policy.save(tmp_path / "p.npz"), algorithm=file).act(obs)[0] == action
    exported = jax.export.deserialize(bytearray(run.export(tmp_path / "p.jax").read_bytes()))
    np.testing.assert_allclose(exported.call(obs[None])[0], action, atol=1e-6)


def with_learn(folder, text):
    """A copy of PPO whose `learn` is replaced."""
    (folder / "mine.py").write_text(f"{(FOLDER / 'ppo.py').read_text()}\n{text}")
    return folder / "mine.py"


def test_the_simulator_plays_the_rollouts_states_and_has_its_gradient(tmp_path):
    file = with_learn(tmp_path, """
def learn(learner, state, rollout, hyper, key):
    simulator = learner.simulator
    states = simulator.states()
    third = jax.tree.map(lambda x: x[3], states)
    def reward(action):
        return simulator.step(third, action, key)[1].reward.sum()
    action = jnp.full((4, 1), 0.1)
    return state, {
        "obs_error": jnp.abs(jax.vmap(simulator.observe)(states) - rollout.obs).max(),
        "slope_error": jnp.abs(jax.grad(reward)(action) + 2 * (rollout.obs[3, :, :1] + 0.1)).max(),
    }
""")  # fmt: skip
    _, metrics = pj.PPO(Homing(), small(algorithm=file)).train(KEY)
    assert metrics["obs_error"].max() < 1e-6 and metrics["slope_error"].max() < 1e-6
    with pytest.raises(pj.UsageError, match="simulator, since it needs a JAX environment"):
        pj.PPO("gymnasium/Pendulum-v1", small(algorithm=file)).train(KEY)


def test_updates_with_several_steps_keep_memory_extensions_and_devices(tmp_path):
    file = with_learn(tmp_path, """
SAME_ON_ALL_DEVICES = True

def init(learner, state, key):
    return jnp.zeros(2), learner.init_optimizer(jnp.zeros(2))

def learn(learner, state, rollout, hyper, key):
    def policy_loss(params, outputs, sample, hyper):
        change = jnp.abs(outputs.distribution.log_prob(sample.action) - sample.log_prob)
        return outputs.value**2, {"change": change}
    def own_loss(own, outputs, sample, hyper):
        return ((own - sample.target[..., None]) ** 2).sum(-1) / 2, {}
    def update(state, batch):
        *own, _ = batch.train_own(state, own_loss, *state.algorithm, hyper.replace(lr=1.0))
        return batch.train_network(state.replace(algorithm=tuple(own)), policy_loss, hyper)
    samples = Sample(rollout.action, None, rollout.log_prob, None, None, rollout.reward, None)
    state, metrics = core.run_updates(learner, state, rollout, samples, update, key)
    reward = core.moments(rollout.reward, rollout.valid, learner.axis_name)[1]
    return state, metrics | {"own": state.algorithm[0][0], "reward": reward}
""")  # fmt: skip
    settings = {"memory": "gru", "memory_size": 4, "window": 4, "extensions": ["prediction"]}
    config = small(1, algorithm=file, num_envs=64, minibatches=1, optimizer="sgd", **settings)
    placement = Placement(pj.PPO(Noise(), config), 1, jax.devices()[:2])
    assert placement.axis_name
    hyper = pj.Hyper(lr=0.0, max_grad_norm=np.inf).completed(config.algorithm)
    state = placement.init(
        np.zeros(1, np.uint32), jax.tree.map(lambda x: np.float32([x]), hyper), None
    )
    metrics = {name: float(x[0, 0]) for name, x in placement.advance(state, 1)[1].items()}
    assert metrics["change"] < 1e-5, "the windows begin with the rollout's memory"
    assert metrics["own"] == pytest.approx(metrics["reward"], abs=1e-5)
    assert metrics["prediction/next_obs"] > 0


def test_sampled_transitions_span_several_steps_within_their_episodes():
    config = pj.Config(total_steps=32, num_envs=4, rollout_steps=8, batch_size=8, learning_starts=0)
    sac = pj.SAC(Noise(action_space=Box(-1.0, 1.0, (1,))), config.replace(buffer_size=32))
    rollout = rollout_of(sac)
    assert rollout.terminated.any() and rollout.truncated.any()
    buffer = core.ReplayBuffer(sac.teams["agent"].learner, 200, 200, steps=3)
    state = buffer.init()
    for _ in range(6):  # so that the last rollout wraps round the buffer's end
        state = buffer.add(state, rollout.replace(valid=~rollout.valid))
    batch = jax.device_get(buffer.sample(buffer.add(state, rollout), KEY, 0.5))
    assert set(batch.steps[batch.valid]) == {1, 2, 3}
    for one in (jax.tree.map(lambda x, i=i: x[i], batch) for i in np.flatnonzero(batch.valid)):
        [[t, row]] = np.argwhere((rollout.obs == one.obs).all(-1))
        reward, last, steps = n_step_transition(vars(rollout), t, row, 3, 0.5)
        assert (one.reward, one.steps) == (pytest.approx(reward, abs=1e-6), steps)
        assert one.terminated == rollout.terminated[last, row]
        assert (one.next_obs == rollout.next_obs[last, row]).all()


class Narrow(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(jax.tree.leaves(x)[0])


PRIVILEGED = Noise(
    Dict({"seen": Box(0.0, 1.0, (2,)), "critic": Box(0.0, 1.0, (5,))}), Box(-1.0, 1.0, (1,))
)
TWO = AsAgents(a=Noise(), b=Noise())


@pytest.mark.parametrize(
    ("env", "settings", "layer", "shape"),
    [
        (Noise(), {"critic_hidden": [9, 7], "memory": "gru"}, "critic_1.kernel", (9, 7)),
        (Noise(), {"critic_hidden": [9], "shared": True}, "critic_0.kernel", (8, 9)),
        (Noise(), {"critic_hidden": [9], "network": Narrow}, "critic_0.kernel", (3, 9)),
        (PRIVILEGED, {"critic_network": Narrow}, "critic_network.Dense_0.kernel", (7, 3)),
        (TWO, {"critic_hidden": [5], "central_critic": True}, "critic_0.kernel", (9, 5)),
        (PRIVILEGED, {"critic_hidden": [9], "algorithm": "sac"}, "hidden_0.kernel", (2, 8, 9)),
        (PRIVILEGED, {"critic_network": Narrow, "algorithm": "reppo"}, "Dense_0.kernel", (8, 3)),
    ],
)
def test_the_critic_has_its_own_shape(env, settings, layer, shape):
    trainer = pj.Trainer(env, pj.Config(hidden=(8,), **settings))
    state, _ = jax.eval_shape(lambda: trainer.step(trainer.init(KEY)))
    own = next(iter(state.learners.values()))
    parts = named_parts((own.params, own.algorithm))
    assert next(x.shape for name, x in parts.items() if name.endswith(layer)) == shape
    assert "network" in settings or own.params["actor_0"]["bias"].shape == (8,)


def test_the_critic_has_its_own_rate():
    ppo = pj.PPO(Noise(), small(optimizer="sgd", epochs=1, minibatches=1))
    first = ppo.init(KEY).learners["agent"].params

    def changes(lr, critic_lr):
        state, _ = ppo.step(ppo.init(KEY, pj.Hyper(lr=lr, critic_lr=critic_lr)))
        return jax.tree.map(np.subtract, state.learners["agent"].params, first)

    both, critic_alone = changes(0.5, 0.5), changes(0.0, 1.0)
    for name, change in both.items():
        factor = 2 if name.startswith("critic") else 0
        assert_same(critic_alone[name], jax.tree.map(lambda x, f=factor: f * x, change), 1e-6)
    assert differ(both["actor_0"], critic_alone["actor_0"])
    late = ppo.teams["agent"].hyper_at(ppo.init(KEY, pj.Hyper(critic_lr=1.0)).hyper, 1)
    assert late.critic_lr == 0.5, "it is annealed as lr is"


def test_a_critic_that_cannot_be_is_refused():
    foreign = type("Module", (), {"__module__": "equinox._module", "__call__": lambda self, x: x})
    for settings, message in [
        ({"critic_network": type("Mine", (foreign,), {})()}, "Equinox, but it must be one of Flax"),
        ({"critic_network": Narrow, "critic_hidden": [3]}, "drop critic_hidden"),
        ({"critic_hidden": [3], "algorithm": "pqn"}, "pqn doesn't use critic_hidden"),
    ]:
        with pytest.raises(pj.UsageError, match=message):
            pj.Trainer(Noise(), pj.Config(**settings))
