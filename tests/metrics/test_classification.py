import math
from functools import partial

import pytest
import torch
from sklearn import metrics as sk
from torch.nn.functional import one_hot

from stoker.errors import ConfigError, DataError
from stoker.metrics.catalog import build_metric

RATIOS = {
    "precision": partial(sk.precision_score, zero_division=0),
    "recall": partial(sk.recall_score, zero_division=0),
    "f1": partial(sk.f1_score, zero_division=0),
}
DECISIONS = {
    "accuracy": sk.accuracy_score,
    "top1": sk.accuracy_score,
    "balanced_accuracy": sk.balanced_accuracy_score,
    "mcc": sk.matthews_corrcoef,
}
CURVES = {"auc": sk.roc_auc_score, "average_precision": sk.average_precision_score}
every_metric = pytest.mark.parametrize("name", [*RATIOS, *DECISIONS, *CURVES])


def sample(rng, classes):
    """Rows repeat, so that scores tie."""
    logits = torch.tensor(rng.normal(size=(30, classes))[rng.integers(30, size=120)])
    return logits, (logits + torch.tensor(rng.normal(size=logits.shape))).argmax(1)


def reference(name, logits, labels):
    binary = logits.shape[1] == 2
    if name in DECISIONS:
        return DECISIONS[name](labels, logits.argmax(1))
    if name in RATIOS:
        return RATIOS[name](labels, logits.argmax(1), average="binary" if binary else "macro")
    scores = logits.softmax(1)
    return CURVES[name](labels, scores[:, 1]) if binary else CURVES[name](one_hot(labels), scores)


@every_metric
@pytest.mark.parametrize("classes", [2, 5])
def test_every_layout_of_labels(name, classes, rng, scattered):
    logits, labels = sample(rng, classes)
    expected = pytest.approx(reference(name, logits, labels))
    layouts = [
        (logits, labels),
        (logits, labels[:, None]),
        (logits, one_hot(labels) * 0.8 + 0.2 / classes),
        (logits.view(20, 6, classes).movedim(2, 1), labels.view(20, 6)),
    ]
    if classes == 2:
        logit = logits[:, 1] - logits[:, 0]
        layouts += [(logit, labels.bool()), (logit[:, None], labels[:, None].float())]
    for layout in layouts:
        assert scattered(build_metric(name), *layout) == expected


@every_metric
def test_ignored_labels_do_not_count(name, rng, scattered):
    logits, labels = sample(rng, 3)
    labels[:30], logits[:5] = -100, math.nan
    expected = reference(name, logits[30:], labels[30:])
    assert scattered(build_metric(name), logits, labels) == pytest.approx(expected)


@every_metric
def test_a_nan_logit_gives_nan(name, rng, scattered):
    logits, labels = sample(rng, 3)
    logits[9, 1] = math.nan
    assert math.isnan(scattered(build_metric(name), logits, labels))


@pytest.mark.parametrize("name", RATIOS)
@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
def test_averages_with_missing_classes(name, average, rng, scattered):
    logits, labels = sample(rng, 5)
    logits[:, [0, 4]] = -9  # class 0 is never predicted, 3 never true, and 4 neither
    labels = labels.clamp(max=2)
    expected = RATIOS[name](labels, logits.argmax(1), average=average)
    assert scattered(build_metric(name, average=average), logits, labels) == pytest.approx(expected)


def test_per_class(rng, scattered):
    logits, labels = sample(rng, 3)
    each = sk.f1_score(labels, logits.argmax(1), average=None)
    scores = scattered(build_metric("f1", classes=list("abc"), per_class=True), logits, labels)
    assert scores == pytest.approx({"": each.mean(), **dict(zip("abc", each, strict=True))})


@pytest.mark.parametrize("k", [2, 5])
def test_top_k(k, rng, scattered):
    logits, labels = sample(rng, 8)
    expected = sk.top_k_accuracy_score(labels, logits, k=k, labels=range(8))
    assert scattered(build_metric(f"top{k}"), logits, labels) == pytest.approx(expected)


def test_equal_logits_do_not_put_every_class_in_the_top_k(scattered):
    assert scattered(build_metric("top2"), torch.zeros(8, 8), torch.arange(8)) == 0.25


@pytest.mark.parametrize("name", ["accuracy", *RATIOS, *CURVES])
@pytest.mark.parametrize("width", [2, 4])
def test_multilabel(name, width, rng, scattered):
    logits, _ = sample(rng, width)
    target = (logits + torch.tensor(rng.normal(size=logits.shape)) > 0).float()
    if name in CURVES:
        expected = CURVES[name](target, logits)
    elif name in RATIOS:
        expected = RATIOS[name](target, logits > 0, average="macro")
    else:
        expected = 1 - sk.hamming_loss(target, logits > 0)
    gaps = torch.full((10, width), math.nan)
    logits, target = torch.cat([logits, logits[:10]]), torch.cat([target, gaps])
    assert scattered(build_metric(name, multilabel=True), logits, target) == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["mcc", "recall", *CURVES])
def test_one_class_present_gives_nan(name, scattered):
    assert math.isnan(scattered(build_metric(name), torch.linspace(-1, 1, 9), torch.zeros(9)))


def test_auc_tells_very_confident_logits_apart(scattered):
    logits = torch.tensor([50.0, 60, 70, 80])
    assert scattered(build_metric("auc"), logits, torch.tensor([0, 0, 1, 1])) == 1


def test_a_label_out_of_range_is_reported():
    metric = build_metric("accuracy")
    metric.update(torch.zeros(3, 2), torch.tensor([0, 2, -1]))
    with pytest.raises(DataError, match="2 of 3 labels"):
        metric.compute()


def test_impossible_requests_are_refused():
    with pytest.raises(DataError, match=r"\(4, 3\).*\(4, 2\)"):
        build_metric("f1").update(torch.zeros(4, 3), torch.zeros(4, 2))
    with pytest.raises(ConfigError, match="needs two classes"):
        build_metric("f1", classes=list("abc"), average="binary")
    with pytest.raises(ConfigError, match="multi-label"):
        build_metric("mcc", multilabel=True)


@pytest.mark.parametrize("name", [*RATIOS, "average_precision"])
def test_binary_scores_are_of_the_positive_class(name, rng, scattered):
    logits, labels = sample(rng, 2)
    guess = logits.argmax(1) if name in RATIOS else logits.softmax(1)[:, 0]
    expected = pytest.approx((RATIOS | CURVES)[name](labels, guess, pos_label=0))
    for output in (logits, logits[:, 1] - logits[:, 0]):
        assert scattered(build_metric(name, positive=0), output, labels) == expected


@pytest.mark.parametrize(("name", "truth"), [("iou", sk.jaccard_score), ("dice", sk.f1_score)])
def test_overlap_of_masks(name, truth, rng, scattered):
    logits = torch.tensor(rng.normal(size=(12, 5, 4, 4)))
    labels = torch.tensor(rng.integers(4, size=(12, 4, 4)))
    logits[:, 4], labels[:, 0] = -9, -100  # a class that is absent, and a void border
    kept = labels >= 0
    expected = truth(labels[kept], logits.argmax(1)[kept], average="macro")
    assert scattered(build_metric(name), logits, labels) == pytest.approx(expected)
    mask, logit = labels[:, None] > 1, logits[:, :1]
    expected = truth(mask.flatten(), logit.flatten() > 0)
    assert scattered(build_metric(name), logit, mask) == pytest.approx(expected)
    masks = one_hot(labels.clamp(0), 5).movedim(-1, 1)
    columns = [each[:, :4].movedim(1, -1).reshape(-1, 4) for each in (masks, logits > 0)]
    expected = truth(*columns, average="macro")
    assert scattered(build_metric(name, multilabel=True), logits, masks) == pytest.approx(expected)


def test_iou_is_torchmetrics_jaccard_index(rng, scattered):
    jaccard = pytest.importorskip("torchmetrics.functional.classification").multiclass_jaccard_index
    logits, labels = sample(rng, 5)
    logits[:, 4], labels = -9, labels.where(labels < 4, -100)
    expected = jaccard(logits, labels, 5, ignore_index=-100).item()
    assert scattered(build_metric("iou"), logits, labels) == pytest.approx(expected)
