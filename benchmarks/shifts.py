"""The benchmark shifts: real ones, and camera faults that turn a model's own domain into new ones."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

Pixels = NDArray[np.floating]  # (H, W, 3), from 0 to 1
Fault = Callable[[Pixels, Generator], Pixels]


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


def snow(pixels: Pixels, random: Generator) -> Pixels:
    flakes = _picture(np.repeat(random.random((*pixels.shape[:2], 1)) < 0.004, 3, 2).astype(float))
    cover = _pixels(flakes.filter(ImageFilter.MaxFilter(3)).filter(ImageFilter.GaussianBlur(0.8)))
    return (0.3 + 0.55 * pixels) * (1 - cover) + cover


def shaken(pixels: Pixels, random: Generator) -> Pixels:
    length = int(random.integers(7, 14))
    return np.mean([np.roll(pixels, step - length // 2, 1) for step in range(length)], 0)


def banded(pixels: Pixels, random: Generator) -> Pixels:
    rows = np.arange(len(pixels))[:, None, None]
    return pixels**1.8 + 0.06 * np.sin(rows / random.uniform(1, 3) + random.uniform(0, 6))


def night(pixels: Pixels, random: Generator) -> Pixels:
    """No fault: the thermal model's own domain."""
    return pixels


# The recipe was tuned on the first group, and the gate's limits on the first two. Nothing was tuned on the third.
TUNING = {"street": (dusk, defocus, infrared), "thermal": (flat, stripes, defocus, night)}
KEPT_ASIDE = {"street": (rain, glare, compressed), "thermal": (noisy, black_hot)}
UNSEEN = {"street": (snow, shaken), "thermal": (banded,)}
GENERATED: dict[str, Fault] = {
    f"{model}/{fault.__name__}": fault
    for group in (TUNING, KEPT_ASIDE, UNSEEN)
    for model, faults in group.items()
    for fault in faults
}
OWN_DOMAIN = {"street": ("clear/adapt", "clear/test"), "thermal": ("source", "night/test")}
ADAPT_FRAMES = 300


@dataclass(frozen=True)
class Shift:
    model: Path
    adapt: Path
    test: Path
    labels: Path


def prepare(name: str, data: Path, work: Path) -> Shift:
    """`name` is MODEL/SHIFT. Add `+few` to adapt on 50 frames, or `+empty` to strip four in five of their objects."""
    base, _, twist = name.partition("+")
    model = base.split("/")[0]
    adapt, test = data / "data" / base / "adapt", data / "data" / base / "test"
    labels = test.with_suffix(".json")
    if base in GENERATED:
        adapt, test = (data / "data" / model / folder for folder in OWN_DOMAIN[model])
        labels = test.with_suffix(".json")
        adapt = _write(work / base / "adapt", sorted(adapt.iterdir())[:ADAPT_FRAMES], GENERATED[base])
        test = _write(work / base / "test", sorted(test.iterdir()), GENERATED[base])
    if twist == "few":
        adapt = _write(work / name, sorted(adapt.iterdir())[:: ADAPT_FRAMES // 50], night)
    if twist == "empty":
        adapt = _write(work / name, sorted(adapt.iterdir()), _mostly_skyline)
    return Shift(data / "models" / f"{model}.pth", adapt, test, labels)


def _mostly_skyline(pixels: Pixels, random: Generator) -> Pixels:
    if random.random() < 0.2:
        return pixels
    top = len(pixels) // 4  # of a street frame: sky and buildings
    return np.pad(pixels[:top], ((0, len(pixels) - top), (0, 0), (0, 0)), "reflect")


def _write(folder: Path, paths: list[Path], fault: Fault) -> Path:
    if not folder.exists():
        draft, random = folder.with_name(f"{folder.name}.part"), np.random.default_rng(0)
        draft.mkdir(parents=True, exist_ok=True)
        for path in paths:
            _picture(fault(_pixels(Image.open(path)), random)).save(draft / path.name, quality=92)
        draft.rename(folder)
    return folder
