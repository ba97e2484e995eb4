"""Where the kinds of DETR differ: their inputs, their parts, and the outputs that their losses read.

N images    Q queries    C classes    D channels of a query
"""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from edge_sfda.models.transformers.library import transformers
from edge_sfda.structures import Size


class Stage(NamedTuple):
    """One layer's guess. A loss matches each stage to the targets anew."""

    logits: Tensor  # (N, Q, C), and a last column for no object under a softmax
    boxes: Tensor  # (N, Q, 4) as centre and size, in 0..1


class Criterion(NamedTuple):
    """The library's loss."""

    module: Any
    class_loss: str  # its name for that part
    weights: dict[str, float]  # of the class, box and overlap losses, by the library's keys
    matching: tuple[int, ...] = ()  # the matcher's further arguments


@dataclass(frozen=True)
class Grid:
    """The input sizes that a network can take."""

    step: int = 1
    strides: tuple[int, ...] = (1,)
    queries: int = 0  # that are picked from the cells at those strides
    square: bool = False

    def canvas(self, size: Size) -> Size:
        """The least that is no smaller."""
        height, width = (side + -side % self.step for side in ((max(size),) * 2 if self.square else size))
        while sum((height // stride) * (width // stride) for stride in self.strides) < self.queries:
            height, width = height + self.step, width + self.step
        return height, width

    def described(self) -> str:
        shape = "a square" if self.square else "one fixed size"
        return f"{shape}, with sides that are multiples of {self.step} and room for its {self.queries} queries"


@dataclass(frozen=True)
class Architecture(ABC):
    network: str  # the names of the library's classes
    processor: str

    softmax = False  # with no object as the last class; the others have a sigmoid for each class
    resizes_in_bytes = True  # and with antialiasing
    body: ClassVar[tuple[str, ...]] = ("model.backbone.",)  # how the names of all but the heads begin

    @abstractmethod
    def grid(self, config: Any) -> Grid: ...

    @abstractmethod
    def class_layer(self, network: Any) -> nn.Linear:
        """The one that gives the final logits."""

    @abstractmethod
    def stages(self, network: Any, outputs: Any) -> list[Stage]:
        """All that the library's loss reads in eval mode."""

    @abstractmethod
    def criterion(self, config: Any) -> Criterion: ...

    def run(self, network: Any, pixels: Tensor, mask: Tensor | None) -> Any:
        return network(pixels, mask, return_dict=True)

    def features(self, network: Any, outputs: Any) -> Tensor:
        """(N, Q, D) that the class layer reads."""
        return outputs.last_hidden_state


class Detr(Architecture):
    softmax = True
    body = ("model.backbone.", "model.input_projection.")

    def grid(self, config: Any) -> Grid:
        return Grid()

    def run(self, network: Any, pixels: Tensor, mask: Tensor | None) -> Any:
        """With the decoder's earlier layers, which the model's own outputs leave out."""
        with ExitStack() as hooks:
            if mask is None:  # one of all ones would cost a wait for the GPU, and stay in an exported graph
                for part in (network.model.encoder, network.model.decoder):
                    hooks.enter_context(part.register_forward_pre_hook(_without_masks, with_kwargs=True))
            outputs = network.model(pixels, mask, return_dict=True)
        logits, boxes = self._predicted(network, outputs.last_hidden_state)
        return SimpleNamespace(**outputs, logits=logits, pred_boxes=boxes)

    def class_layer(self, network: Any) -> nn.Linear:
        return network.class_labels_classifier

    def stages(self, network: Any, outputs: Any) -> list[Stage]:
        states = outputs.intermediate_hidden_states[:-1] if network.config.auxiliary_loss else ()
        return [*(self._predicted(network, each) for each in states), Stage(outputs.logits, outputs.pred_boxes)]

    def criterion(self, config: Any) -> Criterion:
        losses = transformers("loss.loss_for_object_detection")
        matcher = losses.HungarianMatcher(config.class_cost, config.bbox_cost, config.giou_cost)
        weights = {"loss_ce": 1, "loss_bbox": config.bbox_loss_coefficient, "loss_giou": config.giou_loss_coefficient}
        return Criterion(losses.ImageLoss(matcher, config.num_labels, config.eos_coefficient, []), "labels", weights)

    def _predicted(self, network: Any, states: Tensor) -> Stage:
        return Stage(self.class_layer(network)(states), network.bbox_predictor(states).sigmoid())


def _without_masks(_: nn.Module, args: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, {key: None if key.endswith("attention_mask") else value for key, value in named.items()}


class RtDetr(Architecture):
    # The hybrid encoder is a feature pyramid in all but name, so it learns with the backbone.
    body = ("model.backbone.", "model.encoder_input_proj.", "model.encoder.", "model.decoder_input_proj.")

    def grid(self, config: Any) -> Grid:
        return Grid(max(config.feat_strides), tuple(config.feat_strides), config.num_queries)

    def class_layer(self, network: Any) -> nn.Linear:
        return network.model.decoder.class_embed[-1]

    def stages(self, network: Any, outputs: Any) -> list[Stage]:
        if not network.config.auxiliary_loss:
            return [Stage(outputs.logits, outputs.pred_boxes)]
        layers = map(Stage, outputs.intermediate_logits.unbind(1), outputs.intermediate_reference_points.unbind(1))
        return [Stage(outputs.enc_topk_logits, outputs.enc_topk_bboxes), *layers]

    def criterion(self, config: Any) -> Criterion:
        module = transformers("loss.loss_rt_detr").RTDetrLoss(config)
        return Criterion(module, "vfl", module.weight_dict)


class DFine(RtDetr):
    """In eval mode one layer predicts, so the losses that distil it into the earlier ones fall away."""

    def class_layer(self, network: Any) -> nn.Linear:
        return network.model.decoder.class_embed[network.eval_idx]

    def stages(self, network: Any, outputs: Any) -> list[Stage]:
        return [Stage(logits, boxes.clamp(0, 1)) for logits, boxes in super().stages(network, outputs)]

    def features(self, network: Any, outputs: Any) -> Tensor:
        return outputs.intermediate_hidden_states[network.eval_idx]


class RfDetr(Architecture):
    resizes_in_bytes = False

    def grid(self, config: Any) -> Grid:
        # The library's windows scramble any image that is not square.
        patch, windows = config.backbone_config.patch_size, config.backbone_config.num_windows
        return Grid(patch * windows, (patch,), config.num_queries, square=True)

    def class_layer(self, network: Any) -> nn.Linear:
        return network.class_embed

    def stages(self, network: Any, outputs: Any) -> list[Stage]:
        earlier = outputs.intermediate_hidden_states[:-1] if network.config.auxiliary_loss else ()
        return [
            Stage(outputs.enc_outputs_class, outputs.enc_outputs_coord_logits),
            *(Stage(*network.predict_class_and_boxes(each, outputs.init_reference_points)) for each in earlier),
            Stage(outputs.logits, outputs.pred_boxes),
        ]

    def criterion(self, config: Any) -> Criterion:
        losses = transformers("loss.loss_lw_detr")
        matcher = losses.LwDetrHungarianMatcher(config.class_cost, config.bbox_cost, config.giou_cost)
        weights = {
            "loss_ce": config.class_loss_coefficient,
            "loss_bbox": config.bbox_loss_coefficient,
            "loss_giou": config.giou_loss_coefficient,
        }
        # One group of queries runs in eval mode. The criterion is never called whole, as it would wait for other ranks.
        module = losses.LwDetrImageLoss(matcher, config.num_labels, config.focal_alpha, [], group_detr=1)
        return Criterion(module, "labels", weights, matching=(1,))


ARCHITECTURES: dict[str, Architecture] = {
    "detr": Detr("DetrForObjectDetection", "DetrImageProcessor"),
    "rt_detr": RtDetr("RTDetrForObjectDetection", "RTDetrImageProcessor"),
    "rt_detr_v2": RtDetr("RTDetrV2ForObjectDetection", "RTDetrImageProcessor"),
    "d_fine": DFine("DFineForObjectDetection", "RTDetrImageProcessor"),
    "rf_detr": RfDetr("RfDetrForObjectDetection", "RfDetrImageProcessor"),
}
