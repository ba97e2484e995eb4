"""The ways in which a ruined model can still look steady: it floods frames, or it loses objects or a class."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from edge_sfda.gate.matching import (
    CONFIDENT,
    FEWEST_OBJECTS,
    HINTED,
    STILL_FOUND,
    Predictions,
    confident_counts,
    confirmed,
    still_found,
    support,
)
from edge_sfda.structures import Detections

FLOOD_PER_FRAME = 40
KEPT_OVERALL, KEPT_PER_CLASS, KEPT_BUSY_FRAMES = 0.7, 0.35, 0.5
# Among many false alarms, a few hold in every view by chance. So few objects count only if most of their class's do.
FEWEST_OF_A_STEADY_CLASS, STEADY_SHARE = 4, 0.5


@dataclass(frozen=True)
class Fates:
    """What a candidate makes of each object that its rival confirms."""

    labels: Tensor
    undisputed: Tensor  # the rival gives it no other class, in any view
    kept: Tensor
    renamed: Tensor  # lost, but found under another class


def collapse(
    candidate: Predictions, rival: Predictions, classes: tuple[str, ...], name: str, may_rename: bool = False
) -> list[str]:
    """With `may_rename`, an object that is found under another class counts as kept."""
    objections = []
    new, old = confident_counts(candidate), confident_counts(rival)
    if new.mean() > max(FLOOD_PER_FRAME, 2 * float(old.mean())):
        objections.append(f"it floods frames with boxes ({new.mean():.0f} each)")
    if (old > 0).sum() >= FEWEST_OBJECTS and (new > 0).sum() < KEPT_BUSY_FRAMES * (old > 0).sum():
        objections.append(f"it finds something in {int((new > 0).sum())} frames, and {name} in {int((old > 0).sum())}")

    frames = [_fates(theirs, own[0]) for theirs, own in zip(rival, candidate, strict=True)]
    fates = Fates(*map(torch.cat, zip(*frames, strict=True)))
    if may_rename:
        fates = replace(fates, kept=fates.kept | fates.renamed, renamed=torch.zeros_like(fates.renamed))
    # A rival that wavers between two classes may be wrong in either, so settling on one loses nothing.
    kept = fates.kept | (fates.renamed & ~fates.undisputed)
    if len(kept) >= 2 * FEWEST_OBJECTS and kept.float().mean() < KEPT_OVERALL:
        objections.append(f"it loses {int((~kept).sum())} of the {len(kept)} objects that {name} is sure of")

    remaining = torch.cat([views[0].above(STILL_FOUND).labels for views in candidate])
    claimed = torch.cat([views[0].above(CONFIDENT).labels for views in rival])
    for label in fates.labels.unique().tolist():
        own = (fates.labels == label) & (fates.undisputed | (label not in remaining))
        count, lost = int(own.sum()), int((own & ~fates.kept).sum())
        steady = (fates.labels == label).sum() >= STEADY_SHARE * (claimed == label).sum()
        if count >= (FEWEST_OF_A_STEADY_CLASS if steady else FEWEST_OBJECTS) and count - lost < KEPT_PER_CLASS * count:
            renamed = int((own & fates.renamed).sum())
            objections.append(
                f"it loses {lost} of the {count} {classes[label]} boxes that {name} is sure of"
                + f", and gives {renamed} of them to another class" * (renamed > 0)
            )
    return objections


def _fates(views: tuple[Detections, ...], now: Detections) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    objects = confirmed(views)
    doubt = torch.stack([support(objects, view, same_class=False) for view in views]).amax(0)
    kept = still_found(objects, now)
    return objects.labels, doubt < HINTED, kept, ~kept & (support(objects, now, same_class=False) > STILL_FOUND)
