"""torchvision's published weights, which are all that is ever downloaded."""

import torch
from torchvision.models import WeightsEnum

from edge_sfda.detectors.checkpoint import Weights
from edge_sfda.errors import InputError, MissingDependencyError


def fetch(published: WeightsEnum) -> Weights:
    """From torch's cache, if they are there."""
    cache = f"{torch.hub.get_dir()}/checkpoints"
    try:
        return published.get_state_dict(progress=False, check_hash=True, weights_only=True, map_location="cpu")
    except OSError as error:
        raise MissingDependencyError(
            f"Cannot download {published.url}: {error}. On an offline device, copy that file into {cache}."
        ) from error
    except (RuntimeError, EOFError) as error:
        raise InputError(f"The copy of {published.url} is damaged. Delete it from {cache}.") from error
