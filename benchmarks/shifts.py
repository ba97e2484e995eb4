"""Camera faults, to turn labelled frames of a model's own domain into new shifts."""

import io
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

Pixels = NDArray[np.floating]  # (H, W, 3), from 0 to 1


def _picture(pixels: Pixels) -> Image.Image:
    return Image.fromarray((pixels.clip(0, 1) * 255).round().astype(np.uint8))


def _pixels(picture: Image.Image) -> Pixels:
    return np.asarray(picture.convert("RGB")) / 255


def _grain(pixels: Pixels, random: Generator, spread: float) -> Pixels:
    return random.normal(0, spread, (*pixels.shape[:2], 1))


def dusk(pixels: Pixels, random: Generator) -> Pixels:
    return pixels**1.5 * (0.22, 0.24, 0.32) + random.normal(0, 0.02, pixels.shape)


def defocus(pixels: Pixels, random: Generator) -> Pixels:
    return _pixels(_picture(pixels).filter(ImageFilter.GaussianBlur(len(pixels) / 110)))


def infrared(pixels: Pixels, random: Generator) -> Pixels:
    response = (pixels @ (0.5, 0.9, -0.4)).clip(0, 1) ** 0.6
    return response[..., None] * (0.9, 0.7, 0.95) + _grain(pixels, random, 0.05)


def flat(pixels: Pixels, random: Generator) -> Pixels:
    return 0.5 + 0.25 * pixels + _grain(pixels, random, 0.012)


def stripes(pixels: Pixels, random: Generator) -> Pixels:
    return pixels + random.normal(0, 0.06, (1, pixels.shape[1], 1)) + _grain(pixels, random, 0.02)


def rain(pixels: Pixels, random: Generator) -> Pixels:
    height, width = pixels.shape[:2]
    streaks = Image.new("L", (width, height))
    pen, slant = ImageDraw.Draw(streaks), random.uniform(-0.3, 0.3)
    for x, y, length, shade in random.uniform((0, -20, 8, 80), (width, height, 30, 200), (height * width // 130, 4)):
        pen.line((x, y, x + slant * length, y + length), int(shade))
    water = _pixels(streaks.filter(ImageFilter.GaussianBlur(0.6)))
    return (0.1 + 0.6 * pixels) * (1 - water) + 0.85 * water


def glare(pixels: Pixels, random: Generator) -> Pixels:
    return 0.3 + pixels * (1.9, 1.6, 1.1)


def compressed(pixels: Pixels, random: Generator) -> Pixels:
    picture, stream = _picture(pixels), io.BytesIO()
    picture.reduce(2).save(stream, "JPEG", quality=15)
    return _pixels(Image.open(stream).resize(picture.size))


def noisy(pixels: Pixels, random: Generator) -> Pixels:
    return pixels + _grain(pixels, random, 0.08)


def black_hot(pixels: Pixels, random: Generator) -> Pixels:
    return 1 - pixels


FAULTS: dict[str, Callable[[Pixels, Generator], Pixels]] = {
    fault.__name__: fault
    for fault in (dusk, defocus, infrared, flat, stripes, rain, glare, compressed, noisy, black_hot)
}


def write_shift(fault: str, adapt: Path, test: Path, out: Path, adapt_frames: int = 300) -> None:
    """Write `out/adapt`, `out/test` and `out/test.json`. `test` has its labels in `test.json` beside it."""
    random = np.random.default_rng(0)
    for name, paths in (("adapt", sorted(adapt.iterdir())[:adapt_frames]), ("test", sorted(test.iterdir()))):
        (out / name).mkdir(parents=True, exist_ok=True)
        for path in paths:
            _picture(FAULTS[fault](_pixels(Image.open(path)), random)).save(out / name / path.name, quality=92)
    shutil.copyfile(test.with_suffix(".json"), out / "test.json")
