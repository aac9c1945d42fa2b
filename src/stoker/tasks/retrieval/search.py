"""Each query's nearest items."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
import pandas as pd
import torch

from stoker.metrics.retrieval import nearest
from stoker.tasks.retrieval.items import Floats, Items
from stoker.tasks.retrieval.pairs import are_new

TOP: Final = 10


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
            asked, gallery = self.keys_of(view)[:most_queries], self.keys_of(other)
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
        own = {f"{view}_keys": self.keys_of(view) for view in self.items}
        first, *others = own.values()
        return first if all(np.array_equal(first, each) for each in others) else own

    def keys_of(self, view: str) -> Any:
        return self.items[view].keys
