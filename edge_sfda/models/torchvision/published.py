"""torchvision's published weights, which are all that is ever downloaded."""

from pathlib import Path

import torch
from torchvision.models import WeightsEnum

from edge_sfda.errors import InputError, MissingDependencyError
from edge_sfda.models.checkpoints.state_dict import read_weights
from edge_sfda.models.interface import Weights


def fetch(published: WeightsEnum, landmark: str) -> Weights:
    """From torch's cache, if they are there. Some are in the old format, which torch no longer loads safely."""
    cache = Path(torch.hub.get_dir(), "checkpoints")
    path = cache / published.url.rpartition("/")[2]
    try:
        if not path.exists():
            cache.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(published.url, str(path), path.stem.rpartition("-")[2], progress=False)
    except (OSError, RuntimeError) as error:  # the latter is for a wrong hash
        raise MissingDependencyError(
            f"Cannot download {published.url}: {error}. On an offline device, copy that file into {cache}."
        ) from error
    try:
        return read_weights(path, [landmark])
    except InputError as error:
        raise InputError(f"The copy of {published.url} is damaged. Delete it from {cache}.") from error
