"""The demo's scenes in several weathers."""

import json
import random

import numpy as np
from PIL import Image

from edge_sfda_cli.scenes import CLASSES, HEIGHT, WIDTH, draw_scene

WEATHERS = {
    "day": lambda pixels: pixels,
    "night": lambda pixels: 0.25 * pixels,
    "fog": lambda pixels: 0.3 * pixels + 0.7 * 205,
    "infrared": lambda pixels: pixels.mean(2, keepdims=True).repeat(3, 2),
    "covered": lambda pixels: 0 * pixels,
}


def film(folder, weathers, seed=0, view=None):
    """A frame for each weather, with labels beside the folder. Each `view` lays its own fixed pattern over them."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, noise = random.Random(seed), np.random.default_rng(seed)
    pattern = Image.fromarray(np.random.default_rng(view or 0).integers(0, 255, (24, 40), np.uint8))
    gain = 1.0 if view is None else np.asarray(pattern.resize((WIDTH, HEIGHT), Image.BICUBIC))[..., None] / 400 + 0.6
    images, boxes = [], []
    for number, weather in enumerate(weathers):
        scene = draw_scene(rng)
        images.append({"id": number, "file_name": f"{number:03d}-{weather}.png", "width": WIDTH, "height": HEIGHT})
        for kind, (x1, y1, x2, y2) in scene.objects:
            box = [x1, y1, x2 - x1, y2 - y1]
            boxes.append({"id": len(boxes), "image_id": number, "category_id": CLASSES.index(kind), "bbox": box})
        pixels = WEATHERS[weather](np.asarray(scene.picture) * gain)
        pixels = pixels + noise.normal(0, 1, (HEIGHT, WIDTH, 1))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / images[-1]["file_name"])
    categories = [{"id": number, "name": name} for number, name in enumerate(CLASSES)]
    folder.with_suffix(".json").write_text(
        json.dumps({"images": images, "annotations": boxes, "categories": categories})
    )
    return folder
