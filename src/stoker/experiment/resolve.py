"""Every `auto`, resolved by rule from the model, the data and the machine. Never by timing."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from stoker.accel.policy import has_small_kernels
from stoker.config.components import Component, Reference, leaves
from stoker.config.document import Origin, from_python
from stoker.config.schema import ExperimentConfig, TrainingConfig, validate
from stoker.config.writing import plain
from stoker.data.batches import tensors_of
from stoker.data.cached import CachedDataset
from stoker.data.loaders import as_tensors, dataset_of, has_own_sampler, is_stream, loader_shuffles
from stoker.data.own_state import reading_undone
from stoker.data.workers import can_start_unasked
from stoker.distributed.world import World
from stoker.engine.flops import SMALL_MODEL, count_weights, is_light
from stoker.errors import ConfigError
from stoker.experiment.build import Setup
from stoker.experiment.hardware import usable_cores
from stoker.state.randomness import borrowed_generators
from stoker.tasks.config import FamilyConfig
from stoker.tasks.family import Family

C = TypeVar("C", bound=TrainingConfig)

_UNSET_IS_AUTO = ("epochs", "loss", "metrics", "monitor", "eval_every", "log_every")
_ONE_THREAD_WORK = 10_000_000  # parameters × samples, below which threads cost more than they save


def resolve_for_data(
    config: ExperimentConfig,
    train: Any,
    family: Family[Any],
    began: Mapping[str, Any],
    world: World,
) -> ExperimentConfig:
    """What the run `began` with comes first, then the family's rules, then the general ones."""
    anew = {"device", "devices", "compile", "workers", "micro_batch"}
    if began.get("threads", 0) > torch.get_num_threads() or began.get("devices") != world.size:
        anew.add("threads")  # fewer cores than there were, or shared out otherwise
    kept = {key: value for key, value in began.items() if key not in anew}
    return settle(config, _batching(config, train) | family.defaults(config) | kept)


def resolve_for_model(
    config: ExperimentConfig, model: nn.Module, data: Any, device: torch.device, world: World
) -> ExperimentConfig:
    """What is left once the model is built and the batch size is known."""
    return settle(config, _execution(config, model, data, device, world))


def resolved_values(given: ExperimentConfig, settled: ExperimentConfig) -> dict[str, Any]:
    return {
        key: plain(value)
        for key, value in settled.written().items()
        if _is_open(given, key) and not _is_open(settled, key)
    }


def _is_open(config: TrainingConfig, key: str) -> bool:
    if key not in TrainingConfig.model_fields or (key == "epochs" and config.steps is not None):
        return False
    if isinstance(value := getattr(config, key), Component):
        return value.is_open
    return (isinstance(value, str) and value == "auto") or (value is None and key in _UNSET_IS_AUTO)


def settle(config: C, values: Mapping[str, Any]) -> C:
    """The config with these values, for those of the keys that it leaves open."""
    wanted = {key: value for key, value in values.items() if _is_open(config, key)}
    if config.loss and config.loss.is_open:
        wanted["loss"] = config.loss.over(wanted.get("loss"))
    checked = validate(TrainingConfig, from_python(wanted, Origin("the defaults")))
    # They may come from a run's record, which anyone could have written. No rule names code.
    for key, value in leaves(checked.written()):
        if isinstance(value, Reference):
            raise ConfigError(
                f"this run's run.json names Python code ({value}) as auto.{key}, which Stoker "
                "never writes there, and so never runs. Remove that entry, or train anew."
            )
    return config.model_copy(update={key: getattr(checked, key) for key in wanted})


def _batching(config: TrainingConfig, train: Any) -> dict[str, Any]:
    """A loader has settings of its own, which the config must not contradict."""
    if is_stream(train) and config.steps is None:
        raise ConfigError("a stream has no length, so set `steps` in place of `epochs`")
    if is_stream(train) and config.shuffle is True:
        raise ConfigError("shuffle: a stream can only be read in its own order")
    if not isinstance(train, DataLoader):
        # A plain iterable yields whole batches, unless it is given a batch size.
        has_samples = isinstance(train, IterableDataset) or not is_stream(train)
        size = {"batch_size": 32} if has_samples else {}
        return size | {"epochs": 10, "shuffle": not is_stream(train), "drop_last": False}
    own: dict[str, Any] = {"batch_size": train.batch_size, "drop_last": train.drop_last}
    own["shuffle"] = None if has_own_sampler(train) else loader_shuffles(train)
    for key, value in own.items():
        if not _is_open(config, key) and getattr(config, key) != value:
            theirs = f"has {key}={value}" if value is not None else "decides that itself"
            raise ConfigError(f"{key} is {getattr(config, key)}, but the loader {theirs}. Set one.")
    return {"epochs": 10} | {key: value for key, value in own.items() if value is not None}


def _execution(
    config: ExperimentConfig, model: nn.Module, data: Any, device: torch.device, world: World
) -> dict[str, Any]:
    weights, light, tensors = count_weights(model), is_light(model), as_tensors(data)
    batch = config.batch_size if isinstance(config.batch_size, int) else 32
    rows = config.micro_batch if isinstance(config.micro_batch, int) else -(-batch // world.size)
    row = tensors_of(tensors[0])[0] if tensors else None
    # A light model on rows of numbers: its work and its memory can be told from its size.
    width = (
        row.numel()
        if light and row is not None and row.ndim <= 1 and row.is_floating_point()
        else math.inf
    )
    if width < math.inf:
        is_tiny = weights * rows < _ONE_THREAD_WORK
    else:
        is_tiny = config.threads == "auto" and has_small_kernels(model, rows, lambda: _sample(data))
    return {
        "devices": world.size,
        "precision": "bf16" if _suits_bf16(config, model, device) else "fp32",
        "threads": 1 if is_tiny else all_threads(world),
        "eval_batch_size": max(rows, 1024) if width <= 256 and not config.micro_batch else rows,
        "workers": 0
        if light and not isinstance(data, DataLoader)
        else _workers(data, device, world),
    }


def _sample(data: Any) -> list[Tensor]:
    """The first one's tensors. None, unless it can be read without a trace."""
    if tensors := as_tensors(data):
        return tensors_of(tensors[0])
    if is_stream(data) or isinstance(data, CachedDataset):
        return []
    dataset = dataset_of(data)
    # A fault in the data shows again in the first step, with its place.
    with suppress(Exception), borrowed_generators(), reading_undone(dataset):
        return tensors_of(dataset[0])
    return []


def _suits_bf16(config: ExperimentConfig, model: nn.Module, device: torch.device) -> bool:
    """Never for the user's own model: only its author knows what in it can bear 8 bits."""
    return (
        device.type == "cuda"
        and config.model.is_built_in
        and cast(FamilyConfig, config).family_class().suits_bf16
        and count_weights(model) >= SMALL_MODEL
        and all(p.dtype == torch.float32 for p in model.parameters())
        and torch.cuda.is_bf16_supported(including_emulation=False)
    )


def threads_for_stack(setup: Setup, members: int) -> int:
    work = members * count_weights(setup.model) * (setup.resolved.batch_size or 1)
    return min(max(work // _ONE_THREAD_WORK, setup.resolved.threads), all_threads(setup.world))


def threads_for_trial(setup: Setup) -> int:
    """A search has four or more to train side by side, which serves a small model better."""
    if not (is_light(setup.model) and setup.device.type == "cpu" and setup.world.size == 1):
        return setup.resolved.threads
    return min(setup.resolved.threads, max(all_threads(setup.world) // 4, 1))


def all_threads(world: World) -> int:
    return min(torch.get_num_threads(), _cores(world))


def _workers(data: Any, device: torch.device, world: World) -> int:
    """Workers pay only with cores to spare, and a step that outlasts the hand-over of a batch."""
    if isinstance(data, DataLoader):
        return data.num_workers
    if (
        as_tensors(data)
        or is_stream(data)
        or isinstance(data, CachedDataset)
        or not can_start_unasked(data)
    ):
        return 0
    return min(_cores(world) // 4 if device.type == "cpu" else _cores(world) - 1, 8)


def _cores(world: World) -> int:
    """This process's share of them."""
    return world.cores or len(usable_cores())
