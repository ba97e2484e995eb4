"""Recognising which format `--labels` is in, and which label file belongs to which frame."""

import logging
import os
from collections import Counter, defaultdict
from pathlib import Path

from edge_sfda.data.coco import read_coco
from edge_sfda.data.frames import Frames
from edge_sfda.data.labels import Labels
from edge_sfda.data.scanning import walk
from edge_sfda.data.voc import read_voc
from edge_sfda.data.yolo import read_yolo
from edge_sfda.errors import InputError

log = logging.getLogger(__name__)

LARGEST_COCO_FILE, LARGEST_FRAME_FILE = 1_000_000_000, 10_000_000
VOC, YOLO = ".xml", ".txt"


def read_labels(source: Path, images: Path) -> Labels:
    """`source` is a COCO file, a folder of VOC or YOLO files, or a YOLO data set's YAML file."""
    if not images.is_dir():
        raise InputError(f"The frame folder {images} {'is a file' if images.exists() else 'does not exist'}.")
    if not source.exists():
        raise InputError(f"The labels {source} do not exist.")
    suffix = source.suffix.lower()
    if source.is_file() and suffix in (".yaml", ".yml"):
        folder = _yolo_folder(images)
        files = _matched(Frames(images), [file for file in walk(folder) if file.suffix.lower() == YOLO], folder)
        return read_yolo(folder, _checked(files, folder), _within(LARGEST_FRAME_FILE, source))
    if source.is_file() and suffix in (VOC, YOLO):
        raise InputError(f"{source} labels only one frame. Give --labels the folder that holds such files.")
    if not source.is_dir():
        return read_coco(_within(LARGEST_COCO_FILE, source), images)

    by_suffix, frames = defaultdict(list), Frames(images)
    for file in walk(source):
        by_suffix[file.suffix.lower()].append(file)
    found = {kind: files for kind in (VOC, YOLO) if any((files := _matched(frames, by_suffix[kind], source)).values())}
    if len(found) > 1:
        raise InputError(f"{source} holds both VOC (.xml) and YOLO (.txt) labels. Give a folder with only one kind.")
    if not found and len(by_suffix[".json"]) == 1:
        return read_labels(by_suffix[".json"][0], images)
    if not found:
        raise InputError(
            f"No .xml or .txt file in {source} is named after a frame in {images}, such as {frames.paths[0]}."
        )
    kind, files = found.popitem()
    return (read_voc if kind == VOC else read_yolo)(source, _checked(files, source))


def _matched(frames: Frames, files: list[Path], folder: Path) -> dict[Path, Path | None]:
    """By the same path without its extension, or else by the bare name where only one frame and one file have it."""
    by_place = {file.relative_to(folder).with_suffix(""): file for file in files}
    by_stem, frames_by_stem = defaultdict(list), Counter(frame.stem for frame in frames.paths)
    for file in files:
        by_stem[file.stem].append(file)
    matched = {frame: by_place.get(Path(frames.name(frame)).with_suffix("")) for frame in frames.paths}
    taken = set(matched.values())
    for frame in [frame for frame, file in matched.items() if not file]:
        if free := [file for file in by_stem[frame.stem] if file not in taken]:
            if len(free) > 1 or frames_by_stem[frame.stem] > 1:
                raise InputError(f"Cannot tell whether {free[0]} labels {frame}. Give both folders the same layout.")
            matched[frame] = free[0]
    return matched


def _checked(files: dict[Path, Path | None], source: Path) -> dict[Path, Path | None]:
    present = Counter(_within(LARGEST_FRAME_FILE, file) for file in files.values() if file)
    if shared := [file for file, frames in present.items() if frames > 1]:
        raise InputError(f"{shared[0]} could label several frames, which differ only in their extension.")
    if bare := [frame for frame, file in files.items() if not file]:
        log.warning("%d frames, such as %s, have no file in %s and count as empty.", len(bare), bare[0], source)
    return files


def _yolo_folder(images: Path) -> Path:
    """YOLO keeps labels where the frames are, with `labels` in place of the last `images`."""
    before, found, after = f"{images.absolute()}{os.sep}".rpartition(f"{os.sep}images{os.sep}")
    return Path(before or os.sep, "labels", after) if found else images


def _within(limit: int, file: Path) -> Path:
    if file.stat().st_size > limit:
        raise InputError(f"{file} is larger than the {limit // 10**6} MB that such a label file may be.")
    return file
