"""Pictures of the environments that bring no renderer which works without a screen."""

from typing import Any

import numpy as np
from PIL import Image, ImageColor

from purejaxppo.viz.style import COLOURS
from purejaxppo.viz.video.canvas import SIZE, Canvas

_BODY = COLOURS[0]
_LIMB = COLOURS[1]
_GOAL = COLOURS[2]
_GROUND = "#c9ced4"
_JOINT = "#30363d"
_CHANNELS = ("#56B4E9", "#F0E442", "#8a6d1f", "#D55E00", "#009E73", "#CC79A7", "#E69F00")


def cartpole(state: Any, params: Any) -> Image.Image:
    reach = float(params.x_threshold)
    pole = 2 * float(params.length)  # gymnax gives half of the length
    canvas = Canvas((0, pole / 2), max(1.55 * reach, 1.5 * pole))
    canvas.line([(-reach, -0.16), (reach, -0.16)], 0.04, _GROUND)
    corners = (-0.3, -0.14), (0.3, -0.14), (0.3, 0.14), (-0.3, 0.14)
    canvas.polygon([(state.x + x, y) for x, y in corners], _BODY)
    _draw_rod(canvas, np.array([state.x, 0.1]), pole, state.theta, 0.09, _LIMB)
    return canvas.image()


def pendulum(state: Any, params: Any) -> Image.Image:
    canvas = Canvas((0, 0), 2.5)
    canvas.line([(0, 0), (0, 1.1)], 0.015, _GROUND)
    _draw_rod(canvas, np.zeros(2), 1.0, -state.theta, 0.14, _LIMB)
    canvas.note(f"torque {float(np.squeeze(state.last_u)):+.1f}")
    return canvas.image()


def acrobot(state: Any, params: Any) -> Image.Image:
    upper, lower = float(params.link_length_1), float(params.link_length_2)
    canvas = Canvas((0, 0), 2.25 * (upper + lower))
    canvas.line([(-2, 1), (2, 1)], 0.03, _GOAL)
    angle = np.pi - state.joint_angle1
    elbow = _draw_rod(canvas, np.zeros(2), upper, angle, 0.18, _BODY)
    _draw_rod(canvas, elbow, lower, angle - state.joint_angle2, 0.18, _LIMB)
    return canvas.image()


def mountain_car(state: Any, params: Any) -> Image.Image:
    def ground(x: Any) -> np.ndarray:
        return np.stack([x, 0.3 * np.sin(3 * x)], axis=-1)

    left, right = float(params.min_position), float(params.max_position)
    canvas = Canvas(((left + right) / 2, 0.08), (right - left) * SIZE[1] / SIZE[0])
    canvas.polygon([*ground(np.linspace(left, right, 80)), (right, -9), (left, -9)], _GROUND)
    flag = ground(params.goal_position)
    canvas.line([flag, flag + np.array([0, 0.2])], 0.008, _JOINT)
    canvas.polygon(list(flag + np.array([(0, 0.2), (0.1, 0.16), (0, 0.12)])), _GOAL)

    slope = np.arctan(0.9 * np.cos(3 * state.position))
    rotation = np.array([[np.cos(slope), np.sin(slope)], [-np.sin(slope), np.cos(slope)]])

    def on_car(points: list[tuple[float, float]]) -> list[np.ndarray]:
        """Turn points that are given relative to the car into positions in the scene."""
        return list(ground(state.position) + np.array(points) @ rotation / 22)

    canvas.line(on_car([(-1, 1.3), (1, 1.3)]), 0.06, _BODY)
    for wheel in on_car([(-1, 0.5), (1, 0.5)]):
        canvas.disc(wheel, 0.022, _JOINT)
    return canvas.image()


def channels(obs: np.ndarray) -> Image.Image:
    """A MinAtar grid [rows, columns, channels], with a colour for each kind of object."""
    colours = np.full((*obs.shape[:2], 3), 18, np.uint8)
    for channel in reversed(range(obs.shape[-1])):  # the player is first, and goes on top
        colours[obs[..., channel] > 0] = ImageColor.getrgb(_CHANNELS[channel % len(_CHANNELS)])
    return Image.fromarray(colours)


def particles(env: Any, state: Any) -> Image.Image:
    """An MPE world. The view widens when something leaves it."""
    positions = np.asarray(state.p_pos)
    reach = np.abs(positions / [1.5, 1]).max()  # the picture is 1.5 times as wide as high
    canvas = Canvas((0, 0), 2 * max(1.3, 0.2 + reach))
    radii = np.asarray(env.rad)
    goal = getattr(state, "goal", None)
    for i in reversed(range(len(positions))):  # agents come first, and go on top of landmarks
        if goal is not None and i - env.num_agents in np.ravel(goal):
            canvas.disc(positions[i], radii[i] + 0.05, (*ImageColor.getrgb(_GOAL), 70))
        rgb = [int(channel) for channel in env.colour[i]]
        opacity = 200 if i < env.num_agents else 255
        canvas.disc(positions[i], radii[i], (*rgb, opacity))

    messages = []
    for speaker in np.flatnonzero(np.asarray(env.silent) == 0):
        if state.c[speaker].any():
            messages.append(f"{env.agents[speaker]} says {state.c[speaker].argmax()}")
    canvas.note("\n".join(messages))
    return canvas.image()


def battle(env: Any, state: Any) -> Image.Image:
    """SMAX: each living unit with its health, and a line to the unit that it attacks."""
    units = getattr(state, "state", state)  # a scripted enemy wraps the state, to add its memory
    positions = np.asarray(units.unit_positions)
    canvas = Canvas((env.map_width / 2, env.map_height / 2), 1.04 * env.map_height)
    corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)]) * [env.map_width, env.map_height]
    canvas.line(list(corners), 0.15, _GROUND)
    for i in np.flatnonzero(units.unit_alive):
        is_ally = i < env.num_allies
        unit_type = units.unit_types[i]
        colour = _BODY if is_ally else _LIMB
        radius = 1.3 * float(env.unit_type_radiuses[unit_type])
        # The actions after the movements each attack one unit of the other side.
        attack = int(units.prev_attack_actions[i]) - env.num_movement_actions
        if attack >= 0:
            target = env.num_allies + attack if is_ally else env.num_allies - 1 - attack
            canvas.line([positions[i], positions[target]], 0.06, colour)
        canvas.disc(positions[i], radius, colour)

        health = float(units.unit_health[i] / env.unit_type_health[unit_type])
        bar_start = positions[i] + [-0.6, radius + 0.3]
        canvas.line([bar_start, bar_start + np.array([1.2 * health, 0])], 0.18, _GOAL)
    return canvas.image()


def _draw_rod(
    canvas: Canvas, start: Any, length: float, angle: Any, width: float, colour: str
) -> Any:
    """Draw a rod on a joint, and return its far end. `angle` is clockwise from upright."""
    end = start + length * np.array([np.sin(angle), np.cos(angle)])
    canvas.line([start, end], width, colour)
    canvas.disc(start, width / 3, _JOINT)
    return end
