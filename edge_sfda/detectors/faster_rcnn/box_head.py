"""From feature maps and regions to one feature vector per region."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.faster_rcnn import TwoMLPHead

from edge_sfda.ops import roi_align as pooling


def map_scales(maps: list[Tensor], image_height: int) -> list[float]:
    """Cells per pixel of each map, rounded to a power of two as torchvision does."""
    return [2.0 ** round(math.log2(int(level.shape[2]) / image_height)) for level in maps]


def is_coarse(maps: Tensor) -> bool:
    return int(maps.shape[2]) * int(maps.shape[3]) <= pooling.COARSE_MAP_CELLS


class SingleMapHead(nn.Module):
    """The two-layer head of a model that pools every region from one map, as the MobileNets do."""

    def __init__(self, stock: TwoMLPHead) -> None:
        super().__init__()
        self.fc6, self.fc7 = stock.fc6, stock.fc7
        # Transposed in memory, so that pooling before or after it both read it without a copy.
        self.fc6.weight = nn.Parameter(self.fc6.weight.detach().T.contiguous().T)

    def forward(self, bins: Tensor) -> Tensor:
        return self._finish(bins.flatten(1) @ self.fc6.weight.T)

    def from_coarse_maps(self, maps: Tensor, scale: float, regions: list[Tensor]) -> Tensor:
        matrices = pooling.pooling_matrix(torch.cat(regions) * scale, (int(maps.shape[2]), int(maps.shape[3])))
        per_image = matrices.split([int(boxes.shape[0]) for boxes in regions])
        return self._finish(pooling.pool_and_project(maps.flatten(2).transpose(1, 2), per_image, self.fc6.weight.T))

    def _finish(self, projected: Tensor) -> Tensor:
        return F.relu(self.fc7(F.relu(projected + self.fc6.bias)))
