"""The user's own data, as the experiment sees it."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import asdict, dataclass, field, replace
from types import GeneratorType
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, default_collate

from stoker.config.experiments import Split
from stoker.config.scoring import LossSpec, Output
from stoker.config.section import unknown
from stoker.data.batches import inputs_and_target, map_leaves
from stoker.data.loaders import as_tensors, count_samples, dataset_of, is_stream, picks_samples
from stoker.data.splits import split_rows
from stoker.engine.task import Task
from stoker.errors import ConfigError, DataError
from stoker.tasks.custom.data import TARGET, Vocabulary, convert, is_frame
from stoker.tasks.custom.export import CustomGraph
from stoker.tasks.custom.outline import Outline, label_range, labels_of
from stoker.tasks.custom.spec import CustomConfig, CustomData, DataSpec, Given
from stoker.tasks.family import Infer, Prepared, Samples
from stoker.tasks.losses import build_criterion
from stoker.tasks.pipeline import Pipeline
from stoker.tasks.supervised import Supervised


def carve(raw: Any, data: Any, rules: Mapping[str, Split], seed: int) -> dict[str, Samples]:
    """`data` is `raw` converted. A split's origin is its rows in the whole."""
    if not rules:
        return {"train": Samples(data)}
    if is_stream(data) or isinstance(data, DataLoader):
        raise ConfigError("a stream or a loader cannot be split. Give valid and test as data.")
    rows = split_rows(
        len(data),
        valid=rules.get("valid"),
        test=rules.get("test"),
        seed=seed,
        classes=_strata(data),
        column=lambda name: column_of(raw, name),
    )
    return {name: Samples(_subset(data, chosen), chosen) for name, chosen in rows.items()}


def column_of(raw: Any, name: str) -> Any:
    """A field of a dict, a column of a data frame, or an attribute of a data set."""
    names: list[str] = []
    for part in raw if isinstance(raw, tuple) else (raw,):
        keys = part.columns if is_frame(part) else part if isinstance(part, Mapping) else ()
        if name in keys:
            return np.asarray(part[name])
        names += map(str, keys)
    values = getattr(raw, name, None)
    if isinstance(values, Sized) and len(values) == len(raw):
        return np.asarray(values)
    raise DataError(f"cannot split by an {unknown('column', name, names)}")


def _strata(data: Any) -> Any:
    """To stratify by. A data set shows them as `targets`, as torchvision's do."""
    labels = labels_of(data)
    listed = getattr(data, "targets", None) if labels is None else labels.cpu()
    if not isinstance(listed, list | np.ndarray | torch.Tensor) or len(listed) != len(data):
        return None
    if np.size(listed[0]) != 1 if isinstance(listed, list) else listed.shape[1:] not in ((), (1,)):
        return None
    classes = np.asarray(listed).reshape(-1)
    # Integer amounts, such as prices, have about as many values as rows, and are not classes.
    is_class = classes.dtype.kind in "biuU" and 2 * len(np.unique(classes)) < len(classes)
    return classes if is_class else None


def _subset(data: Any, rows: Any) -> Any:
    if tensors := as_tensors(data):
        index = torch.from_numpy(rows)
        return replace(tensors, fields=map_leaves(lambda field: field[index], tensors.fields))
    return Subset(data, rows.tolist())


_MOST_TARGETS = 64
_MOST_CELLS = 20_000_000


def prediction_table(task: Supervised, outline: Outline, samples: Samples, infer: Infer) -> Any:
    """For a class or a few amounts a sample. Other targets do not make a table."""
    import pandas as pd

    shape = outline.target_shape
    if shape is None or len(shape) > 1 or sum(shape) > _MOST_TARGETS or task.kind == "multilabel":
        return None
    if (targets := _targets(samples.data)) is None:
        return None
    width = int(targets.max()) + 1 if task.kind != "regression" and outline.whole_numbers else 1
    if targets.numel() * width > _MOST_CELLS or not isinstance(raw := infer("raw"), np.ndarray):
        return None
    output = task.criterion.logits(torch.from_numpy(raw))
    columns = (_classes if task.gives_classes(output) else _amounts)(task, output, targets)
    rows = np.arange(len(targets)) if samples.origin is None else samples.origin
    return pd.DataFrame({"row": rows} | columns) if columns else None


def _targets(data: Any) -> Tensor | None:
    """(sample, target), where the samples are scored in their own order and as they stand."""
    collates = isinstance(data, DataLoader) and data.collate_fn is not default_collate
    if is_stream(data) or picks_samples(data) or collates:
        return None
    if tensors := as_tensors(data):
        targets: Tensor = inputs_and_target(tensors.fields)[1]
        return targets.cpu().reshape(len(targets), -1)
    dataset = dataset_of(data)
    each = [inputs_and_target(dataset[row])[1] for row in range(len(dataset))]
    values = [np.ravel(target.tolist() if hasattr(target, "tolist") else target) for target in each]
    return torch.from_numpy(np.stack(values)) if len(set(map(len, values))) == 1 else None


def _classes(task: Supervised, output: Tensor, targets: Tensor) -> dict[str, Any]:
    if output.ndim > 2 or targets.shape[1] > 1 or len(output) != len(targets):
        return {}
    labels = (targets[:, 0] > 0.5 if task.kind == "binary" else targets[:, 0]).long()
    probabilities = task.interpret(output, "probabilities").numpy()
    names = task.classes or range(probabilities.shape[1])
    if len(names) != probabilities.shape[1] or labels.min() < 0:
        return {}
    return {
        "target": task.original_labels(labels.numpy()),
        "prediction": task.original_labels(probabilities.argmax(1)),
        **{f"probability_{name}": probabilities[:, n] for n, name in enumerate(names)},
    }


def _amounts(task: Supervised, output: Tensor, targets: Tensor) -> dict[str, Any]:
    if output.numel() != targets.numel():
        return {}
    width = targets.shape[1]
    suffixes = [f"_{name}" for name in task.targets or range(width)] if width > 1 else [""]
    return {
        title + suffix: values[:, column]
        .to(torch.promote_types(values.dtype, torch.float32))
        .numpy()
        for title, values in (("target", targets), ("prediction", output.reshape(-1, width)))
        for column, suffix in enumerate(suffixes)
    }


@dataclass
class CustomPipeline(Pipeline):
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    outline: Outline = field(default_factory=Outline)
    label_range: tuple[int, int] | None = None
    """Over the data in hand, and so not saved."""
    _recorded: Supervised | None = field(default=None, init=False)
    """The run's task, if its predictions can be set beside the samples' own targets."""

    @classmethod
    def prepare(cls, data: CustomData, inputs: Mapping[str, Any] | None) -> Prepared:
        saved = cls.restored(inputs) if inputs else None
        vocabulary = saved.vocabulary if saved else Vocabulary()
        raw = _obtain(data.train)
        whole = _usable("train", convert(raw, vocabulary, labelled=True, fit=saved is None))
        held_out = {"valid": data.valid, "test": data.test}
        rules = {name: rule for name, rule in held_out.items() if isinstance(rule, Split)}
        apart = {
            name: _usable(name, convert(_obtain(source), vocabulary, labelled=True))
            for name, source in held_out.items()
            if source is not None and name not in rules
        }
        splits = carve(raw, whole, rules, data.split_seed)
        splits |= {name: Samples(split) for name, split in apart.items()}
        outline = saved.outline if saved else Outline.of(splits["train"].data, whole)
        return Prepared(
            cls(vocabulary, outline, label_range([whole, *apart.values()])),
            {name: splits[name] for name in ("train", *held_out) if name in splits},
            built={"train": whole, **apart, "columns and classes": [asdict(vocabulary)]},
        )

    @classmethod
    def column(cls, data: CustomData, name: str) -> Any:
        return column_of(_obtain(data.train), name)

    @classmethod
    def restored(cls, inputs: Mapping[str, Any]) -> Self:
        return cls(Vocabulary(**inputs["vocabulary"]), Outline(**inputs["outline"]))

    def inputs(self) -> dict[str, Any]:
        return {"vocabulary": asdict(self.vocabulary), "outline": asdict(self.outline)}

    def facts(self, config: CustomConfig) -> dict[str, Any]:
        facts = dict(self.outline.facts)
        if "num_classes" in facts:
            kind = config.loss and build_criterion(config.loss, facts).kind
            if kind in ("multiclass", None):
                facts["out_features"] = facts["num_classes"]
        return facts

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
        return Samples(convert(source, self.vocabulary, labelled=labelled))

    def predictions(self, samples: Samples, infer: Infer, output: Output) -> Any:
        values, classes = infer(output), self.vocabulary.classes
        if classes and output == "prediction" and getattr(values, "dtype", None) == np.int64:
            return np.asarray(classes)[values]
        return values

    def record(self, samples: Samples, infer: Infer) -> Any:
        if self._recorded is None:
            return None
        return prediction_table(self._recorded, self.outline, samples, infer)

    def keys(self, samples: Samples) -> Any:
        return samples.origin

    def graph(self, config: CustomConfig) -> CustomGraph:
        return CustomGraph(config, self.vocabulary, self.outline.specimen)

    def _supervised(self, config: CustomConfig) -> Supervised:
        shape, classes = self.outline.target_shape, self.vocabulary.classes
        is_label = self.outline.whole_numbers and self.outline.has_one_target
        usual = _no_loss if shape is None else "cross_entropy" if is_label else "mse"
        spec = config.loss or LossSpec.model_validate(usual)
        criterion = build_criterion(spec, self.facts(config), self.label_range)
        kind = criterion.kind
        if kind == "binary" and shape is not None and not self.outline.has_one_target:
            kind = "multilabel"
        if classes and (kind == "regression" or (kind == "binary" and len(classes) > 2)):
            raise ConfigError(f"loss: the target is {len(classes)} labels, so use cross_entropy")
        targets = self.vocabulary.columns.get(TARGET, [])
        return Supervised(
            criterion,
            kind,
            may_be_classes=is_label,
            classes=classes,
            targets=targets if len(targets) > 1 else None,
            flat=shape == [],
        )


@dataclass(frozen=True)
class _Replayed:
    """A stream from a generator function, which is called again for each pass."""

    start: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.start()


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


def _obtain(source: Any) -> Any:
    if not isinstance(source, DataSpec):
        return source.data if isinstance(source, Given) else source
    data = source.build()
    return _Replayed(source.build) if isinstance(data, GeneratorType) else data


def _usable(name: str, data: Any) -> Any:
    if name == "valid" and isinstance(data, GeneratorType):
        raise DataError(
            "valid is read at each evaluation, and a generator can be read only once. "
            "Pass an object with __iter__."
        )
    if not is_stream(data) and count_samples(data) == 0:
        raise DataError(f"the {name} data is empty")
    return data
