"""The tabular family, as the experiment sees it."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from stoker.config.scoring import LossSpec, Output
from stoker.data.resident import Tensors
from stoker.errors import ConfigError
from stoker.io.tables import open_table
from stoker.tasks.family import Infer, Prepared, Samples
from stoker.tasks.losses import build_criterion
from stoker.tasks.pipeline import Pipeline
from stoker.tasks.supervised import Supervised
from stoker.tasks.tabular.cells import Conventions, read_cells
from stoker.tasks.tabular.data import Encoded, Encoder, prepare
from stoker.tasks.tabular.export import TableGraph
from stoker.tasks.tabular.model import MLP, MODELS
from stoker.tasks.tabular.spec import TabularConfig, TabularData, label_smoothing, sized_defaults
from stoker.tasks.tabular.task import Classification, Regression

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TabularPipeline(Pipeline):
    models: ClassVar[Mapping[str, Callable[..., Any]]] = MODELS

    encoder: Encoder

    @classmethod
    def prepare(cls, data: TabularData, inputs: Mapping[str, Any] | None) -> Prepared:
        tables = prepare(data, cls.restored(inputs).encoder if inputs else None)
        pipeline = cls(tables.encoder)
        splits = {name: pipeline._samples(rows) for name, rows in tables.splits.items()}
        return Prepared(pipeline, splits, tables.notes, tables.roles)

    @classmethod
    def preload(cls, data: TabularData) -> TabularData:
        table = open_table(data.train, data.header)
        table.hold()
        return data.model_copy(update={"train": table})

    @classmethod
    def column(cls, data: TabularData, name: str) -> Any:
        (cells,) = read_cells(open_table(data.train, data.header), [name], Conventions.of(data))
        return np.array(cells.levels().keys, dtype=object)

    @classmethod
    def restored(cls, inputs: Mapping[str, Any]) -> Self:
        return cls(Encoder.model_validate_json(json.dumps(inputs), strict=True))

    def inputs(self) -> dict[str, Any]:
        return self.encoder.model_dump(mode="json")

    def facts(self, config: TabularConfig) -> dict[str, Any]:
        encoder = self.encoder
        facts: dict[str, Any] = {
            "in_features": self.encoder.width,
            "out_features": len(encoder.classes or encoder.targets),
            "num_numbers": encoder.number_count,
            "num_samples": self.encoder.training_rows,
        }
        if encoder.classes:
            facts |= {
                "num_classes": len(encoder.classes),
                "class_counts": self.encoder.class_counts,
            }
            if config.loss and build_criterion(config.loss, facts).kind == "binary":
                facts["out_features"] = 1
        return facts

    def defaults(self, config: TabularConfig) -> dict[str, Any]:
        sizes: dict[str, Any] = sized_defaults(self.encoder.training_rows, self.encoder.width)
        if config.model.type == "ensemble" and config.micro_batch is None:
            sizes["eval_batch_size"] = 1024  # every member sees every row, unlike in training
        if not self.encoder.classes:
            return sizes
        smoothing = label_smoothing(self.encoder.training_rows)
        return sizes | {"loss": {"type": "cross_entropy", "label_smoothing": smoothing}}

    def output_layers(self, model: Any) -> list[Any]:
        """The ensemble sees to its own. `auto` takes no bf16, which would round the columns."""
        return [model[-1]] if isinstance(model, MLP) else []

    def task(self, config: TabularConfig) -> Supervised:
        encoder, count = self.encoder, len(self.encoder.classes)
        spec = config.loss or LossSpec.model_validate("cross_entropy" if count else "mse")
        facts = self.facts(config)
        fitting = {0: ["regression"], 2: ["binary", "multiclass"]}.get(count, ["multiclass"])
        if (kind := build_criterion(spec, facts).kind) not in (None, *fitting):
            raise ConfigError(
                f"loss: a {kind} loss does not suit a {encoder.target.kind} target. "
                "Choose another loss, or set data.kind."
            )
        criterion = build_criterion(spec, facts, (0, max(count - 1, 0)))
        if count:
            return Classification(criterion, encoder.classes)
        return Regression(criterion, encoder.targets, encoder.target.mean, encoder.target.scale)

    def read(self, source: Any, *, labelled: bool) -> Samples:
        rows = self.encoder.encode(source, labelled)
        for note in rows.notes:
            log.info("%s", note)
        if rows.unlabelled:
            log.info("Left out, for want of a target: %s rows.", f"{rows.unlabelled:,}")
        for category, count in zip(self.encoder.categories, (rows.codes == 0).sum(0), strict=True):
            if count:
                share = f"{count:,} of the {len(rows):,} values of {category.name!r}"
                log.info("Rare or never seen in training: %s.", share)
        return self._samples(rows)

    def predictions(self, samples: Samples, infer: Infer, output: Output) -> Any:
        if output != "prediction":
            return infer(output)
        return self.encoder.frame(samples.origin, self._values(infer))

    def record(self, samples: Samples, infer: Infer) -> Any:
        table = self.encoder.frame(samples.origin, self._values(infer), with_target=True)
        table.insert(0, "input_row" if "row" in table else "row", samples.origin.rows)
        return table

    def keys(self, samples: Samples) -> Any:
        ids = samples.origin.ids
        return samples.origin.rows if ids is None else ids.to_numpy()

    def graph(self, config: TabularConfig) -> TableGraph:
        return TableGraph(self.encoder)

    def _values(self, infer: Infer) -> Any:
        return infer("probabilities" if self.encoder.classes else "raw")

    def _samples(self, rows: Encoded) -> Samples:
        arrays = [rows.numbers, rows.codes, *([] if rows.target is None else [rows.target])]
        numbers, codes, *target = map(torch.from_numpy, arrays)
        if not (self.encoder.cardinalities or self.encoder.classes):
            return Samples(Tensors((numbers, *target)), rows)
        growth = self.encoder.width / (numbers.shape[1] + codes.shape[1] / 4)
        expand = OneHot(self.encoder.number_count, self.encoder.cardinalities)
        return Samples(Tensors((numbers, codes, *target), expand, growth), rows)


class OneHot:
    """Categories and classes are held as small codes, and widened only for the rows in use."""

    def __init__(self, numbers: int, cardinalities: list[int]) -> None:
        *starts, self._width = np.cumsum([numbers, *cardinalities]).tolist()
        self._starts = torch.tensor(starts, dtype=torch.int64)

    def __call__(self, rows: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        numbers, codes, *target = rows
        target = [each if each.is_floating_point() else each.long() for each in target]
        if not len(self._starts):
            return numbers, *target
        self._starts = self._starts.to(codes.device)
        matrix = numbers.new_zeros(numbers.shape[0], self._width)  # (rows, in_features)
        matrix[:, : numbers.shape[1]] = numbers
        return matrix.scatter_(1, codes + self._starts, 1.0), *target
