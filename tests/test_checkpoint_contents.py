"""What training scripts save beside their weights, in each of the forms that torch.save can give it."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import os
import random
import sys
import types
import zipfile
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch

from edge_sfda.errors import InputError, MissingDependencyError
from edge_sfda.files import sha256
from edge_sfda.models.checkpoints.state_dict import read_weights
from edge_sfda.models.torchvision.published import fetch

FORMATS = pytest.mark.parametrize("archive", [True, False], ids=["zip", "stream"])
Score = collections.namedtuple("Score", "epoch value")


class Stage(enum.Enum):
    FIT = "fit"


class History(list):
    pass


@dataclasses.dataclass
class Config:
    @dataclasses.dataclass(slots=True)
    class Solver:
        rate: float

    solver: Solver


@pytest.fixture
def network():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))


@pytest.fixture
def saved(tmp_path):
    def save(content, archive=True, protocol=2):
        torch.save(content, tmp_path / "m.pth", pickle_protocol=protocol, _use_new_zipfile_serialization=archive)
        return tmp_path / "m.pth"

    return save


def assert_holds(path, state):
    torch.testing.assert_close(read_weights(path, ["0.weight"]), dict(state), rtol=0, atol=0)


def training_state(network):
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [8, 11])
    network(torch.rand(2, 3, 5, 5)).sum().backward()
    optimizer.step()
    return {
        "optimizer": optimizer.state_dict(),
        "schedule": [schedule.state_dict(), optimizer],
        "random": (random.getstate(), np.random.get_state(), np.random.default_rng(0), torch.get_rng_state()),
        "numpy": [np.float64(0.6), np.int32(3), np.eye(2), np.array(["a", None]), np.dtype("f2")],
        "paths": {Path("a"): PureWindowsPath("C:/b")},
        "times": [datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone.utc), datetime.timedelta(1)],
        "sets": [{Stage.FIT, 1}, frozenset("ab"), range(3), b"\xff", bytearray(b"a"), 1j],
        Stage.FIT: collections.defaultdict(list, loss=collections.deque([Score(1, 0.5)]), best=History([1])),
        "args": [argparse.Namespace(device=torch.device("cpu")), types.SimpleNamespace(kind=torch.half)],
        "code": [functools.partial(max, 1), torch.nn.ReLU, torch.nn.CrossEntropyLoss(torch.ones(2))],
        "sparse": torch.eye(2).to_sparse(),
    }


@FORMATS
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_values_beside_the_weights_are_passed_over(archive, protocol, network, saved):
    content = training_state(network) | {"model": network.state_dict()}
    content["itself"] = content
    if protocol > 1:
        content["config"] = Config(Config.Solver(0.1))
    assert_holds(saved(content, archive, protocol), network.state_dict())


def test_the_library_of_an_object_need_not_be_installed(network, saved, monkeypatch):
    library = types.ModuleType("absent_library")
    library.AttributeDict = type("AttributeDict", (dict,), {"__module__": library.__name__})
    library.Node = type("Node", (), {"__module__": library.__name__})
    node = library.Node()
    node.parent = library.AttributeDict(child=node)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, library.__name__, library)
        path = saved(library.AttributeDict(hyper_parameters=node.parent, state_dict=network.state_dict()))
    assert_holds(path, network.state_dict())


@FORMATS
def test_code_beside_the_weights_does_not_run(archive, network, saved, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert_holds(saved({"hook": MakesAFolder(), "model": network.state_dict()}, archive), network.state_dict())
    assert not (tmp_path / "ran").exists()


@FORMATS
@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: {"model": model}, lambda model: [model, 3]])
def test_a_whole_model_is_refused(archive, wrap, network, saved):
    with pytest.raises(InputError, match=r"m\.pth holds a pickled.*Sequential.*state_dict"):
        read_weights(saved(wrap(network), archive), ["0.weight"])


@FORMATS
def test_every_form_of_a_dense_tensor_is_read(archive, saved):
    flat, marked = torch.rand(24), torch.rand(2)
    marked.note = "frozen"
    state = {
        "0.weight": torch.nn.Parameter(torch.rand(2, 3, 2, 2).contiguous(memory_format=torch.channels_last)),
        "slice": flat[4:10],
        "transposed": flat.view(4, 6).T,
        "marked": marked,
        "empty": torch.zeros(0),
        "scalar": torch.tensor(7),
        **{str(kind): flat.to(kind) for kind in (torch.half, torch.bfloat16, torch.double, torch.bool)},
    }
    assert_holds(saved(state, archive), state)


def test_a_type_without_a_storage_class_is_read(saved):
    values = torch.tensor([0.5, 2.0])
    path = saved({"0.weight": values.to(torch.float8_e4m3fn)})
    assert torch.equal(read_weights(path, ["0.weight"])["0.weight"].float(), values)


def test_weights_that_are_not_dense_are_named(saved):
    with pytest.raises(InputError, match=r"m\.pth.*not plain tensors \(sparse"):
        read_weights(saved({"0.weight": torch.eye(2).to_sparse()}), ["0.weight"])


def test_an_archive_that_was_packed_again_is_read(network, saved, tmp_path):
    with (
        zipfile.ZipFile(saved(network.state_dict())) as original,
        zipfile.ZipFile(tmp_path / "packed.pth", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in original.namelist():
            packed.writestr(name, original.read(name))
    assert_holds(tmp_path / "packed.pth", network.state_dict())


@FORMATS
def test_a_file_is_refused_wherever_it_is_cut(archive, network, saved):
    path = saved(network.state_dict(), archive)
    whole = path.read_bytes()
    for length in (*range(1, len(whole), 37), len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="cut off"):
            read_weights(path, ["0.weight"])


def test_published_weights_are_fetched_once_and_checked(network, saved, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    path = saved(network.state_dict(), archive=False)
    wrong = path.rename(tmp_path / "net-00000000.pth")
    with pytest.raises(MissingDependencyError, match="hash"):
        fetch(types.SimpleNamespace(url=wrong.as_uri()), "0.weight")
    right = wrong.rename(tmp_path / f"net-{sha256(wrong)[:8]}.pth")
    for _ in range(2):
        assert fetch(types.SimpleNamespace(url=right.as_uri()), "0.weight").keys() == network.state_dict().keys()
        right.unlink(missing_ok=True)
