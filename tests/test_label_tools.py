"""Labels as labelling tools write them give the right boxes and classes, or an error that names the cause."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask

from edge_sfda.data.labels.class_matching import check_class_match
from edge_sfda.data.labels.formats import read_labels
from edge_sfda.errors import InputError

CLASSES = ("background", "person", "car", "road-sign")
SORTED = ["car", "person", "road-sign"]
LIST, YAML = "\n".join(SORTED), f"names: {SORTED}"
WIDTH, HEIGHT = 400, 200
FRAMES = ("gate 1", "gate 2")


def scene(seed):
    """Rows of a class name, left, top, width and height."""
    rng = random.Random(seed)
    return [
        (name, rng.randrange(2, 340), rng.randrange(2, 160), rng.randrange(9, 50), rng.randrange(9, 35))
        for name in CLASSES[1:] * 3
    ]


SCENES = {name: scene(seed) for seed, name in enumerate(FRAMES)}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "home/project").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "home/project")


def write(path, text=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_frames(folder="images", name="{}.jpg"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for frame in FRAMES:
        Image.new("RGB", (WIDTH, HEIGHT)).save(Path(folder, name.format(frame)))


def in_shares(x, y, w, h):
    return [x / WIDTH, y / HEIGHT, w / WIDTH, h / HEIGHT]


def centred(x, y, w, h):
    return [x + w / 2, y + h / 2, w, h]


def corners(x, y, w, h):
    return [x, y, x + w, y + h]


def outline(x, y, w, h):
    return [x + w / 2, y, x + w, y + h / 2, x + w / 2, y + h, x, y + h / 2]


def write_yolo(folder="labels", order=SORTED, numbers=centred, name="{}.txt"):
    for frame, rows in SCENES.items():
        lines = [" ".join(map(str, [order.index(kind), *numbers(*in_shares(*box))])) for kind, *box in rows]
        write(Path(folder, name.format(frame)), "\n".join(lines))


def write_coco(path="coco.json", name="{}.jpg".format, box=lambda *box: {"bbox": box}, ids=(1, 2, 3), more=()):
    content = {
        "images": [{"id": frame, "file_name": name(frame), "width": None, "height": None} for frame in FRAMES],
        "categories": [*more, *({"id": key, "name": kind} for key, kind in zip(ids, SORTED, strict=True))],
        "annotations": [
            {"image_id": frame, "category_id": ids[SORTED.index(kind)], "iscrowd": None, **box(*numbers)}
            for frame, rows in SCENES.items()
            for kind, *numbers in rows
        ],
    }
    write(path, json.dumps(content))


def write_voc(texts, name=str, extra=lambda *box: ""):
    tags = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    for frame, rows in SCENES.items():
        objects = [
            f"<object><name>{name(kind)}</name><bndbox>{tags.format(*texts(*box))}</bndbox>{extra(*box)}</object>"
            for kind, *box in rows
        ]
        write(f"labels/{frame}.xml", f"<annotation>{''.join(objects)}</annotation>")


def read(source="labels", images="images"):
    return read_labels(Path(source), Path(images))


def assert_right(labels):
    check_class_match(labels, CLASSES)
    for frame, rows in zip(labels.frames, SCENES.values(), strict=True):
        expected = torch.tensor([corners(*box) for _, *box in rows], dtype=torch.float32)
        torch.testing.assert_close(frame.boxes, expected, atol=0.01, rtol=0)
        assert frame.classes(labels.class_of_category(CLASSES)).tolist() == [CLASSES.index(row[0]) for row in rows]


def notes(names):
    return json.dumps({"categories": [{"id": number, "name": name} for number, name in enumerate(names)]})


ROBOFLOW = {"set/data.yaml": f"train: ../train/images\nval: ../valid/images\n{YAML}"}
CVAT = {
    "set/obj.data": "classes = 3\ntrain = data/train.txt\nnames = data/obj.names\n",
    "set/train.txt": "data/obj_train_data/gate 1.jpg",
    "set/obj.names": LIST,
}
DARKNET = {
    "set/signs.data": "train=C:\\darknet\\set\\list.txt\r\nnames=set/signs.names",
    "set/list.txt": "set/cam/gate 1.jpg",
    "set/signs.names": LIST,
    "set/voc.names": "aeroplane\nbicycle\nbird\nboat",
}


@pytest.mark.parametrize(
    ("images", "labels", "files", "sources"),
    [
        ("set/train", "set/train", {"set/train/_darknet.labels": LIST}, ["set"]),
        ("set/valid/images", "set/valid/labels", ROBOFLOW, ["set", "set/data.yaml"]),
        ("set/test/images", "set/test/labels", ROBOFLOW | {"set/train/images/a.jpg": ""}, []),
        ("set/obj_train_data", "set/obj_train_data", CVAT, ["set", "set/obj.data"]),
        ("frames", "set/obj_train_data", CVAT, ["set", "set/obj.data"]),
        ("set/cam", "set/cam", DARKNET, ["set"]),
        ("set/images/val/a", "set/labels/val/a", {"set/x.yml": f"path: /content/set\nval: [images/val]\n{YAML}"}, []),
        ("set/images", "set/labels", {"set/notes.json": notes(SORTED)}, ["set"]),
        (
            "set/images",
            "set/labels",
            {"set/notes.json": notes(SORTED), "set/classes.txt": "person\nroad-sign\ncar"},
            [],
        ),
        ("set/images", "set/labels", {"set/notes.json": notes("abc"), "set/classes.txt": LIST}, []),
        ("set/images", "set/labels", {"set/labelmap.txt": LIST}, ["set"]),
        ("set/images", "set/labels", {"set/labels/classes.txt": "Car\nPERSON\nRoad Sign"}, ["set"]),
        ("set/images", "set/labels", {"classes.txt": "car\nperson\nroad_sign\nbus"}, []),
        ("set/images", "set/labels", {"set/images/_darknet.labels": LIST}, []),
    ],
)
def test_yolo_names_are_found_where_tools_put_them(images, labels, files, sources, caplog):
    write_frames(images)
    write_yolo(labels)
    for path, text in files.items():
        write(path, text)
    for source in (labels, *sources):
        assert_right(read(source, images))
    assert "by number" not in caplog.text


@pytest.mark.parametrize(
    "files",
    [
        {"stack.yaml": "namespace: a\n---\nnamespace: b"},
        {"set/chart.yaml": "names: {{ .Values.names }}"},
        {"set/labels/hosts.yml": "names: [alpha, beta, gamma]"},
        {"data.yaml": "names: ["},
        {"data.yaml": f"train: zoo/images\n{YAML}", "zoo/images/a.jpg": ""},
        {"data.yaml": f"path: /mnt/zoo\ntrain: images/train\n{YAML}"},
        {"set/data.yaml": "train: /mnt/zoo/pictures\nnames: [ape, bear, cat]"},
        {
            "obj.data": "train = train.txt\nnames = obj.names",
            "train.txt": "zoo/a.jpg",
            "zoo/a.jpg": "",
            "obj.names": LIST,
        },
        {"classes.txt": "ape\nbear\ncat"},
        {"classes.txt": "", "a.names": "ape"},
        {"set/coco.names": "person\nbicycle\ncar\nmotorbike\naeroplane\nbus"},
        {"set/labels/labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncar:9,9,9::"},
        {"set/notes.json": "[]"},
    ],
)
def test_files_of_something_else_change_nothing(files, caplog):
    write_frames("set/images")
    write_yolo("set/labels", CLASSES[1:])
    for path, text in files.items():
        write(path, text)
    assert_right(read("set/labels", "set/images"))
    assert "by number: 0 = person, 1 = car, 2 = road-sign." in caplog.text


def test_folders_that_number_their_classes_differently_are_refused():
    for folder, order in (("day", SORTED), ("night", CLASSES[1:])):
        write_frames(f"images/{folder}")
        write_yolo(f"labels/{folder}", order)
        write(f"labels/{folder}/classes.txt", "\n".join(order))
    with pytest.raises(InputError, match="name different classes"):
        read()


def test_splits_with_the_same_frame_names_are_told_apart():
    write_frames("images/val")
    write_yolo("labels/val", CLASSES[1:])
    write_yolo("labels/train")
    assert_right(read("labels", "images/val"))


def keypoints(x, y, w, h):
    return [*centred(x, y, w, h), x + w / 2, y + h / 4, x + w / 3, y + h / 2]


@pytest.mark.parametrize(
    "numbers",
    [
        lambda *box: [*centred(*box), 0.6],
        lambda *box: [*centred(*box), 17],
        lambda *box: [*centred(*box), 0.6, 1],
        lambda *box: [*centred(*box), 0.6, 17],
        outline,
        lambda *box: [*outline(*box), 0.6],
        lambda *box: [*outline(*box), 0.6, 17],
        lambda *box: [*outline(*box), 17],
        lambda x, y, w, h: [x, y, x + w, y, x + w / 2, y + h],
        lambda x, y, w, h: outline(x, y, w, h) + [x, y] * (x > 0.5) if y > 0.3 else centred(x, y, w, h),
        lambda *box: centred(*box) + outline(*box),
        lambda *box: [*centred(*box), *box[:2], 2, 0, 0, 0],
        lambda *box: [str(value).replace(".", ",") for value in centred(*box)],
        lambda *box: [f",{value}" for value in centred(*box)],
    ],
)
def test_each_kind_of_yolo_line_gives_its_box(numbers):
    write_frames()
    write_yolo(order=CLASSES[1:], numbers=numbers)
    assert_right(read())


def test_keypoints_without_visibilities_need_their_shape():
    write_frames()
    write_yolo(numbers=keypoints)
    with pytest.raises(InputError, match="kpt_shape"):
        read()
    write("data.yaml", f"kpt_shape: [2, 2]\n{YAML}")
    assert_right(read())


@pytest.mark.parametrize("name", ["{}.jpg.txt", "0a1b2c3d-{}.txt", "0a1b2c3d__{}.TXT"])
def test_renamed_label_files_find_their_frames(name):
    write_frames()
    write_yolo(order=CLASSES[1:], name=name)
    assert_right(read())


def test_a_date_is_not_taken_for_an_uploads_prefix():
    write_frames(name="20250101-{}.jpg")
    write_yolo(name="20250102-{}.txt")
    with pytest.raises(InputError, match="is named after a frame"):
        read()


def masked(x, y, w, h):
    pixels = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    pixels[y : y + h, x : x + w] = 1
    return {"size": [HEIGHT, WIDTH], "counts": mask.encode(pixels)["counts"].decode()}


def runs(x, y, w, h):
    counts = [x * HEIGHT + y, *[h, HEIGHT - h] * w][:-1]
    return {"size": [HEIGHT, WIDTH], "counts": [*counts, HEIGHT * WIDTH - sum(counts)]}


def turned(x, y, w, h):
    return [x + (w - h) / 2, y + (h - w) / 2, h, w]


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "E:\\work\\7\\{}.jpg".format},
        {"name": "/srv/label-studio/media/upload/7/{}.jpg".format},
        {"name": lambda frame: f"../../upload/7/0a1b2c3d-{frame.replace(' ', '_')}.jpg"},
        {"name": lambda frame: f"/data/local-files/?d=site%5Cnorth%2F{frame.replace(' ', '%20')}.jpg"},
        {"name": "https://store.example/site/{}.jpg?X-Signature=a/b".format},
        {"name": lambda frame: f"{frame.upper()}.PNG"},
        {"ids": (0, 1, 2)},
        {"ids": ("1", "2", "3")},
        {"ids": ("c", "p", "r")},
        {"more": [{"id": 0, "name": "car", "supercategory": "none"}]},
        {"box": lambda *box: {"bbox": in_shares(*box)}},
        {"box": lambda *box: {"bbox": list(map(str, box)), "segmentation": None, "attributes": ["parked"]}},
        {"box": lambda *box: {"segmentation": [outline(*box)]}},
        {"box": lambda *box: {"bbox": [], "segmentation": outline(*box)}},
        {"box": lambda *box: {"bbox": None, "segmentation": masked(*box)}},
        {"box": lambda *box: {"bbox": [0, 0, 0, 0], "segmentation": runs(*box)}},
        {"box": lambda *box: {"bbox": turned(*box), "attributes": {"occluded": False, "rotation": 90.0}}},
    ],
)
def test_each_kind_of_coco_gives_its_boxes(settings):
    write_frames()
    write_coco(**settings)
    assert_right(read("coco.json"))


def test_absolute_names_mean_the_frames_in_images():
    write_frames("clear")
    write_frames("fog")
    write_coco(name=lambda frame: str(Path(f"clear/{frame}.jpg").absolute()))
    assert read("coco.json", "fog").frames[0].path == Path("fog/gate 1.jpg")


def test_a_coco_name_that_fits_two_frames_is_refused():
    write_frames("images/day")
    write_frames("images/night")
    write_coco(name="E:\\night\\{}.jpg".format)
    assert read("coco.json").frames[0].path == Path("images/night/gate 1.jpg")
    write_coco()
    with pytest.raises(InputError, match="Cannot tell"):
        read("coco.json")


@pytest.mark.parametrize(
    ("images", "file", "other"),
    [
        ("set/valid", "set/valid/_annotations.coco.json", "set/train/_annotations.coco.json"),
        ("set/images/default", "set/annotations/instances_default.json", "set/annotations/instances_Test.json"),
        ("set/images", "set/result.json", "set/notes.json"),
    ],
)
def test_an_exports_folder_gives_the_coco_file_of_these_frames(images, file, other):
    write_frames(images)
    write_coco(file)
    write(other, "{}")
    assert_right(read("set", images))


ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"


@pytest.mark.parametrize(
    "settings",
    [
        {"texts": lambda x, y, w, h: [x + 1.0, y + 1.0, x + w, y + h]},
        {"texts": lambda x, y, w, h: [f"{value},00" for value in (x + 1, y + 1, x + w, y + h)]},
        {"texts": lambda *box: corners(*in_shares(*box))},
        {"texts": lambda x, y, w, h: corners(*turned(x + 1, y + 1, w - 1, h - 1)), "extra": lambda *box: ROTATION},
        {
            "texts": lambda x, y, w, h: [x + 1, y + 1, x + w, y + h],
            "name": lambda kind, rng=random.Random(0): kind.replace("-", rng.choice(" _-")),  # noqa: B008
        },
    ],
)
def test_each_kind_of_voc_gives_its_boxes(settings):
    write_frames()
    write_voc(**settings)
    assert_right(labels := read())
    assert len(labels.categories) == 3


def mixed(x, y, w, h):
    return {"bbox": in_shares(x, y, w, h) if x > 200 else [x, y, w, h]}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: write_coco("labels/a.json", box=lambda *box: {"bbox": corners(*box)}), "all do as two corners"),
        (lambda: write_coco("labels/a.json", box=mixed), "mixes boxes in pixels with"),
        (lambda: write_coco("labels/a.json", box=lambda *box: {"segmentation": {"size": 1}}), "unreadable segment"),
        (lambda: write_yolo(numbers=corners), "all do as two corners"),
        (lambda: write_yolo(numbers=lambda *box: [0.9, *centred(*box)]), "confidence before the box"),
        (lambda: write_yolo(numbers=lambda *box: [*centred(*box), -0.4]), "turned box"),
        (lambda: write_voc(lambda *box: [5, 5, "1,200", 90]), "thousands or decimals"),
        (lambda: write("labels/annotations.xml", "<annotations><image/></annotations>"), "CVAT's own XML.*COCO 1.0"),
        (lambda: write("labels/a.json", '[{"annotations": [{"result": [{"from_name": "a"}]}]}]'), "Label Studio's own"),
        (lambda: [write(f"labels/{frame}.json", '{"shapes": []}') for frame in FRAMES], "LabelMe JSON"),
        (lambda: write("labels/a.json", '[{"image_id": 1, "score": 1}]'), "COCO detections"),
        (lambda: write("labels/gate 1.txt", "Car" + " 0.5" * 14), "KITTI"),
        (lambda: write("labels/gt/gt.txt", "1,1,10,10,30,30,1,1,1.0"), "MOT"),
        (lambda: write("labels/_annotations.csv", "filename,xmin"), "a table"),
        (lambda: [write(f"labels/{split}.json", "{}") for split in "ab"], "one of its 2 JSON files"),
    ],
)
def test_other_forms_are_named(make, cause):
    write_frames()
    make()
    with pytest.raises(InputError, match=cause):
        read()


def test_boxes_that_may_be_percent_are_pointed_out(caplog):
    write_frames()
    write_coco(box=lambda *box: {"bbox": [100 * share for share in in_shares(*box)]})
    read("coco.json")
    assert "percent" in caplog.text
