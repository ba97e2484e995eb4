"""Naming what a file is, when it is not a checkpoint that we can use. Nothing in it is run."""

import re
import zipfile
from pathlib import Path

SNIFFED_BYTES = 1 << 20
SAVE_A_STATE_DICT = "Save the weights alone, with torch.save(model.state_dict(), 'model.pth')."
TRAIN_ANOTHER = (
    "Only torchvision's Faster R-CNN and FCOS are supported. Train one on your labels with `edge-sfda train`, "
    "or start from --model torchvision:fasterrcnn_mobilenet_v3_large_320_fpn."
)
FETCH_AGAIN = "Download or copy it again."
UNPACK = "Unpack it, and give the checkpoint inside."

SIGNS = {
    rb"\A\Z": f"an empty file. {FETCH_AGAIN}",
    rb"\Aversion https://git-lfs": "a Git LFS pointer, not the model. Fetch that with `git lfs pull`.",
    rb"(?i)\A\s*<(!doctype|html|\?xml)": f"a web page, probably an error from a download. {FETCH_AGAIN}",
    rb"\A\x08[\x03-\x10]\x12": "an ONNX file, which cannot be trained. Give the checkpoint that it was exported from.",
    rb"\Aftrt": "a TensorRT engine, which cannot be trained. Give the checkpoint that it was built from.",
    rb"ultralytics|models\.yolo|model\.\d+\.dfl\.conv": f"an Ultralytics YOLO checkpoint. {TRAIN_ANOTHER}",
    rb"(?i)detectron2|proposal_generator\.|backbone\.bottom_up\.": f"a detectron2 checkpoint. {TRAIN_ANOTHER}",
    rb"mmdet|mmengine|roi_head\.bbox_head\.": f"an MMDetection checkpoint. {TRAIN_ANOTHER}",
    rb"\A\x1f\x8b": f"a gzip archive. {UNPACK}",
    rb"(?s)\A.{257}ustar.*sys_info": "in the tar format of torch 0.1. Load it where it was made, and save it again.",
    rb"(?s)\A.{257}ustar": f"a tar archive. {UNPACK}",
    rb"(?s)\A\x80.*torch\.storage.{1,4}_load_from_bytes": f"a plain pickle, not from torch.save. {SAVE_A_STATE_DICT}",
}


def what_it_is(path: Path) -> str | None:
    """The rest of a sentence that begins "It is", with what to do."""
    with path.open("rb") as file:
        start = file.read(SNIFFED_BYTES)
    if start.startswith(b"PK"):
        try:
            with zipfile.ZipFile(path) as archive:
                members = {Path(name).name for name in archive.namelist()}
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
            return f"cut off, as by a download that did not finish. {FETCH_AGAIN}"
        if "constants.pkl" in members:
            return (
                "TorchScript. Give the checkpoint that it was made from. Or, with the torch release that wrote it, "
                "save its weights: torch.save(torch.jit.load(path).state_dict(), 'model.pth')."
            )
        if "archive_format" in members:
            return "a torch.export program. Give the checkpoint that it was exported from."
        if "data.pkl" not in members:
            return f"a ZIP archive. {UNPACK}"
    return next((kind for sign, kind in SIGNS.items() if re.search(sign, start)), None)
