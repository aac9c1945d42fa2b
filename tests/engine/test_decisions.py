"""Thresholds and calibration, against scikit-learn and against probabilities that are known."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as sk
from support import cli, record
from torch import nn
from torchmetrics.classification import BinaryRecall

import stoker
from stoker.config.scoring import AtLeast
from stoker.errors import ConfigError
from stoker.metrics.decisions import fit_calibration, fit_threshold
from stoker.runs.listing import members_of
from stoker.runs.predictions import Predictions, decision_of
from stoker.sklearn import Classifier

QUICK = {"epochs": 12, "batch_size": 500, "optimizer": {"type": "adam", "lr": 0.2}, "verbose": 0}


def rare(rows, seed=0):
    """Inputs, labels of which about a tenth are 1, and each one's true chance."""
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(rows, 2)).astype(np.float32)
    chances = 1 / (1 + np.exp(3 - 1.5 * inputs[:, 0]))
    return inputs, (random.random(rows) < chances).astype(np.int64), chances


def linear(outputs):
    torch.manual_seed(0)
    return nn.Linear(2, outputs)


def config(tmp_path, **settings):
    inputs, labels, _ = rare(1500)
    table = pd.DataFrame(inputs, columns=["a", "b"]).assign(y=np.where(labels, "ill", "well"))
    table.to_csv(tmp_path / "rows.csv", index=False)
    data = {"train": str(tmp_path / "rows.csv"), "target": "y", "valid": 0.3, "test": 0.2}
    model = {"type": "mlp", "hidden": [4]}
    own = {"task": "tabular", "data": data, "model": model, "epochs": 6, "ema": None}
    return own | {"optimizer": {"lr": 0.05}} | settings


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("f1", sk.f1_score),
        ("iou", sk.jaccard_score),
        ("mcc", sk.matthews_corrcoef),
        ("accuracy", sk.accuracy_score),
        ("balanced_accuracy", sk.balanced_accuracy_score),
    ],
)
def test_no_threshold_scores_better(name, function):
    _, labels, chances = rare(150)
    chances = chances.round(1).clip(0.01, 0.99)  # with ties
    found = fit_threshold(np.log(chances / (1 - chances)), labels == 1, name, "")
    best = max(function(labels, chances >= each) for each in [*np.unique(chances), 1])
    assert function(labels, chances > found) == pytest.approx(best)


@pytest.mark.parametrize("name", ["recall", "precision", "specificity"])
def test_a_demand_holds_on_new_samples(name):
    _, new, new_chances = rare(50_000, seed=1000)
    reached = []
    for seed in range(30):
        _, labels, chances = rare(1000, seed)
        odds = np.log(chances / (1 - chances))
        said = new_chances > fit_threshold(odds, labels == 1, AtLeast(**{name: 0.6}), "")
        each = {"recall": said[new == 1], "precision": new[said], "specificity": ~said[new == 0]}
        reached.append(each[name].mean())
    assert np.mean(reached) == pytest.approx(0.6, abs=0.03)


@pytest.mark.parametrize("rows", [8, 40, 2000])
def test_true_probabilities_are_left_alone(rows):
    changed = 0
    for seed in range(50):
        _, labels, chances = rare(rows, seed)
        logits = np.log(np.stack([1 - chances, chances], 1))
        changed += fit_calibration(logits, labels, None, may_shift=True)[0] != 1
    assert changed <= 2


def test_a_known_distortion_is_undone():
    random = np.random.default_rng(0)
    true = 2 * random.normal(size=(8000, 3))
    labels = (true + random.gumbel(size=true.shape)).argmax(1)
    weights = np.array([1.0, 5.0, 20.0])
    scale, offset = fit_calibration(3 * true + np.log(weights), labels, weights, may_shift=False)
    assert scale == pytest.approx(1 / 3, rel=0.05)
    assert offset == pytest.approx(-np.log(weights) / 3, abs=0.08)


@pytest.mark.parametrize(("loss", "outputs"), [("cross_entropy", 2), ("bce", 1)])
def test_weights_tilt_the_choice_and_not_the_probabilities(loss, outputs, device):
    (*train, _), (*valid, _), (new, _, chances) = (rare(2000, seed) for seed in range(3))
    model, loss = linear(outputs), {"type": loss, "weight": "balanced"}
    trainer = stoker.Trainer(model, loss=loss, device=device, **QUICK | {"epochs": 6})
    trainer.fit(tuple(train), tuple(valid))
    assert np.abs(trainer.predict(new, "probabilities")[:, 1] - chances).mean() < 0.03
    raw = trainer.predict(new, "raw")
    own = raw.argmax(1) if outputs == 2 else raw[:, 0] > 0
    assert own.mean() > 0.2
    np.testing.assert_array_equal(trainer.predict(new), own)


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize(("loss", "outputs"), [("cross_entropy", 2), ("bce", 1)])
def test_every_kind_of_metric_obeys(loss, outputs, positive):
    (*train, _), (inputs, labels, _) = rare(500), rare(500, 1)
    metrics = {"own": "recall", "function": sk.recall_score, "torch": BinaryRecall()}
    how = {"loss": loss, "metrics": metrics, "threshold": {"recall": 0.8}, "positive": positive}
    trainer = stoker.Trainer(linear(outputs), **how, **QUICK | {"epochs": 3})
    scores = trainer.fit(tuple(train), (inputs, labels)).metrics["valid"]
    recall = sk.recall_score(labels, trainer.predict(inputs), pos_label=positive)
    assert 0.8 <= recall < 0.87
    assert [scores[name] for name in metrics] == pytest.approx([recall] * 3)
    assert trainer.evaluate((inputs, labels)) == pytest.approx(scores)


@pytest.mark.parametrize("loss", ["cross_entropy", "bce"])
def test_each_position_of_a_mask_counts(loss):
    inputs, labels, chances = rare(4000)
    inputs, labels = inputs.reshape(-1, 10, 2).transpose(0, 2, 1), labels.reshape(-1, 10)
    weighted = (
        {"type": loss, "weight": [1, 9]} if loss != "bce" else {"type": loss, "pos_weight": 9}
    )
    labels = labels[:, None].astype(np.float32) if loss == "bce" else labels
    model, how = nn.Conv1d(2, 1 if loss == "bce" else 2, 1), {"threshold": "f1", "metrics": ["f1"]}
    trainer = stoker.Trainer(model, loss=weighted, **how, **QUICK | {"epochs": 25})
    f1 = trainer.fit((inputs, labels), (inputs, labels)).metrics["valid"]["f1"]
    assert f1 == pytest.approx(sk.f1_score(labels.ravel(), trainer.predict(inputs).ravel()))
    assert np.abs(trainer.predict(inputs, "probabilities")[:, -1].ravel() - chances).mean() < 0.03


@pytest.mark.slow
def test_two_processes_fit_what_one_does():
    (*train, _), (*valid, _), found = rare(1000), rare(1001, 1), []
    how = {"loss": {"weight": "balanced"}, "threshold": "f1", "eval_batch_size": 100}
    for devices in (1, 2):
        trainer = stoker.Trainer(linear(2), devices=devices, **how, **QUICK)
        trainer.fit(tuple(train), tuple(valid))
        found.append([trainer.predict(valid[0], "probabilities")[:, 1], trainer.predict(valid[0])])
    np.testing.assert_allclose(*found, atol=1e-4)


def test_the_users_own_metric_is_maximised():
    inputs, labels, _ = rare(120)
    f4 = partial(sk.fbeta_score, beta=4)
    trainer = stoker.Trainer(linear(2), metrics={"f4": f4}, threshold="f4", **QUICK | {"epochs": 2})
    found = trainer.fit((inputs, labels), (inputs, labels)).metrics["valid"]["f4"]
    precision, recall, _ = sk.precision_recall_curve(
        labels, trainer.predict(inputs, "probabilities")[:, 1]
    )
    assert found == pytest.approx(
        np.max(17 * precision * recall / (16 * precision + recall + 1e-9))
    )


def test_each_tag_has_its_threshold_in_the_estimator():
    inputs, labels, _ = rare(1200)
    tags = np.stack([labels, inputs.sum(1) + inputs[::-1, 0] > 0], 1)
    estimator = Classifier(epochs=4, valid=0.5, threshold={"recall": 0.9}).fit(inputs, tags)
    recalls = sk.recall_score(tags, estimator.predict(inputs), average=None)
    assert recalls == pytest.approx([0.9, 0.9], abs=0.06)


def test_seeds_agree_in_their_files_in_predict_and_in_export(tmp_path):
    import onnxruntime

    loss = {"type": "cross_entropy", "weight": "balanced"}
    settings = config(tmp_path, seeds=2, loss=loss, threshold={"recall": 0.9}, metrics=["f1"])
    stoker.train(settings, runs=tmp_path / "runs")
    runs = members_of(folder := next((tmp_path / "runs").glob("*/base")))
    rows = pd.read_csv(tmp_path / "rows.csv")
    for run in runs:
        saved, threshold = pd.read_csv(run.folder.predictions("test")), run.record["threshold"]
        said = saved["prediction"] == "ill"
        assert (said == (saved["probability_ill"] > threshold)).all() and threshold < 0.2
        assert run.scores["test"]["f1"] == pytest.approx(sk.f1_score(saved["y"] == "ill", said))
    assert stoker.load(run.folder.path).evaluate() == pytest.approx(run.scores["test"])

    ensemble, pooled = stoker.load(folder), Predictions.pooled(runs, "test").table
    predicted, threshold = ensemble.predict(rows), decision_of(runs)["threshold"]
    assert ((predicted["prediction"] == "ill") == (predicted["probability_ill"] > threshold)).all()
    assert predicted["prediction"][pooled["row"]].tolist() == pooled["prediction"].tolist()
    assert predicted["probability_ill"].mean() == pytest.approx(0.1, abs=0.04)

    assert ensemble.export(tmp_path / "model.onnx")["threshold"] == threshold
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (numbers,) = session.run(["prediction"], {"numbers": rows[["a", "b"]].to_numpy()})
    assert np.array(["ill", "well"])[numbers].tolist() == predicted["prediction"].tolist()


def test_a_finished_run_takes_another_threshold(tmp_path):
    (result,) = stoker.train(config(tmp_path, metrics=["recall"]), runs=tmp_path / "runs")
    assert "threshold" not in record(result.directory)
    found = [
        stoker.load(result.directory, {"threshold": rule}).evaluate(split="valid")["recall"]
        for rule in (0.5, {"recall": 0.9}, 1e-9)
    ]
    assert found[0] == result.metrics["valid"]["recall"] < 0.9 <= found[1] < found[2] == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["threshold=1.5"], "a number between 0 and 1"),
        (["threshold=recall"], "{recall: 0.95}"),
        (["threshold.recal=0.9"], "recall"),
        (["threshold=auc", "metrics=[auc]"], "unknown metric"),
        (["threshold=f1", "data.valid=null"], "Give `valid`"),
        (["threshold=0.3", "data.target=a"], "not for amounts"),
    ],
)
def test_a_threshold_that_cannot_be_is_refused_before_training(tmp_path, words, message):
    (tmp_path / "c.yaml").write_text(json.dumps(config(tmp_path)))
    outcome = cli("train", tmp_path / "c.yaml", *words, "--runs", tmp_path / "runs")
    assert outcome.exit_code and message in outcome.stderr
    assert not list(tmp_path.rglob("run.json"))


def test_one_threshold_does_not_suit_three_classes():
    inputs = rare(60)[0]
    with pytest.raises(ConfigError, match="3 classes"):
        stoker.Trainer(linear(3), threshold=0.3).fit((inputs, np.arange(60) % 3))


def test_fractions_are_not_rounded_in_silence(caplog):
    inputs, labels, chances = rare(40)
    for target, is_told in ((chances, True), (0.1 + 0.8 * labels, False)):
        trainer = stoker.Trainer(linear(1), loss="bce", epochs=1, verbose=0)
        trainer.fit((inputs, target))
        caplog.clear()
        trainer.predict(inputs)
        assert ("`probabilities`" in caplog.text) == is_told
