"""New data for a trained model, in any form that `predict` takes, and its nearest items."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any, Final

import numpy as np
import pandas as pd
import torch

from stoker.errors import ConfigError, DataError
from stoker.family.config import Origin, from_python, locate, unknown, validate
from stoker.family.training import Samples
from stoker.tasks.retrieval.data import Preprocessor
from stoker.tasks.retrieval.discovery import describe
from stoker.tasks.retrieval.features import Floats, Items
from stoker.tasks.retrieval.locators import Locator, PairFiles, named_view
from stoker.tasks.retrieval.pairs import PairReader, Pairs, are_new, with_keys
from stoker.tasks.retrieval.ranks import nearest

TOP: Final = 10
_UNNAMED = "unnamed"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Search:
    items: Mapping[str, Items]
    """By view, with their keys."""
    asking: tuple[str, ...]
    """The views whose items are queries."""
    top: int = TOP

    def table(self, embeddings: Mapping[str, Floats], most_queries: int | None = None) -> Any:
        """A row for each query and rank, in the queries' order."""
        tables = []
        for view in self.asking:
            (other,) = self.items.keys() - {view}
            asked, gallery = self._keys_of(view)[:most_queries], self._keys_of(other)
            distinct = np.flatnonzero(are_new(gallery, self.items[other]))
            queries = torch.from_numpy(embeddings[view][:most_queries])
            items = torch.from_numpy(embeddings[other][distinct])
            scores, places = nearest(queries, items, self.top)
            count = places.shape[1]
            columns = {
                "direction": f"{view}_to_{other}",
                "query": asked.repeat(count),
                "rank": np.tile(np.arange(1, count + 1), len(asked)),
                "prediction": gallery[distinct[places.flatten().numpy()]],
                "score": scores.flatten().numpy(),
            }
            tables.append(pd.DataFrame(columns))
        table = pd.concat(tables, ignore_index=True)
        mixed = [name for name in ("query", "prediction") if table[name].dtype == object]
        return table.astype(dict.fromkeys(mixed, str))

    def keys(self) -> Any:
        """One array if the views share their keys, and else one for each."""
        own = {f"{view}_keys": self._keys_of(view) for view in self.items}
        first, *others = own.values()
        return first if all(np.array_equal(first, each) for each in others) else own

    def _keys_of(self, view: str) -> Any:
        return self.items[view].keys


@dataclass(frozen=True)
class Query:
    source: Any
    gallery: Any = None
    top: int | None = None
    own: Callable[[], Samples] | None = None
    """The run's held-out samples, which are searched where nothing else is given."""


@dataclass(frozen=True)
class QueryReader:
    views: Mapping[str, Preprocessor]
    add_stop_frame: int

    def pairs(self, source: Any) -> Pairs:
        files = self._named(self._files(source))
        if len(files.views) != 2:
            raise DataError(
                f"scoring needs both {' and '.join(self.views)}. Give a file with an array for "
                "each, or a YAML file that names them as a config's split does."
            )
        return self._reader(files).pairs()

    def search(self, query: Query) -> Search:
        if query.top is not None and not (isinstance(query.top, int) and query.top > 0):
            raise ConfigError(f"top: expected a whole number above 0, not {query.top!r}")
        items, top = self._items(query.source), query.top or TOP
        asking = tuple(items)
        if query.gallery is not None and len(asking) > 1:
            raise DataError(
                f"the queries hold both {' and '.join(asking)}. With a gallery, give one of them."
            )
        if len(asking) == 1 and (query.gallery is not None or query.own is not None):
            (other,) = self.views.keys() - items.keys()
            items[other] = self._gallery(query, other)
        return Search({name: items[name] for name in self.views if name in items}, asking, top)

    def _gallery(self, query: Query, view: str) -> Items:
        if query.gallery is not None:
            found = self._items(query.gallery, view)
            if view not in found:
                raise DataError(
                    f"the gallery should hold {view}, the view that the queries are not"
                )
            return found[view]
        assert query.own is not None
        try:
            items: Items = query.own().origin.items[view]
        except (ConfigError, DataError) as error:
            raise DataError(
                f"there is no gallery to search: {error}\nGive one, with --gallery or gallery=."
            ) from None
        log.info("Searching the run's %s held-out %s items.", f"{len(items):,}", view)
        return items

    def _items(self, source: Any, likely: str | None = None) -> dict[str, Items]:
        files = self._files(source)
        if likely and len(files.views) == 1 and not files.views.keys() & self.views.keys():
            files = _renamed(files, [likely])
        return self._read(self._named(files))

    def _read(self, files: PairFiles) -> dict[str, Items]:
        found = {}
        for name, items in self._reader(files).views().items():
            found[name] = with_keys(self.views[name].conform(name, items, is_paired=False))
            if found[name].kind == "stories" != items.kind:
                log.warning(
                    "Each %s of %s is taken as one part, where those of training had several. "
                    "Give COOT's meta file, or the folder that holds it, for its segments.",
                    name,
                    items.title,
                )
        return found

    def _reader(self, files: PairFiles) -> PairReader:
        columns = {name: view.columns for name, view in self.views.items()}
        return PairReader(files, columns, self.add_stop_frame)

    def _named(self, files: PairFiles) -> PairFiles:
        """Views under other names are told apart by their shapes."""
        if files.views and files.views.keys() <= self.views.keys():
            return files
        if not 0 < len(files.views) <= 2 or files.views.keys() & self.views.keys():
            stray = min(files.views.keys() - self.views.keys(), default="")
            raise DataError(unknown("view", stray, self.views))
        names, fitting, faults = list(self.views), [], []
        for order in (names, names[::-1]):
            try:
                self._read(named := _renamed(files, order))
                fitting.append(named)
            except DataError as error:
                faults.append(str(error))
        if not fitting:
            raise DataError("; and ".join(dict.fromkeys(faults)))
        if len(fitting) > 1:
            raise DataError(
                f"{' and '.join(names)} have the same shape, so say which this is, as in "
                f"{names[0]}=features.npy, or from Python {{{names[0]!r}: features}}"
            )
        return fitting[0]

    def _files(self, source: Any) -> PairFiles:
        section: dict[str, Any]
        if isinstance(source, str | PathLike):
            view, rest = named_view(str(source))
            if view is not None and view not in self.views:
                raise DataError(unknown("view", view, self.views))
            if view is None and locate(rest).exists():
                section = describe(locate(rest), "test", self.views)
            else:
                section = {"views": {view or _UNNAMED: rest}}
        elif isinstance(source, Mapping):
            roles = {key: source[key] for key in source if key in PairFiles.model_fields}
            section = {"views": {k: v for k, v in source.items() if k not in roles}} | roles
        elif isinstance(source, tuple) and len(source) in (2, 3):
            section = {"views": dict(zip(self.views, source, strict=False))}
            section |= {"labels": source[2]} if len(source) == 3 else {}
        else:
            section = {"views": {_UNNAMED: source}}
        return validate(PairFiles, from_python(_with_lists_whole(section), Origin("")))


def _renamed(files: PairFiles, names: list[str]) -> PairFiles:
    return files.model_copy(update={"views": dict(zip(names, files.views.values(), strict=False))})


def _with_lists_whole(value: Any) -> Any:
    """A list here is data, and may be far longer than a config may."""
    if isinstance(value, Mapping):
        return {k: v if k == "path" else _with_lists_whole(v) for k, v in value.items()}
    return Locator(path=value) if isinstance(value, list) and value else value
