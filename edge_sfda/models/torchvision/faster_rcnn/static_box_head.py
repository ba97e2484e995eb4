"""The box head as it is exported. Bins stay channels-last, and the weights are rearranged to match."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.models.detection.roi_heads import RoIHeads

from edge_sfda.models.torchvision.faster_rcnn.box_head import SingleMapHead, gathered_bins, map_scales
from edge_sfda.ops import roi_align as pooling
from edge_sfda.ops.pyramid import Pyramid

SMOOTH_MODES = 4  # per side, of 7; with 3 the benchmark models lose up to 1.3 mAP50


class StaticBoxHead(nn.Module):
    """With `smooth`, a single-map head reads only the smoothest patterns of its bins, for a third of the work."""

    modes: Tensor

    def __init__(self, heads: RoIHeads, smooth: bool) -> None:
        super().__init__()
        self.heads, head, side = heads, heads.box_head, pooling.BINS_PER_SIDE
        self.single_map, self.smooth = isinstance(head, SingleMapHead), smooth
        self.register_buffer(
            "modes", pooling.smoothest_modes(SMOOTH_MODES) if smooth and self.single_map else torch.eye(side)
        )
        if isinstance(head, SingleMapHead | TwoMLPHead):
            weight = (head.fc6.weight.T if self.single_map else head.fc6.weight).unflatten(1, (-1, side, side))
            self.fc6_weight = nn.Parameter(torch.einsum("dcyx,iy,jx->dijc", weight, self.modes, self.modes).flatten(1))

    def projects_first(self, pyramid: Pyramid, regions: int) -> bool:
        """On a map of few cells, most of the work is done once for all regions."""
        cells, channels = math.prod(pyramid.sizes[0]), int(pyramid.cells.shape[1])
        return self.single_map and not self.smooth and pooling.projects_first(1, cells, channels, regions)

    def forward(self, pyramid: Pyramid, image_height: int, regions: Tensor) -> Tensor:
        head, count = self.heads.box_head, int(regions.shape[0])
        scales = map_scales(self.heads, pyramid, image_height)
        if self.single_map:
            rows, columns = pooling.axis_weights(regions * scales[0], pyramid.sizes[0])
            if self.projects_first(pyramid, count):
                cells = pyramid.finest()
                return head.finish(pooling.pool_and_project(cells, rows, columns, [count], head.fc6.weight, False))
            bins = pooling.pool_by_axis(pyramid.finest()[0], self.modes @ rows, self.modes @ columns)
        else:
            bins = gathered_bins(self.heads, pyramid, scales, [regions], static=True)
        if not isinstance(head, SingleMapHead | TwoMLPHead):
            return head(bins.permute(0, 3, 1, 2))
        return F.relu(head.fc7(F.relu(F.linear(bins.flatten(1), self.fc6_weight, head.fc6.bias))))
