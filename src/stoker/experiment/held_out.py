"""The files that a finished run keeps about its held-out samples."""

from dataclasses import replace
from functools import partial
from typing import Any

from stoker.distributed.world import World
from stoker.experiment.build import Setup
from stoker.tasks.family import Prepared


def held_out_files(setup: Setup, prepared: Prepared) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    alone, pipeline = replace(setup, world=World()), setup.pipeline
    for name, samples in prepared.splits.items():
        if name == "train" or setup.most_batches:
            continue
        infer = alone.infer(samples, labelled=True)
        files = pipeline.attachments(samples, infer)
        files |= pipeline.drawings(samples, partial(alone.collect, labelled=True))
        tables |= {name + end: file for end, file in files.items()}
        if (table := pipeline.record(samples, infer)) is not None:
            tables[name] = table
            tables |= {f"{name}-{kind}": part for kind, part in pipeline.summaries(table).items()}
    return tables
