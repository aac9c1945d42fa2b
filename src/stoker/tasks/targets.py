"""What a family predicts: how labels are encoded, learned and turned into a table again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from stoker.config.scoring import LossSpec
from stoker.data.classes import ClassMap, check_renaming, lookalike_notes, with_typos
from stoker.data.kinds import (
    Kind,
    are_lists_of_tags,
    kind_of,
    mean_and_scale,
    number_rows,
    separator_of,
    tags_in,
)
from stoker.data.opened import Part, Source, as_list
from stoker.data.positive import positive_class
from stoker.errors import ConfigError, DataError
from stoker.io.keys import listed, lookalikes, loose_key
from stoker.tasks.binding import kept, places_among
from stoker.tasks.losses import build_criterion
from stoker.tasks.supervised import Classification, Regression, Supervised

Columns = dict[str, Any]

_FAR = 10  # deviations


class Target(ABC):
    """A dataclass, whose fields are saved with the family's state."""

    kind: ClassVar[Kind]
    """Its name in `data.kind`, and in a run's folder."""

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

    def scaled_like(self, source: Any) -> Self:
        """With the scale that another run's target had, for outputs of the same name."""
        return self

    @abstractmethod
    def names(self) -> Sequence[Any]:
        """Of the model's outputs."""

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


Targets = type[Target] | tuple[type[Target], ...] | None
"""What a family can learn."""


def target_for(choices: Targets, data: Any, sources: Mapping[str, Source]) -> Target | None:
    """Of several choices, the one that `data.kind` names, or else that the training labels show."""
    if isinstance(choices, tuple):
        choices = target_named(choices, kind_of(sources["train"], getattr(data, "kind", "auto")))
    return choices.of(data, sources) if choices else None


def target_named(choices: Targets, kind: str | None) -> type[Target] | None:
    """A run that saved no kind had the first."""
    if not isinstance(choices, tuple):
        return choices
    known: dict[str, type[Target]] = {each.kind: each for each in choices}
    if kind is not None and kind not in known:
        raise DataError(f"the labels call for {kind}, and this task learns {' or '.join(known)}")
    return known[kind or choices[0].kind]


@dataclass(frozen=True)
class Classes(Target):
    """A class for each sample, which becomes its number. `data.labels` renames classes."""

    kind = "multiclass"

    classes: list[Any]
    labels: dict[str, str]
    class_counts: list[int]
    positive_class: Any = None
    """Of two classes, the one that binary metrics are about. None stands for the second."""

    @classmethod
    def of(cls, data: Any, sources: Mapping[str, Source]) -> Self:
        renaming = getattr(data, "labels", {})
        check_renaming(renaming, sources.values())
        renaming = with_typos(sources["train"], renaming)
        known, positive = ClassMap.fit(sources["train"], renaming), getattr(data, "positive", None)
        classes = list(known.classes)
        if getattr(data, "kind", None) == "binary" and len(classes) != 2:
            raise DataError(f"data.kind is binary, but the classes are {listed(classes)}")
        alike = [group for group in lookalikes(map(str, classes)) if len(group[0]) > 2]
        if alike and getattr(data, "kind", None) == "auto":
            raise DataError(
                f"{listed(alike[0])} may be spellings of one class. If so, rename them with "
                "data.labels. To keep them apart, set data.kind to multiclass."
            )
        if len(classes) == 2 or positive is not None:
            counts = np.bincount(known.numbers(sources["train"])).tolist()
            positive = classes[positive_class(classes, counts, positive)]
        return cls(classes, dict(renaming), [], positive)

    def read(self, source: Source) -> NDArray[Any]:
        return ClassMap(self.classes, self.labels).numbers(source)

    def fitted(self, values: NDArray[Any]) -> Self:
        return replace(self, class_counts=np.bincount(values, minlength=len(self.classes)).tolist())

    def names(self) -> Sequence[Any]:
        return self.classes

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
        positive = 1 if self.positive_class is None else self.classes.index(self.positive_class)
        return Classification(criterion, "multiclass", classes=self.classes, positive=positive)

    def predicted(self, infer: Any) -> Columns:
        return class_columns(self.classes, infer("probabilities"), infer.choose)

    def true(self, part: Part) -> Columns:
        return {"target": self.named(part.targets)}

    def named(self, numbers: Any) -> Any:
        return _named(self.classes, numbers)

    def notes(self, noun: str) -> list[str]:
        return _class_notes(self, noun)

    def roles(self) -> dict[str, str]:
        counts = zip(self.classes, self.class_counts, strict=True)
        roles = {f"class {name}": f"{count:,} to train on" for name, count in counts}
        has_positive = self.positive_class is not None
        return roles | ({"positive": str(self.positive_class)} if has_positive else {})

    def summaries(self, record: Any) -> dict[str, Any]:
        """The confusion matrix, with a row for each true class and a column for each predicted."""
        import pandas as pd

        counts = pd.crosstab(record["target"], record["prediction"])
        table = counts.reindex(index=self.classes, columns=self.classes, fill_value=0)
        table.insert(0, "target", self.classes, allow_duplicates=True)
        return {"confusion": table}


class _Tagging(Supervised):
    def metrics(self) -> Sequence[str]:
        """Not accuracy, which flatters a model that finds no tag at all."""
        return ("f1", "average_precision", "auc")


@dataclass(frozen=True)
class Tags(Target):
    """Any number of classes for each sample, which become a row of 0 and 1.

    A label is a list of texts, a text that joins them, or a row or a mapping of 0 and 1.
    """

    kind = "multilabel"

    classes: list[str]
    labels: dict[str, str]
    separator: str | None = None
    flags: list[str] = field(default_factory=list)
    """Where the training labels were mappings, their keys."""
    class_counts: list[int] = field(default_factory=list)
    num_samples: int = 0

    @classmethod
    def of(cls, data: Any, sources: Mapping[str, Source]) -> Self:
        _refuse(data, "positive", "is for two classes that exclude each other, and these are tags")
        labels = as_list(sources["train"].labels) or [""]
        renaming = dict(getattr(data, "labels", {}))
        if are_lists_of_tags(labels):
            bare = cls([], renaming, getattr(data, "separator", None) or separator_of(labels))
            tags = [bare._tags(each)[1] for each in sources.values()]
        else:
            flags, values = number_rows(sources["train"].title, labels)
            bare = cls([], renaming, flags=flags or list(map(str, range(values.shape[1]))))
            tags = [_Labels(title=sources["train"].title, labels=bare.flags)]
        check_renaming(renaming, tags)
        renaming = renaming if bare.flags else with_typos(tags[0], renaming)
        classes = ClassMap.fit(tags[0], renaming, fewest=1).classes
        return replace(bare, classes=list(map(str, classes)), labels=renaming)

    def read(self, source: Source) -> NDArray[Any]:
        owners, tags = self._tags(source)
        values = np.zeros((len(source), len(self.classes)), bool)
        values[owners, ClassMap(self.classes, self.labels).numbers(tags)] = True
        return values

    def _tags(self, source: Source) -> tuple[NDArray[Any], Source]:
        """Every tag that a sample has, and the place of that sample."""
        if are_lists_of_tags(labels := as_list(source.labels) or [""]):
            _refuse_gaps(source, [label is None or label != label for label in labels])
            rows = [tags_in(label, self.separator) for label in labels]
            owners = np.repeat(np.arange(len(rows)), list(map(len, rows)))
            return owners, _Labels(title=source.title, labels=[tag for row in rows for tag in row])
        names, values = number_rows(source.title, labels, self.flags)
        _refuse_gaps(source, np.isnan(values).any(1))
        found = set(np.unique(values).tolist())
        if values.shape[1] != len(names) or not (found <= {0, 1} or found <= {-1, 1}):
            raise DataError(
                f"the labels of {source.title} must be a 0 or a 1 for each of "
                f"{listed(names or self.classes)}. They are {values.shape[1]} of "
                f"{listed(sorted(found), 5)}."
            )
        owners, places = np.nonzero(values == 1)
        return owners, _Labels(title=source.title, labels=[names[place] for place in places])

    def fitted(self, values: NDArray[Any]) -> Self:
        return replace(self, class_counts=values.sum(0).tolist(), num_samples=len(values))

    def encoded(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.astype(np.float32)

    def names(self) -> Sequence[Any]:
        return self.classes

    def strata(self, values: NDArray[Any]) -> NDArray[Any]:
        """Each sample's rarest tag, as that is the one which a split is likeliest to miss."""
        order = np.argsort(values.sum(0), kind="stable")
        return np.where(values.any(1), values[:, order].argmax(1), len(order))

    def facts(self) -> dict[str, Any]:
        return {
            "num_classes": len(self.classes),
            "out_features": len(self.classes),
            "class_counts": self.class_counts,
            "num_samples": self.num_samples,
            "multilabel": True,
        }

    def task(self, loss: LossSpec | None, facts: Mapping[str, Any]) -> Supervised:
        criterion = build_criterion(loss or LossSpec.model_validate("bce"), facts)
        if criterion.kind not in (None, "binary"):
            raise ConfigError(f"loss: a {criterion.kind} loss does not suit tags. Use bce.")
        return _Tagging(criterion, "multilabel", classes=self.classes)

    def predicted(self, infer: Any) -> Columns:
        chances = infer("probabilities")
        said = self._columns("prediction", infer.choose(chances, exclusive=False))
        return said | self._columns("probability", chances)

    def true(self, part: Part) -> Columns:
        return self._columns("target", np.asarray(part.targets) > 0.5)

    def notes(self, noun: str) -> list[str]:
        how = f", split at {self.separator!r}" if self.separator else ""
        notes = [f"Each {noun} may have several labels{how}: {listed(self.classes, 8)}."]
        return notes + _class_notes(self, noun)

    def roles(self) -> dict[str, str]:
        counts = zip(self.classes, self.class_counts, strict=True)
        return {f"tag {name}": f"{count:,} to train on" for name, count in counts}

    def _columns(self, title: str, values: NDArray[Any]) -> Columns:
        values = values.astype(np.int64) if values.dtype == bool else values
        return {f"{title}_{name}": each for name, each in zip(self.classes, values.T, strict=True)}


class _Labels(Source):
    """Labels apart from their samples."""

    def __len__(self) -> int:
        return len(self.labels or ())


@dataclass(frozen=True)
class Amounts(Target):
    """A number for each sample, or a row or a mapping of them, standardised by the training
    samples. Of several, some may be missing."""

    kind = "regression"

    target_mean: list[float] = field(default_factory=list)
    target_scale: list[float] = field(default_factory=list)
    num_samples: int = 0
    target_names: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, data: Any, sources: Mapping[str, Source]) -> Self:
        _refuse(data, "positive", "is for two classes, and these are amounts")
        _refuse(data, "labels", "renames classes, and these are amounts")
        names, values = number_rows(sources["train"].title, sources["train"].labels)
        return cls([0.0] * values.shape[1], [1.0] * values.shape[1], 0, names)

    def read(self, source: Source) -> NDArray[Any]:
        values = number_rows(source.title, source.labels, self.target_names)[1]
        _refuse_gaps(source, np.isnan(values).all(1) | np.isinf(values).any(1))
        if (width := len(self.target_mean)) != values.shape[1]:
            raise DataError(
                f"{source.title} has {values.shape[1]} number(s) for each {source.noun}, and the "
                f"training data {width}."
            )
        return values

    def fitted(self, values: NDArray[Any]) -> Self:
        return type(self)(*mean_and_scale(values, self.names()), len(values), self.target_names)

    def scaled_like(self, source: Any) -> Self:
        if not isinstance(source, Amounts):
            return self
        places = places_among(self.names(), source.names())
        if not (self.target_names or self._is_near(source)):
            return self  # amounts without names, which are plainly others
        mean = kept(source.target_mean, self.target_mean, places)
        scale = kept(source.target_scale, self.target_scale, places)
        return replace(self, target_mean=mean, target_scale=scale)

    def _is_near(self, other: "Amounts") -> bool:
        means, scales = (
            (self.target_mean, other.target_mean),
            (self.target_scale, other.target_scale),
        )
        return all(
            abs(mean - centre) < _FAR * unit and 1 / _FAR**2 < scale / unit < _FAR
            for mean, centre, scale, unit in zip(*means, *scales, strict=False)
        )

    def encoded(self, values: NDArray[Any]) -> NDArray[Any]:
        standard: NDArray[Any] = (values - self.target_mean) / self.target_scale
        return standard.astype(np.float32)

    def facts(self) -> dict[str, Any]:
        return {"out_features": len(self.target_mean), "num_samples": self.num_samples}

    def task(self, loss: LossSpec | None, facts: Mapping[str, Any]) -> Supervised:
        criterion = build_criterion(loss or LossSpec.model_validate("mse"), facts)
        if criterion.kind not in (None, "regression"):
            raise ConfigError(f"loss: a {criterion.kind} loss does not suit amounts. Use mse.")
        return Regression(criterion, self.names(), self.target_mean, self.target_scale)

    def predicted(self, infer: Any) -> Columns:
        return amount_columns("prediction", infer("prediction"), self.names())

    def true(self, part: Part) -> Columns:
        return amount_columns("target", self.read(part.source)[part.index], self.names())

    def names(self) -> list[str]:
        return self.target_names or [str(place) for place in range(len(self.target_mean))]


def class_columns(
    classes: Sequence[Any], probabilities: NDArray[Any], choose: Callable[[Any], Any]
) -> Columns:
    """For a table of predictions: the class from `Infer.choose`, and the probability of each."""
    if probabilities.shape[1] != len(classes):
        raise ConfigError(
            f"the model has {probabilities.shape[1]} outputs, for {len(classes)} classes"
        )
    each = {f"probability_{name}": p for name, p in zip(classes, probabilities.T, strict=True)}
    return {"prediction": _named(classes, choose(probabilities))} | each


def amount_columns(title: str, values: NDArray[Any], names: Sequence[Any]) -> Columns:
    """For a table of predictions: `title`, with each target's name where there are several."""
    titles = [f"{title}_{name}" for name in names] if len(names) > 1 else [title]
    return dict(zip(titles, values.reshape(len(values), len(titles)).T, strict=True))


def _class_notes(target: Classes | Tags, noun: str) -> list[str]:
    classes, counts = target.classes, target.class_counts
    notes = lookalike_notes(classes) + [
        f"The labels {listed([old, new])} are both read as {new!r}."
        for old, new in target.labels.items()
        if old != new and loose_key(old) == loose_key(new)
    ]
    if absent := [name for name, count in zip(classes, counts, strict=True) if not count]:
        notes.append(f"No {noun} is left to train on for the classes {listed(absent)}.")
    return notes


def _refuse(data: Any, key: str, reason: str) -> None:
    if getattr(data, key, None):
        raise ConfigError(f"data.{key} {reason}. Remove it.")


def _refuse_gaps(source: Source, are_gaps: Any) -> None:
    if len(gaps := np.flatnonzero(are_gaps)):
        first = f"sample {gaps[0]}" if source.names is None else list(source.names)[gaps[0]]
        raise DataError(
            f"{len(gaps):,} of the labels of {source.title} are missing or infinite, such as "
            f"that of {first}. Fill them in, or leave those {source.noun}s out."
        )


def _named(classes: Sequence[Any], numbers: Any) -> Any:
    import pandas as pd  # which, unlike NumPy, leaves numbers among texts as they are

    return pd.Series(classes).to_numpy()[numbers]
