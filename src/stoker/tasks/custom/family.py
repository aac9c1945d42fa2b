"""The family for the user's own data, model and Task."""

import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

from stoker.errors import ConfigError
from stoker.family.config import LossSpec, Output, Split
from stoker.family.data import Part, Source, positive_class
from stoker.family.training import (
    Family,
    Infer,
    Labelled,
    Samples,
    Supervised,
    Task,
    amount_columns,
    as_tensors,
    bind_inputs,
    build_criterion,
    class_columns,
    dataset_of,
    is_stream,
    picks_samples,
    places_among,
)
from stoker.tasks.custom.config import CustomConfig, CustomData
from stoker.tasks.custom.data import (
    TARGET,
    OwnData,
    Vocabulary,
    convert,
    inputs_and_labels,
    integer_targets,
    label_range,
    obtain,
)
from stoker.tasks.custom.export import CustomExport
from stoker.tasks.custom.outline import Outline

_SIZES = ("out_features", "num_classes")
_MOST_TARGETS = 64
_MOST_CELLS = 20_000_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CustomState:
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    outline: Outline = field(default_factory=Outline)
    positive: str | int | None = None
    """Of two classes, the one that binary metrics are about. None stands for the second."""


class CustomFamily(Family[CustomState]):
    Data = CustomData
    State = CustomState

    _label_range: tuple[int, int] | None = None
    """Over the data in hand, and so not saved."""
    _recorded: Supervised | None = None
    """The run's task, if its predictions can be set beside the samples' own targets."""

    @classmethod
    def open(cls, data: CustomData, source: Any, split: str | None, labelled: bool) -> OwnData:
        """The training data, which gives all other data its vocabulary."""
        return OwnData.of("train", source, Vocabulary())

    @classmethod
    def open_all(cls, data: CustomData) -> dict[str, Source]:
        train = cls.open(data, data.train, "train", labelled=True)
        return {"train": train} | {
            name: OwnData.of(name, source, train.vocabulary)
            for name, source in (("valid", data.valid), ("test", data.test))
            if not isinstance(source, Split | None)
        }

    @classmethod
    def held_out(cls, data: CustomData, train: OwnData) -> dict[str, Split]:
        rules = super().held_out(data, train)
        if rules and not train.can_be_split:
            raise ConfigError("a stream or a loader cannot be split. Give valid and test as data.")
        return rules

    @classmethod
    def fit(cls, data: CustomData, train: Part) -> CustomState:
        source: OwnData = train.source
        outline = Outline.of(source.view(train.index), source.data)
        return CustomState(source.vocabulary, outline, _positive(data, source))

    @property
    def two_classes(self) -> list[Any] | None:
        return None if self.state.positive is None else self.state.vocabulary.classes or [0, 1]

    @property
    def positive(self) -> int:
        return self.two_classes.index(self.state.positive) if self.two_classes else 1

    @classmethod
    def refit(cls, data: CustomData, train: Part, source: Family[CustomState]) -> CustomState:
        return cls.fit(data, train)

    def conformed(self, data: CustomData, sources: Mapping[str, OwnData]) -> Mapping[str, Source]:
        columns = self.state.vocabulary.columns
        return {name: each.in_order(columns) for name, each in sources.items()}

    def datasets(self, parts: Mapping[str, Part]) -> dict[str, Samples]:
        """A split's origin is its rows in the training data, if it was taken from there."""
        sources = dict.fromkeys(part.source for part in parts.values())
        self._label_range = label_range([source.data for source in sources])
        for name, part in parts.items():
            if name != "train" and len(part) < len(part.source) and part.source.varies(part.index):
                part.notes.append(
                    f"The {name} samples differ each time they are read, so they are scored with "
                    f"the training data's augmentation. To avoid that, give {name} its own data."
                )
        return {
            name: Samples(
                part.source.subset(part.index), part.index if len(part) < len(part.source) else None
            )
            for name, part in parts.items()
        }

    def built(self, sources: Mapping[str, OwnData]) -> dict[str, Any]:
        vocabulary = {"columns and classes": [asdict(self.state.vocabulary)]}
        return {name: source.data for name, source in sources.items()} | vocabulary

    def facts(self, config: CustomConfig) -> dict[str, Any]:
        facts = dict(self.state.outline.facts)
        if self.state.outline.has_labels and (config.collate or not config.task.is_built_in):
            # A collator or a task may make anything of the labels.
            facts = {k: v for k, v in facts.items() if k not in (*_SIZES, "class_counts")}
        if "num_classes" in facts:
            is_named = config.loss and not config.loss.is_open
            kind = build_criterion(config.loss, facts).kind if config.loss and is_named else None
            if kind in ("multiclass", None):
                facts["out_features"] = facts["num_classes"]
        return facts

    def defaults(self, config: CustomConfig) -> dict[str, Any]:
        """For a loss that has arguments and no type."""
        if config.task.is_built_in and config.loss is None and config.output is None:
            self._require_plain_classes(config)
        return {"loss": self._usual_loss(config)} if config.loss and config.loss.is_open else {}

    def _require_plain_classes(self, config: CustomConfig) -> None:
        """A model that is sized by the data would take ages or prices for classes unnoticed."""
        counts = self.state.outline.facts.get("class_counts", [])
        used = sum(count > 0 for count in counts)
        are_plain = len(counts) <= 2 or (2 * used >= len(counts) and any(counts[:2]))
        if are_plain or self.state.vocabulary.classes or isinstance(config.model.type, nn.Module):
            return
        if inspect.signature(config.model.target()).parameters.keys() & _SIZES:
            raise ConfigError(
                f"the target is {used:,} whole numbers up to {len(counts) - 1:,}, which may be "
                "amounts or classes. Set loss: mse for amounts, or loss: cross_entropy for classes."
            )

    def _usual_loss(self, config: CustomConfig) -> Any:
        outline, kind = self.state.outline, config.output and config.output.kind
        if kind:
            return {"regression": "mse", "multiclass": "cross_entropy"}.get(kind, "bce")
        return "cross_entropy" if outline.whole_numbers and outline.has_one_target else "mse"

    def outputs(self) -> Sequence[Any] | None:
        return self.state.vocabulary.classes or self.state.vocabulary.columns.get(TARGET)

    def carry(self, source: Family[CustomState], weights: dict[str, Any], model: Any) -> Any:
        for name, own in self.state.vocabulary.columns.items():
            if name != TARGET and (before := source.state.vocabulary.columns.get(name)):
                weights = bind_inputs(weights, model, places_among(own, before), len(before))
        return super().carry(source, weights, model)

    def task(self, config: CustomConfig) -> Task:
        if config.task.is_built_in:
            task = self._supervised(config)
            self._recorded = None if config.collate else task
        else:
            task = config.task.build(facts=self.facts(config))
        if not isinstance(task, Task):
            raise ConfigError(f"task: expected a stoker.Task, not a {type(task).__name__}")
        _check_phases(task, config)
        return task

    def read(self, source: Any, *, labelled: bool) -> Samples:
        vocabulary, source = self.state.vocabulary, obtain(source)
        data = convert(source, vocabulary, labelled=labelled)
        opened = OwnData(title="the data", raw=source, data=data, vocabulary=vocabulary)
        return Samples(data, part=Part(opened, opened.usable()) if labelled else None)

    def predictions(self, samples: Samples, infer: Infer, output: Output) -> Any:
        values, classes = infer(output), self.state.vocabulary.classes
        if self.state.outline.columns and isinstance(values, list) and _are_alike(values):
            return np.stack(values)
        if output != "prediction" or getattr(values, "dtype", None) != np.int64:
            return values
        shape = self.state.outline.target_shape or ()
        if self.state.outline.has_fractions and values[:1].size == np.prod(shape):
            log.warning(
                "The targets were fractions, and these predictions are 0 or 1. For the fractions, "
                "ask for the output `probabilities`."
            )
        return np.asarray(classes)[values] if classes else values

    def covariates(self, samples: Samples) -> Iterator[tuple[str, Any]]:
        """The columns of a first input that is a matrix in memory."""
        tensors = None if picks_samples(samples.data) else as_tensors(samples.data)
        first = tensors.fields if tensors and not tensors.expand else None
        first = first[0] if isinstance(first, tuple | list) else first
        if isinstance(first, Tensor) and first.ndim == 2 and first.is_floating_point():
            for place, column in enumerate(first.T):
                yield str(place), column.float().numpy(force=True)

    def record(self, samples: Samples, infer: Infer) -> Any:
        if self._recorded is None:
            return None
        return _prediction_table(self._recorded, self.state.outline, samples, infer)

    def keys(self, samples: Samples) -> Any:
        return samples.origin

    def export(self, config: CustomConfig) -> CustomExport:
        return CustomExport(config, self.state.vocabulary, self.state.outline.specimen)

    def _supervised(self, config: CustomConfig) -> Supervised:
        outline, vocabulary = self.state.outline, self.state.vocabulary
        shape, classes = outline.target_shape, vocabulary.classes
        is_label = outline.whole_numbers and outline.has_one_target
        usual = _no_loss if shape is None and not config.output else self._usual_loss(config)
        spec = config.loss or LossSpec.model_validate(usual)
        if spec.is_open:
            spec = LossSpec.model_validate(spec.over(self._usual_loss(config)))
        facts = self.facts(config)
        if spec.is_built_in and spec.arguments.get("weight") == "balanced":
            facts |= outline.counted(
                by_label=spec.type == "bce", ignored=spec.arguments.get("ignore_index")
            )
        criterion = build_criterion(spec, facts, self._label_range)
        kind = criterion.kind
        if kind == "binary" and shape is not None and not outline.has_one_target:
            kind = "multilabel"
        if classes and (kind == "regression" or (kind == "binary" and len(classes) > 2)):
            raise ConfigError(f"loss: the target is {len(classes)} labels, so use cross_entropy")
        targets = vocabulary.columns.get(TARGET, [])
        build: Any = Supervised
        if outline.columns or shape is None:  # a collator may yet make labels
            build = partial(
                Labelled,
                columns=outline.columns,
                has_loss=config.loss is not None,
                is_divided=config.micro_batch is not None or config.devices != 1,
            )
        task: Supervised = build(
            criterion,
            kind,
            may_be_classes=is_label,
            classes=classes,
            targets=targets if len(targets) > 1 else None,
            flat=shape == [] and not outline.has_labels,
            positive=self.positive,
        )
        return task


def _are_alike(rows: list[Any]) -> bool:
    return all(isinstance(row, np.ndarray) and row.shape == rows[0].shape for row in rows)


def _positive(data: CustomData, train: OwnData) -> str | int | None:
    """Numbers are their own classes, so it is 1 unless the config says otherwise."""
    classes, labels = train.vocabulary.classes, integer_targets(train.data)
    if classes and labels is not None and (len(classes) == 2 or data.positive is not None):
        return classes[positive_class(classes, labels.flatten().bincount().tolist(), data.positive)]
    if data.positive is not None:
        return positive_class([0, 1], [], data.positive)
    return 1 if label_range([train.data]) == (0, 1) else None


def _check_phases(task: Task, config: CustomConfig) -> None:
    arguments = ["model", "batch", *(["phase"] if config.optimizers else [])]
    try:
        inspect.signature(task.loss).bind(*arguments)
    except TypeError:
        raise ConfigError(
            "task: a Task's loss takes (model, batch, phase) with `optimizers`, and (model, batch) "
            f"without. That of {type(task).__name__} takes {inspect.signature(task.loss)}."
        ) from None


def _no_loss(output: Any, target: Any) -> NoReturn:
    """Predicting needs none, so its lack is an error only once it is called for."""
    raise ConfigError("set `loss`, or `task`: this data does not show what its target is")


def _prediction_table(task: Supervised, outline: Outline, samples: Samples, infer: Infer) -> Any:
    """For a class or a few amounts a sample. Other targets do not make a table."""
    import pandas as pd

    shape = outline.target_shape
    if task.output.mean_over and not outline.has_one_target:  # it may be one for each token
        return None
    if shape is None or len(shape) > 1 or sum(shape) > _MOST_TARGETS or task.kind == "multilabel":
        return None
    if (targets := _targets(samples.data)) is None:
        return None
    width = int(targets.max()) + 1 if task.kind != "regression" and outline.whole_numbers else 1
    if targets.numel() * width > _MOST_CELLS:
        return None
    raw = infer("probabilities" if task.output.has_classes else "raw")
    if not isinstance(raw, np.ndarray):
        return None
    columns_of = partial(_classes, infer) if task.output.has_classes else _amounts
    columns = columns_of(task, torch.from_numpy(raw), targets)
    rows = np.arange(len(targets)) if samples.origin is None else samples.origin
    return pd.DataFrame({"row": rows} | columns) if columns else None


def _targets(data: Any) -> Tensor | None:
    """(sample, target), where the samples are scored in their own order and as they stand."""
    collates = isinstance(data, DataLoader) and data.collate_fn is not default_collate
    if is_stream(data) or picks_samples(data) or collates:
        return None
    if tensors := as_tensors(data):
        targets: Tensor = inputs_and_labels(tensors.fields)[1]
        return targets.cpu().reshape(len(targets), -1)
    dataset = dataset_of(data)
    each = [inputs_and_labels(dataset[row])[1] for row in range(len(dataset))]
    values = [np.ravel(target.tolist() if hasattr(target, "tolist") else target) for target in each]
    return torch.from_numpy(np.stack(values)) if len(set(map(len, values))) == 1 else None


def _classes(infer: Infer, task: Supervised, output: Tensor, targets: Tensor) -> dict[str, Any]:
    if output.ndim > 2 or targets.shape[1] > 1 or len(output) != len(targets):
        return {}
    labels = (targets[:, 0] > 0.5 if task.kind == "binary" else targets[:, 0]).long()
    probabilities = output.numpy()
    names = task.classes or range(probabilities.shape[1])
    if len(names) != probabilities.shape[1] or labels.min() < 0 or labels.max() >= len(names):
        return {}
    true = {"target": task.original_labels(labels.numpy())}
    return true | class_columns(names, probabilities, infer.choose)


def _amounts(task: Supervised, output: Tensor, targets: Tensor) -> dict[str, Any]:
    if output.numel() != targets.numel():
        return {}
    names = task.targets or range(targets.shape[1])
    columns: dict[str, Any] = {}
    for title, values in (("target", targets), ("prediction", output.reshape(targets.shape))):
        floats = values.to(torch.promote_types(values.dtype, torch.float32))
        columns |= amount_columns(title, floats.numpy(), names)
    return columns
