"""Frames as a GIF, an MP4 or a WebP."""

import base64
import io
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from purejaxppo.config import UsageError
from purejaxppo.viz.video.canvas import SIZE

MEDIA_TYPES = {".gif": "image/gif", ".mp4": "video/mp4", ".webp": "image/webp"}
_CAPTION_HEIGHT = 24
_LEAST_WIDTH = 320  # the caption needs this many pixels
_LEAST_CONTRAST = 16  # out of 255


@dataclass(frozen=True)
class Video:
    """A file of one episode. It plays in a notebook."""

    path: Path
    steps: int
    episode_return: float
    _content: bytes = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        source = data_url(self._content, self.path.suffix)
        if self.path.suffix.lower() == ".mp4":
            return f'<video src="{source}" controls autoplay loop muted></video>'
        return f'<img src="{source}" alt="The agent playing an episode">'


def data_url(content: bytes, suffix: str) -> str:
    """A URL that holds a file's whole content, so that a page needs no other file."""
    media_type = MEDIA_TYPES[suffix.lower()]
    encoded = base64.b64encode(content).decode()
    return f"data:{media_type};base64,{encoded}"


def check_format(suffix: str) -> None:
    """Refuse a file's suffix, such as ".gif", unless such a video can be written here."""
    if suffix.lower() not in MEDIA_TYPES:
        raise UsageError(f"A video's name must end in {', '.join(MEDIA_TYPES)}, not {suffix!r}.")
    if suffix.lower() == ".mp4" and find_spec("imageio_ffmpeg") is None:
        raise UsageError('MP4 needs the video extra. Write a .gif, or run: pip install ".[video]"')


def encode(pictures: Iterable[tuple[Any, str]], suffix: str, frames_a_second: float) -> bytes:
    """The content of a video file.

    Args:
        pictures: For each frame, what a `render` method returned, and a caption.
        suffix: The file's suffix, which is a key of `MEDIA_TYPES`.
        frames_a_second: How fast the video plays.
    """
    suffix = suffix.lower()
    frames = _frames(pictures)
    if suffix == ".mp4":
        return _as_mp4(frames, frames_a_second)
    if suffix == ".gif":
        frames = (frame.quantize(256, Image.Quantize.FASTOCTREE) for frame in frames)
    first, *rest = frames
    # A GIF counts in hundredths of a second, and browsers slow down frames shorter than two.
    milliseconds = 10 * max(round(100 / frames_a_second), 2)
    # The last frame stays a second, so that the end can be seen before the loop restarts.
    durations = [milliseconds] * len(rest) + [1000]
    buffer = io.BytesIO()
    first.save(
        buffer,
        format=suffix.removeprefix("."),
        save_all=True,
        append_images=rest,
        duration=durations,
        loop=0,
        quality=60,
        optimize=False,
    )
    return buffer.getvalue()


def _frames(pictures: Iterable[tuple[Any, str]]) -> Iterator[Image.Image]:
    """Each picture at the size that suits the first one, below its caption."""
    font = ImageFont.load_default(14)
    size = None
    all_are_blank = True
    for picture, caption in pictures:
        image = _as_image(picture)
        if all_are_blank:
            contrast = np.ptp(np.asarray(image), axis=(0, 1)).max()
            all_are_blank = contrast < _LEAST_CONTRAST
        if size is None:
            size = _shown_size(image.width, image.height)
        yield _with_caption(_resized(image, size), caption, font)
    if all_are_blank:
        raise UsageError(
            "render drew only frames of about one colour, so there is nothing to watch. "
            "Whole numbers run from 0 to 255, and floats from 0 to 1."
        )


def _shown_size(width: int, height: int) -> tuple[int, int]:
    """The largest size that fits into `SIZE`. Both numbers are even, as MP4 needs."""
    scale = min(SIZE[0] / width, SIZE[1] / height)
    if scale > 1:
        scale = int(scale)  # so that all cells of a grid get equally many pixels
    return 2 * max(round(width * scale / 2), 1), 2 * max(round(height * scale / 2), 1)


def _resized(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    if size[0] > image.width:  # a small grid keeps its sharp cells
        return image.resize(size, Image.Resampling.NEAREST)
    return image.resize(size, Image.Resampling.LANCZOS)


def _with_caption(image: Image.Image, caption: str, font: Any) -> Image.Image:
    width = max(image.width, _LEAST_WIDTH)
    frame = Image.new("RGB", (width, image.height + _CAPTION_HEIGHT), "#24292f")
    frame.paste(image, ((width - image.width) // 2, _CAPTION_HEIGHT))
    left_middle = (8, _CAPTION_HEIGHT / 2)
    ImageDraw.Draw(frame).text(left_middle, caption, "white", font, anchor="lm")
    return frame


def _as_image(picture: Any) -> Image.Image:
    """Convert an array, a Pillow image or a matplotlib figure to an RGB image."""
    # gymnax's own `render` gives a figure and its axes.
    figure = picture[0] if isinstance(picture, tuple) and picture else picture
    if hasattr(figure, "savefig"):
        import matplotlib.pyplot as plt

        buffer = io.BytesIO()
        figure.savefig(buffer, format="png")
        plt.close(figure)
        picture = Image.open(buffer)
    if isinstance(picture, Image.Image):
        return picture.convert("RGB")

    pixels = np.asarray(picture)
    has_image_shape = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[-1] in (1, 3, 4))
    has_numbers = pixels.dtype.kind in "biuf"  # booleans, integers, unsigned integers or floats
    if not (has_image_shape and has_numbers and pixels.size > 0):
        found = f"shape {pixels.shape}" if pixels.ndim else type(picture).__name__
        raise UsageError(f"render returned {found}, but must return an image [height, width, 3].")
    if pixels.dtype.kind in "bf":  # booleans and floats run from 0 to 1
        if np.nanmax(pixels, initial=0) > 1.001:
            raise UsageError("render returned floats above 1. Use 0 to 1, or uint8 up to 255.")
        pixels = np.round(255 * np.nan_to_num(pixels.astype(float)))
    pixels = np.clip(pixels, 0, 255).astype(np.uint8)
    if pixels.shape[2:] == (1,):  # Pillow wants a grey image without its axis of channels
        pixels = pixels[..., 0]
    return Image.fromarray(pixels).convert("RGB")


def _as_mp4(frames: Iterator[Image.Image], frames_a_second: float) -> bytes:
    import imageio_ffmpeg

    first = next(frames)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "video.mp4")
        writer = imageio_ffmpeg.write_frames(
            str(path), first.size, fps=frames_a_second, macro_block_size=2, ffmpeg_log_level="error"
        )
        writer.send(None)  # the writer is a generator, and this starts it
        try:
            for frame in itertools.chain([first], frames):
                writer.send(frame.tobytes())
        finally:
            writer.close()
        return path.read_bytes()
