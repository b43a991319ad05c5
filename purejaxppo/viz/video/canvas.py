"""Flat shapes in a scene's own coordinates, with y upwards."""

from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

SIZE = 480, 320
_OVERSAMPLING = 2  # Pillow draws no smooth edges itself

Place = Any  # x and y


class Canvas:
    """Shows `height` units around `centre`."""

    def __init__(self, centre: Place, height: float) -> None:
        self._image = Image.new("RGB", (SIZE[0] * _OVERSAMPLING, SIZE[1] * _OVERSAMPLING), "white")
        self._draw = ImageDraw.Draw(self._image, "RGBA")
        self._centre, self._scale = centre, self._image.height / height

    def line(self, places: Sequence[Place], width: float, colour: Any) -> None:
        """With round ends."""
        pixels = [self._pixel(place) for place in places]
        self._draw.line(pixels, colour, max(round(width * self._scale), 1), joint="curve")
        for end in places[0], places[-1]:
            self.disc(end, width / 2, colour)

    def disc(self, place: Place, radius: float, colour: Any) -> None:
        self._draw.circle(self._pixel(place), float(radius * self._scale), colour)

    def polygon(self, places: Sequence[Place], colour: Any) -> None:
        self._draw.polygon([self._pixel(place) for place in places], colour)

    def note(self, text: str) -> None:
        """In the lower left corner."""
        font = ImageFont.load_default(14 * _OVERSAMPLING)
        self._draw.text((16, self._image.height - 12), text, "#444444", font, anchor="ld")

    def image(self) -> Image.Image:
        return self._image.reduce(_OVERSAMPLING)

    def _pixel(self, place: Place) -> tuple[float, float]:
        x, y = (float(place[i] - self._centre[i]) * self._scale for i in (0, 1))
        return self._image.width / 2 + x, self._image.height / 2 - y
