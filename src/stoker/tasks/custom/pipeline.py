"""The user's own data, as the experiment sees it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from stoker.config.problems import unknown
from stoker.config.scoring import LossSpec, Output
from stoker.config.splits import Split
from stoker.data.batches import has_target, inputs_and_target, map_leaves
from stoker.data.resident import Tensors
from stoker.data.sources import as_tensors, dataset_of, is_stream
from stoker.data.splits import split_rows
from stoker.engine.task import Task
from stoker.errors import ConfigError, DataError
from stoker.tasks.custom.conversion import Vocabulary, convert, is_frame
from stoker.tasks.custom.spec import CustomConfig, CustomData, DataSpec, Given
from stoker.tasks.family import Infer, Pipeline, Prepared, Samples
from stoker.tasks.losses import build_criterion
from stoker.tasks.supervised import Supervised

_MOST_CLASSES = 1_000_000  # beyond this, integer targets are amounts


@dataclass(frozen=True)
class Outline:
    """What can be seen of the training data without going through a data set."""

    facts: dict[str, Any] = field(default_factory=dict)
    target_shape: list[int] | None = None
    """Of one sample's target."""
    whole_numbers: bool = False


@dataclass(frozen=True)
class CustomPipeline(Pipeline):
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    outline: Outline = field(default_factory=Outline)
    label_range: tuple[int, int] | None = None
    """Over the data in hand, and so not saved."""

    @classmethod
    def prepare(cls, data: CustomData, inputs: Mapping[str, Any] | None) -> Prepared:
        vocabulary = cls.restore(inputs).vocabulary if inputs else Vocabulary()
        raw = _obtain(data.train)
        train = convert(raw, vocabulary, labelled=True, fit=inputs is None)
        if not is_stream(train) and len(dataset_of(train)) == 0:
            raise DataError("the training data is empty")
        held_out = {"valid": data.valid, "test": data.test}
        apart = {
            name: convert(_obtain(source), vocabulary, labelled=True)
            for name, source in held_out.items()
            if source is not None and not isinstance(source, Split)
        }
        splits = _carve(raw, train, held_out, data.split_seed) | apart
        outline = (
            cls.restore(inputs).outline if inputs else _outline(splits["train"], _labels(train))
        )
        labels = [_labels(split) for split in splits.values()]
        ends = [int(end) for each in labels if each is not None for end in each.aminmax()]
        label_range = (min(ends), max(ends)) if len(ends) == 2 * len(labels) else None
        ordered = {name: Samples(splits[name]) for name in ("train", *held_out) if name in splits}
        built = {"train": train, **apart, "columns and classes": [asdict(vocabulary)]}
        return Prepared(cls(vocabulary, outline, label_range), ordered, built=built)

    @classmethod
    def column(cls, data: CustomData, name: str) -> Any:
        return _column(_obtain(data.train), name)

    @classmethod
    def restore(cls, inputs: Mapping[str, Any]) -> Self:
        return cls(Vocabulary(**inputs["vocabulary"]), Outline(**inputs["outline"]))

    def inputs(self) -> dict[str, Any]:
        return {"vocabulary": asdict(self.vocabulary), "outline": asdict(self.outline)}

    def facts(self, config: CustomConfig) -> dict[str, Any]:
        facts = dict(self.outline.facts)
        has_classes = "num_classes" in facts
        if has_classes and (
            config.loss is None or build_criterion(config.loss, facts).kind in ("multiclass", None)
        ):
            facts["out_features"] = facts["num_classes"]
        return facts

    def task(self, config: CustomConfig) -> Task:
        facts, shape = self.facts(config), self.outline.target_shape
        if not config.task.is_built_in:
            task = config.task.build(facts=facts)
            if not isinstance(task, Task):
                raise ConfigError(f"task: expected a stoker.Task, not a {type(task).__name__}")
            return task
        is_label = self.outline.whole_numbers and shape in ([], [1])
        if config.loss is None and shape is None:
            raise ConfigError("set `loss`, or `task`: this data does not show what its target is")
        spec = config.loss or LossSpec.model_validate("cross_entropy" if is_label else "mse")
        criterion = build_criterion(spec, facts, self.label_range)
        kind = criterion.kind
        if kind == "binary" and shape not in ([], [1], None):
            kind = "multilabel"
        if kind == "regression" and self.vocabulary.classes:
            raise ConfigError("loss: the target is text, so it needs cross_entropy or bce")
        targets = self.vocabulary.columns.get("target", [])
        return Supervised(
            criterion,
            kind,
            may_be_classes=is_label,
            classes=self.vocabulary.classes,
            targets=targets if len(targets) > 1 else None,
            flat=shape == [],
        )

    def read(self, source: Any, *, labelled: bool) -> Samples:
        return Samples(convert(source, self.vocabulary, labelled=labelled))

    def predictions(self, samples: Samples, infer: Infer, output: Output) -> Any:
        values, classes = infer(output), self.vocabulary.classes
        are_classes = (
            classes and output == "prediction" and getattr(values, "dtype", None) == np.int64
        )
        return np.asarray(classes)[values] if are_classes else values


def _obtain(source: Any) -> Any:
    if isinstance(source, DataSpec):
        return source.build()
    return source.data if isinstance(source, Given) else source


def _carve(raw: Any, train: Any, held_out: Mapping[str, Any], seed: int) -> dict[str, Any]:
    rules = {name: rule if isinstance(rule, Split) else None for name, rule in held_out.items()}
    if not any(rules.values()):
        return {"train": train}
    if is_stream(train) or isinstance(train, DataLoader):
        raise ConfigError("a stream or a loader cannot be split. Give valid and test as data.")
    labels = _labels(train)
    # Integer amounts, such as prices, have about as many values as rows, and are not classes.
    is_class = labels is not None and labels.ndim == 1 and 2 * len(labels.unique()) < len(labels)
    rows = split_rows(
        len(train),
        valid=rules["valid"],
        test=rules["test"],
        seed=seed,
        classes=labels.cpu().numpy() if is_class and labels is not None else None,
        column=lambda name: _column(raw, name),
    )
    return {name: _subset(train, chosen) for name, chosen in rows.items()}


def _subset(data: Any, rows: Any) -> Any:
    if tensors := as_tensors(data):
        return Tensors(map_leaves(lambda field: field[torch.from_numpy(rows)], tensors.fields))
    return Subset(data, rows.tolist())


def _column(raw: Any, name: str) -> Any:
    """A field of a dict, a column of a data frame, or an attribute of a data set."""
    parts = raw if isinstance(raw, tuple) else (raw,)
    for part in parts:
        if (is_frame(part) and name in part.columns) or (
            isinstance(part, Mapping) and name in part
        ):
            return np.asarray(part[name])
    if len(getattr(raw, name, ())) == len(raw):
        return np.asarray(getattr(raw, name))
    known = [
        str(key)
        for part in parts
        for key in getattr(part, "columns", getattr(part, "keys", tuple)())
    ]
    raise DataError(f"cannot split by an {unknown('column', name, known)}")


def _labels(data: Any) -> Tensor | None:
    """All the targets, where they are at hand and are integers."""
    tensors = as_tensors(data)
    target = (
        inputs_and_target(tensors.fields)[1] if tensors and has_target(tensors.fields) else None
    )
    return target.long() if isinstance(target, Tensor) and _is_whole(target) else None


def _is_whole(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _outline(train: Any, all_labels: Tensor | None) -> Outline:
    if is_stream(train):
        return Outline()
    dataset = dataset_of(train)
    sample, facts = dataset[0], dict[str, Any](num_samples=len(dataset))
    inputs, target = inputs_and_target(sample) if has_target(sample) else (sample, None)
    first = (
        next(iter(inputs.values() if isinstance(inputs, Mapping) else inputs), None)
        if isinstance(inputs, Mapping | tuple | list)
        else inputs
    )
    if shape := tuple(getattr(first, "shape", ())):
        facts |= {"in_features": shape[-1]} | ({"in_channels": shape[0]} if len(shape) > 1 else {})
    if not isinstance(target, Tensor | np.ndarray | np.number | int | float):
        return Outline(facts)
    target = torch.as_tensor(target)
    facts["out_features"] = target.shape[-1] if target.ndim else 1
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    labels = _labels(train)
    if labels is not None and all_labels is not None and target.numel() == 1:
        if 0 <= all_labels.min() <= all_labels.max() < _MOST_CLASSES:
            counts = labels.flatten().bincount(minlength=int(all_labels.max()) + 1).tolist()
            facts |= {"num_classes": len(counts), "class_counts": counts}
    elif isinstance(getattr(dataset, "classes", None), list):
        facts["num_classes"] = len(dataset.classes)
    return Outline(facts, list(target.shape), _is_whole(target))
