"""Importing transformers, and keeping it quiet for no longer than a call."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from edge_sfda import optional


def transformers(module: str = "") -> Any:
    """The package, or a module such as "loss.loss_rt_detr"."""
    package = optional.family_library("transformers")
    return import_module(f"transformers.{module}") if module else package


def companion(name: str) -> Any:
    """A package that transformers needs for detectors, and does not always bring."""
    return optional.require(name, 'Install it: pip install ".[transformers]" in the edge-sfda folder.')


@contextmanager
def quietly() -> Iterator[None]:
    """No progress bars and no reports. What matters in those becomes an error of ours."""
    logging = transformers("utils.logging")
    with warnings.catch_warnings(), ExitStack() as undo:
        warnings.simplefilter("ignore")
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.CRITICAL)
        earlier = logging.set_tqdm_hook(lambda bar, args, settings: bar(*args, **settings | {"disable": True}))
        undo.callback(logging.set_tqdm_hook, earlier)
        yield
