"""From feature maps and regions to one feature vector per region."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.ops import MultiScaleRoIAlign

from edge_sfda.ops import roi_align as pooling
from edge_sfda.ops.pyramid import Pyramid


class SingleMapHead(nn.Module):
    """The two-layer head of a model that pools every region from one map, as the MobileNets do."""

    def __init__(self, stock: TwoMLPHead) -> None:
        super().__init__()
        self.fc6, self.fc7 = stock.fc6, stock.fc7
        # Transposed, so that pooling before or after it both read it without a copy.
        self.fc6.weight = nn.Parameter(self.fc6.weight.detach().T.contiguous())

    def forward(self, bins: Tensor) -> Tensor:
        return self.finish(bins.flatten(1) @ self.fc6.weight)

    def finish(self, projected: Tensor) -> Tensor:
        return F.relu(self.fc7(F.relu(projected + self.fc6.bias)))


def region_features(heads: RoIHeads, pyramid: Pyramid, image_height: int, regions: list[Tensor]) -> Tensor:
    """(R, D) features of each image's regions, in order."""
    head, device = heads.box_head, pyramid.cells.device
    counts, scales = [len(own) for own in regions], map_scales(heads, pyramid, image_height)
    cell_count, channels = math.prod(pyramid.sizes[0]), pyramid.cells.shape[1]
    sparse = device.type == "cpu"  # a GPU would wait while the non-zeros are counted

    if (
        isinstance(head, SingleMapHead)
        and cell_count <= pooling.COARSE_MAP_CELLS
        and (not sparse or pooling.projects_first(len(regions), cell_count, channels, sum(counts)))
    ):
        rows, columns = pooling.axis_weights(torch.cat(regions).to(device) * scales[0], pyramid.sizes[0])
        return head.finish(pooling.pool_and_project(pyramid.finest(), rows, columns, counts, head.fc6.weight, sparse))
    return head(gathered_bins(heads, pyramid, scales, regions, static=False).permute(0, 3, 1, 2))


def map_scales(heads: RoIHeads, pyramid: Pyramid, image_height: int) -> list[float]:
    """Cells per pixel, rounded to a power of two as torchvision does. The other maps only propose."""
    pooled = pyramid.sizes[: len(heads.box_roi_pool.featmap_names)]
    return [2.0 ** round(math.log2(height / image_height)) for height, _ in pooled]


def gathered_bins(
    heads: RoIHeads, pyramid: Pyramid, scales: list[float], regions: list[Tensor], static: bool
) -> Tensor:
    """(R, 7, 7, C) bins, each region's from the level that suits its size."""
    device = pyramid.cells.device
    boxes = torch.cat(regions).to(device)
    images = torch.cat([torch.full((int(own.shape[0]),), image) for image, own in enumerate(regions)]).to(device)
    levels = _levels(heads.box_roi_pool, boxes, scales)
    return pooling.gather_pool(pyramid, boxes * boxes.new_tensor(scales)[levels, None], images, levels, static)


def _levels(stock: MultiScaleRoIAlign, regions: Tensor, scales: list[float]) -> Tensor:
    """A region moves up one level each time its side doubles."""
    area = (regions[:, 2] - regions[:, 0]) * (regions[:, 3] - regions[:, 1])
    levels = torch.zeros_like(area)
    for scale in sorted(set(scales), reverse=True)[1:]:
        side = stock.canonical_scale / scale / 2**stock.canonical_level
        levels = levels + (area >= side**2).float()
    return levels.long()
