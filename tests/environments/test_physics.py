import copy
import re
import subprocess
from functools import partial

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from helpers import KEY, assert_same, rollout_of, small

import purejaxppo as pj
from purejaxppo.environments import registry
from purejaxppo.environments.vector import strongly_typed
from purejaxppo.kernels.target import compiling_for


def test_each_brax_episode_has_a_fresh_start_and_its_own_final_observation():
    ppo = pj.PPO(pj.make("brax/inverted_pendulum", max_steps=2), small(num_envs=2))
    rollout = rollout_of(ppo)
    assert rollout.truncated[1::2].all()
    starts = rollout.obs[rollout.first]
    assert len(np.unique(starts, axis=0)) == len(starts) == 8
    np.testing.assert_array_equal(rollout.next_obs[0], rollout.obs[1])
    assert (rollout.next_obs[1] != rollout.obs[2]).any(-1).all()


PUCK = """
<mujoco>
  <option timestep="0.002" iterations="20"/>
  <custom>
    <numeric name="spring_mass_scale" data="1"/>
    <numeric name="spring_inertia_scale" data="1"/>
  </custom>
  <worldbody>
    <geom type="plane" size="9 9 1" friction="0.2"/>
    <body pos="0 0 0.1">
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="z" type="slide" axis="0 0 1"/>
      <geom size="0.1" mass="1" friction="0.2"/>
    </body>
  </worldbody>
  <actuator><motor joint="x" gear="3" ctrlrange="-1 1"/></actuator>
</mujoco>
"""


def puck(backend):
    """One kilogram, which moves at 1 m/s for 0.1 s, and is pushed by up to 3 N."""
    from brax.envs.base import PipelineEnv, State
    from brax.io import mjcf

    class Puck(PipelineEnv):
        def reset(self, rng):
            height = jnp.minimum(rng[1], 1.0)  # only the seed 0 starts on the ground
            inner = self.pipeline_init(jnp.array([0.0, height]), jnp.array([1.0, 0.0]))
            return State(inner, inner.qd, 0.0, 0.0, {"x": 0.0})

        def step(self, state, action):
            inner = self.pipeline_step(state.pipeline_state, action)
            return State(inner, inner.qd, 0.0, 0.0, {"x": inner.q[0]})

    return registry.adapt(Puck(mjcf.loads(PUCK), backend, n_frames=50))


@pytest.mark.filterwarnings("ignore:Brax System")
@pytest.mark.parametrize("backend", ["positional", "spring", "generalized", "mjx"])
def test_mass_gain_and_friction_obey_newton_on_each_back_end(backend):
    env = puck(backend)

    @jax.jit
    def speed_gained(height, push, params):
        # As under a schedule, they change within the episode. Generalized would lag by a frame.
        at_first = params if backend == "generalized" else env.default_params
        state, _ = env.reset(jax.random.key(height), at_first)
        return env.step(KEY, state, jnp.full(1, push), params)[1].obs[0] - 1

    def gained(height, push, **changes):
        return float(speed_gained(height, push, env.default_params | changes))

    assert gained(1, 1.0) == pytest.approx(0.3, rel=0.01)
    assert gained(1, 1.0, mass=2.0) == pytest.approx(0.15, rel=0.01)
    assert gained(1, 1.0, gain=0.5, mass=0.25) == pytest.approx(0.6, rel=0.01)
    assert gained(0, 0.0, friction=2.0) < 1.3 * gained(0, 0.0) < -0.05


def one_or_two_kilograms(sys, rng):
    masses = 1.0 + jax.vmap(partial(jax.random.bernoulli, shape=(1,)))(rng)
    in_axes = jax.tree.map(lambda _: None, sys).tree_replace({"link.inertia.mass": 0})
    return sys.tree_replace({"link.inertia.mass": masses}), in_axes


@pytest.mark.filterwarnings("ignore:Brax System")
def test_randomised_pucks_accelerate_by_their_own_masses():
    envs = pj.PPO(puck("spring"), small(randomize=one_or_two_kilograms)).envs

    @jax.jit
    def speeds(params):
        state, _ = envs.reset(KEY, params, 16)
        return envs.step(KEY, state, {"agent": jnp.ones((16, 1))}, params)[1].obs["agent"][:, 0]

    masses = 0.3 / (speeds(strongly_typed(envs.default_params)) - 1)
    assert np.unique(np.round(masses, 1)).tolist() == [1, 2]


@pytest.fixture(scope="module")
def cartpole():
    return pj.make("playground/CartpoleSwingup")


def test_scaled_physics_are_mujocos_for_an_edited_model(cartpole):
    params = cartpole.default_params | {"mass": 3.0, "gain": 2.0}
    state, _ = cartpole.reset(KEY, strongly_typed(params))
    step = jax.jit(cartpole.step)
    after, result = step(KEY, state, jnp.ones(1), params)

    model = copy.copy(cartpole.unwrapped.mj_model)
    model.body_mass *= 3
    model.body_inertia *= 3
    model.actuator_gainprm *= 2
    data = mujoco.MjData(model)
    mujoco.mj_setConst(model, data)
    data.qpos, data.qvel, data.ctrl = state.data.qpos, state.data.qvel, 1
    mujoco.mj_step(model, data)
    np.testing.assert_allclose(after.data.qvel, data.qvel, rtol=1e-4)
    scaled = cartpole.env_for(params).mjx_model
    np.testing.assert_allclose(scaled.dof_invweight0, model.dof_invweight0, rtol=1e-5)

    theirs = jax.jit(cartpole.unwrapped.step)(state, jnp.ones(1))
    stock = step(KEY, state, jnp.ones(1), cartpole.default_params)[1]
    assert_same(stock[:3], (theirs.obs, theirs.reward, theirs.done > 0), 1e-6)

    terms = ("upright", "centered", "small_control", "small_velocity")
    product = np.prod([result.info[f"reward/{term}"] for term in terms])
    assert result.reward == pytest.approx(product, rel=1e-4)


def test_warp_keeps_its_shared_contacts_out_of_each_environments_state():
    ppo = pj.PPO(pj.make("playground/HopperStand", impl="warp", naconmax=77), small())
    state, _ = jax.eval_shape(jax.vmap(ppo.train), jax.random.split(KEY, 3))
    assert {leaf.shape[:2] for leaf in state.episodes.env_state} == {(3, 4)}

    def lists_of_contacts(function, *given):
        with compiling_for("cpu"):
            return set(re.findall(r"f32\[(\d+),3,3\]", str(jax.make_jaxpr(function)(*given)))) & {
                "77",
                "231",
            }

    keys = jax.random.split(KEY, 3)
    assert lists_of_contacts(ppo.init, KEY) == {"77"}
    assert lists_of_contacts(jax.vmap(ppo.init), keys) >= {"231"}
    step = jax.vmap(
        lambda s: ppo.envs.step(KEY, s, {"agent": jnp.zeros((4, 4))}, ppo.env.default_params)
    )
    assert lists_of_contacts(step, state.episodes.env_state) >= {"231"}

    from mujoco.mjx.third_party.mujoco_warp import OverflowType

    silenced = OverflowType.ALL - ppo.env.model.opt._impl.warn_overflow
    assert silenced == OverflowType.ITERATIONS | OverflowType.LS_ITERATIONS


def test_a_table_of_options_changes_only_the_entries_that_it_has():
    from mujoco_playground import dm_control_suite

    stock = dm_control_suite.get_default_config("CartpoleBalance").vision_config.to_dict()
    env = pj.make("playground/CartpoleBalance", vision_config={"nworld": 3}).unwrapped
    assert len(stock) > 1
    assert env._config.vision_config.to_dict() == stock | {"nworld": 3}


def test_a_robot_that_cant_be_downloaded_is_explained(monkeypatch):
    def offline(*_, **__):
        raise subprocess.CalledProcessError(128, ["git", "clone"])

    monkeypatch.setattr("mujoco_playground.registry.load", offline)
    with pytest.raises(pj.UsageError, match="downloads once"):
        pj.make("playground/Go1Getup")


def test_friction_is_refused_where_nothing_touches(cartpole):
    with pytest.raises(pj.UsageError, match="friction"):
        pj.run(cartpole, env_params={"friction": 2})


def heavier_cart(model, rng):
    masses = jax.vmap(lambda key: model.body_mass.at[1].add(jax.random.uniform(key)))(rng)
    in_axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": masses}), in_axes


def test_playgrounds_randomisers_give_each_environment_its_model(cartpole):
    draw, keys = cartpole.randomizer(heavier_cart), jax.random.split(KEY, 3)
    params = cartpole.default_params | {"mass": 2.0}
    masses = jax.vmap(lambda key: cartpole.env_for(draw(key, params)).mjx_model.body_mass)(keys)
    theirs, _ = heavier_cart(cartpole.unwrapped.mjx_model, jax.random.key_data(keys))
    np.testing.assert_allclose(masses, 2 * theirs.body_mass)
    assert len(np.unique(masses[:, 1])) == 3

    def ours(rng, params):
        return params | {"mass": jax.random.uniform(rng)}

    assert cartpole.randomizer(ours) is ours
    with pytest.raises(pj.UsageError, match="and its in_axes"):
        cartpole.randomizer(lambda model, rng: model)


def test_the_libraries_training_wrappers_are_taken_off(cartpole):
    from brax import envs
    from mujoco_playground import wrapper

    class Doubled(wrapper.Wrapper):
        def step(self, state, action):
            state = self.env.step(state, action)
            return state.replace(reward=2 * state.reward)

    def layers(env):
        return [] if env.unwrapped is env else [type(env).__name__, *layers(env.env)]

    wrapped = wrapper.wrap_for_brax_training(Doubled(cartpole.unwrapped), episode_length=7)
    env = registry.adapt(wrapped).unwrapped
    assert layers(env) == ["EpisodeWrapper", "Doubled"]
    assert env.episode_length == 7
    assert len(layers(wrapped)) == 4

    fast = envs.training.wrap(envs.get_environment("fast"), episode_length=3)
    rollout = rollout_of(pj.PPO(fast, small(num_envs=2, rollout_steps=4)))
    assert rollout.truncated[:, 0].tolist() == [0, 0, 1, 0]

    fixed = partial(heavier_cart, rng=jax.random.split(jax.random.PRNGKey(0)))
    with pytest.raises(pj.UsageError, match="the setting randomize"):
        pj.PPO(wrapper.wrap_for_brax_training(cartpole.unwrapped, randomization_fn=fixed))


def test_brax_back_ends_and_wrapped_instances_are_accepted():
    env = pj.make("brax/inverted_pendulum", backend="spring")
    assert env.unwrapped.backend == "spring"
    assert (env.action_space.low, env.action_space.high) == (-1, 1)

    from brax import envs

    wrapped = envs.create("inverted_pendulum", episode_length=3, backend="spring", batch_size=8)
    rollout = rollout_of(pj.PPO(wrapped, small(num_envs=2, rollout_steps=4)))
    assert rollout.truncated[:, 0].tolist() == [0, 0, 1, 0]


def test_playground_runs_with_fresh_starts_and_its_own_time_limit():
    ppo = pj.PPO(pj.make("playground/CartpoleBalance", episode_length=4), small(num_envs=2))
    rollout = rollout_of(ppo)
    assert rollout.truncated[:, 0].tolist() == [0, 0, 0, 1] * 2
    assert len(np.unique(rollout.obs[rollout.first], axis=0)) == 4
    assert rollout.reward.min() > 0.5  # the pole starts upright
    assert jax.eval_shape(jax.vmap(ppo.train), KEY[None])[1]["entropy"].shape == (1, 2)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("brax/hoper", {}, "Did you mean 'hopper'"),
        ("brax/hopper", {"backend": "sprng"}, "Did you mean 'spring'"),
        ("brax/swimmer", {}, "doesn't run"),
        ("playground/CartPoleBalance", {}, "Did you mean 'CartpoleBalance'"),
        ("playground/CartpoleBalance", {"impl": "wrap"}, "Did you mean 'warp'"),
        ("playground/CartpoleBalance", {"vision_config": {"wolrds": 1}}, "wolrds"),
        ("brak/hopper", {}, "Did you mean 'brax'"),
    ],
)
def test_mistakes_are_explained(name, options, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.make(name, **options)


@pytest.mark.parametrize("extra", ["brax", "playground", "jaxmarl", "craftax", "jumanji"])
def test_a_missing_extra_is_named(extra, monkeypatch):
    monkeypatch.setattr("purejaxppo.config.errors.find_spec", lambda name: None)
    with pytest.raises(pj.UsageError, match=rf'pip install "\.\[{extra}\]"'):
        pj.make(f"{extra}/anything")
