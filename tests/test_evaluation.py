import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from edge_sfda.evaluation.average_precision import Truth, average_precision
from edge_sfda.structures import Detections
from helpers import random_boxes


def pycocotools_scores(labels, results):
    truth = COCO()
    truth.dataset = labels | {"info": {}}
    truth.createIndex()
    judge = COCOeval(truth, truth.loadRes(results), "bbox")
    judge.evaluate()
    judge.accumulate()
    judge.summarize()
    return 100 * judge.stats[1], 100 * judge.stats[0]


def xywh(box):
    x1, y1, x2, y2 = box.tolist()
    return [x1, y1, x2 - x1, y2 - y1]


@given(st.integers(0, 10_000))
def test_average_precision_is_pycocotools(seed):
    torch.manual_seed(seed)
    truths, found, annotations, results = [], [], [], []
    for image in range(4):
        boxes, labels = random_boxes(3 * image, (90, 90), seed + image), torch.randint(1, 4, (3 * image,))
        truths.append(Truth(boxes, labels, torch.arange(3 * image) % 4 == 3))
        guesses = torch.cat([boxes + 2 * torch.rand(len(boxes), 1), random_boxes(4, (90, 90), seed + 9)])
        found.append(Detections(guesses, torch.rand(len(guesses)), torch.cat([labels, torch.randint(1, 5, (4,))])))
        for box, label, crowd in zip(*vars(truths[-1]).values(), strict=True):
            place = {"image_id": image, "category_id": int(label), "bbox": xywh(box)}
            annotations.append(place | {"id": len(annotations) + 1, "area": 9, "iscrowd": int(crowd)})
        for box, score, label in zip(*vars(found[-1]).values(), strict=True):
            results.append({"image_id": image, "category_id": int(label), "bbox": xywh(box), "score": float(score)})
    listed = {"images": [{"id": n} for n in range(4)], "categories": [{"id": n} for n in range(1, 5)]}
    curves = torch.tensor(list(average_precision(truths, found).values()))
    expected = pycocotools_scores(listed | {"annotations": annotations}, results)
    assert (curves[:, 0].mean().item(), curves.mean().item()) == pytest.approx(expected, abs=1e-3)


@pytest.fixture
def labels(frames):
    return json.loads(frames.with_suffix(".json").read_text())


@pytest.fixture
def scored(cli, frames):
    def score(model, labels, *more, **expectation):
        Path("labels.json").write_text(json.dumps(labels))
        return cli("eval", "--model", model, "--images", frames, "--labels", "labels.json", *more, **expectation)

    return score


def test_eval_agrees_with_pycocotools_on_what_predict_writes(cli, scored, trained, frames, labels):
    cli("predict", "--model", trained, "--images", frames, "--out", "out")
    ids = {image["file_name"]: image["id"] for image in labels["images"]}
    results = [row | {"image_id": ids[row["file_name"]]} for row in json.loads(Path("out/detections.json").read_text())]
    answer = scored(trained, labels)
    assert answer["mAP50"] > 30
    assert (answer["mAP50"], answer["mAP50_95"]) == pytest.approx(pycocotools_scores(labels, results), abs=1e-3)
    assert Image.open("out/0000.png").tobytes() != Image.open(frames / "0000.png").tobytes()


def test_classes_match_by_name_or_else_by_id(scored, trained, labels):
    expected = scored(trained, labels)["mAP50"]
    shutil.copy(trained, "bare.pth")
    described = ("--arch", "fasterrcnn_mobilenet_v3_large_320_fpn", "--min-size", 96, "--max-size", 160)
    assert scored("bare.pth", labels, *described)["mAP50"] == expected

    labels["categories"] = [{"id": 0, "name": "CAR"}, {"id": 9, "name": "Person "}, {"id": 1, "name": "bus"}]
    for annotation in labels["annotations"]:
        annotation["category_id"] = {1: 9, 2: 0}[annotation["category_id"]]
    labels["annotations"].append({"image_id": 0, "category_id": 1, "bbox": [1, 1, 9, 9]})
    answer = scored(trained, labels)
    assert (answer["mAP50"], answer["unmatched_categories"]) == (expected, ["bus"])
    assert "--classes" in scored("bare.pth", labels, *described, expect=2)["error"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda labels: labels.pop("categories"), "labels.json is not a COCO label file: categories"),
        (lambda labels: labels["annotations"][0].update(bbox=[1, 2]), "annotations.0.bbox"),
        (lambda labels: labels["annotations"][0].update(image_id=77), "image 77"),
        (lambda labels: labels["images"][1].update(id=0), "same id"),
        (lambda labels: labels["images"][0].update(file_name="gone.png"), "gone.png"),
        (lambda labels: labels["images"][0].update(width=320), "0000.png is 160×96, but its labels are for 320×96"),
        (lambda labels: [each.update(name=f"x{each['id']}") for each in labels["categories"]], "model's classes"),
    ],
)
def test_bad_labels_are_named(damage, cause, scored, model, labels):
    damage(labels)
    assert cause in scored(model, labels, expect=2)["error"]


def test_predict_overwrites_nobodys_files(cli, model, frames):
    Path("mine").mkdir()
    Path("mine/0000.png").write_text("precious")
    for out in ("mine", frames, frames.parent):
        cli("predict", "--model", model, "--images", frames, "--out", out, expect=2)
    assert Path("mine/0000.png").read_text() == "precious"
