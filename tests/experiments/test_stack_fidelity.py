"""Models that vmap would train otherwise without a word: a stack is right, or is not formed."""

import random

import pytest
import torch
from safetensors.torch import load_file
from support import record, regression
from torch import nn
from torch.nn import functional as F

import stoker


class Net(nn.Module):
    def __init__(self, middle=None, prepare=None):
        super().__init__()
        self.first, self.extra, self.last = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 1)
        self.table = nn.Embedding(3, 8, padding_idx=-1)
        self.counts, self.clock = {"steps": 0}, torch.zeros(())
        self.middle = middle or (lambda net, x: x)
        if prepare:
            prepare(self)

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)).tanh())


def reversed_gradient(net, x):
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x


def warming_up(net, x):
    net.counts["steps"] += net.training
    return x * min(net.counts["steps"] / 10, 1)


def through_a_closure(net):
    net.middle = lambda _, x: x * net.last.weight


def moved(net, x):
    net.features = net.features.to(x.device)
    return (x @ net.features).sin()


def through_a_global(net):
    global SCALE
    SCALE = torch.rand(8)


def closes_over_a_buffer(net):
    net.register_buffer("shift", torch.randn(8) * 1e-4)  # too little for any gradient to show
    net.middle = lambda _, x: x + net.shift


def behind_zeros(net):
    nn.init.zeros_(net.last.weight)


def shared(net):
    net.again, net.twin = net.extra, nn.Linear(8, 8)
    net.twin.weight = net.extra.weight


STACKED = {
    "shared layers": {
        "middle": lambda net, x: net.twin(net.again(net.extra(x))),
        "prepare": shared,
    },
    "padding": {"middle": lambda net, x: x + net.table((x[:, 0] > 0) * 2)},
    "a layer for full batches": {"middle": lambda net, x: net.extra(x) if len(x) == 32 else x},
    "a layer for short ones": {"middle": lambda net, x: net.extra(x) if len(x) < 32 else x},
    "a counter in a tensor": {"middle": lambda net, x: x * net.clock.add_(net.training).tanh()},
    "a random tensor on a layer": {
        "middle": lambda net, x: x * net.first.mask,
        "prepare": lambda net: setattr(net.first, "mask", torch.rand(8)),
    },
    "weights in a list": {
        "middle": lambda net, x: x * sum(each.abs().mean() for each in net.listed),
        "prepare": lambda net: setattr(net, "listed", [net.first.weight, net.last.weight]),
    },
    "a tensor that is moved in forward": {
        "middle": moved,
        "prepare": lambda net: setattr(net, "features", torch.randn(8, 8)),
    },
    "a random number": {
        "middle": lambda net, x: x * net.gain,
        "prepare": lambda net: setattr(net, "gain", random.random()),
    },
    "dropout": {
        "middle": lambda net, x: F.dropout(F.alpha_dropout(x, 0.2, True).T, 0.3).T,
    },
    "noise and mixing": {
        "middle": lambda net, x: x[torch.randperm(len(x))] * torch.rand(()) + torch.randn_like(x)
    },
    "a last layer of zeros": {"prepare": behind_zeros},
}
IN_TURN = {
    "a hook that clips": {
        "prepare": lambda net: net.first.weight.register_hook(lambda g: g.clamp(-0.2, 0.2))
    },
    "a backward hook": {
        "prepare": lambda net: net.last.register_full_backward_hook(lambda _, i, o: (-i[0],))
    },
    "a hook set in forward": {"middle": reversed_gradient},
    "the same, behind zeros": {"middle": reversed_gradient, "prepare": behind_zeros},
    "the same, with dropout": {
        "middle": lambda net, x: torch.dropout(reversed_gradient(net, x), 0.2, net.training)
    },
    "a counter in a dict": {"middle": warming_up},
    "a weight in a closure": {"prepare": through_a_closure},
    "a buffer in a closure": {"prepare": closes_over_a_buffer},
    "a random global": {"middle": lambda net, x: x * SCALE, "prepare": through_a_global},
    "weights in a tuple": {
        "middle": lambda net, x: x * net.pair[0].abs().mean(),
        "prepare": lambda net: setattr(net, "pair", (net.first.weight, None)),
    },
    "a view of a weight": {
        "middle": lambda net, x: x * net.seen,
        "prepare": lambda net: setattr(net, "seen", net.last.weight.detach()),
    },
    "a number that Python reads": {
        "middle": lambda net, x: x * (net.gain if net.gain > 0 else 1),
        "prepare": lambda net: setattr(net, "gain", random.random()),
    },
    "a draw that follows the values": {
        "middle": lambda net, x: x + 1e-6 * torch.bernoulli(x.detach().sigmoid())
    },
    "a counter of short batches": {
        "middle": lambda net, x: x if len(x) == 32 else warming_up(net, x)
    },
    "Python's randomness": {"middle": lambda net, x: net.extra(x) if random.random() < 0.5 else x},
}


def train(model, runs="runs", **settings):
    config = {"task": "custom", "data": {"train": regression(100)}, "model": model, "epochs": 6}
    optimizer = {"type": "sgd", "lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}
    return stoker.train(config | {"seeds": 2, "optimizer": optimizer} | settings, runs=runs)


@pytest.mark.parametrize("case", STACKED | IN_TURN)
def test_a_seed_trains_as_it_would_alone(case):
    parts = (STACKED | IN_TURN)[case]
    together, alone = (train(lambda: Net(**parts), str(how), stack=how) for how in ("auto", False))
    for pair in zip(together, alone, strict=True):
        weights = (load_file(run.directory / "model.safetensors") for run in pair)
        torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)
    assert ("stack" in record(together[0].directory)["auto"]) == (case in STACKED)


@pytest.mark.parametrize("stack", ["auto", False])
def test_runs_may_share_a_part_only_if_it_is_frozen(stack):
    backbone = nn.Linear(4, 8)
    before = backbone.weight.detach().clone()

    def build():
        return nn.Sequential(backbone, nn.Linear(8, 1))

    assert [result.status for result in train(build, stack=stack, freeze="0")] == ["finished"] * 2
    assert torch.equal(backbone.weight, before)
    try:
        error = train(build, stack=stack)[-1].error
    except stoker.ConfigError as raised:
        error = raised
    assert "every call returns the same 0.weight" in str(error)
