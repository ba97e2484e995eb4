"""A script: use a YOLO in a fresh process, and print all that this did to the process or tried to do outside it."""

import json
import logging
import os
import pathlib
import sys
import threading
import warnings

import cv2
import numpy as np
import torch
from PIL import Image

from edge_sfda.models.registry import load_model
from edge_sfda.structures import Target

OUTSIDE = ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto", "subprocess.", "os.system")
attempts = []


def refuse(event, arguments):
    if event.startswith(OUTSIDE):
        attempts.append(f"{event}{arguments}")
        raise OSError("refused")


def state():
    return {
        "functions": (torch.save, torch.load, Image.open, cv2.imread, cv2.imwrite, pathlib.WindowsPath),
        "variables": dict(os.environ),
        "threads": (torch.get_num_threads(), cv2.getNumThreads(), threading.active_count()),
        "allow-list": set(torch.serialization.get_safe_globals()),
        "print options": (np.get_printoptions(), dict(vars(torch._tensor_str.PRINT_OPTS))),
        "warnings": list(warnings.filters),
        "logging": (list(logging.root.handlers), logging.root.level),
        "streams": (sys.stdout, sys.stderr, sys.excepthook),
    }


if __name__ == "__main__":
    torch.set_num_threads(2)
    cv2.setNumThreads(3)
    before, cpu = state(), torch.device("cpu")
    sys.addaudithook(refuse)
    model, box = load_model(sys.argv[1]), torch.tensor([[8.0, 8, 40, 40]])
    model.detector(cpu).loss([torch.rand(3, 64, 64)], [Target(box, torch.tensor([1]), box[:0])])
    model.stock(cpu)(torch.zeros(3, 50, 70, dtype=torch.uint8))
    model.save(pathlib.Path(sys.argv[2]))
    print(json.dumps(attempts + [f"{key}: {now}" for key, now in state().items() if now != before[key]]))
