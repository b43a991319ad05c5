"""Flat shapes in a scene's own coordinates, with y upwards."""

from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

SIZE = 480, 320  # width and height in pixels
_OVERSAMPLING = 2  # Pillow draws no smooth edges, so we draw larger and then shrink

Point = Any  # x and y


class Canvas:
    """A picture of the scene around the point `centre`, which is `height` units high."""

    def __init__(self, centre: Point, height: float) -> None:
        self._image = Image.new("RGB", (SIZE[0] * _OVERSAMPLING, SIZE[1] * _OVERSAMPLING), "white")
        self._draw = ImageDraw.Draw(self._image, "RGBA")
        self._centre = centre
        self._scale = self._image.height / height  # pixels per unit

    def line(self, points: Sequence[Point], width: float, colour: Any) -> None:
        """Draw a line through the points, with round ends."""
        pixels = [self._pixel(point) for point in points]
        pixel_width = max(round(width * self._scale), 1)
        self._draw.line(pixels, colour, pixel_width, joint="curve")
        for end in points[0], points[-1]:
            self.disc(end, width / 2, colour)

    def disc(self, point: Point, radius: float, colour: Any) -> None:
        self._draw.circle(self._pixel(point), float(radius * self._scale), colour)

    def polygon(self, points: Sequence[Point], colour: Any) -> None:
        self._draw.polygon([self._pixel(point) for point in points], colour)

    def note(self, text: str) -> None:
        """Write text in the lower left corner."""
        font = ImageFont.load_default(14 * _OVERSAMPLING)
        lower_left = (16, self._image.height - 12)
        self._draw.text(lower_left, text, "#444444", font, anchor="ld")

    def image(self) -> Image.Image:
        """The finished picture, shrunk to `SIZE`, which smooths its edges."""
        return self._image.reduce(_OVERSAMPLING)

    def _pixel(self, point: Point) -> tuple[float, float]:
        """The position in the image, in pixels from its top left, of a point in the scene."""
        x = float(point[0] - self._centre[0]) * self._scale
        y = float(point[1] - self._centre[1]) * self._scale
        return self._image.width / 2 + x, self._image.height / 2 - y
