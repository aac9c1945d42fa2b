"""A table's splits as the tabular family encodes them, before they become tensors."""

from types import SimpleNamespace

from stoker.experiment.plan import resolve
from stoker.tasks.prepare import OpenData


def encoded_tables(**data):
    config = resolve({"task": "tabular", "data": data})
    prepared = OpenData(config).prepare(config.data)
    splits = {name: samples.origin for name, samples in prepared.splits.items()}
    return SimpleNamespace(
        encoder=prepared.family.state, splits=splits, notes=prepared.notes, roles=prepared.roles
    )
