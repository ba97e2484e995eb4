"""What a description may say beyond an architecture's name: how it was put together, and its settings."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PositiveFloat, PositiveInt, field_validator

ExtraBlocks = Literal["pool", "p6p7", "p6p7-from-body", "none"]  # the last is for no pyramid at all
PerLevel = tuple[tuple[float, ...], ...]
_Numbers = Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]
Settings = dict[str, Any]

USUAL_NORMALISATION = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}


@dataclass(frozen=True)
class Build:
    """The names are those of torchvision's arguments."""

    returned_layers: tuple[int, ...]
    extra_blocks: ExtraBlocks
    fpn_channels: int
    anchor_sizes: PerLevel
    aspect_ratios: PerLevel
    featmap_names: tuple[str, ...] = ()  # that regions are pooled from
    rpn_score_thresh: float = 0.0
    has_background: bool = True  # among the outputs. The class list always begins with one.

    @property
    def strides(self) -> list[int]:
        """Of each feature map, finest first."""
        returned = [min(32, 2 ** (layer + 1)) for layer in self.returned_layers]
        extra = {"none": (), "pool": (2,)}.get(self.extra_blocks, (2, 4))
        return [*returned, *(factor * returned[-1] for factor in extra)]


class StatedBuild(BaseModel):
    """What a description says of it."""

    returned_layers: Annotated[tuple[Annotated[int, Field(ge=0, le=5)], ...], Field(min_length=1)] | None = None
    extra_blocks: ExtraBlocks | None = None
    fpn_channels: Annotated[PositiveInt, Field(le=2048)] | None = None
    anchor_sizes: tuple[_Numbers, ...] | _Numbers | None = None
    aspect_ratios: tuple[_Numbers, ...] | _Numbers | None = None
    featmap_names: tuple[str, ...] | None = None
    rpn_score_thresh: Annotated[float, Field(ge=0, lt=1)] | None = None
    has_background: bool | None = None


def _for_each_channel(value: object) -> object:
    values = value if isinstance(value, list | tuple) else [value]
    return values * 3 if len(values) == 1 else values


_Deviation = Annotated[float, Field(gt=0)]
_Threshold = Annotated[float, Field(ge=0, lt=1)]
_Count = Annotated[int, Field(ge=1, le=100_000)]


class StatedSettings(BaseModel):
    """Those of all families."""

    image_mean: Annotated[tuple[float, float, float], BeforeValidator(_for_each_channel)] | None = None
    image_std: Annotated[tuple[_Deviation, _Deviation, _Deviation], BeforeValidator(_for_each_channel)] | None = None

    box_score_thresh: _Threshold | None = None
    box_nms_thresh: _Threshold | None = None
    box_detections_per_img: _Count | None = None
    rpn_pre_nms_top_n_test: _Count | None = None
    rpn_post_nms_top_n_test: _Count | None = None
    rpn_nms_thresh: Annotated[float, Field(ge=0, le=1)] | None = None

    score_thresh: _Threshold | None = None
    nms_thresh: _Threshold | None = None
    detections_per_img: _Count | None = None
    topk_candidates: _Count | None = None

    reduced_tail: bool | None = None  # SSDlite's, and the one that the weights do show

    @field_validator(*USUAL_NORMALISATION)
    @classmethod
    def _not_for_bytes(cls, values: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if values and max(values) > 10:
            raise ValueError("the model is given pixels from 0 to 1, so divide the mean and the deviation by 255")
        return values
