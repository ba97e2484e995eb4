"""Source-free adaptation of object detectors. docs/python.md describes the public names."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edge_sfda.adaptation.adapt import adapt
    from edge_sfda.device.doctor import doctor
    from edge_sfda.engine.results import Run
    from edge_sfda.methods.sigma.settings import SigmaSettings
    from edge_sfda.models.spec import ModelOptions
    from edge_sfda.runs.serving import rollback
    from edge_sfda.training.train import train

__all__ = ["ModelOptions", "Run", "SigmaSettings", "adapt", "doctor", "rollback", "train"]

_HOMES = {
    "ModelOptions": "models.spec",
    "Run": "engine.results",
    "SigmaSettings": "methods.sigma.settings",
    "adapt": "adaptation.adapt",
    "doctor": "device.doctor",
    "rollback": "runs.serving",
    "train": "training.train",
}


def __getattr__(name: str) -> object:
    """Import on first use, so that `edge-sfda --help` does not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'edge_sfda' has no attribute {name!r}")
    return getattr(import_module(f"edge_sfda.{_HOMES[name]}"), name)
