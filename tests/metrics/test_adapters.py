import copy
import math

import numpy as np
import pytest
import torch
import torchmetrics as tm
from sklearn import metrics as sk

from stoker.metrics.catalog import FunctionMetric, TorchMetric


def to_labels(output, target):
    return output.argmax(1), target


def classified(rng):
    return torch.tensor(rng.normal(size=(60, 3))).softmax(1), torch.tensor(rng.integers(3, size=60))


def test_a_function_sees_the_whole_set_with_the_target_first(rng, scattered):
    output, target = classified(rng)
    score = scattered(FunctionMetric(sk.balanced_accuracy_score, to_labels), output, target)
    assert score == pytest.approx(sk.balanced_accuracy_score(target, output.argmax(1)))


def test_a_function_may_take_several_outputs_and_give_several_scores():
    def totals(target, prediction):
        assert isinstance(target, np.ndarray)
        return {key: value.sum() for key, value in prediction.items()}

    metric = FunctionMetric(totals, lambda output, target: (output, target))
    fresh = copy.deepcopy(metric)
    for _ in range(2):
        metric.update({"a": torch.ones(2).bfloat16(), "b": torch.ones(2, 2)}, torch.zeros(2))
    assert metric.compute() == {"a": 4, "b": 8}
    assert math.isnan(fresh.compute())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "metric",
    [
        tm.MeanSquaredError(),
        tm.PearsonCorrCoef(),
        tm.SpearmanCorrCoef(),
        tm.R2Score(),
        tm.MeanSquaredError() + tm.MeanAbsoluteError(),
        tm.MetricCollection(
            [tm.MeanAbsoluteError(), tm.PearsonCorrCoef(), tm.ConcordanceCorrCoef()]
        ),
    ],
    ids=lambda metric: type(metric).__name__,
)
def test_torchmetrics_states_merge(metric, rng, scattered):
    output, target = torch.tensor(rng.normal(size=(2, 60)), dtype=torch.float32)
    target = target + output
    whole = TorchMetric(metric)
    whole.update(output, target)
    assert scattered(TorchMetric(metric), output, target) == pytest.approx(
        whole.compute(), rel=1e-4
    )


def test_a_result_for_each_class_becomes_a_mapping(rng, scattered):
    output, target = classified(rng)
    metric = TorchMetric(tm.F1Score("multiclass", num_classes=3, average=None), list("abc"))
    each = sk.f1_score(target, output.argmax(1), average=None)
    assert scattered(metric, output, target) == pytest.approx(dict(zip("abc", each, strict=True)))


def test_torchmetrics_does_not_sync_by_itself():
    def gather(*args, **kwargs):
        raise AssertionError("synced")

    original = tm.MeanSquaredError(dist_sync_fn=gather, distributed_available_fn=lambda: True)
    metric = TorchMetric(original)
    metric.update(torch.ones(2), torch.zeros(2))
    assert (metric.compute(), metric.direction) == (1, "min")
    assert original.update_count == 0


def test_torchmetrics_follows_the_batch_to_its_device():
    metric = TorchMetric(tm.MeanSquaredError())
    metric.update(torch.empty(2, device="meta"), torch.empty(2, device="meta"))
    assert metric.metric.device.type == "meta"
