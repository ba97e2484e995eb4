"""How a customised model was put together, beyond what its architecture's name says."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

ExtraBlocks = Literal["pool", "p6p7", "p6p7-from-body", "none"]  # the last is for no pyramid at all
PerLevel = tuple[tuple[float, ...], ...]
_Numbers = Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]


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
