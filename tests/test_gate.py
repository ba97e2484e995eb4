from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from edge_sfda.gate.evidence import distinct, judge, shortfalls
from edge_sfda.gate.holdout import split_in_time
from edge_sfda.structures import Detections
from helpers import CLASSES, detections


def row(slot, score=0.9, label=1, shift=0):
    return [20 * slot, shift, 20 * slot + 10, shift + 10, score, label]


def passing(found, frame):
    return replace(found, boxes=found.boxes + torch.tensor([0, 100, 0, 100]) * frame)


def steady(*rows, frames=60):
    return [(passing(detections(*rows), frame),) * 3 for frame in range(frames)]


SOURCE = steady(row(0), row(1, label=2))
MORE = [row(slot) for slot in range(2, 8)]


def test_finding_more_real_objects_is_accepted():
    verdict = judge(steady(row(0), row(1, label=2), *MORE), SOURCE, CLASSES)
    assert verdict.objections == []
    assert verdict.gain == pytest.approx(((60 * 8 * 0.81 + 1) / (60 * 2 * 0.81 + 1)) ** 0.5 - 1, rel=1e-4)


FLICKERING = [
    tuple(
        passing(detections(row(0), row(1, label=2), *(row(slot, shift=30 * view) for slot in range(2, 8))), frame)
        for view in range(3)
    )
    for frame in range(60)
]
REFUSED = {
    "not clearly better": SOURCE,
    "unsteady": FLICKERING,
    "of the 60 car boxes": steady(row(0), *MORE),
    "of the 120 objects": steady(*MORE),
    "floods": steady(row(0), row(1, label=2), *map(row, range(2, 60))),
    "finds something in 20 frames": steady(*map(row, range(30)), frames=20) + steady(frames=40),
    "too few objects": steady(),
    "rests on too few frames": steady(row(0), row(1, label=2), *map(row, range(2, 32)), frames=1) + SOURCE[1:],
    "not finite": steady(row(0, score=float("nan"))),
}


@pytest.mark.parametrize(("reason", "candidate"), REFUSED.items(), ids=REFUSED)
def test_each_failure_is_refused_in_plain_words(reason, candidate):
    assert reason in "; ".join(judge(candidate, SOURCE, CLASSES).objections)


def test_a_thing_that_never_moves_counts_once():
    def with_parked_car(found):
        rows = torch.cat([found.boxes, found.scores[:, None], found.labels[:, None]], 1).tolist()
        return detections(*rows, row(9, label=2))

    verdict = judge([(with_parked_car(views[0]),) * 3 for views in SOURCE], SOURCE, CLASSES)
    assert verdict.gain == pytest.approx(((121 * 0.81 + 1) / (120 * 0.81 + 1)) ** 0.5 - 1, rel=1e-3)
    assert "not clearly better" in verdict.objections[0] and verdict.boxes_per_frame == 3


def in_first_frames(count, *rows):
    """Those rows in a few frames, and people in all."""
    return steady(row(0), *rows, frames=count) + steady(row(0))[count:]


def objections_with_more_people(candidate, source):
    def with_more(found, frame):
        more = passing(detections(*MORE), frame)
        return Detections(*(torch.cat(pair) for pair in zip(vars(found).values(), vars(more).values(), strict=True)))

    candidate = [tuple(with_more(found, frame) for found in views) for frame, views in enumerate(candidate)]
    return "; ".join(judge(candidate, source, CLASSES).objections)


def test_a_rare_class_may_not_vanish_or_be_taken_over():
    source = in_first_frames(5, row(1, label=2))
    assert not objections_with_more_people(source, source)
    assert "loses 5 of the 5 car boxes" in objections_with_more_people(in_first_frames(0), source)
    assert "gives 5 of them to another class" in objections_with_more_people(in_first_frames(5, row(1)), source)


def test_a_few_steady_boxes_among_many_flickering_ones_of_their_class_may_go():
    source = in_first_frames(5, row(1, label=2))
    source[5:15] = [(flicker[0], *own[1:]) for flicker, own in zip(SOURCE[5:15], source[5:15], strict=True)]
    assert not objections_with_more_people(in_first_frames(0), source)


def test_objects_that_the_source_gives_two_classes_may_settle_on_one_unless_the_other_vanishes():
    wavering, car = in_first_frames(20, row(1, label=2), row(1, 0.4)), steady(row(0), row(9, label=2))[-1:]
    settled = in_first_frames(20, row(1))
    assert not objections_with_more_people(settled[:-1] + car, wavering[:-1] + car)
    assert "loses 20 of the 20 car boxes" in objections_with_more_people(settled, wavering)


def test_where_renaming_is_allowed_losing_objects_still_is_not():
    car = steady(row(0), row(9, label=2))[-1:]
    rival, renamed, lost = (in_first_frames(9, *rows)[:-1] + car for rows in ([row(1, label=2)], [row(1)], [row(2)]))
    assert "another class" in shortfalls(renamed, rival, CLASSES)[0]
    assert not shortfalls(renamed, rival, CLASSES, may_rename=True)
    assert not shortfalls(in_first_frames(9, row(1)), in_first_frames(9, row(1, label=2)), CLASSES, may_rename=True)
    assert "loses 9 of the 10 car boxes" in shortfalls(lost, rival, CLASSES, may_rename=True)[0]


def test_fewer_frames_or_self_training_need_a_larger_gain():
    better = [row(0, 0.95), row(1, 0.95, 2)]
    assert not judge(steady(*better), SOURCE, CLASSES).objections
    assert judge(steady(*better, frames=15), SOURCE[:15], CLASSES).objections
    assert judge(steady(*better), SOURCE, CLASSES, self_trained=True).objections


@given(st.integers(50, 320))
def test_held_out_frames_come_in_blocks_and_are_never_trained_on(count):
    paths = [Path(f"{number:04d}") for number in range(count)]
    training, held = split_in_time(paths)
    blocks = sum(1 for path in held if Path(f"{int(path.name) - 1:04d}") not in held)
    assert not set(training) & set(held)
    assert len(held) >= 12 and len(training) >= 0.6 * count
    assert blocks == 6 or len(training) + len(held) < count


def test_several_boxes_on_one_object_count_once():
    found = detections([0, 0, 10, 10, 0.9, 1], [0, 0, 10, 16, 0.8, 1], [0, 0, 10, 16, 0.7, 2], [20, 0, 30, 9, 0.6, 1])
    assert distinct(found).scores.tolist() == pytest.approx([0.9, 0.7, 0.6])
