"""A whole detector family: a few convolutions that give a box and class scores for each 8×8 cell."""

import json
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F

from edge_sfda.models.dense import DenseDetector
from edge_sfda.models.model import ModuleModel
from edge_sfda.models.spec import ModelOptions, ModelSpec
from edge_sfda.structures import Size, Target

STRIDE, WIDTHS, USUAL_SIZE = 8, (3, 16, 32, 32), 96


class ToyDetector(DenseDetector):
    nms_iou = 0.5

    def __init__(self, names: Sequence[str], size: int = USUAL_SIZE) -> None:
        super().__init__()
        self.spec = ModelSpec("toy", ("background", *names), size, size)
        halving = [layer for pair in pairwise(WIDTHS) for layer in (nn.Conv2d(*pair, 3, 2, 1), nn.SiLU())]
        self.layers = nn.Sequential(*halving, nn.Conv2d(WIDTHS[-1], 4 + len(names), 5, padding=2))

    def input_size(self, frame_size: Size) -> Size:
        return self.spec.min_size, max(1, round(frame_size[1] * self.spec.min_size / frame_size[0]))

    def raw_outputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        _, boxes, logits = self._cells(images)
        return boxes, logits.sigmoid()

    def loss(self, images: Sequence[Tensor], targets: Sequence[Target]) -> dict[str, Tensor]:
        centres, all_boxes, all_logits = self._cells(torch.stack(list(images)))
        box_losses, class_losses = [], []
        for boxes, logits, target in zip(all_boxes, all_logits, (t.to(self.device) for t in targets), strict=True):
            cells, objects = _inside(centres, target.boxes).nonzero().unbind(1)
            wanted = torch.zeros_like(logits)
            wanted[cells, target.labels[objects] - 1] = 1
            counted = wanted.any(1) | ~_inside(centres, target.ignored).any(1)
            errors = F.binary_cross_entropy_with_logits(logits[counted], wanted[counted], reduction="sum")
            class_losses.append(errors / max(1, len(cells)))
            box_losses.append((boxes[cells] - target.boxes[objects]).abs().sum() / STRIDE / max(1, 4 * len(cells)))
        return {"box": torch.stack(box_losses).mean(), "class": torch.stack(class_losses).mean()}

    def _cells(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(A, 2) centres, (N, A, 4) boxes and (N, A, C) logits."""
        maps = self.layers(4 * images - 2)
        grid = torch.cartesian_prod(*(torch.arange(int(side), device=self.device) for side in maps.shape[2:]))
        centres, cells = (grid.flip(1) + 0.5) * STRIDE, maps.flatten(2).transpose(1, 2)
        reach = F.softplus(cells[:, :, :4]) * STRIDE
        return centres, torch.cat([centres - reach[:, :, :2], centres + reach[:, :, 2:]], 2), cells[:, :, 4:]


def _inside(centres: Tensor, boxes: Tensor) -> Tensor:
    return ((centres[:, None] > boxes[:, :2]) & (centres[:, None] < boxes[:, 2:])).all(2)


class ToyModel(ModuleModel):
    suffix = ".toy"

    @classmethod
    def recognises(cls, source: str) -> bool:
        return source.endswith(cls.suffix) and Path(source).is_file()

    @classmethod
    def read(cls, source: str, options: ModelOptions) -> ToyDetector:
        with safe_open(source, "pt") as file:
            names, size = json.loads(file.metadata()["toy"])
        detector = ToyDetector(names, options.min_size or size)
        detector.load_state_dict(load_file(source))
        return detector

    def write(self, path: Path) -> None:
        about = json.dumps([self.spec.classes[1:], self.spec.min_size])
        save_file(self.for_saving().state_dict(), path, {"toy": about})


def save_untrained(path: str | Path, names: Sequence[str]) -> None:
    detector = ToyDetector(names)
    ToyModel(detector.spec, detector).save(Path(path))
