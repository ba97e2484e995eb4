import copy

import pytest
import torch

from edge_sfda.data.batching import MicroBatcher
from edge_sfda.engine.context import RunContext
from edge_sfda.engine.loop import fit
from edge_sfda.engine.schedule import Schedule
from edge_sfda.errors import DivergedError
from edge_sfda.structures import Example
from helpers import CPU, run_context


class Regression:
    def __init__(self, images, batch_size):
        self.batches, self.examples_per_epoch = images.split(batch_size), len(images)
        self.network = torch.nn.Conv2d(3, 2, 3).to(memory_format=torch.channels_last)

    def parameters(self):
        return list(self.network.parameters())

    def batch(self, epoch, index):
        return [Example(image, None) for image in self.batches[index]]

    def losses(self, batch):
        return {"square": 50 * self.network(torch.stack([each.image for each in batch])).square().mean()}

    def after_step(self, steps):
        pass

    def after_epoch(self):
        pass


@pytest.mark.parametrize("pixels_per_pass", [25, 75, 1000])
@pytest.mark.parametrize("fused", [True, None])
def test_steps_are_plain_clipped_sgd_however_a_batch_is_split(pixels_per_pass, fused, monkeypatch):
    monkeypatch.setattr("edge_sfda.engine.schedule.FUSED", fused)
    objective = Regression(torch.randn(8, 3, 5, 5), 4)
    plain = copy.deepcopy(objective)
    history = fit(
        objective,
        Schedule(epochs=2, batch_size=4, optimizer="sgd", rate=0.01),
        RunContext(CPU, MicroBatcher(pixels_per_pass)),
    )
    sgd = torch.optim.SGD(plain.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
    for index in (0, 1, 0, 1):
        sgd.zero_grad()
        plain.losses(plain.batch(0, index))["square"].backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 10)
        sgd.step()
    torch.testing.assert_close(objective.parameters(), plain.parameters())
    assert history.images_trained == 16 and len(history.epoch_losses) == 2


def test_the_rate_rises_holds_and_falls():
    schedule = Schedule(epochs=1, batch_size=1, optimizer="adamw", rate=4, warm_up=0.2, cool_down=0.4)
    assert [schedule.rate_at(step, 10) for step in range(1, 11)] == [2, 4, 4, 4, 4, 4, 4, 3, 2, 1]


def test_a_non_finite_loss_stops_before_it_reaches_the_weights():
    objective = Regression(torch.stack([torch.ones(3, 5, 5), torch.full((3, 5, 5), torch.nan)]), 1)
    with pytest.raises(DivergedError, match="square loss is nan at step 2"):
        fit(objective, Schedule(epochs=1, batch_size=1, optimizer="sgd", rate=0.01), run_context())
    assert objective.network.weight.isfinite().all()


def test_a_loss_that_explodes_but_stays_finite_stops_training_and_one_bad_batch_does_not():
    images = 0.1 * torch.randn(12, 3, 5, 5)
    with pytest.raises(DivergedError, match="the loss grew"):
        fit(Regression(images, 1), Schedule(epochs=1, batch_size=1, optimizer="sgd", rate=10), run_context())
    images[6] *= 1000
    assert (
        fit(Regression(images, 1), Schedule(epochs=1, batch_size=1, optimizer="sgd", rate=1e-3), run_context()).steps
        == 12
    )
