"""Importing Ultralytics so that it stays offline, installs nothing, and leaves the process as it found it."""

import os
import sys
import uuid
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
        _keeping_allow_list(),
        _keeping_opencv_threads(),
        TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ, SETTINGS, YOLO_CONFIG_DIR=scratch),
        mock.patch.object(torch, "save", torch.save),
        mock.patch.object(Image, "open", Image.open),
        mock.patch.object(uuid, "getnode", int),  # its settings file names the machine, by running `ip link`
        torch._tensor_str.printoptions(),
        np.printoptions(),
        warnings.catch_warnings(),
    ):
        yield


@contextmanager
def _keeping_allow_list() -> Iterator[None]:
    """Each load adds to what every later torch.load(weights_only=True) may build."""
    allowed = torch.serialization.get_safe_globals()
    try:
        yield
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(allowed)


@contextmanager
def _keeping_opencv_threads() -> Iterator[None]:
    """Its import turns them off, which would slow a program that calls us and uses OpenCV itself."""
    opencv = sys.modules.get("cv2")
    threads = opencv and opencv.getNumThreads()
    try:
        yield
    finally:
        if opencv and opencv.getNumThreads() != threads:
            opencv.setNumThreads(threads)
