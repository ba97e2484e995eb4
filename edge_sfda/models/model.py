"""A model as users store it. Each family is a subclass, which an entry point names."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from edge_sfda.data.augment.geometry import resize
from edge_sfda.errors import DivergedError, InputError
from edge_sfda.files import replacing, write_json
from edge_sfda.models.class_names import renamed_classes
from edge_sfda.models.interface import Detector, Weights, with_tensors
from edge_sfda.models.spec import NOTES, ModelOptions, ModelSpec, find_description, read_common_description
from edge_sfda.structures import Detections, rescale_boxes, size_of

Predictor = Callable[[Tensor], Detections]
"""From a frame on the CPU to detections on the CPU."""


@dataclass(frozen=True)
class Model(ABC):
    """A value: no method but `release` changes it. Most families should subclass `ModuleModel`."""

    suffix: ClassVar[str]  # of a run's `model` file; empty for a folder
    resizes_in_bytes: ClassVar[bool] = False  # its library rounds a resized frame, so an export cannot match as closely

    spec: ModelSpec

    @classmethod
    @abstractmethod
    def recognises(cls, source: str) -> bool:
        """Whether `--model` is this family's to load or to refuse. It must be quick, and import no library."""

    @classmethod
    @abstractmethod
    def load(cls, source: str, options: ModelOptions) -> "Model": ...

    @abstractmethod
    def write(self, path: Path) -> None:
        """In the library's own format. `path` exists, as an empty file or folder."""

    @abstractmethod
    def detector(self, device: torch.device, live_norms: bool = False) -> Detector:
        """It shares the tensors that are already in its place and layout, and none needs a gradient."""

    @abstractmethod
    def tensors(self) -> Weights:
        """All that it has learnt, under the names that its detectors give."""

    @abstractmethod
    def changed(self, tensors: Weights) -> "Model": ...

    @abstractmethod
    def arranged(self, device: torch.device, compact: bool = False) -> "Model":
        """The model in the place and layout that its detectors use, so that they all share one set of tensors.

        Ask for `compact` only if the heads will stay frozen: a family may then round them.
        """

    @abstractmethod
    def release(self) -> None:
        """Let go of the weights, which only `changed` can give back."""

    def stock(self, device: torch.device) -> Predictor:
        """The library's own inference: the reference for everything of ours."""
        detector = self.detector(device)

        def detect(frame: Tensor) -> Detections:
            size = detector.input_size(size_of(frame))
            [(found, _)] = detector.observe([resize(frame.to(device) / 255, size, detector.antialias)])
            return replace(found, boxes=rescale_boxes(found.boxes, size, size_of(frame))).cpu()

        return detect

    def with_classes(self, classes: tuple[str, ...]) -> "Model":
        """The same model, with untrained layers wherever the class count sets the shape."""
        raise InputError(f"The labels have classes that this {self.spec.arch} lacks, and its family cannot add any.")

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def with_spec(self, **changes: Any) -> "Model":
        return replace(self, spec=replace(self.spec, **changes))

    def moved_toward(self, other: "Model", share: float) -> "Model":
        theirs = other.tensors()
        return self.changed(
            {
                key: own.lerp(theirs[key], share)
                for key, own in self.tensors().items()
                if own.is_floating_point() and not own.is_set_to(theirs[key])
            }
        )

    def save(self, path: Path) -> None:
        if key := first_non_finite(self.tensors()):
            raise DivergedError(f"Training left non-finite values in {key}, so no model was saved.")
        write_json(path.with_suffix(".json"), self.spec.described())
        with replacing(path, folder=not self.suffix) as draft:
            self.write(draft)


@dataclass(frozen=True)
class ModuleModel(Model):
    """A model that is a `Detector` around its library's module. A family adds `recognises`, `read` and `write`."""

    module: Detector  # in float32, and never prepared or run

    @classmethod
    @abstractmethod
    def read(cls, source: str, options: ModelOptions) -> Detector:
        """On the CPU, with its `spec`. Of the options, only the sizes are the family's to apply."""

    @classmethod
    def load(cls, source: str, options: ModelOptions) -> "ModuleModel":
        described = read_common_description(Path(source))
        if unread := [key for key in described.model_extra or () if key != NOTES]:
            raise InputError(
                f"{find_description(Path(source))}: {', '.join(unread)} would not be read for such a model. It may set "
                f'{", ".join(type(described).model_fields)}. A mere note can go under "{NOTES}".'
            )
        if options.min_size or options.max_size:  # one size can imply the other
            described = described.model_copy(update={"min_size": None, "max_size": None})
        options = options.over(described.as_options())
        module = cls.read(source, options).float().eval().requires_grad_(False)
        if options.arch not in (None, module.spec.arch):
            raise InputError(f"{source} is a {module.spec.arch}, not a {options.arch}. It needs no --arch.")
        if key := first_non_finite(module.state_dict()):
            raise InputError(f"{source} is damaged: {key} holds NaN or infinity.")
        classes = renamed_classes(options.classes, module.spec.classes, source)
        return cls(replace(module.spec, classes=classes, pixel_range=options.pixel_range), module)

    def detector(self, device: torch.device, live_norms: bool = False) -> Detector:
        detector = self.arranged(device).module
        detector.spec = self.spec
        detector.prepare(live_norms)
        return detector

    def tensors(self) -> Weights:
        return self.module.state_dict()

    def changed(self, tensors: Weights) -> "ModuleModel":
        return replace(self, module=with_tensors(self.module, tensors.get))

    def arranged(self, device: torch.device, compact: bool = False) -> "ModuleModel":
        def placed(_: str, tensor: Tensor) -> Tensor:
            layout = torch.channels_last if tensor.dim() == 4 else torch.contiguous_format
            return tensor.to(device).contiguous(memory_format=layout)

        return replace(self, module=with_tensors(self.module, placed).to(device))

    def release(self) -> None:
        for parameter in self.module.parameters():
            parameter.data = parameter.new_empty(0)

    def for_saving(self) -> Detector:
        """A copy on the CPU with plain tensors, which `write` may change."""
        return with_tensors(self.module, lambda _, tensor: tensor.cpu().contiguous()).cpu()


def first_non_finite(weights: Weights) -> str | None:
    # The extremes show any NaN or infinity, without the tensor-sized temporaries of isfinite.
    floats = ((key, tensor) for key, tensor in weights.items() if tensor.is_floating_point() and tensor.numel())
    return next((key for key, tensor in floats if not (tensor.amin().isfinite() and tensor.amax().isfinite())), None)
