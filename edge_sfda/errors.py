"""Failures that a user can act on. Each carries the exit code that scripts see."""


class EdgeSfdaError(Exception):
    exit_code = 1


class InputError(EdgeSfdaError):
    """Bad usage, or a file that cannot be used."""

    exit_code = 2


class UnreadableFrameError(InputError):
    def __init__(self, path: object, cause: str) -> None:
        super().__init__(f"Cannot read {path}: {cause}.")
        self.path, self.cause = path, cause

    def __reduce__(self) -> tuple[type, tuple[object, str]]:
        """So that it can pass between the processes of a process group."""
        return type(self), (self.path, self.cause)


class DivergedError(InputError):
    """Training on this model and these frames left it useless."""


class CannotResumeError(InputError):
    """The stopped run was doing other work, or another release saved it."""

    def __init__(self, run: object, cause: str) -> None:
        super().__init__(
            f"Cannot resume {run}: {cause}. Give what it had then, or run without --resume to start again."
        )
        self.run, self.cause = run, cause

    def __reduce__(self) -> tuple[type, tuple[object, str]]:
        return type(self), (self.run, self.cause)


class MissingDependencyError(EdgeSfdaError):
    """A package or a device is missing."""

    exit_code = 3


class DoesNotFitError(EdgeSfdaError):
    """Memory or disk ran out."""

    exit_code = 4

    def __init__(self, message: str, smallest_budget_bytes: int | None = None) -> None:
        super().__init__(message)
        self.smallest_budget_bytes = smallest_budget_bytes


class CheckFailedError(EdgeSfdaError):
    """An exported file disagrees with PyTorch, or a run may not be served."""

    exit_code = 5


class TryLaterError(EdgeSfdaError):
    """Stopped early or locked out."""

    exit_code = 75


class SuspendedError(TryLaterError):
    """Stopped between two passes, where a run can be saved for `resume`."""


class MemoryFellError(SuspendedError):
    """Other programs need the memory."""


class OverBudgetError(DoesNotFitError, SuspendedError):
    """The run outgrew its plan."""
