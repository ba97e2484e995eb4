"""Downloading one model's files from the Hugging Face Hub. Nothing else in this family uses the network."""

import errno
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from edge_sfda.errors import InputError, MissingDependencyError
from edge_sfda.models.transformers.library import companion, quietly

PREFIX = "hf:"
LOCAL_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


def download(source: str, patterns: Sequence[str]) -> Path:
    """The folder in the Hub's cache, with those of the files that the model has. Offline, a cached copy will do."""
    name = source.removeprefix(PREFIX)
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", name):
        raise InputError(f"{source} is not of the form hf:OWNER/NAME, such as hf:facebook/detr-resnet-50.")
    with quietly(), ExitStack() as undo:
        hub, errors, bars = (companion(f"huggingface_hub{part}") for part in ("", ".errors", ".utils"))
        if not bars.are_progress_bars_disabled():
            bars.disable_progress_bars()
            undo.callback(bars.enable_progress_bars)
        try:
            return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise InputError(
                f"The Hugging Face Hub has no {name} that you may read. Check the name. "
                "For a private or gated model, set HF_TOKEN."
            ) from error
        except Exception as error:  # each release has its own HTTP client, with its own errors
            if isinstance(error, MemoryError) or getattr(error, "errno", None) in LOCAL_FAULTS:
                raise
            raise MissingDependencyError(
                f"Cannot download {name} from the Hugging Face Hub ({type(error.__cause__ or error).__name__}). Check "
                f"the network, or run `hf download {name} --local-dir FOLDER` elsewhere and give a copy of that folder."
            ) from error
