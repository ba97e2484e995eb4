"""torchvision's RoIAlign (7 × 7 bins, 2 × 2 samples, not aligned) from plain tensor operations.

Pooling is linear in the feature map. On a coarse map it is one small matrix, whose backward pass is
a matrix product too. On a fine map it is a weighted sum of gathered rows. Both export without plugins.

    N images    R regions    B = 49 bins    M map cells    C channels    D outputs of the layer after pooling
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from edge_sfda.structures import Size

BINS_PER_SIDE = 7
SAMPLES_PER_BIN_SIDE = 2
BINS = BINS_PER_SIDE**2
# Past this many cells the pooling matrix costs more than sampling does.
COARSE_MAP_CELLS = 400


def _sample_axis(start: Tensor, end: Tensor, cells: Tensor | int) -> tuple[Tensor, Tensor]:
    """Sample positions along one axis and each one's share of its bin, both (R, 7, 2)."""
    count = BINS_PER_SIDE * SAMPLES_PER_BIN_SIDE
    steps = (torch.arange(count, device=start.device).view(BINS_PER_SIDE, -1) + 0.5) / count
    positions = start[:, None, None] + (end - start).clamp(min=1)[:, None, None] * steps
    shares = ((positions >= -1) & (positions <= cells)).float() / SAMPLES_PER_BIN_SIDE
    return positions.clamp(min=0).clamp(max=cells - 1), shares


def pooling_matrix(boxes: Tensor, map_size: Size) -> Tensor:
    """(R, M, B) weights of each cell in each bin, for boxes measured in cells."""

    def along(axis: int, cells: int) -> Tensor:
        positions, shares = _sample_axis(boxes[:, axis], boxes[:, axis + 2], cells)
        distances = (positions[:, None] - torch.arange(cells, device=boxes.device).float().view(-1, 1, 1)).abs()
        return (F.relu(1 - distances) * shares[:, None]).sum(3)

    height, width = map_size
    rows, columns = along(1, height), along(0, width)
    return (rows[:, :, None, :, None] * columns[:, None, :, None, :]).reshape(-1, height * width, BINS)


def pool_and_project(cells: Tensor, matrices: Sequence[Tensor], weight: Tensor) -> Tensor:
    """(R, D) product of the pooled regions of (N, M, C) maps with a (C × B, D) weight.

    Both steps are linear, so with many regions on few cells it is cheaper to project the cells first.
    """
    images, cell_count, channels = (int(extent) for extent in cells.shape)
    regions = sum(int(matrix.shape[0]) for matrix in matrices)
    if cell_count * (images * channels + regions) < regions * channels:
        projected = (cells.flatten(0, 1) @ weight.reshape(channels, -1)).view(images, cell_count * BINS, -1)
        return torch.cat([matrix.flatten(1) @ own for matrix, own in zip(matrices, projected.unbind(), strict=True)])
    pooled = [
        (matrix.transpose(1, 2).flatten(0, 1) @ own).view(-1, BINS, channels).transpose(1, 2)
        for matrix, own in zip(matrices, cells.unbind(), strict=True)
    ]
    return torch.cat(pooled).flatten(1) @ weight


def gather_pool(maps: list[Tensor], scales: list[float], boxes: Tensor, levels: Tensor) -> Tensor:
    """(R, C, 7, 7) bins, each box pooled from the (1, C, H, W) map that `levels` names."""
    table = torch.cat([level.flatten(2)[0].T for level in maps])
    layout, first_row = [], 0
    for level, scale in zip(maps, scales, strict=True):
        rows, columns = int(level.shape[2]), int(level.shape[3])
        layout.append([scale, rows, columns, first_row])
        first_row += rows * columns
    zoom, height, width, offset = boxes.new_tensor(layout)[levels][:, :, None, None].unbind(1)
    boxes = boxes * zoom[:, 0]

    def taps(axis: int, cells: Tensor) -> list[tuple[Tensor, Tensor]]:
        positions, shares = _sample_axis(boxes[:, axis], boxes[:, axis + 2], cells)
        low = positions.floor()
        fraction = positions - low
        neighbours = [(low, (1 - fraction) * shares), (torch.minimum(low + 1, cells - 1), fraction * shares)]
        return [tap for index, weight in neighbours for tap in zip(index.split(1, 2), weight.split(1, 2), strict=True)]

    # One tap at a time: all sixteen at once would take 800 MB for a thousand regions.
    pooled = boxes.new_zeros(())
    column_taps = taps(0, width)
    for row, row_weight in taps(1, height):
        for column, column_weight in column_taps:
            index = (offset + row * width + column.transpose(1, 2)).flatten(1).long()
            weight = (row_weight * column_weight.transpose(1, 2)).reshape(-1, BINS, 1)
            pooled = pooled + F.embedding(index, table) * weight
    return pooled.transpose(1, 2).reshape(int(boxes.shape[0]), -1, BINS_PER_SIDE, BINS_PER_SIDE)
