import math

import pytest
import torch

from stoker.config.scoring import METRIC_KINDS, MetricSpec, metric_kind
from stoker.metrics.catalog import build_metric

every_metric = pytest.mark.parametrize("name", METRIC_KINDS)


def batch(name, device, dtype=torch.float32):
    output = torch.randn(16, 3, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    if metric_kind(name) == "regression":
        return output, output.flip(0)
    return output, torch.arange(16, device=device) % 3


@every_metric
def test_update_never_reads_a_value(name):
    """Meta tensors hold no values, so a sync or a data-dependent shape raises."""
    metric, other = build_metric(name), build_metric(name)
    metric.update(*batch(name, "meta"))
    other.update(*batch(name, "cpu"))
    metric.merge(other)
    metric.update(*batch(name, "meta"))


@pytest.mark.parametrize("name", ["accuracy", "f1", "auc"])
def test_binary_and_multilabel_updates_never_read_a_value(name):
    logits = torch.empty(8, 3, device="meta")
    build_metric(name).update(logits[:, 0], logits[:, 1])
    build_metric(name, multilabel=True).update(logits, logits)


@pytest.mark.gpu
@every_metric
def test_update_never_waits_for_the_gpu(name):
    metric, on_cpu, on_gpu = build_metric(name), build_metric(name), batch(name, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        metric.update(*on_gpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    on_cpu.update(*batch(name, "cpu"))
    metric.merge(on_cpu)
    assert metric.compute() == pytest.approx(on_cpu.compute())


@every_metric
def test_a_batch_may_be_bfloat16_and_overwritten_later(name):
    metric = build_metric(name)
    output, target = batch(name, "cpu", torch.bfloat16)
    metric.update(output, target)
    before = metric.compute()
    output.zero_(), target.zero_()
    assert metric.compute() == before


@every_metric
def test_nothing_seen_gives_nan(name):
    metric = build_metric(name)
    metric.update(*(tensor[:0] for tensor in batch(name, "cpu")))
    metric.merge(build_metric(name))
    assert math.isnan(metric.compute())


@every_metric
def test_only_errors_are_minimised(name):
    expected = "min" if name in ("mse", "rmse", "mae", "mape", "log_loss", "brier") else "max"
    assert build_metric(name).direction == expected


def test_names_and_options_are_checked():
    assert metric_kind("top12") == "classification"
    assert metric_kind("top0") is metric_kind("top") is None
    for spec, message in (
        ("acuracy", "Did you mean 'accuracy'"),
        ({"type": "f1", "average": "mean"}, "average"),
        ({"type": "rmse", "per_class": True}, "per_class"),
    ):
        with pytest.raises(ValueError, match=message):
            MetricSpec.model_validate(spec)
