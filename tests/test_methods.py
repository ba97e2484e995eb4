import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from edge_sfda.data.augment.geometry import stored_image
from edge_sfda.data.augment.mosaic import Mosaic
from edge_sfda.data.augment.photometric import light_view, masked_view, strong_view, to_float
from edge_sfda.methods.norm_statistics import reestimate_norms
from edge_sfda.methods.views import View
from edge_sfda.methods.voting import vote
from edge_sfda.methods.weight_average import WeightAverage
from edge_sfda.models.registry import load_model
from edge_sfda.structures import Example, Instances, Target
from helpers import CPU, MOBILE, detections, scene, stock_network


def test_a_vote_averages_scores_and_weights_boxes_by_them():
    first = detections([0, 0, 10, 10, 0.9, 1], [50, 50, 60, 60, 0.9, 1])
    second = detections([2, 0, 12, 10, 0.3, 1], [0, 0, 10, 10, 0.6, 2])
    merged = vote([first, second, detections()])
    assert merged.scores.tolist() == pytest.approx([0.4, 0.3, 0.2])
    assert merged.labels.tolist() == [1, 1, 2]
    assert merged.boxes[0].tolist() == pytest.approx([0.5, 0, 10.5, 10])


def test_the_average_moves_only_what_the_student_trains():
    teacher, student = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    for module, value in ((teacher, 1.0), (student, 3.0)):
        for parameter in module.parameters():
            parameter.data.fill_(value)
    student.bias.requires_grad_(False)
    WeightAverage(teacher, student).update(keep=0.9)
    assert (teacher.weight.item(), teacher.bias.item()) == pytest.approx((1.2, 1.0))


def test_new_norm_statistics_are_those_that_live_norms_measure(model):
    source, images = load_model(model), [scene(seed) / 510 + 0.4 for seed in range(3)]
    detector, live = source.detector(CPU), stock_network(MOBILE)
    live.load_state_dict(source.weights)
    for module in live.modules():
        module.momentum = 1.0
    live.backbone(live.transform(images)[0].tensors)
    reestimate_norms(detector, [images], depth=4)
    keys = [key for key in source.weights if "running_" in key]
    new, measured = detector.weights(), live.state_dict()
    for key in keys[:8]:
        torch.testing.assert_close(new[key], measured[key], rtol=2e-3, atol=1e-4)
    assert all(torch.equal(new[key], source.weights[key]) for key in keys[8:])


def test_a_stored_image_is_what_the_stock_model_sees():
    frame = scene()[:, ::2, ::2] // 16 + 130  # smooth and faint, where rounding to bytes would show
    stock = stock_network(MOBILE).eval().transform
    expected, _ = stock.resize(frame / 255)
    torch.testing.assert_close(to_float(stored_image(frame, (96, 160))), expected, atol=0.07 / 255, rtol=0)


def block_on_black(box):
    image = torch.zeros(3, 96, 160, dtype=torch.uint8)
    image[:, box[1] : box[3], box[0] : box[2]] = 255
    return image


def test_a_view_is_undone_exactly():
    view = View(1.5, mirrored=True)
    seen = view.of(block_on_black([20, 10, 60, 50]))
    rows, columns = (seen[0] > 0.5).nonzero().T
    box = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).float()[None]
    assert view.undo(box, (144, 240), (96, 160))[0].tolist() == pytest.approx([20, 10, 60, 50])


@given(st.integers(0, 1000), st.integers(0, 130), st.integers(0, 70))
def test_mosaic_boxes_stay_on_their_objects(seed, x, y):
    torch.manual_seed(seed)
    box = [x, y, x + 24, y + 20]
    boxes = torch.tensor([box], dtype=torch.float32)
    nodes = Instances(boxes, torch.ones(1, 2), torch.ones(1, 3))
    example = Example(block_on_black(box), Target(boxes, torch.tensor([2]), boxes[:0]), nodes)
    [mosaic] = Mosaic((0.65, 1.3), around_objects=1.0).draw([example], 1)
    unexplained = mosaic.image[0] > 0.9
    assert len(mosaic.target.boxes) > 0 and (mosaic.target.labels == 2).all()
    for x1, y1, x2, y2 in torch.cat([mosaic.target.boxes, mosaic.instances.regions]).round().int().tolist():
        assert mosaic.image[0, y1 + 1 : y2 - 1, x1 + 1 : x2 - 1].min() > 0.9
        unexplained[max(0, y1 - 1) : y2 + 1, max(0, x1 - 1) : x2 + 1] = False
    assert not unexplained.any() or len(mosaic.target.ignored)


@pytest.mark.parametrize("disturb", [strong_view, masked_view, light_view])
def test_disturbances_keep_size_and_range_and_leave_their_input_alone(disturb):
    image = scene()[:, :90, :150] / 255
    before = image.clone()
    views = torch.stack([disturb(image) for _ in range(10)])
    assert views.shape[1:] == image.shape and views.min() >= 0 and views.max() <= 1
    assert (views - image).abs().mean() > 0.01 and torch.equal(image, before)
