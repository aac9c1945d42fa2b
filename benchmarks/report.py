"""A race's results, as a table and as JSON."""

import os
import platform
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import distributions
from typing import Any

import torch
from rich import box
from rich.table import Table

from benchmarks.race import Standing

_PACKAGES = ("stoker", "torch", "lightning", "pytorch-ignite", "accelerate", "skorch")


def summarise(standings: Sequence[Standing]) -> dict[str, dict[str, Any]]:
    """Each contender's record. A ratio is its time over Stoker's: above 1, Stoker is faster."""
    records = {standing.contender: asdict(standing) for standing in standings}
    sound = {standing.contender: standing for standing in standings if not standing.faults}
    for name, record in records.items():
        if name not in sound:
            del record["cold_seconds"]
            continue
        cold, warm = sound[name].cold_us_per_step, sound[name].warm_us_per_step
        record |= {"cold_us_per_step": cold, "warm_us_per_step": warm}
        if stoker := sound.get("stoker"):
            record["cold_ratio"] = cold / stoker.cold_us_per_step
            record["warm_ratio"] = warm / stoker.warm_us_per_step
    return records


def table(title: str, records: dict[str, dict[str, Any]]) -> Table:
    columns = {
        "warm µs/step": ("warm_us_per_step", "{:,.0f}"),
        "warm ratio": ("warm_ratio", "{:.2f}×"),
        "cold µs/step": ("cold_us_per_step", "{:,.0f}"),
        "cold ratio": ("cold_ratio", "{:.2f}×"),
        "updates": ("updates", "{:,}"),
        "loss": ("loss_after", "{:.4f}"),
    }
    result = Table("", title=title, caption="ratio: Stoker's speed over the row's", box=box.SIMPLE)
    for heading in columns:
        result.add_column(heading.replace(" ", "\n"), justify="right")
    for name, record in records.items():
        values = (record["fits"][-1] if record["fits"] else {}) | record
        cells = (
            form.format(values[key]) if key in values else "–" for key, form in columns.values()
        )
        result.add_row(name, *cells)
    return result


def machine() -> dict[str, Any]:
    return {
        "platform": platform.platform(),
        "cpus": os.cpu_count(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch_threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "versions": {each.name: each.version for each in distributions() if each.name in _PACKAGES},
    }
