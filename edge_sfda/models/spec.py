"""What every family says about a model, and what users may say instead."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import Tensor

from edge_sfda.errors import InputError
from edge_sfda.files import read_json

SMALLEST_INPUT, LARGEST_INPUT = 32, 8192
NOTES = "notes"  # anything may stand under this key of a description


def require_rising(pixel_range: tuple[float, float] | None, source: object = "--pixel-range") -> None:
    if pixel_range and not -math.inf < pixel_range[0] < pixel_range[1] < math.inf:
        raise InputError(f"{source}: the pixel range must rise from low to high, and {pixel_range} does not.")


@dataclass(frozen=True)
class ScoreScale:
    """A linear map of logits, from a model's own scores to the confidence that recipes and the gate are set in."""

    slope: float = 1.0
    shift: float = 0.0

    def __call__(self, scores: Tensor) -> Tensor:
        return scores if self == ScoreScale() else (scores.logit() * self.slope + self.shift).sigmoid()


@dataclass(frozen=True)
class ModelSpec:
    """The content of `model.json`."""

    arch: str
    classes: tuple[str, ...]  # by label, so the first stands for no object; a class without a name has its id
    min_size: int
    max_size: int
    _: KW_ONLY
    pixel_range: tuple[float, float] | None = None  # the raw values of a deep frame that become black and white

    def __post_init__(self) -> None:
        if not SMALLEST_INPUT <= self.min_size <= self.max_size <= LARGEST_INPUT:
            raise InputError(
                f"The input size must satisfy {SMALLEST_INPUT} <= min_size <= max_size <= {LARGEST_INPUT}, "
                f"but min_size is {self.min_size} and max_size is {self.max_size}. "
                "Set --min-size and --max-size."
            )

    @property
    def first_label(self) -> int:
        """The label that users know as class 0. It is 0 only where their own class list begins with a background."""
        return 1

    def described(self) -> dict[str, Any]:
        return {
            "arch": self.arch,
            "classes": self.classes[self.first_label :],
            "min_size": self.min_size,
            "max_size": self.max_size,
            "pixel_range": self.pixel_range,
        }


@dataclass(frozen=True)
class ModelOptions:
    """What the user says about a model. It wins over the model's `.json` file."""

    arch: str | None = None
    classes: Sequence[str] | None = None  # with or without the background, if the model has one
    min_size: int | None = None
    max_size: int | None = None
    pixel_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        require_rising(self.pixel_range)

    def over(self, other: "ModelOptions") -> "ModelOptions":
        return ModelOptions(**vars(other) | {key: value for key, value in vars(self).items() if value is not None})


NO_OPTIONS = ModelOptions()


class CommonDescription(BaseModel):
    """The keys that a `NAME.json` may have in every family. Any may be missing."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    arch: str | None = None
    classes: list[str] | None = None
    min_size: PositiveInt | None = None
    max_size: PositiveInt | None = None
    pixel_range: tuple[float, float] | None = None

    def as_options(self) -> ModelOptions:
        return ModelOptions(self.arch, self.classes, self.min_size, self.max_size, self.pixel_range)


def find_description(model: Path) -> Path | None:
    """A link such as `current.pth` may have its description beside the link or beside the real file."""
    places = (each for each in (model, model.resolve()) if each.name)
    paths = (each.with_name(f"{each.name if each.is_dir() else each.stem}.json") for each in places)
    return next((path for path in paths if path.exists()), None)


def read_common_description(model: Path) -> CommonDescription:
    if not (path := find_description(model)):
        return CommonDescription()
    description = read_json(path, CommonDescription, "a model description")
    require_rising(description.pixel_range, path)
    return description
