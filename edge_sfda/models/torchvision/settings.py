"""The arguments of torchvision's constructors that change predictions and leave no trace in the weights."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, field_validator

Settings = dict[str, Any]

USUAL_NORMALISATION = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}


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
