"""A teacher that sees more than its student. `test_extensions.py` has one that sees the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces as gym
from helpers import KEY, AsAgents, assert_same_run, rewrite_checkpoint, small, tiny, without

import purejaxppo as pj
from purejaxppo.extensions import Distillation

BOX = gym.Box(-1.0, 1.0, (1,))


class Coin:
    """Each step shows a new coin of ±1 twice: as `sensor`, and under the name `hidden`."""

    action_space, max_steps, default_params = gym.Discrete(2), 3, None

    def __init__(self, hidden="critic"):
        self.hidden = hidden
        self.observation_space = gym.Dict({"sensor": BOX, hidden: BOX})

    def reset(self, key, params):
        coin = jax.random.rademacher(key, (1,), jnp.float32)
        return coin, {"sensor": coin, self.hidden: coin}

    def step(self, key, coin, action, params):
        new, obs = self.reset(key, params)
        return new, pj.TimeStep(obs, 0.0, False, info={"heads": coin[0] > 0})


class Zeros:
    max_steps, default_params = 3, None

    def __init__(self, observation_space, choices=2):
        self.observation_space, self.action_space = observation_space, gym.Discrete(choices)

    def reset(self, key, params):
        return 0, jax.tree.map(jnp.zeros_like, self.observation_space.sample())

    def step(self, key, state, action, params):
        return 0, pj.TimeStep(self.reset(key, params)[1], 0.0, False)


class Spy:
    def on_rollout(self, state, rollout, context):
        return state, rollout, {"wrong": rollout.extra["teacher"] != rollout.info["heads"]}


def teacher_in(space, choices=2):
    """It chooses 1 where the first number that it reads is positive."""
    trainer = pj.PPO(Zeros(space, choices), small(hidden=(), normalize_obs=False))
    shapes = jax.eval_shape(lambda: trainer.policy(trainer.init(KEY)))
    teacher = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    teacher.params["actor_head"]["kernel"][0, 1] = 100.0
    return teacher


@pytest.mark.parametrize(
    ("space", "reads", "settings"),
    [
        (gym.Dict(coin=BOX), {"coin": "critic"}, {"memory": "mingru", "memory_size": 4}),
        (gym.Dict(sensor=BOX), None, {"history": 2, "action_delay": 1}),
    ],
)
def test_a_teacher_reads_its_parts_of_the_present_step_without_noise(space, reads, settings):
    extensions = [Distillation(teacher_in(space), reads=reads), Spy]
    config = small(obs_noise=30.0, extensions=extensions, epochs=1, **settings)
    _, metrics = pj.PPO(Coin(), config).train(KEY)
    assert not metrics["wrong"].any()


def test_each_of_several_agents_has_its_own_noiseless_observation():
    class Compare:
        READS_NOISELESS_OBS = True

        def on_rollout(self, state, rollout, context):
            noiseless = rollout.noiseless_obs["sensor"][..., 0]
            wrong = noiseless != rollout.obs["critic"][..., 0]
            return state, rollout, {"wrong": wrong, "noisy": rollout.obs["sensor"][..., 0] ** 2}

    config = small(1, obs_noise=30.0, extensions=[Compare], policy_of="shared", epochs=1)
    _, metrics = pj.PPO(AsAgents(a=Coin(), b=Coin()), config).train(KEY)
    assert metrics["shared/wrong"] == 0
    assert metrics["shared/noisy"] > 100


def test_a_run_without_a_teacher_keeps_no_second_observation():
    trainer = pj.PPO(Coin(), small(obs_noise=0.1, extensions=["prediction"]))
    assert jax.eval_shape(trainer.init, KEY).episodes.env_state.kept.noiseless_obs is None


@pytest.mark.parametrize(
    ("space", "reads"), [(gym.Dict(mass=BOX), {"mass": "critic.mass"}), (BOX, "critic.mass")]
)
def test_a_dotted_name_reaches_into_a_dict(space, reads):
    env = Zeros(gym.Dict(sensor=BOX, critic=gym.Dict(mass=BOX, kind=gym.Discrete(3))))
    extension = Distillation(teacher_in(space), reads=reads)
    trainer = pj.PPO(env, small(extensions=[extension]))
    assert "distillation/cross_entropy" in jax.eval_shape(trainer.train, KEY)[1]


@pytest.mark.parametrize(
    ("space", "reads", "message"),
    [
        (gym.Dict(coin=BOX), None, r"part 'coin', but the parts here are \['critic', 'kind'"),
        (gym.Dict(coin=BOX), {"coin": "critc"}, "from this run's part 'critc'"),
        (gym.Dict(coin=BOX), {"critic": "coin"}, r"names 'critic', but .* parts \['coin'\]"),
        (gym.Dict(coin=BOX), "critic", "must be a table by the teacher's parts"),
        (gym.Dict(coin=BOX), ["critic"], "must be a table of names"),
        (gym.Dict(coin=gym.Box(0, 1, (2,))), {"coin": "critic"}, r"'coin' is .*\(2,\).*'critic'"),
        (gym.Dict(kind=gym.Discrete(4)), None, r"'kind' is Discrete\(4\), but .* Discrete\(3\)"),
        (BOX, None, "teacher's observation is Box.* this run's observation is Dict"),
        (BOX, {"coin": "critic"}, "is no Dict, so give one name"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused_with_the_parts_name(space, reads, message):
    env = Zeros(gym.Dict(critic=BOX, kind=gym.Discrete(3)))
    entry = {"name": "distillation", "teacher": teacher_in(space), "reads": reads}
    with pytest.raises(pj.UsageError, match=message):
        pj.PPO(env, small(extensions=[entry]))


def test_a_teacher_must_have_the_students_choices_and_obey_its_mask():
    with pytest.raises(pj.UsageError, match=r"doesn't act in Discrete\(2\), but in Discrete\(3\)"):
        pj.PPO(Zeros(BOX), small(extensions=[Distillation(teacher_in(BOX, choices=3))]))
    masked = Zeros(gym.Dict(sensor=BOX, action_mask=gym.MultiBinary(2)))
    with pytest.raises(pj.UsageError, match="reads no action_mask"):
        pj.PPO(masked, small(extensions=[Distillation(teacher_in(gym.Dict(sensor=BOX)))]))


def test_a_student_resumes_exactly_and_also_from_a_checkpoint_without_the_teachers_view(tmp_path):
    teacher = teacher_in(gym.Dict(coin=BOX)).save(tmp_path / "teacher.npz")
    entry = {"name": "distillation", "teacher": teacher, "reads": {"coin": "sensor"}}
    settings = tiny(4, extensions=[entry], obs_noise=1.0, eval_episodes=0, anneal_lr=False)
    whole = pj.run(f"{__file__}:Coin", **settings)
    half = pj.run(f"{__file__}:Coin", **settings | {"total_steps": 64})
    assert_same_run(pj.resume(half.path, total_steps=128), whole)

    rewrite_checkpoint(half.path, without("noiseless_obs"))
    assert pj.resume(half.path, total_steps=160).metrics.step.max() == 160
