"""A `.pt` file of Ultralytics: a pickled module, loaded through an allow-list."""

import math
import pickle
import re
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from edge_sfda.errors import InputError
from edge_sfda.files import write_tensors
from edge_sfda.models.checkpoints.foreign import SNIFFED_BYTES
from edge_sfda.models.class_names import BACKGROUND
from edge_sfda.models.dense import FAINTEST_SCORE
from edge_sfda.models.interface import USUAL_DETECTIONS
from edge_sfda.models.model import ModuleModel, Predictor
from edge_sfda.models.spec import ModelOptions, ModelSpec
from edge_sfda.models.ultralytics.detector import NMS_IOU, YoloDetector
from edge_sfda.models.ultralytics.kinds import require_detect_task, require_rgb
from edge_sfda.models.ultralytics.letterbox import input_sides
from edge_sfda.models.ultralytics.library import ultralytics, undisturbed
from edge_sfda.structures import Detections, size_of

USUAL_SIZE = 640
PRIOR = 0.001  # the score with which a new class begins


@dataclass(frozen=True)
class UltralyticsModel(ModuleModel):
    suffix = ".pt"
    resizes_in_bytes = True

    @classmethod
    def recognises(cls, source: str) -> bool:
        try:
            with zipfile.ZipFile(source) as archive:
                names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
                start = archive.open(names[0]).read(SNIFFED_BYTES) if names else b""
                is_script = any(name.endswith("/constants.pkl") for name in archive.namelist())
        except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
            return False
        return not is_script and re.search(rb"ultralytics\.(nn|models)\.", start) is not None

    @classmethod
    def read(cls, source: str, options: ModelOptions) -> YoloDetector:
        checkpoint = _unpickled(source)
        network: Any = checkpoint.get("ema") or checkpoint.get("model")
        _require_detector(network, checkpoint, source)
        vars(network).pop("criterion", None)
        trained_with = checkpoint.get("train_args") or getattr(network, "args", {})
        trained_with = dict(trained_with)
        count, names = network.model[-1].nc, getattr(network, "names", {})
        names = dict(enumerate(names)) if isinstance(names, list | tuple) else {int(k): v for k, v in names.items()}
        classes = (BACKGROUND, *(str(names.get(index, index)) for index in range(count)))
        sides = input_sides(options, trained_with.get("imgsz") or USUAL_SIZE, int(network.stride.max()))
        return YoloDetector(ModelSpec("yolo", classes, *sides), network, trained_with)

    def write(self, path: Path) -> None:
        network, trained_with = self._as_stored()
        write_tensors(path, {"model": network, "train_args": trained_with})

    def stock(self, device: torch.device) -> Predictor:
        """The steps of `YOLO.predict`, which would also set threads, fuse the model in place and report its use."""
        network, _ = self._as_stored()
        with undisturbed():
            network.end2end = network.model[-1].cv2 is None
            network = network.fuse(verbose=False).to(device)
        letterbox, suppress = ultralytics("data.augment").LetterBox, ultralytics("utils.nms").non_max_suppression
        scale_boxes, stride = ultralytics("utils.ops").scale_boxes, int(network.stride.max())

        @torch.inference_mode()
        def detect(frame: Tensor) -> Detections:
            fit = letterbox(self._detector.canvas(size_of(frame)), auto=True, stride=stride)
            image = torch.from_numpy(fit(image=frame.permute(1, 2, 0).contiguous().numpy())).to(device)
            raw = network(image.permute(2, 0, 1)[None].contiguous() / 255)
            [rows] = suppress(raw, FAINTEST_SCORE, NMS_IOU, max_det=USUAL_DETECTIONS, end2end=network.end2end)
            boxes = scale_boxes(image.shape[:2], rows[:, :4], size_of(frame))
            return Detections(boxes, rows[:, 4], rows[:, 5].long() + 1).cpu()

        return detect

    def with_classes(self, classes: tuple[str, ...]) -> "UltralyticsModel":
        module, count = self.for_saving(), len(classes) - 1
        assert isinstance(module, YoloDetector)
        head = module.head
        for branch in (*(head.cv3 or ()), *(getattr(head, "one2one_cv3", None) or ())):
            branch[-1] = nn.Conv2d(branch[-1].in_channels, count, 1).requires_grad_(False)
            branch[-1].bias.fill_(math.log(PRIOR))
        head.no += count - head.nc
        head.nc = module.network.nc = module.network.yaml["nc"] = count
        return replace(self, spec=replace(self.spec, classes=classes), module=module)

    @property
    def _detector(self) -> YoloDetector:
        assert isinstance(self.module, YoloDetector)
        return self.module

    def _as_stored(self) -> tuple[Any, dict[str, Any]]:
        spec, network = self.spec, self.for_saving().network
        size = spec.max_size if spec.min_size == spec.max_size else [spec.min_size, spec.max_size]
        network.names = dict(enumerate(spec.classes[1:]))  # type: ignore[union-attr]
        return network, self._detector.trained_with | {"imgsz": size}


def _unpickled(source: str) -> dict[str, Any]:
    tasks = ultralytics("nn.tasks")
    with undisturbed(), TemporaryDirectory() as scratch:
        # The library insists on this suffix, strips quotes from a name, and looks online for one that it cannot find.
        (link := Path(scratch, "weights.pt")).symlink_to(Path(source).absolute())
        try:
            return tasks.torch_safe_load(str(link), safe_only=True)[0]
        except MemoryError:
            raise
        except Exception as error:  # a damaged file can make the reader raise nearly anything
            if isinstance(error.__cause__, pickle.UnpicklingError):
                named = re.search(r"GLOBAL (\S+)", str(error.__cause__))
                raise InputError(
                    f"{source} holds objects that are not Ultralytics' own layers{f' ({named[1]})' if named else ''}, "
                    "and loading those could run code. Save it again with `YOLO(...).save(...)`, from stock layers."
                ) from error
            raise InputError(f"Cannot read {source} as an Ultralytics checkpoint: it is damaged ({error}).") from error


def _require_detector(network: Any, checkpoint: dict[str, Any], source: str) -> None:
    layers = getattr(network, "model", None)
    if not isinstance(layers, nn.Sequential):
        raise InputError(f"{source} holds no Ultralytics model. Give the best.pt or last.pt that training wrote.")
    require_detect_task(type(layers[-1]).__name__, source)
    if checkpoint.get("modelopt"):
        raise InputError(f"{source} was trained for int8. Give the float checkpoint that it started from.")
    require_rgb(next(each for each in network.modules() if isinstance(each, nn.Conv2d)).in_channels, source)
