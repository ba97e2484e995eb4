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

SIGNS = {
    rb"\A\Z": f"an empty file. {FETCH_AGAIN}",
    rb"\Aversion https://git-lfs": "a Git LFS pointer, not the model. Fetch that with `git lfs pull`.",
    rb"(?i)\A\s*<(!doctype|html|\?xml)": f"a web page, probably an error from a download. {FETCH_AGAIN}",
    rb"\A\x08[\x03-\x10]\x12": "an ONNX file, which cannot be trained. Give the checkpoint that it was exported from.",
    rb"\Aftrt": "a TensorRT engine, which cannot be trained. Give the checkpoint that it was built from.",
    rb"ultralytics|models\.yolo|model\.\d+\.dfl\.conv": f"an Ultralytics YOLO checkpoint. {TRAIN_ANOTHER}",
    rb"(?i)detectron2|proposal_generator\.|backbone\.bottom_up\.": f"a detectron2 checkpoint. {TRAIN_ANOTHER}",
    rb"mmdet|mmengine|roi_head\.bbox_head\.": f"an MMDetection checkpoint. {TRAIN_ANOTHER}",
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
            return "TorchScript. Save its weights: torch.save(torch.jit.load(path).state_dict(), 'model.pth')."
        if "data.pkl" not in members:
            return "a ZIP archive. Unpack it, and give the checkpoint inside."
    return next((kind for sign, kind in SIGNS.items() if re.search(sign, start)), None)
