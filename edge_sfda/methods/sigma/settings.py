"""SIGMA's settings."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from edge_sfda.errors import InputError

Matching = Literal["single", "bce", "mse"]


@dataclass(frozen=True)
class SigmaSettings:
    """The defaults are those of the authors' Foggy Cityscapes configuration."""

    matching: Matching = "single"  # the others are the two kinds of multiple matching
    node_weight: float = 1.0  # λ1
    matching_weight: float = 0.1  # λ2
    node_domain_weight: float = 0.1
    map_domain_weight: float = 0.2
    reversal: float = 0.02  # scales the gradient that the discriminators send back
    rate_factor: float = 2.0  # of the added layers' learning rate, over the detector's

    def __post_init__(self) -> None:
        if self.matching not in get_args(Matching):
            raise InputError(f"Unknown matching {self.matching!r}. Choose from {', '.join(get_args(Matching))}.")
        for name, value in vars(self).items():
            if name != "matching" and not 0 <= value < math.inf:
                raise InputError(f"SIGMA's {name.replace('_', ' ')} must be zero or more, not {value}.")
