"""Unusual batches, models and callbacks, with which a captured run is still the eager one."""

import gc
import weakref

import pytest
import torch
from by_hand import assert_close, assert_equal, by_hand, fit
from support import mlp, regression
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

import stoker
from stoker.accel.audit import distance, require_no_older_graph
from stoker.accel.capture import Capture
from stoker.accel.purity import Impure

DATA = regression()


class Lossy(stoker.Task):
    def __init__(self, function):
        self.function = function

    def loss(self, model, batch):
        return self.function(model, *batch)


@pytest.fixture
def assert_same_as_eager(device):
    def check(build, data=lambda: DATA, **settings):
        models, histories = [], []
        for setting in ("auto", False):
            torch.manual_seed(0)
            models.append(build())
            usual = {"steps": 20, "compile": setting, "device": device}
            histories.append(fit(models[-1], data(), **usual | settings).history)
        assert_equal(*models)
        assert histories[0].equals(histories[1])

    return check


@pytest.mark.parametrize(
    "cut",
    [
        lambda rows: (rows[:, :-1], rows[:, 1:]),
        lambda rows: (rows[:, :1].expand(8, 6), rows[:, 1:]),
        lambda rows: (rows.flatten()[:13].unfold(0, 6, 1), rows[:, 1:]),
    ],
)
def test_batches_that_are_slices_with_gaps(cut, plays, assert_same_as_eager):
    def stream():
        return map(cut, torch.randint(5, (20, 8, 7), generator=torch.Generator().manual_seed(0)))

    def next_token(model, tokens, target):
        logits = model(tokens).reshape(-1, 5)
        return stoker.Loss(F.cross_entropy(logits, target.reshape(-1), reduction="sum"), 48)

    def build():
        return nn.Sequential(nn.Embedding(5, 6), nn.BatchNorm1d(6), nn.Linear(6, 5))

    assert_same_as_eager(build, stream, task=Lossy(next_token), batch_size=None, shuffle=None)
    assert plays


@pytest.mark.emulated(skip="sparse tensors")
def test_sparse_batches(assert_same_as_eager):
    def stream():
        return iter([(DATA[0].to_sparse(), DATA[1])] * 20)

    assert_same_as_eager(lambda: nn.Linear(4, 1), stream, loss="mse", batch_size=None, shuffle=None)


def test_a_spectral_layer_is_replayed(plays, assert_same_as_eager):
    class Spectral(nn.Module):
        def __init__(self):
            super().__init__()
            self.filter = nn.Parameter(torch.randn(5, 2))

        def forward(self, x):
            return torch.fft.irfft(torch.fft.rfft(x) * torch.view_as_complex(self.filter))

    assert_same_as_eager(lambda: mlp(4, 1, Spectral()), device="cpu")
    assert plays


def test_a_change_in_place_through_a_view_is_replayed(plays, assert_same_as_eager):
    def build():
        tokens = nn.Unflatten(1, (2, 4)), nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Flatten()
        return mlp(4, 1, *tokens)

    assert_same_as_eager(build)
    assert plays


def test_a_sum_that_starts_from_a_python_number(plays, assert_same_as_eager):
    def summed(model, inputs, target):
        total, errors = torch.tensor(1.0), (model(inputs)[:, 0] - target).square()
        errors[0] = 0.0
        errors[errors > 1] = 1.0
        total += errors.sum()
        return stoker.Loss(total, len(inputs))

    assert_same_as_eager(mlp, task=Lossy(summed), device="cpu")
    assert plays


def test_a_packed_sequence_is_never_replayed(plays, assert_same_as_eager):
    def packed(model, inputs, target):
        lengths = 1 + (target > target.new_full((), 9)).long()  # the same in every batch, by chance
        steps = pack_padded_sequence(model(inputs).view(-1, 2, 2), lengths, True, False)
        return stoker.Loss(steps.data.square().sum(), len(inputs))

    assert_same_as_eager(lambda: mlp(4, 4), task=Lossy(packed), device="cpu")
    assert not plays


def test_what_torch_has_compiled_is_left_alone(plays, capsys):
    model = mlp()
    model[0].compile(backend="eager")
    stoker.Trainer(model, steps=10).fit(DATA)
    assert not plays and "compiled already" in capsys.readouterr().err


def test_imaginary_parts_are_compared_too():
    assert distance([torch.tensor(3 + 4j)], [torch.tensor(3 + 0j)]) == pytest.approx(4 / 3)


def with_offset():
    model = mlp()
    model.offset = nn.Parameter(torch.ones(1))
    return model


def test_a_weight_is_logged_as_it_was_before_the_update(plays, assert_same_as_eager):
    def weighted(model, inputs, target):
        error = F.mse_loss(model(inputs)[:, 0], target) * model.offset[0].exp()
        return stoker.Loss(error, 1, {"offset": model.offset[0], "all": error})

    assert_same_as_eager(with_offset, task=Lossy(weighted))
    assert plays


@pytest.mark.parametrize("setting", ["auto", False])
def test_clipping_a_gradient_that_no_kernel_computed(setting):
    def loss(model, inputs, target):
        return F.mse_loss(model(inputs)[:, 0], target) + model.offset.squeeze()

    def clip(optimizer, *_):
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)

    model, plain = with_offset(), with_offset()
    task = Lossy(lambda *arguments: stoker.Loss(loss(*arguments), 1))
    fit(model, DATA, task=task, clip_norm=0.1, epochs=4, compile=setting)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    optimizer.register_step_pre_hook(clip)
    assert_close(model, by_hand(plain, DATA, loss, epochs=4, optimizer=optimizer))


def test_a_callback_may_keep_gradients_and_drop_them(plays, assert_same_as_eager):
    class Keep(stoker.Callback):
        def on_step(self, event):
            kept.append(event.model[0].weight.grad)
            event.model.zero_grad()

    kept = []
    assert_same_as_eager(mlp, callbacks=[Keep()])
    assert plays and torch.equal(torch.stack(kept[:20]), torch.stack(kept[20:]))


def test_a_method_that_only_a_base_class_calls_is_read_too(plays, assert_same_as_eager):
    class Scaled(nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return super()._ff_block(x) * scale

    class Anneal(stoker.Callback):
        def on_start(self, event):
            self.on_step(event)

        def on_step(self, event):
            nonlocal scale
            scale = 1.0 if event.step < 10 else 2.0

    scale = 1.0
    assert_same_as_eager(lambda: mlp(4, 1, Scaled(8, 1, 8)), callbacks=[Anneal()])
    assert plays


def test_a_scalar_on_the_host_may_change_in_place(plays, assert_same_as_eager):
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = torch.tensor(1.0)

        def forward(self, x):
            return x * self.temperature

    class Cool(stoker.Callback):
        def on_step(self, event):
            event.model[1].temperature.fill_(1.0 if event.step < 10 else 0.5)

    assert_same_as_eager(lambda: mlp(4, 1, Tempered()), callbacks=[Cool()])
    assert plays


def test_an_undetached_copy_of_a_weight_is_noticed():
    weight = nn.Parameter(torch.ones(2))
    copy = weight.clone()
    with pytest.raises(Impure):
        require_no_older_graph([weight])
    del copy
    require_no_older_graph([weight])


@pytest.mark.parametrize(
    "settings", [{}, {"micro_batch": 8}, {"optimizer": {"type": "lbfgs", "max_iter": 3}}], ids=str
)
def test_no_earlier_graph_is_alive_during_a_recording(settings, device, plays, monkeypatch):
    def checked(capture, *arguments, watch=Capture._watch):
        watch(capture, *arguments)  # the last thing before it records
        require_no_older_graph(capture._tensors)

    monkeypatch.setattr(Capture, "_watch", checked)
    fit(mlp(), DATA, epochs=3, device=device, **settings)
    assert plays


@pytest.mark.parametrize("settings", [{}, {"micro_batch": 16}, {"seeds": 2, "stack": True}])
def test_a_recording_is_freed_when_its_run_ends(settings, monkeypatch):
    def play(capture, recording, inputs):
        played.extend(map(weakref.ref, (capture, recording.kernels)))
        return recording.eager.result(recording.run(*inputs))

    played = []
    monkeypatch.setattr(Capture, "_play", play)
    gc.disable()
    try:
        config = {"task": "custom", "data": {"train": DATA}, "model": lambda: nn.Linear(4, 1)}
        stoker.train(config | settings, verbose=0)
        assert played and not any(each() for each in played)
    finally:
        gc.enable()
