"""Every form of data trains the same model, and bad data is refused with a reason."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from by_hand import assert_close, by_hand, fit
from safetensors.torch import save_file
from support import classification, mlp, regression
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset, TensorDataset

import stoker

X, Y = regression(50)
NAMES = list("abcd")


class Rows(Dataset):
    def __init__(self, *fields):
        self.fields = fields

    def __len__(self):
        return len(self.fields[0])

    def __getitem__(self, index):
        return tuple(field[index] for field in self.fields)


def frame(library=pd, inputs=X, **more):
    return library.DataFrame(dict(zip(NAMES, inputs.T.numpy(), strict=True)) | more)


def npz():
    np.savez("data.npz", x=X, y=Y)
    return "data.npz"


def safetensors():
    save_file({"x": X, "target": Y}, "data.safetensors")
    return "data.safetensors"


FORMS = {
    "doubles": lambda: (X.double().numpy(), Y.double().numpy()),
    "big-endian": lambda: (X.numpy().astype(">f4"), Y.numpy()[::-1].copy()[::-1]),
    "lists": lambda: (X.tolist(), Y.tolist()),
    "a list of fields": lambda: [X, Y],
    "a list of samples": lambda: list(zip(X, Y, strict=True)),
    "dict": lambda: {"input": X, "target": Y},
    "pandas": lambda: (frame(), pd.Series(Y.numpy())),
    "pandas with target": lambda: frame(target=Y.numpy()),
    "nullable pandas": lambda: (frame().astype("Float64"), pd.DataFrame({"y": Y.numpy()})),
    "polars": lambda: (frame(pl), pl.Series(Y.numpy())),
    "polars with target": lambda: frame(pl, target=Y.numpy()),
    "Dataset": lambda: Rows(X, Y),
    "Dataset of NumPy": lambda: Rows(X.double().numpy(), Y.tolist()),
    "TensorDataset": lambda: TensorDataset(X, Y),
    "DataLoader": lambda: DataLoader(Rows(X, Y), batch_size=32),
    "npz": npz,
    "safetensors": safetensors,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_trains_the_same_model(form):
    result = fit(model := mlp(), FORMS[form](), FORMS[form](), directory="run")
    expected = by_hand(mlp(), (X, Y))
    assert_close(model, expected)
    predicted = expected(X)[:, 0].detach()
    assert result.metrics["valid"]["loss"] == pytest.approx(F.mse_loss(predicted, Y).item(), 1e-5)
    table = pd.read_csv("run/predictions/valid.csv")
    assert list(table) == ["row", "target", "prediction"]
    np.testing.assert_allclose(table, np.c_[range(50), Y, predicted], atol=1e-5)


@pytest.mark.parametrize("form", ["doubles", "a list of samples", "dict", "pandas", "DataLoader"])
def test_a_dict_config_takes_live_data(form):
    settings = {"optimizer": {"type": "sgd", "lr": 0.1}, "epochs": 2, "shuffle": False}
    config = {"task": "custom", "data": {"train": FORMS[form]()}, "model": lambda: mlp()}
    (result,) = stoker.train(config | settings)
    assert_close(stoker.load(result.directory, model=mlp()).model, by_hand(mlp(), (X, Y)))


@pytest.mark.parametrize("library", [pd, pl])
def test_columns_are_bound_by_name(library):
    targets = library.DataFrame({"up": Y.numpy(), "down": -Y.numpy()})
    trainer = stoker.Trainer(mlp(4, 2), epochs=1, metrics="mae", directory="run")
    result = trainer.fit((frame(library), targets), (frame(library), targets))
    mixed = frame(library, note=["x"] * 50)[["d", "note", "b", "a", "c"]]
    np.testing.assert_array_equal(trainer.predict(mixed), trainer.predict(X))
    np.testing.assert_array_equal(
        stoker.load("run", model=mlp(4, 2)).predict(mixed), trainer.predict(X)
    )
    assert trainer.evaluate((mixed, targets[["down", "up"]])) == result.metrics["valid"]
    assert "mae/down" in result.metrics["valid"]
    assert list(pd.read_csv("run/predictions/valid.csv"))[1:3] == ["target_up", "target_down"]
    with pytest.raises(stoker.DataError, match=r"lacks the columns \['c'\]"):
        trainer.predict(mixed[["a", "b", "d"]])


@pytest.mark.parametrize("wrap", [list, np.array, pd.Series, pd.Categorical, pl.Series])
def test_text_labels_come_back_as_text(wrap):
    inputs, numbers = classification(120)
    names = np.array(["pear", "apple", "fig"])[numbers]
    trainer = stoker.Trainer(mlp(4, 3), optimizer={"lr": 0.05}, epochs=10, directory="run")
    trainer.fit((inputs, wrap(names.tolist())), 0.25)
    assert (trainer.predict(inputs) == names).mean() > 0.85
    table = pd.read_csv("run/predictions/valid.csv")
    assert table.target.tolist() == names[table.row].tolist()
    assert table.prediction.tolist() == trainer.predict(inputs[table.row.tolist()]).tolist()
    assert list(table)[3:] == ["probability_apple", "probability_fig", "probability_pear"]
    with pytest.raises(stoker.DataError, match="unknown label 'plum'"):
        trainer.evaluate((inputs[:1], ["plum"]))


def test_a_share_of_a_data_set_is_stratified_by_its_targets():
    labels = (torch.arange(50) < 10).long()
    data = Rows(X, labels)
    data.targets = labels.tolist()
    fit(mlp(4, 2), data, 0.2, 0.3, directory="run")
    assert [pd.read_csv(f"run/predictions/{s}.csv").target.sum() for s in ("valid", "test")] == [
        2,
        3,
    ]


def test_a_split_by_an_attribute_keeps_groups_whole():
    data = Rows(X, Y)
    data.subject = np.arange(50) % 10
    fit(mlp(), data, {"share": 0.2, "by": "subject"}, directory="run")
    rows = pd.read_csv("run/predictions/valid.csv").row
    assert len(rows) == 10 and (rows % 10).nunique() == 2


class TwoByTwo(nn.Module):
    def __init__(self, pack=tuple):
        super().__init__()
        self.numbers, self.pack = mlp(4, 3), pack
        self.codes = nn.Embedding.from_pretrained(X[:5, :3].clone(), freeze=False)

    def forward(self, numbers, code):
        output = self.numbers(numbers) + self.codes(code)
        return self.pack([output[:, 0], output[:, 1:]])


CODES, LABELS = torch.arange(50) % 5, (Y > 0).long()


def both(output, target):
    return F.mse_loss(output[0], target[0]) + F.cross_entropy(output[1], target[1])


@pytest.mark.parametrize(
    "data",
    [
        (X, CODES, (Y, LABELS)),
        {"code": CODES.numpy().astype(np.int16), "target": (Y, LABELS), "numbers": X},
        [(X[n], CODES[n], (Y[n], LABELS[n])) for n in range(50)],
    ],
)
def test_several_inputs_and_outputs(data):
    fit(model := TwoByTwo(), data, loss=both, micro_batch=7)
    fields = (X, CODES, Y, LABELS)
    assert_close(model, by_hand(TwoByTwo(), fields, lambda m, x, c, *y: both(m(x, c), y)))


@pytest.mark.parametrize("pack", [tuple, list])
@pytest.mark.parametrize("size", [2, 16])
def test_several_outputs_are_predicted_apart(pack, size):
    model = TwoByTwo(pack)
    outputs = stoker.Trainer(model, eval_batch_size=size).predict((X[:49], CODES[:49]))
    for output, expected in zip(outputs, model(X[:49], CODES[:49]), strict=True):
        np.testing.assert_allclose(output, expected.detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("data", "settings", "expected"),
    [
        ((X.double(), CODES.int(), Y.half()), {}, ["float32", "int32", "float32"]),
        ((X, CODES, LABELS), {"input_dtype": "double"}, ["float64", "float64", "int64"]),
        (
            Rows(X, CODES.float(), LABELS),
            {"input_dtype": [None, torch.int64], "target_dtype": np.float64},
            ["float32", "int64", "float64"],
        ),
        (
            {"numbers": X, "code": CODES.float(), "target": Y},
            {"input_dtype": {"code": "long"}},
            ["float32", "int64", "float32"],
        ),
    ],
)
def test_dtypes(data, settings, expected):
    class Look(stoker.Task):
        def loss(self, model, batch):
            fields = batch.values() if isinstance(batch, dict) else batch
            seen[:] = [str(field.dtype).removeprefix("torch.") for field in fields]
            return stoker.Loss(model(X).sum(), 50)

    seen = []
    fit(mlp(), data, task=Look(), steps=1, **settings)
    assert seen == expected


def test_torchs_errors_get_a_remedy():
    with pytest.raises(RuntimeError, match="set input_dtype: float32"):
        fit(mlp(), (X.long(), Y))
    fit(model := mlp(), (X.long(), Y), input_dtype="float32")
    assert_close(model, by_hand(mlp(), (X.trunc(), Y)))
    with pytest.raises(TypeError, match="leave any target out"):
        stoker.Trainer(model).predict(Rows(X, Y))


def test_floats_follow_a_double_model():
    fit(model := mlp().double(), (X, Y))
    assert_close(model, by_hand(mlp().double(), (X.double(), Y.double())), 1e-12)


CLIPS = [X[n : n + 1 + n % 4] for n in range(46)]


def padded(samples):
    clips, *target = zip(*samples, strict=True) if isinstance(samples[0], tuple) else (samples,)
    return pad_sequence(clips, batch_first=True), *map(torch.stack, target)


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, clips):
        return self.body(clips.sum(1))


@pytest.mark.parametrize(
    ("data", "collate"),
    [
        ((CLIPS, Y[:46]), padded),
        ((pd.Series([clip.numpy() for clip in CLIPS]).map(torch.tensor), Y[:46]), padded),
        (Rows(CLIPS, Y), padded),
        (DataLoader(Rows(CLIPS, Y), 32, collate_fn=padded), None),
    ],
)
def test_collate_pads_ragged_samples(data, collate):
    fit(model := Pooled(), data, data, loss="mse", collate=collate, micro_batch=9, directory="run")
    sums = torch.stack([clip.sum(0) for clip in CLIPS])
    assert_close(model.body, by_hand(mlp(), (sums, Y[:46])))
    predicted = stoker.Trainer(model, loss="mse", collate=padded).predict(CLIPS)
    np.testing.assert_allclose(predicted, model.body(sums).detach(), atol=1e-6)


def test_a_batch_may_stay_ragged_and_hold_any_objects():
    @dataclass(frozen=True)
    class Clips:
        frames: list
        packed: object
        names: list

    def collate(clips):
        packed = pack_sequence(clips, enforce_sorted=False)
        return Clips([clip.double() for clip in clips], packed, ["clip"] * len(clips))

    class PerFrame(stoker.Task):
        def loss(self, model, batch):
            assert batch.packed.batch_sizes[0] == len(batch.names)
            frames = torch.cat(batch.frames)
            return stoker.Loss(model(frames).square().sum(), len(frames))

        def predict(self, model, batch):
            return [model(frames) for frames in batch.frames]

    trainer = stoker.Trainer(model := mlp(), task=PerFrame(), collate=collate, batch_size=8)
    result = trainer.fit(CLIPS, CLIPS)
    expected = model(torch.cat(CLIPS)).square().mean().item()
    assert result.metrics["valid"]["loss"] == pytest.approx(expected, rel=1e-4)
    assert [len(frames) for frames in trainer.predict(CLIPS)] == [len(clip) for clip in CLIPS]


def test_text_reaches_collate():
    def lengths(samples):
        words, target = zip(*samples, strict=True)
        return torch.tensor([[len(word)] for word in words]).float(), torch.stack(target)

    words = pd.Series(["a", "bb", "ccc"] * 10)
    fit(model := mlp(1), (words, Y[:30]), collate=lengths)
    assert_close(model, by_hand(mlp(1), (torch.tensor([[1.0], [2], [3]] * 10), Y[:30])))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, Y[:9]), r"differ in their number of samples: \[50, 9\]"),
        ((X[:0], Y[:0]), "empty"),
        ([], "empty"),
        (X, "no target"),
        ({"input": X, "answer": Y}, r"no target, only the keys \['input', 'answer'\]"),
        ((X, 3.0), "single value"),
        ((X.to_sparse(), Y), "sparse"),
        ((frame(town=["x"] * 50), Y), "the column 'town'.*not numbers"),
        ((X, ["a", None] * 25), "the target holds"),
        ((CLIPS, Y[:46]), "set `collate`"),
        ([{"input": X[0], "target": Y[0]}, {"target": Y[0]}], "lack the key 'input'"),
        ("missing.npz", "cannot read"),
        ("table.csv", "task: tabular"),
        (object(), "expected arrays"),
    ],
)
def test_bad_data_is_explained(data, message):
    with pytest.raises(stoker.DataError, match=message):
        fit(mlp(), data, loss="mse")
