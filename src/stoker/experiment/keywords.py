"""The config's training keys as keyword arguments, so that editors can complete them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

Auto = Literal["auto"]
Section = Mapping[str, Any]
Typed = str | Section | Callable[..., Any] | object
"""A built-in name, `file.py:Name`, a mapping with a `type`, or a live object."""


class TrainingKeywords(TypedDict, total=False):
    """A test keeps these equal to the fields of `TrainingConfig`, which explains them."""

    loss: Typed
    metrics: Sequence[Typed] | Mapping[str, Typed]
    optimizer: Typed
    optimizers: Mapping[str, Section]
    schedule: Typed
    epochs: int
    steps: int
    batch_size: int | Auto
    micro_batch: int
    eval_batch_size: int | Auto
    shuffle: bool | Auto
    drop_last: bool | Auto
    collate: Typed
    input_dtype: Any
    target_dtype: Any
    clip_norm: float
    clip_value: float
    ema: float
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    weights: str | Path
    freeze: str | Sequence[str] | Section
    monitor: str | Section
    early_stopping: str | Section | None
    eval_every: str | Section
    seed: int
    sync_bn: bool
    log_every: str
    checkpoint: Section
    device: Any
    devices: int | Auto
    find_unused_parameters: bool
    workers: int | Auto
    threads: int | Auto
    compile: bool | Auto
    deterministic: bool | Auto
    callbacks: Sequence[Typed]
    trackers: Sequence[Typed]
