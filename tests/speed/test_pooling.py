"""Pooling before a ReLU changes no bit, and nothing that the user's code can see."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stoker.accel.layers import with_faster_layers


def network(inplace=False):
    torch.manual_seed(0)
    block = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(*block, nn.Conv2d(4, 4, 1), nn.ReLU(inplace), nn.MaxPool2d(2))


def derive(model, function):
    images = torch.randn(5, 2, 11, 11, generator=torch.Generator().manual_seed(1))
    output = function(model, images)
    return output, torch.autograd.grad(output.square().sum(), list(model.parameters()))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda model, images: model(images),
        lambda model, images: model(images).add_(1),
        lambda model, images: model[3:](model[:3](images) + 1),
        lambda model, images: checkpoint(model, images, use_reentrant=False),
    ],
)
def test_the_bits_are_the_same(function, inplace):
    model = network(inplace)
    ours, theirs = derive(model, with_faster_layers(function, model)), derive(model, function)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert "forward" not in vars(model)


def test_a_watched_layer_keeps_its_place():
    model, shapes = network(), []
    reordered = with_faster_layers(lambda model, images: model(images), model)
    assert "Threshold" in derive(model, reordered)[0].grad_fn.name()
    model[5].register_forward_hook(lambda _, inputs, output: shapes.append(output.shape[-1]))
    assert "MaxPool" in derive(model, reordered)[0].grad_fn.name()
    assert shapes == [5]
