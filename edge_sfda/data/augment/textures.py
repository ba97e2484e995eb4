"""Generated pictures with the statistics of natural ones: overlapping shapes of every size ("dead leaves")."""

import math

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.functional import pil_to_tensor

from edge_sfda.data.augment.photometric import to_float, uniform
from edge_sfda.structures import Size

OVERSAMPLING = 2  # for smooth edges
PIXELS_PER_SHAPE = (65, 400)
SMALLEST_RADIUS, LARGEST_RADIUS, LARGE_SHAPES = 1.5, 100.0, 12
CLOUD_CELLS = (64, 32, 16, 8, 4, 2)  # pixels


def texture(size: Size) -> Tensor:
    """A float image, of any brightness and contrast."""
    image = _shapes(size) + _clouds(size)
    return ((image - image.mean()) * uniform(0.35, 1.2) + uniform(0.25, 0.75)).clamp(0, 1)


def _shapes(size: Size) -> Tensor:
    height, width = size
    count = LARGE_SHAPES + int(height * width / uniform(*PIXELS_PER_SHAPE))
    radii = (SMALLEST_RADIUS / torch.rand(count) ** 0.9).sort(descending=True).values
    radii[:LARGE_SHAPES] = LARGEST_RADIUS
    aspects = (0.6 * torch.randn(count, 1)).exp()
    reach = radii.clamp(max=LARGEST_RADIUS)[:, None] * torch.cat([aspects, 1 / aspects], 1)
    centres = torch.rand(count, 2) * torch.tensor([width, height])
    boxes = OVERSAMPLING * torch.cat([centres - reach, centres + reach], 1)
    triangles = OVERSAMPLING * (centres[:, None] + reach[:, None] * torch.randn(count, 3, 2))
    greys = torch.empty(count, 1).uniform_(uniform(0, 0.5), uniform(0.6, 1))
    colours = (255 * (greys + uniform(0.015, 0.1) * torch.randn(count, 3)).clamp(0, 1)).int().tolist()

    picture = Image.new("RGB", (OVERSAMPLING * width, OVERSAMPLING * height), tuple(colours[-1]))
    pen = ImageDraw.Draw(picture)
    for number, (box, triangle) in enumerate(zip(boxes.tolist(), triangles.flatten(1).tolist(), strict=True)):
        draw, outline = ((pen.rectangle, box), (pen.ellipse, box), (pen.polygon, triangle))[number % 3]
        draw(outline, fill=tuple(colours[number]))
    return to_float(pil_to_tensor(picture.reduce(OVERSAMPLING)))


def _clouds(size: Size) -> Tensor:
    """Noise at every scale, as shading and grain."""
    total = torch.zeros(3, *size)
    for cell in CLOUD_CELLS:
        grid = [math.ceil(side / cell) for side in size]
        noise = torch.randn(1, 1, *grid) + 0.3 * torch.randn(1, 3, *grid)
        total += F.interpolate(noise, size, mode="bicubic")[0] * (uniform(0, 0.015) * cell**0.5)
    return total
