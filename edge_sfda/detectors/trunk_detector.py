"""The parts of the detector protocol that are the same for every family that is built on a trunk."""

import copy
from collections.abc import Sequence

from torch import nn

from edge_sfda.detectors.build import Build
from edge_sfda.detectors.checkpoint import Weights
from edge_sfda.detectors.protocol import Detector, Part
from edge_sfda.detectors.spec import ModelSpec
from edge_sfda.detectors.trunk import Trunk
from edge_sfda.ops.recomputing import recompute_in_backward
from edge_sfda.structures import Size


class TrunkDetector(Detector):
    def __init__(self, spec: ModelSpec, build: Build, stages: Trunk, stock_keys: list[str]) -> None:
        super().__init__()
        self.spec, self.stages, self._stock_keys = spec, stages.requires_grad_(False), stock_keys
        self.map_width, self.map_strides = build.fpn_channels, build.strides

    def input_size(self, frame_size: Size) -> Size:
        scale = min(self.spec.min_size / min(frame_size), self.spec.max_size / max(frame_size))
        return max(1, int(frame_size[0] * scale)), max(1, int(frame_size[1] * scale))

    def parameters_of(self, parts: Sequence[Part]) -> list[nn.Parameter]:
        backbone = self.stages.backbone
        modules = {
            "stem": [block for name, block in backbone.body.items() if name in self.stages.stem],
            "heads": [module for module in self.stages.children() if module is not backbone],
        }
        return [parameter for part in parts for module in modules[part] for parameter in module.parameters()]

    def trainable_copy(self, frozen: Sequence[Part], recompute: bool = False) -> Detector:
        shared = {id(parameter): parameter for parameter in self.parameters_of(frozen)}
        student = copy.deepcopy(self, dict(shared))
        for parameter in student.parameters():
            parameter.requires_grad_(id(parameter) not in shared)
        if recompute:
            for block in student.stages.backbone.body.values():
                recompute_in_backward(block)
        return student

    def weights(self) -> Weights:
        own = self.stages.state_dict()
        return {key: own[key] for key in self._stock_keys}
