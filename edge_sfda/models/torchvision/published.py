"""Starting from trained weights: those that torchvision publishes, or a backbone from a file."""

from pathlib import Path

import torch
from torchvision.models import WeightsEnum, get_model_weights

from edge_sfda.errors import InputError, MissingDependencyError
from edge_sfda.models.checkpoints.state_dict import BATCH_COUNTER, read_weights, require_shapes
from edge_sfda.models.interface import Weights
from edge_sfda.models.model import first_non_finite
from edge_sfda.models.torchvision.backbones import Backbone

IMAGENET = "imagenet"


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


def body_weights(source: str | Path, backbone: Backbone, detector: Weights) -> Weights:
    """The tensors for the body of `detector`, from torchvision, or from the file of a classifier or a detector."""
    first_names = {own: block for block, own in backbone.renamed.items()}
    expected = {}
    for key, value in detector.items():
        if key.startswith(backbone.prefix):
            block, _, rest = key.removeprefix(backbone.prefix).partition(".")
            expected[f"{first_names.get(block, block)}.{rest}"] = value
    last = [key for key in expected if BATCH_COUNTER not in key][-1]
    if source == IMAGENET:
        # The first edition is the one that torchvision's own detectors start from.
        found = fetch(get_model_weights(backbone.name).IMAGENET1K_V1, last)
    else:
        found = read_weights(Path(source), [last], f"Give the weights of torchvision's {backbone.name}.")
    blocks = {key.partition(".")[0] for key in expected}
    body = {key: value for key, value in found.items() if key.partition(".")[0] in blocks}
    try:
        require_shapes(body, expected)
    except ValueError as error:
        raise InputError(f"{source} is not a {backbone.name}: {error}.") from error
    if damaged := first_non_finite(body):
        raise InputError(f"{source} is damaged: {damaged} holds NaN or infinity.")
    return {backbone.own_key(key): value for key, value in body.items()}
