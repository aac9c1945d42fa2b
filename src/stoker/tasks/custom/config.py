"""The config for the user's own data, model and Task. No torch."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import PlainValidator, ValidationInfo

from stoker.family.config import (
    Component,
    FamilyConfig,
    Given,
    Problem,
    Section,
    SetName,
    Split,
    WrittenAs,
    commented,
    existing,
    is_placeholder,
    is_reference,
    path_from,
)

MOST_FIELDS = 8
"""A longer list holds samples."""


class DataSpec(Component):
    noun: ClassVar[str] = "data set"


def _data(value: Any, info: ValidationInfo) -> Any:
    """Code that builds data, a file of arrays, or the data itself."""
    is_maker = callable(value) and (isinstance(value, type) or not hasattr(value, "__len__"))
    is_code = is_reference(value) or is_placeholder(value) or is_maker
    if is_code or (type(value) is dict and "type" in value):
        return DataSpec.model_validate(value, context=info.context)
    if isinstance(value, str):
        return existing(value, info)
    if value is None or isinstance(value, bool | int | float):
        raise ValueError(f"expected file.py:Name or a file of arrays, not {value!r}")
    if type(value) is list:  # reading a config has made lists of its tuples
        are_samples = len(value) > MOST_FIELDS
        value = [_as_tuple(sample) for sample in value] if are_samples else tuple(value)
    return value if isinstance(value, Given) else Given(value)


def _as_tuple(sample: Any) -> Any:
    return tuple(sample) if type(sample) is list else sample


def _held_out(value: Any, info: ValidationInfo) -> Any:
    if type(value) in (int, float) or (
        type(value) is dict and value.keys() & {"share", "where", "folds"}
    ):
        return Split.model_validate(value, context=info.context)
    return None if value is None else _data(value, info)


Data = Annotated[Any, PlainValidator(_data), WrittenAs(Path | DataSpec)]
HeldOut = Annotated[Any, PlainValidator(_held_out), WrittenAs(Split | DataSpec | None)]


class CustomData(Section):
    train: Data
    """A data set or a function as `file.py:Name`, with its arguments, or a file of arrays."""
    valid: HeldOut = None
    """Picks the weights: data as for `train`, or a part of it."""
    test: HeldOut = None
    """Scored once, with the chosen weights."""
    positive: str | int | bool | None = None
    """Of two classes, the one that binary metrics are about. By default 1, or else the rarer."""
    split_seed: int = 0
    """Decides the splits, so that runs with different seeds can be paired."""


class CustomConfig(FamilyConfig):
    family: ClassVar[str] = "stoker.tasks.custom.family:CustomFamily"
    defaults: ClassVar[Mapping[str, Any]] = {"optimizer": {"type": "adamw"}}
    builds_data: ClassVar[bool] = True
    has_own_datasets: ClassVar[bool] = True

    data: CustomData
    valid_sets: dict[SetName, Data] | None = None
    """Further data by name, each scored at every validation as a split of that name."""

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        yield from super().conflicts(given)
        task = given.get("task")
        name = task.get("type") if isinstance(task, dict) else task
        if isinstance(name, str) and name.lower() == "custom":
            return
        if given.get("loss") is not None:
            yield ("loss",), "your own task computes the loss, so this would have no effect"

    @classmethod
    def starter(cls, data: Path | None, folder: Path) -> str:
        train = path_from(folder, data) if data else "dataset.py:Samples"
        lines = [
            commented("task: custom", "or your own stoker.Task, as task.py:MyTask"),
            "data:",
            commented(f"  train: {train}", "a Dataset, a function that returns data, or an .npz"),
            commented("  valid: 0.1", "a share, or data of its own"),
            commented("model: {type: model.py:Net}", "further keys are its arguments"),
            commented("loss: mse", "or cross_entropy, bce, loss.py:name"),
            "optimizer: {type: adamw, lr: 1e-3}",
            "epochs: 10",
            "batch_size: 32",
        ]
        return "\n".join(lines) + "\n"
