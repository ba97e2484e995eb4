"""Choosing where to compute."""

from pathlib import Path

import torch

from edge_sfda.errors import InputError, MissingDependencyError

# A Jetson has the release file or one of the Tegra nodes; other machines have numbered nodes.
NVIDIA_HARDWARE = ("etc/nv_tegra_release", "dev/nvgpu", "dev/nvhost-gpu", "dev/nvidia[0-9]*")


def select_device(choice: str = "auto", root: Path = Path("/")) -> torch.device:
    if choice not in ("auto", "cpu", "cuda"):
        raise InputError(f"Unknown device {choice!r}. Choose auto, cpu or cuda.")
    if choice == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    if any(any(root.glob(pattern)) for pattern in NVIDIA_HARDWARE):
        raise MissingDependencyError(
            f"This machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it. Install the torch and "
            "torchvision built for its JetPack or CUDA version, or pass --device cpu."
        )
    if choice == "cuda":
        raise MissingDependencyError("--device cuda was given, but this machine has no NVIDIA GPU.")
    return torch.device("cpu")
