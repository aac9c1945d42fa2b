import math

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics as sk

from stoker.errors import DataError
from stoker.metrics import regression
from stoker.metrics.catalog import build_metric

REFERENCES = {
    "mse": sk.mean_squared_error,
    "rmse": sk.root_mean_squared_error,
    "mae": sk.mean_absolute_error,
    "mape": sk.mean_absolute_percentage_error,
    "r2": sk.r2_score,
    "pearson": lambda y, p: stats.pearsonr(y, p).statistic,
    "spearman": lambda y, p: stats.spearmanr(y, p).statistic,
}
every_metric = pytest.mark.parametrize("name", REFERENCES)


def sample(rng, *shape):
    """Rounded, so that ranks tie."""
    target = rng.normal(size=shape).round(1)
    return torch.tensor((target + rng.normal(size=shape)).round(1)), torch.tensor(target)


def reference(name, output, target):
    known = ~target.isnan()
    return REFERENCES[name](target[known].double().numpy(), output[known].double().numpy())


@every_metric
@pytest.mark.parametrize("shape", [(60,), (60, 1), (20, 3, 4)])
def test_one_target(name, shape, rng, scattered):
    output, target = sample(rng, *shape)
    expected = reference(name, output, target)
    assert scattered(build_metric(name), output, target) == pytest.approx(expected)


@every_metric
def test_several_targets_with_gaps(name, rng, scattered):
    output, target = sample(rng, 60, 3)
    target[torch.tensor(rng.random((60, 3)) < 0.3)] = math.nan
    target[:40, 0] = output[:5, 0] = math.nan
    each = {key: reference(name, output[:, i], target[:, i]) for i, key in enumerate("abc")}
    mean = np.mean(list(each.values()))
    named = scattered(build_metric(name, targets=list("abc")), output, target)
    assert named == pytest.approx({"": mean, **each})
    assert scattered(build_metric(name), output, target) == pytest.approx(mean)


@every_metric
def test_a_target_without_values_is_left_out_of_the_mean(name, rng, scattered):
    output, target = sample(rng, 30, 2)
    target[:, 1] = math.nan
    scores = scattered(build_metric(name, targets=["a", "b"]), output, target)
    assert scores[""] == scores["a"] and math.isnan(scores["b"])


@every_metric
def test_nan_in_the_output_is_not_a_gap(name, rng, scattered):
    output, target = sample(rng, 30, 2)
    output[7, 1] = math.nan
    assert math.isnan(scattered(build_metric(name), output, target))


@pytest.mark.parametrize("name", ["r2", "pearson", "spearman"])
def test_a_constant_target_has_no_score(name, rng, scattered):
    output, target = sample(rng, 50)
    assert math.isnan(scattered(build_metric(name), output, target.fill_(0.1)))


@pytest.mark.parametrize("name", ["rmse", "mae", "r2", "pearson"])
def test_float32_keeps_its_precision_on_many_rows_with_a_large_offset(name, monkeypatch):
    monkeypatch.setattr(regression, "widest_float", lambda device: torch.float32)
    generator = torch.Generator().manual_seed(0)
    target = 1e6 + torch.randn(2_000_000, generator=generator)
    output = target + torch.randn(2_000_000, generator=generator)
    metric = build_metric(name)
    for batch in zip(output.split(4096), target.split(4096), strict=True):
        metric.update(*batch)
    assert metric.compute() == pytest.approx(reference(name, output, target), rel=1e-6)


def test_a_column_is_aligned_with_a_vector_and_nothing_is_broadcast():
    metric = build_metric("mse")
    metric.update(torch.arange(4.0)[:, None], torch.arange(4))
    metric.update(torch.arange(4.0), torch.arange(4)[:, None])
    assert metric.compute() == 0
    with pytest.raises(DataError, match=r"\(4, 2\).*\(4, 1\)"):
        metric.update(torch.zeros(4, 2), torch.zeros(4, 1))
    with pytest.raises(DataError, match="3 targets are named"):
        build_metric("mse", targets=list("abc")).update(torch.zeros(6, 2), torch.zeros(6, 2))
