"""Naming label formats that are not read, so that the user knows what to export instead."""

import re
from contextlib import suppress
from pathlib import Path

from edge_sfda.errors import InputError

HEAD_BYTES = 100_000
EXPORT = "Export the labels as COCO, Pascal VOC or YOLO."
CVAT = 'In CVAT, export "COCO 1.0".'
NUMBER = r"-?[\d.]+"

# File endings, what the start of such a file holds, what it is, and what to do.
SIGNS = (
    (
        ".json",
        r'"(from_name|rectanglelabels|polygonlabels)"',
        "Label Studio's own JSON",
        "Export COCO or YOLO from it.",
    ),
    (".json", r'"shapes"\s*:\s*\[', "LabelMe JSON", "Convert the folder to COCO or Pascal VOC."),
    (".json", r'"shape_attributes"|"_via_', "VGG Image Annotator JSON", EXPORT),
    (".json", r'"classTitle"', "Supervisely JSON", EXPORT),
    (".json", r'"label_id"', "Datumaro JSON", CVAT),
    (".json", r'"box2d"', "Scalabel (BDD100K) JSON", EXPORT),
    (".json", r'(?s)\A\W*\[.*"coordinates"', "Create ML JSON", EXPORT),
    (".json", r'(?s)\A\W*\[.*"image_id"', "a list of COCO detections", "Give the file that has images and categories."),
    (".xml", r"<annotations[\s>]", "CVAT's own XML", CVAT),
    (".xml", r"<pt>", "LabelMe XML", EXPORT),
    (".xml", r"<robndbox>", "roLabelImg XML", EXPORT),
    (".txt", rf"(?m)^[A-Za-z]\S*( {NUMBER}){{14}}", "KITTI text", EXPORT),
    (".txt", rf"(?m)^({NUMBER} ){{8}}[A-Za-z]", "DOTA text", EXPORT),
    (".txt", rf"(?m)^\d+,-?\d+(,{NUMBER}){{6,8}}\s*$", "MOT or VisDrone text", EXPORT),
    (".txt", rf"(?m)^.+\.\w+ ({NUMBER},){{4}}\d", "a Keras YOLO list", EXPORT),
    (".csv .tsv .xlsx", "", "a table", EXPORT),
    (".tfrecord .record", "", "a TFRecord", EXPORT),
    (".jsonl .ndjson .manifest", "", "JSON Lines", EXPORT),
    (".zip .tar .gz .tgz .7z .rar", "", "an archive", "Unpack it, and give --labels the folder."),
)


def refuse_other_format(file: Path) -> None:
    """For a file that could not be read as labels. Returns if its format is not a known one."""
    for endings, sign, what, fix in SIGNS:
        if file.suffix.lower() in endings.split():
            with suppress(OSError), file.open(encoding="utf-8-sig", errors="replace") as text:
                if re.search(sign, text.read(HEAD_BYTES)):
                    raise InputError(f"{file} is {what}, which edge-sfda does not read. {fix}")
