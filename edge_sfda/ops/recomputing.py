"""Activation checkpointing that leaves a network's state dict alone."""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint


def recompute_in_backward(block: nn.Module) -> None:
    """Keep only the block's input, and run it again when its gradient is due. It must draw no random numbers."""
    if any(parameter.requires_grad for parameter in block.parameters()):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
