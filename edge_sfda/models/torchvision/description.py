"""What a state dict does not say about its model, and where that comes from."""

import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt

from edge_sfda.errors import InputError
from edge_sfda.files import read_json
from edge_sfda.models.spec import NOTES, CommonDescription, ModelOptions, ModelSpec, find_description, require_rising
from edge_sfda.models.torchvision.build import Build, Settings, StatedBuild, StatedSettings
from edge_sfda.models.torchvision.unknown_keys import misleading_keys

log = logging.getLogger(__name__)

DEFAULT_NORM_EPS = 1e-5


@dataclass(frozen=True)
class TorchvisionSpec(ModelSpec):
    norm_eps: float = DEFAULT_NORM_EPS
    build: Build | None = None  # None for a model that is just as its constructor makes it
    settings: Settings = field(default_factory=dict, hash=False)  # only those that differ from the constructor's

    @property
    def first_output(self) -> int:
        """The label that the network's output 0 stands for."""
        return 0 if not self.build or self.build.has_background else 1

    @property
    def first_label(self) -> int:
        return first_label_of(self.arch, self.build)

    def described(self) -> dict[str, Any]:
        build = asdict(self.build) if self.build else {}
        return super().described() | {"norm_eps": self.norm_eps} | build | self.settings


def first_label_of(arch: str, build: Build | None) -> int:
    """Deployed pipelines count an FCOS's classes from a background, whether it has one or not."""
    return 0 if not build or build.has_background or arch.startswith("fcos") else 1


class Description(CommonDescription, StatedBuild, StatedSettings):
    """A `NAME.json` beside `NAME.pth`. Any field may be missing."""

    num_classes: PositiveInt | None = None
    norm_eps: NonNegativeFloat = DEFAULT_NORM_EPS

    @property
    def is_a_record(self) -> bool:
        """Whether it has all the keys that every run's `model.json` has."""
        return {"arch", "classes", "min_size", "max_size", "norm_eps"} <= self.model_fields_set

    def overridden_by(self, options: ModelOptions) -> "Description":
        return self.model_copy(update={key: value for key, value in vars(options).items() if value is not None})


def read_description(weights: Path) -> Description:
    if not (path := find_description(weights)):
        return Description()
    description = read_json(path, Description, "a model description")
    require_rising(description.pixel_range, path)
    if description.model_extra:
        stated = description.model_dump(mode="json", include=set(Description.model_fields))
        if faults := list(misleading_keys(description.model_extra, stated)):
            raise InputError(f'{path}: {". ".join(faults)}. A mere note can go under "{NOTES}".')
        log.warning("%s: ignoring unknown keys: %s.", path, ", ".join(description.model_extra))
    return description
