"""The retrieval family: pairs are opened, split by their groups, and searched."""

import io
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from stoker.errors import ConfigError, DataError
from stoker.family.config import NOTHING, Output, Split, is_placeholder, leaves
from stoker.family.data import Part, Source
from stoker.family.training import Family, Infer, Options, Samples
from stoker.io.spreadsheets import write_delimited
from stoker.tasks.retrieval.config import RetrievalConfig, RetrievalData, by_size, recall_depth
from stoker.tasks.retrieval.data import Batches, Preprocessor, dataset
from stoker.tasks.retrieval.export import RetrievalExport
from stoker.tasks.retrieval.features import digest_of
from stoker.tasks.retrieval.locators import PairFiles, sentence_splits_of
from stoker.tasks.retrieval.model import Tower, coot, two_tower
from stoker.tasks.retrieval.pairs import MANY, PairReader, Pairs
from stoker.tasks.retrieval.search import Query, QueryReader, Search
from stoker.tasks.retrieval.tables import Columns
from stoker.tasks.retrieval.task import Objective, Retrieval, Scoring, info_nce, max_margin

_COOT_FRAMES, _LONGEST_SEQUENCE = 80, 512
_CLASS_SHARE = 0.3  # of the loss, where there are labels but pairs are what is sought
_SAVED_QUERIES, _SAVED_TOP = 1000, 5


@dataclass(frozen=True)
class RetrievalState:
    count: int
    """Of the training pairs."""
    has_labels: bool
    relevance: Literal["pair", "class"]
    add_stop_frame: int
    views: dict[str, Preprocessor]


class RetrievalFamily(Family[RetrievalState]):
    """Its classes are no `Target`: each split numbers its own, and may have new ones."""

    Data = RetrievalData
    State = RetrievalState
    models: ClassVar[Mapping[str, Callable[..., Any]]] = {"two_tower": two_tower, "coot": coot}
    suits_bf16 = True

    @classmethod
    def open(
        cls,
        data: RetrievalData,
        source: PairFiles,
        split: str | None,
        labelled: bool,
        columns: Mapping[str, Columns | None] = NOTHING,
    ) -> Pairs:
        return PairReader(source, dict(columns), data.add_stop_frame, keep=True).pairs()

    @classmethod
    def open_all(cls, data: RetrievalData) -> dict[str, Source]:
        """The tables of the other splits are bound to the columns that `train` has."""
        train = cls.open(data, data.train, "train", True)
        return {"train": train} | {
            name: cls.open(data, files, name, True, train.feature_columns)
            for name, files in data.sources().items()
            if name != "train"
        }

    @classmethod
    def digests(cls, data: RetrievalData, opened: Any) -> dict[str, str]:
        """Features can run to many gigabytes, so their digests are remembered."""
        files = {name: each.written() for name, each in data.sources().items()}
        paths = {key: path for key, path in leaves(files, "data") if isinstance(path, Path)}
        if missing := [path for path in paths.values() if not path.exists()]:
            raise DataError(f"cannot read {missing[0]}: it is not there")
        digests = {path: digest_of(path, sentence_splits_of(path)) for path in {*paths.values()}}
        return {key: digests[path] for key, path in paths.items()}

    @classmethod
    def held_out(cls, data: RetrievalData, train: Pairs) -> dict[str, Split]:
        """A plain share or fold takes whole groups, or an image would be on both sides."""
        if any(isinstance(s, Split) and s.path is not None for s in (data.valid, data.test)):
            raise DataError("write a split's own data as {views: {image: …, text: …}}")
        rules = super().held_out(data, train)
        if MANY <= len(np.unique(train.matches)) < len(train):
            return {name: _by_key(rule) for name, rule in rules.items()}
        return rules

    @classmethod
    def fit(cls, data: RetrievalData, train: Part) -> RetrievalState:
        pairs: Pairs = train.source
        standardise = data.train.meta is None if data.standardise == "auto" else data.standardise
        views = {}
        for name, items in pairs.views.items():
            most, columns = _max_steps(data, name), pairs.feature_columns.get(name)
            views[name] = Preprocessor.fit(items, train.index, most, columns, standardise)
        has_labels = pairs.labels is not None
        return RetrievalState(len(train), has_labels, data.relevance, data.add_stop_frame, views)

    @classmethod
    def refit(
        cls, data: RetrievalData, train: Part, source: Family[RetrievalState]
    ) -> RetrievalState:
        own = cls.fit(data, train)
        for name, view in own.views.items():
            if (before := source.state.views.get(name)) and before.features == view.features:
                own.views[name] = replace(view, mean=before.mean, deviation=before.deviation)
        return own

    def conformed(self, data: RetrievalData, sources: Mapping[str, Pairs]) -> Mapping[str, Source]:
        columns = {name: view.columns for name, view in self.state.views.items()}
        own = sources["train"].feature_columns
        pairs = ((own.get(name), each) for name, each in columns.items())
        if all(a.names == b.names for a, b in pairs if a and b and a.names and b.names):
            return sources
        files = data.sources().items()
        return {name: self.open(data, each, name, True, columns) for name, each in files}

    def datasets(self, parts: Mapping[str, Part]) -> dict[str, Samples]:
        return {name: self._samples(part) for name, part in parts.items()}

    def hashes(self, part: Part, samples: Samples) -> dict[str, Any]:
        return {f"{view} item": items.hashes for view, items in samples.origin.items.items()}

    def facts(self, config: RetrievalConfig) -> dict[str, Any]:
        views = self.state.views
        return {
            "in_features": {name: view.features for name, view in views.items()},
            "sequences": self._sequences,
            "has_parts": all(view.kind == "stories" for view in views.values()),
            "num_samples": self.state.count,
        }

    def defaults(self, config: RetrievalConfig) -> dict[str, Any]:
        count = self.state.count
        most_epochs, largest_batch = (30, 64) if self._sequences else (100, 512)
        return {
            "epochs": min(max(round(2000 / math.sqrt(count)), 10), most_epochs),
            "batch_size": min(max(2 ** round(math.log2(count / 12)), 32), largest_batch),
            "monitor": "map" if self._by_class else "loss",
        }

    def output_layers(self, model: Any) -> list[Any]:
        """COOT ends in layer norms, which a GPU's autocast leaves in fp32."""
        return [side.head[-1] for side in model.children() if isinstance(side, Tower)]

    def task(self, config: RetrievalConfig) -> Retrieval:
        size = config.batch_size if isinstance(config.batch_size, int) else self.state.count
        names = [spec.type for spec in config.metrics or () if spec.is_built_in]
        names += [config.monitor.metric] if config.monitor else []
        depths = tuple(filter(None, map(recall_depth, names)))
        scoring = Scoring(tuple(self.state.views), self._by_class, size, depths)
        return Retrieval(self._objective(config), scoring)

    def query(
        self, source: Any, output: Output, options: Options, held_out: Callable[[], Samples]
    ) -> Any:
        if output != "prediction" and not options:
            return source  # embedding a view needs no gallery, and so none of the run's own data
        own = cache(held_out)  # each member of an ensemble asks
        return Query(source, options.get("gallery"), options.get("top"), own)

    def open_new(self, source: Any, labelled: bool) -> Pairs:
        pairs = self._reader.pairs(source)
        if self._by_class and pairs.labels is None:
            raise DataError("this run's relevance is by class, so scoring needs `labels`")
        return pairs

    def read(self, source: Any, *, labelled: bool) -> Samples:
        """Queries and their gallery make no pairs."""
        if labelled:
            return super().read(source, labelled=True)
        search = self._reader.search(source if isinstance(source, Query) else Query(source))
        return Samples(Batches(self.state.views, search.items), search)

    def predictions(self, samples: Samples, infer: Infer, output: Output) -> Any:
        if output == "prediction":
            return samples.origin.table(infer("raw"))
        return infer(output)

    def keys(self, samples: Samples) -> Any:
        return samples.origin.keys()

    def export(self, config: RetrievalConfig) -> RetrievalExport:
        return RetrievalExport(self.state.views)

    def attachments(self, samples: Samples, infer: Infer) -> dict[str, bytes]:
        search = Search(samples.origin.items, samples.origin.asking, _SAVED_TOP)
        write_delimited(search.table(infer("raw"), _SAVED_QUERIES), text := io.StringIO())
        return {"-nearest.csv": text.getvalue().encode()}

    @property
    def _by_class(self) -> bool:
        return self.state.relevance == "class"

    @property
    def _sequences(self) -> list[str]:
        return [name for name, view in self.state.views.items() if view.kind != "vectors"]

    @property
    def _reader(self) -> QueryReader:
        return QueryReader(self.state.views, self.state.add_stop_frame)

    def _samples(self, part: Part) -> Samples:
        """With the views in the order of the training data."""
        views, pairs = self.state.views, part.source.take(part.index)
        items = {k: view.conform(k, pairs.views[k], is_paired=True) for k, view in views.items()}
        pairs = replace(pairs, views=items)
        _require_negatives(pairs, part.split, self._by_class)
        if part.split == "train":
            _describe(part, pairs, views)
        data = dataset(views, items, pairs.targets(), is_trained_on=part.split == "train")
        return Samples(data, Search(items, tuple(views)))

    def _objective(self, config: RetrievalConfig) -> Objective:
        spec = config.loss
        if not spec.is_built_in:
            # A live loss was not saved, which matters only once something is to be scored.
            is_lost = is_placeholder(spec.type)
            own = (lambda *_: spec.target()) if is_lost else spec.bind(self.facts(config))
            return Objective(own, float(self._by_class))
        options = spec.arguments
        classes, cluster, cycle = (options.pop(key) for key in ("classes", "cluster", "cycle"))
        if classes == "auto":
            classes = 1.0 if self._by_class else _CLASS_SHARE * self.state.has_labels
        elif classes and not self.state.has_labels:
            raise ConfigError("loss.classes needs `labels` in data.train")
        if options.get("temperature") == "auto":
            options["temperature"] = by_size(self.state.count, 0.2, 0.07)
        contrast = info_nce if spec.type == "infonce" else max_margin
        return Objective(partial(contrast, **options), classes, cluster, cycle)


def _by_key(rule: Split) -> Split:
    if rule.groups or rule.ordered_by or rule.where:
        return rule
    if rule.folds is not None:
        return rule.model_copy(update={"folds": rule.folds.model_copy(update={"by": "key"})})
    return rule.model_copy(update={"by": "key"})


def _max_steps(data: RetrievalData, view: str) -> int:
    if data.max_steps != "auto":
        return data.max_steps
    return _COOT_FRAMES if data.train.meta and view == "video" else _LONGEST_SEQUENCE


def _require_negatives(pairs: Pairs, split: str | None, by_class: bool) -> None:
    """Where every item is a hit, any model would score 1."""
    title = f"data.{split}" if split else "the data"
    remedy = "A pair needs others to be told from."
    remedy += f" If {title} is a share, raise it." if split in ("valid", "test") else ""
    if len(pairs) < 2:
        raise DataError(f"{title} has one pair. {remedy}")
    if not np.ptp(pairs.matches):
        raise DataError(f"the pairs of {title} all have one key, or one item. {remedy}")
    if by_class and pairs.classes is not None and not pairs.classes.any():
        raise DataError(f"the pairs of {title} are all of one class. {remedy}")


def _describe(train: Part, pairs: Pairs, views: Mapping[str, Preprocessor]) -> None:
    """Adds the roles and the notes of the training pairs."""
    for name, view in views.items():
        train.roles[name] = f"{view.kind} of {view.features:,} features"
        spans = pairs.views[name].spans
        if spans is not None and (long := (np.diff(spans) > view.max_steps).sum()):
            train.notes.append(
                f"{long:,} {name} sequence(s) are thinned to data.max_steps, {view.max_steps}."
            )
    if (labels := pairs.labels) is not None:
        classes = len(set(labels.tolist())) if labels.ndim == 1 else labels.shape[1]
        train.roles["labels"] = f"{classes:,} classes"
