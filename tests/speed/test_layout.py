"""A user's convolutional model trains in channels_last where that changes nothing but rounding."""

import pytest
import torch
from by_hand import assert_close, by_hand, fit
from stopping import Crash, Stopper, assert_same_runs, crash, fitting
from torch import nn

import stoker

GENERATOR = torch.Generator().manual_seed(0)
DATA = torch.randn(64, 2, 6, 6, generator=GENERATOR), torch.randn(64, generator=GENERATOR)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.features = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh())
        self.head = nn.Linear(64, 1)

    def forward(self, x):
        return self.head(self.flat(self.features(x))) / 4

    def flat(self, x):
        return x.flatten(1)


class Views(Net):
    def flat(self, x):
        return x.view(len(x), -1)


class ReadsMemory(Net):
    def flat(self, x):
        return x.as_strided((len(x), 64), (64, 1))


@pytest.mark.parametrize(("build", "is_lent"), [(Net, True), (Views, False), (ReadsMemory, False)])
def test_it_trains_as_in_plain_pytorch_and_gets_its_layout_back(build, is_lent):
    class Look(stoker.Callback):
        def on_step(self, event):
            assert event.model.features[0].weight.is_contiguous() != is_lent

    fit(model := build(), DATA, epochs=25, callbacks=[Look()])
    assert all(parameter.is_contiguous() for parameter in model.parameters())
    assert_close(model, by_hand(build(), DATA, epochs=25), 1e-4)


def test_it_resumes_exactly(device):
    job = fitting(
        Net, DATA, DATA, epochs=25, ema=0.9, device=device, checkpoint={"every": "9 steps"}
    )
    with pytest.raises(Crash):
        job("crashed", [Stopper(30, crash)])
    assert_same_runs(job("crashed", [Stopper()]), job("unbroken", [Stopper()]))
