"""The other kernels give torch's values and gradients, to rounding."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from stoker.accel.kernels import Kernels, keeps_precision
from stoker.accel.stacked_model import StackedLinear
from stoker.engine.flops import KernelWatcher


def derivatives(layer, *operands):
    """The output, the gradients, and the gradients of a penalty on those."""
    output = layer(*operands).tanh()
    leaves = [each for each in operands if each is not None]
    first = torch.autograd.grad(output.square().sum(), leaves, retain_graph=True)
    (slope,) = torch.autograd.grad(output.sum(), operands[0], create_graph=True)
    return output, first, torch.autograd.grad(slope.square().sum(), leaves)


def draw(*shape):
    return (torch.randn(*shape, generator=torch.Generator().manual_seed(0)) / 16).requires_grad_()


@pytest.mark.skipif(not keeps_precision(), reason="oneDNN would round to bf16 here")
@pytest.mark.parametrize("kernels", [Kernels("wide"), Kernels("all")])
@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.t().contiguous().t(), lambda x: x.repeat(1, 2)[:, ::2]]
)
def test_one_dnn_keeps_single_precision(kernels, view):
    operands = view(draw(130, 300)), view(draw(200, 300)), draw(400)[::2]
    with kernels():
        found = derivatives(F.linear, *operands)
    exact = derivatives(F.linear, *(each.double() for each in operands))
    torch.testing.assert_close(found, exact, rtol=1e-4, atol=1e-4, check_dtype=False)
    assert torch.backends.mkldnn.matmul.fp32_precision != "bf16"


@pytest.mark.parametrize("p", [0.0001, 0.1, 0.5, 0.9])
def test_dropout_drops_its_share_of_values_independently(p):
    torch.manual_seed(0)
    with Kernels(masks=True)():
        output = F.dropout(torch.ones(1001, 999).t(), p)
    dropped, error = (output == 0).double().flatten(), 4 * (p * (1 - p) / output.numel()) ** 0.5
    assert output.max().item() == pytest.approx(1 / (1 - p))
    assert dropped.mean().item() == pytest.approx(p, abs=error)
    assert (dropped[1:] * dropped[:-1]).mean().item() == pytest.approx(p * p, abs=error)


@pytest.mark.parametrize("shared_input", [False, True])
def test_stacked(shared_input):
    def layer(*operands):
        with StackedLinear():
            return F.linear(*operands)

    operands = draw(5, 4) if shared_input else draw(3, 5, 4), draw(3, 2, 4), draw(3, 2)
    axes = (None if shared_input else 0, 0, 0)
    ours, theirs = torch.vmap(layer, axes), torch.vmap(F.linear, axes)
    torch.testing.assert_close(derivatives(ours, *operands), derivatives(theirs, *operands))


class Names(KernelWatcher):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def saw(self, kernel, args, kwargs, result):
        self.seen.add(kernel.name())


def with_substitutes(function, *arguments):
    with Names() as names, Kernels(substitutes=True)():
        return function(*arguments), names.seen


@pytest.mark.parametrize(
    "options",
    [{}, {"padding": 2}, {"stride": 2, "padding": 1}, {"dilation": 3}, {"padding": "same"}],
    ids=str,
)
@pytest.mark.parametrize("bias", [None, draw(4)])
def test_an_unfolded_convolution(options, bias):
    operands = draw(2, 41, 3).mT, draw(4, 3, 5), bias
    layer = partial(F.conv1d, **options)
    with torch.no_grad():
        output, seen = with_substitutes(layer, *operands)
    assert output.is_contiguous() and "aten::convolution" not in seen
    found, seen = with_substitutes(derivatives, layer, *operands)
    torch.testing.assert_close(found, derivatives(layer, *operands))
    assert "aten::convolution_backward" not in seen


@pytest.mark.parametrize("shape", [(4, 6, 15, 14), (3, 9, 15, 14), (2, 16, 1, 131)])
@pytest.mark.parametrize("window", [(1, 2), {"kernel_size": 3, "stride": 2, "padding": 1}], ids=str)
def test_pooling_gives_the_same_bits_and_places_even_for_ties_and_nan(shape, window):
    x = draw(*shape).detach().relu()
    x.view(-1)[::97] = torch.nan
    options = window if isinstance(window, dict) else {"kernel_size": window, "ceil_mode": True}
    layer = partial(F.max_pool2d, return_indices=True, **options)
    found, seen = with_substitutes(layer, x)
    torch.testing.assert_close(found, layer(x), rtol=0, atol=0, equal_nan=True, check_stride=True)
    assert "aten::clone" in seen


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("is_first", [True, False])
def test_batch_norm_of_few_channels_keeps_its_gradients_and_their_layout(training, is_first):
    x = draw(4, 15, 14, 12).permute(0, 3, 1, 2).detach().requires_grad_(not is_first)
    weight, bias, outer = draw(12), draw(12), torch.randn_like(x)

    def gradients():
        output = F.batch_norm(x, torch.ones(12), torch.ones(12), weight, bias, training)
        return torch.autograd.grad(output, [x, weight, bias][is_first:], outer)

    found, seen = with_substitutes(gradients)
    torch.testing.assert_close(found, gradients(), rtol=1e-4, atol=1e-4, check_stride=True)
    assert "aten::clone" in seen


@pytest.mark.parametrize("tanh", [torch.tanh, lambda x: x.clone().t()[::2].tanh_()])
def test_tanh_is_precise_at_any_size(tanh):
    x = (draw(40, 50).detach() * torch.logspace(-30, 30, 50)).requires_grad_()
    found, seen = with_substitutes(tanh, x)
    torch.testing.assert_close(found, tanh(x.double()).float(), rtol=3e-7, atol=0)
    assert any(name.startswith("stoker::tanh") for name in seen)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_binary_cross_entropy_keeps_its_limits_and_its_check(reduction):
    chance, target = (draw(70, 70).detach() * 500).sigmoid(), draw(70, 70).detach().t().clamp(0, 1)
    loss = partial(F.binary_cross_entropy, reduction=reduction)
    found, seen = with_substitutes(loss, chance, target)
    torch.testing.assert_close(found, loss(chance, target), rtol=1e-5, atol=0)
    assert "aten::binary_cross_entropy" not in seen
    for wrong in ((chance - 1e-30, target), (chance + 1e-6, target), (chance, target - 1e-6)):
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            with_substitutes(loss, *wrong)


@pytest.mark.parametrize("dim", [-1, 1])
def test_a_masked_softmax_gives_the_same_bits(dim):
    x = draw(9, 20, 30).detach() * 99
    x[0], x[1, 3:, 3:], x[2, 0, 0], x[3, 0, 0] = -torch.inf, -torch.inf, torch.nan, torch.inf
    x[4, ::2], x[4, 1::2] = -torch.inf, torch.finfo().min
    found, seen = with_substitutes(torch._safe_softmax, x, dim)
    torch.testing.assert_close(found, torch._safe_softmax(x, dim), rtol=0, atol=0, equal_nan=True)
    assert "aten::_safe_softmax" not in seen


def test_a_means_gradient_has_the_same_bits():
    def gradient(x):
        return torch.autograd.grad(x.mean(1).sin().sum(), x)

    found, seen = with_substitutes(gradient, x := draw(9, 21, 30))
    torch.testing.assert_close(found, gradient(x), rtol=0, atol=0, check_stride=True)
    assert "aten::copy_" in seen
