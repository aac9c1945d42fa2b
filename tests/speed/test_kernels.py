"""The other kernels give torch's values and gradients, to rounding."""

import pytest
import torch
from torch.nn import functional as F

from stoker.accel.kernels import Kernels, keeps_precision
from stoker.accel.stacked_model import StackedLinear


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
