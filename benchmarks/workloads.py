"""What the contenders train. To add a workload, add an entry to `WORKLOADS`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from pkgutil import iter_modules
from types import MappingProxyType
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

Pair = tuple[Tensor, Tensor]
Objective = Callable[..., Tensor]
"""From the model and a batch's tensors to their mean loss."""


@dataclass(frozen=True)
class Workload:
    package: ClassVar[str] = "benchmarks.contenders"
    """Holds a module for each contender."""

    model: Callable[[], nn.Module]
    data: Callable[[], tuple[Tensor, ...]]
    """Each tensor has a row for each sample."""
    loss: Literal["mse", "cross_entropy"] | Objective
    batch_size: int
    epochs: int
    lr: float = 1e-3
    dataset: Callable[..., Dataset[Any]] | None = None
    """If given, the contenders reach the data through this class alone."""
    collate: Callable[[list[Any]], tuple[Tensor, ...]] | None = None
    device: str = "cpu"
    precision: Literal["fp32", "bf16"] = "fp32"
    only: tuple[str, ...] = ()
    """Who takes part unless others are named. By default all."""

    @property
    def criterion(self) -> type[nn.Module]:
        return nn.MSELoss if self.loss == "mse" else nn.CrossEntropyLoss

    def objective(self) -> Objective:
        if callable(self.loss):
            return self.loss
        criterion = self.criterion()
        return lambda model, x, y: criterion(model(x), y)

    @property
    def contenders(self) -> list[str]:
        return [module.name for module in iter_modules(import_module(self.package).__path__)]

    def write_files(self, directory: Path) -> None:
        """For contenders that start from the disk."""


@dataclass(frozen=True)
class Job:
    """One fit: a new model to train in place with AdamW, and an empty folder to write to."""

    workload: Workload
    model: nn.Module
    data: tuple[Tensor, ...] | Dataset[Any]
    directory: Path

    def loader(self) -> DataLoader[Any]:
        """The data as PyTorch's tutorials feed it."""
        dataset = TensorDataset(*self.data) if isinstance(self.data, tuple) else self.data
        return DataLoader(
            dataset,
            self.workload.batch_size,
            shuffle=True,
            collate_fn=self.workload.collate,
            pin_memory=self.workload.device == "cuda",
        )


class Samples(Dataset[Pair]):
    """A map-style data set as users write them, which tells nothing of the tensors behind it."""

    def __init__(self, features: Tensor, targets: Tensor) -> None:
        self.features, self.targets = features, targets

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: int) -> Pair:
        return self.features[index], self.targets[index]


def mlp(*widths: int, batch_norm: bool = False, dropout: float = 0.0) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in pairwise(widths[:-1]):
        layers.append(nn.Linear(before, after))
        if batch_norm:
            layers.append(nn.BatchNorm1d(after))
        layers.append(nn.ReLU())
        if dropout:
            layers.append(nn.Dropout(dropout))
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


class Transformer(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, classes: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.places = nn.Parameter(0.02 * torch.randn(length, width))
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(width, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(self.tokens(tokens) + self.places).mean(1))


def sentences(rows: int, vocabulary: int, length: int, classes: int) -> Pair:
    """The class follows from the tokens' hidden scores, plus noise."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(vocabulary, (rows, length), generator=generator)
    scores = torch.randn(vocabulary, classes, generator=generator)[tokens].sum(1) / length**0.5
    return tokens, (scores + 0.5 * torch.randn(rows, classes, generator=generator)).argmax(1)


def regression(rows: int, features: int, targets: int = 1) -> Pair:
    """A smooth function plus noise, whose floor gives every contender the same loss to reach."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    x = draw(rows, features)
    signal = (x @ draw(features, 32) / features**0.5).tanh() @ draw(32, targets)
    return x, signal / signal.std() + 0.3 * draw(rows, targets)


def classification(rows: int, features: int, classes: int) -> Pair:
    x, scores = regression(rows, features, classes)
    return x, scores.argmax(1)


WORKLOADS: Mapping[str, Workload] = MappingProxyType(
    {
        "mlp": Workload(
            model=partial(mlp, 16, 128, 128, 1),
            data=partial(regression, 16_384, 16),
            loss="mse",
            batch_size=128,
            epochs=20,
        ),
        "narrow": Workload(
            model=partial(mlp, 8, 32, 32, 1),
            data=partial(regression, 8_192, 8),
            loss="mse",
            batch_size=32,
            epochs=10,
        ),
        "deep": Workload(
            model=partial(mlp, 32, 128, 128, 128, 128, 10, batch_norm=True, dropout=0.1),
            data=partial(classification, 16_384, 32, 10),
            loss="cross_entropy",
            batch_size=128,
            epochs=10,
        ),
        "wide": Workload(
            model=partial(mlp, 64, 256, 256, 1),
            data=partial(regression, 32_768, 64),
            loss="mse",
            batch_size=256,
            epochs=10,
        ),
        "transformer": Workload(
            model=partial(Transformer, 64, 16, 64, 4),
            data=partial(sentences, 8_192, 64, 16, 4),
            loss="cross_entropy",
            batch_size=32,
            epochs=3,
        ),
        "dataset": Workload(
            model=partial(mlp, 16, 128, 128, 1),
            data=partial(regression, 16_384, 16),
            loss="mse",
            batch_size=128,
            epochs=20,
            dataset=Samples,
        ),
    }
)
