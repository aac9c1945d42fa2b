"""The data sets of `datasets`: their formats, their splits and what identifies them."""

from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers as tf
from by_hand import assert_equal
from stopping import fitting, stops_anywhere
from support import record
from tiny_hub import bert, causal, classes, gpt2, padding, rows, tokenizer
from torch import nn
from torch.utils.data import DataLoader

import stoker

SHORT = {"steps": 2, "batch_size": 6, "shuffle": False, "verbose": 0}


def trained(data, **settings):
    stoker.Trainer(model := bert(), **SHORT | settings).fit(data)
    return model


def test_every_form_of_the_rows_trains_alike():
    data, encode = rows(width=5, label=classes), tokenizer()
    tensors = data.with_format("torch")[:]
    expected = trained({"input_ids": tensors["input_ids"], "labels": tensors["label"]})

    def tokenise(samples):
        labels = torch.tensor([each["label"] for each in samples])
        return {**encode([each["text"] for each in samples], return_tensors="pt"), "labels": labels}

    for form in (None, "torch", "numpy", "pandas", "arrow"):
        assert_equal(trained(data.with_format(form)), expected)
    for collate in (tf.default_data_collator, padding(), tokenise, lambda r: padding()(r)):
        assert_equal(trained(data, collate=collate), expected)
    lazy = data.with_transform(lambda batch: {**encode(batch["text"]), "labels": batch["label"]})
    assert_equal(trained(lazy, collate=padding()), expected)
    assert_equal(trained(DataLoader(data, 6, collate_fn=padding())), expected)
    assert_equal(trained(data.to_iterable_dataset(), collate=padding()), expected)
    assert_equal(trained(list(data)), expected)


@pytest.mark.parametrize("name", ["label", "target"])
def test_a_plain_model_takes_its_own_columns(name):
    def fit(data):
        torch.manual_seed(0)
        stoker.Trainer(model := nn.Linear(2, 3), **SHORT).fit(data)
        return model

    data = rows(input=lambda ids: [ids[0] / 8, ids[1] / 8], **{name: classes})
    tensors = data.with_format("torch")[:]
    assert_equal(fit(data), fit((tensors["input"], tensors[name])))
    with pytest.raises(stoker.DataError, match="takes none of the columns"):
        fit(data.remove_columns("input"))


def test_text_labels_and_a_dataset_dict_are_explained():
    with pytest.raises(stoker.DataError, match="class_encode_column"):
        trained(rows(label=lambda ids: "ab"[ids[0] % 2]), collate=padding())
    with pytest.raises(stoker.DataError, match=r"data\['train'\]"):
        trained(datasets.DatasetDict(train=rows(label=classes)))


def test_shares_are_stratified_and_keep_groups_together():
    data = rows(40, width=4, author=lambda ids: ids[1] % 8)
    data = data.add_column("label", [0] * 30 + [1] * 5 + [2] * 5).shuffle(seed=0)

    def held_out(valid, directory):
        stoker.Trainer(bert(), directory=directory, **SHORT).fit(data, valid)
        (file,) = Path(directory, "predictions").glob("valid.*")
        return pd.read_parquet(file) if file.suffix == ".parquet" else pd.read_csv(file)

    assert np.bincount(held_out(0.2, "share")["target"]).tolist() == [6, 1, 1]
    is_held = np.isin(range(40), held_out({"share": 0.25, "by": "author"}, "groups")["row"])
    authors = np.array(data["author"])
    assert not {*authors[is_held]} & {*authors[~is_held]}


def is_reused(data, collate=None):
    collate = collate or padding()
    return stoker.Trainer(bert(), collate=collate, directory="run", **SHORT).fit(data).reused


def test_the_rows_and_the_tokenizer_identify_a_run():
    def mapped(label):
        labels = (
            label for _ in range(99)
        )  # no pickle holds it, so datasets makes up a fingerprint
        return rows().map(lambda row: {"label": next(labels)})

    assert mapped(0)._fingerprint != mapped(0)._fingerprint
    assert [is_reused(mapped(label)) for label in (0, 0, 1)] == [False, True, False]
    assert not is_reused(mapped(1).shuffle(seed=0))
    (left := padding()).tokenizer.padding_side = "left"
    assert not is_reused(mapped(1), left)
    used = padding()
    used.tokenizer(["soup", "the ball"], padding=True, truncation=True, max_length=4)
    assert is_reused(mapped(1), used)


def test_a_transform_may_read_anything():
    data = rows(label=classes).with_transform(lambda batch: batch)
    assert [is_reused(data), is_reused(data)] == [False, False]


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_stream_stops_anywhere(is_shuffled):
    stream = rows(10).to_iterable_dataset(2)
    stream = stream.shuffle(seed=0, buffer_size=4) if is_shuffled else stream
    job = fitting(gpt2, stream, live=lambda _: {"collate": causal()}, steps=4, batch_size=4)
    (result,) = stops_anywhere(job)
    assert record(result.directory)["exact"]
