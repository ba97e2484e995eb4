"""Naming what a file is, when it is not a checkpoint that we can use. Nothing in it is run."""

import re
import zipfile
from contextlib import suppress
from pathlib import Path

SNIFFED_BYTES = 1 << 20
SAVE_A_STATE_DICT = "Save the weights alone, with torch.save(model.state_dict(), 'model.pth')."
TRAIN_ANOTHER = (
    "Give a torchvision detector's state dict, an Ultralytics .pt file, or a transformers detector's folder or "
    "hf:OWNER/NAME. Or train one on your labels with `edge-sfda train`."
)
FETCH_AGAIN = "Download or copy it again."
UNPACK = "Unpack it, and give the checkpoint inside."
MODEL_FILES = ("*.pth", "*.pt", "*.ckpt", "*.safetensors", "*.bin", "weights/*.pt")

SIGNS = {
    rb"\A\Z": f"an empty file. {FETCH_AGAIN}",
    rb"\Aversion https://git-lfs": "a Git LFS pointer, not the model. Fetch that with `git lfs pull`.",
    rb"(?i)\A\s*<(!doctype|html|\?xml)": f"a web page, probably an error from a download. {FETCH_AGAIN}",
    rb"\A\x08[\x03-\x10]\x12": "an ONNX file, which cannot be trained. Give the checkpoint that it was exported from.",
    rb"\Aftrt": "a TensorRT engine, which cannot be trained. Give the checkpoint that it was built from.",
    rb"(?<![\w.])c?models\.yolo": (
        "a YOLO from the original YOLOv5 repository or a relative, such as YOLOv7, whose code is no library. "
        "Train one with the ultralytics package, such as yolov5su.pt, and give its best.pt."
    ),
    rb"ultralytics\.(nn|yolo)\.": (
        "an Ultralytics model in a form that its trainer does not write today. "
        "Save it again with a current release, as YOLO('best.pt').save('again.pt')."
    ),
    rb"model\.\d+\.(dfl\.conv|anchors|(one2one_)?cv[23]\.\d)": (
        "the bare state dict of a YOLO, which does not say how the network is built. "
        "Give the best.pt that Ultralytics wrote, or load these weights into its YOLO and call save('best.pt')."
    ),
    rb"class_labels_classifier|model\.(decoder\.layers|enc_score_head|backbone\.conv_encoder)\.": (
        "the weights of a transformers detector, without its configuration. "
        "Give the folder that save_pretrained wrote, with config.json in it, or hf:OWNER/NAME."
    ),
    rb"transformer\.decoder\.layers\.|decoder\.dec_score_head\.": (
        "a DETR or a relative, as its authors' own code saves it. "
        "Convert it to the transformers format, and give that folder or hf:OWNER/NAME."
    ),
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


def what_the_folder_is(path: Path) -> str:
    """The same for a folder that no family has taken."""
    with suppress(OSError):
        if (path / "model" / "config.json").is_file():
            return f"a folder with a model inside. Give that itself: {path / 'model'}."
        if (path / "config.json").is_file():
            return f"a folder whose config.json is not that of a supported detector. {TRAIN_ANOTHER}"
        if found := sorted(each for pattern in MODEL_FILES for each in path.glob(pattern)):
            return (
                f"a folder without the config.json of a transformers model. Put that back, or give a file: {found[0]}."
            )
    return f"a folder, and holds no model. {TRAIN_ANOTHER}"
