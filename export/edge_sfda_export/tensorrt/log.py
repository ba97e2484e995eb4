"""TensorRT's messages. Its own logger writes warnings to standard output, which would spoil --json."""

import logging
from functools import cache
from types import ModuleType
from typing import Any

log = logging.getLogger(__name__)


@cache  # TensorRT keeps the first logger that it is given for the life of the process
def trt_logger(trt: ModuleType) -> Any:
    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.WARNING):
                log.warning("TensorRT: %s", message)

    return Logger()
