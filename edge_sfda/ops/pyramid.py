"""Feature maps as one table with a row per cell, so that reading from any level is one lookup."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional as F

from edge_sfda.structures import Size


@dataclass(frozen=True)
class Pyramid:
    cells: Tensor  # (rows, C) float32, by level, then image, then y, then x
    sizes: list[Size]
    images: int

    @staticmethod
    def of(maps: list[Tensor]) -> "Pyramid":
        cells = torch.cat([level.permute(0, 2, 3, 1).flatten(0, 2) for level in maps]).float()
        return Pyramid(cells, [(int(level.shape[2]), int(level.shape[3])) for level in maps], int(maps[0].shape[0]))

    def maps(self) -> list[Tensor]:
        """(N, C, h, w) for each level, as views of the table."""
        levels = self.cells.split([self.images * height * width for height, width in self.sizes])
        return [
            level.view(self.images, *size, -1).permute(0, 3, 1, 2)
            for level, size in zip(levels, self.sizes, strict=True)
        ]

    def finest(self) -> Tensor:
        """(N, cells, C)"""
        height, width = self.sizes[0]
        return self.cells[: self.images * height * width].view(self.images, height * width, -1)

    def locate(self, images: Tensor, levels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The height, width and first row of each image's map at its level."""
        starts = accumulate((self.images * height * width for height, width in self.sizes), initial=0)
        layout = levels.new_tensor([[*size, start] for size, start in zip(self.sizes, starts, strict=False)])
        height, width, start = layout[levels].unbind(1)
        return height, width, start + images * height * width

    def patches(self, images: Tensor, places: Tensor, reach: int, sparse: bool) -> tuple[Tensor, Tensor]:
        """(S, C, side, side) cells around each place, and (S, 1, side, side) whether each lies in its map.

        A place counts one image's cells over all levels. A `sparse` gradient must meet a dense one at the table.
        """
        starts = places.new_tensor([0, *accumulate(height * width for height, width in self.sizes)])
        levels = torch.bucketize(places, starts, right=True) - 1
        height, width, first = (each.view(-1, 1, 1) for each in self.locate(images, levels))
        within = (places - starts[levels]).view(-1, 1, 1)
        steps = torch.arange(-reach, reach + 1, device=places.device)
        y, x = within // width + steps[:, None], within % width + steps
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        found = F.embedding((first + y * width + x) * inside, self.cells, sparse=sparse)
        return found.permute(0, 3, 1, 2), inside[:, None]
