"""Two gloo processes on loopback, against one process with the same total batch."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch

from edge_sfda.models.registry import load_model


def two_processes(*arguments):
    """The one JSON object that it prints."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={port}", "-m", "edge_sfda_cli", *map(str, arguments), "--json"]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["supervised", "sigma"])
def test_two_processes_train_the_weights_of_one(method, cli, starve, trained, demo, frames):
    # Of six frames, the first batch is shared unevenly, and the second leaves one process without any.
    command = ["train", "--images", frames, "--labels", frames.with_suffix(".json"), "--model", trained]
    command += ["--method", method, "--batch-size", 5, "--epochs", 2, "--device", "cpu"]
    command += ["--target-images", demo / "test-clear"] * (method == "sigma")
    one = cli(*command, "--runs", "one")
    starve(2)  # so that the two also take over a stopped run
    cli(*command, "--runs", "two", expect=75)
    two = two_processes(*command, "--runs", "two", "--resume")

    assert (two["ok"], two["run"], two["resumed_from_step"], two["images_trained"]) == (True, "two/0001", 1, 12)
    torch.testing.assert_close(two["epoch_losses"], one["epoch_losses"], rtol=0.01, atol=1e-4)
    assert ("node_domain" in two["epoch_losses"][1]) == (method == "sigma")
    source, alone, shared = (load_model(path).weights for path in (trained, one["model"], two["model"]))
    moved, apart = (torch.cat([(alone[key] - own[key]).flatten() for key in own]).norm() for own in (source, shared))
    assert apart < 0.02 * moved
