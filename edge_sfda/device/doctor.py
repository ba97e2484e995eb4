"""The `doctor` job: what this device has, what is wrong, and how to fix it. It must work when torch does not."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from edge_sfda import optional
from edge_sfda.device import sensors
from edge_sfda.device.cuda_provider import CUDA, has_cuda_provider
from edge_sfda.device.headroom import memory_pools
from edge_sfda.device.memory import resident_bytes
from edge_sfda.errors import DoesNotFitError, MissingDependencyError

Status = Literal["ok", "warning", "fault"]
Finding = tuple[Status, str] | tuple[Status, str, str]

OLDEST_TORCH, OLDEST_TENSORRT, OLDEST_L4T = (2, 5), (10, 3), (36, 4)
# What the smallest model takes.
LEAST_MEMORY, LEAST_DISK = 1_200_000_000, 500_000_000
FAMILY_LIBRARIES = ("ultralytics", "transformers")
MATCHED_PAIR = (
    "Install torch and torchvision together, as a matched pair. On a Jetson, take the pair built for its JetPack."
)


@dataclass(frozen=True)
class Check:
    name: str
    status: Status  # a warning limits some commands, and a fault stops adapting or exporting
    found: str
    fix: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    checks: list[Check]

    @property
    def exit_code(self) -> int:
        faults = {check.name for check in self.checks if check.status == "fault"}
        return (
            MissingDependencyError.exit_code
            if faults - {"memory", "disk"}
            else DoesNotFitError.exit_code * bool(faults)
        )


def doctor(runs: str | Path = "runs", device: str = "auto") -> Diagnosis:
    """Disk space is checked where the workspace `runs` is, or would be."""
    return Diagnosis([_check(name, *how) for name, how in _examinations(Path(runs), device).items()])


def broken_install() -> Check | None:
    """The first fault among the libraries that every job needs. It explains errors that would look like bugs."""
    examinations = _examinations(Path(), "auto")
    checks = (_check(name, *examinations[name]) for name in ("torch", "numpy", "torchvision"))
    return next((check for check in checks if check.status == "fault"), None)


def _examinations(runs: Path, device: str) -> dict[str, tuple[Callable[[], Finding], str]]:
    """Each with the fix for its raising an error."""
    return {
        "jetpack": (_jetpack, ""),
        "torch": (_torch, MATCHED_PAIR),
        "numpy": (_numpy, "Install the NumPy that this torch was built for. On JetPack 6: pip install 'numpy<2'."),
        "cuda": (lambda: _cuda(device), MATCHED_PAIR),
        "torchvision": (lambda: _torchvision(device), MATCHED_PAIR),
        "families": (_families, MATCHED_PAIR),
        "onnxruntime": (_onnxruntime, "Install it: pip install onnxruntime."),
        "tensorrt": (_tensorrt, "Reinstall the TensorRT that belongs to this JetPack or CUDA version."),
        "memory": (_memory, "Mount /proc."),
        "disk": (lambda: _disk(runs), "Choose another folder with --runs."),
        "temperature": (_temperature, ""),
    }


def _check(name: str, examine: Callable[[], Finding], fix: str) -> Check:
    try:
        return Check(name, *examine())
    except Exception as error:  # a broken install can raise anything
        return Check(name, "fault", (str(error) or repr(error)).strip().splitlines()[0], fix)


def _jetpack() -> Finding:
    if not (release := sensors.l4t_release()):
        return "ok", "not a Jetson"
    found = f"{sensors.board() or 'a Jetson'}, L4T {release}, power mode {sensors.power_mode() or 'unknown'}"
    return ("ok", found) if _numbers(release) >= OLDEST_L4T else ("fault", found, "Upgrade to JetPack 6.1 or later.")


def _torch() -> Finding:
    import torch

    found = f"{torch.__version__}, built {f'for CUDA {torch.version.cuda}' if torch.version.cuda else 'without CUDA'}"
    return (
        ("ok", found)
        if _numbers(torch.__version__) >= OLDEST_TORCH
        else ("fault", found, "Install torch 2.5 or later.")
    )


def _numpy() -> Finding:
    import numpy
    import torch

    torch.from_numpy(numpy.ones(1)).numpy()  # a torch that was built for NumPy 1 imports under NumPy 2, and fails here
    return "ok", f"{numpy.__version__}; it shares arrays with torch"


def _cuda(device: str) -> Finding:
    import torch

    from edge_sfda.device.select import select_device

    try:
        if select_device(device).type == "cpu":
            return "ok", "not used; everything runs on the CPU"
    except MissingDependencyError as error:
        return "fault", "torch cannot use a GPU", str(error)
    ones = torch.ones(1, 1, 4, 4, device="cuda")
    torch.conv2d(ones, ones).item()  # a build that lacks this GPU's kernels fails only here
    return "ok", torch.cuda.get_device_name()


def _torchvision(device: str) -> Finding:
    import torch
    import torchvision

    where = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
    boxes = torch.tensor([[0.0, 0, 2, 2]] * 2, device=where)
    torchvision.ops.nms(boxes, boxes[:, 0], 0.5).tolist()
    torchvision.ops.roi_align(torch.ones(1, 1, 4, 4, device=where), [boxes], 2).tolist()
    return "ok", f"{torchvision.__version__}; its compiled operators run on {where}"


def _families() -> Finding:
    import torch

    installed = [name for name in FAMILY_LIBRARIES if find_spec(name)]
    found = f"torchvision{''.join(f', {name}' for name in installed)}"
    if torch.__version__ < optional.FAMILY_TORCH:
        too_old = f"torchvision alone: YOLO and DETR need torch 2.6, and this is {torch.__version__}"
        return "warning", too_old, f"To adapt those, upgrade torch and torchvision. {optional.NEWER_TORCH}"
    missing = [name for name in FAMILY_LIBRARIES if name not in installed]
    return "ok", found + f"; not installed: {', '.join(missing)}" * bool(missing)


def _onnxruntime() -> Finding:
    import onnxruntime

    providers = onnxruntime.get_available_providers()
    found = f"{onnxruntime.__version__}, with {', '.join(providers)}"
    if {"onnxruntime", "onnxruntime-gpu"} <= {str(each.name).replace("_", "-") for each in distributions()}:
        return "fault", f"{found}; two builds overwrite each other", "Uninstall both, then install only one."
    if sensors.has_nvidia_gpu() and CUDA not in providers:
        return "warning", found, "To run .onnx files on the GPU, install onnxruntime-gpu in place of onnxruntime."
    if sensors.has_nvidia_gpu() and not has_cuda_provider():
        return "warning", f"{found}; its CUDA provider does not run", "Install the build for this CUDA and cuDNN."
    return "ok", found


def _tensorrt() -> Finding:
    try:
        version = optional.tensorrt().__version__
    except MissingDependencyError as error:
        return (
            ("warning", "missing, so --trt will fail", str(error)) if sensors.has_nvidia_gpu() else ("ok", "not needed")
        )
    return (
        ("ok", version)
        if _numbers(version) >= OLDEST_TENSORRT
        else ("fault", version, "Install TensorRT 10.3 or later.")
    )


def _memory() -> Finding:
    pool = min(memory_pools(), key=lambda pool: pool.free)
    found = f"{pool.free / 1e9:.1f} of {pool.total / 1e9:.1f} GB free"
    if pool.free + resident_bytes() < LEAST_MEMORY:  # torch is loaded by now, and a run would count that
        return "fault", found, "Stop other programs, such as the desktop, or raise the cgroup's limit."
    return "ok", found


def _disk(runs: Path) -> Finding:
    place = next(folder for folder in (runs.absolute(), *runs.absolute().parents) if folder.exists())
    free = shutil.disk_usage(place).free
    found = f"{free / 1e9:.1f} GB free in {place}"
    if not (place.is_dir() and os.access(place, os.W_OK | os.X_OK)):
        return "fault", f"cannot write in {place}", "Choose another folder with --runs, or change its owner."
    if free < LEAST_DISK:
        return "fault", found, "Free some space, or keep fewer runs with `edge-sfda promote --keep`."
    return "ok", found


def _temperature() -> Finding:
    if (celsius := sensors.celsius()) is None:
        return "ok", "no sensor, so runs never pause for heat"
    if celsius >= sensors.HOTTEST:
        return "warning", f"{celsius:.0f} °C, so a run would pause", "Check the fan, or choose a lower power mode."
    return "ok", f"{celsius:.0f} °C"


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])
