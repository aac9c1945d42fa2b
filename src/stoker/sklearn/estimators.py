"""The regressor and the classifier, and their parameters."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np
import torch
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
from torch import Tensor, nn

from stoker.config.document import Origin, from_python
from stoker.config.problems import unknown
from stoker.config.schema import TrainingConfig, validate
from stoker.config.scoring import Kind, Output
from stoker.data.batches import Batch, call
from stoker.data.positive import positive_class
from stoker.data.resident import Tensors
from stoker.data.splits import plain_folds, stratified_folds
from stoker.engine.task import Loss
from stoker.errors import ConfigError, DataError
from stoker.state.randomness import borrowed_generators, seed_host
from stoker.state.seeds import derive_seed
from stoker.tasks.bags import MOST_SAMPLES
from stoker.tasks.losses import Criterion, TorchLoss, build_criterion
from stoker.tasks.supervised import Supervised
from stoker.tasks.tabular.columns import Scaler
from stoker.tasks.tabular.config import (
    CADENCE,
    DEFAULTS,
    TabularModel,
    ensemble_defaults,
    label_smoothing,
)
from stoker.tasks.tabular.model import MODELS, PeriodicEnsemble, quantiles
from stoker.tasks.tabular.spec import BAGS
from stoker.trainer import Trainer, TrainingKeywords, Typed

KEYWORDS = tuple(key for key in TrainingKeywords.__annotations__ if key != "seed")
_OWN_NAMES = {
    "seed": "random_state",
    "class_weight": "loss__weight",
    "hidden_layer_sizes": "model__hidden",
    "learning_rate_init": "optimizer__lr",
    "max_iter": "epochs",
}


class Parameters(BaseEstimator):  # type: ignore[misc]
    """`Trainer`'s keywords, with `optimizer__lr` for a section's key."""

    def __init__(
        self,
        model: Typed = "mlp",
        *,
        loss: Typed = None,
        optimizer: Typed = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        valid: float | None = None,
        standardize: bool | Literal["auto"] = "auto",
        random_state: Any = 0,
        verbose: int = 0,
        **settings: Any,
    ) -> None:
        self.model = model
        self.loss = loss
        self.optimizer = optimizer
        self.epochs = epochs
        self.batch_size = batch_size
        self.valid = valid
        self.standardize = standardize
        self.random_state = random_state
        self.verbose = verbose
        self._keywords = (*KEYWORDS, *(path.partition("__")[0] for path in settings))
        self.set_params(**settings)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Those of the constructor's signature, and the other keywords that were given."""
        given = {key: getattr(self, key) for key in self._keywords if key in vars(self)}
        params: dict[str, Any] = super().get_params(deep=False) | given
        sections = [(name, part) for name, part in params.items() if isinstance(part, Mapping)]
        keys = {f"{name}__{key}": value for name, part in sections for key, value in part.items()}
        return params | keys if deep else params

    def set_params(self, **params: Any) -> Self:
        for path in sorted(params, key=lambda path: path.count("__")):  # a section before its keys
            name, *keys = path.split("__")
            if name not in self._keywords:
                self._check_name(name)
            setattr(self, name, _with(getattr(self, name, None), keys, params[path]))
        return self

    def _given(self) -> dict[str, Any]:
        """`Trainer`'s keywords. By scikit-learn's rule, a constructor's mistakes show only now."""
        params = self.get_params(deep=False)
        for name in params:
            self._check_name(name)
        return {key: params[key] for key in KEYWORDS if params.get(key) is not None}

    def _check_name(self, name: str) -> None:
        if name not in KEYWORDS and name not in (own := self._get_param_names()):
            problem = unknown("parameter", name, [*own, *KEYWORDS])
            if name in _OWN_NAMES:
                problem = f"`{name}` is called `{_OWN_NAMES[name]}` here."
            raise ConfigError(f"{type(self).__name__}: {problem}")


def _with(section: Any, keys: list[str], value: Any) -> Any:
    """A copy, since the same mapping may belong to other estimators."""
    if not keys:
        return value
    if not isinstance(section, Mapping):
        section = {} if section is None else {"type": section}
    return {**section, keys[0]: _with(section.get(keys[0]), keys[1:], value)}


def _varies(values: Any) -> Any:
    """Along the second axis, and by more than rounding."""
    axes = (0, *range(2, values.ndim))
    size = np.abs(values.mean(axes, np.float64, keepdims=True))
    rounding = 4 * np.finfo(np.result_type(values, np.float32)).eps * size
    return np.ptp(values, axes, keepdims=True) > rounding


@dataclass(frozen=True)
class Scaling:
    """Along the second axis: a table's columns, or an image's channels."""

    mean: Any = 0.0
    scale: Any = 1.0

    @classmethod
    def of(cls, values: Any) -> Self:
        if issparse(values):  # centring would fill it, and a deviation would blow up rare words
            largest = abs(values).max(axis=0).toarray().ravel()
            return cls(0.0, np.where(largest > 0, largest, 1))
        axes = (0, *range(2, values.ndim))
        mean = values.mean(axes, np.float64, keepdims=True)
        return cls(mean, np.where(_varies(values), values.std(axes, np.float64, keepdims=True), 1))

    def __call__(self, values: Any) -> Any:
        scaled = np.subtract(values, self.mean, dtype=np.float64)
        scaled /= self.scale
        return scaled

    def undone(self, values: Any) -> Any:
        return values.astype(np.float64) * self.scale + self.mean


@dataclass(frozen=True)
class TableScaling:
    """Each column as the tabular task scales a number, which tames its outliers."""

    scalers: list[Scaler]

    @classmethod
    def of(cls, values: Any) -> Self:
        columns = zip(values.T.astype(np.float64), _varies(values)[0], strict=True)
        return cls([Scaler.fit(column if varies else column[:1]) for column, varies in columns])

    def __call__(self, values: Any) -> Any:
        columns = zip(self.scalers, values.T.astype(np.float64), strict=True)
        return np.stack([scaler.apply(column, np.arcsinh) for scaler, column in columns], axis=1)


def batches_of(inputs: Any, scaling: Callable[[Any], Any] | None, *target: Any) -> Any:
    """The data for `Trainer`."""
    if not issparse(inputs):
        return inputs if scaling is None else scaling(inputs), *target

    def dense(fields: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        rows = inputs[fields[0].numpy(force=True)].toarray()
        return torch.from_numpy(rows if scaling is None else scaling(rows)), *fields[1:]

    places = torch.arange(inputs.shape[0])
    return Tensors((places, *map(torch.tensor, target)), dense, growth=inputs.shape[1])


_MLP = {"type": "mlp", "hidden": [128, 128]}


def model_of(given: Any) -> Any:
    section = given if isinstance(given, Mapping) else {"type": "mlp" if given is None else given}
    return {**_MLP, **section} if section.get("type", "mlp") == "mlp" else section


def with_defaults(
    given: Mapping[str, Any], shape: tuple[int, ...], loss: str, model: TabularModel
) -> dict[str, Any]:
    """The work and the batch grow as the root of the rows. Nothing regularises a user's model."""
    rows = shape[0]
    defaults: dict[str, Any] = {
        "device": "cpu",
        "loss": {"type": loss},
        "batch_size": min(max(2 ** round(math.log2(2 * math.sqrt(rows))), 64), 1024),
        "epochs": min(max(round(3000 / math.sqrt(rows)), 3), 100),
        "optimizer": {"type": "adamw", "lr": 5e-3, "betas": [0.9, 0.95]},
        "schedule": {"type": "cosine", "warmup": "5%"},
    }
    if model.type == "ensemble":
        defaults |= DEFAULTS | ensemble_defaults(rows, shape[1], model.arguments["members"])
        if loss == "cross_entropy":
            defaults["loss"]["label_smoothing"] = label_smoothing(rows, is_ensemble=True)
    elif model.is_built_in:
        # No rows are held out to stop on, so a small table is kept from being memorised this way.
        defaults["optimizer"]["weight_decay"] = min(1.5 * (1000 / rows) ** 0.75, 3)
        if loss == "cross_entropy":
            defaults["loss"]["label_smoothing"] = label_smoothing(rows)
    for key, rival in (("epochs", "steps"), ("optimizer", "optimizers"), ("ema", "swa")):
        if rival in given:
            defaults.pop(key, None)
    return defaults | {key: _completed(value, defaults.get(key)) for key, value in given.items()}


def _completed(given: Any, usual: Any) -> Any:
    """A section that names no `type` changes some keys of the default."""
    is_partial = isinstance(given, Mapping) and isinstance(usual, Mapping) and "type" not in given
    return {**usual, **given} if is_partial else given


def draw_bags(target: Any, count: int, seed: int, *, has_classes: bool) -> Any:
    """For each row, the bag of members that holds it out. Each takes a tenth."""
    seed %= 2**32
    folds = (
        stratified_folds(target, 10, seed) if has_classes else plain_folds(len(target), 10, seed)
    )
    return np.where(folds < count, folds, -1)


def criterion_of(loss: Any, facts: Mapping[str, Any]) -> Criterion:
    spec = validate(TrainingConfig, from_python({"loss": loss}, Origin("loss"))).loss
    assert spec is not None
    counts = facts.get("class_counts")
    return build_criterion(spec, facts, (0, len(counts) - 1) if counts else None)


class Weighted(Supervised):
    """The weights have a mean of 1, and so leave the counts as they are."""

    criterion: TorchLoss

    def __init__(self, criterion: Criterion, kind: Kind, **options: Any) -> None:
        if not isinstance(criterion, TorchLoss):
            raise ConfigError("sample_weight needs a built-in loss, or one of torch's")
        super().__init__(criterion, kind, **options)

    def loss(self, model: nn.Module, batch: Batch, phase: str | None = None) -> Loss:
        *inputs, weights, target = batch
        each = self.criterion.each(call(model, inputs), target)
        by_sample: Tensor = each.total.reshape(len(weights), -1).sum(1)
        return each._replace(total=(by_sample * weights).sum())


_LOSSES = {"regression": "mse", "multiclass": "cross_entropy", "multilabel": "bce"}
_FEWEST_TO_BAG = 20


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
        return validate(TabularModel, from_python(model_of(self.model), Origin("model")))

    def _standardizes(self) -> bool:
        if self.standardize not in ("auto", True, False):
            raise ConfigError(
                f"standardize: expected auto, True or False, not {self.standardize!r}"
            )
        return self._spec().is_built_in if self.standardize == "auto" else self.standardize

    def _settings(self, shape: tuple[int, ...], loss: str) -> dict[str, Any]:
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        given = self._given() | {"seed": int(seed)}
        return with_defaults(given, shape, loss, self._spec())

    def _weighed(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        """Without the rows that weigh nothing, which should not reach the scaling either."""
        if sample_weight is None:
            return X, y, None
        if getattr(self, "input_dtype", None):
            raise ConfigError("sample_weight cannot be used together with input_dtype")
        weights = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
        if not (kept := weights > 0).any():
            raise DataError("sample_weight is zero for every row")
        return X[kept], y[kept], weights[kept] / weights[kept].mean()

    def _train(
        self,
        X: Any,
        target: Any,
        weights: Any,
        kind: Kind,
        facts: dict[str, Any],
        positive: int = 1,
    ) -> None:
        if not isinstance(self.valid, Real | None):
            raise ConfigError("valid: expected a share of the rows that fit is given, such as 0.1")
        spec, rows = self._spec(), X.shape[0]
        settings = self._settings(X.shape, _LOSSES[kind])
        facts |= {"in_features": X.shape[-1], "in_channels": X.shape[1]}
        facts |= {"num_numbers": X.shape[-1], "num_samples": rows}
        is_ensemble = spec.type == "ensemble"
        is_bagged = is_ensemble and self.valid is None and _FEWEST_TO_BAG <= rows <= MOST_SAMPLES
        bags = min(BAGS, spec.arguments["members"]) if is_bagged else 1
        if is_ensemble:
            # The columns of a sparse matrix are many, and seldom measurements.
            facts |= {"bags": bags, "num_numbers": 0 if issparse(X) else X.shape[1]}
        criterion = criterion_of(settings.pop("loss"), facts)
        if kind == "multiclass" and criterion.kind == "binary":
            kind, facts["out_features"] = "binary", 1
        if criterion.kind not in (None, kind) and (criterion.kind, kind) != (
            "binary",
            "multilabel",
        ):
            raise ConfigError(f"loss: a {criterion.kind} loss does not suit a {kind} target")
        task = (Supervised if weights is None else Weighted)(
            criterion, kind, flat=target.ndim == 1, positive=positive
        )
        with borrowed_generators():
            seed_host(derive_seed(settings["seed"], "weights"))
            model = spec.build(MODELS, facts)
        if isinstance(spec.type, nn.Module):
            model = copy.deepcopy(model)  # or else each fold would start from what the last learned
        self._scaling = self._fit_scaling(X, model if is_ensemble else None)
        fields, valid = (target,) if weights is None else (weights, target), self.valid
        if is_bagged:  # each row that is held out is scored by its own bag alone
            held_by = draw_bags(target, bags, settings["seed"], has_classes="class_counts" in facts)
            fields, held = (held_by, *fields), held_by >= 0
            valid = batches_of(X[held], self._scaling, *(field[held] for field in fields))
            is_timed = self._given().keys() & {"epochs", "steps", "early_stopping", "schedule"}
            settings = settings if is_timed or settings["epochs"] <= 30 else CADENCE | settings
        trainer = Trainer(model, task=task, verbose=self.verbose, **settings)
        self.result_ = trainer.fit(batches_of(X, self._scaling, *fields), valid)
        is_double = X.dtype == np.float64 and not settings.get("input_dtype")
        if spec.is_built_in and is_double and settings["device"] == "cpu":
            model.double()  # so that a row's prediction does not depend on its neighbours
        outputs = np.size(trainer.predict(batches_of(X[:1], self._scaling), "raw"))
        if kind != "regression" and outputs != facts["out_features"]:
            raise ConfigError(
                f"the model has {outputs} outputs, for {facts['num_classes']} classes"
            )
        # A pickle need not hold a hash of each training row.
        self._trained, self.model_ = replace(trainer.trained(), preparation=None), model

    def _fit_scaling(
        self, X: Any, ensemble: PeriodicEnsemble | None
    ) -> Callable[[Any], Any] | None:
        if ensemble is None or issparse(X):
            return Scaling.of(X) if self._standardizes() else None
        scaling = None
        if self._standardizes():
            scaling = TableScaling.of(X)
        ensemble.embed.place_ramps(quantiles(torch.tensor(scaling(X) if scaling else X).float()))
        return scaling

    def _infer(self, X: Any, output: Output) -> Any:
        check_is_fitted(self)
        inputs = self._validated(X, reset=False)
        return self._trained.predict(batches_of(inputs, self._scaling), output)


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A neural network for one target or several.

    `model` is "mlp", "ensemble", a mapping of their options, or your own module, class or function.
    `standardize` scales inputs and targets; "auto" does so for the built-in models. `valid` is a
    share that is held out to pick the weights. Any other keyword is `stoker.Trainer`'s.

    Without `valid`, from 20 to 100,000 rows, the members of "ensemble" hold out random tenths,
    which does not suit grouped or timed rows. `sample_weight` weighs the loss, and not the metrics.
    After `fit`, `model_` is the module and `result_` has the history. With `n_jobs`, keep to
    processes: threads share torch's generator, so their results do not repeat.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = self._validated(X, y=y, multi_output=True, y_numeric=True)
        y = np.asarray(y.toarray() if issparse(y) else y, np.float64)
        X, y, weights = self._weighed(X, y, sample_weight)
        self._target_scaling = Scaling.of(y) if self._standardizes() else Scaling()
        self._target_shape, facts = y.shape[1:], {"out_features": y[0].size}
        self._train(X, self._target_scaling(y), weights, "regression", facts)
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

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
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
        X, target, weights = self._weighed(X, target, sample_weight)
        facts: dict[str, Any] = {"num_classes": count, "out_features": count}
        positive = 1
        if not is_multilabel:
            facts["class_counts"] = counts = np.bincount(target, minlength=count).tolist()
            positive = positive_class(self.classes_.tolist(), counts) if count == 2 else 1
        self._train(
            X, target, weights, "multilabel" if is_multilabel else "multiclass", facts, positive
        )
        return self

    def predict(self, X: Any) -> Any:
        numbers = self._infer(X, "prediction")
        return self._answers[numbers]

    def predict_proba(self, X: Any) -> Any:
        return self._infer(X, "probabilities")

    def predict_log_proba(self, X: Any) -> Any:
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))
