"""How trainers come to give wrong numbers. For several devices, see tests/distributed."""

import random

import numpy as np
import pytest
import torch
from by_hand import assert_close, assert_equal, by_hand, fit, values
from safetensors.torch import load_file
from sklearn import metrics as sk
from support import classification, cli, mlp, record, regression
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

import stoker


def test_a_nan_loss_fails_names_its_step_and_saves_no_nan(tmp_path):
    inputs, target = regression()
    target[70] = torch.nan
    with pytest.raises(stoker.TrainingError, match=r"NaN at step 3\b.*targets"):
        fit(mlp(), (inputs, target), directory="run", checkpoint={"every": "1 step"})
    assert record("run")["status"] == "failed"
    saved = [t for file in tmp_path.rglob("*.safetensors") for t in load_file(file).values()]
    assert saved and all(tensor.isfinite().all() for tensor in saved)


def test_a_nan_loss_exits_with_1(tmp_path):
    np.savez("data.npz", x=np.ones((8, 4)), y=np.full(8, np.nan))
    (tmp_path / "nan.yaml").write_text(
        "{task: custom, data: {train: data.npz}, model: {type: 'torch.nn:Linear'}}"
    )
    outcome = cli("train", "nan.yaml")
    assert outcome.exit_code == 1 and "step 1" in outcome.stderr


@pytest.mark.parametrize("loss", ["mse", nn.MSELoss(), lambda a, b: ((a - b) ** 2).mean()])
@pytest.mark.parametrize("flat_output", [False, True])
@pytest.mark.parametrize("form", [lambda t: t, lambda t: t.numpy()])
def test_a_column_and_a_vector_are_aligned(loss, flat_output, form):
    inputs, target = regression(33)  # the last batch is of one
    model = mlp()
    if flat_output:
        model.register_forward_hook(lambda _, __, output: output.squeeze())
    data = form(inputs), form(target[:, None] if flat_output else target)
    result = fit(model, data, data, loss=loss, epochs=1, eval_batch_size=32, metrics=["rmse"])
    expected = by_hand(mlp(), (inputs, target), epochs=1)
    assert_close(model, expected)
    error = F.mse_loss(expected(inputs)[:, 0], target).item()
    assert result.metrics["valid"] == pytest.approx({"loss": error, "rmse": error**0.5}, rel=1e-5)
    assert len(stoker.Trainer(model, eval_batch_size=32).predict(inputs)) == 33


@pytest.mark.parametrize("loss", ["mse", lambda a, b: ((a - b) ** 2).mean()])
def test_other_shapes_are_never_broadcast(loss):
    inputs, target = regression()
    with pytest.raises(stoker.DataError, match=r"\(32, 3\).*\(32, 1\)"):
        fit(mlp(4, 3), (inputs, target[:, None]), loss=loss)


@pytest.mark.parametrize("micro_batch", [1, 5, 31, 64])
def test_accumulation_gives_the_gradient_of_the_joined_batch(micro_batch):
    fit(model := mlp(), data := regression(101), micro_batch=micro_batch)
    assert_close(model, by_hand(mlp(), data))

    weight, data = torch.tensor([1.0, 9.0, 0.2]), classification(101)
    fit(model := mlp(4, 3), data, loss=nn.CrossEntropyLoss(weight), micro_batch=micro_batch)
    assert_close(model, by_hand(mlp(4, 3), data, lambda m, x, y: F.cross_entropy(m(x), y, weight)))


@pytest.mark.parametrize("micro_batch", [1, 7])
def test_accumulation_counts_tokens(micro_batch):
    inputs, labels = classification(101 * 6)
    inputs, labels = inputs.view(101, 6, 4), labels.view(101, 6)
    labels[torch.arange(6) >= torch.arange(101)[:, None] % 7] = -100  # some rows are all padding
    fit(model := mlp(4, 3), (inputs, labels), loss="cross_entropy", micro_batch=micro_batch)
    expected = by_hand(mlp(4, 3), (inputs, labels), lambda m, x, y: F.cross_entropy(m(x).mT, y))
    assert_close(model, expected)


def test_the_schedule_counts_updates_and_not_pieces():
    settings = {"schedule": "cosine", "log_every": "1 step"}
    whole, split = (fit(mlp(), regression(), **settings, micro_batch=n) for n in (None, 8))
    assert values(whole, "lr") == values(split, "lr")
    assert values(whole, "lr") == pytest.approx(0.05 * (1 + np.cos(np.pi * np.arange(6) / 6)))


def test_the_schedule_and_the_average_wait_on_a_skipped_fp16_step():
    class Watch(stoker.Callback):
        def on_step(self, event):
            weights.append(event.model[0].weight.detach().clone())

    model, (inputs, target) = mlp(), regression()
    weights = [model[0].weight.detach().clone()]
    settings = {"precision": "fp16", "schedule": "cosine", "ema": 0.9, "log_every": "1 step"}
    result = fit(
        model, (inputs, 30 * target), steps=12, callbacks=[Watch()], clip_norm=1, **settings
    )
    moved = [not torch.equal(*weights[n : n + 2]) for n in range(12)]
    assert 2 < sum(moved) < 11 and not moved[0]

    updates, average = 0, weights[0]
    for rate, weight, has_moved in zip(values(result, "lr"), weights[1:], moved, strict=True):
        assert rate == pytest.approx(0.05 * (1 + np.cos(np.pi * updates / 12)))
        if has_moved:
            updates += 1
            average = average.lerp(weight, 1 - min(0.9, (1 + updates) / (10 + updates)))
    torch.testing.assert_close(model[0].weight, average)


@pytest.mark.parametrize("size", [1, 7, 100, 1000])
def test_scores_are_of_the_whole_set_at_any_batch_size(size):
    model, (inputs, labels) = mlp(4, 2), classification(101, classes=2)
    trainer = stoker.Trainer(model, metrics=["f1", "auc"], eval_batch_size=size)
    logits = model(inputs).detach()
    scores = trainer.evaluate((inputs, labels))
    assert scores["loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-5)
    assert scores["auc"] == pytest.approx(sk.roc_auc_score(labels, logits.softmax(1)[:, 1]))
    by_class = sk.f1_score(labels, logits.argmax(1), average=None)
    assert scores["f1"] in (pytest.approx(by_class[1]), pytest.approx(by_class.mean()))

    model, (inputs, target) = mlp(), regression(101)
    scores = stoker.Trainer(model, metrics="rmse", eval_batch_size=size).evaluate((inputs, target))
    expected = sk.root_mean_squared_error(target, model(inputs).detach())
    assert scores["rmse"] == pytest.approx(expected, rel=1e-5)


class Restless(nn.Module):
    """Draws numbers and keeps statistics in eval mode too."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(()))

    def forward(self, values):
        self.level.lerp_(values.detach().mean(), 0.5)
        noise = torch.rand_like(values) + np.random.rand() + random.random()
        return values - self.level.clone() + 0.1 * noise


@pytest.mark.parametrize("ema", [None, 0.5])
def test_evaluating_logging_and_saving_change_nothing(ema):
    quiet, busy = (mlp(4, 1, nn.BatchNorm1d(8), nn.Dropout(0.3), Restless()) for _ in range(2))
    fit(quiet, regression(), directory="quiet", ema=ema)
    often = {"eval_every": "1 step", "log_every": "1 step", "checkpoint": {"every": "1 step"}}
    fit(busy, regression(), regression(20, seed=1), directory="busy", ema=ema, **often)
    last = [
        stoker.load(run, checkpoint="last", model=m)
        for run, m in (("quiet", quiet), ("busy", busy))
    ]
    assert_equal(last[0].model, last[1].model)


def test_the_model_trains_in_train_mode_but_for_frozen_parts():
    model = mlp(4, 1, nn.BatchNorm1d(8), nn.BatchNorm1d(8)).eval()
    fit(model, regression(), regression(20), freeze="1.*", eval_every="1 step", monitor=None)
    assert model[1].num_batches_tracked == 0 and not model[1].running_mean.any()
    assert model[2].num_batches_tracked > 0 and model[2].running_mean.any()


class Draws(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        draws = [torch.rand(()).item(), np.random.rand(), random.random()]
        return torch.tensor([index, *draws]), 0.0


def inputs_seen(data, **settings):
    seen, model = [], mlp()
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone()))
    fit(model, data, optimizer={"type": "sgd", "lr": 0}, compile=False, **settings)
    return torch.cat(seen)


def test_augmentation_follows_from_the_seed_the_epoch_and_the_sample():
    seen = inputs_seen(Draws(), batch_size=8)
    assert len(seen[:, 1:].unique()) == 2 * 24 * 3
    assert not torch.isin(inputs_seen(Draws(), batch_size=8, seed=1)[:, 1:], seen).any()
    shuffled = inputs_seen(Draws(), batch_size=5, micro_batch=2, shuffle=True).view(2, 24, 4)
    assert torch.equal(torch.cat([epoch[epoch[:, 0].argsort()] for epoch in shuffled]), seen)


def test_the_three_generators_are_independent():
    class Coins(Draws):
        def __getitem__(self, index):
            coins = [torch.randint(2, ()).item(), np.random.randint(2), random.getrandbits(1)]
            return torch.tensor([0.0, *coins]), 0.0

    coins = inputs_seen(Coins(), epochs=8)[:, 1:]
    assert (coins.T.corrcoef() - torch.eye(3)).abs().max() < 0.3


def test_neighbouring_seeds_share_no_order():
    orders = [inputs_seen(Draws(), shuffle=True, epochs=3, seed=n)[:, 0] for n in range(3)]
    assert len(torch.stack(orders).view(9, 24).unique(dim=0)) == 9


def test_evaluation_has_every_sample_and_none_of_training():
    class Rows(stoker.Metric):
        count = total = 0

        def update(self, output, target):
            self.count, self.total = self.count + len(target), self.total + target.sum()

        def merge(self, other):
            raise AssertionError("there is one process")

        def compute(self):
            return {"count": self.count, "total": self.total}

    valid = TensorDataset(regression(101)[0], torch.arange(101.0))
    loader = DataLoader(valid, batch_size=16, shuffle=True, drop_last=True)
    result = fit(mlp(), regression(), loader, metrics=[Rows()])
    assert values(result, "rows/count", "valid") == [101, 101]
    assert values(result, "rows/total", "valid") == [5050, 5050]


def test_the_joined_gradient_is_clipped_before_the_update():
    fit(model := mlp(), regression(), steps=1, clip_norm=0.01, micro_batch=5)
    before, after = (nn.utils.parameters_to_vector(m.parameters()) for m in (mlp(), model))
    assert (after - before).norm().item() == pytest.approx(0.1 * 0.01, rel=1e-3)


def test_the_seed_decides_dropout():
    models = [mlp(4, 1, nn.Dropout(0.5)) for _ in range(3)]
    for model, seed in zip(models, (0, 0, 1), strict=True):
        fit(model, regression(), seed=seed)
    assert_equal(models[0], models[1])
    assert not torch.equal(models[0][0].weight, models[2][0].weight)


@pytest.mark.parametrize(("gain", "steps"), [(0.01, 3), (0.5, 6)])
def test_a_relative_threshold_holds_for_negative_scores(gain, steps):
    scores = iter(-10 * (1 + gain) ** np.arange(9))
    result = fit(
        mlp(),
        regression(),
        regression(9),
        metrics={"score": lambda target, prediction: next(scores)},
        monitor={"metric": "score", "mode": "min"},
        eval_every="1 step",
        early_stopping={"patience": "2 steps", "min_delta": 0.1, "relative": True},
    )
    assert result.steps == steps
