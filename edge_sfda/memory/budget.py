"""The memory that a run may take, and the watch that stops it before anything else suffers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from pydantic import ByteSize, TypeAdapter, ValidationError

from edge_sfda.device.headroom import memory_pools
from edge_sfda.device.memory import PeakMemory, resident_bytes
from edge_sfda.errors import InputError, MemoryFellError, OverBudgetError
from edge_sfda.memory.allocator import Trimmer, release_unused

SAFE_SHARE = 0.75  # of what is free, when no budget is given
OOM_SCORE, FIRST_TO_DIE = Path("/proc/self/oom_score_adj"), "1000"
LOADING_BYTES = 40_000_000  # of torch's own code that loading pages in, which every plan allows for
CUDA_CONTEXT_BYTES = 300_000_000  # an allowance: neither torch nor the kernel reports it


def parse_budget(budget: str | int | None) -> int | None:
    if budget is None:
        return None
    try:
        size = int(TypeAdapter(ByteSize).validate_python(budget))
    except (ValidationError, OverflowError):
        size = 0
    if size < 1_000_000:
        raise InputError(f"--memory-budget {budget} is not a size with its unit, such as 1.5GB or 900MB.")
    return size


def gigabytes(size: float) -> str:
    """Rounded up, and written as --memory-budget reads it."""
    return f"{math.ceil(size / 1e7) / 100:.2f}GB"


class Budget:
    """Make it before loading anything: what the process holds then is the floor."""

    def __init__(self, asked: int | None, device: torch.device, peak: PeakMemory, resumable: bool = True) -> None:
        self.asked, self.device, self.peak = asked, device, peak
        self._unseen = 0
        self._again = "Run the same command " + ("with --resume" if resumable else "again")
        release_unused()
        pools = memory_pools()
        spare = min(pool.free - pool.reserve for pool in pools)
        if not asked:
            spare = min(spare, int(SAFE_SHARE * min(pool.free for pool in pools)))
        within_reach = resident_bytes() + spare
        if device.type == "cuda":
            _load_cuda_libraries(device)
        self.floor = self._host_bytes()
        if device.type == "cuda" and not torch.cuda.get_device_properties(device).is_integrated:
            within_reach = min(within_reach, self.floor + torch.cuda.mem_get_info()[0])
        self.limit = min(asked or within_reach, within_reach)
        self.hold_to(self.limit)

    def count_libraries(self, weight_bytes: int) -> None:
        """Call after loading a model: what its family imported stays, and so belongs to the floor."""
        release_unused()
        self.floor = max(self.floor, self._host_bytes() - weight_bytes - LOADING_BYTES)

    def hold_to(self, ceiling: int) -> None:
        """Keep freed memory from taking the process past it."""
        self.peak.on_sample = Trimmer(ceiling)

    @contextmanager
    def counting(self, size: int) -> Iterator[None]:
        """Count GPU memory that TensorRT or ONNX Runtime takes, which neither the kernel nor torch reports."""
        self._unseen += size
        try:
            yield
        finally:
            self._unseen -= size

    def left(self) -> int:
        return self.limit - self._host_bytes()

    def check(self) -> None:
        for pool in memory_pools():
            if pool.free < pool.reserve / 2:
                raise MemoryFellError(
                    f"Stopped because only {pool.free / 1e6:.0f}MB of memory is free. {self._again} when there is more."
                )
        on_gpu = torch.cuda.max_memory_reserved() if self.device.type == "cuda" else 0
        used = max(self.peak.bytes, self._host_bytes() + on_gpu)
        if self.asked and used > self.asked:
            raise OverBudgetError(
                f"Stopped because memory reached {gigabytes(used)}, which is more than was planned and over the "
                f"budget. {self._again}, with a larger --memory-budget."
            )

    def _host_bytes(self) -> int:
        """All but torch's tensors on the GPU."""
        return resident_bytes() + self._unseen + (CUDA_CONTEXT_BYTES if self.device.type == "cuda" else 0)


@contextmanager
def first_to_die() -> Iterator[None]:
    """If the kernel must kill something, let it be this process."""
    before = OOM_SCORE.read_text()
    with suppress(OSError):  # some sandboxes mount /proc read-only
        OOM_SCORE.write_text(FIRST_TO_DIE)
    try:
        yield
    finally:
        with suppress(OSError):
            OOM_SCORE.write_text(before)


def _load_cuda_libraries(device: torch.device) -> None:
    """cuDNN and cuBLAS load on first use, and their size differs by device, so it is measured with the floor."""
    kernel = torch.ones(8, 8, 3, 3, dtype=torch.float16, device=device, requires_grad=True)
    features = torch.nn.functional.conv2d(kernel, kernel, padding=1).flatten(1)
    (features @ features.T).sum().backward()
