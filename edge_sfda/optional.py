"""Importing the packages that users install separately."""

from importlib import import_module
from types import ModuleType

from edge_sfda.errors import MissingDependencyError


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
