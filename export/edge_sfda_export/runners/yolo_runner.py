"""An ONNX file that Ultralytics exported, with the steps around it. That library is not needed."""

import ast
import logging
import re
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, Field, PositiveInt, field_validator
from torch import Tensor
from torchvision.ops import box_convert

from edge_sfda.data.augment.geometry import resize
from edge_sfda.errors import InputError
from edge_sfda.models.dense import FAINTEST_SCORE, BoxSelection
from edge_sfda.models.interface import USUAL_DETECTIONS
from edge_sfda.models.spec import ModelOptions, ModelSpec
from edge_sfda.models.ultralytics.detector import NMS_IOU
from edge_sfda.models.ultralytics.kinds import require_detect_task, require_rgb
from edge_sfda.models.ultralytics.letterbox import centred, fitted, in_whole_strides, input_sides, turned_like
from edge_sfda.structures import Detections, Size, clip_boxes, rescale_boxes, size_of
from edge_sfda_export.runners.onnx_runner import SessionRunner, metadata_of

log = logging.getLogger(__name__)

INPUT_TYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16}
ROW = 6  # x1, y1, x2, y2, score, class
EXPORT_AGAIN = "Export it again with Ultralytics, or give the .pt file."


class Metadata(BaseModel):
    names: dict[int, str | int] = Field(min_length=1)
    imgsz: tuple[PositiveInt, PositiveInt]
    stride: PositiveInt = 32

    @field_validator("names", "imgsz", mode="before")
    @classmethod
    def _parsed(cls, written: str) -> object:
        return ast.literal_eval(written)


def is_from_ultralytics(session: Any) -> bool:
    return {"names", "imgsz", "task"} <= metadata_of(session).keys()


class YoloRunner(SessionRunner, BoxSelection):
    """The output is (N, 4 + C, A) raw cells, or (N, K, 6) rows from an NMS-free head or an NMS in the graph."""

    nms_iou = NMS_IOU

    def __init__(self, session: Any, path: Path, options: ModelOptions) -> None:
        super().__init__(session)
        self._path, self._metadata = path, _read_metadata(metadata_of(session), path)
        names, taken = self._metadata.names, session.get_inputs()
        self.name_classes([str(names.get(index, index)) for index in range(len(names))], has_background=False)
        if len(taken) != 1 or len(taken[0].shape) != 4 or taken[0].type not in INPUT_TYPES:
            raise InputError(f"{path} does not take one batch of float images, as a YOLO does. {EXPORT_AGAIN}")
        self._input = taken[0]
        batch, channels, height, width = (axis if isinstance(axis, int) else None for axis in self._input.shape)
        require_rgb(channels or 3, path)
        self._batch, self._fixed = batch or 1, (height, width) if height and width else None
        self._sides = input_sides(options, self._metadata.imgsz, self._metadata.stride)
        ModelSpec("yolo", self.classes, *self._sides)  # checks the sizes
        if self._fixed and (options.min_size or options.max_size) and max(self._sides) != max(self._fixed):
            log.warning("%s takes only %d×%d, so --min-size and --max-size do not apply to it.", path, width, height)

    def infer(self, frame: Tensor) -> Detections:
        size = fitted(size_of(frame), self._fixed or turned_like(size_of(frame), *self._sides))
        padded = self._fixed or in_whole_strides(size, self._metadata.stride)
        image, corner = centred(resize(frame, size)[None] / 255, padded)
        images = image.to(INPUT_TYPES[self._input.type]).expand(self._batch, -1, -1, -1).contiguous()
        output = self._session.run(None, {self._input.name: images.numpy()})[0]
        found = self._decoded(torch.from_numpy(output)[:1].float(), padded)
        boxes = clip_boxes(found.boxes - found.boxes.new_tensor(corner * 2), size)
        return Detections(rescale_boxes(boxes, size, size_of(frame)), found.scores, found.labels)

    def _decoded(self, output: Tensor, size: Size) -> Detections:
        count = len(self._metadata.names)
        if output.dim() == 3 and output.shape[2] == ROW:  # no input has so few cells
            rows = output[0, output[0, :, 4].argsort(descending=True, stable=True)[:USUAL_DETECTIONS]]
            found = Detections(rows[:, :4], rows[:, 4], rows[:, 5].long() + 1).above(FAINTEST_SCORE)
            if ((found.labels > 0) & (found.labels <= count)).all():
                return found
        elif output.dim() == 3 and output.shape[1] == 4 + count:
            cells = output.transpose(1, 2)
            return self.select(box_convert(cells[..., :4], "cxcywh", "xyxy"), cells[..., 4:], size)[0]
        raise InputError(
            f"{self._path} gives an output of shape {list(output.shape[1:])} for each image, "
            f"which does not fit a YOLO with its {count} class names. {EXPORT_AGAIN}"
        )


def _read_metadata(written: dict[str, str], path: Path) -> Metadata:
    # Its RT-DETR has the task `detect`, but another input and other boxes. Older files name it only in passing.
    is_detr = re.search(r"(?i)rt-?detr", written.get("head") or written.get("description", "").split(" model")[0])
    require_detect_task("RTDETR" if is_detr else written["task"], path)
    try:
        return Metadata.model_validate(written)
    except (ValueError, SyntaxError, TypeError, RecursionError) as error:
        raise InputError(
            f"The class names or the size in the metadata of {path} are damaged. {EXPORT_AGAIN}"
        ) from error
