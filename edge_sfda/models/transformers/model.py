"""A folder that transformers' `save_pretrained` wrote, or `hf:OWNER/NAME`."""

import errno
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from edge_sfda.errors import InputError
from edge_sfda.models.class_names import BACKGROUND
from edge_sfda.models.dense import FAINTEST_SCORE
from edge_sfda.models.interface import USUAL_DETECTIONS
from edge_sfda.models.model import ModuleModel, Predictor
from edge_sfda.models.spec import ModelOptions, ModelSpec
from edge_sfda.models.transformers import hub
from edge_sfda.models.transformers.detector import DetrDetector
from edge_sfda.models.transformers.layers import renew_class_layers
from edge_sfda.models.transformers.library import quietly
from edge_sfda.models.transformers.loading import CONFIG, PICKLED_WEIGHTS, PROCESSORS, WEIGHTS, read_checkpoint
from edge_sfda.models.transformers.preprocessing import read_preprocessing
from edge_sfda.structures import Detections, clip_boxes, rescale_boxes, size_of


@dataclass(frozen=True)
class TransformersModel(ModuleModel):
    suffix = ""

    @property
    def resizes_in_bytes(self) -> bool:  # type: ignore[override]
        return self._detector.architecture.resizes_in_bytes

    @classmethod
    def recognises(cls, source: str) -> bool:
        return source.startswith(hub.PREFIX) or os.path.isfile(Path(source, CONFIG)) or _is_part(Path(source))  # noqa: PTH113

    @classmethod
    def load(cls, source: str, options: ModelOptions) -> ModuleModel:
        if _is_part(path := Path(source)):
            raise InputError(f"{source} is one file of a transformers model. Give its folder: {path.absolute().parent}")
        return super().load(source, options)

    @classmethod
    def read(cls, source: str, options: ModelOptions) -> DetrDetector:
        architecture, network, processor = read_checkpoint(source)
        preprocessing = read_preprocessing(processor, architecture.grid(network.config), options, source)
        spec = ModelSpec(network.config.model_type, _classes(network.config), *sorted(preprocessing.sides))
        return DetrDetector(spec, architecture, network, preprocessing, processor)

    def write(self, path: Path) -> None:
        network: Any = self.for_saving().network
        _name_classes(network.config, self.spec.classes)
        with quietly():
            try:
                network.save_pretrained(path)
            except SafetensorError as error:  # it hides a full disk in its message
                code = re.search(r"os error (\d+)", str(error))
                number = int(code[1]) if code else errno.EIO
                raise OSError(number, os.strerror(number), str(path / WEIGHTS)) from error
            self._detector.processor.save_pretrained(path)
        for file in path.glob("*.safetensors"):  # written through a private draft, so no server could read it
            file.chmod((path / CONFIG).stat().st_mode)

    def stock(self, device: torch.device) -> Predictor:
        network: Any = self.arranged(device).module.network
        processor, preprocessing = self._detector.processor, self._detector.preprocessing

        @torch.no_grad()  # the library caches tensors, and those of inference mode could not be trained with
        def detect(frame: Tensor) -> Detections:
            size = preprocessing.input_size(size_of(frame))
            inputs = processor(frame, input_data_format="channels_first", return_tensors="pt").to(device)
            outputs = network(**inputs, return_dict=True)
            [found] = processor.post_process_object_detection(outputs, FAINTEST_SCORE, [preprocessing.padded or size])
            boxes = rescale_boxes(clip_boxes(found["boxes"], size), size, size_of(frame))
            everything = Detections(boxes, found["scores"], found["labels"] + 1).cpu()
            return everything[everything.scores.argsort(descending=True)[:USUAL_DETECTIONS]]

        return detect

    def with_classes(self, classes: tuple[str, ...]) -> "TransformersModel":
        module = self.for_saving()
        assert isinstance(module, DetrDetector)
        renew_class_layers(module.network, len(classes) - 1, module.architecture.softmax)
        _name_classes(module.network.config, classes)
        return replace(self, spec=replace(self.spec, classes=classes), module=module)

    @property
    def _detector(self) -> DetrDetector:
        assert isinstance(self.module, DetrDetector)
        return self.module


def _is_part(path: Path) -> bool:
    """Whether it is a file of such a folder."""
    try:
        named = path.name in (CONFIG, WEIGHTS, PICKLED_WEIGHTS, *PROCESSORS)
        return named and path.is_file() and b'"model_type"' in path.with_name(CONFIG).read_bytes()
    except OSError:
        return False


def _classes(config: Any) -> tuple[str, ...]:
    names = (str(config.id2label.get(index, index)) for index in range(config.num_labels))
    return (BACKGROUND, *(re.sub(r"^LABEL_(?=\d+$)", "", name) for name in names))  # the library's word for no name


def _name_classes(config: Any, classes: tuple[str, ...]) -> None:
    if classes != _classes(config):
        config.id2label = dict(enumerate(classes[1:]))
        config.label2id = {name: index for index, name in config.id2label.items()}
