import io

import imageio_ffmpeg
import jax
import numpy as np
import pytest
from helpers import AsAgents, Clock, film, needs_opengl
from PIL import Image, ImageSequence

import purejaxppo as pj
from envs.corridor import Corridor
from purejaxppo.viz.video import encoding
from purejaxppo.viz.video.renderers import renderer_for


def pictures(content):
    """Each frame, below its caption."""
    frames = ImageSequence.Iterator(Image.open(io.BytesIO(content)))
    return [np.asarray(frame.convert("RGB"))[24:] for frame in frames]


class Drawn(Clock):
    def __init__(self, draw, **params):
        super().__init__(max_steps=4, **params)
        self.render = lambda time, params: draw(int(time))


@pytest.mark.parametrize(
    "name",
    [
        "CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0",
        "Breakout-MinAtar", "Catch-bsuite", "jaxmarl/MPE_simple_reference_v3",
        pytest.param("playground/CartpoleSwingup", marks=needs_opengl),
    ],
)  # fmt: skip
def test_a_picture_shows_the_state(name):
    env = pj.make(name)
    reset, params = jax.jit(env.reset), env.default_params
    with renderer_for(env) as renderer:
        starts = [jax.device_get(reset(jax.random.key(seed), params)) for seed in range(4)]
        frames = [(renderer.draw(state, params, obs), "") for state, obs in starts]
    shown = pictures(encoding.encode(frames, ".gif", 10))
    assert len(shown) > 1  # a GIF keeps equal frames as one
    assert min(each.std() for each in shown) > 5


def test_gymnasium_draws_itself():
    played = film("gymnasium/CartPole-v1", greedy=False, steps=6)
    first, *_, last = pictures(played.content)
    assert (played.steps, played.episode_return) == (6, 6)
    assert (first != last).any()


def test_a_video_is_one_whole_episode_with_its_last_state():
    played = film(Drawn(lambda time: np.arange(5)[None] == time, reward=0.5))
    assert (played.steps, played.episode_return) == (4, 2)
    assert [each[0, :, 0].argmax() // 96 for each in pictures(played.content)] == [0, 1, 2, 3, 4]


def test_an_agent_that_has_left_earns_no_more():
    env = AsAgents(a=Clock(4, ends_at=1), b=Clock(4))
    env.render = lambda state, params: np.eye(2)
    assert film(env).episode_return == 1 + 4


def test_mp4_has_every_frame(tmp_path):
    (tmp_path / "a.mp4").write_bytes(film(Corridor(7), ".mp4", steps=5).content)
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "a.mp4")[0] == 6


@pytest.mark.parametrize(
    ("env", "suffix", "message"),
    [
        (Clock(4), ".gif", r"Clock can't be drawn: .* render\(state, params\)"),
        ("MemoryChain-bsuite", ".gif", "MemoryChain can't be drawn"),
        (Drawn(lambda time: np.zeros((4, 4, 3))), ".gif", "about one colour"),
        (Drawn(lambda time: 3 * np.eye(4, dtype=int)), ".gif", "from 0 to 255"),
        (Drawn(lambda time: None), ".gif", "returned NoneType"),
        (Drawn(lambda time: np.ones((3, 8, 8))), ".gif", r"shape \(3, 8, 8\)"),
        (Drawn(lambda time: 255.0 * np.eye(2)), ".gif", "floats above 1"),
        (Drawn(lambda time: np.eye(2), breaks_at=2), ".gif", "NaN or infinity"),
        (Clock(4), ".avi", "must end in .gif"),
    ],
)
def test_what_cant_be_drawn_gets_a_message(env, suffix, message):
    with pytest.raises(pj.UsageError, match=message):
        film(env, suffix)
