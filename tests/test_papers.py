"""The papers' protocols, on tiny trees in the data sets' own layouts."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import papers
from edge_sfda.evaluation.average_precision import Truth
from helpers import detections, scene
from voc07 import voc07_precision

CAR, IGNORED = [20, 30, 60, 50], [100, 10, 120, 40]


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content) if isinstance(content, str) else content.save(path)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Every labelled frame has one car, one to ignore, and something of a class that no protocol has."""
    root, picture = tmp_path_factory.mktemp("papers"), Image.fromarray(scene().permute(1, 2, 0).numpy())
    ids = np.full((96, 160), 7, np.uint16)
    ids[30:50, 20:60], ids[10:40, 100:120], ids[70:80, :9] = 26001, 26, 29000
    for split in ("train", "val"):
        stem = f"{split}/ulm/ulm_{split}_000019"
        put(root / f"cityscapes/gtFine/{stem}_gtFine_instanceIds.png", Image.fromarray(ids))
        put(root / f"cityscapes/leftImg8bit/{stem}_leftImg8bit.png", picture)
        for beta in (0.005, 0.01, 0.02):
            put(root / f"cityscapes/leftImg8bit_foggy/{stem}_leftImg8bit_foggy_beta_{beta}.png", picture)
    put(root / "kitti/training/image_2/000000.png", picture)
    rows = ("Car 0.00 0 1.85 20 30 60 50 1.67", "DontCare -1 -1 -10 100 10 120 40 -1", "Tram 0 0 0 1 1 9 9 2")
    put(root / "kitti/training/label_2/000000.txt", "\n".join(rows) + "\n")

    objects = "".join(
        f"<object><name>{name}</name><difficult>{hard}</difficult><bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for name, (x1, y1, x2, y2), hard in (("car", CAR, 0), ("car", IGNORED, 1), ("kite", CAR, 0))
    )
    sets = {"VOCdevkit/VOC2007": ["trainval", "test"], "VOCdevkit/VOC2012": ["trainval"], "sim10k/VOC2012": ["all"]}
    for folder, names in (sets | {"watercolor": ["train", "test", "extra"], "clipart": ["train", "test"]}).items():
        for name in names:
            stem = f"{Path(folder).name}_{name}"
            put(root / folder / f"JPEGImages/{stem}.jpg", picture)
            put(root / folder / f"Annotations/{stem}.xml", f"<annotation>{objects}</annotation>")
            if name != "all":
                put(root / folder / f"ImageSets/Main/{name}.txt", f"{stem}\n")
    return root


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("foggy", [1, 1, 1]),
        ("sim10k", [1, 1, 1]),
        ("kitti", [1, 1, 1]),
        ("watercolor", [2, 1, 1]),
        ("clipart", [2, 2, 2]),
    ],
)
def test_each_layout_gives_its_frames_and_boxes(name, counts, data, tmp_path):
    protocol = papers.PROTOCOLS[name]
    subsets = (protocol.source, protocol.target, protocol.test)
    assert [len(list(each.linked(data, tmp_path).iterdir())) for each in subsets] == counts
    for subset, count in zip(subsets, counts, strict=True):
        boxes = json.loads(subset.labels(data, tmp_path, protocol.classes).read_text())["annotations"]
        assert {protocol.classes[box["category_id"] - 1] for box in boxes} == {"car"}
        expected = [([20, 30, 40, 20], False)] * count + [([100, 10, 20, 30], True)] * count
        assert sorted((box["bbox"], box["iscrowd"]) for box in boxes) == expected


@pytest.mark.exhaustive
def test_the_script_trains_adapts_and_prints_ours_beside_the_published(data, trained, tmp_path, capsys):
    def table(*arguments):
        papers.main(
            ["--data", str(data), "--work", str(tmp_path), "--model", str(trained), "--epochs", "1", *arguments]
        )
        return [[cell.strip() for cell in row.split("|")[1:-1]] for row in capsys.readouterr().out.splitlines()[2:]]

    rows = table("--protocols", "foggy")
    published = {"source": "25.2", "default": "", "paper": "37.1", "mean-teacher": "34.3", "sigma": "44.3"}
    assert {row[1]: row[4] for row in rows} == published
    assert not list(tmp_path.glob("foggy-cityscapes-train-*.json"))  # the target's labels were never read
    rows += table("--recipes")
    assert [row[0] for row in rows[5:]] == list(papers.PROTOCOLS) and rows[5] == rows[0]
    assert all(0 <= float(cell) <= 100 for row in rows for cell in row[2:4])
    assert len(list(tmp_path.glob("runs/*/0*"))) == 4 + 4  # finished runs are reused, and VOC's is shared


def test_voc07_by_hand():
    boxes = torch.tensor([[0.0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10], [60, 0, 70, 10]])
    truth = Truth(boxes, torch.ones(4), torch.tensor([False, False, False, True]))
    # Right, a repeat, on the difficult box, of another class, wrong, right.
    found = detections(
        [0, 0, 10, 10, 0.9, 1],
        [0, 0, 10, 9, 0.8, 1],
        [60, 0, 70, 10, 0.7, 1],
        [40, 0, 50, 10, 0.6, 2],
        [80, 0, 90, 10, 0.5, 1],
        [20, 0, 30, 10, 0.4, 1],
    )
    assert voc07_precision([truth], [found], 1) == pytest.approx(100 * (4 * 1 + 3 * 0.5) / 11)
    assert voc07_precision([truth], [found[:0]], 1) == 0
