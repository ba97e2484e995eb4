"""The papers' data sets, read from the folders that their archives unpack to."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from edge_sfda.data.labels.voc import parse_voc
from edge_sfda.errors import InputError
from edge_sfda.files import replacing

Object = tuple[str, list[float], bool]  # class, corners, and whether it is to be ignored

CITYSCAPES_IDS = {
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}
FOG = "_foggy_beta_0.02"  # the thickest of the three, by convention


@dataclass(frozen=True)
class Subset:
    name: str
    frames: Callable[[Path], list[Path]]  # from the folder that holds all the data sets
    objects: Callable[[Path], list[Object]]  # of one frame

    def linked(self, data: Path, work: Path) -> Path:
        """A folder of just its frames."""
        frames, folder = self.frames(data), work / self.name
        if not frames:
            raise InputError(f"{data} has no frames of {self.name}. docs/benchmarks.md gives the layout.")
        folder.mkdir(parents=True, exist_ok=True)
        for frame in frames:
            if not (folder / frame.name).is_symlink():
                (folder / frame.name).symlink_to(frame.absolute())
        return folder

    def labels(self, data: Path, work: Path, classes: tuple[str, ...]) -> Path:
        """A COCO file of its objects of those classes."""
        path = work / f"{self.name}-{len(classes)}-classes.json"
        if not path.exists():
            frames = list(enumerate(self.frames(data)))
            boxes = [
                {
                    "image_id": number,
                    "category_id": classes.index(name) + 1,
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "iscrowd": ignored,
                }
                for number, frame in frames
                for name, (x1, y1, x2, y2), ignored in self.objects(frame)
                if name in classes
            ]
            images = [{"id": number, "file_name": frame.name} for number, frame in frames]
            categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
            with replacing(path) as draft:
                draft.write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))
        return path


def cityscapes(split: str, foggy: bool = False) -> Subset:
    pattern = f"cityscapes/leftImg8bit{'_foggy' * foggy}/{split}/*/*_leftImg8bit{FOG * foggy}.png"
    return Subset(f"{'foggy-' * foggy}cityscapes-{split}", lambda data: sorted(data.glob(pattern)), _mask_bounds)


def listed(name: str, *lists: str) -> Subset:
    """In Pascal VOC's layout. Each list is a folder and the name of one of its image sets."""

    def frames(data: Path) -> list[Path]:
        return [
            data / each.parent / "JPEGImages" / f"{stem}.jpg"
            for each in map(Path, lists)
            for stem in (data / each.parent / "ImageSets/Main" / f"{each.name}.txt").read_text().split()
        ]

    return Subset(name, frames, _voc_objects)


def _mask_bounds(frame: Path) -> list[Object]:
    """An instance's id is a thousand times its class's, plus its number. A group has the bare id of its class."""
    city, split, root = frame.parents[0].name, frame.parents[1].name, frame.parents[3]
    name = frame.name.partition("_leftImg8bit")[0] + "_gtFine_instanceIds.png"
    with Image.open(root / "gtFine" / split / city / name) as picture:
        ids = np.asarray(picture)
    objects = []
    for number in np.unique(ids).tolist():
        if kind := CITYSCAPES_IDS.get(number // 1000 or number):
            rows, columns = (np.flatnonzero((ids == number).any(axis)).tolist() for axis in (1, 0))
            objects.append((kind, [columns[0], rows[0], columns[-1] + 1, rows[-1] + 1], number < 1000))
    return objects


def _voc_objects(frame: Path) -> list[Object]:
    _, objects = parse_voc(frame.parents[1] / "Annotations" / f"{frame.stem}.xml")
    return [(name, [x1 - 1, y1 - 1, x2, y2], difficult) for name, (x1, y1, x2, y2), difficult in objects]


def _kitti_objects(frame: Path) -> list[Object]:
    rows = map(str.split, (frame.parents[1] / "label_2" / f"{frame.stem}.txt").read_text().splitlines())
    return [("car", list(map(float, row[4:8])), row[0] != "Car") for row in rows if row[:1] in (["Car"], ["DontCare"])]


SIM10K = Subset("sim10k", lambda data: sorted(data.glob("sim10k/VOC2012/JPEGImages/*.jpg")), _voc_objects)
KITTI = Subset("kitti", lambda data: sorted(data.glob("kitti/training/image_2/*.png")), _kitti_objects)
