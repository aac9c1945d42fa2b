"""A step that reads values, or whose batches vary, is replayed only where it gives eager bits."""

import builtins
import functools
import gc
import math
import operator
import random

import pytest
import torch
from by_hand import assert_close, assert_equal, by_hand, fit
from stopping import fitting, stops_anywhere
from support import mlp, regression
from torch import nn
from torch.distributions import Bernoulli, Normal, kl_divergence
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

import stoker
from stoker.accel.capture import Capture
from stoker.accel.kernels import Kernels
from stoker.accel.purity import require_pure

# Each batch has a kind. The second comes late and seldom at first, and the third once.
KINDS = torch.tensor([*[0] * 9, 1, 0, 0, 1, 1, 0, 1, 1, 1, 0, 1, 2, 1, 0, 0])
STEPS = len(KINDS)
pytestmark = pytest.mark.emulated(waits="these models read values")


def data():
    return regression(4 * STEPS)[0], KINDS.repeat_interleave(4), regression(4 * STEPS)[1]


class Reading(nn.Module):
    """Before it reads, it changes all that a pass can: its batch, buffers, weights and draws."""

    def __init__(self, read):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1)
        self.seldom, self.read, self.kept = nn.Parameter(torch.ones(6)), read, 0
        self.register_buffer("calls", torch.zeros(2))

    def forward(self, x, kinds):
        self.calls[1:].add_(1)
        self.last.bias.data.mul_(0.9)
        hidden = F.dropout(self.norm(self.first(x.mul_(1.1))), 0.2)
        return self.last(F.dropout(self.read(self, hidden, kinds), 0.2))


class ReadsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kinds):
        ctx.kinds = kinds
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient if ctx.kinds.any() else gradient, None


def inferring(function, *arguments):
    with torch.inference_mode():
        return function(*arguments)


def keeps(m, x, k):
    before, m.kept = m.kept, int(k[0])
    return x * (1 + before)


def keeps_seldom(m, x, k):
    if k[0] == 2:
        m.kept = 1
    return x * (1 + m.kept)


def prints_seldom(m, x, k):
    if k.any():
        print(end="!")
    return x


def factorises(matrix, x):
    try:
        return x * torch.linalg.cholesky(matrix)[0, 0]
    except torch.linalg.LinAlgError:
        return -x


def decomposes(m, x, k):
    try:
        return x * torch.linalg.svdvals(torch.eye(2) / (k[0] == 0))[0]
    except torch.linalg.LinAlgError:
        return -x


def packed(x, k):
    """Every kind has the same shapes."""
    sizes = torch.tensor([4, 2, 2]) + torch.tensor([0, 1, -1]) * (k[0] > 0)
    return PackedSequence(x.view(8, 3), sizes)


def recurs(m, x, k):
    first, weights = x.new_zeros(1, 4, 3), [m.seldom[:3].diag()] * 2
    return torch.rnn_tanh(*packed(x, k)[:2], first, weights, False, 1, 0, True, False)[0].view_as(x)


def copies_a_buffer(m, x, k):
    with torch.no_grad():
        m.calls[0] = k[0]
    return x * (1 + inferring(m.calls[:1].double).float())


def aligned(m, x, k):
    scores, labels = x.view(6, 1, 4).log_softmax(2), torch.arange(1, 4)[None]
    return x + F.ctc_loss(scores, labels, 6 - k[:1], 1 + k[:1])


# Of the model, its hidden values and the batch's kinds.
GUARDED = {
    "any": lambda m, x, k: x * m.seldom if k.any() else x,
    "item": lambda m, x, k: x * (1 + k[0].item()),
    "equal": lambda m, x, k: x if torch.equal(k, 0 * k) else -x,
    "allclose": lambda m, x, k: x if torch.allclose(x, x + k[0]) else -x,
    "in": lambda m, x, k: -x if 1 in k else x,
    "nested": lambda m, x, k: (x.sin() if k[0] > 1 else x.cos()) if k.any() else x,
    "loop": lambda m, x, k: functools.reduce(lambda h, _: h.tanh(), range(k[0]), x),
    "slice": lambda m, x, k: x + x[:, : 1 + k[0]].mean(),
    "size": lambda m, x, k: x + x.new_ones(1 + k[0]).sum(),
    "scalar": lambda m, x, k: torch.add(x, x, alpha=k[0]),
    "list": lambda m, x, k: x * [1.0, 2.0, 3.0][k[0]],
    "NaN": lambda m, x, k: x if math.isnan(k[0] / k[0]) else -x,
    "signed zero": lambda m, x, k: x * math.copysign(1, (0.5 - k[0]) * 0),
    "backward": lambda m, x, k: ReadsInBackward.apply(x, k),
    "inference": lambda m, x, k: -x if inferring(bool, k[0]) else x,
    "a draw": lambda m, x, k: x if x.new_empty(()).uniform_() < 0.8 else -x,
    "a buffer": lambda m, x, k: x if m.calls[1] < 12 else -x,
    "keeps seldom": keeps_seldom,
    "a copy in inference": copies_a_buffer,
    "prints seldom": prints_seldom,
}
GUARDED_ON_CPU = {
    "mask": lambda m, x, k: x + x[torch.arange(4) <= k].mean(),
    "nonzero": lambda m, x, k: x * (1 + len(k.nonzero())),
    "unique": lambda m, x, k: x * len((k * torch.arange(4)).unique()),
    "where": lambda m, x, k: x * (1 + len(inferring(torch.where, k)[0])),
    "one_hot": lambda m, x, k: x * F.one_hot(k).shape[1],
    "lengths": aligned,
    "plain lists": lambda m, x, k: x[:, [int(k[0])]] * torch.tensor([1.0, k[0].item()] * 3),
    "an error": lambda m, x, k: factorises(0.5 - k[:1, None], x),
    "an error inside a kernel": decomposes,
}
OTHERS = {
    "tolist": lambda m, x, k: x * (1 + k.tolist()[0]),
    "mapped tolist": lambda m, x, k: x * (1 + next(map(torch.Tensor.tolist, k))),
    "tolist by name": lambda m, x, k: x * (1 + operator.methodcaller("tolist")(k[0])),
    "numpy": lambda m, x, k: x * (1 + int(k.numpy()[0])),
    "text": lambda m, x, k: x * (1 + int(f"{k[0]}")),
    "a list of tensors": lambda m, x, k: x * (1 + torch.tensor([k[0]])),
    "an old constructor": lambda m, x, k: x * (1 + torch.FloatTensor([k[0]])),
    "indices": lambda m, x, k: x * x[:, [k[0]]],
    "pieces": lambda m, x, k: x * (1 + len(x.tensor_split(k[:1])[0])),
    "narrowed": lambda m, x, k: x * inferring(x.detach().narrow, 0, k[0], 1).clone(),
    "a caught error": lambda m, x, k: factorises(k[:1, None] - 0.5, x),
    "keeps": keeps,
    "a packed sequence": recurs,
    "unpacked": lambda m, x, k: x + pad_packed_sequence(packed(x, k))[0][1].mean(),
    "apply_": lambda m, x, k: x * (k * 1).apply_(lambda kind: 2 * kind + 1)[0],
    "a set gradient": lambda m, x, k: setattr(m.seldom, "grad", torch.ones(6)) or x * m.seldom,
    "a gradient": lambda m, x, k: x if m.last.bias.grad is None else -x,
}
FORMS = GUARDED | GUARDED_ON_CPU | OTHERS


def assert_same_as_eager(build, train, **settings):
    models, histories = [], []
    for setting in ("auto", False):
        models.append(build())
        histories.append(fit(models[-1], train(), compile=setting, **settings).history)
    assert_equal(*models)
    assert histories[0].equals(histories[1])


def assert_reads_as_eager(read, **settings):
    settings = {"loss": "mse", "steps": STEPS, "batch_size": 4, "optimizer": "adamw"} | settings
    assert_same_as_eager(lambda: Reading(read), data, **settings)


@pytest.mark.parametrize("form", FORMS)
def test_each_way_to_read_a_value_gives_the_eager_bits(form, plays):
    assert_reads_as_eager(FORMS[form])
    assert len(plays) >= 7 or form in OTHERS


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["any", "nested", "equal", "backward", "a draw", "a buffer"])
def test_graphs_are_cut_where_a_value_is_read(form, plays):
    assert_reads_as_eager(FORMS[form], device="cuda")
    assert len(plays) >= 7


@pytest.mark.gpu
def test_a_shape_that_follows_the_values_gets_no_graph(plays):
    assert_reads_as_eager(lambda m, x, k: x * (1 + len(k.nonzero())), device="cuda")
    assert not plays


def test_memory_that_numpy_shares_is_not_taken_for_a_constant(plays):
    model = Reading(lambda m, x, k: x * m.seldom if k.any() else x * torch.from_numpy(m.array))
    model.array = model.seldom.detach().numpy()
    fit(model, data(), loss="mse", steps=9, batch_size=4)
    assert not plays


def test_each_outcome_gets_a_recording(plays):
    assert_reads_as_eager(GUARDED["any"], steps=2 * STEPS)
    assert len(plays) == 2 * STEPS - 2 * 5  # each is seen four times, and tried out once


def test_micro_batches_stop_at_their_guards(plays):
    assert_reads_as_eager(GUARDED["any"], batch_size=8, micro_batch=4, steps=STEPS // 2)
    assert len(plays) == STEPS - 2 * 5


def test_a_branch_that_prints_does_so_once_a_step(plays, capsys):
    fit(Reading(prints_seldom), data(), loss="mse", steps=STEPS, batch_size=4)
    assert capsys.readouterr().out == "!" * KINDS.count_nonzero()
    assert len(plays) == (KINDS == 0).sum() - 5


@pytest.fixture
def attempts(monkeypatch):
    """The names of the costly things that capturing does, each time."""
    calls = []

    def noting(name, method):
        return lambda *arguments: calls.append(name) or method(*arguments)

    for name in ("_record", "_try_out", "_play"):
        monkeypatch.setattr(Capture, name, noting(name, getattr(Capture, name)))
    return calls


def test_a_value_that_keeps_changing_is_soon_left_alone(attempts, capsys):
    model = Reading(lambda m, x, k: x / x.norm().item())
    stoker.Trainer(model, loss="mse", steps=90, batch_size=4, device="cpu").fit(data())
    assert attempts.count("_record") == 1 and len(attempts) < 40
    assert capsys.readouterr().err.count("runs eagerly: it reads a tensor's value") == 1


@pytest.fixture
def forecasts(monkeypatch):
    """Of whether the step will be replayed, and so is worth swapped kernels."""

    def choose(subject, is_replayed):
        found.append(is_replayed())
        return Kernels()

    found = []
    monkeypatch.setattr("stoker.accel.policy.choose_kernels", choose)
    return found


@pytest.mark.parametrize(("form", "is_watched"), [("any", True), ("NaN", False), ("mask", False)])
def test_a_step_that_will_stay_eager_does_not_pay_for_swapped_kernels(form, is_watched, forecasts):
    fit(Reading(FORMS[form]), data(), loss="mse", steps=1, batch_size=4)
    assert forecasts == [is_watched]


def settles(model, hidden, kinds):
    """As transformers' classifiers note their kind of problem."""
    model.kept = model.kept or 1
    return hidden * model.kept


def counts(model, hidden, kinds):
    model.kept += 1
    return hidden * model.kept


@pytest.mark.parametrize(("read", "is_watched"), [(settles, True), (counts, False)])
def test_the_forecast_looks_past_the_first_pass_and_leaves_no_trace(read, is_watched, forecasts):
    fit(model := Reading(read), data(), loss="mse", steps=1, batch_size=4)
    assert forecasts == [is_watched] and model.kept == 1 and model.calls.sum() == 1


@pytest.mark.slow
def test_a_guarded_run_stops_anywhere(plays, monkeypatch):
    monkeypatch.setattr("stoker.accel.capture._WATCH_AFTER", 1)
    train = tuple(field[24:60] for field in data())
    settings = {"loss": "mse", "epochs": 1, "batch_size": 4, "shuffle": False}
    stops_anywhere(fitting(lambda: Reading(GUARDED["any"]), train, **settings))
    assert plays


# Many shapes


def of_lengths(lengths):
    inputs, target = regression(max(lengths))
    return lambda: ((inputs[:length], target[:length]) for length in lengths)


def stream(lengths):
    return {"loss": "mse", "steps": len(lengths), "batch_size": None, "shuffle": None}


def test_shapes_that_recur_are_recorded(plays):
    lengths = random.Random(0).choices(range(2, 8), k=600)
    assert_same_as_eager(mlp, of_lengths(lengths), **stream(lengths))
    assert len(plays) > 450


@pytest.mark.parametrize(
    "lengths",
    [
        range(1, 100),
        random.Random(0).choices(range(1, 20), k=100),
        [*range(1, 10), *sorted([*range(10, 30)] * 8)],
    ],
    ids=["never", "by chance", "for a while"],
)
def test_shapes_that_would_not_repay_a_recording_get_none(lengths, attempts):
    fit(mlp(), of_lengths(lengths)(), **stream(lengths))
    assert not attempts


def test_recordings_keep_to_their_memory(attempts, monkeypatch):
    monkeypatch.setattr("stoker.accel.ledger._PAYBACK", 1)
    monkeypatch.setattr("stoker.accel.ledger._MOST_BYTES", 100)
    fit(mlp(), of_lengths(lengths := [*range(2, 10)] * 8)(), **stream(lengths))
    assert attempts.count("_record") == 4


# Derivatives, and other losses


class Mean(stoker.Task):
    def __init__(self, function):
        self.function = function

    def loss(self, model, batch):
        return stoker.Loss(self.function(model, *batch) * len(batch[0]), len(batch[0]))


def residual(model, x, y):
    u = model(x.requires_grad_())
    (slopes,) = torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)
    (bends,) = torch.autograd.grad(slopes[:, 0].sum(), x, create_graph=True)
    return F.mse_loss(u[:, 0], y) + (slopes[:, 1] - bends[:, 0]).square().mean()


def penalty(model, x, y):
    mixed = x.lerp(x.flip(0), 0.3).requires_grad_()
    (slopes,) = torch.autograd.grad(model(mixed).sum(), mixed, create_graph=True)
    return F.mse_loss(model(x)[:, 0], y) + (slopes.norm(dim=1) - 1).square().mean()


def transformed(transform):
    def loss(model, x, y):
        found = torch.vmap(transform(lambda row: model(row)[0]))(x)
        return F.mse_loss(model(x)[:, 0], y) + found.square().mean()

    return loss


DERIVATIVES = {
    "residual": residual,
    "penalty": penalty,
    "grad": transformed(torch.func.grad),
    "jacfwd": transformed(torch.func.jacfwd),
    "hessian": transformed(torch.func.hessian),
}


@pytest.mark.parametrize("form", DERIVATIVES)
def test_derivatives_inside_a_loss_are_replayed(form, device, plays):
    if device == "cuda" and form in ("jacfwd", "hessian"):
        pytest.skip("the emulation has no forward-mode derivatives")
    task, settings = Mean(DERIVATIVES[form]), {"batch_size": 8, "device": device}
    assert_same_as_eager(mlp, lambda: regression(40), task=task, **settings)
    assert len(plays) == 5
    fit(model := mlp(), regression(40), task=task, **settings)
    assert_close(model.cpu(), by_hand(mlp(), regression(40), task.function, size=8))


@pytest.mark.gpu
def test_derivatives_are_added_up_in_one_order_whatever_ran_before():
    def slope(model, x, y):
        total = model(x.requires_grad_()).sum()
        (found,) = torch.autograd.grad(total, x, create_graph=True)
        numbers.append([each.grad_fn._sequence_nr() for each in (total, found, found + 1)])
        return found.square().mean()

    numbers = []
    fit(mlp(), regression(16), task=Mean(slope), batch_size=8, device="cuda")
    assert numbers and all(each == sorted(each) for each in numbers)


def test_a_batch_may_ask_for_gradients_itself(plays):
    def slope(model, x, y):
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    def batches():
        return ((x.requires_grad_(), x[:, 0].detach() + 1) for x in map(torch.clone, points))

    points = torch.randn(9, 8, 4)
    assert_same_as_eager(mlp, batches, task=Mean(slope), steps=9, batch_size=None, shuffle=None)
    assert len(plays) == 4


def test_distributions_check_their_arguments_in_a_replay(device, plays):
    def bound(model, x, y):
        mean, spread = model(x).chunk(2, 1)
        code = Normal(mean, F.softplus(spread))
        prior = Normal(torch.zeros_like(mean), torch.ones_like(mean))
        likely = Bernoulli(logits=code.rsample(), validate_args=True).log_prob(y[:, None])
        return (kl_divergence(code, prior) - likely).mean()

    x, y = regression(80)[0], torch.ones(80)
    settings = {"task": Mean(bound), "batch_size": 8, "epochs": 1, "device": device}
    assert_same_as_eager(lambda: mlp(4, 2), lambda: (x, y), **settings)
    assert len(plays) == 5
    y[-1] = 0.5
    with pytest.raises(ValueError, match="support"):
        fit(mlp(4, 2), (x, y), **settings | {"device": "cpu"})


def test_a_debuggers_import_hook_is_not_taken_for_the_models_code(plays, monkeypatch):
    plain = builtins.__import__
    monkeypatch.setattr(builtins, "__import__", lambda *args, **kwargs: plain(*args, **kwargs))
    assert_reads_as_eager(lambda m, x, k: x)
    assert len(plays) >= 7


def test_a_collection_runs_no_strangers_code_in_a_trial(request):
    def note(phase, _):
        phases.append(phase)

    model, phases = mlp(), []
    request.addfinalizer(functools.partial(gc.set_threshold, *gc.get_threshold()))
    request.addfinalizer(functools.partial(gc.callbacks.remove, note))
    gc.callbacks.append(note)
    gc.set_threshold(1, 1000, 1000)
    require_pure(model, None, torch.device("cpu"), functools.partial(model, data()[0]))
    assert phases and gc.isenabled()
