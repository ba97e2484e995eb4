"""Finding the family that a model belongs to. Any installed package may add one."""

from importlib.metadata import entry_points
from pathlib import Path

from edge_sfda.models.model import Model
from edge_sfda.models.spec import NO_OPTIONS, ModelOptions
from edge_sfda.models.torchvision.model import TorchvisionModel

GROUP = "edge_sfda.families"


def load_model(source: str | Path, options: ModelOptions = NO_OPTIONS) -> Model:
    """Load a file, a folder, or a name such as `hf:OWNER/NAME`, which alone may download."""
    families = (entry.load() for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name))
    # A state dict has no mark of its own, and that family can say what any other file is.
    family = next((each for each in families if each.recognises(str(source))), TorchvisionModel)
    return family.load(str(source), options)
