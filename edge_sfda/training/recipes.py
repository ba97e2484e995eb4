"""How `train` learns from labels, by what it starts from. docs/training.md gives the reasons."""

from dataclasses import dataclass, replace

from edge_sfda.data.augment.mosaic import Mosaic
from edge_sfda.engine.schedule import Schedule
from edge_sfda.methods.sigma.settings import SigmaSettings
from edge_sfda.models.interface import Part, Sampling

MIXED_TOGETHER = 24  # frames that are in memory at once


@dataclass(frozen=True)
class Training:
    schedule: Schedule
    sampling: Sampling
    frozen: tuple[Part, ...]
    live_norms: bool
    mosaic: Mosaic | None  # without one, images are only mirrored
    sigma: SigmaSettings | None = None
    images_together: int | None = None  # in one pass, where that is fewer than a batch

    @property
    def batches_per_group(self) -> int:
        return max(1, MIXED_TOGETHER // self.schedule.batch_size)

    @property
    def fixed_pass(self) -> int | None:
        """Graphs and live norms span the images of a pass, so with them its size shapes the result."""
        return self.images_together or self.schedule.batch_size if self.sigma or self.live_norms else None


# A trained model keeps its norms and stem: a few small batches would only disturb them.
FINE_TUNING = Training(
    schedule=Schedule(epochs=10, batch_size=4, optimizer="adamw", rate=1e-4, warm_up=0.1, cool_down=0.6),
    sampling=Sampling(regions=48, candidates=150),
    frozen=("stem",),
    live_norms=False,
    mosaic=Mosaic(zoom=(0.75, 1.33), around_objects=0.8),
)
# Over more epochs SIGMA taught a trained Faster R-CNN to see objects that are not there.
ALIGNING = replace(FINE_TUNING, schedule=replace(FINE_TUNING.schedule, epochs=2))
FROM_BACKBONE = replace(FINE_TUNING, schedule=replace(FINE_TUNING.schedule, epochs=20, rate=3e-4))
FROM_SCRATCH = replace(
    FINE_TUNING,
    schedule=replace(FINE_TUNING.schedule, epochs=30, batch_size=8, rate=0.045, relative=True),
    frozen=(),
    live_norms=True,
)
