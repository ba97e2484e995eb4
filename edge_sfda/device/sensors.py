"""A Jetson's name, power mode, temperature and power draw. What a device does not show is None."""

import os
import re
from pathlib import Path

ROOT_VARIABLE = "EDGE_SFDA_SYSTEM_ROOT"  # for a container that sees the host's files elsewhere
CHIP_ZONES = re.compile(r"(cpu|gpu|soc\d*|tj)-therm(al)?", re.IGNORECASE)
WHOLE_MODULE_RAIL = "VDD_IN"
HOTTEST = 85.0  # °C at which work pauses; an Orin throttles at 99
# A Jetson has the release file or one of the Tegra nodes; other machines have numbered nodes.
NVIDIA_HARDWARE = ("etc/nv_tegra_release", "dev/nvgpu", "dev/nvhost-gpu", "dev/nvidia[0-9]*")


def system_root() -> Path:
    return Path(os.environ.get(ROOT_VARIABLE) or "/")


def has_nvidia_gpu() -> bool:
    return any(any(system_root().glob(pattern)) for pattern in NVIDIA_HARDWARE)


def board() -> str | None:
    return _read(system_root() / "proc/device-tree/model").rstrip("\0") or None


def l4t_release() -> str | None:
    found = re.search(r"R(\d+).*?REVISION: ([\d.]+)", _read(system_root() / "etc/nv_tegra_release"))
    return f"{found[1]}.{found[2]}" if found else None


def power_mode() -> str | None:
    """By name, because a mode's number means another wattage on each module."""
    if not (status := re.search(r"pmode:(\d+)", _read(system_root() / "var/lib/nvpmodel/status"))):
        return None
    modes = _read(system_root() / "etc/nvpmodel.conf")
    named = re.search(rf"^\s*<\s*POWER_MODEL\s+ID={int(status[1])}\s+NAME=([^\s>]+)", modes, re.MULTILINE)
    return named[1] if named else f"mode {int(status[1])}"


def celsius() -> float | None:
    """Of the hottest part of the chip. Other zones can show a fixed value, or fail."""
    zones = system_root().glob("sys/class/thermal/thermal_zone*")
    readings = [_number(zone / "temp") for zone in zones if CHIP_ZONES.fullmatch(_read(zone / "type"))]
    return max((reading / 1000 for reading in readings if reading is not None), default=None)


def watts() -> float | None:
    rails = {}
    for monitor in system_root().glob("sys/bus/i2c/drivers/ina3221/*-0040/hwmon/hwmon*"):
        for channel in (1, 2, 3):
            label = _read(monitor / f"in{channel}_label")
            millivolts, milliamps = (_number(monitor / f"{kind}{channel}_input") for kind in ("in", "curr"))
            if label != "NC" and millivolts is not None and milliamps is not None:
                rails[label] = millivolts * milliamps / 1e6
    return rails.get(WHOLE_MODULE_RAIL, sum(rails.values())) if rails else None


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except (OSError, ValueError, TypeError):  # a sensor that is powered down raises any of these
        return ""


def _number(path: Path) -> int | None:
    text = _read(path)
    return int(text) if text.removeprefix("-").isdecimal() else None
