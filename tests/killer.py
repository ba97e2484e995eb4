"""Runs `adapt` whole, then again through real signals, and prints each attempt's exit code.

Every attempt is a fork of this process, which has imported torch, so that many kills take only seconds.
"""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch._dynamo  # noqa: F401  # the optimizer would import it in every attempt

import edge_sfda.adaptation.adapt  # noqa: F401
from edge_sfda.adaptation.recipes import DEFAULT, RECIPES
from edge_sfda_cli.main import main

# At the usual rate a random model loses its detections, which is refused.
RECIPES["small"] = replace(DEFAULT, gating=None, schedule=replace(DEFAULT.schedule, epochs=3, batch_size=3, rate=1e-5))
COMMAND = ["adapt", *sys.argv[1:], "--recipe", "small", "--device", "cpu", "--resume"]


def appears(pattern):
    return lambda: any(Path("broken").glob(f"*/{pattern}"))


def saved(times):
    stamps = set()

    def reached():
        with suppress(FileNotFoundError):
            stamps.update(file.stat().st_mtime_ns for file in Path("broken").glob("*/checkpoint.pt"))
        return len(stamps) > times

    return reached


def attempt(runs, stop=None, due=None):
    for draft in Path(runs).glob("*/.checkpoint.pt.*.partial"):  # an old one would look like a write under way
        draft.rename(draft.with_name(f".old{draft.name}"))
    if not (child := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.argv = ["edge-sfda", *COMMAND, "--runs", runs, "--checkpoint-every", "0.001s" if stop else "1h"]
        main()
    while stop and not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if due():
            os.kill(child, stop)
            break
        time.sleep(0.001)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


STOPS = [
    (signal.SIGKILL, appears("sample")),
    (signal.SIGTERM, saved(2)),
    (signal.SIGKILL, saved(8)),
    (signal.SIGKILL, appears(".checkpoint.pt.*.partial")),
    (signal.SIGINT, saved(2)),
    (signal.SIGKILL, saved(3)),
    (signal.SIGKILL, appears(".model.pth.*.partial")),
    (signal.SIGKILL, appears("model.pth")),
]
print(json.dumps([attempt("whole"), *(attempt("broken", *stop) for stop in STOPS), attempt("broken")]))
