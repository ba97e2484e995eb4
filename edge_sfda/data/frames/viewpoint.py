"""What a fixed camera always sees. Its edges keep their directions in any light."""

import torch
from torch import Tensor
from torch.nn import functional as F

STEADY = 0.5  # likeness
DARKNESS = 10.0  # grey levels, which keep the noise of black areas from looking like edges


def background_of(previews: list[Tensor]) -> Tensor | None:
    """Grey (h, w), from previews in time order. There is none if the first half's differs from the second's."""
    if len(previews) < 2:
        return None
    grey = torch.stack(previews).mean(1)
    early, late = (half.median(0).values for half in grey.tensor_split(2))
    return grey.median(0).values.round() if likeness(early, late) > STEADY else None


def likeness(one: Tensor, other: Tensor) -> float:
    return float(F.cosine_similarity(_edge_directions(one), _edge_directions(other), 0))


def _edge_directions(background: Tensor) -> Tensor:
    """Squaring doubles each angle, so an edge matches its negative, as between visible light and heat."""
    level = (background + DARKNESS).log()
    down, across = level.diff(dim=0), level.diff(dim=1)
    slope = torch.complex(across[1:] + across[:-1], down[:, 1:] + down[:, :-1])
    directions = slope**2 / (slope.abs() ** 2 + slope.abs().median() ** 2 + 1e-6)
    return torch.view_as_real(directions - directions.mean()).flatten()
