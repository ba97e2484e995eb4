"""Labelled frames, whichever file format they came from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from edge_sfda.data.frames import read_ahead, read_frame
from edge_sfda.errors import InputError
from edge_sfda.structures import Size, size_of


@dataclass(frozen=True)
class LabelledFrame:
    path: Path
    size: Size | None  # what the label file believes
    boxes: Tensor
    categories: Tensor  # the label file's own ids
    crowd: Tensor  # bool; such boxes are neither to be found nor counted as mistakes

    def classes(self, class_of_category: dict[int, int]) -> Tensor:
        """Each box's index in a model's class list, or 0 if the model lacks its category."""
        return self.categories.new_tensor([class_of_category.get(each, 0) for each in self.categories.tolist()])

    def read(self) -> Tensor:
        frame = read_frame(self.path)
        if self.size not in (None, size_of(frame)):
            (height, width), said = size_of(frame), self.size or (0, 0)
            raise InputError(
                f"{self.path} is {width}×{height}, but its labels are for {said[1]}×{said[0]}. "
                "It was resized or rotated after labelling."
            )
        return frame


@dataclass(frozen=True)
class Labels:
    source: Path
    frames: list[LabelledFrame]
    categories: dict[int, str]  # id -> name

    def class_of_category(self, classes: Sequence[str]) -> dict[int, int]:
        """Match categories to a model's classes by name, or by id where the model has no names."""
        if all(name == str(index) for index, name in enumerate(classes) if index):
            if 0 in self.used_categories():
                raise InputError(
                    f"{self.source} uses category id 0, which is the model's background, and the model has no "
                    "class names to match instead. Give them with --classes."
                )
            return {category: category for category in self.categories if 0 < category < len(classes)}
        index_of = {_plain(name): index for index, name in enumerate(classes) if index}
        return {
            category: index_of[_plain(name)] for category, name in self.categories.items() if _plain(name) in index_of
        }

    def used_categories(self) -> set[int]:
        return {category for frame in self.frames for category in frame.categories.tolist()}


def stream_labelled(frames: Sequence[LabelledFrame]) -> Iterator[tuple[LabelledFrame, Tensor]]:
    return read_ahead(lambda frame: (frame, frame.read()), frames)


def _plain(name: str) -> str:
    return name.strip().casefold()
