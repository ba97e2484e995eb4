"""How much memory is free for us, on the machine and under each cgroup limit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")
RESERVE_SHARE, LARGEST_RESERVE = 0.06, 300_000_000
# By cgroup version: where it is mounted, its limit and usage files, and the prefix of its statistics.
CGROUP_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "")
CGROUP_V1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


@dataclass(frozen=True)
class Pool:
    total: int
    free: int  # counting cached files, which the kernel drops on demand

    @property
    def reserve(self) -> int:
        """What is always left to other programs."""
        return min(int(RESERVE_SHARE * self.total), LARGEST_RESERVE)


def memory_pools() -> list[Pool]:
    machine = _table(ROOT / "proc/meminfo")
    # The kernel counts its contiguous area as available, but a Jetson's GPU and video decoder cannot do without it.
    free = max(0, machine["MemAvailable:"] - machine.get("CmaFree:", 0))
    return [Pool(1024 * machine["MemTotal:"], 1024 * free), *_cgroup_pools()]


def _cgroup_pools() -> Iterator[Pool]:
    """Any group above ours may set the limit, and a container sees only some of them."""
    membership = ROOT / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, prefix = CGROUP_V1 if controllers else CGROUP_V2
        group = Path(name.lstrip("/"))
        for folder in (ROOT / mount / level for level in (group, *group.parents)):
            with suppress(OSError, ValueError, KeyError):  # no such level here, or its limit is "max"
                limit, usage = (int((folder / file).read_text()) for file in (limit_file, usage_file))
                statistics = _table(folder / "memory.stat")
                cached = statistics[f"{prefix}active_file"] + statistics[f"{prefix}inactive_file"]
                yield Pool(limit, limit - usage + cached)


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
