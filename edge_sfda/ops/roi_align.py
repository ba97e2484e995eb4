"""torchvision's RoIAlign (7 × 7 bins, 2 × 2 samples, not aligned) from plain tensor operations.

Pooling is linear in the feature map. On a coarse map it is one small matrix, whose backward pass is
a matrix product too. On a fine map it is a weighted sum of gathered rows. Both export without plugins.

    N images    R regions    B = 49 bins    M map cells    C channels    D outputs of the layer after pooling
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from edge_sfda.ops.pyramid import Pyramid
from edge_sfda.structures import Size

BINS_PER_SIDE = 7
SAMPLES_PER_BIN_SIDE = 2
BINS = BINS_PER_SIDE**2
TAPS = (2 * SAMPLES_PER_BIN_SIDE) ** 2  # cells that a bin reads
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


def projects_first(images: int, cell_count: int, channels: int, regions: int) -> bool:
    """Pooling and the layer after it are both linear, so with many regions on few cells they can swap."""
    return cell_count * (images * channels + regions) < regions * channels


def pool_and_project(cells: Tensor, matrices: Sequence[Tensor], weight: Tensor, sparse: bool) -> Tensor:
    """(R, D) product of the pooled regions of (N, M, C) maps with a (C × B, D) weight."""
    images, cell_count, channels = (int(extent) for extent in cells.shape)
    if projects_first(images, cell_count, channels, sum(int(matrix.shape[0]) for matrix in matrices)):
        projected = (cells.flatten(0, 1) @ weight.reshape(channels, -1)).view(images, cell_count * BINS, -1)
        multiply = _sparse_product if sparse else torch.matmul
        return torch.cat(
            [multiply(matrix.flatten(1), own) for matrix, own in zip(matrices, projected.unbind(), strict=True)]
        )
    pooled = [
        (matrix.transpose(1, 2).flatten(0, 1) @ own).view(-1, BINS, channels).transpose(1, 2)
        for matrix, own in zip(matrices, cells.unbind(), strict=True)
    ]
    return torch.cat(pooled).flatten(1) @ weight


def _sparse_product(matrix: Tensor, table: Tensor) -> Tensor:
    """A bin touches about four cells, so nearly all of a pooling matrix is zero."""
    rows, columns = matrix.nonzero().unbind(1)
    starts = torch.searchsorted(rows.contiguous(), torch.arange(len(matrix), device=rows.device))
    return F.embedding_bag(columns, table.float(), starts, mode="sum", per_sample_weights=matrix[rows, columns])


def gather_pool(pyramid: Pyramid, boxes: Tensor, images: Tensor, levels: Tensor, static: bool) -> Tensor:
    """(R, C, 7, 7) bins of boxes that are measured in cells of their level. `static` is the form that exports."""
    height, width, first = (each.view(-1, 1, 1) for each in pyramid.locate(images, levels))

    def taps(axis: int, cells: Tensor) -> tuple[Tensor, Tensor]:
        """The four cells that each bin reads along one axis, and their weights, both (R, 7, 4)."""
        positions, shares = _sample_axis(boxes[:, axis], boxes[:, axis + 2], cells.float())
        fraction = positions - positions.floor()
        low = positions.floor().long()
        indices = torch.cat([low, torch.minimum(low + 1, cells - 1)], 2)
        return indices, torch.cat([(1 - fraction) * shares, fraction * shares], 2)

    (rows, row_weights), (columns, column_weights) = taps(1, height), taps(0, width)
    index = ((first + rows * width)[:, :, None, :, None] + columns[:, None, :, None, :]).reshape(-1, TAPS)
    weights = (row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]).reshape(-1, TAPS)
    if static:
        # One tap at a time: all sixteen at once would take 800 MB for a thousand regions.
        pooled = boxes.new_zeros(())
        for tap in range(TAPS):
            pooled = pooled + F.embedding(index[:, tap], pyramid.cells) * weights[:, tap, None]
    else:
        pooled = F.embedding_bag(index, pyramid.cells, mode="sum", per_sample_weights=weights)
    return pooled.view(-1, BINS_PER_SIDE, BINS_PER_SIDE, int(pyramid.cells.shape[1])).permute(0, 3, 1, 2)
