"""The two formats of `torch.save`: a ZIP archive, and the plain stream from before torch 1.6.

torch's safe loader stops at any class that it does not know, reads only one pickle protocol, and has dropped the
stream. Before torch 2.6 a crafted file could also make it run code.
"""

import io
import pickle
import struct
import sys
import zipfile
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor
from torch.serialization import MAGIC_NUMBER, StorageType

from edge_sfda.models.checkpoints.inert_pickle import Pickled, unpickle

ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the two fields between it and the data
STREAM_HEADER = struct.Struct("<q")  # the number of elements that follow
PLAIN_TENSORS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
WRAPPED_TENSORS = ("_rebuild_parameter", "_rebuild_parameter_with_state", "_rebuild_device_tensor_from_cpu_tensor")


class UnusualTensorError(ValueError):
    """It is quantised or sparse, say, or was saved without its values."""


class _Storage(NamedTuple):
    key: str
    dtype: torch.dtype
    first: int  # element


def is_tensor(value: object) -> bool:
    return isinstance(value, Pickled) and value.name.startswith(("torch._utils._rebuild", "torch._tensor._rebuild"))


class TorchFile:
    """`content` is what was saved, with a `Pickled` for each object. Only the tensors that are asked for are read."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size = file, file.seek(0, io.SEEK_END)
        self._archive: zipfile.ZipFile | None = None
        self._members: dict[str, zipfile.ZipInfo] = {}
        self._spans: dict[str, tuple[int, int]] = {}  # each storage's start and length in a stream
        self._item_sizes: dict[str, int] = {}
        self._storages: dict[str, Tensor] = {}
        self._byte_order = "little"
        file.seek(0)
        start = file.read(2)
        file.seek(0)
        if not start.startswith((b"PK", pickle.PROTO, pickle.LONG)):  # other bytes could pass for a vast length
            raise ValueError("not written by torch.save")
        self.content = self._open_archive() if start == b"PK" else self._open_stream()

    def tensor(self, saved: Pickled) -> Tensor:
        kind, arguments = saved.name.rpartition(".")[2], saved.arguments
        if kind in WRAPPED_TENSORS:
            return self.tensor(arguments[0])
        if kind.startswith("_rebuild_from_type"):  # a subclass, or a tensor with attributes
            return self.tensor(arguments[0](*arguments[2]))
        # A last argument that is a filled dict marks the values as negated or conjugated.
        if kind not in PLAIN_TENSORS or (isinstance(arguments[-1], dict) and arguments[-1]):
            raise UnusualTensorError(kind.removeprefix("_rebuild_"))
        storage, offset, shape, strides = arguments[:4]
        dtype = vars(torch)[arguments[6].name.removeprefix("torch.")] if kind.endswith("v3") else storage.dtype
        if not isinstance(dtype, torch.dtype):
            raise ValueError("not a number type")
        if storage.key not in self._storages:
            self._storages[storage.key] = self._read(storage.key, dtype)
        return self._storages[storage.key].view(dtype).as_strided(shape, strides, storage.first + offset)

    def _open_archive(self) -> Any:
        self._archive = zipfile.ZipFile(self._file)
        # All lie in one folder, which is named after the file as it was first saved.
        self._members = {each.filename.partition("/")[2]: each for each in self._archive.infolist()}
        if "byteorder" in self._members:
            self._byte_order = self._archive.read(self._members["byteorder"]).decode()
        return unpickle(io.BytesIO(self._archive.read(self._members["data.pkl"])), self._referenced)

    def _open_stream(self) -> Any:
        if unpickle(self._file) != MAGIC_NUMBER:
            raise ValueError("not written by torch.save")
        _version, _system = unpickle(self._file), unpickle(self._file)
        content = unpickle(self._file, self._referenced)
        for key in unpickle(self._file):
            [count] = STREAM_HEADER.unpack(self._file.read(STREAM_HEADER.size))
            self._spans[key] = self._file.tell(), count * self._item_sizes[key]
            self._file.seek(self._spans[key][1], io.SEEK_CUR)
        return content

    def _referenced(self, reference: tuple[Any, ...]) -> Any:
        if reference[0] == "module":  # a stream keeps the source of each module's class
            return reference[1]
        _, kind, key, _device, _count, *view = reference
        name = kind.name.rpartition(".")[2]
        dtype = torch.uint8 if name == "UntypedStorage" else StorageType(name).dtype
        self._item_sizes.setdefault(key, dtype.itemsize)
        return _Storage(key, dtype, view[0][1] if view and view[0] else 0)

    def _read(self, key: str, dtype: torch.dtype) -> Tensor:
        source, length = self._seek(key)
        values = torch.empty(length // dtype.itemsize, dtype=dtype)
        if source.readinto(values.view(torch.uint8).numpy()) != length:
            raise EOFError
        if self._byte_order != sys.byteorder:
            values.untyped_storage().byteswap(dtype)
        return values

    def _seek(self, key: str) -> tuple[Any, int]:
        """A file that is at the storage's first byte, and the storage's length."""
        if self._archive:
            member = self._members[f"data/{key}"]
            if member.compress_type != zipfile.ZIP_STORED:  # packed again by another tool
                return self._archive.open(member), member.file_size
            # zipfile would make a second copy, and insist on checksums, which torch.save may leave out.
            self._file.seek(member.header_offset)
            fields = sum(ZIP_HEADER.unpack(self._file.read(ZIP_HEADER.size)))
            start, length = self._file.tell() + fields, member.file_size
        else:
            start, length = self._spans[key]
        if start + length > self._size:
            raise EOFError
        self._file.seek(start)
        return self._file, length
