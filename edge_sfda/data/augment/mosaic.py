"""Mosaics: four zoomed and mirrored crops in one image, many of them cut around an object.

They show objects at new sizes and in new company, rare classes more often, and little empty road.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torchvision.ops import box_area

from edge_sfda.data.augment.geometry import mirror_boxes, resize
from edge_sfda.data.augment.photometric import by_chance, to_float, uniform
from edge_sfda.structures import Example, Instances, Size, Target, rescale_boxes, size_of

BLANK = 0.45  # close to the mean that the models subtract
EMPTY_FRAME_WEIGHT = 0.3  # a frame with an object has this plus the rarity of its rarest
LARGEST_RARITY = 3.0
KEPT_IF_VISIBLE, IGNORED_IF_VISIBLE, NODE_IF_VISIBLE = 0.6, 0.1, 0.8  # shares of a box's area
NODES_PER_CROP = 4
MOST_NODES = 4 * NODES_PER_CROP
LARGE_OBJECT = 0.4  # of the image's side; quarters would cut it, so its image gets the whole canvas
SMALLEST_SIDE = 2  # pixels


@dataclass(frozen=True)
class Mosaic:
    zoom: tuple[float, float]
    around_objects: float  # share of the crops

    def shrinking_to(self, zoom: float) -> "Mosaic":
        return replace(self, zoom=(min(zoom, self.zoom[0]), self.zoom[1]))

    def draw(self, examples: list[Example], count: int) -> Iterator[Example]:
        counts = torch.cat([example.target.labels for example in examples]).bincount(minlength=1)
        rarity = (counts.max() / counts.clamp(min=1)).sqrt().clamp(max=LARGEST_RARITY)
        interest = [max(rarity[example.target.labels].tolist(), default=0.0) for example in examples]
        picks = torch.multinomial(EMPTY_FRAME_WEIGHT + torch.tensor(interest), 4 * count, replacement=True)
        for four in picks.view(-1, 4).tolist():
            yield self._compose([examples[pick] for pick in four], rarity)

    def _compose(self, four: list[Example], rarity: Tensor) -> Example:
        """A float image of the first example's size."""
        height, width = size_of(four[0].image)
        canvas = torch.full((3, height, width), BLANK, device=four[0].image.device)
        y, x = int(height * uniform(0.35, 0.65)), int(width * uniform(0.35, 0.65))
        tiles = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        boxes = four[0].target.boxes
        if (boxes[:, 2:] - boxes[:, :2] > LARGE_OBJECT * torch.tensor([width, height])).any():
            tiles = [(0, 0, width, height)]
        pasted = [self._paste(example, canvas, tile, rarity) for example, tile in zip(four, tiles, strict=False)]
        nodes = [instances for _, instances in pasted if instances is not None]
        return Example(canvas, Target.join([target for target, _ in pasted]), Instances.join(nodes) if nodes else None)

    def _paste(
        self, example: Example, canvas: Tensor, tile: tuple[int, int, int, int], rarity: Tensor
    ) -> tuple[Target, Instances | None]:
        left, top, right, bottom = tile
        zoom = math.exp(uniform(*map(math.log, self.zoom)))
        focus = None
        if len(example.target.boxes) and by_chance(self.around_objects):
            focus = example.target.boxes[int(torch.multinomial(rarity[example.target.labels], 1))]
        x, y, window = _choose_window(
            size_of(example.image), focus, (round((bottom - top) / zoom), round((right - left) / zoom))
        )
        size = (
            max(1, min(bottom - top, round(window[0] * zoom))),
            max(1, min(right - left, round(window[1] * zoom))),
        )
        pixels = resize(to_float(example.image[:, y : y + window[0], x : x + window[1]]), size)
        mirrored = by_chance(0.5)
        canvas[:, top : top + size[0], left : left + size[1]] = pixels.flip(2) if mirrored else pixels

        def move(boxes: Tensor) -> tuple[Tensor, Tensor]:
            """The boxes on the canvas, and how much of each shows."""
            whole = rescale_boxes(boxes - boxes.new_tensor([x, y, x, y]), window, size)
            whole = mirror_boxes(whole, size[1]) if mirrored else whole
            cut = whole.clamp(min=0).minimum(boxes.new_tensor([size[1], size[0]] * 2))
            return cut + boxes.new_tensor([left, top] * 2), box_area(cut) / box_area(whole)

        boxes, visible = move(example.target.boxes)
        kept = (visible > KEPT_IF_VISIBLE) & ((boxes[:, 2:] - boxes[:, :2]).amin(1) > SMALLEST_SIDE)
        ignored, ignored_visible = move(example.target.ignored)
        ignored = torch.cat([ignored[ignored_visible > 0], boxes[~kept & (visible > IGNORED_IF_VISIBLE)]])
        target = Target(boxes[kept], example.target.labels[kept], ignored)
        if example.instances is None:
            return target, None
        regions, visible = move(example.instances.regions)
        return target, replace(example.instances, regions=regions)[
            (visible > NODE_IF_VISIBLE).nonzero()[:NODES_PER_CROP, 0]
        ]


def _choose_window(size: Size, focus: Tensor | None, wanted: Size) -> tuple[int, int, Size]:
    """Left, top and size of a random window of the image, which holds the box `focus` if it can."""
    height, width = size
    rows, columns = max(1, min(height, wanted[0])), max(1, min(width, wanted[1]))
    if focus is not None:
        x1, y1, x2, y2 = focus.tolist()
        x, y = uniform(x2 - columns, x1), uniform(y2 - rows, y1)
    else:
        x, y = uniform(0, width - columns), uniform(0, height - rows)
    return int(min(max(x, 0), width - columns)), int(min(max(y, 0), height - rows)), (rows, columns)
