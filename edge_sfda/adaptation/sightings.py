"""What models see in a few frames, for the reports of runs that have no gate."""

from collections.abc import Iterator
from pathlib import Path

from edge_sfda.adaptation.workbench import Workbench
from edge_sfda.data.frames import Frames
from edge_sfda.detectors.model import Model
from edge_sfda.methods.views import PLAIN, input_images, look
from edge_sfda.runs.comparison import Compared
from edge_sfda.structures import size_of

COUNTED_FRAMES = 24


def sightings(model: Model, frames: Frames, paths: list[Path], bench: Workbench) -> Iterator[Compared]:
    detector = model.detector(bench.device)
    for path, image in input_images(detector, frames, paths):
        [(found, _)] = look(detector, [image], PLAIN, bench.passes)
        yield Compared(path, size_of(image), found, None)


def with_after(before: list[Compared], model: Model, frames: Frames, bench: Workbench) -> Iterator[Compared]:
    by_path = {each.path: each for each in before}
    for each in sightings(model, frames, list(by_path), bench):
        yield Compared(each.path, each.size, by_path[each.path].before, each.before)
