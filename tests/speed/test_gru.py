"""The fused GRU gives torch's outputs and gradients."""

import pytest
import torch
from by_hand import assert_close, by_hand, fit
from stopping import Crash, Stopper, assert_same_runs, crash, fitting
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from stoker.accel.layers import with_faster_layers


def plain(gru, x, first):
    outputs, last = gru(x, first)
    return outputs.sin().sum() + last.cos().sum()


def changed_in_place(gru, x, first):
    return gru(x)[0].relu_().square().sum()


def last_alone(gru, x, first):
    return gru(x, hx=first)[1].square().sum()


def unbatched(gru, x, first):
    return plain(gru, x[0], first[:, 0])


def penalised(gru, x, first):
    (slope,) = torch.autograd.grad(plain(gru, x, first), x, create_graph=True)
    return slope.square().sum()


def packed(gru, x, first):
    return gru(pack_padded_sequence(x, [5, 5, 4, 2, 1], gru.batch_first))[1].square().sum()


def recomputed(gru, x, first):
    return checkpoint(plain, gru, x, first, use_reentrant=False)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": False, "batch_first": True},
        {"num_layers": 3, "bidirectional": True, "dropout": 0.3},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "loss", [plain, changed_in_place, last_alone, unbatched, penalised, packed, recomputed]
)
def test_outputs_and_gradients_are_torchs(loss, options):
    torch.manual_seed(0)
    gru = nn.GRU(3, 7, **options).double()
    x = torch.randn(5, 5, 3, dtype=torch.float64, requires_grad=True)
    first = torch.randn(gru.num_layers * (1 + gru.bidirectional), 5, 7).double().requires_grad_()

    def derive(function):
        torch.manual_seed(1)
        total = function(gru, x, first)
        return total, torch.autograd.grad(total, [x, first, *gru.parameters()], allow_unused=True)

    torch.testing.assert_close(
        derive(with_faster_layers(loss, gru)), derive(loss), rtol=1e-10, atol=1e-12
    )


@pytest.mark.parametrize("is_frozen", [False, True])
def test_its_input_may_change_in_place_where_torch_allows_it(is_frozen):
    gru = nn.GRU(3, 3, batch_first=not is_frozen).requires_grad_(not is_frozen)
    x = torch.randn(5, 5, 3, requires_grad=True)

    def derive(layer):
        hidden = x * 2
        hidden += layer(hidden)[0]
        return torch.autograd.grad(hidden.square().sum(), x)

    torch.testing.assert_close(derive(with_faster_layers(gru, gru)), derive(gru))


def test_it_is_one_node_for_autograd():
    gru = nn.GRU(3, 7)
    outputs, _ = with_faster_layers(gru, gru)(torch.randn(5, 2, 3))
    assert outputs.grad_fn.name() == "_LayerBackward"


DATA = torch.randn(48, 6, 3, generator=torch.Generator().manual_seed(0)), torch.linspace(0, 1, 48)


class Reader(nn.Module):
    def __init__(self, kind=nn.GRU, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.head = kind(3, 5, 2, batch_first=True, dropout=dropout), nn.Linear(5, 1)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_a_recurrent_model_is_replayed_and_trains_as_in_plain_pytorch(kind, device, plays):
    fit(model := Reader(kind), DATA, epochs=8, device=device)
    assert_close(model.cpu(), by_hand(Reader(kind), DATA, epochs=8), 1e-4)
    assert len(plays) > 4


def test_it_resumes_exactly():
    job = fitting(
        lambda: Reader(dropout=0.2), DATA, DATA, epochs=8, checkpoint={"every": "9 steps"}
    )
    with pytest.raises(Crash):
        job("crashed", [Stopper(12, crash)])
    assert_same_runs(job("crashed", [Stopper()]), job("unbroken", [Stopper()]))
