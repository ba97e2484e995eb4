"""Grouping frames by how they look, whatever they show. docs/conditions.md gives the method."""

import torch
from torch import Tensor

from edge_sfda.data.frames.selection import averaged

PREVIEW_SIZE = (48, 64)
# An appearance is five numbers: the shadows', middle and highlights' levels, colour and detail. Each is a
# logarithm, which these keep from racing near zero.
OFFSETS = torch.tensor([25.0, 25.0, 25.0, 4.0, 1.0])
LEVELS = torch.tensor([0.05, 0.5, 0.95])
SAME_CONDITION = 0.6  # the distance between two groups' centres
# Halving a single bell curve gives 2.7. Groups that are far enough apart need no gap, since dusk fills it.
LEAST_SEPARATION, FAR_APART = 4.0, 1.5
ROUNDS = 10


def preview_of(frame: Tensor) -> Tensor:
    return averaged(frame, PREVIEW_SIZE)


def appearance_of(preview: Tensor) -> Tensor:
    grey = preview.mean(0)
    colour, detail = (preview.amax(0) - preview.amin(0)).mean(), grey.diff(dim=0).abs().mean()
    return (torch.cat([grey.quantile(LEVELS), torch.stack([colour, detail])]) + OFFSETS).log()


def name_of(appearance: Tensor) -> str:
    shadows, middle, highlights, colour, detail = (appearance.exp() - OFFSETS).tolist()
    grey = colour < 1.5
    if not grey and shadows > 110 and highlights - shadows < 80:
        return "hazy"
    light = "dark" if middle < 55 else "dim" if middle < 85 else "bright"
    if grey:
        return "grey, infrared" + ", dark" * (light == "dark")
    return light + ", blurred" * (light != "dark" and detail < 3.5)


def look_alike(one: Tensor, other: Tensor) -> bool:
    return float((one - other).norm()) < SAME_CONDITION


def group_by_appearance(appearances: Tensor, fewest: int, most_groups: int) -> list[Tensor]:
    """The rows of each group, largest first. The group with the most distant halves is split, while any has such."""
    groups = [torch.arange(len(appearances))]
    while len(groups) < most_groups:
        splits = [_best_split(appearances[rows], fewest) for rows in groups]
        widest = max(range(len(groups)), key=lambda number: splits[number][0])
        if not splits[widest][0]:
            break
        rows, side = groups.pop(widest), splits[widest][1]
        groups += [rows[side], rows[~side]]
    return sorted(groups, key=len, reverse=True)


def _best_split(points: Tensor, fewest: int) -> tuple[float, Tensor]:
    """The distance between the halves, or zero, and each point's half. Starting from the ends finds rare groups."""
    best = (0.0, torch.zeros(len(points), dtype=torch.bool))
    if len(points) < 2 * fewest:
        return best
    for order in points.argsort(0).T:
        for end in (order[:fewest], order[-fewest:]):
            side = _two_means(points, torch.stack([points.mean(0), points[end].mean(0)]))
            if min(side.sum(), (~side).sum()) < fewest:
                continue
            axis = points[side].mean(0) - points[~side].mean(0)
            apart = float(axis.norm())
            along = points @ axis / apart
            spread = float(((along[side].var() + along[~side].var()) / 2).sqrt())
            if apart > max(best[0], SAME_CONDITION, min(FAR_APART, LEAST_SEPARATION * spread)):
                best = (apart, side)
    return best


def _two_means(points: Tensor, centres: Tensor) -> Tensor:
    for _ in range(ROUNDS):
        side = torch.cdist(points, centres).argmin(1).bool()
        if side.all() or not side.any():
            break
        centres = torch.stack([points[~side].mean(0), points[side].mean(0)])
    return side
