"""The number type in which a detector's convolutions and matrix products run."""

import torch


def compute_type(device: torch.device, compact: bool) -> torch.dtype:
    """bfloat16 is coarser than float16, so only a compact model takes it, on a CPU that has it in hardware."""
    if device.type == "cuda":
        return torch.float16
    # The second call is private, and JetPack 6's torch may lack it. No Arm CPU gets that far.
    in_hardware = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if compact and in_hardware else torch.float32


def mixed_precision(device: torch.device, precision: torch.dtype) -> torch.autocast:
    enabled = precision != torch.float32
    # Cached casts would keep a second copy of every trained weight.
    return torch.autocast(device.type, precision if enabled else None, enabled, cache_enabled=False)
