"""Street-like pictures with known boxes, for the demo."""

import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from edge_sfda.files import write_json

WIDTH, HEIGHT = 160, 96
CLASSES = ("person", "car")
FOG_SHADE = 205

Box = tuple[float, float, float, float]
Colour = tuple[int, ...]


@dataclass(frozen=True)
class Scene:
    picture: Image.Image
    objects: list[tuple[str, Box]]


def write_scenes(folder: Path, count: int, seed: int, fog: bool = False, labelled: bool = True) -> None:
    """Write frames into `folder`, and their COCO labels beside it as `folder.json`."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(seed)
    images: list[dict[str, object]] = []
    annotations: list[dict[str, object]] = []
    for number in range(count):
        scene, name = draw_scene(rng), f"{number:04d}.png"
        _through_camera(scene.picture, rng, fog).save(folder / name, compress_level=1)
        images.append({"id": number, "file_name": name, "width": WIDTH, "height": HEIGHT})
        for kind, (x1, y1, x2, y2) in scene.objects:
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": CLASSES.index(kind) + 1,
                    **box,
                }
            )
    if labelled:
        categories = [{"id": number, "name": name} for number, name in enumerate(CLASSES, 1)]
        write_json(
            folder.with_suffix(".json"),
            {"images": images, "annotations": annotations, "categories": categories},
        )


def draw_scene(rng: random.Random) -> Scene:
    picture = Image.new("RGB", (WIDTH, HEIGHT), _near((140, 185, 235), rng))
    pen, horizon = ImageDraw.Draw(picture), rng.randint(30, 42)
    _draw_street(pen, horizon, rng)
    objects: list[tuple[str, Box]] = []
    left = rng.uniform(2, 40)
    while True:
        kind, ground = rng.choice(CLASSES), rng.uniform(horizon + 20, HEIGHT - 3)
        nearness = 0.8 + 0.45 * (ground - horizon) / (HEIGHT - horizon)
        width, height = (22 * nearness, 48 * nearness) if kind == "person" else (52 * nearness, 28 * nearness)
        if left + width >= WIDTH:
            return Scene(picture, objects)
        box = (left, ground - height, left + width, ground)
        (_draw_person if kind == "person" else _draw_car)(pen, box, rng)
        objects.append((kind, box))
        left += width + rng.uniform(6, 45)


def _draw_street(pen: ImageDraw.ImageDraw, horizon: int, rng: random.Random) -> None:
    left = -rng.randint(0, 20)
    while left < WIDTH:
        right, top = left + rng.randint(20, 45), rng.randint(2, horizon - 14)
        pen.rectangle((left, top, right, horizon), _near((160, 140, 125), rng))
        for x in range(left + 4, right - 5, 9):
            for y in range(top + 4, horizon - 6, 10):
                pen.rectangle((x, y, x + 3, y + 4), _near((70, 85, 105), rng))
        left = right + rng.randint(0, 18)
    pen.rectangle((0, horizon, WIDTH, HEIGHT), (rng.randint(95, 135),) * 3)
    pen.rectangle((0, horizon, WIDTH, horizon + 6), _near((175, 170, 160), rng, 10))
    lane = rng.randint(horizon + 25, HEIGHT - 15)
    for x in range(-rng.randint(0, 30), WIDTH, 36):
        pen.rectangle((x, lane, x + 16, lane + 1), (230, 230, 215))
    for _ in range(rng.randint(0, 3)):
        x, crown = rng.randint(0, WIDTH), rng.randint(7, 12)
        pen.rectangle((x - 1, horizon - 14, x + 1, horizon + 4), (85, 60, 40))
        pen.ellipse((x - crown, horizon - 10 - 2 * crown, x + crown, horizon - 10), _near((60, 125, 60), rng))


def _draw_car(pen: ImageDraw.ImageDraw, box: Box, rng: random.Random) -> None:
    paint = _near((128, 128, 128), rng, 120)
    pen.rounded_rectangle(_part(box, 0.2, 0, 0.8, 0.6), 3, paint)
    pen.rounded_rectangle(_part(box, 0, 0.38, 1, 0.84), 3, paint)
    for x in (0.26, 0.53):
        pen.rectangle(_part(box, x, 0.1, x + 0.21, 0.36), (190, 220, 240))
    for x in (0.11, 0.67):
        pen.ellipse(_part(box, x, 0.6, x + 0.22, 1), (20, 20, 20))


def _draw_person(pen: ImageDraw.ImageDraw, box: Box, rng: random.Random) -> None:
    trousers = _near((45, 45, 70), rng, 40)
    for x in (0.16, 0.56):
        pen.rectangle(_part(box, x, 0.55, x + 0.28, 1), trousers)
    pen.rounded_rectangle(_part(box, 0, 0.22, 1, 0.6), 2, _near((128, 128, 128), rng, 120))
    pen.ellipse(_part(box, 0.22, 0, 0.78, 0.23), _near((205, 160, 125), rng))


def _through_camera(picture: Image.Image, rng: random.Random, fog: bool) -> Image.Image:
    pixels = np.asarray(picture, dtype=np.float64)
    if fog:  # thicker toward the top of the frame, which is further away
        transmission = np.linspace(0.15, 0.45, HEIGHT)[:, None, None] * rng.uniform(0.8, 1.2)
        pixels = pixels * transmission + FOG_SHADE * (1 - transmission)
    pixels = pixels + np.random.default_rng(rng.getrandbits(32)).normal(0, 2, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _part(box: Box, left: float, top: float, right: float, bottom: float) -> Box:
    x, y, width, height = box[0], box[1], box[2] - box[0], box[3] - box[1]
    return x + left * width, y + top * height, x + right * width, y + bottom * height


def _near(colour: Colour, rng: random.Random, spread: int = 25) -> Colour:
    return tuple(min(255, max(0, part + rng.randint(-spread, spread))) for part in colour)
