"""The packages that users install separately, because the right build depends on the machine."""

from importlib import import_module
from types import ModuleType

from edge_sfda.errors import MissingDependencyError


def onnxruntime() -> ModuleType:
    return _require("onnxruntime", "Install it: pip install onnxruntime (or onnxruntime-gpu, but never both).")


def tensorrt() -> ModuleType:
    return _require(
        "tensorrt",
        "On a Jetson it comes with JetPack: create the virtual environment with --system-site-packages. "
        "Elsewhere: pip install tensorrt.",
    )


def _require(name: str, fix: str) -> ModuleType:
    try:
        return import_module(name)
    except (ImportError, OSError) as error:
        raise MissingDependencyError(f"Cannot import {name} ({error}). {fix}") from error
