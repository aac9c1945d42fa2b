"""The tabular family: a table's rows as tensors, its task and its predictions."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import nn

from stoker.errors import ConfigError, DataError
from stoker.family.config import LossSpec, Output
from stoker.family.data import Part, Source
from stoker.family.training import (
    Batch,
    Collect,
    Criterion,
    Family,
    Infer,
    Loss,
    Regression,
    Samples,
    Skewed,
    Supervised,
    Task,
    Tensors,
    build_criterion,
    shaped,
)
from stoker.tasks.tabular.blending import FEWEST_HELD_OUT, Grown, blend, grow
from stoker.tasks.tabular.config import (
    TabularConfig,
    ensemble_defaults,
    label_smoothing,
    sized_defaults,
)
from stoker.tasks.tabular.data import (
    UNFAMILIAR,
    Encoded,
    Encoder,
)
from stoker.tasks.tabular.export import TableExport
from stoker.tasks.tabular.fitting import fit_encoder
from stoker.tasks.tabular.model import (
    MLP,
    MODELS,
    PeriodicEnsemble,
    quantiles,
    usual_embedding_width,
)
from stoker.tasks.tabular.source import LabelledTable, open_held_out, open_training
from stoker.tasks.tabular.spec import TabularData
from stoker.tasks.tabular.transfer import carry, refit_encoder
from stoker.tasks.tabular.trees import Tree, Trees
from stoker.tasks.tabular.widening import Widening

_MOST_FOR_TREES = {"in_features": 512, "out_features": 16}  # beyond, they are slow and add little

log = logging.getLogger(__name__)


class TabularFamily(Family[Encoder]):
    Data = TabularData
    State = Encoder
    models = MODELS
    _quantiles: torch.Tensor | None = None  # of the training rows, while there is a model to build
    _pooled_rows = 0  # those that any bag trains on
    _grown: tuple[Any, Grown] | None = None  # the latest trees, which a sweep's runs share
    has_columns = True

    @classmethod
    def open(
        cls, data: TabularData, source: Any, split: str | None, labelled: bool
    ) -> LabelledTable:
        """The training table. Any other is read as that one shows."""
        return open_training(data)

    @classmethod
    def open_all(cls, data: TabularData) -> dict[str, Source]:
        train = cls.open(data, data.train, "train", labelled=True)
        return {
            name: train if name == "train" else open_held_out(data, source, name, train)
            for name, source in data.sources().items()
        }

    @classmethod
    def digests(cls, data: TabularData, opened: Any) -> dict[str, str]:
        """A table is its file or frame, so a finished run is found without reading a cell."""
        return {}

    @classmethod
    def count_bags(cls, data: TabularData) -> int:
        return data.bags

    @classmethod
    def fit(cls, data: TabularData, train: Part) -> Encoder:
        return fit_encoder(data, train)

    @classmethod
    def refit(cls, data: TabularData, train: Part, source: Family[Encoder]) -> Encoder:
        return refit_encoder(data, train, source.state)

    def datasets(self, parts: Mapping[str, Part]) -> dict[str, Samples]:
        """One pass over each table serves all its splits."""
        if len(parts["train"].source.target.classes) != len(self.state.classes):
            raise DataError(
                "this run merged labels that differ only in their zeros, such as 0117 and 117, so "
                "its splits cannot be found again. Train it anew."
            )
        encoded: dict[str, Encoded] = {}
        for source in dict.fromkeys(part.source for part in parts.values()):
            own = {name: part.index for name, part in parts.items() if part.source is source}
            encoded |= self.state.encode_rows(source, own)
        # A run writes out only held-out rows. A loaded one may be asked for the training rows' ids.
        train = encoded["train"]
        ids = None if parts["train"].training else train.ids
        encoded["train"] = replace(train, truth=None, ids=ids)
        if parts["train"].training:
            self._quantiles = quantiles(torch.from_numpy(train.numbers))
        pa.default_memory_pool().release_unused()
        return {name: self._samples(rows) for name, rows in encoded.items()}

    @property
    def bags(self) -> int:
        return self.state.bags or 1

    def bagged(
        self, held_by: NDArray[np.int8], samples: Mapping[str, Samples]
    ) -> tuple[Samples, Sequence[Samples]]:
        """The bag that holds a row out becomes its last input."""
        own, valid = samples["train"], samples["valid"]
        *inputs, target = map(torch.cat, zip(own.data.fields, valid.data.fields, strict=True))
        bags = torch.from_numpy(np.append(held_by, np.zeros(len(valid.data), np.int8)))
        pooled = replace(own.data, fields=(*inputs, bags, target))
        self._pooled_rows = len(pooled)
        held_out = [
            replace(pooled, fields=tuple(field[bags == bag] for field in pooled.fields))
            for bag in range(self.bags)
        ]
        first, *others = held_out
        return replace(own, data=pooled), [replace(valid, data=first), *map(Samples, others)]

    def facts(self, config: TabularConfig) -> dict[str, Any]:
        encoder = self.state
        facts: dict[str, Any] = {
            "in_features": encoder.width,
            "out_features": len(encoder.classes or encoder.targets),
            "num_numbers": encoder.number_count,
            "num_samples": encoder.training_rows,
        }
        if config.model.type == "ensemble":
            facts |= {"bags": encoder.bags, "is_varied": encoder.is_varied}
        if encoder.first_number_count:
            facts["embedding_width"] = usual_embedding_width(encoder.first_number_count)
        if encoder.classes:
            facts |= {"num_classes": len(encoder.classes), "class_counts": encoder.class_counts}
            if config.loss and build_criterion(config.loss, facts).kind == "binary":
                facts["out_features"] = 1
        return facts

    def defaults(self, config: TabularConfig) -> dict[str, Any]:
        rows, width = self.state.training_rows, self.state.width
        found: dict[str, Any] = sized_defaults(rows, width)
        smoothing = label_smoothing(rows)
        if config.model.type == "ensemble":
            pooled = self._pooled_rows or rows
            found = ensemble_defaults(pooled, width, config.model.arguments["members"])
            smoothing = label_smoothing(rows, is_ensemble=True)
            if config.micro_batch is None:
                found["eval_batch_size"] = 1024  # every member sees every row, unlike in training
            if config.epochs is None and config.steps is None and found["epochs"] > 30:
                found |= config.cadence()
        if self.state.classes:
            found["loss"] = {"type": "cross_entropy", "label_smoothing": smoothing}
        return found

    def adapt(self, config: TabularConfig, model: Any) -> None:
        if config.trees.share and not config.suits_trees():
            raise ConfigError(
                "trees: they go with the model `ensemble`, a plain `mse` or `cross_entropy`, and "
                "no link but log. Remove this."
            )
        if isinstance(model, PeriodicEnsemble):
            model.trees = None  # a live one's would stand still, and hide what it learns next
        if config.model.type == "ensemble" and self._quantiles is not None:
            model.embed.place_ramps(self._quantiles)

    def complete(
        self,
        config: TabularConfig,
        model: Any,
        task: Task,
        splits: Mapping[str, Samples],
        collect: Collect,
    ) -> dict[str, float]:
        if not (isinstance(task, Supervised) and self._wants_trees(config, splits)):
            return {}
        asked = config.trees
        deciding = asked.rounds, config.seed, task.output.link, torch.get_num_threads()
        if not self._grown or self._grown[0] != deciding:
            self._grown = deciding, grow(splits, task, self.state.width, asked.rounds, config.seed)
        grown = self._grown[1]
        share, rounds = blend(model, grown, task, asked.share, collect), grown.trees.leaves.shape[1]
        if share:
            log.info("Boosted trees make up %.0f%% of each prediction.", 100 * share)
        return {"trees.share": share, "trees.rounds": rounds}

    def _wants_trees(self, config: TabularConfig, splits: Mapping[str, Samples]) -> bool:
        if config.trees.share is not None:
            return config.trees.share > 0
        held_out = len(splits["valid"].data) * self.bags if "valid" in splits else 0
        facts = self.facts(config)
        return (
            config.suits_trees()
            and self.state.bags is not None
            and held_out >= FEWEST_HELD_OUT
            and all(0 < facts[key] <= most for key, most in _MOST_FOR_TREES.items())
        )

    def make_room(self, model: Any, weights: Mapping[str, Any]) -> None:
        if isinstance(model, PeriodicEnsemble) and "trees.share" in weights:
            model.trees = Trees(*(weights[f"trees.{name}"] for name in (*Tree._fields, "share")))

    def outputs(self) -> Sequence[Any]:
        return self.state.classes or self.state.targets

    def carry(self, source: Family[Encoder], weights: dict[str, Any], model: Any) -> dict[str, Any]:
        return carry(self.state, source.state, weights, model)

    def output_layers(self, model: Any) -> list[Any]:
        """The ensemble sees to its own. `auto` takes no bf16, which would round the columns."""
        return [model[-1]] if isinstance(model, MLP) else []

    def task(self, config: TabularConfig) -> Supervised:
        encoder, count = self.state, len(self.state.classes)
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
            return _Classification(criterion, encoder.classes, encoder.target.positive_place)
        target = encoder.target
        scaling = criterion, target.names, target.mean, target.scale
        if not target.highest:
            return Regression(*scaling)
        # A link makes `mse` fall short of the mean, and the user's own code expects none.
        links: dict[Any, Any] = {None: "log", "mae": "sqrt"}
        name = config.loss and (config.loss.is_built_in and config.loss.type)
        link = links.get(name if config.model.type == "ensemble" else False, "identity")
        return Skewed(*scaling, highest=target.highest, link=link, has_deviance=not config.loss)

    def read(self, source: Any, *, labelled: bool) -> Samples:
        rows = self.state.encode(source, labelled)
        for note in rows.notes:
            log.info("%s", note)
        for category, count in zip(self.state.categories, (rows.codes == 0).sum(0), strict=False):
            if count and not category.means:
                share = f"{count:,} of the {len(rows):,} values of {category.name!r}"
                log.info("Rare or never seen in training: %s.", share)
        return replace(self._samples(rows), part=rows.part)

    def predictions(self, samples: Samples, infer: Infer, output: Output) -> Any:
        if output != "prediction":
            return infer(output)
        return self.state.frame(samples.origin, infer)

    def covariates(self, samples: Samples) -> Iterator[tuple[str, Any]]:
        return self.state.named(samples.origin.numbers, samples.origin.codes)

    def answer(self, predictions: Any, options: Mapping[str, Any]) -> Any:
        if isinstance(predictions, pd.DataFrame) and predictions.columns[-1] == UNFAMILIAR:
            rows = np.flatnonzero(predictions[UNFAMILIAR] != "")
            log.warning(
                "%s of the %s rows are unlike those trained on, so trust them less. The column "
                "`%s` says why, as for row %s (%s).",
                *(f"{len(rows):,}", f"{len(predictions):,}", UNFAMILIAR),
                *(rows[0] + 1, predictions[UNFAMILIAR].iloc[rows[0]]),
            )
        return predictions

    def record(self, samples: Samples, infer: Infer) -> Any:
        table = self.state.frame(samples.origin, infer, with_target=True)
        table.insert(0, "input_row" if "row" in table else "row", samples.origin.rows)
        return table

    def keys(self, samples: Samples) -> Any:
        ids = samples.origin.ids
        return samples.origin.rows if ids is None else ids.to_numpy()

    def shufflers(self, samples: Samples) -> dict[str, Callable[[NDArray[Any]], Samples]]:
        def shuffled(places: tuple[list[int], list[int]], order: NDArray[Any]) -> Samples:
            fields = list(samples.data.fields)  # the numbers, and then any codes
            for field, own in enumerate(places):
                if own:
                    fields[field] = values = fields[field].clone()
                    values[:, own] = values[:, own][order]
            return replace(samples, data=replace(samples.data, fields=tuple(fields)))

        return {name: partial(shuffled, own) for name, own in self.state.places().items()}

    def export(self, config: TabularConfig) -> TableExport:
        return TableExport(self.state)

    def _samples(self, rows: Encoded) -> Samples:
        arrays = [rows.numbers, rows.codes, *([] if rows.target is None else [rows.target])]
        numbers, codes, *target = map(torch.from_numpy, arrays)
        if not (self.state.cardinalities or self.state.classes):
            return Samples(Tensors((numbers, *target)), rows)
        growth = self.state.width / (numbers.shape[1] + codes.shape[1] / 4)
        return Samples(Tensors((numbers, codes, *target), Widening(self.state), growth), rows)


class _Classification(Supervised):
    def __init__(self, criterion: Criterion, classes: Sequence[Any], positive: int) -> None:
        kind = criterion.kind or "multiclass"
        super().__init__(criterion, kind, classes=classes, flat=True, positive=positive)
        self._width = 1 if self.kind == "binary" else len(classes)

    def loss(self, model: nn.Module, batch: Batch, phase: str | None = None) -> Loss:
        *inputs, labels = batch  # (batch, in_features), any bags, (batch,)
        return self.criterion.forward(shaped(model(*inputs), labels.shape[0], self._width), labels)

    def metrics(self) -> Sequence[str]:
        return ("accuracy", "f1", "auc")
