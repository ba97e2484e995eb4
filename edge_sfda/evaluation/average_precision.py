"""COCO-style average precision, computed by faster-coco-eval."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from torch import Tensor

from edge_sfda.data.labels.coco import coco_results
from edge_sfda.structures import Detections


@dataclass(frozen=True)
class Truth:
    boxes: Tensor
    labels: Tensor
    crowd: Tensor


def average_precision(truths: Sequence[Truth], found: Sequence[Detections]) -> dict[int, list[float]]:
    """For each label that has a box: its AP, from 0 to 100, at IoU 0.5, 0.55, ... 0.95."""
    labels = sorted({label for truth in truths for label in truth.labels[~truth.crowd].tolist()})
    results = [row for image_id, each in enumerate(found, 1) for row in coco_results(each, image_id)]
    if not results or not labels:
        return {label: [0.0] * 10 for label in labels}

    annotations: list[dict[str, object]] = []
    for image_id, truth in enumerate(truths, 1):
        for (x1, y1, x2, y2), label, crowd in zip(
            truth.boxes.tolist(), truth.labels.tolist(), truth.crowd.tolist(), strict=True
        ):
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": int(crowd)}
            annotations.append({"id": len(annotations) + 1, "image_id": image_id, "category_id": label, **box})
    images = [{"id": image_id} for image_id in range(1, len(truths) + 1)]
    reference = COCO({"images": images, "annotations": annotations, "categories": [{"id": label} for label in labels]})
    judge = COCOeval_faster(reference, reference.loadRes(results), "bbox", print_function=lambda *_: None)
    judge.evaluate()
    judge.accumulate()
    precision = np.asarray(judge.eval["precision"])[:, :, :, 0, -1]  # IoU, recall, class; any area, 100 boxes
    return {label: (100 * precision[:, :, column].mean(1)).tolist() for column, label in enumerate(labels)}
