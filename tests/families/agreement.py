"""Comparing our detections with a library's."""

import torch
from torchvision.ops import box_area, box_iou
from torchvision.transforms.functional import to_pil_image

from edge_sfda.structures import Detections
from helpers import scene

COMPARED = 20  # the best of each side; libraries cut the faint ones off in their own ways


def picture(size=None, seed=0):
    whole = to_pil_image(scene(seed))
    return whole.resize(size[::-1]) if size else whole


def as_detections(predictions, first_label):
    boxes, scores, ids = map(torch.as_tensor, predictions)
    return Detections(boxes.float(), scores.float(), ids.long() + first_label)[scores.argsort(descending=True)]


def assert_agree(ours, theirs, roughly=False):
    """`roughly` allows for rounding, of a resized frame to bytes or of layers to float16, which can tip an NMS."""
    ours, theirs = (each[box_area(each.boxes) > 0] for each in (ours, theirs))
    assert min(len(ours), len(theirs)) > 3
    for wanted, offered in ((ours[:COMPARED], theirs), (theirs[:COMPARED], ours)):
        same_place = (wanted.boxes[:, None] - offered.boxes).abs().amax(2) < (1 if roughly else 0.1)
        if roughly:
            same_place |= box_iou(wanted.boxes, offered.boxes) > 0.8
        same_score = (wanted.scores[:, None] - offered.scores).abs() < (0.05 if roughly else 1e-3)
        partnered = (same_place & same_score & (wanted.labels[:, None] == offered.labels)).any(1)
        assert partnered.float().mean() >= (0.8 if roughly else 1), wanted[~partnered]
