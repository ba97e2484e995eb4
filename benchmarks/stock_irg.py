"""The `paper` recipe on unmodified torchvision, one frame at a time, sharing no code with edge-sfda.

It is the baseline for time and memory, and the reference that the tests compare gradients with.
"""

import argparse
import copy
import json
import time
from pathlib import Path

import torch
import torchvision
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import normalize
from torchvision.models.detection import FasterRCNN
from torchvision.transforms import v2


def load_stock(weights: Path, arch: str, **settings: object) -> FasterRCNN:
    state = torch.load(weights, weights_only=True)
    count = state["roi_heads.box_predictor.cls_score.weight"].shape[0]
    model = torchvision.models.get_model(arch, weights_backbone=None, num_classes=count, **settings)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.BatchNorm2d):
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, torchvision.ops.FrozenBatchNorm2d(module.num_features))
    model.load_state_dict(state)
    return model.eval()


class StockIrg(nn.Module):
    def __init__(self, weights: Path, arch: str, min_size: int) -> None:
        super().__init__()
        proposals = {"rpn_pre_nms_top_n_test": 1000, "rpn_post_nms_top_n_test": 300, "rpn_score_thresh": 0.0}
        self.teacher = load_stock(weights, arch, min_size=min_size, max_size=1333, **proposals)
        self.student = copy.deepcopy(self.teacher).train()
        self.teacher.requires_grad_(False)
        for name, parameter in self.student.backbone.body.named_parameters():
            if name.split(".")[0] in ("conv1", "layer1", "0", "1", "2", "3"):
                parameter.requires_grad = False
        shapes = [(1024, 1024)] * 2 + [(1024, 512), (512, 512), (512, 1024)] + [(1024, 1024)] * 4
        self.graph = nn.ModuleList(nn.Linear(*shape) for shape in shapes)  # f, g, three convolutions, two heads
        for convolution in self.graph[2:5]:
            nn.init.xavier_normal_(convolution.weight, 0.02)
            convolution.bias.data.zero_()

    def relate(self, features: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.graph[0](features).mm(self.graph[1](features).t())
        edges = scores**2 / (scores**2).sum(-1, keepdim=True).clamp_min(1e-12)
        for convolution in self.graph[2:5]:
            features = torch.relu(convolution(edges.mm(features)))
        return scores.detach(), features

    def loss(self, weak: Tensor, strong: Tensor) -> Tensor:
        teacher, student = self.teacher.roi_heads, self.student.roi_heads
        with torch.no_grad():
            batch = self.teacher.transform([weak])[0]
            pyramid = self.teacher.backbone(batch.tensors)
            regions = self.teacher.rpn(batch, pyramid)[0]
            f_t = teacher.box_head(teacher.box_roi_pool(pyramid, regions, batch.image_sizes))
            z_t, offsets = teacher.box_predictor(f_t)
            found = teacher.postprocess_detections(z_t, offsets, regions, batch.image_sizes)
            sure = found[1][0] > 0.9
            truth = [{"boxes": found[0][0][sure], "labels": found[2][0][sure]}]
            batch = self.teacher.transform([strong])[0]

        pyramid = self.student.backbone(batch.tensors)
        candidates, terms = self.student.rpn(batch, pyramid, truth)
        terms |= student(pyramid, candidates, batch.image_sizes, truth)[1]
        f_s = student.box_head(student.box_roi_pool(pyramid, regions, batch.image_sizes))
        z_s = student.box_predictor.cls_score(f_s)
        (scores, h_s), (_, h_t) = self.relate(f_s), self.relate(f_t)
        pairs = (z_t, z_s), (z_s, student.box_predictor.cls_score(h_s)), (z_t, teacher.box_predictor.cls_score(h_t))
        divergence = nn.KLDivLoss(reduction="batchmean")
        distilled = sum(divergence(z.log_softmax(-1), goal.detach().softmax(-1)) for goal, z in pairs)

        scores = scores - scores.min(-1, keepdim=True).values
        positive = scores / (scores.max(-1, keepdim=True).values + 1e-12) > 0.5
        positive |= torch.eye(len(scores), dtype=torch.bool, device=scores.device)
        left, right = (normalize(self.graph[at + 1](self.graph[at](f_s).relu())) for at in (5, 7))
        per_node = ((left.mm(right.t()) / 0.07).log_softmax(-1) * positive).sum(-1) / positive.sum(-1)
        return sum(terms.values()) + distilled - per_node.mean() / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {
        "model": Path,
        "images": Path,
        "arch": str,
        "min-size": int,
        "epochs": int,
        "device": str,
    }.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    args = parser.parse_args()
    torch.manual_seed(0)
    irg = StockIrg(args.model, args.arch, args.min_size).to(args.device)
    learnt = [parameter for parameter in irg.parameters() if parameter.requires_grad]
    sgd = torch.optim.SGD(learnt, 0.001, momentum=0.9, weight_decay=0.0001, fused=True)
    erasures = (0.7, (0.05, 0.2), (0.3, 3.3)), (0.5, (0.02, 0.2), (0.1, 6)), (0.3, (0.02, 0.2), (0.05, 8))
    colours = (0.8, v2.ColorJitter(0.4, 0.4, 0.4, 0.1)), (0.2, v2.Grayscale(3)), (0.5, v2.GaussianBlur(9))
    disturb = v2.Compose(
        [v2.RandomApply([change], chance) for chance, change in colours]
        + [v2.RandomErasing(*erasure, value="random") for erasure in erasures]
    )
    files = sorted(args.images.iterdir())
    for _ in range(args.epochs):
        start = time.perf_counter()
        for index in torch.randperm(len(files)):
            weak = v2.functional.pil_to_tensor(Image.open(files[index]).convert("RGB")).to(args.device) / 255
            loss = irg.loss(weak, disturb(weak).clamp(0, 1))
            sgd.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(learnt, 10)
            sgd.step()
        for old, new in zip(irg.teacher.parameters(), irg.student.parameters(), strict=True):
            old.lerp_(new.detach(), 0.1)
        if args.device == "cuda":
            torch.cuda.synchronize()
        seconds, on_gpu = (time.perf_counter() - start) / len(files), torch.cuda.max_memory_reserved() / 1e6
        print(json.dumps({"seconds_per_image": seconds, "peak_cuda_mb": on_gpu}))


if __name__ == "__main__":
    main()
