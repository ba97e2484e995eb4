"""Failures that a user can act on. Each carries the exit code that scripts see."""


class EdgeSfdaError(Exception):
    exit_code = 1


class InputError(EdgeSfdaError):
    """Bad usage, or a file that cannot be used."""

    exit_code = 2


class DivergedError(InputError):
    """Training on this model and these frames reached a non-finite value."""


class MissingDependencyError(EdgeSfdaError):
    """A package or a device is missing."""

    exit_code = 3


class DoesNotFitError(EdgeSfdaError):
    """Memory or disk ran out."""

    exit_code = 4


class CheckFailedError(EdgeSfdaError):
    """An exported file disagrees with PyTorch."""

    exit_code = 5


class TryLaterError(EdgeSfdaError):
    """Stopped early or locked out."""

    exit_code = 75
