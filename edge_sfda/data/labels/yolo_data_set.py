"""The files that describe a YOLO data set: lists of class names, Ultralytics' YAML and Darknet's `.data`."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import yaml
from pydantic import BaseModel, NonNegativeInt, ValidationError

from edge_sfda.errors import InputError
from edge_sfda.files import read_json

DESCRIPTIONS = (".yaml", ".yml", ".data")
NOTES = "notes.json"  # Label Studio's
SPLITS = ("train", "val", "valid", "validation", "test")
COLOUR_MAP = re.compile(r"^[^:\n]+:[\d,]*:.*:", re.MULTILINE)  # the labelmap.txt of CVAT's VOC export


@dataclass(frozen=True)
class DataSet:
    file: Path
    names: dict[int, str]  # from 1, as 0 is the background
    splits: list[str] = field(default_factory=list)  # the folders, or lists, of its frames
    keypoints: bool = False
    names_file: Path | None = None  # where the names are, if not in `file`

    def folders(self) -> set[Path]:
        """Those of its splits that exist on this machine."""
        places = {place for split in self.splits if (place := _located(split, self.file.parent))}
        for listing in [place for place in places if place.is_file()]:
            folders = {_as_path(line).parent for line in read_text(listing).splitlines() if line.strip()}
            places |= {place for folder in folders if (place := _located(str(folder), listing.parent))}
        return {place for place in places if place.is_dir()}


class _Yaml(BaseModel):
    names: list[str] | dict[NonNegativeInt, str]


class _Note(BaseModel):
    id: NonNegativeInt
    name: str


class _Notes(BaseModel):
    categories: list[_Note]


def read_data_set(file: Path) -> DataSet:
    """Its names are empty if the file is about something else."""
    if file.name == NOTES:
        notes = read_json(file, _Notes, "Label Studio's list of classes").categories
        return DataSet(file, {note.id + 1: note.name for note in notes})
    if file.suffix.lower() == ".data":
        return _read_darknet(file)
    return _read_yaml(file) if file.suffix.lower() in DESCRIPTIONS else DataSet(file, _read_list(file))


def labels_beside(images: Path) -> Path:
    """YOLO keeps labels where the frames are, with `labels` in place of the last `images`."""
    before, found, after = f"{images.absolute()}{os.sep}".rpartition(f"{os.sep}images{os.sep}")
    return Path(before or os.sep, "labels", after) if found else images


def read_text(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error


def _read_list(file: Path) -> dict[int, str]:
    if not (text := read_text(file).strip()):
        raise InputError(f"{file} is empty. List the class names in it, one to a line, or remove it.")
    return {} if COLOUR_MAP.search(text) else dict(enumerate(filter(None, map(str.strip, text.splitlines())), 1))


def _read_yaml(file: Path) -> DataSet:
    try:
        # All text, so that a class called "no" stays one.
        content = next(yaml.load_all(read_text(file), yaml.BaseLoader), None)
        if not isinstance(content, dict) or "names" not in content:
            return DataSet(file, {})
        names = _Yaml.model_validate(content).names
    except (yaml.YAMLError, ValidationError) as error:
        raise InputError(f"{file} has no readable list of class names: {error}") from error
    values = [content[split] for split in SPLITS if content.get(split)]
    splits = [each for value in values for each in (value if isinstance(value, list) else [value])]
    root = _as_path(str(content.get("path", "")))
    return DataSet(
        file,
        {index + 1: name for index, name in (names.items() if isinstance(names, dict) else enumerate(names))},
        [str(root / _as_path(str(split))) for split in splits],
        keypoints="kpt_shape" in content,
    )


def _read_darknet(file: Path) -> DataSet:
    settings = dict(re.findall(r"(?m)^\s*(\w+)\s*=[ \t]*([^#\n]*[^#\s])", read_text(file)))
    names_file = _located(settings.get("names", ""), file.parent)
    if not (names_file and names_file.is_file()):
        return DataSet(file, {})
    splits = [settings[split] for split in SPLITS if split in settings]
    return DataSet(file, _read_list(names_file), splits, names_file=names_file)


def _located(written: str, folder: Path) -> Path | None:
    """The longest end of a path that exists. Tools write paths for other machines, or from another working folder."""
    parts = _as_path(written).parts
    ends = [folder.joinpath(*parts[start:]) for start in range(len(parts) or 1)]
    # Roboflow's `../train/images` is beside the file.
    return next((end.resolve() for end in ends if os.path.exists(end)), None)  # noqa: PTH110 (never raises)


def _as_path(written: str) -> PurePosixPath:
    return PurePosixPath(written.strip().replace("\\", "/"))
