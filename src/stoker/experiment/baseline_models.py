"""The mean, a linear model and boosted trees, from scikit-learn, as modules that can be scored."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn import base, dummy, ensemble, linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss, mean_squared_error
from torch import Tensor, nn

from stoker.metrics.formulas import LEAST_PROBABILITY

_PENALTIES = (1e3, 1e2, 10.0, 1.0, 0.1, 0.01)
_PATIENCE = 30  # trees


class Rows(NamedTuple):
    inputs: NDArray[Any]  # (rows, in_features)
    target: NDArray[Any]  # (rows,) class numbers, or one standardised amount

    @property
    def has_classes(self) -> bool:
        return self.target.dtype.kind != "f"

    def where(self, kept: NDArray[np.bool]) -> "Rows":
        return self if kept.all() else Rows(self.inputs[kept], self.target[kept])


def _mean(train: Rows, valid: Rows | None, seed: int) -> Any:
    """For classes, the majority, with their shares as the probabilities."""
    return (dummy.DummyClassifier() if train.has_classes else dummy.DummyRegressor()).fit(*train)


def _linear(train: Rows, valid: Rows | None, seed: int) -> Any:
    def fitted(penalty: float) -> Any:
        if train.has_classes:
            return linear_model.LogisticRegression(C=1 / penalty, max_iter=300).fit(*train)
        return linear_model.Ridge(penalty).fit(*train)

    return min(map(fitted, _PENALTIES), key=partial(_error, valid)) if valid else fitted(1.0)


def _error(valid: Rows, model: Any) -> Any:
    if valid.has_classes:
        return log_loss(valid.target, model.predict_proba(valid.inputs), labels=model.classes_)
    return mean_squared_error(valid.target, model.predict(valid.inputs))


def _trees(train: Rows, valid: Rows | None, seed: int) -> Any:
    kinds = ensemble.HistGradientBoostingRegressor, ensemble.HistGradientBoostingClassifier
    trees = kinds[train.has_classes](
        learning_rate=0.05,
        max_iter=2000 if valid else 200,
        min_samples_leaf=int(np.clip(len(train.target) // 100, 3, 20)),
        max_features=0.5,
        early_stopping=valid is not None,
        validation_fraction=None,
        n_iter_no_change=_PATIENCE,
        random_state=seed % 2**32,
    )
    if valid is None:
        return trees.fit(*train)
    trees.fit(*train, X_val=valid.inputs, y_val=valid.target)
    best = max(int(trees.validation_score_.argmax()), 1)
    return base.clone(trees).set_params(max_iter=best, early_stopping=False).fit(*train)


FITS: Mapping[str, Callable[[Rows, Rows | None, int], Any]] = MappingProxyType(
    {"mean": _mean, "linear": _linear, "trees": _trees}
)
"""Validation rows, where there are any, choose the penalty or the number of trees."""


class Baseline(nn.Module):
    """Gives logits or standardised amounts, as a network would. It has a model for each target."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self._classes = classes
        self._models: list[Any] = []

    def fit(self, name: str, train: Sequence[Rows], valid: Sequence[Rows], seed: int) -> None:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            self._models = [
                FITS[name](own, _usable(valid[place], own) if valid else None, seed)
                for place, own in enumerate(train)
            ]

    def fit_again(self, *parts: Sequence[Rows]) -> None:
        """On all these rows, with the penalty or the number of trees that was chosen."""
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            for model, *rows in zip(self._models, *parts, strict=True):
                model.fit(*map(np.concatenate, zip(*rows, strict=True)))

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.numpy()
        if not self._classes:
            outputs = np.stack([each.predict(rows) for each in self._models], 1)
        else:  # a class may have no training rows
            chances = np.zeros((len(rows), self._classes))
            chances[:, self._models[0].classes_] = self._models[0].predict_proba(rows)
            outputs = np.log(chances.clip(min=LEAST_PROBABILITY))
        return torch.from_numpy(outputs).float()


def _usable(valid: Rows, train: Rows) -> Rows | None:
    valid = valid.where(np.isin(valid.target, train.target)) if train.has_classes else valid
    return valid if len(valid.target) else None
