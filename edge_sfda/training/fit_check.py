"""Scoring a trained model on a few of its own training frames, which any sound training does not make worse."""

from statistics import fmean

from edge_sfda.data.frames.collection import spread
from edge_sfda.data.frames.pixel_range import PixelRange
from edge_sfda.data.labels.annotations import Labels, stream_labelled
from edge_sfda.engine.context import RunContext
from edge_sfda.errors import DivergedError
from edge_sfda.evaluation.average_precision import Truth, average_precision
from edge_sfda.methods.views import PLAIN, look
from edge_sfda.models.model import Model
from edge_sfda.structures import rescale_boxes, size_of

CHECKED_FRAMES = 16
USEFUL, KEPT_SHARE, USELESS = 20.0, 0.25, 1.0  # mAP50, a share of it, and mAP50


def check_fit(
    start: Model,
    trained: Model,
    labels: Labels,
    class_of: dict[int, int],
    pixel_range: PixelRange | None,
    context: RunContext,
) -> list[str]:
    """Raises if training has ruined a useful model. One that was never useful may only need longer, so it remarks."""
    frames = spread([frame for frame in labels.frames if frame.classes(class_of)[~frame.crowd].any()], CHECKED_FRAMES)
    if not frames:
        return []

    def mean_ap(model: Model) -> float:
        detector, truths, found = model.detector(context.device), [], []
        for frame, pixels in stream_labelled(frames, pixel_range):
            size, classes = detector.input_size(size_of(pixels)), frame.classes(class_of)
            boxes, known = rescale_boxes(frame.boxes, size_of(pixels), size), classes > 0
            truths.append(Truth(boxes[known], classes[known], frame.crowd[known]))
            image = detector.stored_image(pixels).to(context.device)
            found += [each for each, _ in look(detector, [image], PLAIN, context.micro_batches)]
        return fmean(curve[0] for curve in average_precision(truths, found).values())

    where = f"on {len(frames)} of its own training frames"
    if (after := mean_ap(trained)) >= KEPT_SHARE * 100:
        return []
    if (before := mean_ap(start)) >= USEFUL and after < KEPT_SHARE * before:
        raise DivergedError(
            f"Training diverged: mAP50 fell from {before:.0f} to {after:.0f} {where}. No model was saved. "
            "Lower the learning rate, and check the labels."
        )
    return [f"It is of no use yet: mAP50 is {after:.1f} {where}. Train longer, and check the labels."] * (
        after < USELESS
    )
