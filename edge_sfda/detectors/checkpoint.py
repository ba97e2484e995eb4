"""Finding a detector's tensors in a checkpoint file, without running any code from it."""

import argparse
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from edge_sfda.detectors.foreign import SAVE_A_STATE_DICT, TRAIN_ANOTHER, what_it_is
from edge_sfda.errors import InputError

Weights = dict[str, Tensor]

# When a checkpoint holds several models, such as an average too, these keys name the main one.
MAIN_MODEL_KEYS = ("model", "state_dict", "model_state_dict")
BATCH_COUNTER = "num_batches_tracked"  # live norms have it, frozen ones do not


def read_weights(path: Path, landmarks: Sequence[str], advice: str = TRAIN_ANOTHER) -> Weights:
    """The state dict that has one of the keys in `landmarks`, out of its wrappers and key prefixes."""
    content = _unpickle(path)
    found = {place: weights for landmark in landmarks for place, weights in _state_dicts(content, landmark, ())}
    if not found:
        kind = what_it_is(path) or f"some other model: no tensor is named {' or '.join(landmarks)}. {advice}"
        raise InputError(f"{path} is {kind}")
    main = [place for place in found if place[0] in MAIN_MODEL_KEYS] or list(found)
    if len(main) > 1:
        names = ", ".join("/".join(filter(None, place)) for place in main)
        raise InputError(f"{path} holds several models ({names}). {SAVE_A_STATE_DICT}")
    return found[main[0]]


def require_shapes(weights: Weights, expected: Weights) -> None:
    """Raises ValueError unless they have just the expected keys and shapes."""
    faults = [f"{key} is missing" for key in expected if key not in weights and BATCH_COUNTER not in key]
    for key, value in weights.items():
        if key not in expected:
            faults.append(f"{key} does not belong")
        elif value.shape != expected[key].shape:
            faults.append(f"{key} has shape {tuple(value.shape)}, not {tuple(expected[key].shape)}")
    if faults:
        raise ValueError(faults[0] + (f", and {len(faults) - 1} more tensors differ" if faults[1:] else ""))


def first_non_finite(weights: Weights) -> str | None:
    # The extremes show any NaN or infinity, without the tensor-sized temporaries of isfinite.
    floats = ((key, tensor) for key, tensor in weights.items() if tensor.is_floating_point())
    return next((key for key, tensor in floats if not (tensor.amin().isfinite() and tensor.amax().isfinite())), None)


def _unpickle(path: Path) -> object:
    if not path.is_file():
        raise InputError(f"The model {path} {'is a folder' if path.is_dir() else 'does not exist'}.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        # torchvision's reference scripts save a Namespace. torch's warnings about a foreign file would mislead.
        with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # a damaged file can make the readers raise nearly anything
        if isinstance(error, PermissionError):
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        if kind := what_it_is(path):
            raise InputError(f"{path} is {kind}") from error
        if isinstance(error, pickle.UnpicklingError) and (code := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f"{path} holds a pickled Python object ({code[1]}), and loading that could run code. "
                + SAVE_A_STATE_DICT
            ) from error
        raise InputError(f"Cannot read {path} as a checkpoint: it is cut off, or is another kind of file.") from error


def _state_dicts(content: object, landmark: str, place: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Weights]]:
    if not isinstance(content, Mapping):
        return
    # torch.compile renames the keys of whichever part was compiled, so its mark can be anywhere.
    tensors = {str(key).replace("_orig_mod.", ""): value for key, value in content.items() if isinstance(value, Tensor)}
    for prefix in [key.removesuffix(landmark) for key in tensors if key.endswith(landmark)]:
        own = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
        yield (*place, prefix), own
    for key, value in content.items():
        yield from _state_dicts(value, landmark, (*place, str(key)))
