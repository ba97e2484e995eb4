"""Importing the packages that users install separately."""

from importlib import import_module
from types import ModuleType

from edge_sfda.errors import MissingDependencyError

FAMILY_TORCH = "2.6.0a0"
NEWER_TORCH = "On JetPack 6, docs/install.md names a newer build."


def require(name: str, fix: str) -> ModuleType:
    try:
        return import_module(name)
    except (ImportError, OSError) as error:
        raise MissingDependencyError(f"Cannot import {name} ({error}). {fix}") from error


def onnxruntime() -> ModuleType:
    return require("onnxruntime", "Install it: pip install onnxruntime (or onnxruntime-gpu, but never both).")


def tensorrt() -> ModuleType:
    return require(
        "tensorrt",
        "On a Jetson it comes with JetPack: create the virtual environment with --system-site-packages. "
        "Elsewhere: pip install tensorrt.",
    )


def family_library(name: str) -> ModuleType:
    """Ultralytics or transformers. Under an older torch, the first would unpickle a model unchecked."""
    import torch

    if torch.__version__ < FAMILY_TORCH:
        raise MissingDependencyError(
            f"Models from {name} need torch 2.6 or later, and this is {torch.__version__}. {NEWER_TORCH}"
        )
    return require(name, f'Install it: pip install ".[{name}]" in the edge-sfda folder.')
