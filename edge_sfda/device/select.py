"""Choosing where to compute."""

import torch

from edge_sfda.device.sensors import has_nvidia_gpu
from edge_sfda.errors import InputError, MissingDependencyError


def select_device(choice: str = "auto") -> torch.device:
    if choice not in ("auto", "cpu", "cuda"):
        raise InputError(f"Unknown device {choice!r}. Choose auto, cpu or cuda.")
    if choice == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    if has_nvidia_gpu():
        raise MissingDependencyError(
            f"This machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it. Install the torch and "
            "torchvision built for its JetPack or CUDA version, or pass --device cpu."
        )
    if choice == "cuda":
        raise MissingDependencyError("--device cuda was given, but this machine has no NVIDIA GPU.")
    return torch.device("cpu")
