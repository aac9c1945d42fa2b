"""An estimator's parameters: `Trainer`'s keywords, with `optimizer__lr` for a section's key."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from sklearn.base import BaseEstimator

from stoker.config.section import unknown
from stoker.errors import ConfigError
from stoker.trainer import TrainingKeywords, Typed

KEYWORDS = tuple(key for key in TrainingKeywords.__annotations__ if key != "seed")
_OWN_NAMES = {
    "seed": "random_state",
    "class_weight": "loss__weight",
    "hidden_layer_sizes": "model__hidden",
    "learning_rate_init": "optimizer__lr",
    "max_iter": "epochs",
}


class Parameters(BaseEstimator):  # type: ignore[misc]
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
