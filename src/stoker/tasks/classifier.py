"""What the families share that sort decoded files into classes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from stoker.config.scoring import LossSpec, Output
from stoker.data.cache import Rows, UnreadableSamples
from stoker.data.cached import Augment, CachedDataset
from stoker.data.classes import ClassMap, lookalike_notes
from stoker.data.collection import Collection
from stoker.data.splits import identical_notes
from stoker.errors import ConfigError
from stoker.io.tables import listed
from stoker.tasks.family import Infer, Prepared, Samples
from stoker.tasks.losses import build_criterion
from stoker.tasks.pipeline import Pipeline
from stoker.tasks.spec import LabelledData
from stoker.tasks.supervised import Classification, Supervised

C = TypeVar("C", bound=Collection)
Index = NDArray[np.int64]


@dataclass(frozen=True)
class Part:
    """Some of a collection's samples."""

    collection: Collection
    rows: Rows
    index: Index
    labels: Index | None
    """The class number of each of those in `index`."""

    def paths(self) -> Any:
        names = self.collection.names
        return None if names is None else np.asarray(names, dtype=object)[self.index]

    def row_numbers(self) -> Index:
        return self.index if self.collection.rows is None else self.collection.rows[self.index]

    def samples(
        self, view: Callable[[Tensor], Tensor], augment: Augment | None, limit: float | None
    ) -> Samples:
        return Samples(
            CachedDataset(self.rows, self.index, self.labels, view, augment, limit), self
        )


def decode_all(opened: Mapping[str, C], decode: Callable[[C], Rows]) -> dict[str, Rows]:
    """One error names the unreadable files of all the splits."""
    rows, faults = {}, list[str]()
    for name, collection in opened.items():
        try:
            rows[name] = decode(collection)
        except UnreadableSamples as error:
            faults += error.faults
    if faults:
        raise UnreadableSamples(opened["train"].noun, list(dict.fromkeys(faults)))
    return rows


def divided(wholes: Mapping[str, Part], shared: Mapping[str, Index]) -> dict[str, Part]:
    """Each split: its `shared` places within the whole of `train`, or else a whole of its own."""
    train = wholes["train"]
    assert train.labels is not None
    parts = dict(wholes)
    for name, places in shared.items():
        parts[name] = Part(train.collection, train.rows, train.index[places], train.labels[places])
    return {name: parts[name] for name in ("train", "valid", "test") if name in parts}


def class_counts(part: Part, class_map: ClassMap) -> list[int]:
    assert part.labels is not None
    counts: list[int] = np.bincount(part.labels, minlength=len(class_map.classes)).tolist()
    return counts


@dataclass(frozen=True)
class Classifier(Pipeline):
    class_map: ClassMap
    class_counts: list[int]

    def inputs(self) -> dict[str, Any]:
        return {
            "classes": list(self.class_map.classes),
            "labels": dict(self.class_map.renaming),
            "class_counts": self.class_counts,
        }

    def facts(self, config: Any) -> dict[str, Any]:
        return {
            "num_classes": len(self.class_counts),
            "out_features": len(self.class_counts),
            "class_counts": self.class_counts,
            "num_samples": sum(self.class_counts),
        }

    def task(self, config: Any) -> Supervised:
        spec = config.loss or LossSpec.model_validate("cross_entropy")
        criterion = build_criterion(spec, self.facts(config), (0, len(self.class_counts) - 1))
        if criterion.kind not in (None, "multiclass"):
            raise ConfigError(
                f"loss: a {criterion.kind} loss does not suit classes. Use cross_entropy, which "
                "serves for two classes as well."
            )
        return Classification(criterion, "multiclass", classes=self.class_map.classes)

    def predictions(self, samples: Samples, infer: Infer, output: Output) -> Any:
        return self._table(samples.origin, infer) if output == "prediction" else infer(output)

    def record(self, samples: Samples, infer: Infer) -> Any:
        part: Part = samples.origin
        table = self._table(part, infer)
        table.insert(0, "row", part.row_numbers())
        table.insert(table.columns.get_loc("prediction"), "target", self._named(part.labels))
        return table

    def summaries(self, record: Any) -> dict[str, Any]:
        """The confusion matrix, with a row for each true class and a column for each predicted."""
        classes = self.class_map.classes
        counts = pd.crosstab(record["target"], record["prediction"])
        table = counts.reindex(index=classes, columns=classes, fill_value=0)
        table.insert(0, "target", classes, allow_duplicates=True)
        return {"confusion": table}

    def keys(self, samples: Samples) -> Any:
        part: Part = samples.origin
        return part.row_numbers() if part.collection.names is None else part.paths()

    def prepared(
        self,
        data: LabelledData,
        parts: Mapping[str, Part],
        view: Callable[[Tensor], Tensor],
        augment: Augment | None,
        shape: str,
    ) -> Prepared:
        limit = None if data.resident_limit is None else data.resident_limit * 1e9
        splits = {name: part.samples(view, augment, limit) for name, part in parts.items()}
        counts = zip(self.class_map.classes, self.class_counts, strict=True)
        roles = {parts["train"].collection.noun: shape}
        roles |= {f"class {name}": f"{count:,} to train on" for name, count in counts}
        return Prepared(self, splits, self._notes(parts), roles)

    def _notes(self, parts: Mapping[str, Part]) -> list[str]:
        noun = parts["train"].collection.noun
        notes = list(dict.fromkeys(n for part in parts.values() for n in part.collection.notes))
        hashes = {name: part.rows.hashes[part.index] for name, part in parts.items()}
        notes += identical_notes(hashes, noun) + lookalike_notes(self.class_map.classes)
        counts = zip(self.class_map.classes, self.class_counts, strict=True)
        if absent := [name for name, count in counts if not count]:
            notes.append(f"No {noun} is left to train on for the classes {listed(absent)}.")
        return notes

    def _table(self, part: Part, infer: Infer) -> Any:
        probabilities = infer("probabilities")
        names = [f"probability_{name}" for name in self.class_map.classes]
        if probabilities.shape[1] != len(names):
            raise ConfigError(
                f"the model has {probabilities.shape[1]} outputs, for {len(names)} classes"
            )
        table = pd.DataFrame(probabilities, columns=names)
        table.insert(0, "prediction", self._named(probabilities.argmax(1)))
        if part.collection.names is not None:
            table.insert(0, "path", part.paths())
        return table

    def _named(self, numbers: Any) -> Any:
        return np.asarray(self.class_map.classes)[numbers]
