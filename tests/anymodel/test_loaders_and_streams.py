"""Data sets, the settings of a user's loader, and streams."""

import multiprocessing
import os
import random

import numpy as np
import pytest
import torch
from by_hand import assert_close, assert_equal, by_hand, fit
from stopping import fitting, stops_anywhere
from support import mlp, record, regression
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

import stoker

X, Y = regression(40)


class Noisy(Dataset):
    """Its first feature is its index. NumPy and `random` are drawn from by a few samples only."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        rare = np.random.rand() if index > 30 else random.random() if index == 17 else 0.0
        return torch.tensor([index / 64, torch.rand(()), rare, 0]), Y[index]


def mixup(samples):
    inputs, target = default_collate(samples)
    return inputs, target.lerp(target.flip(0), np.random.rand())


def batches_of(train, valid=None, **settings):
    """The inputs of each forward pass, in training or, given `valid`, in evaluation."""
    seen, model = [], mlp()

    def look(module, inputs):
        if module.training == (valid is None):
            seen.append(inputs[0].clone())

    model.register_forward_pre_hook(look)
    fit(model, train, valid, **{"batch_size": None, "shuffle": None, "compile": False} | settings)
    return seen


def indices(batches):
    return [(batch[:, 0] * 64).int().tolist() for batch in batches]


def test_workers_change_nothing_and_are_gone_afterwards():
    models, results = [mlp() for _ in range(3)], []
    for workers, model in enumerate(models):
        settings = {"batch_size": 6, "micro_batch": 4, "shuffle": True, "collate": mixup}
        results.append(fit(model, Noisy(), Noisy(), workers=workers, **settings))
        assert not multiprocessing.active_children()
    for model, result in zip(models[1:], results[1:], strict=True):
        assert_equal(model, models[0])
        assert result.metrics == results[0].metrics


class Pids(Noisy):
    def __getitem__(self, index):
        return torch.full((4,), os.getpid() % 4096.0), 0.0


def test_workers_do_the_reading_and_stay_between_epochs():
    still = {"type": "sgd", "lr": 0}
    pids = torch.cat(batches_of(Pids(), batch_size=4, workers=2, optimizer=still)).unique()
    assert len(pids) == 2 and os.getpid() % 4096 not in pids
    loader = DataLoader(Pids(), 4, num_workers=1)
    assert os.getpid() % 4096 not in torch.cat(batches_of(loader, optimizer=still))


class Wide(Noisy):
    def __getitem__(self, index):
        return X[index].expand(5000, 4), Y[index].expand(5000, 1).bfloat16()


def test_large_samples_come_through_workers():
    models = [mlp(), mlp()]
    for workers, model in enumerate(models):
        fit(model, Wide(), workers=workers, steps=2, batch_size=4)
    assert_equal(*models)


class Broken(Noisy):
    def __getitem__(self, index):
        return (X[index], Y[index]) if index != 33 else {}["sample 33"]


def test_an_error_in_a_worker_arrives_with_its_traceback():
    with pytest.raises(KeyError, match=r"(?s)__getitem__.*sample 33"):
        fit(mlp(), Broken(), workers=2)
    assert not multiprocessing.active_children()


def test_validation_samples_draw_the_same_numbers_each_time():
    first, second = batches_of((X, Y), Noisy(), batch_size=40, eval_batch_size=40)
    assert torch.equal(first, second)


def test_a_loader_keeps_its_batch_size_shuffle_and_drop_last():
    seen = indices(batches_of(DataLoader(Noisy(), 16)))
    assert seen == 2 * [[*range(16)], [*range(16, 32)], [*range(32, 40)]]
    seen = indices(batches_of(DataLoader(Noisy(), 16, shuffle=True, drop_last=True)))
    assert [*map(len, seen)] == [16] * 4 and len({*seen[0], *seen[1]}) == 32 and seen[0] != seen[2]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"batch_size": 8}, "batch_size is 8, but the loader has batch_size=16"),
        ({"shuffle": True}, "shuffle is True"),
        ({"collate": lambda samples: samples}, "collate_fn of its own"),
        ({"eval_batch_size": 8}, "eval_batch_size is 8"),
    ],
)
def test_a_setting_that_contradicts_the_loader_is_an_error(setting, message):
    loader = DataLoader(Noisy(), 16, collate_fn=mixup)
    with pytest.raises(stoker.ConfigError, match=message):
        batches_of(loader, loader, **setting)


def test_samplers_are_honoured():
    subset = torch_data.SubsetRandomSampler(torch.tensor([3, 5, 8, 13]))
    seen = indices(batches_of(DataLoader(Noisy(), 4, sampler=subset)))
    assert [*map(sorted, seen)] == [[3, 5, 8, 13]] * 2

    groups = [[0, 1, 2], [30], [7, 9]]
    assert indices(batches_of(DataLoader(Noisy(), batch_sampler=groups))) == groups * 2

    class ByEpoch(torch_data.Sampler):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 2

        def __iter__(self):
            return iter([self.epoch, 20])

    assert indices(batches_of(DataLoader(Noisy(), 2, sampler=ByEpoch()))) == [[0, 20], [1, 20]]


def test_a_sampler_may_yield_any_keys():
    class ByName(Noisy):
        def __getitem__(self, key):
            return super().__getitem__(int(key.removeprefix("row")))

    loader = DataLoader(ByName(), 2, sampler=["row4", "row9"])
    assert indices(batches_of(loader, directory="run")) == [[4, 9]] * 2


def test_an_oversampled_sample_is_augmented_anew_each_time():
    sampler = torch_data.WeightedRandomSampler([1.0, 3.0] + [0.0] * 38, 40)
    seen = torch.cat(batches_of(DataLoader(Noisy(), 8, sampler=sampler)))
    assert 50 < (seen[:, 0] > 0).sum() < 70 and len(seen[:, 1].unique()) == 80


def test_evaluation_takes_a_loaders_samples_once_at_its_batch_size():
    def scored(**options):
        return indices(batches_of((X, Y), DataLoader(Noisy(), **options), epochs=1))

    once = [[*range(30)], [*range(30, 40)]]
    assert scored(batch_size=30, shuffle=True, drop_last=True) == once
    assert scored(batch_size=30, sampler=torch_data.WeightedRandomSampler(range(40), 9)) == once
    assert scored(batch_size=2, sampler=[4, 5, 9], drop_last=True) == [[4, 5], [9]]


def test_a_loader_with_a_sampler_stops_anywhere():
    sampler = torch_data.WeightedRandomSampler(range(40), 12, generator=torch.Generator())
    loader = DataLoader(Noisy(), 4, sampler=sampler, collate_fn=mixup)
    stops_anywhere(fitting(mlp, loader, epochs=2, ema=0.9, micro_batch=3))


def test_a_loader_that_iterates_in_its_own_way_is_taken_as_it_comes():
    class Doubling(DataLoader):
        def __iter__(self):
            return ((2 * inputs, target) for inputs, target in super().__iter__())

    loader = Doubling(torch_data.TensorDataset(X, Y), 32)
    fit(model := mlp(), loader, steps=4, loss="mse")
    assert_close(model, by_hand(mlp(), (2 * X, Y)))


def test_a_generator_inside_a_data_set_makes_the_run_inexact():
    class Jitter:
        def __init__(self):
            self.random = np.random.default_rng()

    data = Noisy()
    data.transforms = [Jitter()]
    assert not fit(mlp(), torch_data.ConcatDataset([data]), directory="run").exact
    assert "transforms.0.random" in str(record("run"))
    with pytest.raises(stoker.ConfigError, match="deterministic is true"):
        fit(mlp(), data, deterministic=True)


class Samples(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


class Resumable(IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 40:
            self.position += 1
            yield X[self.position - 1] + torch.rand(4), Y[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Batches:
    def __iter__(self):
        return zip(X.numpy().reshape(5, 8, 4), Y.numpy().reshape(5, 8), strict=True)


STREAMS = {
    "samples": (Samples(), 8),
    "loader": (DataLoader(Samples(), 8), None),
    "loader with a worker": (DataLoader(Samples(), 8, num_workers=1), None),
    "batches": (Batches(), None),
}


@pytest.mark.parametrize("micro_batch", [None, 3])
@pytest.mark.parametrize("form", STREAMS)
def test_a_stream_is_read_again_when_it_ends(form, micro_batch):
    stream, size = STREAMS[form]
    settings = {"batch_size": size, "micro_batch": micro_batch, "eval_every": "10 steps"}
    result = fit(model := mlp(), stream, stream, steps=10, loss="mse", **settings)
    assert_close(model, by_hand(mlp(), (X, Y), size=8))
    expected = (model(X)[:, 0] - Y).square().mean().item()
    assert result.metrics["valid"]["loss"] == pytest.approx(expected, rel=1e-5)
    assert not result.exact and not multiprocessing.active_children()


def test_a_stream_is_scored_to_its_last_sample():
    model = mlp()
    scores = stoker.Trainer(model, loss="mse").evaluate(DataLoader(Samples(), 16, drop_last=True))
    assert scores["loss"] == pytest.approx((model(X)[:, 0] - Y).square().mean().item(), rel=1e-5)


def test_ready_made_batches_with_nested_fields_are_split():
    class Nested(stoker.Task):
        def loss(self, model, batch):
            (left, right), names, target = batch["inputs"], batch["names"], batch["target"]
            assert len(names) == len(target) <= 3 and batch["source"] == "here"
            output = model(torch.cat([left, right], 1))[:, 0]
            return stoker.Loss((output - target).square().sum(), len(target))

    stream = (
        {"source": "here", "inputs": x.split(2, 1), "names": ["a"] * 8, "target": y}
        for x, y in zip(X.split(8), Y.split(8), strict=True)
    )
    fit(model := mlp(), stream, task=Nested(), steps=5, batch_size=None, micro_batch=3)
    assert_close(model, by_hand(mlp(), (X, Y), size=8, epochs=1))


@pytest.mark.parametrize("wrap", [lambda stream: stream, lambda stream: DataLoader(stream, 20)])
def test_a_stream_with_a_state_stops_anywhere(wrap):
    def job(root, callbacks=(), **more):
        settings = {"steps": 5, "batch_size": 20, "loss": "mse", "collate": mixup}
        return fitting(mlp, wrap(Resumable()), **settings)(root, callbacks, **more)

    assert stops_anywhere(job)[0].exact


def test_a_generator_function_in_a_config_is_called_for_each_pass():
    def batches():
        yield from Batches()

    data = {"train": batches, "valid": batches}
    config = {"task": "custom", "data": data, "model": lambda: mlp(), "loss": "mse", "steps": 10}
    (result,) = stoker.train(config, {"optimizer": {"type": "sgd", "lr": 0.1}})
    last = stoker.load(result.directory, model=mlp(), checkpoint="last")
    assert_close(last.model, by_hand(mlp(), (X, Y), size=8))


@pytest.mark.parametrize(
    ("train", "settings", "message"),
    [
        (Samples(), {"epochs": 1}, "set `steps`"),
        (Samples(), {"steps": 1, "shuffle": True}, "its own order"),
        (Samples(), {"steps": 1, "valid": 0.1}, "cannot be split"),
        (Samples(), {"steps": 1, "valid": (batch for batch in ())}, "only once"),
        (iter(Batches()), {"steps": 9, "batch_size": None}, "ran dry after 5 of 9 steps"),
    ],
)
def test_what_a_stream_cannot_do_is_explained(train, settings, message):
    with pytest.raises(stoker.StokerError, match=message):
        fit(mlp(), train, loss="mse", **settings)
