"""Naming the Ultralytics models that we do not take."""

import re

from edge_sfda.errors import InputError

# By the class of a model's last layer, or by the task of an exported file.
PLAIN = ("Detect", "v10Detect", "detect")
OTHER_KINDS = {
    "World|YOLOE": "an open-vocabulary model",
    "Pose": "a pose model",
    "OBB": "a model of rotated boxes",
    "Segment|Semantic": "a segmentation model",
    "Classify": "a classifier",
    "Depth": "a depth model",
    "RTDETR": "Ultralytics' own RT-DETR",
}


def require_detect_task(head: str, source: object) -> None:
    if head not in PLAIN:
        known = (kind for sign, kind in OTHER_KINDS.items() if re.search(sign, head, re.IGNORECASE))
        raise InputError(
            f"{source} is {next(known, f'a model of another kind ({head})')}, and only plain detectors of upright "
            "boxes are supported. Give a YOLO of the `detect` task, or an RT-DETR from transformers."
        )


def require_rgb(channels: int, source: object) -> None:
    if channels != 3:
        raise InputError(
            f"{source} takes {channels} channel{'s' * (channels != 1)}, and only models for three (RGB) are supported."
        )
