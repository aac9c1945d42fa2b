"""What a task family says in order to be exported: a model with its way in and its way out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stoker.config.scoring import Output
from stoker.data.batches import Batch
from stoker.errors import ConfigError

if TYPE_CHECKING:
    from stoker.tasks.family import Samples

Arrays = dict[str, NDArray[Any]]
Tensors = dict[str, Tensor]
Predict = Callable[[Output], Any]
"""What the public `predict` returns for the samples in hand."""
Pairs = dict[str, tuple[Any, Any]]
"""For each output, the exported model's values, and those of `predict` that they must be near."""


class Graph(ABC):
    """The first axis of every input and output counts the samples, and may have any length."""

    output: Output = "prediction"
    """Which of `predict`'s outputs the graph stands for."""

    @classmethod
    def aligned(cls, graphs: Sequence[Self]) -> Sequence[Self]:
        """The graphs of an experiment's seeds and folds, changed to take the same inputs."""
        return graphs

    def raw(self) -> Self:
        """The graph of the model alone, without what its task makes of the output."""
        raise ConfigError("--raw is for your own model and task. Leave it out.")

    @abstractmethod
    def examples(self, count: int, random: np.random.Generator) -> Any:
        """Made-up raw data, as `predict` takes it, since a run's folder holds no real data."""

    def trials(self, example: Any, counts: Sequence[int], random: np.random.Generator) -> list[Any]:
        """The raw data to check with: the user's `example`, or else some of each of these sizes."""
        return [self.examples(count, random) for count in counts] if example is None else [example]

    @abstractmethod
    def inputs(self, data: Any, samples: "Samples") -> Arrays:
        """What is fed for all of this raw data, before any normalisation. `samples` is as read."""

    def axes(self) -> Mapping[str, Mapping[int, str]]:
        """By input, the names of the axes of any length. The first is `batch` unless named."""
        return {}

    @abstractmethod
    def forward(self, model: nn.Module, task: Any, inputs: Tensors) -> Tensors:
        """Is traced, so it may not branch on values, nor turn the batch's size into an `int`."""

    def average(self, members: Sequence[Tensors]) -> Tensors:
        """The outputs of several runs as those of one, as an `Ensemble` would give them."""
        raise ConfigError("these outputs cannot be averaged over runs. Name one run.")

    @abstractmethod
    def pairs(self, outputs: Arrays, predict: Predict) -> Pairs: ...

    @abstractmethod
    def contract(self) -> dict[str, Any]:
        """As JSON, all else that it takes to get from raw files to inputs, and to read outputs.

        Its `inputs` and `outputs`, by name, are added to each one's dtype and shape.
        """


class ClassGraph(Graph):
    """Gives `prediction`, a place in the contract's `classes`, and `probabilities`."""

    @abstractmethod
    def batch(self, inputs: Tensors) -> Batch:
        """What the task is given, normalised."""

    def forward(self, model: nn.Module, task: Any, inputs: Tensors) -> Tensors:
        return likeliest(task.probabilities(model, self.batch(inputs)))

    def average(self, members: Sequence[Tensors]) -> Tensors:
        return likeliest(mean_of(members)["probabilities"])

    def pairs(self, outputs: Arrays, predict: Predict) -> Pairs:
        return class_pairs(outputs, predict("probabilities"))


def likeliest(probabilities: Tensor) -> Tensors:
    return {"prediction": probabilities.argmax(1), "probabilities": probabilities}


def mean_of(members: Sequence[Tensors]) -> Tensors:
    """Of each output that is an amount."""
    amounts = [name for name, value in members[0].items() if value.is_floating_point()]
    return {name: torch.stack([each[name] for each in members]).mean(0) for name in amounts}


def class_pairs(outputs: Arrays, probabilities: NDArray[Any]) -> Pairs:
    """Either of two classes that all but tie is a right answer, so their chances are compared."""
    chosen = np.take_along_axis(probabilities, outputs["prediction"][:, None], 1)[:, 0]
    return {
        "prediction": (chosen, probabilities.max(1)),
        "probabilities": (outputs["probabilities"], probabilities),
    }
