"""The entry point. It turns every ending into an exit code and, with --json, exactly one JSON object."""

import errno
import json
import os
import signal
import sys
import traceback
from contextlib import redirect_stdout
from typing import Any

import typer

from edge_sfda.errors import DoesNotFitError, EdgeSfdaError, InputError, MissingDependencyError, TryLaterError
from edge_sfda_cli.commands import app
from edge_sfda_cli.options import variable_of
from edge_sfda_cli.summaries import Report
from edge_sfda_cli.terminal import is_follower

# Typer bundles its own Click or uses the installed one, by version, and exports only this subclass.
UsageError = typer.BadParameter.__mro__[1]
# What torch, CUDA and a Jetson's driver say when memory runs out.
OUT_OF_MEMORY_SIGNS = ("out of memory", "can't allocate memory", "bad_alloc", "NVML_SUCCESS", "ALLOC_FAILED")
TRUE_WORDS = ("1", "true", "t", "yes", "y", "on")


class Stopped(BaseException):
    """Not an Exception, so that nothing on the way up mistakes it for a failure of its own."""


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # file names need not be text
    # Under torchrun all processes reach the same answer, and the first gives it.
    with redirect_stdout(None if is_follower() else sys.stdout):
        sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    as_json = "--json" in arguments or os.environ.get(variable_of("--json"), "").lower() in TRUE_WORDS
    try:
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            report = _with_variables()(arguments or ["--help"], prog_name="edge-sfda", standalone_mode=False)
    except (Exception, Stopped) as cause:
        error = _explain(cause)
        print(f"Error: {error}", file=sys.stderr)
        if as_json:
            answer = {"ok": False, "exit_code": error.exit_code, "error": str(error)}
            if isinstance(error, DoesNotFitError) and error.smallest_budget_bytes:
                answer["smallest_budget_bytes"] = error.smallest_budget_bytes
            print(json.dumps(answer))
        return error.exit_code
    if not isinstance(report, Report):  # --help or --version, which have printed their answer
        report = Report({}, "")
    if as_json:
        print(json.dumps({"ok": not report.exit_code, "exit_code": report.exit_code, **report.data}, default=str))
    elif report.text:
        print(report.text)
    return report.exit_code


def _with_variables() -> Any:
    """One variable serves an option in every command. Click's own prefix would put the command's name in it."""
    group: Any = typer.main.get_command(app)
    for command in group.commands.values():
        for parameter in command.params:
            if parameter.param_type_name == "option":
                parameter.envvar = variable_of(parameter.opts[0])
    return group


def _stop(number: int, _frame: object) -> None:
    raise Stopped(signal.Signals(number).name)


def _explain(cause: BaseException) -> EdgeSfdaError:
    if isinstance(cause, EdgeSfdaError):
        return cause
    if isinstance(cause, Stopped):
        return TryLaterError(f"Stopped by {cause}. Earlier runs are untouched, and --resume continues a stopped one.")
    if isinstance(cause, UsageError):
        return InputError(f"{cause.format_message()} See --help.")  # type: ignore[attr-defined]
    if isinstance(cause, MemoryError) or any(sign in str(cause) for sign in OUT_OF_MEMORY_SIGNS):
        return DoesNotFitError(f"Out of memory. Free some, raise any --memory-budget, or lower --min-size. {cause}")
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return DoesNotFitError(f"The disk is full ({cause}). Free some space; --resume keeps what was saved.")
    if isinstance(cause, OSError) and cause.filename:
        return InputError(f"{cause.filename}: {cause.strerror}.")
    from edge_sfda.device.doctor import broken_install

    if fault := broken_install():
        return MissingDependencyError(f"{fault.name} does not work here: {fault.found.rstrip('.')}. {fault.fix}")
    traceback.print_exception(cause)
    return EdgeSfdaError(f"This is a bug in edge-sfda: {cause!r}")
