"""A YOLO behind the detector interface. The network and its loss are the library's own.

N images    A cells per image, over all levels    C classes    L levels    T channels that the last class layer reads
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_convert

from edge_sfda.models.dense import CANDIDATES, DenseDetector
from edge_sfda.models.interface import USUAL_DETECTIONS, InstanceDetector, Part, Sampling
from edge_sfda.models.spec import ModelSpec
from edge_sfda.models.ultralytics.letterbox import centred, fitted, in_whole_strides, turned_like
from edge_sfda.models.ultralytics.library import ultralytics
from edge_sfda.ops.norm_folding import fold_norms
from edge_sfda.ops.precision import compute_type, mixed_precision
from edge_sfda.structures import Detections, Instances, Size, Target, size_of

NMS_IOU = 0.5  # the default of `YOLO.predict`
GAINS = {"box": 7.5, "cls": 0.5, "dfl": 1.5}
HEAD_WEIGHTS = {"one2many": 0.8, "one2one": 0.2}  # where there are two
LOSS_NAMES = ("box", "class", "box_distribution")
STEM_LAYERS = 3
CERTAINLY_NOTHING = -30.0  # a logit


@dataclass(frozen=True)
class Scene:
    heads: dict[str, dict[str, Any]]  # each one's raw `boxes`, `scores` (N, C, A) and `feats`
    towers: list[Tensor]  # (N, T, h, w) for each level
    centres: Tensor  # (A, 2) in pixels of the unpadded image
    strides: Tensor  # (A, 1)
    corner: tuple[int, int]  # x and y of the image in the padded one
    padded: Size

    @property
    def cells(self) -> Tensor:
        """(A, 4) a square about each centre, whose size tells its level."""
        return torch.cat([self.centres - 2 * self.strides, self.centres + 2 * self.strides], 1)


class YoloDetector(InstanceDetector, DenseDetector):
    """Its instances are the top-scoring cells. As in the library, the NMS-free head predicts only when it is alone."""

    least_zoom = 0.4

    def __init__(self, spec: ModelSpec, network: nn.Module, trained_with: dict[str, Any]) -> None:
        super().__init__()
        self.spec, self.trained_with = spec, trained_with
        self.network: Any = network
        self.strides: list[int] = [int(stride) for stride in self.head.stride]
        self.predicting = "one2one" if self.head.cv2 is None else "one2many"
        self.best_class_only = self.predicting == "one2many"
        if self.best_class_only:
            self.nms_iou, self.stock_regions = NMS_IOU, CANDIDATES
        self.feature_width = sum(layer.in_channels + 1 for layer in self._class_layers)

    @property
    def head(self) -> Any:
        return self.network.model[-1]

    def canvas(self, frame_size: Size) -> Size:
        """What a frame is fitted into."""
        return turned_like(frame_size, self.spec.min_size, self.spec.max_size)

    def input_size(self, frame_size: Size) -> Size:
        return fitted(frame_size, self.canvas(frame_size))

    def prepare(self, live_norms: bool) -> None:
        if not live_norms:
            fold_norms(self.network, {"conv": "bn"})

    def parameters_of(self, parts: Sequence[Part]) -> list[nn.Parameter]:
        modules = {"stem": self.network.model[:STEM_LAYERS], "heads": self.head}
        return [parameter for part in parts for parameter in modules[part].parameters()]

    def fixed_parameters(self) -> list[nn.Parameter]:
        return list(self.head.dfl.parameters())

    def blocks(self) -> list[nn.Module]:
        return list(self.network.model[:-1])

    def feature_maps(self, images: Sequence[Tensor]) -> list[Tensor]:
        batch, _ = centred(torch.stack(list(images)), in_whole_strides(size_of(images[0]), self.strides[-1]))
        latest, saved = batch.contiguous(memory_format=torch.channels_last), dict[int, Tensor]()
        with mixed_precision(self.device, compute_type(self.device, compact=False)):
            for layer in self.network.model[:-1]:
                known = saved | {-1: latest}
                latest = layer(known[layer.f] if isinstance(layer.f, int) else [known[each] for each in layer.f])
                if layer.i in self.network.save:
                    saved[layer.i] = latest
        return [saved[number] for number in self.head.f]

    @property
    def classifier(self) -> nn.Module:
        return _LevelClassifier(self._class_layers)

    def raw_outputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self._decoded(self._scene(images))

    @torch.no_grad()
    def observe(self, images: Sequence[Tensor], regions: int | None = None) -> list[tuple[Detections, Instances]]:
        scene = self._scene(torch.stack(list(images)))
        boxes, scores = self._decoded(scene)
        places = scores.amax(2).topk(min(regions or USUAL_DETECTIONS, len(scene.centres))).indices
        found = self.select(boxes, scores, size_of(images[0]), regions)
        # A box that lay wholly on the padding has no area left, and its overlap with another such is NaN.
        found = [each[(each.boxes[:, 2:] > each.boxes[:, :2]).all(1)] for each in found]
        return [(each, self._instances(scene, image, places[image])) for image, each in enumerate(found)]

    def losses(
        self, images: Sequence[Tensor], targets: Sequence[Target], sampling: Sampling, regions: Sequence[Tensor]
    ) -> tuple[dict[str, Tensor], Instances]:
        scene = self._scene(torch.stack(list(images)))
        # Image by image, since the library divides by the whole batch's positives.
        totals = [self._loss(scene, image, target.to(self.device)) for image, target in enumerate(targets)]
        # A mosaic or a zoom moves a region off the grid, so it takes the nearest cell.
        places = [torch.cdist(own.to(self.device), scene.cells, p=1).argmin(1) for own in regions]
        nodes = Instances.join([self._instances(scene, image, own) for image, own in enumerate(places)])
        return dict(zip(LOSS_NAMES, torch.stack(totals).mean(0), strict=True)), nodes

    @property
    def _class_layers(self) -> list[nn.Conv2d]:
        return [branch[-1] for branch in (self.head.cv3 or self.head.one2one_cv3)]

    @cached_property
    def _criteria(self) -> dict[str, Any]:
        gains = {name: self.trained_with.get(name, usual) for name, usual in GAINS.items()}
        owner = SimpleNamespace(model=[self.head], args=SimpleNamespace(**gains), parameters=self.parameters)
        both = ultralytics("utils.loss").E2ELoss(owner)
        return {"one2many": both.one2many, "one2one": both.one2one}

    def _scene(self, images: Tensor) -> Scene:
        height, width = (int(side) for side in images.shape[2:])
        padded = in_whole_strides((height, width), self.strides[-1])
        batch, corner = centred(images, padded)
        towers: list[Tensor] = []
        with ExitStack() as hooks, mixed_precision(self.device, compute_type(self.device, compact=False)):
            for layer in self._class_layers:
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs: towers.append(inputs[0])))
            outputs = self.network(batch.contiguous(memory_format=torch.channels_last))
        outputs = outputs[1] if isinstance(outputs, tuple) else outputs
        heads = {name: own for name, own in outputs.items() if own} if "one2one" in outputs else {"one2many": outputs}
        grids = [
            torch.cartesian_prod(*(torch.arange(side // stride, device=self.device) for side in padded)).flip(1)
            for stride in self.strides
        ]
        strides = torch.cat(
            [torch.full_like(grid[:, :1], step) for grid, step in zip(grids, self.strides, strict=True)]
        )
        centres = (torch.cat(grids) + 0.5) * strides - strides.new_tensor(corner)
        return Scene(heads, towers, centres, strides.float(), corner, padded)

    def _decoded(self, scene: Scene) -> tuple[Tensor, Tensor]:
        head, bins = scene.heads[self.predicting], self.head.reg_max
        sides = head["boxes"].float().transpose(1, 2)
        if bins > 1:  # each side is a distribution over distances
            chances = sides.reshape(-1, len(scene.centres), 4, bins).softmax(3)
            sides = chances @ torch.arange(bins, device=self.device, dtype=torch.float32)
        sides = sides * scene.strides
        boxes = torch.cat([scene.centres - sides[:, :, :2], scene.centres + sides[:, :, 2:]], 2)
        return boxes, head["scores"].float().transpose(1, 2).sigmoid()

    def _loss(self, scene: Scene, image: int, target: Target) -> Tensor:
        boxes = target.boxes + target.boxes.new_tensor(scene.corner * 2)
        wanted = {
            "batch_idx": torch.zeros_like(target.labels).float(),
            "cls": target.labels.float() - 1,
            "bboxes": box_convert(boxes, "xyxy", "cxcywh") / boxes.new_tensor(scene.padded[::-1] * 2),
        }
        skipped = _inside(scene, target.ignored) & ~_inside(scene, target.boxes)
        parts = []
        for name, head in scene.heads.items():
            own = {key: head[key][image : image + 1].float() for key in ("boxes", "scores")}
            own["scores"] = own["scores"].masked_fill(skipped, CERTAINLY_NOTHING)
            loss, _ = self._criteria[name].loss(own | {"feats": head["feats"]}, wanted)
            parts.append(loss * (HEAD_WEIGHTS[name] if len(scene.heads) > 1 else 1.0))
        return torch.stack(parts).sum(0)

    def _instances(self, scene: Scene, image: int, places: Tensor) -> Instances:
        """Each level has a classifier of its own, so it gets its own columns, with a one for its bias."""
        columns, first = [], 0
        for tower in scene.towers:
            table = tower[image].flatten(1).T
            own = (places >= first) & (places < first + len(table))
            rows = table[(places - first) * own].float()
            columns.append(F.pad(rows, (0, 1), value=1.0) * own[:, None])
            first += len(table)
        features = torch.cat(columns, 1)
        return Instances(scene.cells[places].cpu(), features, self.classifier(features))


class _LevelClassifier(nn.Module):
    """A zero stands for no object, so that a softmax is near the network's sigmoids."""

    def __init__(self, layers: list[nn.Conv2d]) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(layers)

    def forward(self, features: Tensor) -> Tensor:
        weight = torch.cat([each for own in self.layers for each in (own.weight.flatten(1), own.bias[:, None])], 1)
        return F.pad(F.linear(features, weight), (1, 0))


def _inside(scene: Scene, boxes: Tensor) -> Tensor:
    """(A,) whether each cell touches any of the boxes."""
    centres, reach = scene.centres[:, None], scene.strides[:, None] / 2
    return ((centres + reach > boxes[:, :2]) & (centres - reach < boxes[:, 2:])).all(2).any(1)
