"""The emulated device's own guards, without which the other tests on it would prove little."""

import pytest
import torch
from by_hand import fit
from emulation.guards import guarded
from support import mlp, regression
from torch import nn
from torch.nn import functional as F

import stoker

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("emulation")]


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def train(function, **settings):
    return fit(mlp(4, 1, Layer(function)), regression(), device="cuda", steps=2, **settings)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(8),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.ones(9)[x.long()],
        lambda x: torch.cat([x, torch.ones(8)]),
    ],
)
def test_mixed_devices_fail_a_test_though_the_error_is_caught(mix, emulation):
    values = torch.ones(8, device="cuda")
    with pytest.raises(AssertionError, match="mixes devices"), guarded(emulation):
        assert (values * torch.tensor(2.0)).sum() == 16  # a scalar may lie on the host
        with pytest.raises(RuntimeError, match="same device"):
            mix(values)


class WaitsBackwards(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient * bool(gradient.any()))


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x * x.max().item(),
        lambda x: x + x[x > 0].sum(),
        lambda x: x + torch.ones(8).cuda(),
        lambda x: x.cpu().to(x.device, non_blocking=True),
        WaitsBackwards.apply,
    ],
)
def test_a_wait_inside_a_step_fails_a_test(wait, emulation):
    with pytest.raises(AssertionError, match="wait inside a step"), guarded(emulation):
        train(wait)
    with guarded(emulation, waits="on purpose"):
        train(wait)


def test_a_wait_between_steps_is_allowed(emulation):
    class Reads(stoker.Callback):
        def on_step(self, event):
            norms.append(event.model[0].weight.norm().item())

    norms = []
    with guarded(emulation):
        train(torch.tanh, callbacks=[Reads()])
    assert len(norms) == 2


@pytest.mark.parametrize(
    "inexact",
    [
        lambda x: F.pad(x[None], (1, 1), mode="reflect")[0, :, :8],
        lambda x: x + F.cross_entropy(x.view(-1, 2, 4), x[:, :4].gt(0).long(), reduction="sum"),
    ],
)
def test_a_kernel_with_no_deterministic_form_fails_a_test(inexact, emulation):
    with pytest.raises(AssertionError, match="no deterministic form"), guarded(emulation):
        assert not train(inexact).exact
    refused = pytest.raises(stoker.TrainingError, match="deterministic is true")
    with guarded(emulation, inexact="on purpose"), refused:
        train(inexact, deterministic=True)


def test_a_graph_runs_only_when_replayed_and_freezes_what_lay_on_the_host():
    total, step, graph = torch.zeros(2, device="cuda"), torch.tensor(1.0), torch.cuda.CUDAGraph()
    graph.capture_begin()
    doubled = total.add_(step) * 2
    with pytest.raises(RuntimeError, match="stream is capturing"):
        total.sum().item()
    graph.capture_end()
    assert not total.any()
    step.fill_(5)
    graph.replay(), graph.replay()
    assert doubled.tolist() == [4, 4]


def test_autocast_has_the_faults_of_cuda():
    inputs = torch.rand(2, 3, 4, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        assert nn.GRU(4, 4).cuda()(inputs)[0].dtype == torch.float16
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(inputs, inputs)
