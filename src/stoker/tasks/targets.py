"""What a family predicts: how labels are encoded, learned and turned into a table again."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stoker.config.scoring import LossSpec
from stoker.data.classes import ClassMap, check_renaming, lookalike_notes
from stoker.data.opened import Part, Source
from stoker.errors import ConfigError, DataError
from stoker.io.keys import listed
from stoker.tasks.losses import build_criterion
from stoker.tasks.supervised import Classification, Regression, Supervised

Columns = dict[str, Any]


class Target(ABC):
    """A dataclass, whose fields are saved with the family's state."""

    @classmethod
    @abstractmethod
    def of(cls, data: Any, sources: Mapping[str, Source]) -> Self:
        """As far as it is known before the split."""

    @abstractmethod
    def read(self, source: Source) -> NDArray[Any]:
        """All its labels as numbers."""

    @abstractmethod
    def fitted(self, values: NDArray[Any]) -> Self:
        """To those of the training samples."""

    def encoded(self, values: NDArray[Any]) -> NDArray[Any]:
        """As the loss takes them."""
        return values

    def strata(self, values: NDArray[Any]) -> NDArray[Any] | None:
        return None

    @abstractmethod
    def facts(self) -> dict[str, Any]: ...

    @abstractmethod
    def task(self, loss: LossSpec | None, facts: Mapping[str, Any]) -> Supervised: ...

    @abstractmethod
    def predicted(self, infer: Any) -> Columns: ...

    @abstractmethod
    def true(self, part: Part) -> Columns: ...

    def notes(self, noun: str) -> list[str]:
        return []

    def roles(self) -> dict[str, str]:
        return {}

    def summaries(self, record: Any) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class Classes(Target):
    """A class for each sample, which becomes its number. `data.labels` renames classes."""

    classes: list[Any]
    labels: dict[str, str]
    class_counts: list[int]

    @classmethod
    def of(cls, data: Any, sources: Mapping[str, Source]) -> Self:
        renaming = getattr(data, "labels", {})
        check_renaming(renaming, sources.values())
        return cls(list(ClassMap.fit(sources["train"], renaming).classes), dict(renaming), [])

    def read(self, source: Source) -> NDArray[Any]:
        return ClassMap(self.classes, self.labels).numbers(source)

    def fitted(self, values: NDArray[Any]) -> Self:
        return replace(self, class_counts=np.bincount(values, minlength=len(self.classes)).tolist())

    def strata(self, values: NDArray[Any]) -> NDArray[Any]:
        return values

    def facts(self) -> dict[str, Any]:
        return {
            "num_classes": len(self.class_counts),
            "out_features": len(self.class_counts),
            "class_counts": self.class_counts,
            "num_samples": sum(self.class_counts),
        }

    def task(self, loss: LossSpec | None, facts: Mapping[str, Any]) -> Supervised:
        spec = loss or LossSpec.model_validate("cross_entropy")
        criterion = build_criterion(spec, facts, (0, len(self.classes) - 1))
        if criterion.kind not in (None, "multiclass"):
            raise ConfigError(
                f"loss: a {criterion.kind} loss does not suit classes. Use cross_entropy, which "
                "serves for two classes as well."
            )
        return Classification(criterion, "multiclass", classes=self.classes)

    def predicted(self, infer: Any) -> Columns:
        return class_columns(self.classes, infer("probabilities"))

    def true(self, part: Part) -> Columns:
        return {"target": self.named(part.targets)}

    def named(self, numbers: Any) -> Any:
        return _named(self.classes, numbers)

    def notes(self, noun: str) -> list[str]:
        notes = lookalike_notes(self.classes)
        if absent := [name for name, count in self._counts() if not count]:
            notes.append(f"No {noun} is left to train on for the classes {listed(absent)}.")
        return notes

    def roles(self) -> dict[str, str]:
        return {f"class {name}": f"{count:,} to train on" for name, count in self._counts()}

    def summaries(self, record: Any) -> dict[str, Any]:
        """The confusion matrix, with a row for each true class and a column for each predicted."""
        import pandas as pd

        counts = pd.crosstab(record["target"], record["prediction"])
        table = counts.reindex(index=self.classes, columns=self.classes, fill_value=0)
        table.insert(0, "target", self.classes, allow_duplicates=True)
        return {"confusion": table}

    def _counts(self) -> list[tuple[Any, int]]:
        return list(zip(self.classes, self.class_counts, strict=True))


@dataclass(frozen=True)
class Amounts(Target):
    """A number for each sample, or a row of them, standardised by the training samples."""

    target_mean: list[float] = field(default_factory=list)
    target_scale: list[float] = field(default_factory=list)
    num_samples: int = 0

    @classmethod
    def of(cls, data: Any, sources: Mapping[str, Source]) -> Self:
        width = cls().read(sources["train"]).shape[1]
        return cls([0.0] * width, [1.0] * width)

    def read(self, source: Source) -> NDArray[Any]:
        try:
            values = np.asarray(source.labels, np.float64).reshape(len(source), -1)
        except (TypeError, ValueError) as error:
            raise DataError(f"the labels of {source.title} must be numbers: {error}") from None
        if len(gaps := np.flatnonzero(~np.isfinite(values).all(1))):
            first = f"sample {gaps[0]}" if source.names is None else list(source.names)[gaps[0]]
            raise DataError(
                f"{len(gaps):,} of the labels of {source.title} are missing or infinite, such as "
                f"that of {first}. Fill them in, or leave those {source.noun}s out."
            )
        if (width := len(self.target_mean)) not in (0, values.shape[1]):
            raise DataError(
                f"{source.title} has {values.shape[1]} number(s) for each {source.noun}, and the "
                f"training data {width}."
            )
        return values

    def fitted(self, values: NDArray[Any]) -> Self:
        scale = np.where(np.ptp(values, axis=0) > 0, values.std(0), 1.0)
        return type(self)(values.mean(0).tolist(), scale.tolist(), len(values))

    def encoded(self, values: NDArray[Any]) -> NDArray[Any]:
        standard: NDArray[Any] = (values - self.target_mean) / self.target_scale
        return standard.astype(np.float32)

    def facts(self) -> dict[str, Any]:
        return {"out_features": len(self.target_mean), "num_samples": self.num_samples}

    def task(self, loss: LossSpec | None, facts: Mapping[str, Any]) -> Supervised:
        criterion = build_criterion(loss or LossSpec.model_validate("mse"), facts)
        if criterion.kind not in (None, "regression"):
            raise ConfigError(f"loss: a {criterion.kind} loss does not suit amounts. Use mse.")
        return Regression(criterion, self._names(), self.target_mean, self.target_scale)

    def predicted(self, infer: Any) -> Columns:
        return amount_columns("prediction", infer("prediction"), self._names())

    def true(self, part: Part) -> Columns:
        return amount_columns("target", self.read(part.source)[part.index], self._names())

    def _names(self) -> list[str]:
        return [str(place) for place in range(len(self.target_mean))]


def class_columns(classes: Sequence[Any], probabilities: NDArray[Any]) -> Columns:
    """For a table of predictions: the likeliest class, and the probability of each."""
    if probabilities.shape[1] != len(classes):
        raise ConfigError(
            f"the model has {probabilities.shape[1]} outputs, for {len(classes)} classes"
        )
    each = {f"probability_{name}": p for name, p in zip(classes, probabilities.T, strict=True)}
    return {"prediction": _named(classes, probabilities.argmax(1))} | each


def amount_columns(title: str, values: NDArray[Any], names: Sequence[Any]) -> Columns:
    """For a table of predictions: `title`, with each target's name where there are several."""
    titles = [f"{title}_{name}" for name in names] if len(names) > 1 else [title]
    return dict(zip(titles, values.reshape(len(values), len(titles)).T, strict=True))


def _named(classes: Sequence[Any], numbers: Any) -> Any:
    import pandas as pd  # which, unlike NumPy, leaves numbers among texts as they are

    return pd.Series(classes).to_numpy()[numbers]
