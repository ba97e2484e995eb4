"""What a state dict does not say about its model, and where that comes from."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, NonNegativeFloat, PositiveInt

from edge_sfda.detectors.build import Build, StatedBuild
from edge_sfda.detectors.settings import Settings, StatedSettings
from edge_sfda.detectors.unknown_keys import NOTES, misleading_keys
from edge_sfda.errors import InputError
from edge_sfda.files import read_json

log = logging.getLogger(__name__)

DEFAULT_NORM_EPS = 1e-5
SMALLEST_INPUT, LARGEST_INPUT = 32, 8192


def _require_rising(pixel_range: tuple[float, float] | None, source: object = "--pixel-range") -> None:
    if pixel_range and not -math.inf < pixel_range[0] < pixel_range[1] < math.inf:
        raise InputError(f"{source}: the pixel range must rise from low to high, and {pixel_range} does not.")


@dataclass(frozen=True)
class ModelSpec:
    """The content of `model.json`."""

    arch: str
    classes: tuple[str, ...]  # background first; a class without a name is called by its index
    min_size: int
    max_size: int
    norm_eps: float = DEFAULT_NORM_EPS
    pixel_range: tuple[float, float] | None = None  # the raw values of a deep frame that become black and white
    build: Build | None = None  # None for a model that is just as its constructor makes it
    settings: Settings = field(default_factory=dict, hash=False)  # only those that differ from the constructor's

    def __post_init__(self) -> None:
        if not SMALLEST_INPUT <= self.min_size <= self.max_size <= LARGEST_INPUT:
            raise InputError(
                f"The input size must satisfy {SMALLEST_INPUT} <= min_size <= max_size <= {LARGEST_INPUT}, "
                f"but min_size is {self.min_size} and max_size is {self.max_size}. "
                "Set --min-size and --max-size."
            )

    @property
    def first_output(self) -> int:
        """The class that the network's output 0 stands for."""
        return 0 if not self.build or self.build.has_background else 1

    def described(self) -> dict[str, Any]:
        fields = asdict(self)
        build, settings = fields.pop("build") or {}, fields.pop("settings")
        return fields | build | settings


@dataclass(frozen=True)
class ModelOptions:
    """What the user says about a model. It wins over the model's `.json` file."""

    arch: str | None = None
    classes: Sequence[str] | None = None  # with or without the background
    min_size: int | None = None
    max_size: int | None = None
    pixel_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        _require_rising(self.pixel_range)


NO_OPTIONS = ModelOptions()


class Description(StatedBuild, StatedSettings):
    """A `NAME.json` beside `NAME.pth`. Any field may be missing."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    arch: str | None = None
    classes: list[str] | None = None
    num_classes: PositiveInt | None = None
    min_size: PositiveInt | None = None
    max_size: PositiveInt | None = None
    norm_eps: NonNegativeFloat = DEFAULT_NORM_EPS
    pixel_range: tuple[float, float] | None = None

    @property
    def is_a_record(self) -> bool:
        """Whether it has all the keys that every run's `model.json` has."""
        return {"arch", "classes", "min_size", "max_size", "norm_eps"} <= self.model_fields_set

    def overridden_by(self, options: ModelOptions) -> "Description":
        return self.model_copy(update={key: value for key, value in vars(options).items() if value is not None})


def read_description(weights: Path) -> Description:
    # A link such as `current.pth` may have its description beside the link or beside the real file.
    for path in (weights.with_suffix(".json"), weights.resolve().with_suffix(".json")):
        if path.exists():
            description = read_json(path, Description, "a model description")
            _require_rising(description.pixel_range, path)
            if description.model_extra:
                stated = description.model_dump(mode="json", include=set(Description.model_fields))
                if faults := list(misleading_keys(description.model_extra, stated)):
                    raise InputError(f'{path}: {". ".join(faults)}. A mere note can go under "{NOTES}".')
                log.warning("%s: ignoring unknown keys: %s.", path, ", ".join(description.model_extra))
            return description
    return Description()
