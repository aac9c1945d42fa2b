"""Metrics from saved predictions, against training's own and scikit-learn's."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from sklearn import metrics
from support import cli, record, write_config

import stoker
from stoker.config.scoring import METRIC_KINDS, metric_kind
from stoker.metrics.catalog import _MULTILABEL, build_metric
from stoker.runs.rescoring import Outcomes, direction, scorer


def classes(seed, count):
    random = np.random.default_rng(seed)
    logits = torch.tensor(random.normal(size=(25, count))[random.integers(0, 25, 40)] * 3)  # ties
    labels = torch.tensor(random.integers(0, count - (count > 3), 40))  # one may be absent
    one_hot = np.eye(count, dtype=bool)
    outcomes = Outcomes(
        one_hot[labels],
        one_hot[logits.argmax(1)],
        logits.softmax(1).numpy(),
        list("abcdefg"[:count]),
        positive=seed % 2,
    )
    return logits, labels, outcomes


def trained(name, output, target, **options):
    metric = build_metric(name, **options)
    for batch in zip(output.split(16), target.split(16), strict=True):
        metric.update(*batch)
    assert direction(name) == metric.direction
    return metric.compute()


@pytest.mark.parametrize("name", METRIC_KINDS)
def test_each_metric_is_the_one_of_training(name):
    for seed in range(6):
        random = np.random.default_rng(seed)
        if metric_kind(name) == "regression":
            true, predicted = random.normal(size=(2, 40, 2)).round(1)
            true[random.random(true.shape) < 0.2] = np.nan
            found = trained(name, torch.tensor(predicted), torch.tensor(true), targets=["a", "b"])
            outcomes = Outcomes(true, predicted, None, ["a", "b"])
            assert scorer(name)(outcomes) == pytest.approx(found[""])
            assert scorer(f"{name}/b")(outcomes) == pytest.approx(found["b"])
            continue
        logits, labels, outcomes = classes(seed, (2, 3, 7)[seed // 2])
        found = trained(name, logits, labels, positive=seed % 2)
        assert scorer(name)(outcomes) == pytest.approx(found)
        if name in _MULTILABEL:
            tags = torch.tensor(random.random(logits.shape) < 0.3)
            chances = expit(logits.numpy())
            outcomes = Outcomes(tags.numpy(), chances > 0.5, chances, outcomes.names, has_tags=True)
            found = trained(name, logits, tags.float(), multilabel=True)
            assert scorer(name)(outcomes) == pytest.approx(found)


@pytest.mark.parametrize("count", [2, 3, 7])
def test_brier_and_log_loss_are_scikit_learns(count):
    logits, labels, _ = classes(0, count)
    chances, known = logits.softmax(1).float().numpy(), np.arange(count)
    brier = metrics.brier_score_loss(labels, chances, labels=known)
    assert trained("brier", logits, labels) == pytest.approx(brier, 1e-5)
    log_loss = metrics.log_loss(labels, chances, labels=known)
    assert trained("log_loss", logits, labels) == pytest.approx(log_loss, 1e-5)


def compared(*words):
    result = cli("compare", "--json", *words)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["settings"]


def test_compare_computes_what_was_not_recorded():
    config = write_config(
        data={"target": "band", "drop": ["price"], "test": 0.3, "positive": "high"}
    )
    (result,) = stoker.train(config)
    assert "mcc" not in record(result.directory)["metrics"]["test"]
    table = pd.read_csv(result.directory / "predictions/test.csv")
    true, chances = table["band"] == "high", table["probability_high"]
    Path("cost.py").write_text("def missed(y, p):\n    return ((y == 1) & (p == 0)).sum()\n")
    expected = {
        "mcc": metrics.matthews_corrcoef(table["band"], table["prediction"]),
        "recall/low": metrics.recall_score(table["band"], table["prediction"], pos_label="low"),
        "average_precision": metrics.average_precision_score(true, chances),
        "sklearn.metrics:brier_score_loss": metrics.brier_score_loss(true, chances),
        "cost.py:missed": (true & (table["prediction"] == "low")).sum(),
    }
    (setting,) = compared(*(word for name in expected for word in ("--metric", name)))
    found = {name: setting["metrics"]["test"][name]["mean"] for name in expected}
    assert found == pytest.approx(expected)
    assert "predictions that it can score" in cli("compare", "--metric", "rmse").stderr
    assert "cannot find" in cli("compare", "--metric", "cost.py:absent").stderr
    assert "--mode min" in cli("compare", "--metric", "cost.py:missed").stderr


def test_a_computed_metric_ranks_and_is_tested_without_torch():
    config = write_config(data={"test": 0.3}, seeds=3, sweep={"optimizer.lr": [1e-5, 3e-2]})
    stoker.train(config)
    first, second = compared("--metric", "spearman", "--baseline", "optimizer.lr=1e-05")
    assert first["name"].endswith("0.03") and first["pairs"] == 3
    assert (
        first["metrics"]["valid"]["spearman"]["mean"]
        > second["metrics"]["valid"]["spearman"]["mean"]
    )
    script = "import stoker, sys; stoker.compare(metric='mse'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
