"""`stoker find-lr`: a short training under a rising rate, which shows where the loss falls."""

import copy
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from stoker.config.compose import ConfigSource, Overrides, compose
from stoker.config.schema import ExperimentConfig
from stoker.distributed.world import World
from stoker.engine.events import Event
from stoker.engine.task import Task
from stoker.errors import ConfigError, TrainingError
from stoker.experiment.console import speaking
from stoker.experiment.data_cache import DataCache
from stoker.experiment.named_weights import with_named_weights
from stoker.experiment.plan import find_sources, resolve_document
from stoker.experiment.run import run
from stoker.experiment.run_store import RunStore
from stoker.identity.job import Job
from stoker.runs.selection import runs_root

_UNSET = ("sweep", "seeds", "folds", "epochs", "early_stopping", "eval_every", "ema", "swa")
_FEWEST_STEPS = 20
_WINDOW = 0.05  # of the steps, on either side of one, over which its loss is smoothed
_DIVERGED = 4.0  # times the size of the first losses, by which a later one exceeds them
_BELOW_THE_LOWEST = 10.0  # at the lowest loss the rate is about to be too high


@dataclass(frozen=True)
class RangeTest:
    rates: Sequence[float] = field(repr=False)
    losses: Sequence[float] = field(repr=False)
    """Of each step's batch."""
    smoothed: Sequence[float] = field(repr=False)
    suggestion: float | None
    """A tenth of the rate at the lowest smoothed loss. None where the loss never clearly fell."""


def find_lr(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    lowest: float = 1e-6,
    highest: float = 10.0,
    steps: int = 100,
    runs: str | Path | None = None,
) -> RangeTest:
    """Trains for `steps` while the rate rises from `lowest` to `highest`, or the loss diverges.

    Nothing is written, and a live model is left as it was. Parameter groups keep their ratios.
    """
    if not 0 < lowest < highest < math.inf or steps < _FEWEST_STEPS:
        raise ConfigError(
            f"a range test needs 0 < lowest < highest, and {_FEWEST_STEPS} steps or more"
        )
    rates, watcher = np.geomspace(lowest, highest, steps).tolist(), _Watcher(steps)

    def schedule(optimizer: Any) -> LambdaLR:
        if not (first := optimizer.defaults.get("lr")):
            raise ConfigError("a range test needs an optimiser that has a rate, `lr`, above 0")
        return LambdaLR(optimizer, lambda step: rates[min(step, steps - 1)] / first)

    changes: dict[str, Any] = dict.fromkeys((*_UNSET, "time_limit"))
    changes |= {"steps": steps, "schedule": {"type": schedule, "warmup": None}, "devices": 1}
    changes |= {"log_every": "1 step", "compile": False, "callbacks": [watcher], "trackers": []}
    document = with_named_weights(compose(config, overrides, changes), runs_root(runs))
    tested = _with_copies(resolve_document(document))
    if tested.optimizers:
        raise ConfigError("a range test varies one rate, and `optimizers` have one each")
    job = Job(tested, None, find_sources(tested), most_batches=1)
    try:
        with speaking(0), suppress(_Over):
            run([job], [RunStore()], World(), DataCache())
    except TrainingError:
        if len(watcher.losses) < 2:  # not the rate's doing
            raise
    return _read(rates[: len(watcher.losses)], watcher.losses, round(_WINDOW * steps))


class _Over(Exception):
    """Ends the run before it would be scored."""


class _Watcher:
    def __init__(self, steps: int) -> None:
        self.losses: list[float] = []
        self._first = steps // 10

    def on_log(self, event: Event) -> None:
        self.losses.append(loss := event.metrics["loss"])
        first = self.losses[: self._first]
        limit = max(first) + _DIVERGED * max(map(abs, first))
        if loss > limit or event.step == event.total_steps:
            raise _Over


def _with_copies(config: ExperimentConfig) -> ExperimentConfig:
    """Of the live objects that learn, in one go, as they may share parts."""
    specs = {key: spec for key in ("model", "task", "loss") if (spec := getattr(config, key))}
    live = {k: spec.type for k, spec in specs.items() if isinstance(spec.type, nn.Module | Task)}
    copies = {k: specs[k].model_copy(update={"type": v}) for k, v in copy.deepcopy(live).items()}
    return config.model_copy(update=copies)


def _read(rates: list[float], losses: list[float], reach: int) -> RangeTest:
    # Centred, as a running average would put the lowest loss at too high a rate.
    windows = [losses[max(step - reach, 0) : step + reach + 1] for step in range(len(losses))]
    smoothed = [float(np.mean(each)) for each in windows]
    best, start = int(np.argmin(smoothed)), losses[: 4 * reach]
    # The batches' own noise, which differences of neighbours show whatever the trend.
    noise = np.median(abs(np.diff(start))) / math.sqrt(len(windows[best]))
    has_fallen = smoothed[best] < np.mean(start) - 4 * noise
    suggestion = float(f"{rates[best] / _BELOW_THE_LOWEST:.2g}") if has_fallen else None
    return RangeTest(rates, losses, smoothed, suggestion)
