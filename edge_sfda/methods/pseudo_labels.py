"""Turning the teacher's detections into targets."""

from edge_sfda.structures import Detections, Target


def confident_target(found: Detections, threshold: float) -> Target:
    sure = found.above(threshold)
    return Target(sure.boxes, sure.labels, ignored=sure.boxes[:0])
