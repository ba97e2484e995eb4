"""The IRG and SIGMA papers' five protocols: our mAP50 beside the published figures.

Finished runs are kept and a stopped one is resumed, so the same command goes on where it was.
"""

import argparse
import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from edge_sfda import ModelOptions, SigmaSettings, adapt, train
from edge_sfda.adaptation.recipes import PAPER, RECIPES
from edge_sfda.data.labels.coco import read_coco
from edge_sfda.engine.schedule import Schedule
from edge_sfda.errors import InputError
from edge_sfda.evaluation.average_precision import average_precision
from edge_sfda.evaluation.scoring import detect_labelled
from edge_sfda.training.recipes import Training
from edge_sfda_export.runners.opening import open_runner
from public_data import CITYSCAPES_IDS, KITTI, SIM10K, Subset, cityscapes, listed
from voc07 import voc07_precision

VOC_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
VOC = listed("voc", "VOCdevkit/VOC2007/trainval", "VOCdevkit/VOC2012/trainval")
CLIPART = listed("clipart", "clipart/train", "clipart/test")

SOURCE_TRAINING = Training(PAPER.schedule, PAPER.sampling, ("stem",), live_norms=False, mosaic=None)
SIGMA_TRAINING = replace(SOURCE_TRAINING, schedule=Schedule(1, 4, "sgd", 0.0025, warm_up=0.01, cool_down=0.1))
SIGMA_STEPS = 100_000
SIGMA = SigmaSettings()


@dataclass(frozen=True)
class Protocol:
    source: Subset
    target: Subset
    test: Subset
    classes: tuple[str, ...]
    published: dict[str, str]  # mAP50 by recipe
    sigma: SigmaSettings = SIGMA


PROTOCOLS = {
    "foggy": Protocol(
        cityscapes("train"),
        cityscapes("train", foggy=True),
        cityscapes("val", foggy=True),
        tuple(CITYSCAPES_IDS.values()),
        {"source": "25.2", "mean-teacher": "34.3", "paper": "37.1", "sigma": "44.3"},
    ),
    "sim10k": Protocol(
        SIM10K,
        cityscapes("train"),
        cityscapes("val"),
        ("car",),
        {"source": "32.0", "mean-teacher": "39.7", "paper": "45.2", "sigma": "55.2 to 57.1"},
        replace(SIGMA, matching_weight=1.0, map_domain_weight=0.1),
    ),
    "kitti": Protocol(
        KITTI,
        cityscapes("train"),
        cityscapes("val"),
        ("car",),
        {"source": "33.9", "mean-teacher": "41.2", "paper": "46.9", "sigma": "46.6"},
        replace(SIGMA, map_domain_weight=0.1),
    ),
    "watercolor": Protocol(
        VOC,
        listed("watercolor-train", "watercolor/train"),
        listed("watercolor-test", "watercolor/test"),
        VOC_CLASSES,
        {"source": "44.6", "mean-teacher": "47.1", "paper": "53.0"},
    ),
    "clipart": Protocol(
        VOC, CLIPART, CLIPART, VOC_CLASSES, {"source": "27.8", "mean-teacher": "29.1", "paper": "31.5"}
    ),
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="laid out as docs/benchmarks.md describes")
    parser.add_argument("--work", type=Path, default=Path("runs/papers"), help="use a new one for other settings")
    parser.add_argument("--protocols", nargs="+", choices=PROTOCOLS, default=list(PROTOCOLS))
    parser.add_argument("--recipes", nargs="*", choices=[*RECIPES, "sigma"], default=[*RECIPES, "sigma"])
    parser.add_argument("--backbone", default="imagenet", help="or a file of ResNet50 weights")
    parser.add_argument("--model", help="start from this detector instead, for a quick trial")
    parser.add_argument("--epochs", type=int, help="of every run, for a quick trial")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args(arguments)

    print("| Protocol | Recipe | VOC07 mAP50 | COCO-style mAP50 | Published |\n|---|---|---|---|---|")
    for name in args.protocols:
        protocol = PROTOCOLS[name]
        for recipe in ("source", *args.recipes):
            model = _model(name, recipe, args)
            cells = [f"{score:.1f}" for score in _scores(model, protocol, args)] if model else ["failed"] * 2
            print(f"| {name} | {recipe} | {' | '.join(cells)} | {protocol.published.get(recipe, '')} |", flush=True)


def _model(name: str, recipe: str, args: argparse.Namespace) -> Path | None:
    protocol = PROTOCOLS[name]
    # Protocols with one source set share its model.
    runs = args.work / "runs" / (protocol.source.name if recipe == "source" else f"{name}-{recipe}")
    if (finished := runs / "latest/model.pth").exists():
        return finished
    common = {"runs": runs, "epochs": args.epochs, "resume": True, "device": args.device}
    target = protocol.target.linked(args.data, args.work)
    if recipe in RECIPES:
        # The protocol trains on every frame. The default recipe is measured as it ships.
        whole = RECIPES[recipe] if RECIPES[recipe].gating else replace(RECIPES[recipe], most_frames=10**6)
        try:
            return adapt(_model(name, "source", args), target, recipe=whole, **common).model
        except InputError as error:  # it found nothing to learn from, or diverged
            logging.error("%s, %s: %s", name, recipe, error)
            return None

    images = protocol.source.linked(args.data, args.work)
    labels = protocol.source.labels(args.data, args.work, protocol.classes)
    if recipe == "sigma":
        options = ModelOptions("fcos_resnet50_fpn", min_size=800, max_size=1333)
        epochs = math.ceil(SIGMA_STEPS * SIGMA_TRAINING.schedule.batch_size / len(list(images.iterdir())))
        common |= {"method": "sigma", "target_images": target, "sigma": protocol.sigma, "epochs": args.epochs or epochs}
    else:
        options = ModelOptions("fasterrcnn_resnet50_fpn", min_size=600, max_size=1333)
    start = {"model": args.model} if args.model else {"backbone": args.backbone, "options": options}
    return train(
        images, labels, recipe=SIGMA_TRAINING if recipe == "sigma" else SOURCE_TRAINING, **start, **common
    ).model


def _scores(model: Path, protocol: Protocol, args: argparse.Namespace) -> tuple[float, float]:
    """Over the classes that the test set has."""
    frames = protocol.test.linked(args.data, args.work)
    labels = read_coco(protocol.test.labels(args.data, args.work, protocol.classes), frames)
    with open_runner(model, device=args.device) as runner:
        truths, found = detect_labelled(runner, labels)
    curves = average_precision(truths, found)
    return fmean(voc07_precision(truths, found, label) for label in curves), fmean(each[0] for each in curves.values())


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("edge_sfda").setLevel(logging.INFO)
    main()
