"""The regressor and the classifier."""

import copy
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import nn

from stoker.config.document import Origin, from_python
from stoker.config.schema import TrainingConfig, validate
from stoker.config.scoring import Output
from stoker.errors import ConfigError, DataError
from stoker.experiment.trainer import Trainer
from stoker.sklearn import recipe
from stoker.sklearn.features import Scaling, batches_of
from stoker.sklearn.parameters import Parameters
from stoker.state.randomness import borrowed_generators, seed_host
from stoker.state.seeds import derive_seed
from stoker.tasks.losses import build_criterion
from stoker.tasks.tabular.models import MODELS
from stoker.tasks.tabular.spec import TabularModel


class _Estimator(Parameters):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _validated(self, X: Any, **how: Any) -> Any:
        """Integers stay integers only for a model that says so, with `input_dtype`."""
        dtype = "numeric" if getattr(self, "input_dtype", None) else [np.float64, np.float32]
        is_own = not self._spec().is_built_in
        return validate_data(self, X, accept_sparse="csr", dtype=dtype, allow_nd=is_own, **how)

    def _spec(self) -> TabularModel:
        return validate(TabularModel, from_python(recipe.model_of(self.model), Origin("model")))

    def _standardizes(self) -> bool:
        if self.standardize not in ("auto", True, False):
            raise ConfigError(
                f"standardize: expected auto, True or False, not {self.standardize!r}"
            )
        return self._spec().is_built_in if self.standardize == "auto" else self.standardize

    def _settings(self, rows: int, loss: str) -> dict[str, Any]:
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        given = self._given() | {"seed": int(seed)}
        return recipe.with_defaults(given, rows, loss, is_built_in=self._spec().is_built_in)

    def _train(self, X: Any, target: Any, settings: dict[str, Any], facts: dict[str, Any]) -> None:
        spec, rows = self._spec(), X.shape[0]
        facts |= {"in_features": X.shape[-1], "in_channels": X.shape[1]}
        facts |= {"num_numbers": X.shape[-1], "num_samples": rows}
        with borrowed_generators():
            seed_host(derive_seed(settings["seed"], "weights"))
            model = spec.build(MODELS, facts)
        if isinstance(spec.type, nn.Module):
            model = copy.deepcopy(model)  # or else each fold would start from what the last learned
        self._scaling = Scaling.of(X) if self._standardizes() else None
        trainer = Trainer(model, verbose=self.verbose, **settings)
        self.result_ = trainer.fit(batches_of(X, self._scaling, target), self.valid)
        if spec.is_built_in and X.dtype == np.float64 and settings["device"] == "cpu":
            model.double()  # so that a row's prediction does not depend on its neighbours
        self._trained, self.model_ = trainer.trained(), model

    def _infer(self, X: Any, output: Output) -> Any:
        check_is_fitted(self)
        inputs = self._validated(X, reset=False)
        return self._trained.predict(batches_of(inputs, self._scaling), output)


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A neural network for one target or several.

    `model` is "mlp", "ensemble", a mapping of their options, or your own module, class or function.
    `standardize` scales inputs and targets; "auto" does so for the built-in models. `valid` is a
    share that is held out to pick the weights. Any other keyword is `stoker.Trainer`'s.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        X, y = self._validated(X, y=y, multi_output=True, y_numeric=True)
        y = np.asarray(y.toarray() if issparse(y) else y, np.float64)
        self._target_scaling = Scaling.of(y) if self._standardizes() else Scaling()
        self._target_shape, facts = y.shape[1:], {"out_features": y[0].size}
        self._train(X, self._target_scaling(y), self._settings(len(y), "mse"), facts)
        return self

    def predict(self, X: Any) -> Any:
        outputs = self._infer(X, "prediction")
        return self._target_scaling.undone(outputs.reshape(len(outputs), *self._target_shape))


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A neural network for classes, or for a matrix of labels. The parameters are `Regressor`'s."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        X, y = self._validated(X, y=y, multi_output=True)
        y = y.toarray() if issparse(y) else y
        check_classification_targets(y)
        is_multilabel = type_of_target(y) == "multilabel-indicator"
        if is_multilabel:
            self.classes_, self._answers = np.arange(y.shape[1]), np.array([0, 1], y.dtype)
            target = (y > 0).astype(np.float32)
        else:
            self.classes_, target = np.unique(column_or_1d(y, warn=True), return_inverse=True)
            self._answers = self.classes_
        if (count := len(self.classes_)) < 2:
            raise DataError(f"y has 1 class, {self.classes_[0]}, so there is nothing to learn")
        settings = self._settings(len(y), "bce" if is_multilabel else "cross_entropy")
        facts = {"num_classes": count, "out_features": count}
        if not is_multilabel and _is_binary(settings["loss"], np.bincount(target).tolist()):
            facts["out_features"] = 1
        self._train(X, target, settings, facts)
        return self

    def predict(self, X: Any) -> Any:
        numbers = self._infer(X, "prediction")
        return self._answers[numbers]

    def predict_proba(self, X: Any) -> Any:
        return self._infer(X, "probabilities")

    def predict_log_proba(self, X: Any) -> Any:
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))


def _is_binary(loss: Any, class_counts: list[int]) -> bool:
    """Whether the loss takes one output for two classes."""
    spec = validate(TrainingConfig, from_python({"loss": loss}, Origin("loss"))).loss
    assert spec is not None
    return build_criterion(spec, {"class_counts": class_counts}).kind == "binary"
