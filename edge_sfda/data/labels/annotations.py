"""Labelled frames, whichever file format they came from."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import clip_boxes_to_image

from edge_sfda.data.frames.collection import read_ahead
from edge_sfda.data.frames.pixel_range import PixelRange
from edge_sfda.data.frames.stills import read_frame
from edge_sfda.data.labels.box_forms import CORNERS, Quad
from edge_sfda.data.labels.class_names import has_names, match_by_name, nameless, numbered
from edge_sfda.errors import InputError
from edge_sfda.structures import Size, size_of

log = logging.getLogger(__name__)


class Box(NamedTuple):
    corners: Quad  # x1, y1, x2, y2 in pixels
    category: int
    crowd: bool = False


@dataclass(frozen=True)
class LabelledFrame:
    path: Path
    size: Size  # what the label file believes
    boxes: Tensor
    categories: Tensor  # the label file's own ids
    crowd: Tensor  # bool; such boxes are neither to be found nor counted as mistakes
    dropped: int

    @staticmethod
    def of(path: Path, size: Size, boxes: Sequence[Box]) -> "LabelledFrame":
        """Boxes are cut to the frame, and those left without an area are dropped."""
        corners = torch.tensor([box.corners for box in boxes], dtype=torch.float32).view(-1, 2, 2).sort(1).values
        clipped = clip_boxes_to_image(corners.flatten(1), size)
        real = (clipped[:, 2:] > clipped[:, :2]).all(1)
        categories = torch.tensor([box.category for box in boxes], dtype=torch.int64)
        crowd = torch.tensor([box.crowd for box in boxes], dtype=torch.bool)
        return LabelledFrame(path, size, clipped[real], categories[real], crowd[real], int((~real).sum()))

    def classes(self, class_of_category: dict[int, int]) -> Tensor:
        """Each box's index in a model's class list, or 0 if the model lacks its category."""
        return self.categories.new_tensor([class_of_category.get(each, 0) for each in self.categories.tolist()])

    def read(self, pixel_range: PixelRange | None) -> Tensor:
        frame = read_frame(self.path, pixel_range)
        if self.size != size_of(frame):
            height, width = size_of(frame)
            raise InputError(
                f"{self.path} is {width}×{height}, but its labels are for {self.size[1]}×{self.size[0]}. "
                "It was resized or rotated after labelling."
            )
        return frame


@dataclass(frozen=True)
class Labels:
    source: Path
    frames: list[LabelledFrame]
    categories: dict[int, str]  # id -> name, or the id again where the labels have no names
    ids_are_given: bool = True  # by the labels, and not made up while reading them
    id_offset: int = 0  # what was added to the files' own class numbers
    box_form: str = CORNERS  # how the files were taken to state a box
    distant_names: Path | None = None  # the file that the names came from, if it may belong to something else

    def __post_init__(self) -> None:
        if all(frame.crowd.all() for frame in self.frames):
            raise InputError(f"{self.source} has no boxes inside its frames, crowds and difficult ones aside.")
        if spoilt := [frame for frame in self.frames if frame.dropped]:
            count = sum(frame.dropped for frame in spoilt)
            log.warning("Ignoring %d boxes that are flat or outside their frame, as on %s.", count, spoilt[0].path)

    def names_for(self, classes: Sequence[str]) -> dict[int, str]:
        """The categories' names, or their numbers if a distant file's names do not suit these boxes and this model."""
        if not self.distant_names:
            return self.categories
        last, known = max(self.used_categories()), len(match_by_name(self.categories, classes))
        ends_alike = last == max(self.categories)
        suits = 2 * known > len(self.categories) or (ends_alike and (known or not has_names(classes)))
        return self.categories if suits else numbered(last)

    def matches_by_number(self, classes: Sequence[str]) -> bool:
        used = self.used_categories()
        names = {category: name for category, name in self.names_for(classes).items() if category or 0 in used}
        # A model that was trained on categories 2 and 5 has the classes "2" and "5".
        return not has_names(classes) or (nameless(names) and not used <= match_by_name(names, classes).keys())

    def class_of_category(self, classes: Sequence[str]) -> dict[int, int]:
        """Match categories to a model's classes by name, or by id where either has no names."""
        names = self.names_for(classes)
        if not self.matches_by_number(classes):
            return match_by_name(names, classes)
        if 0 in self.used_categories() or not self.ids_are_given:
            cause = "uses category id 0, the model's background" if self.ids_are_given else "has only class names"
            if has_names(classes):
                raise InputError(f"{self.source} {cause}, and only numbers for names. Name its classes as the model's.")
            raise InputError(
                f"{self.source} {cause}, and the model has no class names to match. Give them with --classes."
            )
        return {category: category for category in names if 0 < category < len(classes)}

    def content_hash(self) -> str:
        """Of the frames' names and their boxes, wherever the files are."""
        digest = hashlib.sha256(repr(self.categories).encode())
        for frame in self.frames:
            content = frame.path.name, frame.boxes.tolist(), frame.categories.tolist(), frame.crowd.tolist()
            digest.update(repr(content).encode())
        return digest.hexdigest()

    def used_categories(self) -> frozenset[int]:
        return self._used

    @cached_property
    def _used(self) -> frozenset[int]:
        return frozenset(category for frame in self.frames for category in frame.categories.tolist())


def stream_labelled(
    frames: Sequence[LabelledFrame], pixel_range: PixelRange | None
) -> Iterator[tuple[LabelledFrame, Tensor]]:
    return read_ahead(lambda frame: (frame, frame.read(pixel_range)), frames)
