"""How a model's memory grows with its input. benchmarks/footprint.py measures it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Footprint:
    """The most bytes that tensors other than weights and their gradients take at once, in float32."""

    looking: float  # per pixel, without gradients
    learning: tuple[float, float]  # per pixel, with the stem frozen and trained
    recomputing: tuple[float, float]  # the same, when the backbone runs again in the backward pass
    region: int = 0  # for each one that is looked at

    def under(self, copies: "Footprint", map_bytes: float) -> "Footprint":
        """A backbone's, with the feature maps on top. Those are freed before any of it is recomputed."""
        frozen, trained = (own + map_bytes * more for own, more in zip(self.learning, copies.learning, strict=True))
        lean_frozen, lean_trained = (
            max(own, map_bytes * more) for own, more in zip(self.recomputing, copies.recomputing, strict=True)
        )
        return Footprint(self.looking + map_bytes * copies.looking, (frozen, trained), (lean_frozen, lean_trained))
