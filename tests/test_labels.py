"""The three label formats say the same."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from edge_sfda.data.labels import formats as label_formats
from edge_sfda.data.labels.formats import read_labels
from edge_sfda.errors import InputError

CLASSES = ("background", "person", "car")
# Name, and x, y, width, height in a 200 × 100 frame: at the edge, plain, hanging over, flat, and outside.
BOXES = [
    ("Car", 0, 10, 40, 20),
    ("PERSON", 50, 30, 10, 40),
    ("Car", 180, 90, 40, 20),
    ("Car", 70, 70, 0, 9),
    ("Car", 210, 0, 20, 20),
]
NAMES = ["Car", "PERSON"]


def coco():
    images = [{"id": number, "file_name": name} for number, name in enumerate(["day\\a.png", "empty.png"])]
    boxes = [{"image_id": 0, "category_id": 7 + NAMES.index(name), "bbox": box} for name, *box in BOXES]
    categories = [{"id": 7 + index, "name": name} for index, name in enumerate(NAMES)]
    Path("labels/all.json").write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))


def voc(first=1, extra=""):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(
        f"<object><name> {name} </name>{extra}<part><bndbox>{corners.format(1, 1, 2, 2)}</bndbox></part>"
        f"<bndbox>{corners.format(x + first, y + first, x + width, y + height)}</bndbox></object>"
        for name, x, y, width, height in BOXES
    )
    Path("labels/a.xml").write_text(f"<annotation>{objects}</annotation>", "utf-16")


def yolo(names=("classes.txt", "Car\r\nPERSON\r\n")):
    rows = [(NAMES.index(name), (x + w / 2) / 200, (y + h / 2) / 100, w / 200, h / 100) for name, x, y, w, h in BOXES]
    Path("labels/day").mkdir()
    Path("labels/day/a.txt").write_text("\r\n".join("\t".join(map(str, row)) for row in rows), "utf-8-sig")
    Path(names[0]).write_text(names[1])


@pytest.fixture(autouse=True)
def data_set(tmp_path, monkeypatch):
    (tmp_path / "a/b/images/day").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a/b")
    Path("labels").mkdir()
    for name in ("day/a.png", "empty.png"):
        Image.new("RGB", (200, 100)).save(f"images/{name}")


@pytest.mark.parametrize(
    ("write", "source"),
    [
        (coco, "labels/all.json"),
        (coco, "labels"),
        (voc, "labels"),
        (lambda: voc(first=0), "labels"),
        (yolo, "labels"),
        (lambda: yolo(("data.yaml", "names: {1: PERSON, 0: Car}")), "data.yaml"),
        (lambda: yolo(("data.yaml", "names: [Car, PERSON]")), "labels"),
    ],
)
def test_each_format_gives_the_same_boxes(write, source):
    write()
    labels = read_labels(Path(source), Path("images"))
    full, empty = labels.frames
    torch.testing.assert_close(full.boxes, torch.tensor([[0.0, 10, 40, 30], [50, 30, 60, 70], [180, 90, 200, 100]]))
    assert full.classes(labels.class_of_category(CLASSES)).tolist() == [2, 1, 2] and not len(empty.boxes)


def test_yolo_without_names_counts_from_the_models_first_class():
    yolo(("notes.md", ""))
    labels = read_labels(Path("labels"), Path("images"))
    assert labels.frames[0].classes(labels.class_of_category(CLASSES)).tolist() == [1, 2, 1]


def test_voc_cannot_be_matched_to_a_model_without_names():
    voc()
    with pytest.raises(InputError, match="--classes"):
        read_labels(Path("labels"), Path("images")).class_of_category(("background", "1", "2"))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda: voc(extra="<difficult>1</difficult>"), "no boxes"),
        (lambda: Path("labels/a.xml").write_text("<annotation><object>"), r"a\.xml is not a Pascal VOC"),
        (lambda: Path("labels/a.xml").write_text("<annotation><object/></annotation>"), "has no <name>"),
        (lambda: Path("labels/a.txt").write_text("\n0 0.5 0.5 0.1"), r"a\.txt, line 2.*five numbers"),
        (lambda: Path("labels/a.txt").write_text("0 50 50 10 10"), "not in pixels"),
        (lambda: yolo(("classes.txt", "Car")), "not one of the 1 named classes"),
        (lambda: (yolo(), Path("data.yaml").write_text("names: [a, b]")), "name different classes"),
        (lambda: yolo(("classes.txt", "\n")), r"classes\.txt is empty"),
        (lambda: (voc(), yolo()), "both VOC"),
        (lambda: (voc(), shutil.copytree("images/day", "images/night")), "Cannot tell"),
        (lambda: Path("labels/other.txt").touch(), "is named after a frame"),
        (lambda: Path("labels/a.txt").write_bytes(b" " * (label_formats.LARGEST_FRAME_FILE + 1)), "larger than"),
    ],
)
def test_bad_or_ambiguous_labels_are_named(write, cause):
    write()
    with pytest.raises(InputError, match=cause):
        read_labels(Path("labels"), Path("images"))
