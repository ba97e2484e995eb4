"""Keeping the source's features on generated pictures, and the teacher from halfway."""

from dataclasses import replace

import pytest
import torch

from edge_sfda.adaptation.mean_teacher import TrainingSet, self_train
from edge_sfda.adaptation.recipes import DEFAULT
from edge_sfda.adaptation.snapshot import Snapshot
from edge_sfda.data.batching import MicroBatcher
from edge_sfda.data.frames.collection import Frames
from edge_sfda.methods.anchoring import anchor_images, anchor_losses
from edge_sfda.models.registry import load_model
from helpers import CPU, run_context


class Scaling:
    device = CPU

    def __init__(self, factor):
        self.factor = factor

    def feature_maps(self, images):
        return [self.factor * torch.stack(images), torch.stack(images)]


@pytest.mark.parametrize("size", [(1, 1), (3, 500), (97, 160)])
def test_generated_pictures_are_images_that_every_family_takes(size):
    images = anchor_images([torch.zeros(3, *size)])
    for image in images:
        assert all(0.8 * side <= own <= 0.8 * side + 2 for side, own in zip(size, image.shape[1:], strict=True))
        assert image.min() >= 0 and image.max() <= 1
    assert not torch.equal(*images)


@pytest.mark.parametrize("pixels_per_pass", [1, 100])
def test_the_loss_is_the_squared_error_over_the_variance_however_it_is_split(pixels_per_pass):
    images = [torch.tensor([[[-1.0, 0, 1]]]), torch.tensor([[[0.0, 2, 4]]])]
    loss = sum(anchor_losses(Scaling(3), Scaling(1), images, MicroBatcher(pixels_per_pass)))
    assert float(loss) == pytest.approx((8 / 3 / 1 + 80 / 3 / 4) / 2 / 2, rel=1e-4)  # two images, two levels


def test_anchoring_holds_features_in_place_and_the_halfway_teacher_lies_on_the_way(trained, frames):
    source, unseen = load_model(trained).arranged(CPU), anchor_images([torch.rand(3, 96, 160)])

    def drift(model):
        return float(sum(anchor_losses(model.detector(CPU), source.detector(CPU), unseen, MicroBatcher(1))))

    def drifts(anchoring):
        schedule = replace(DEFAULT.schedule, epochs=2, batch_size=1)
        recipe = replace(DEFAULT, schedule=schedule, gating=replace(DEFAULT.gating, anchoring=anchoring))
        halfway = Snapshot(source)
        last, _ = self_train(source, [TrainingSet.whole(Frames(frames))], recipe, run_context(), halfway)
        return drift(halfway.model()), drift(last)

    (free_halfway, free), (_, anchored) = drifts(0), drifts(DEFAULT.gating.anchoring)
    assert anchored < 0.8 * free and 0 < free_halfway < free
