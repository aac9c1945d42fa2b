"""The user's own data, as the experiment sees it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from types import GeneratorType
from typing import Any, NoReturn, Self

import numpy as np

from stoker.config.experiments import Split
from stoker.config.scoring import LossSpec, Output
from stoker.data.loaders import count_samples, is_stream
from stoker.engine.task import Task
from stoker.errors import ConfigError, DataError
from stoker.tasks.custom.conversion import TARGET, Vocabulary, convert
from stoker.tasks.custom.graph import CustomGraph
from stoker.tasks.custom.outline import Outline, label_range
from stoker.tasks.custom.records import prediction_table
from stoker.tasks.custom.spec import CustomConfig, CustomData, DataSpec, Given
from stoker.tasks.custom.splitting import carve, column_of
from stoker.tasks.family import Infer, Prepared, Samples
from stoker.tasks.losses import build_criterion
from stoker.tasks.pipeline import Pipeline
from stoker.tasks.supervised import Supervised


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
