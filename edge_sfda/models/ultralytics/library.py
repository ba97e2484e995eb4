"""Importing Ultralytics so that it stays offline, installs nothing, and leaves the process as it found it."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from tempfile import TemporaryDirectory
from types import ModuleType
from unittest import mock

import numpy as np
import torch
from PIL import Image

from edge_sfda import optional

SETTINGS = {"ULTRALYTICS_SAFE_LOAD": "1", "YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_VERBOSE": "0"}


def ultralytics(module: str) -> ModuleType:
    """Such as "nn.tasks"."""
    with undisturbed():
        optional.family_library("ultralytics")
        return import_module(f"ultralytics.{module}")


@contextmanager
def undisturbed() -> Iterator[None]:
    """It replaces torch.save and Image.open, sets variables and print options, and writes a settings file."""
    with (
        TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ, SETTINGS, YOLO_CONFIG_DIR=scratch),
        mock.patch.object(torch, "save", torch.save),
        mock.patch.object(Image, "open", Image.open),
        torch._tensor_str.printoptions(),
        np.printoptions(),
        warnings.catch_warnings(),
    ):
        yield
