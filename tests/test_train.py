import json
from pathlib import Path

import torch

from helpers import CLASSES, MOBILE, stock_network


def described():
    return json.loads(Path("runs/latest/model.json").read_text())


def test_fine_tuning_keeps_the_class_order_of_a_model_that_covers_the_labels(cli, model, frames):
    labels = frames.with_suffix(".json")
    answer = cli(
        "train", "--images", frames, "--labels", labels, "--model", model, "--classes", "Car,Person", "--epochs", "1"
    )
    assert answer["images_trained"] == 6
    assert described()["classes"] == ["background", "Car", "Person"]


def test_new_classes_get_a_new_head_and_odd_boxes_do_no_harm(cli, model, frames):
    labels = json.loads(frames.with_suffix(".json").read_text())
    labels["categories"] += [{"id": 7, "name": "dog"}, {"id": 0, "name": "everything"}]
    odd = ([10, 10, 30, 30], 0), ([5, 5, 0, 9], 0), ([900, 900, 9, 9], 0), ([60, 20, 50, 50], 1)
    labels["annotations"] += [{"image_id": 0, "category_id": 7, "bbox": box, "iscrowd": crowd} for box, crowd in odd]
    Path("labels.json").write_text(json.dumps(labels))
    cli("train", "--images", frames, "--labels", "labels.json", "--model", model, "--epochs", "1")
    assert described()["classes"] == [*CLASSES, "dog"]
    stock_network(MOBILE, classes=4).load_state_dict(torch.load("runs/latest/model.pth", weights_only=True))
