"""Fits a classifier's calibration and threshold to its validation data, once it is trained."""

import copy
import logging
from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from torch import Tensor

from stoker.config.problems import unknown
from stoker.config.scoring import THRESHOLD_METRICS, AtLeast, Calibration, metric_kind
from stoker.errors import ConfigError
from stoker.experiment.build import Setup
from stoker.metrics.base import Counts, Metric, RowBuffer
from stoker.metrics.classification import IGNORED, many_labels_each, one_label_each
from stoker.metrics.decisions import (
    Decision,
    best_threshold,
    fit_calibration,
    fit_threshold,
    unsuited_threshold,
)
from stoker.metrics.formulas import Floats
from stoker.tasks.family import Samples
from stoker.tasks.losses import TorchLoss
from stoker.tasks.outputs import OutputForm
from stoker.tasks.scoring import as_logits, reading
from stoker.tasks.supervised import Supervised

_MOST_LOGITS = 1 << 23

log = logging.getLogger(__name__)


def check_decision(setup: Setup, splits: Collection[str]) -> None:
    """Before training, so that none is wasted."""
    config, form, rule = setup.config, setup.output, setup.config.threshold
    asked = {"threshold": rule, "calibration": config.calibration != "auto" and config.calibration}
    for key in filter(asked.__getitem__, asked):
        if not isinstance(setup.task, Supervised) or form.kind == "regression":
            raise ConfigError(
                f"`{key}` is for classes or tags that Stoker chooses, and not for amounts, boxes, "
                "embeddings or your own Task. Remove it."
            )
        if isinstance(asked[key], str | AtLeast | bool) and "valid" not in splits:
            raise ConfigError(
                f"`{key}` is fitted to validation data. Give `valid`, such as valid: 0.1."
            )
    count = setup.family.facts(config).get("num_classes", 2)
    is_unsuited = len(rule) != count if isinstance(rule, list) else count > 2
    if rule and form.kind == "multiclass" and is_unsuited:
        raise unsuited_threshold(count)
    if isinstance(rule, str) and rule not in THRESHOLD_METRICS:
        if (metric := _own_metric(setup)) is None:
            raise ConfigError(f"threshold: {unknown('metric', rule, THRESHOLD_METRICS)}")
        if metric.direction is None:
            raise ConfigError(
                f"threshold: nothing says which way is better for {rule}. End its function's name "
                "in _score or _loss."
            )


def decide(setup: Setup, valid: Samples | None) -> Setup:
    """The setup that predicts and scores as the finished run will."""
    if not isinstance(task := setup.task, Supervised) or not task.output.has_classes:
        return setup
    config, weights = setup.config, _class_weights(task)
    is_usual = config.model.is_built_in or weights is not None
    calibrates = config.calibration is True or (config.calibration == "auto" and is_usual)
    rule = config.threshold if isinstance(config.threshold, str | AtLeast) else None
    if valid is None or not (calibrates or rule):
        if calibrates and weights is not None:
            log.info("The class weights tilt the probabilities. With `valid` they are calibrated.")
        return setup
    kept: list[_Logits] = []  # in the first process alone
    with closing(setup.one_pass(valid)) as source:
        replace(setup.evaluator(), metrics={"rows": _Logits(task.output, kept)}).score(source)
    decision = setup.world.from_leader(lambda: _fitted(setup, task, kept[0], calibrates, rule))
    return setup.deciding(decision) if decision else setup


def _fitted(
    setup: Setup, task: Supervised, seen: "_Logits", calibrates: bool, rule: str | AtLeast | None
) -> Decision | None:
    if (held := seen.rows()) is None:
        return None
    config, form, exclusive = setup.config, task.output, task.kind == "multiclass"
    decision = replace(form.decision or Decision(), positive=task.positive)
    if calibrates and not seen.fractions.fetch():  # rounded labels would make it too sure
        weights = _class_weights(task)
        found = _calibration(*held, weights, exclusive, may_shift=config.calibration is True)
        decision = replace(decision, calibration=found)
    if config.threshold is None or rule:
        decision = decision.keeping_choices(exclusive=exclusive)
    if rule:
        plain = OutputForm(form.kind, "logits", 1, decision=decision)
        decision = replace(decision, threshold=_threshold(setup, task, plain, rule, *held))
    return decision


def tell_of_decision(record: Mapping[str, Any]) -> None:
    if record.get("calibration"):
        log.info("The probabilities are calibrated.")
    if isinstance(threshold := record.get("threshold"), float):
        what = f"{record['positive']!r}" if "positive" in record else "A class"
        log.info("%s is predicted where its probability is above %.3g.", what, threshold)
    elif threshold:
        log.info("Each class has a threshold of its own, which is in run.json.")


class _Logits(Metric):
    """Keeps the rows, or every second, fourth and so on where there would be too many."""

    def __init__(self, form: OutputForm, kept: "list[_Logits]") -> None:
        self._form, self._kept, self._every = replace(form, decision=None), kept, 1
        self.fractions = Counts()
        self._logits, self._labels = RowBuffer(), RowBuffer()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(self._form, self._kept)

    def update(self, output: Any, target: Tensor) -> None:
        self.fractions.add(((target > 0) & (target < 1)).sum())
        output, target = as_logits(self._form, "threshold", True, False, output, target)
        if self._form.kind == "multiclass":
            logits, labels = one_label_each(output, target)
        elif self._form.has_tags(output):
            logits, labels = many_labels_each(output, target)
        else:
            logits, labels = output.reshape(-1, 1), target.reshape(-1, 1)
        self._logits.add(logits[:: self._every])
        self._labels.add(labels[:: self._every])
        if self._logits.held().numel() > _MOST_LOGITS:
            logits, labels = self._logits.held(), self._labels.held()
            self._logits, self._labels, self._every = RowBuffer(), RowBuffer(), 2 * self._every
            self._logits.add(logits[::2])
            self._labels.add(labels[::2])

    def merge(self, other: Self) -> None:
        self._logits.merge(other._logits)
        self._labels.merge(other._labels)
        self.fractions.merge(other.fractions)

    def compute(self) -> float:
        self._kept.append(self)
        return 0

    def rows(self) -> tuple[Tensor, Tensor] | None:
        """Logits (rows, classes) before any calibration, with labels (rows,) or else like them."""
        logits, labels = self._logits.join().double(), self._labels.join()
        if self._form.kind == "multiclass":
            logits, labels = logits[labels != IGNORED], labels[labels != IGNORED]
        is_usable = len(labels) and not logits.isnan().any()
        return (logits.clamp(-1e4, 1e4), labels) if is_usable else None


def _class_weights(task: Supervised) -> Floats | None:
    if not isinstance(task.criterion, TorchLoss):
        return None
    name = "weight" if task.criterion.kind == "multiclass" else "pos_weight"
    weights = getattr(task.criterion.function, name, None)
    return None if weights is None else weights.detach().cpu().double().flatten().numpy()


def _calibration(
    logits: Tensor, labels: Tensor, weights: Floats | None, exclusive: bool, *, may_shift: bool
) -> Calibration | None:
    if exclusive:
        scale, offset = fit_calibration(
            logits.numpy(), labels.numpy(), weights, may_shift=may_shift
        )
        scales, offsets = [scale], offset.tolist()
    else:  # each class against its absence
        scales, offsets = [], []
        for place, (own, truth) in enumerate(zip(logits.T.numpy(), labels.T.numpy(), strict=True)):
            pair, known = np.stack([0 * own, own], 1), truth != IGNORED
            weight = None if weights is None else np.array([1, weights[place % len(weights)]])
            scale, offset = fit_calibration(pair[known], truth[known], weight, may_shift=may_shift)
            scales.append(scale)
            offsets.append(float(offset[1]))
    if set(scales) == {1} and not any(offsets):
        return None
    return Calibration(scale=scales, offset=offsets if any(offsets) else [0.0])


def _threshold(
    setup: Setup,
    task: Supervised,
    form: OutputForm,
    rule: str | AtLeast,
    logits: Tensor,
    labels: Tensor,
) -> float | list[float]:
    """A class that the samples say nothing of keeps the threshold that it had."""
    decision, count, positive = form.decision, logits.shape[1], task.positive
    assert decision is not None
    odds, truth = form.calibrated(logits).numpy(), labels.numpy()
    if form.kind == "multiclass":
        if count != 2:
            raise unsuited_threshold(count)
        odds, truth = odds[:, 1:] - odds[:, :1], truth[:, None]
    if odds.shape[1] == 1 and not positive:
        odds, truth = -odds, np.where(truth == IGNORED, truth, 1 - truth)
    if metric := _own_metric(setup):
        return best_threshold(odds.ravel(), partial(_score, metric, task, form, logits, labels))
    names = [setup.positive()] if odds.shape[1] == 1 else task.classes or task.targets
    thresholds = np.resize(decision.threshold or 0.5, odds.shape[1]).tolist()
    for place, known in enumerate(truth.T != IGNORED):
        name = repr(names[place]) if names and names[place] is not None else f"class {place}"
        found = fit_threshold(odds[known, place], truth[known, place] == 1, rule, name)
        if found is None:
            log.warning("No threshold is fitted for %s: all or none of `valid` is of it.", name)
        thresholds[place] = found or thresholds[place]
    return thresholds if len(thresholds) > 1 else thresholds[0]  # type: ignore[no-any-return]


def _own_metric(setup: Setup) -> Metric | None:
    """That which `threshold` names, unless it is a built-in one as it comes."""
    rule = setup.config.threshold
    specs = setup.config.metrics or ()
    is_plain = isinstance(rule, str) and not any(
        spec.name == rule or (spec.type == rule and spec.arguments.get("average")) for spec in specs
    )
    if not isinstance(rule, str) or (is_plain and metric_kind(rule)):
        return None
    return setup.metrics.get(rule)


def _score(
    metric: Metric,
    task: Supervised,
    form: OutputForm,
    logits: Tensor,
    labels: Tensor,
    threshold: float,
) -> float:
    """Higher is better."""
    assert form.decision is not None
    form = replace(form, decision=replace(form.decision, threshold=threshold))
    adapted = copy.deepcopy(reading({"": metric}, form, task, task.positive)[""])
    adapted.update(logits.float(), labels)
    result = adapted.compute()
    score = result[""] if isinstance(result, Mapping) else result
    return -score if metric.direction == "min" else score
