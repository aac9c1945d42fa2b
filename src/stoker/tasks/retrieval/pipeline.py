"""The retrieval family, as the experiment sees it."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar, Self

from stoker.config.scoring import Output
from stoker.config.values import is_placeholder
from stoker.errors import ConfigError, DataError
from stoker.io.spreadsheets import write_delimited
from stoker.tasks.family import Infer, Options, Prepared, Samples
from stoker.tasks.pipeline import Pipeline
from stoker.tasks.retrieval.graph import RetrievalGraph
from stoker.tasks.retrieval.joining import Reader
from stoker.tasks.retrieval.losses import Objective, info_nce, max_margin
from stoker.tasks.retrieval.models import Tower, coot, two_tower
from stoker.tasks.retrieval.pairs import Pairs
from stoker.tasks.retrieval.prepare import prepare, require_rivals
from stoker.tasks.retrieval.queries import Intake, Query
from stoker.tasks.retrieval.recipe import by_size, sized_defaults
from stoker.tasks.retrieval.scores import Scoring
from stoker.tasks.retrieval.search import Search
from stoker.tasks.retrieval.spec import RetrievalConfig, RetrievalData, recall_depth
from stoker.tasks.retrieval.task import Retrieval
from stoker.tasks.retrieval.views import Batches, View, dataset

_CLASS_SHARE = 0.3  # of the loss, where there are labels but pairs are what is sought
_SAVED_QUERIES, _SAVED_TOP = 1000, 5


@dataclass(frozen=True)
class RetrievalPipeline(Pipeline):
    models: ClassVar[Mapping[str, Callable[..., Any]]] = {"two_tower": two_tower, "coot": coot}
    suits_bf16: ClassVar[bool] = True

    views: dict[str, View]
    count: int
    """Of the training pairs."""
    has_labels: bool
    by_class: bool
    add_stop_frame: int

    @classmethod
    def prepare(cls, data: RetrievalData, inputs: Mapping[str, Any] | None) -> Prepared:
        parts = prepare(data, cls.restored(inputs).views if inputs else None)
        train, by_class = parts.splits["train"], data.relevance == "class"
        pipeline = cls(
            parts.views, len(train), train.labels is not None, by_class, data.add_stop_frame
        )
        roles = {name: f"{v.kind} of {v.width:,} features" for name, v in parts.views.items()}
        if (labels := train.labels) is not None:
            classes = len(set(labels.tolist())) if labels.ndim == 1 else labels.shape[1]
            roles["labels"] = f"{classes:,} classes"
        splits = {
            name: pipeline._samples(pairs, is_trained_on=name == "train")
            for name, pairs in parts.splits.items()
        }
        return Prepared(pipeline, splits, parts.notes, roles)

    @classmethod
    def column(cls, data: RetrievalData, name: str) -> Any:
        return Reader(data.train, {}, data.add_stop_frame, keep=True).pairs().column(name)

    @classmethod
    def restored(cls, inputs: Mapping[str, Any]) -> Self:
        views = {name: View.from_json(view) for name, view in inputs["views"].items()}
        by_class = inputs["relevance"] == "class"
        return cls(views, inputs["count"], inputs["has_labels"], by_class, inputs["add_stop_frame"])

    def inputs(self) -> dict[str, Any]:
        return {
            "count": self.count,
            "has_labels": self.has_labels,
            "relevance": "class" if self.by_class else "pair",
            "add_stop_frame": self.add_stop_frame,
            "views": {name: view.to_json() for name, view in self.views.items()},
        }

    def facts(self, config: RetrievalConfig) -> dict[str, Any]:
        return {
            "in_features": {name: view.width for name, view in self.views.items()},
            "sequences": self._sequences,
            "has_parts": all(view.kind == "stories" for view in self.views.values()),
            "num_samples": self.count,
        }

    def defaults(self, config: RetrievalConfig) -> dict[str, Any]:
        defaults = sized_defaults(self.count, are_vectors=not self._sequences)
        return defaults | {"monitor": "map" if self.by_class else "loss"}

    def output_layers(self, model: Any) -> list[Any]:
        """COOT ends in layer norms, which a GPU's autocast leaves in fp32."""
        return [side.head[-1] for side in model.children() if isinstance(side, Tower)]

    def task(self, config: RetrievalConfig) -> Retrieval:
        size = config.batch_size if isinstance(config.batch_size, int) else self.count
        names = [spec.type for spec in config.metrics or () if spec.is_built_in]
        names += [config.monitor.metric] if config.monitor else []
        depths = tuple(filter(None, map(recall_depth, names)))
        scoring = Scoring(tuple(self.views), self.by_class, size, depths)
        return Retrieval(self._objective(config), scoring)

    def query(
        self, source: Any, output: Output, options: Options, held_out: Callable[[], Samples]
    ) -> Any:
        if output != "prediction" and not options:
            return source  # embedding a view needs no gallery, and so none of the run's own data
        own = cache(held_out)  # each member of an ensemble asks
        return Query(source, options.get("gallery"), options.get("top"), own)

    def read(self, source: Any, *, labelled: bool) -> Samples:
        intake = Intake(self.views, self.add_stop_frame)
        if not labelled:
            search = intake.search(source if isinstance(source, Query) else Query(source))
            return Samples(Batches(self.views, search.items), search)
        pairs = intake.pairs(source)
        if self.by_class and pairs.labels is None:
            raise DataError("this run's relevance is by class, so scoring needs `labels`")
        require_rivals(pairs, "the data", by_class=self.by_class)
        return self._samples(pairs)

    def predictions(self, samples: Samples, infer: Infer, output: Output) -> Any:
        if output == "prediction":
            return samples.origin.table(infer("raw"))
        return infer(output)

    def attachments(self, samples: Samples, infer: Infer) -> dict[str, bytes]:
        search = Search(samples.origin.items, samples.origin.asking, _SAVED_TOP)
        write_delimited(search.table(infer("raw"), _SAVED_QUERIES), text := io.StringIO())
        return {"-nearest.csv": text.getvalue().encode()}

    def keys(self, samples: Samples) -> Any:
        return samples.origin.keys()

    def graph(self, config: RetrievalConfig) -> RetrievalGraph:
        return RetrievalGraph(self.views)

    @property
    def _sequences(self) -> list[str]:
        return [name for name, view in self.views.items() if view.kind != "vectors"]

    def _samples(self, pairs: Pairs, *, is_trained_on: bool = False) -> Samples:
        data = dataset(self.views, pairs.views, pairs.targets(), is_trained_on=is_trained_on)
        return Samples(data, Search(pairs.views, tuple(self.views)))

    def _objective(self, config: RetrievalConfig) -> Objective:
        spec = config.loss
        if not spec.is_built_in:
            # A live loss was not saved, which matters only once something is to be scored.
            is_lost = is_placeholder(spec.type)
            own = (lambda *_: spec.target()) if is_lost else spec.bind(self.facts(config))
            return Objective(own, float(self.by_class))
        options = spec.arguments
        classes, cluster, cycle = (options.pop(key) for key in ("classes", "cluster", "cycle"))
        if classes == "auto":
            classes = 1.0 if self.by_class else _CLASS_SHARE * self.has_labels
        elif classes and not self.has_labels:
            raise ConfigError("loss.classes needs `labels` in data.train")
        if options.get("temperature") == "auto":
            options["temperature"] = by_size(self.count, 0.2, 0.07)
        contrast = info_nce if spec.type == "infonce" else max_margin
        return Objective(partial(contrast, **options), classes, cluster, cycle)
