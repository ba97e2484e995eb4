"""Finding a detector's tensors in a checkpoint file, without running any code from it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from edge_sfda.errors import InputError
from edge_sfda.models.checkpoints.foreign import SAVE_A_STATE_DICT, TRAIN_ANOTHER, what_it_is, what_the_folder_is
from edge_sfda.models.checkpoints.inert_pickle import Pickled
from edge_sfda.models.checkpoints.torch_file import TorchFile, UnusualTensorError, is_tensor
from edge_sfda.models.interface import Weights

Place = tuple[str, ...]  # the keys that lead to a value

# When a checkpoint holds several models, such as an average too, these keys name the main one.
MAIN_MODEL_KEYS = ("model", "state_dict", "model_state_dict")
BATCH_COUNTER = "num_batches_tracked"  # live norms have it, frozen ones do not


def read_weights(path: Path, landmarks: Sequence[str], advice: str = TRAIN_ANOTHER) -> Weights:
    """The state dict that has one of the keys in `landmarks`, out of its wrappers and key prefixes."""
    if path.is_dir():
        raise InputError(f"The model {path} is {what_the_folder_is(path)}")
    if not path.is_file():
        raise InputError(f"The model {path} does not exist.")
    with _explaining_failure(path), path.open("rb") as file:
        if path.suffix.lower() == ".safetensors":
            return _main_state_dict(load_file(path), path, landmarks, advice)
        saved = TorchFile(file)
        chosen = _main_state_dict(saved.content, path, landmarks, advice)
        return {key: saved.tensor(value) for key, value in chosen.items()}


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


@contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnusualTensorError as error:
        raise InputError(
            f"{path} has weights that are not plain tensors ({error}). Save the float model's state dict."
        ) from error
    except Exception as error:  # a damaged file can make the readers raise nearly anything
        if "can't allocate memory" in str(error):  # torch's own MemoryError
            raise MemoryError from error
        if kind := what_it_is(path):
            raise InputError(f"{path} is {kind}") from error
        raise InputError(f"Cannot read {path} as a checkpoint: it is cut off, or is another kind of file.") from error


def _main_state_dict(content: object, path: Path, landmarks: Sequence[str], advice: str) -> dict[str, Any]:
    mappings = list(_mappings(content))
    found = {
        (*place, prefix): tensors for place, mapping in mappings for prefix, tensors in _state_dicts(mapping, landmarks)
    }
    if not found:
        if kind := what_it_is(path):
            raise InputError(f"{path} is {kind}")
        if whole := _whole_model(content, [value for _, mapping in mappings for value in mapping.values()]):
            raise InputError(
                f"{path} holds a pickled Python object ({whole}), and loading that could run code. {SAVE_A_STATE_DICT}"
            )
        raise InputError(f"{path} is some other model: no tensor is named {' or '.join(landmarks)}. {advice}")
    main = [place for place in found if place[0] in MAIN_MODEL_KEYS] or list(found)
    if len(main) > 1:
        names = ", ".join("/".join(filter(None, place)) for place in main)
        raise InputError(f"{path} holds several models ({names}). {SAVE_A_STATE_DICT}")
    return found[main[0]]


def _mappings(content: object, place: Place = (), above: tuple[int, ...] = ()) -> Iterator[tuple[Place, dict]]:
    mapping = content.items if isinstance(content, Pickled) else content
    if isinstance(mapping, dict) and mapping and id(mapping) not in above:  # a configuration may hold its parent
        yield place, mapping
        for key, value in mapping.items():
            yield from _mappings(value, (*place, str(key)), (*above, id(mapping)))


def _state_dicts(mapping: dict, landmarks: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each key prefix that a landmark has, and the tensors under it."""
    # torch.compile renames the keys of whichever part was compiled, so its mark can be anywhere.
    tensors = {
        str(key).replace("_orig_mod.", ""): value
        for key, value in mapping.items()
        if isinstance(value, Tensor) or is_tensor(value)
    }
    for prefix in [key.removesuffix(landmark) for landmark in landmarks for key in tensors if key.endswith(landmark)]:
        yield prefix, {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def _whole_model(content: object, values: list[object]) -> Pickled | None:
    """An object that was saved in place of a state dict."""
    if isinstance(content, Pickled) and not content.items and not is_tensor(content):
        return content
    objects = (each for each in (content if isinstance(content, list | tuple) else values) if isinstance(each, Pickled))
    return next((each for each in objects if isinstance(each.state, dict) and "_modules" in each.state), None)
