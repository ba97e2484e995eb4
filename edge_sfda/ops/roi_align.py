"""torchvision's RoIAlign (7 × 7 bins, 2 × 2 samples, not aligned) from plain tensor operations.

Pooling is linear in the feature map. On a coarse map it is small matrix products, and so is its
backward pass. On a fine map it is a weighted sum of gathered rows. Both export without plugins.

    N images    R regions    B = 49 bins    M map cells    C channels    D outputs of the layer after pooling
"""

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
# All taps of a thousand regions would take 800 MB at once. These take 25.
REGIONS_PER_GATHER = 32


def _sample_axis(start: Tensor, end: Tensor, cells: Tensor | int) -> tuple[Tensor, Tensor]:
    """Sample positions along one axis and each one's share of its bin, both (R, 7, 2)."""
    count = BINS_PER_SIDE * SAMPLES_PER_BIN_SIDE
    steps = (torch.arange(count, device=start.device).view(BINS_PER_SIDE, -1) + 0.5) / count
    positions = start[:, None, None] + (end - start).clamp(min=1)[:, None, None] * steps
    shares = ((positions >= -1) & (positions <= cells)).float() / SAMPLES_PER_BIN_SIDE
    return positions.clamp(min=0).clamp(max=cells - 1), shares


def axis_weights(boxes: Tensor, map_size: Size) -> tuple[Tensor, Tensor]:
    """(R, 7, H) and (R, 7, W) weights of the map's rows and columns in the bins, for boxes measured in cells."""

    def along(axis: int, cells: int) -> Tensor:
        positions, shares = _sample_axis(boxes[:, axis], boxes[:, axis + 2], cells)
        distances = (positions[..., None] - torch.arange(cells, device=boxes.device).float()).abs()
        return (F.relu(1 - distances) * shares[..., None]).sum(2)

    return along(1, map_size[0]), along(0, map_size[1])


def pool_by_axis(cells: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """(R, 7, 7, C) bins of one (M, C) map. One axis at a time is a quarter of the work of both at once."""
    count, side, height = (int(extent) for extent in rows.shape)
    strips = rows.flatten(0, 1) @ cells.reshape(height, -1)
    return columns[:, None] @ strips.view(count, side, int(columns.shape[2]), int(cells.shape[1]))


def smoothest_modes(count: int) -> Tensor:
    """(count, 7) orthonormal patterns that hold the most of what a box a few cells wide can pool along one axis.

    Such bins are interpolated between the same few cells, whatever the map shows, so this needs no frames.
    """
    start, side = torch.cartesian_prod(torch.linspace(2, 3, 16), torch.logspace(0, 2.5, 16, base=2)).unbind(1)
    rows, _ = axis_weights(torch.stack([start, start, start + side, start + side], 1), (12, 12))
    return torch.linalg.eigh((rows @ rows.mT).mean(0)).eigenvectors[:, -count:].T


def projects_first(images: int, cell_count: int, channels: int, regions: int) -> bool:
    """Pooling and the layer after it are both linear, so with many regions on few cells they can swap."""
    return cell_count * (images * channels + regions) < regions * channels


def pool_and_project(
    cells: Tensor, rows: Tensor, columns: Tensor, counts: list[int], weight: Tensor, sparse: bool
) -> Tensor:
    """(R, D) product of the regions of (N, M, C) maps, `counts` from each, with a (C × B, D) weight."""
    images, cell_count, channels = (int(extent) for extent in cells.shape)
    if projects_first(images, cell_count, channels, sum(counts)):
        projected = (cells.flatten(0, 1) @ weight.reshape(channels, -1)).view(images, cell_count * BINS, -1)
        rows, columns = (each.transpose(1, 2).contiguous() for each in (rows, columns))
        matrices = (rows[:, :, None, :, None] * columns[:, None, :, None, :]).flatten(1).split(counts)
        multiply = _sparse_product if sparse else torch.matmul
        return torch.cat([multiply(matrix, own) for matrix, own in zip(matrices, projected.unbind(), strict=True)])
    bins = [pool_by_axis(*own) for own in zip(cells.unbind(), rows.split(counts), columns.split(counts), strict=True)]
    return torch.cat(bins).permute(0, 3, 1, 2).flatten(1) @ weight


def _sparse_product(matrix: Tensor, table: Tensor) -> Tensor:
    """A bin touches about four cells, so nearly all of a pooling matrix is zero."""
    rows, columns = matrix.nonzero().unbind(1)
    starts = torch.searchsorted(rows.contiguous(), torch.arange(len(matrix), device=rows.device))
    return F.embedding_bag(columns, table.float(), starts, mode="sum", per_sample_weights=matrix[rows, columns])


def gather_pool(pyramid: Pyramid, boxes: Tensor, images: Tensor, levels: Tensor, static: bool) -> Tensor:
    """(R, 7, 7, C) bins of boxes that are measured in cells of their level. `static` is the form that exports."""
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
        step = REGIONS_PER_GATHER * BINS
        parts = [slice(start, start + step) for start in range(0, int(index.shape[0]), step)]  # split() exports wrongly
        pooled = torch.cat([weights[part, None] @ F.embedding(index[part], pyramid.cells) for part in parts])
    else:
        pooled = F.embedding_bag(index, pyramid.cells, mode="sum", per_sample_weights=weights)
    return pooled.view(-1, BINS_PER_SIDE, BINS_PER_SIDE, int(pyramid.cells.shape[1]))
