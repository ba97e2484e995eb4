"""The teacher as an exponential moving average of the student."""

from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class Averaging:
    """The share of its own weights that the teacher keeps."""

    per_epoch: float = 1.0
    per_run: float = 1.0  # spread over all steps, so that short and long runs move it equally far


class WeightAverage:
    def __init__(self, teacher: nn.Module, student: nn.Module) -> None:
        pairs = zip(teacher.parameters(), student.parameters(), strict=True)
        moving = [(slow, fast) for slow, fast in pairs if fast.requires_grad]
        self.teacher_tensors: list[torch.Tensor] = [slow for slow, _ in moving]
        self._student_tensors: list[torch.Tensor] = [fast for _, fast in moving]

    @torch.no_grad()
    def update(self, keep: float) -> None:
        """teacher = keep × teacher + (1 - keep) × student"""
        if keep < 1:
            torch._foreach_lerp_(self.teacher_tensors, self._student_tensors, 1 - keep)
