"""Tiny random YOLOs, built from the library's own descriptions, and what the library finds with them."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch import nn

from edge_sfda.data.augment.geometry import resize
from edge_sfda.models.ultralytics.letterbox import centred
from edge_sfda.models.ultralytics.library import ultralytics, undisturbed
from helpers import scene

IMGSZ = 128
TINY = [0.01, 0.125, 1024]  # depth, width and the most channels before that
NAMES = ("person", "car")


def bare_network(description, classes=2, kind="DetectionModel", channels=3):
    tasks = ultralytics("nn.tasks")
    with undisturbed():
        settings = tasks.yaml_model_load(description) | {"scales": {"n": TINY}, "scale": "n"}
        return getattr(tasks, kind)(settings, ch=channels, nc=classes, verbose=False)


@torch.no_grad()
def lively_network(description, names=NAMES):
    """Norms are fitted to some scenes, so that signal reaches the head, and scores are spread out."""
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        network = bare_network(description, len(names)).eval()
        norms = [each for each in network.modules() if isinstance(each, nn.BatchNorm2d)]
        for norm in norms:
            norm.train().momentum = 1.0
            norm.weight.uniform_(0.2, 0.4)
            norm.bias.normal_(1.0, 0.2)  # where SiLU is nearly straight, or depth would turn rounding into noise
    head, seen = network.model[-1], {}
    hooks = [
        branch[-1].register_forward_hook(lambda layer, _, logits: seen.update({layer: logits}))
        for branch in (*head.cv3, *getattr(head, "one2one_cv3", ()))
    ]
    images = [resize(scene(seed) / 255, (height, IMGSZ))[None] for seed, height in enumerate([64, 77, 83, 96] * 2)]
    network(torch.cat([centred(image, (96, IMGSZ))[0] for image in images]))
    for layer, logits in seen.items():
        mean, gain = logits.mean((0, 2, 3)), 1.5 / logits.std((0, 2, 3))
        layer.weight.mul_(gain[:, None, None, None])
        layer.bias.sub_(mean).mul_(gain).sub_(4.5 + len(names) / 40)
    if head.reg_max > 1:  # equal chances would make every box 15 cells wide
        for branch in (*head.cv2, *getattr(head, "one2one_cv2", ())):
            branch[-1].bias.copy_(-0.6 * torch.arange(head.reg_max).repeat(4))
    for hook in hooks:
        hook.remove()
    for norm in norms:
        norm.momentum = 0.03
    network.names = dict(enumerate(names))
    return network.eval()


def save_yolo(folder, description, fused=False, nms_free=False, names=NAMES):
    network = lively_network(description, names)
    if fused:
        with undisturbed():
            network.end2end = nms_free
            network.fuse(verbose=False)
    folder.mkdir(parents=True, exist_ok=True)
    torch.save({"model": network, "train_args": {"imgsz": IMGSZ}}, folder / "best.pt")
    return folder / "best.pt"


ULTRALYTICS_MODELS = {
    "yolov5u": partial(save_yolo, description="yolov5n.yaml"),
    "yolov8": partial(save_yolo, description="yolov8n.yaml"),
    "yolov8-fused": partial(save_yolo, description="yolov8n.yaml", fused=True),
    "yolov10": partial(save_yolo, description="yolov10n.yaml"),
    "yolov10-fused": partial(save_yolo, description="yolov10n.yaml", fused=True),
    "yolo11": partial(save_yolo, description="yolo11n.yaml"),
    "yolo26": partial(save_yolo, description="yolo26n.yaml"),
    "yolo26-nms-free": partial(save_yolo, description="yolo26n.yaml", fused=True, nms_free=True),
}


@contextmanager
def opened_in_library(path):
    """`YOLO(path)`, offline, and without its hold on torch's threads or its allow-list."""
    yolo = ultralytics("models").YOLO
    with undisturbed(), mock.patch.object(torch, "set_num_threads"):
        yield yolo(str(path), task="detect")


def library_predictions(path, picture, **settings):
    with opened_in_library(path) as model:
        [result] = model.predict(picture, conf=0.01, max_det=100, device="cpu", verbose=False, **settings)
    return result.boxes.xyxy.clone(), result.boxes.conf.clone(), result.boxes.cls.long()
