"""Finding the family that a model belongs to. Any installed package may add one."""

import logging
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from edge_sfda.models.model import Model
from edge_sfda.models.spec import NO_OPTIONS, ModelOptions
from edge_sfda.models.torchvision.model import TorchvisionModel

log = logging.getLogger(__name__)

GROUP = "edge_sfda.families"


def load_model(source: str | Path, options: ModelOptions = NO_OPTIONS) -> Model:
    """Load a file, a folder, or a name such as `hf:OWNER/NAME`, which alone may download."""
    families = filter(None, map(_family, sorted(entry_points(group=GROUP), key=lambda entry: entry.name)))
    # A state dict has no mark of its own, and that family can say what any other file is.
    family = next((each for each in families if each.recognises(str(source))), TorchvisionModel)
    return family.load(str(source), options)


@cache
def _family(entry: EntryPoint) -> type[Model] | None:
    try:
        if issubclass(family := entry.load(), Model):
            return family
        raise TypeError("it is not a Model")
    except Exception as error:  # another package's fault must not stop the other families
        log.warning("Skipping the model family %s, as %s cannot be loaded: %s", entry.name, entry.value, error)
        return None
