"""Tensors that claim to be on a GPU while the CPU computes them, so that a device mix-up fails on any machine.

torch's own FakeTensorMode holds no values, and NMS, matching and sampling all branch on values.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from helpers import CPU

CUDA = torch.device("cuda", 0)
# These take the place of their first tensor, and accept others from anywhere.
FOLLOW_THE_FIRST = {"__deepcopy__", "copy_", "new_tensor", "expand_as", "view_as", "reshape_as"}
INDEXING = {"__getitem__": 0, "__setitem__": 1, "index_put": 1, "index_put_": 1}  # with their number of values
BOOKKEEPING = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to", "is_set_to", "backward"}


class DeviceMixUpError(RuntimeError):
    pass


class FakeCuda(TorchFunctionMode):
    """The claim is kept with a tensor's storage, so views and parameters share it. Backward passes go unchecked."""

    _claims = WeakIdKeyDictionary()  # shared, because libraries cache tensors by device

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            claims = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            asked = function.__self__.__name__
            return claims[asked] if asked in claims and self._on_gpu(args[0]) else function(*args)
        if name in BOOKKEEPING:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, args, kwargs)
        tensors = _tensors(args[:1] if name in FOLLOW_THE_FIRST else (args, kwargs))
        on_gpu = any(map(self._on_gpu, tensors))
        if on_gpu and name in ("numpy", "__array__"):
            raise DeviceMixUpError("A tensor on the GPU cannot become a NumPy array.")
        if (asked := kwargs.get("device")) is not None:
            on_gpu = torch.device(asked).type == "cuda"
            kwargs["device"] = CPU if on_gpu else asked
        elif on_gpu:
            self._require_one_device(name, args, tensors)
        return self._placed(function(*args, **kwargs), on_gpu, tensors, name.endswith("_"))

    def _require_one_device(self, name, args, tensors):
        if name in INDEXING:
            indices = _tensors(args[1])
            if name == "__setitem__" and not indices:  # a plain copy
                return
            strays = [] if self._on_gpu(args[0]) or not any(map(self._on_gpu, indices)) else [args[0]]
            if INDEXING[name]:
                strays += [each for each in _tensors(args[2]) if self._on_gpu(each) != self._on_gpu(args[0])]
            tensors = strays
        else:
            tensors = [each for each in tensors if not self._on_gpu(each)]
        if any(each.dim() for each in tensors):  # a scalar may stay on the CPU
            raise DeviceMixUpError(f"{name} got tensors on the GPU and on the CPU.")

    def _moved(self, name, args, kwargs):
        tensor, *rest = args
        if name == "to":
            copy = kwargs.pop("copy", False)
            like = rest[0] if rest and isinstance(rest[0], Tensor) else None
            device, dtype, _, layout = torch._C._nn._parse_to(*rest, **kwargs)
        else:
            copy, like, layout = False, rest[0] if name == "type_as" else None, None
            device, dtype = (like.device, like.dtype) if like is not None else (torch.device(name), None)
        on_gpu = self._on_gpu(like) if like is not None else device.type == "cuda" if device else self._on_gpu(tensor)
        copy = copy or on_gpu != self._on_gpu(tensor)
        device = CPU if on_gpu else device or tensor.device
        result = tensor.to(device, dtype or tensor.dtype, copy=copy, memory_format=layout or torch.preserve_format)
        return self._placed(result, on_gpu, [], in_place=True)

    def _placed(self, result, on_gpu, sources, in_place):
        if isinstance(result, Tensor) and not in_place and any(result is each for each in sources):
            # As with torch.as_tensor(tensor, device=...), which would have made a copy.
            result = result if on_gpu == self._on_gpu(result) or not result.dim() else result.clone()
        for tensor in _tensors(result) if on_gpu else ():
            self._claims[_holder(tensor)] = True
        return result

    def _on_gpu(self, tensor):
        return _holder(tensor) in self._claims


def _holder(tensor):
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


@contextmanager
def fake_cuda():
    """Mixed precision for the GPU becomes the CPU's, so number types get mixed much as they would be there."""
    autocast, fork_rng = torch.autocast.__init__, torch.random.fork_rng

    def on_cpu(self, device_type, *args, **kwargs):
        autocast(self, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)

    with (
        mock.patch.object(torch.autocast, "__init__", on_cpu),
        mock.patch.object(torch.random, "fork_rng", lambda _devices=(), **settings: fork_rng([], **settings)),
        mock.patch.object(torch.cuda, "manual_seed"),
        FakeCuda(),
    ):
        yield CUDA
