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
        source = data_address(self._content, self.path.suffix)
        if self.path.suffix.lower() == ".mp4":
            return f'<video src="{source}" controls autoplay loop muted></video>'
        return f'<img src="{source}" alt="The agent playing an episode">'


def data_address(content: bytes, suffix: str) -> str:
    return f"data:{MEDIA_TYPES[suffix.lower()]};base64,{base64.b64encode(content).decode()}"


def check_format(suffix: str) -> None:
    if suffix.lower() not in MEDIA_TYPES:
        raise UsageError(f"A video's name must end in {', '.join(MEDIA_TYPES)}, not {suffix!r}.")
    if suffix.lower() == ".mp4" and find_spec("imageio_ffmpeg") is None:
        raise UsageError('MP4 needs the video extra. Write a .gif, or run: pip install ".[video]"')


def encode(pictures: Iterable[tuple[Any, str]], suffix: str, frames_a_second: float) -> bytes:
    """Each picture is what a `render` method returned, and comes with its caption."""
    frames, suffix = _frames(pictures), suffix.lower()
    if suffix == ".mp4":
        return _as_mp4(frames, frames_a_second)
    if suffix == ".gif":
        frames = (frame.quantize(256, Image.Quantize.FASTOCTREE) for frame in frames)
    first, *rest = frames
    # The last frame stays a second, so that the end can be seen before the loop restarts.
    durations = [max(round(100 / frames_a_second), 2) * 10] * len(rest) + [1000]
    buffer = io.BytesIO()
    first.save(
        buffer, suffix[1:], save_all=True, append_images=rest, duration=durations, loop=0,
        quality=60, optimize=False,
    )  # fmt: skip
    return buffer.getvalue()


def _frames(pictures: Iterable[tuple[Any, str]]) -> Iterator[Image.Image]:
    font, size, is_blank = ImageFont.load_default(14), None, True
    for picture, caption in pictures:
        image = _as_image(picture)
        is_blank = is_blank and np.ptp(np.asarray(image), axis=(0, 1)).max() < _LEAST_CONTRAST
        size = size or _shown_size(*image.size)
        # Small grids keep their sharp cells.
        how = Image.Resampling.NEAREST if size[0] > image.width else Image.Resampling.LANCZOS
        width = max(size[0], SIZE[1])
        frame = Image.new("RGB", (width, size[1] + _CAPTION_HEIGHT), "#24292f")
        frame.paste(image.resize(size, how), ((width - size[0]) // 2, _CAPTION_HEIGHT))
        ImageDraw.Draw(frame).text((8, _CAPTION_HEIGHT / 2), caption, "white", font, anchor="lm")
        yield frame
    if is_blank:
        raise UsageError(
            "render drew only frames of about one colour, so there is nothing to watch. "
            "Whole numbers run from 0 to 255, and floats from 0 to 1."
        )


def _shown_size(width: int, height: int) -> tuple[int, int]:
    """Even, as MP4 needs."""
    scale = min(SIZE[0] / width, SIZE[1] / height)
    scale = int(scale) if scale > 1 else scale
    return 2 * max(round(width * scale / 2), 1), 2 * max(round(height * scale / 2), 1)


def _as_image(picture: Any) -> Image.Image:
    figure = picture[0] if isinstance(picture, tuple) and picture else picture
    if hasattr(figure, "savefig"):  # from matplotlib, as gymnax's own `render` gives
        import matplotlib.pyplot as plt

        buffer = io.BytesIO()
        figure.savefig(buffer, format="png")
        plt.close(figure)
        picture = Image.open(buffer)
    if isinstance(picture, Image.Image):
        return picture.convert("RGB")
    pixels = np.asarray(picture)
    is_image = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[-1] in (1, 3, 4))
    if not (is_image and pixels.size and pixels.dtype.kind in "biuf"):
        found = f"shape {pixels.shape}" if pixels.ndim else type(picture).__name__
        raise UsageError(f"render returned {found}, but must return an image [height, width, 3].")
    if pixels.dtype.kind in "bf":
        if np.nanmax(pixels, initial=0) > 1.001:
            raise UsageError("render returned floats above 1. Use 0 to 1, or uint8 up to 255.")
        pixels = np.round(255 * np.nan_to_num(pixels.astype(float)))
    pixels = np.clip(pixels, 0, 255).astype(np.uint8)
    is_grey = pixels.shape[2:] == (1,)
    return Image.fromarray(pixels[..., 0] if is_grey else pixels).convert("RGB")


def _as_mp4(frames: Iterator[Image.Image], frames_a_second: float) -> bytes:
    import imageio_ffmpeg

    first = next(frames)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "video.mp4")
        writer = imageio_ffmpeg.write_frames(
            str(path), first.size, fps=frames_a_second, macro_block_size=2, ffmpeg_log_level="error"
        )
        writer.send(None)
        try:
            for frame in itertools.chain([first], frames):
                writer.send(frame.tobytes())
        finally:
            writer.close()
        return path.read_bytes()
