"""Models of transformers and peft, as they come, against the plain loop."""

import numpy as np
import pytest
import torch
import transformers as tf
from sklearn.metrics import accuracy_score
from stopping import fitting, stops_anywhere
from support import record
from tiny_hub import (
    bert,
    causal,
    classes,
    gpt2,
    joined,
    lora,
    padding,
    prompted,
    rows,
    t5,
    tokenizer,
)
from torch import nn
from torch.nn import functional as F

import stoker

SGD = {"optimizer": {"type": "sgd", "lr": 0.1, "momentum": 0}, "schedule": "constant"}
WHOLE = SGD | {"steps": 2, "batch_size": 12, "eval_batch_size": 5, "verbose": 0}


def tags(ids):
    return [-100 if token % 2 else token % 3 for token in ids]


def answers(ids):
    return [-100, -100, *ids[2:]]


def padded_labels():
    return tf.DataCollatorForTokenClassification(tokenizer())


def seq2seq():
    return tf.DataCollatorForSeq2Seq(tokenizer())


JOBS = {
    "classes": (bert, padding, {"label": classes}),
    "amounts": (lambda: bert(num_labels=1), padding, {"label": lambda ids: ids[0] / 9}),
    "tags": (bert, padding, {"labels": lambda ids: [float(n % 2) for n in ids[:3]]}),
    "tokens": (lambda: bert(tf.BertForTokenClassification), padded_labels, {"labels": tags}),
    "masked": (lambda: bert(tf.BertForMaskedLM), padded_labels, {"labels": tags}),
    "causal": (gpt2, causal, {}),
    "answers": (gpt2, seq2seq, {"labels": answers}),
    "seq2seq": (t5, seq2seq, {"labels": lambda ids: ids[: 1 + ids[0] % 4]}),
    "lora": (lambda: lora(gpt2()), causal, {}),
    "prompt": (prompted, causal, {}),
}


def by_hand(model, batch, loss=lambda output, batch: output.loss):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        loss(model(**batch), batch).backward()
        optimizer.step()
    return model.eval()


def assert_close(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("job", JOBS)
def test_micro_batches_give_the_joined_batchs_update_and_loss(job):
    build, collator, columns = JOBS[job]
    data = rows(**columns)
    expected = by_hand(build(), batch := joined(data, collator()))
    trainer = stoker.Trainer(model := build(), collate=collator(), micro_batch=5, **WHOLE)
    trainer.fit(data)
    assert_close(model, expected)
    assert trainer.evaluate(data)["loss"] == pytest.approx(expected(**batch).loss.item(), 1e-4)


def test_an_answers_span():
    """Rows of one length need no collator. An answer beyond the text does not count."""
    data = rows(width=6, start_positions=lambda ids: ids[0] % 8, end_positions=lambda i: i[0] % 8)
    batch = joined(data, tf.default_data_collator)
    expected = by_hand(bert(tf.BertForQuestionAnswering, num_labels=2), batch)
    model = bert(tf.BertForQuestionAnswering, num_labels=2)
    trainer = stoker.Trainer(model, micro_batch=5, metrics=["accuracy"], **WHOLE)
    trainer.fit(data)
    assert_close(model, expected)
    output, ends = model(**batch), batch["end_positions"].numpy()
    spans = torch.stack([output.start_logits.argmax(1), output.end_logits.argmax(1)], 1).numpy()
    assert (trainer.predict(data) == spans).all() and (ends >= 6).any()
    right = (spans == ends[:, None])[ends < 6].mean()
    assert trainer.evaluate(data) == pytest.approx({"loss": output.loss.item(), "accuracy": right})


@pytest.mark.parametrize("job", ["classes", "tokens", "causal", "seq2seq"])
def test_metrics_and_predictions_read_the_logits(job):
    build, collator, columns = JOBS[job]
    data, model = rows(**columns), build()
    trainer = stoker.Trainer(
        model, collate=collator(), metrics=["accuracy", accuracy_score], **WHOLE
    )
    scores = trainer.fit(data, data).metrics["valid"]
    batch = joined(data, collator())
    chosen, labels = model(**batch).logits.argmax(-1), batch["labels"]
    pairs = (chosen[:, :-1], labels[:, 1:]) if job == "causal" else (chosen, labels)
    right = (pairs[0] == pairs[1])[pairs[1] != -100].double().mean().item()
    assert scores["accuracy"] == pytest.approx(right) == scores["accuracy_score"]

    own = labels != -100 if job == "seq2seq" else batch["attention_mask"].bool()
    expected = [
        row[kept].tolist() if row.ndim else row for row, kept in zip(chosen, own, strict=True)
    ]
    assert [each.tolist() for each in trainer.predict(data)] == expected
    unlabelled = data.remove_columns(list(columns))
    unfitted = stoker.Trainer(model, collate=padding(), verbose=0)
    if job == "seq2seq":
        with pytest.raises(stoker.ConfigError, match=r"model\.generate"):
            unfitted.predict(unlabelled)
    else:
        assert [each.tolist() for each in unfitted.predict(unlabelled)] == expected


def smoothed(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.2)


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": {"type": "cross_entropy", "label_smoothing": 0.2}, "micro_batch": 5},
        {"loss": nn.CrossEntropyLoss(label_smoothing=0.2)},
        {"loss": smoothed},
        {"loss": lambda output, labels: smoothed(output.logits, labels)},
    ],
)
def test_a_named_loss_gets_logits_and_labels_that_are_lined_up(settings):
    def loss(output, batch):
        return smoothed(output.logits[:, :-1], batch["labels"][:, 1:])

    stoker.Trainer(model := gpt2(), collate=causal(), **settings, **WHOLE).fit(rows())
    assert_close(model, by_hand(gpt2(), joined(rows(), causal()), loss))


def test_a_loss_that_shifts_again_is_refused():
    def loss(logits, labels):
        return smoothed(logits[:, :-1], labels[:, 1:])

    with pytest.raises(stoker.ConfigError, match="Remove its shift"):
        stoker.Trainer(gpt2(), collate=causal(), loss=loss, **WHOLE).fit(rows())


class Cubed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(4, 1)

    def forward(self, x, labels=None):
        return {"loss": (self.layer(x)[:, 0] - labels).abs().pow(3).mean()}


def test_a_mean_that_cannot_be_seen_is_not_divided():
    batch = {"x": torch.linspace(0, 1, 48).view(12, 4), "labels": torch.linspace(0, 1, 12)}
    expected = by_hand(Cubed(), batch, lambda output, _: output["loss"])
    with pytest.raises(stoker.ConfigError, match="mean_over"):
        stoker.Trainer(Cubed(), micro_batch=5, **WHOLE).fit(batch)
    for settings in ({}, {"micro_batch": 5, "output": {"mean_over": "samples"}}):
        stoker.Trainer(model := Cubed(), **settings, **WHOLE).fit(batch)
        assert_close(model, expected)


def test_a_batch_with_no_label_to_count():
    data = rows(labels=lambda ids: [-100 if len(ids) > 4 else 1] * len(ids))
    expected = by_hand(bert(tf.BertForMaskedLM), joined(data, padded_labels()))
    model = bert(tf.BertForMaskedLM)
    stoker.Trainer(model, collate=padded_labels(), micro_batch=1, **WHOLE).fit(data)
    assert_close(model, expected)


def test_the_shift_is_seen_though_the_first_batch_has_no_label():
    data = rows(labels=answers).map(
        lambda row: {"labels": [-100] * len(row["labels"])} if row["idx"] == 0 else row
    )
    stoker.Trainer(gpt2(), collate=seq2seq(), micro_batch=1, directory="run", **WHOLE).fit(data)
    assert record("run")["output"]["shift"] == 1


def test_balanced_classes():
    data = rows(label=classes)
    batch = joined(data, padding())
    weight = 4 / batch["labels"].bincount()
    loss = {"type": "cross_entropy", "weight": "balanced"}
    stoker.Trainer(model := bert(), collate=padding(), loss=loss, micro_batch=5, **WHOLE).fit(data)
    expected = by_hand(
        bert(), batch, lambda out, _: F.cross_entropy(out.logits, batch["labels"], weight)
    )
    assert_close(model, expected)


def test_random_masks_stop_anywhere():
    """Even if the collator has a seed, and so a generator, of its own."""

    def live(model):
        return {"collate": tf.DataCollatorForLanguageModeling(tokenizer(), seed=3)}

    job = fitting(lambda: bert(tf.BertForMaskedLM, 0.1), rows(), 0.25, live=live, steps=4)
    (result,) = stops_anywhere(job)
    assert record(result.directory)["exact"] and job("unbroken")[0].reused


def test_a_pretrained_model_with_lora_and_gradient_checkpointing_stops_anywhere():
    gpt2(dropout=0.1).save_pretrained("base")

    def build():
        base = tf.AutoModelForCausalLM.from_pretrained("base")
        base.gradient_checkpointing_enable()
        return lora(base)

    job = fitting(build, rows(), live=lambda _: {"collate": causal()}, steps=4, batch_size=4)
    (result,) = stops_anywhere(job)
    assert record(result.directory)["exact"] and job("unbroken")[0].reused


def test_a_loaded_run_predicts():
    data = rows(24, label=classes)
    trainer = stoker.Trainer(bert(), collate=padding(), directory="run", **WHOLE)
    trainer.fit(data, 0.25)
    loaded = stoker.load("run", model=bert(), overrides={"collate": padding()})
    chances = trainer.model(**joined(data, padding())).logits.softmax(1).detach()
    np.testing.assert_allclose(loaded.predict(data, "probabilities"), chances, atol=1e-6)
    assert loaded.evaluate(data) == trainer.evaluate(data)


def test_shards_that_transformers_saved_at_a_revision(monkeypatch):
    donor = by_hand(gpt2(), joined(rows(), causal()))
    donor.save_pretrained(folder := "snapshots/" + "a" * 40, max_shard_size="2KB")

    def download(name, file, revision=None):
        if revision not in ("v1", "a" * 40) or file == "model.safetensors":
            raise OSError("404 Client Error")
        return f"{folder}/{file}"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    trainer = stoker.Trainer(model := gpt2(), collate=causal(), weights="hf:a/b@v1", **WHOLE)
    trainer.fit(rows())
    assert_close(model, by_hand(donor.train(), joined(rows(), causal())))
