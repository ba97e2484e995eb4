"""Recognising which format `--labels` is in, and which of its files to read."""

import logging
from collections import Counter, defaultdict
from pathlib import Path

from edge_sfda.data.frames.collection import Frames, file_of
from edge_sfda.data.frames.scanning import walk
from edge_sfda.data.labels.annotations import Labels
from edge_sfda.data.labels.coco import read_coco
from edge_sfda.data.labels.other_formats import refuse_other_format
from edge_sfda.data.labels.pairing import pair_by_name
from edge_sfda.data.labels.voc import read_voc
from edge_sfda.data.labels.yolo import read_yolo
from edge_sfda.data.labels.yolo_data_set import DESCRIPTIONS, NOTES, labels_beside
from edge_sfda.errors import InputError

log = logging.getLogger(__name__)

LARGEST_COCO_FILE, LARGEST_FRAME_FILE = 1_000_000_000, 10_000_000
COCO, VOC, YOLO = ".json", ".xml", ".txt"
FILES_LOOKED_AT = 20


def read_labels(source: Path, images: Path) -> Labels:
    """`source` is a COCO file, a folder of COCO, VOC or YOLO files, or a YOLO data set's description."""
    if not images.is_dir():
        raise InputError(f"The frame folder {images} {'is a file' if images.exists() else 'does not exist'}.")
    if not source.exists():
        raise InputError(f"The labels {source} do not exist.")
    if source.is_dir():
        return _read_folder(source, images)
    if source.suffix.lower() in DESCRIPTIONS:
        return _read_described(_within(LARGEST_FRAME_FILE, source), images)
    if source.suffix.lower() in (VOC, YOLO, ".names", ".labels") or source.name == NOTES:
        refuse_other_format(source)
        raise InputError(f"{source} is only one file of a set. Give --labels the folder with each frame's labels.")
    return read_coco(_within(LARGEST_COCO_FILE, source), images)


def _read_described(description: Path, images: Path) -> Labels:
    frames = _stills(images)
    for folder in (labels_beside(images), images, description.parent):
        if any((files := _matched(frames, images, _by_suffix(folder)[YOLO], folder)).values()):
            return read_yolo(folder, images, _checked(files, folder), description)
    raise InputError(
        f"No .txt file in {labels_beside(images)} or beside {description} is named after a frame, such as {frames[0]}."
    )


def _read_folder(source: Path, images: Path) -> Labels:
    by_suffix, frames = _by_suffix(source), _stills(images)
    matches = {kind: _matched(frames, images, by_suffix[kind], source) for kind in (VOC, YOLO)}
    found = [kind for kind, files in matches.items() if any(files.values())]
    if len(found) > 1:
        raise InputError(f"{source} holds both VOC (.xml) and YOLO (.txt) labels. Give a folder with only one kind.")
    if found:
        files = _checked(matches[found[0]], source)
        return read_voc(source, files) if found == [VOC] else read_yolo(source, images, files)

    coco = [file for file in by_suffix[COCO] if file.name != NOTES]
    # Roboflow keeps each split's file with its frames, and CVAT names it after their folder.
    here = images.resolve()
    own = [file for file in coco if file.parent.resolve() == here or file.stem == f"instances_{here.name}"]
    if len(chosen := own or coco) == 1:
        return read_labels(chosen[0], images)
    for suffix in sorted(by_suffix, key=lambda suffix: suffix not in (COCO, VOC, YOLO)):
        for file in by_suffix[suffix][:FILES_LOOKED_AT]:
            refuse_other_format(file)
    fix = f" For COCO, give --labels one of its {len(coco)} JSON files, such as {chosen[0]}." if coco else ""
    raise InputError(f"No .xml or .txt file in {source} is named after a frame in {images}, such as {frames[0]}.{fix}")


def _by_suffix(folder: Path) -> dict[str, list[Path]]:
    files = defaultdict(list)
    for file in sorted(walk(folder)):
        files[file.suffix.lower()].append(file)
    return files


def _stills(images: Path) -> list[Path]:
    """Sorted here, because a stopped run knows its labels by a hash that depends on their order."""
    frames = Frames(images).paths
    stills = sorted((frame for frame in frames if file_of(frame) == frame), key=lambda frame: frame.parts)
    if not stills:
        raise InputError(f"{images} has only video. Labels need their frames as image files, so export those too.")
    if videos := sorted({file_of(frame) for frame in frames} - set(stills)):
        log.warning("Leaving out %d videos, such as %s: labels are only for image files.", len(videos), videos[0])
    return stills


def _matched(frames: list[Path], images: Path, files: list[Path], folder: Path) -> dict[Path, Path | None]:
    """By the same path without its extension, or else by name."""
    by_place = {file.relative_to(folder).with_suffix(""): file for file in files}
    places = {frame.absolute(): frame.relative_to(images).with_suffix("") for frame in frames}
    paired = pair_by_name(list(places), files, {frame: by_place[at] for frame, at in places.items() if at in by_place})
    return {frame: paired.get(frame.absolute()) for frame in frames}


def _checked(files: dict[Path, Path | None], source: Path) -> dict[Path, Path | None]:
    present = Counter(_within(LARGEST_FRAME_FILE, file) for file in files.values() if file)
    if shared := [file for file, frames in present.items() if frames > 1]:
        raise InputError(f"{shared[0]} could label several frames, which differ only in their extension.")
    if bare := [frame for frame, file in files.items() if not file]:
        log.warning("%d frames, such as %s, have no file in %s and count as empty.", len(bare), bare[0], source)
    return files


def _within(limit: int, file: Path) -> Path:
    if file.stat().st_size > limit:
        raise InputError(f"{file} is larger than the {limit // 10**6} MB that such a label file may be.")
    return file
