"""The number type in which a detector's convolutions and matrix products run."""

import torch


def compute_type(device: torch.device, compact: bool) -> torch.dtype:
    """bfloat16 is coarser than float16, so only a compact model takes it, on a CPU that has it in hardware."""
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if compact and torch.cpu._is_avx512_bf16_supported() else torch.float32
