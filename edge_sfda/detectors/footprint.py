"""How a model's memory grows with its input. benchmarks/footprint.py measures it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Footprint:
    """The most bytes that tensors other than weights and their gradients take at once, in float32."""

    looking: float  # per pixel, without gradients
    learning: tuple[float, float]  # per pixel, with the stem frozen and trained
    recomputing: tuple[float, float]  # the same, when the backbone runs again in the backward pass
    region: int = 0  # for each one that is looked at

    def plus(self, other: "Footprint", times: float) -> "Footprint":
        def both(own: tuple[float, float], more: tuple[float, float]) -> tuple[float, float]:
            return own[0] + times * more[0], own[1] + times * more[1]

        looking = self.looking + times * other.looking
        return Footprint(looking, both(self.learning, other.learning), both(self.recomputing, other.recomputing))
