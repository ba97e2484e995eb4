import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.ops import batched_nms, nms, roi_align

from edge_sfda.ops.norm_folding import fold_norms
from edge_sfda.ops.pyramid import Pyramid
from edge_sfda.ops.roi_align import axis_weights, gather_pool, pool_and_project
from edge_sfda.ops.static_nms import FEW_BOXES, pick_greedily, suppress_sorted
from helpers import random_boxes

seeds, sides = st.integers(0, 10_000), st.integers(1, 9)


@given(seeds, sides, sides, st.sampled_from([(1, 0), (3, 2), (150, 90)]), st.booleans())
def test_pooling_in_either_order_has_torchvisions_values_and_gradients(seed, height, width, counts, sparse):
    maps = torch.randn(2, 128, height, width, requires_grad=True)
    weight = (torch.randn(128 * 49, 5) / 80).requires_grad_()
    boxes = [random_boxes(count, (width, height), seed + count) for count in counts]
    expected = roi_align(maps, boxes, 7, 1.0, 2).flatten(1) @ weight
    ours = pool_and_project(
        maps.flatten(2).mT, *axis_weights(torch.cat(boxes), (height, width)), list(counts), weight, sparse
    )
    push = torch.randn_like(expected)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(result, (maps, weight), push) for result in (ours, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@given(seeds, sides, sides, st.booleans())
def test_gathering_pools_each_box_from_its_own_image_and_level(seed, height, width, static):
    maps = [torch.randn(2, 3, zoom * height, zoom * width, requires_grad=True) for zoom in (2, 1)]
    images, levels = torch.arange(10) // 5, torch.arange(10) % 2
    boxes = random_boxes(10, (2 * width, 2 * height), seed) / (1 + levels[:, None])
    expected = torch.cat(
        [
            roi_align(maps[level][image, None], [box[None]], 7, 1.0, 2)
            for box, image, level in zip(boxes, images, levels, strict=True)
        ]
    )
    ours, push = (
        gather_pool(Pyramid.of(maps), boxes, images, levels, static).permute(0, 3, 1, 2),
        torch.randn_like(expected),
    )
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(result, maps, push) for result in (ours, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@given(seeds, st.integers(1, 60) | st.just(FEW_BOXES + 1))
def test_greedy_picks_are_torchvisions(seed, count):
    boxes, scores, labels = random_boxes(count, (50, 50), seed), torch.rand(count) + 0.01, torch.randint(1, 4, (count,))
    expected = batched_nms(boxes, scores, labels, 0.5)[:20]
    picked, rows = pick_greedily(boxes, scores, labels, 0.5, 20)
    assert rows[picked > 0].tolist() == expected.tolist()
    assert not picked[len(expected) :].any()


@given(seeds)
def test_fixed_point_suppression_is_torchvisions(seed):
    boxes, scores = random_boxes(80, (30, 30), seed), torch.linspace(1, 0.1, 80)
    assert (
        suppress_sorted(boxes[None], scores[None], 0.5)[0].nonzero()[:, 0].tolist() == nms(boxes, scores, 0.5).tolist()
    )


def test_a_chain_too_long_to_settle_keeps_extra_boxes_and_loses_none():
    boxes = torch.tensor([[2.0 * step, 0, 2.0 * step + 10, 10] for step in range(60)])
    scores = torch.linspace(1, 0.1, 60)
    kept = set(suppress_sorted(boxes[None], scores[None], 0.5)[0].nonzero()[:, 0].tolist())
    assert kept > set(nms(boxes, scores, 0.5).tolist())


@pytest.mark.parametrize("groups", [1, 4])
def test_folding_keeps_values_gradients_and_keys(groups):
    plain = nn.Sequential(nn.Conv2d(4, 8, 3, 2, 1, groups=groups, bias=False), nn.BatchNorm2d(8)).eval()
    for tensor in plain[1].state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    folded = copy.deepcopy(plain)
    fold_norms(folded)
    image = torch.randn(2, 4, 9, 9)
    outputs = [network(image) for network in (plain, folded.train())]
    for output in outputs:
        output.square().mean().backward()
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(plain[0].weight.grad, folded[0].weight.grad)
    torch.testing.assert_close(dict(plain.state_dict()), dict(folded.state_dict()))
