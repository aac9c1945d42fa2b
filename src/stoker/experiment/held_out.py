"""The files that a finished run keeps about its held-out samples."""

import json
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from stoker.distributed.world import World
from stoker.experiment.build import Setup
from stoker.metrics.error_sizes import fit_error_size
from stoker.tasks.family import Prepared
from stoker.tasks.supervised import Supervised


def held_out_files(setup: Setup, prepared: Prepared) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    alone, family = replace(setup, world=World()), setup.family
    for name, samples in prepared.splits.items():
        if name == "train" or setup.most_batches:
            continue
        infer = alone.infer(samples, labelled=True)
        files = family.attachments(samples, infer)
        files |= family.drawings(samples, partial(alone.collect, labelled=True))
        tables |= {name + end: file for end, file in files.items()}
        if (table := family.record(samples, infer)) is not None:
            tables[name] = table
            tables |= {f"{name}-{kind}": part for kind, part in family.summaries(table).items()}
    return tables | _error_sizes(setup, prepared, tables)


def _error_sizes(setup: Setup, prepared: Prepared, tables: dict[str, Any]) -> dict[str, Any]:
    """For intervals. They learn from test samples only where those check no intervals."""
    splits = [name for name in ("valid", "test") if name in tables]
    if not splits or not isinstance(setup.task, Supervised) or setup.task.output.has_classes:
        return {}
    import pandas as pd

    from stoker.runs.predictions import ERROR_SIZES, Predictions

    try:
        whole = Predictions.of(pd.concat([tables[name] for name in splits], ignore_index=True))
    except ValueError:  # a family's own kind of table
        return {}
    errors, count = whole.residuals().astype(float), len(tables[splits[0]])
    if getattr(setup.config.data.test, "fold", None) is None:
        errors[count:] = np.nan
    models, sizes = {}, whole.table.iloc[:, :1].copy()
    for name, own in zip(whole.predicted, errors.T, strict=True):
        each = zip(*(setup.family.covariates(prepared.splits[n]) for n in splits), strict=True)
        joined = ((parts[0][0], np.concatenate([v for _, v in parts])) for parts in each)
        model, found = fit_error_size(chain([("", whole.table[name].to_numpy())], joined), own)
        models[name], sizes[name] = asdict(model), found.round(5).clip(min=1e-5)
    parts = zip(splits, (sizes[:count], sizes[count:]), strict=False)
    saved = {"models": models, "sizes": {split: part.to_dict("list") for split, part in parts}}
    return {ERROR_SIZES: json.dumps(saved).encode()}
