"""How the labels' classes meet a model's, and what its detections show about the labels."""

import random
from pathlib import Path

import pytest
import torch
from PIL import Image

from edge_sfda.data.labels.annotations import Box, LabelledFrame, Labels
from edge_sfda.data.labels.box_forms import CORNER_AND_SIZE
from edge_sfda.data.labels.class_names import match_by_name, numbered
from edge_sfda.data.labels.formats import read_labels
from edge_sfda.errors import InputError
from edge_sfda.evaluation.runner import Runner
from edge_sfda.evaluation.scoring import score
from edge_sfda.models.spec import ModelOptions
from edge_sfda.structures import Detections
from edge_sfda.training.starting_model import starting_model

CLASSES = ("background", "person", "car")
NAMES, SIZE = {1: "person", 2: "car"}, (300, 400)
DICE = random.Random(0)
BOXES = [
    Box((x := DICE.randrange(40, 340), y := DICE.randrange(40, 240), x + 30, y + 40), 1 + n % 2) for n in range(16)
]


class FindsEveryBox(Runner):
    def __init__(self, classes=CLASSES):
        self.classes = classes

    def infer(self, frame):
        corners, labels, _ = map(torch.tensor, zip(*BOXES, strict=True))
        return Detections(corners.float(), torch.ones(len(BOXES)), labels)

    def close(self):
        pass


@pytest.fixture
def labels(tmp_path):
    Image.new("RGB", SIZE[::-1]).save(frame := tmp_path / "a.png")

    def make(names=NAMES, boxes=BOXES, **more):
        return Labels(Path("set"), [LabelledFrame.of(frame, SIZE, boxes)], names, box_form=CORNER_AND_SIZE, **more)

    return make


def renumbered(*ids):
    return [box._replace(category=ids[box.category - 1]) for box in BOXES]


def test_the_closer_spelling_wins_and_signs_count():
    classes = ("background", "ice cream", "icecream", "A", "fire_truck")
    names = {1: "Ice Cream", 2: "icecream", 3: "A-", 4: "Fire-Truck"}
    assert match_by_name(names, classes) == {1: 1, 2: 2, 4: 4}


def test_right_labels_score_without_a_warning(labels, caplog):
    assert score(FindsEveryBox(), labels()).mAP50 == 100 and not caplog.text


def test_a_lone_category_0_matches_by_name(labels):
    assert labels({0: "car"}, renumbered(0, 0)).class_of_category(CLASSES) == {0: 2}


def test_names_that_are_numbers_match_a_model_trained_on_them(labels):
    assert labels({2: "2", 5: "5"}, renumbered(2, 5)).class_of_category(("background", "2", "5")) == {2: 1, 5: 2}


@pytest.mark.parametrize(
    ("names", "classes", "pairing"),
    [
        (numbered(2), CLASSES, "1 = person, 2 = car. To match"),
        (NAMES, ("background", "1", "2"), "1 (person) = 1, 2 (car) = 2."),
        (numbered(2), (*CLASSES, "bus"), "only 2 of its 3 classes"),
    ],
)
def test_eval_shows_a_pairing_by_number_once(names, classes, pairing, labels, caplog):
    assert score(FindsEveryBox(classes), labels(names)).mAP50 == 100
    assert caplog.text.count(pairing) == 1


def test_train_shows_a_pairing_by_number(labels, model, caplog):
    starting_model(labels(numbered(2), id_offset=1), model, None, ModelOptions())
    assert caplog.text.count("by number: 0 = person, 1 = car.") == 1


def test_train_names_the_boxes_that_it_leaves_out(labels, caplog):
    starting_model(labels(), None, None, ModelOptions("fcos_mobilenet_v3_small_fpn", ["car"]))
    assert "Not trained, because --classes has no such class: person" in caplog.text


@pytest.mark.parametrize("classes", [CLASSES, (*CLASSES, "N/A", "bus")])
def test_a_number_that_the_model_lacks_is_refused(classes, labels):
    with pytest.raises(InputError, match=r"by number.*their class 3"):
        score(FindsEveryBox(classes), labels(numbered(3), renumbered(1, 3)))


def test_another_data_sets_names_stay_out_of_the_scores(labels, caplog):
    scores = score(FindsEveryBox(), labels({1: "ape", 2: "bear"}, distant_names=Path("zoo.names")))
    assert scores.AP50_per_class == {"1": 100, "2": 100} and "Not using the class names in zoo.names" in caplog.text


def test_swapped_classes_are_pointed_out(labels, caplog):
    score(FindsEveryBox(), labels(boxes=renumbered(2, 1)))
    assert "takes person for car, and car for person" in caplog.text


@pytest.mark.parametrize(
    ("misread", "cause"),
    [
        (lambda x1, y1, x2, y2: (x1 + 15, y1 + 20, x2 + 15, y2 + 20), "given as a centre and a size"),
        (lambda x1, y1, x2, y2: (x1 / 4, y1 / 3, x2 / 4, y2 / 3), "given as percent"),
    ],
)
def test_boxes_in_another_form_are_refused(misread, cause, labels):
    with pytest.raises(InputError, match=cause):
        score(FindsEveryBox(), labels(boxes=[box._replace(corners=misread(*box.corners)) for box in BOXES]))


def test_the_hash_that_stopped_runs_keep_does_not_change(tmp_path):
    for name, line in (("10", "0 0.5 0.5 0.25 0.5"), ("9", "1 0.25 0.5 0.25 0.25")):
        Image.new("RGB", (64, 32)).save(tmp_path / f"{name}.png")
        (tmp_path / f"{name}.txt").write_text(line)
    assert read_labels(tmp_path, tmp_path).content_hash().startswith("f475c8acf6164bac")
