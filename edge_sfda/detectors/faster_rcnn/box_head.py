"""From feature maps and regions to one feature vector per region."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.ops import roi_align

from edge_sfda.ops import roi_align as pooling
from edge_sfda.structures import size_of


def map_scales(maps: list[Tensor], image_height: int) -> list[float]:
    """Cells per pixel of each map, rounded to a power of two as torchvision does."""
    return [2.0 ** round(math.log2(int(level.shape[2]) / image_height)) for level in maps]


class SingleMapHead(nn.Module):
    """The two-layer head of a model that pools every region from one map, as the MobileNets do."""

    def __init__(self, stock: TwoMLPHead) -> None:
        super().__init__()
        self.fc6, self.fc7 = stock.fc6, stock.fc7
        # Shaped like a kernel, it turns channels-last with the network, which both pooling orders need.
        side = pooling.BINS_PER_SIDE
        self.fc6.weight = nn.Parameter(self.fc6.weight.detach().unflatten(1, (-1, side, side)))

    def forward(self, maps: Tensor, scale: float, regions: list[Tensor]) -> Tensor:
        height, width = (int(extent) for extent in size_of(maps))
        if height * width > pooling.COARSE_MAP_CELLS:
            side, samples = pooling.BINS_PER_SIDE, pooling.SAMPLES_PER_BIN_SIDE
            return self.from_bins(roi_align(maps, regions, side, scale, samples).flatten(2).transpose(1, 2))
        cells = list(maps.flatten(2).transpose(1, 2).unbind())
        matrices = pooling.pooling_matrix(torch.cat(regions) * scale, (height, width))
        per_image = list(matrices.split([int(boxes.shape[0]) for boxes in regions]))
        return self._finish(pooling.pool_then_project(cells, per_image, self._kernel(), self.fc6.bias))

    def from_bins(self, bins: Tensor) -> Tensor:
        """Features of regions that are already pooled to (R, 49, C)."""
        return self._finish(F.linear(bins.flatten(1), self._kernel().flatten(1), self.fc6.bias))

    def _kernel(self) -> Tensor:
        return self.fc6.weight.permute(0, 2, 3, 1).flatten(1, 2)

    def _finish(self, hidden: Tensor) -> Tensor:
        return F.relu(self.fc7(F.relu(hidden)))
