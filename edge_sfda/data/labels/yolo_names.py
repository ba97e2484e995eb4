"""Finding the file that names the classes of YOLO labels, among files that may belong to something else."""

import logging
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from edge_sfda.data.labels.class_names import plain
from edge_sfda.data.labels.yolo_data_set import DESCRIPTIONS, NOTES, DataSet, labels_beside, read_data_set
from edge_sfda.errors import InputError

log = logging.getLogger(__name__)

# Labelling tools write these. Lists by other names are as likely to have come with a model.
EXPORTED = ("classes.txt", "_classes.txt", "classes.names", "obj.names", "_darknet.labels", "data.yaml", "dataset.yaml")
OTHER_LISTS = ("labelmap.txt", "label_map.txt", "labels.txt", "names.txt", "class_names.txt")
ENDINGS = (".names", ".labels", *DESCRIPTIONS)
KINDS = ("images", "labels")
SPLIT_FOLDER = re.compile(r"(train|val|valid|validation|test)\d*|obj(_\w+_data)?", re.IGNORECASE)
FOLDERS_UP = 2  # as from labels/val
LARGEST_FILE = 10_000_000


def find_names(
    source: Path, images: Path, label_files: Collection[Path], used: set[int]
) -> tuple[DataSet | None, bool]:
    """What names the `used` categories, if anything does, and whether it surely belongs to these labels."""
    here, images = _absolute(source), _absolute(images)
    files = set(map(_absolute, label_files))
    inside = {above for folder in {file.parent for file in files} for above in (folder, *folder.parents)}
    inside = {folder for folder in inside if folder.is_relative_to(here)}
    root = here.parent if images != here and images.is_relative_to(here.parent) else here
    root = min(root, _root(here), key=lambda folder: len(folder.parts))
    above = [folder for up, folder in enumerate(here.parents) if up < FOLDERS_UP or folder.is_relative_to(root)]
    beside_frames = [] if images in (*inside, *above) else [images]

    possible: list[DataSet] = []
    foreign: dict[Path, Path] = {}  # a file of names, and the description that gives it to other frames
    for folders in (sorted(inside), *([folder] for folder in (*above, *beside_frames))):
        within, own = folders[0] in inside, folders[0] == images or folders[0].is_relative_to(root)
        sure, unusual = [], []
        for each in _read_all([file for file in _candidates(folders) if file not in files], own):
            places = _places(each)
            if any(_same_data_set(place, here, images) for place in places):
                sure.append(each)
            elif places or (each.splits and not own):
                foreign[each.names_file or each.file] = each.file
            elif own and not each.splits and each.file.name.lower() in (*EXPORTED, NOTES):
                sure.append(each)
            elif used <= each.names.keys():
                possible.append(each)
                if within and each.file.suffix.lower() not in DESCRIPTIONS and each.file.name != "coco.names":
                    unusual.append(each)
        if sure := [each for each in sure or unusual if each.splits or each.file.resolve() not in foreign]:
            return _agreed(sure), True

    # The list with the fewest names to spare, and of those the nearest.
    if possible := [each for each in possible if each.file.resolve() not in foreign]:
        return min(possible, key=lambda each: len(each.names)), False
    for file in foreign.values():
        log.info("Not using the class names of %s, which is for other frames. To use them, give it as --labels.", file)
    return None, False


def _candidates(folders: list[Path]) -> Iterator[Path]:
    for folder in folders:
        with suppress(OSError):
            for file in sorted(folder.iterdir()):
                name = file.name.lower()
                known = name in (*EXPORTED, *OTHER_LISTS, NOTES) or name.endswith(ENDINGS)
                if known and not name.startswith(".") and file.is_file() and file.stat().st_size <= LARGEST_FILE:
                    yield file


def _read_all(files: list[Path], own: bool) -> Iterator[DataSet]:
    """An unreadable file matters only if it is where, and is called what, a labelling tool's would be."""
    for file in files:
        try:
            if (data_set := read_data_set(file)).names:
                yield data_set
        except InputError:
            if own and file.name.lower() in EXPORTED:
                raise


def _places(data_set: DataSet) -> set[Path]:
    try:
        return data_set.folders()
    except InputError:
        return set()


def _same_data_set(place: Path, labels: Path, images: Path) -> bool:
    """Whether a described folder holds these frames or labels, lies among them, or is another split of them."""
    labels, images = labels.resolve(), images.resolve()
    pairs = (place, images), (place, labels), (labels_beside(place), labels)
    return _root(place) == _root(images) or any(a.is_relative_to(b) or b.is_relative_to(a) for a, b in pairs)


def _agreed(data_sets: list[DataSet]) -> DataSet:
    notes = [each for each in data_sets if each.file.name == NOTES]
    # A description says more than the list that it repeats.
    others = sorted((each for each in data_sets if each not in notes), key=lambda each: not each.splits) or notes
    orders = [{number: plain(name) for number, name in each.names.items()} for each in others]
    if odd := [each for each, order in zip(others, orders, strict=True) if order != orders[0]]:
        raise InputError(f"{others[0].file} and {odd[0].file} name different classes. Keep the one that is right.")
    # Label Studio's classes.txt lacks the ids that a project can set, but is the file that people edit.
    return next((each for each in notes if set(each.names.values()) == set(others[0].names.values())), others[0])


def _root(folder: Path) -> Path:
    """The data set's folder, as of `valid/labels`, `images/night` or `images/val/gate`."""
    if folder.parent.name.lower() in KINDS or SPLIT_FOLDER.fullmatch(folder.parent.name):
        folder = folder.parent
    while folder.name.lower() in KINDS or SPLIT_FOLDER.fullmatch(folder.name):
        folder = folder.parent
    return folder


def _absolute(path: Path) -> Path:
    """Without `..`, but with its links, since names lie beside the link."""
    return Path(os.path.abspath(path))  # noqa: PTH100
