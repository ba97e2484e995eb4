"""What a checkpoint's image processor does to a frame, in a form that can be trained through and traced."""

import copy
import logging
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image
from torch import Tensor

from edge_sfda.errors import InputError
from edge_sfda.models.spec import LARGEST_INPUT, ModelOptions
from edge_sfda.models.transformers.architectures import Grid
from edge_sfda.models.transformers.library import transformers
from edge_sfda.structures import Size

log = logging.getLogger(__name__)

# The keys of a processor's `size`, in the order in which the library looks for them.
EDGES, FIT, STRETCH = ("shortest_edge", "longest_edge"), ("max_height", "max_width"), ("height", "width")
WIDEST = 2  # frames, whose short side a new `min_size` alone should set


@dataclass(frozen=True)
class Preprocessing:
    rule: tuple[str, str]
    sides: Size  # the values of the rule's keys
    padded: Size | None  # a model that was trained so measures its boxes in the padded image
    gains: tuple[float, ...]  # for each channel, from 0..1
    shifts: tuple[float, ...]

    def input_size(self, frame_size: Size) -> Size:
        if self.rule == STRETCH:
            return self.sides
        if self.rule == EDGES:
            height, width = transformers("image_transforms").get_size_with_aspect_ratio(frame_size, *self.sides)
        else:
            scale = min(room / side for room, side in zip(self.sides, frame_size, strict=True))
            height, width = (int(side * scale) for side in frame_size)
        return max(1, height), max(1, width)

    def normalised(self, images: Tensor) -> Tensor:
        if set(self.gains) == {1} and not any(self.shifts):
            return images
        gains, shifts = (images.new_tensor(each).view(3, 1, 1) for each in (self.gains, self.shifts))
        return images * gains + shifts

    def written_into(self, processor: Any) -> Any:
        """A copy of the library's processor, with these sizes."""
        processor, as_size = copy.deepcopy(processor), transformers("image_utils").SizeDict
        processor.do_resize, processor.resample = True, Image.Resampling.BILINEAR
        processor.size = as_size(**dict(zip(self.rule, self.sides, strict=True)))
        processor.pad_size = as_size(*self.padded) if self.padded else None
        return processor


def read_preprocessing(processor: Any, grid: Grid, options: ModelOptions, source: str) -> Preprocessing:
    rule = next((keys for keys in (EDGES, FIT, STRETCH) if _pair(processor.size, keys)), STRETCH)
    sides = _pair(processor.size, rule) if processor.do_resize else None
    padded = _pair(getattr(processor, "pad_size", None), STRETCH) if processor.do_pad else None
    scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, std = ([each] * 3 if isinstance(each, int | float) else each for each in (mean, std))
    if not (len(mean) == len(std) == 3 and all(std)):
        raise InputError(f"{source}: its image processor needs three means and three deviations other than 0.")
    if processor.resample != Image.Resampling.BILINEAR:
        log.warning("%s: its image processor does not resize bilinearly. This job and its result will.", source)
    gains, shifts = tuple(scale / each for each in std), tuple(-m / s for m, s in zip(mean, std, strict=True))
    stored = Preprocessing(rule, sides or (0, 0), padded, gains, shifts)
    chosen = _resized(stored, grid, options) if options.min_size or options.max_size else stored
    if not _suits(chosen, grid):
        example = grid.canvas((max(chosen.sides) or 640,) * 2)[0]
        raise InputError(
            f"{source} cannot run at the size {chosen.sides[0]} by {chosen.sides[1]} ({', '.join(chosen.rule)}). "
            f"It needs {grid.described()}. Give --min-size alone, such as {example}."
            if all(chosen.sides)
            else f"{source}: its image processor sets no input size. Give one with --min-size."
        )
    return chosen


def _pair(size: Any, keys: tuple[str, str]) -> Size | None:
    first, second = ((size or {}).get(key) for key in keys)
    return (first, second) if first and second else None


def _suits(preprocessing: Preprocessing, grid: Grid) -> bool:
    fixed = preprocessing.padded or (preprocessing.sides if preprocessing.rule == STRETCH else None)
    return all(preprocessing.sides) and (grid.canvas(fixed) == fixed if fixed else grid.step == 1)


def _resized(stored: Preprocessing, grid: Grid, options: ModelOptions) -> Preprocessing:
    was_short, was_long = sorted(stored.sides)
    if (options.min_size, options.max_size) == (was_short, was_long) and _suits(stored, grid):
        return stored
    given = [side for side in (options.min_size, options.max_size) if side]
    if given != sorted(given):
        raise InputError(f"--min-size {given[0]} is above --max-size {given[1]}.")
    short, long = (side + -side % grid.step for side in (given[0], given[-1]))
    rule = stored.rule if stored.padded or grid.step == 1 else STRETCH
    if rule != EDGES:
        sides = (long, short) if stored.sides[0] > stored.sides[1] else (short, long)
        return replace(stored, rule=rule, sides=sides, padded=sides if stored.padded and rule == FIT else None)
    if not options.max_size:
        long = was_long if short == was_short else min(max(was_long, WIDEST * short), LARGEST_INPUT)
    elif not options.min_size:
        short = min(was_short or long, long)
    return replace(stored, sides=(short, long), padded=(long, long) if stored.padded else None)
