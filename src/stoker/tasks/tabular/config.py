"""The config of the tabular task, and how a table is trained on by default. No torch."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Final, Literal

from pydantic import BeforeValidator, Field

from stoker.family.config import (
    Chance,
    Count,
    FamilyConfig,
    Fraction,
    ModelSpec,
    Problem,
    Section,
    listed,
)
from stoker.tasks.tabular.spec import TabularData

DEFAULTS: Final[dict[str, Any]] = {
    "optimizer": {"type": "adamw", "lr": 5e-3, "weight_decay": 0.5, "betas": [0.9, 0.95]},
    "schedule": {"type": "cosine", "warmup": "5%"},
    "ema": 0.995,
}
CADENCE: Final[dict[str, Any]] = {
    "log_every": "2%",
    "eval_every": {"every": "2%", "after": "20%", "then": "5%"},
}
"""For many short epochs. A noisy table is at its best early."""
_FEWEST_UPDATES = 400
_SUITS_TREES: Final[dict[str, tuple[Any, ...]]] = {  # among the keys of `loss` and `output`
    "ignore_index": (-100,),
    "link": ("identity", "log"),
    "values": ("logits",),
}


def sized_defaults(num_samples: int, in_features: int) -> dict[str, int]:
    """The `epochs` and `batch_size` for this many training rows and encoded columns.

    Both the work and the batch grow as the square root of the rows: 100 rows get 150 updates,
    15,000 get 61 epochs in batches of 1,024, and 5 million get 3 epochs in batches of 4,096.
    """
    row_cost = max(in_features / 128, 1)  # beyond this width, the first layer is most of the work
    epochs = round(7500 / math.sqrt(num_samples * row_cost))
    batch_size = 2 ** round(math.log2(8 * math.sqrt(num_samples)))
    return {"epochs": min(max(epochs, 3), 150), "batch_size": min(max(batch_size, 256), 4096)}


def ensemble_defaults(num_samples: int, in_features: int, members: int) -> dict[str, int]:
    """As `sized_defaults`. A row trains one member at a time, so both grow with the members."""
    passes = min(max(1500 / math.sqrt(num_samples * max(in_features / 128, 1)), 0.75), 20)
    rows_each = min(max(2 * math.sqrt(num_samples), 64), 1024)
    steps = math.ceil(num_samples / (members * rows_each))  # in an epoch, all of about one size
    # Rounded up, so that folds which differ by a row agree, and can be stacked.
    batch_size = 8 * members * math.ceil(num_samples / (8 * members * steps))
    epochs = max(round(members * passes), math.ceil(_FEWEST_UPDATES / steps))
    return {"epochs": epochs, "batch_size": batch_size}


def label_smoothing(num_samples: int, *, is_ensemble: bool = False) -> float:
    """The smoothing for cross-entropy: as if ten rows had random labels, and at most 0.05.

    A small table is soon separated perfectly, and its probabilities would then grow overconfident.
    On a large one this is too slight to bias the probability of a rare class.
    """
    doubted = 2 if is_ensemble else 10  # whose members stop before they are too sure
    return min(doubted / num_samples, 0.05)


Activation = Literal["relu", "gelu", "silu", "tanh", "elu", "selu", "mish", "leaky_relu"]


class MLPOptions(Section):
    """A plain multilayer perceptron. With `hidden: []` it is a linear model."""

    hidden: Annotated[list[Count], BeforeValidator(listed)] = Field([256, 256])
    """The width of each hidden layer."""
    dropout: Fraction = 0.0
    """The chance that a unit is dropped in training."""
    batch_norm: bool = False
    """Normalise each hidden layer over the batch."""
    activation: Activation = "relu"
    """What follows each hidden layer."""


class EnsembleOptions(Section):
    """Small MLPs in one module, which see each number through waves and ramps."""

    hidden: Annotated[list[Count], BeforeValidator(listed)] = Field([128, 128, 128])
    """The width of each hidden layer."""
    members: Count = 8
    """How many MLPs are averaged."""
    dropout: Fraction = 0.0
    """The chance that a unit is dropped in training."""
    activation: Activation = "relu"
    """What follows each hidden layer."""


class TreeOptions(Section):
    """Boosted trees, which are grown once the ensemble is trained, and are blended with it."""

    bare_key = "share"

    share: Chance | None = None
    """How much of a prediction is theirs, and 0 for no trees; by default chosen on `valid`."""
    rounds: Count | None = None
    """How many are added up; by default chosen on `valid`."""


class TabularModel(ModelSpec):
    built_in: ClassVar[Mapping[str, type[Section]]] = {
        "ensemble": EnsembleOptions,
        "mlp": MLPOptions,
    }


class TabularConfig(FamilyConfig):
    family: ClassVar[str] = "stoker.tasks.tabular.family:TabularFamily"
    defaults: ClassVar[Mapping[str, Any]] = {"model": "ensemble", **DEFAULTS}

    data: TabularData
    model: TabularModel
    trees: TreeOptions = TreeOptions()
    """Boosted trees beside the `ensemble`, for sharp thresholds. 0 turns them off."""

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        yield from super().conflicts(given)
        for key in ("input_dtype", "target_dtype"):
            if given.get(key) is not None:
                yield (key,), "a table is scaled to floats of the model's dtype. Remove this."
        model = given.get("model")
        for key in ("batch_size", "micro_batch"):
            if isinstance(model, dict) and model.get("batch_norm") is True and given.get(key) == 1:
                yield (key,), "`model.batch_norm` needs at least 2 rows in a forward pass"

    def family_data(self, data: Any, *, saved: bool = False) -> Any:
        """Only the ensemble has members, and each bag needs one."""
        members = self.model.arguments["members"] if self.model.type == "ensemble" else 1
        return data if data.bags <= members else data.model_copy(update={"bags": members})

    def suits_trees(self) -> bool:
        """They have a loss and a link of their own, which must mean the same as the network's."""
        loss, output = self.loss, self.output
        if loss and not (loss.is_open or loss.type in ("mse", "cross_entropy")):
            return False
        given = {**(loss.arguments if loss else {}), **dict(output or {})}
        return self.model.type == "ensemble" and all(
            value is None
            or key in ("label_smoothing", "kind")
            or (isinstance(value, str | int) and value in _SUITS_TREES.get(key, ()))
            for key, value in given.items()
        )

    def cadence(self) -> dict[str, Any]:
        """Patience counts on an evaluation in each epoch."""
        if self.early_stopping or (self.schedule and self.schedule.type == "plateau"):
            return {}
        return CADENCE

    def search_space(self) -> Mapping[str, Any]:
        """Numbers that leave the shapes alone, so that a round of trials is one stack."""
        dropout = {"model.dropout": {"min": 0.0, "max": 0.4}} if self.model.is_built_in else {}
        return self.optimizer_space() | dropout

    def without_splits(self) -> dict[str, Any]:
        """A column that has only said how to split stays out."""
        data = self.data
        groups = {split.groups for split in data.held_out().values()} - {None, data.id}
        unused = [] if data.features else sorted(map(str, groups - {*data.types, *data.target}))
        return super().without_splits() | {"data.drop": [*data.drop, *unused]}

    @classmethod
    def starter(cls, data: Path | None, folder: Path) -> str:
        from stoker.tasks.tabular.starter import starter  # pyarrow

        return starter(data, folder)
