"""Judging a candidate against the source model, without labels. docs/gate.md says how well it works.

A real object is found again when the frame is mirrored or zoomed, and a false alarm mostly is not.
Agreement alone would crown a model that finds three easy boxes, and a count of boxes one that
hallucinates. So evidence is agreeing score over the square root of all score, and hard checks come first.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from edge_sfda.gate.collapse import collapse
from edge_sfda.gate.matching import CONFIDENT, FEWEST_OBJECTS, Predictions, confident_counts, confirmed, support
from edge_sfda.gate.stationary import counted_once
from edge_sfda.methods.views import PLAIN, View
from edge_sfda.methods.voting import SAME_OBJECT_IOU
from edge_sfda.structures import Detections

VIEWS = (PLAIN, View(mirrored=True), View(1.3, mirrored=True))

LEAST_STABILITY = 0.4
# These hold for this many frames or more, and tighten with fewer.
AMPLE_FRAMES, LEAST_GAIN, STABILITY_LOSS, ZOOM_STABILITY_LOSS = 60, 0.04, 0.08, 0.1
# Self-training teaches agreement between views, so it raises the evidence even where it gains nothing.
SELF_TRAINING_HANDICAP = 0.11
CLEAR_LOSS = 0.04  # of evidence, against the model in service
RESAMPLES, LEAST_CERTAINTY = 200, 0.9


@dataclass(frozen=True)
class Judgement:
    gain: float  # evidence over the source's, less one
    objections: list[str]  # in plain words; none means accepted
    stability: float
    boxes_per_frame: float

    @property
    def measured(self) -> bool:
        return self.gain > -1

    @staticmethod
    def refusal(objection: str) -> "Judgement":
        return Judgement(-1.0, [objection], 0.0, 0.0)


def judge(
    candidate: Predictions, source: Predictions, classes: tuple[str, ...], self_trained: bool = False
) -> Judgement:
    if not all(
        found.boxes.isfinite().all() and found.scores.isfinite().all() for views in candidate for found in views
    ):
        return Judgement.refusal("its output is not finite")
    boxes, (candidate, source) = boxes_per_frame(candidate), counted_once(candidate, source)
    new_by_view, old_by_view = _agreement(candidate), _agreement(source)
    new, old = new_by_view.mean(1), old_by_view.mean(1)
    gain = float(_evidence(new.sum(0)) / _evidence(old.sum(0))) - 1
    stability, old_stability = _stability(new), _stability(old)
    caution = _caution(source)
    objections = collapse(candidate, source, classes, "the source")
    if _confirmed_count(candidate) < FEWEST_OBJECTS:
        objections.append("it finds too few objects to be judged")
    zoomed, old_zoomed = _stability(new_by_view[:, -1]), _stability(old_by_view[:, -1])
    if stability < LEAST_STABILITY:
        objections.append("its boxes are unsteady: most vanish when a frame is mirrored or zoomed, as false alarms do")
    elif stability < (1 - STABILITY_LOSS / caution) * old_stability:
        objections.append(_less_steady("mirrored or zoomed", stability, old_stability))
    elif zoomed < (1 - ZOOM_STABILITY_LOSS / caution) * old_zoomed:
        objections.append(_less_steady("zoomed", zoomed, old_zoomed))
    if gain < (needed := LEAST_GAIN * caution + SELF_TRAINING_HANDICAP * self_trained):
        objections.append(f"it is not clearly better (evidence {gain:+.0%}, and {needed:+.0%} is needed)")
    elif _certainty(new, old) < LEAST_CERTAINTY:
        objections.append(f"its gain (evidence {gain:+.0%}) rests on too few frames")
    return Judgement(gain, objections, stability, boxes)


def shortfalls(
    model: Predictions, rival: Predictions, classes: tuple[str, ...], name: str = "the other", may_rename: bool = False
) -> list[str]:
    """The ways in which a model is clearly worse than a rival. Frames in which the rival sees nothing show none."""
    model, rival = counted_once(model, rival)
    if _confirmed_count(rival) < FEWEST_OBJECTS:
        return []
    found = collapse(model, rival, classes, name, may_rename)
    own, other = _agreement(model).mean(1), _agreement(rival).mean(1)
    gain = float(_evidence(own.sum(0)) / _evidence(other.sum(0))) - 1
    if gain < -CLEAR_LOSS * _caution(rival) and _certainty(other, own) >= LEAST_CERTAINTY:
        found.insert(0, f"its evidence of real objects is {-gain:.0%} lower")
    return found


def shows_objects(predictions: Predictions) -> bool:
    """As the frames of a covered lens or a dead sensor do not."""
    [predictions] = counted_once(predictions)
    return (
        _confirmed_count(predictions) >= FEWEST_OBJECTS
        and _stability(_agreement(predictions).mean(1)) >= LEAST_STABILITY
    )


def distinct(found: Detections) -> Detections:
    """A loose NMS, or none, leaves several boxes on one object, and each would count as evidence."""
    return found[batched_nms(found.boxes, found.scores, found.labels, SAME_OBJECT_IOU)]


def boxes_per_frame(predictions: Predictions) -> float:
    return float(confident_counts(predictions).mean())


def boxes_by_class(predictions: Predictions, classes: int) -> Tensor:
    """Confident ones, per frame."""
    labels = [views[0].above(CONFIDENT).labels for views in predictions]
    return torch.cat(labels).bincount(minlength=classes) / len(labels) if labels else torch.zeros(classes)


def _less_steady(view: str, own: float, source: float) -> str:
    return f"its boxes are more unsteady: {own:.0%} hold when a frame is {view}, against {source:.0%} of the source's"


def _caution(predictions: Predictions) -> float:
    return max(1.0, AMPLE_FRAMES / len(predictions)) ** 0.5


def _confirmed_count(predictions: Predictions) -> int:
    return sum(len(confirmed(views)) for views in predictions)


def _agreement(predictions: Predictions) -> Tensor:
    """(frames, other views, 2): the squared score on which a view agrees with the plain one, and all of it."""
    sums = torch.zeros(len(predictions), len(VIEWS) - 1, 2)
    for rows, (plain, *others) in zip(sums, predictions, strict=True):
        for row, other in zip(rows, others, strict=True):
            for one, second in ((plain, other), (other, plain)):
                row[0] += one.scores @ support(one, second, _closeness)
                row[1] += one.scores @ one.scores
    return sums / 2


def _closeness(iou: Tensor) -> Tensor:
    return ((iou - 0.3) / 0.5).clamp(0, 1)


def _evidence(sums: Tensor) -> Tensor:
    # One imaginary object keeps the ratio finite for a model that finds nothing.
    return (sums[..., 0] + 1) / (sums[..., 1] + 1).sqrt()


def _stability(rows: Tensor) -> float:
    agreeing, everything = rows.sum(0).tolist()
    return agreeing / (everything + 1)


def _certainty(new: Tensor, old: Tensor) -> float:
    """How often the candidate still wins when the held-out frames are drawn again, with replacement."""
    draws = torch.randint(len(new), (RESAMPLES, len(new)), generator=torch.Generator().manual_seed(0))
    return float((_evidence(new[draws].sum(1)) > _evidence(old[draws].sum(1))).float().mean())
