"""What a task family says in order to be exported: a model with its way in and its way out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stoker.config.scoring import Output
from stoker.data.batches import Batch
from stoker.errors import ConfigError
from stoker.tasks.outputs import OutputForm, joint_form
from stoker.tasks.supervised import Supervised

if TYPE_CHECKING:
    from stoker.metrics.margins import Errors
    from stoker.tasks.family import Samples

NamedArrays = dict[str, NDArray[Any]]
NamedTensors = dict[str, Tensor]
Predict = Callable[[Output], Any]
"""What the public `predict` returns for the samples in hand."""
Comparisons = dict[str, tuple[Any, Any]]
"""For each output, the exported model's values, and those of `predict` that they must be near."""


@dataclass(frozen=True)
class Reader:
    """A class that export copies out with all that it uses, none of which may need torch.

    It is made as `kind(path, *arguments)`, and has `predict(data, interval)`, `errors` and `notes`.
    """

    kind: type
    arguments: tuple[Any, ...]  # each is written as its `repr`
    needs: Sequence[str]  # the libraries to install


class ExportSpec(ABC):
    """The first axis of every input and output counts the samples, and may have any length."""

    output: Output = "prediction"
    """Which of `predict`'s outputs the spec stands for."""

    @classmethod
    def aligned(cls, specs: Sequence[Self]) -> Sequence[Self]:
        """The specs of an experiment's seeds and folds, changed to take the same inputs."""
        return specs

    def raw(self) -> Self:
        """For the model alone, without what its task makes of the output."""
        raise ConfigError("--raw is for your own model and task. Leave it out.")

    @abstractmethod
    def examples(self, count: int, random: np.random.Generator) -> Any:
        """Made-up raw data, as `predict` takes it, since a run's folder holds no real data."""

    def trials(self, example: Any, counts: Sequence[int], random: np.random.Generator) -> list[Any]:
        """The raw data to check with: the user's `example`, or else some of each of these sizes."""
        return [self.examples(count, random) for count in counts] if example is None else [example]

    @abstractmethod
    def inputs(self, data: Any, samples: "Samples") -> NamedArrays:
        """What is fed for all of this raw data, before any normalisation. `samples` is as read."""

    def axes(self) -> Mapping[str, Mapping[int, str]]:
        """By input, the names of the axes of any length. The first is `batch` unless named."""
        return {}

    @abstractmethod
    def forward(self, model: nn.Module, task: Any, inputs: NamedTensors) -> NamedTensors:
        """Is traced, so it may not branch on values, nor turn the batch's size into an `int`."""

    def average(self, members: Sequence[NamedTensors]) -> NamedTensors:
        """The outputs of several runs as those of one, as an `Ensemble` would give them."""
        raise ConfigError("these outputs cannot be averaged over runs. Name one run.")

    @abstractmethod
    def pairs(self, outputs: NamedArrays, predict: Predict) -> Comparisons: ...

    @abstractmethod
    def contract(self) -> dict[str, Any]:
        """As JSON, all else that it takes to get from raw files to inputs, and to read outputs.

        Its `inputs` and `outputs`, by name, are added to each one's dtype and shape.
        """

    def files(self) -> Mapping[str, str]:
        """The text of further files, such as a tokenizer, by what follows the model's name."""
        return {}

    def reader(self, errors: Callable[[], "dict[str, Errors]"]) -> Reader | None:
        """What takes raw data to final predictions, in a file beside the model.

        `errors` gives what intervals come from, which is nothing where the runs have none.
        """
        return None

    def reader_outputs(self, answer: Any, predict: Predict) -> NamedArrays:
        """The reader's answer as `pairs` takes it. It raises if the rest is not as `predict`'s."""
        raise NotImplementedError

    def save_pretrained(self, model: Any, folder: Path) -> None:
        """For `--format hf`: writes what transformers' `from_pretrained` opens."""
        raise ConfigError("--format hf is for the text task. Leave it out, to export to ONNX.")

    def pretrained_outputs(self, folder: Path, samples: "Samples") -> NamedArrays:
        """As `forward`, but by transformers alone, from that folder."""
        raise NotImplementedError


class ClassExport(ExportSpec):
    """Gives `prediction`, a place in the contract's `classes`, and `probabilities`."""

    @abstractmethod
    def batch(self, inputs: NamedTensors) -> Batch:
        """What the task is given, normalised."""

    def forward(self, model: nn.Module, task: Any, inputs: NamedTensors) -> NamedTensors:
        return likeliest(task.probabilities(model, self.batch(inputs)))

    def average(self, members: Sequence[NamedTensors]) -> NamedTensors:
        return likeliest(mean_of(members)["probabilities"])

    def pairs(self, outputs: NamedArrays, predict: Predict) -> Comparisons:
        return class_pairs(outputs, predict("probabilities"))


class TargetExport(ClassExport):
    """For a family with a `Target`: classes, tags or amounts."""

    target: Any

    def forward(self, model: nn.Module, task: Any, inputs: NamedTensors) -> NamedTensors:
        if self.target.kind == "regression":
            return {"prediction": task.predict(model, self.batch(inputs))}
        if self.target.kind == "multilabel":
            return tagged(task.probabilities(model, self.batch(inputs)))
        return super().forward(model, task, inputs)

    def average(self, members: Sequence[NamedTensors]) -> NamedTensors:
        if self.target.kind == "multilabel":
            return tagged(mean_of(members)["probabilities"])
        return mean_of(members) if self.target.kind == "regression" else super().average(members)

    def pairs(self, outputs: NamedArrays, predict: Predict) -> Comparisons:
        if self.target.kind == "multiclass":
            return super().pairs(outputs, predict)
        if self.target.kind == "regression":
            table = predict("prediction").filter(regex="^prediction")
            found = outputs["prediction"].reshape(table.shape)
            return {name: (found[:, n], table[name].to_numpy()) for n, name in enumerate(table)}
        chances = predict("probabilities")  # near a half, either answer is right
        chosen = np.where(outputs["prediction"], chances, 1 - chances)
        return {
            "prediction": (chosen, np.maximum(chances, 1 - chances)),
            "probabilities": (outputs["probabilities"], chances),
        }

    def contract(self) -> dict[str, Any]:
        if self.target.kind == "regression":
            return {"targets": names} if (names := self.target.target_names) else {}
        contract: dict[str, Any] = {"classes": list(self.target.classes)}
        if self.target.kind == "multilabel":
            contract["outputs"] = {"prediction": {"meaning": "A 0 or a 1 for each of `classes`."}}
        return contract


def thresholded(tasks: Iterable[Any]) -> OutputForm | None:
    """The form of these runs' mean probabilities, if a threshold chooses from them.

    A spec gives and checks the likeliest class. So that none can overlook a threshold, it is
    applied around the spec, by `decided` and `decided_pairs`.
    """
    forms = [task.output for task in tasks if isinstance(task, Supervised)]
    form = joint_form(forms) if forms else None
    return form if form and form.decision and form.decision.threshold else None


def decided(outputs: NamedTensors, form: OutputForm | None) -> NamedTensors:
    if form is None or not outputs.keys() >= {"prediction", "probabilities"}:
        return outputs
    chosen = form.choose(outputs["probabilities"])
    return outputs | {"prediction": chosen.reshape(-1, *outputs["prediction"].shape[1:])}


def decided_pairs(
    spec: ExportSpec, form: OutputForm | None, outputs: NamedArrays, predict: Predict
) -> Comparisons:
    pairs = spec.pairs(outputs, predict)
    if form is None or not pairs.keys() >= {"prediction", "probabilities"}:
        return pairs
    chances = form.evened(torch.tensor(pairs["probabilities"][1])).numpy()
    if chances.shape == outputs["prediction"].shape:
        chosen = np.where(outputs["prediction"], chances, 1 - chances)
        return pairs | {"prediction": (chosen, np.maximum(chances, 1 - chances))}
    chances = np.moveaxis(chances, form.class_axis or 1, 1)
    numbers = outputs["prediction"].reshape(chances[:, 0].shape)
    evened = class_pairs(outputs | {"prediction": numbers}, chances)
    return pairs | {"prediction": evened["prediction"]}


def tagged(probabilities: Tensor) -> NamedTensors:
    return {"prediction": (probabilities > 0.5).long(), "probabilities": probabilities}


def likeliest(probabilities: Tensor) -> NamedTensors:
    return {"prediction": probabilities.argmax(1), "probabilities": probabilities}


def mean_of(members: Sequence[NamedTensors]) -> NamedTensors:
    """Of each output that is an amount."""
    amounts = [name for name, value in members[0].items() if value.is_floating_point()]
    return {name: torch.stack([each[name] for each in members]).mean(0) for name in amounts}


def class_pairs(outputs: NamedArrays, probabilities: NDArray[Any]) -> Comparisons:
    """Either of two classes that all but tie is a right answer, so their chances are compared."""
    chosen = np.take_along_axis(probabilities, outputs["prediction"][:, None], 1)[:, 0]
    return {
        "prediction": (chosen, probabilities.max(1)),
        "probabilities": (outputs["probabilities"], probabilities),
    }


_FITS = {
    "crop": "Scale it until it covers height × width, and keep the centre (Pillow's ImageOps.fit).",
    "pad": (
        "Scale it until it fits in height × width, round its sides, and centre it on the colour "
        "`fill`, with any odd pixel to the right and below."
    ),
    "stretch": "Resize it to height × width.",
}


def reading(
    size: tuple[int, int], mode: str, resample: str, fit: str, fill: Sequence[int] = (0, 0, 0)
) -> dict[str, Any]:
    """How a file becomes an input, for the contract."""
    return {
        "meaning": "8-bit pixels: batch, height, width, channel. They are normalised inside.",
        "height": size[0],
        "width": size[1],
        "mode": mode,
        "fit": fit,
        "resample": resample,
        **({"fill": list(fill)} if fit == "pad" else {}),
        "steps": [
            "Decode the file. A large JPEG is decoded at a half, a quarter or an eighth of its "
            "size, if both sides stay twice the greater of height and width (Image.draft).",
            "Turn it as its EXIF orientation says.",
            "Scale 16-bit values to 8 bits, and put transparent parts on white.",
            "Convert it to the Pillow `mode`.",
            f"{_FITS[fit]} Use the antialiased filter that `resample` names.",
        ],
    }


def made_up_pictures(count: int, size: tuple[int, int], random: np.random.Generator) -> list[Any]:
    """Patches of colour with some grain. To a network, one field of noise is much like another."""
    from PIL import Image  # an extra

    pictures = []
    for _ in range(count):
        height, width = (round(side * random.uniform(1, 1.5)) for side in size)
        patches = Image.fromarray(random.integers(224, size=(5, 5, 3), dtype=np.uint8))
        grain = random.integers(32, size=(height, width, 3), dtype=np.uint8)
        pictures.append(Image.fromarray(np.asarray(patches.resize((width, height))) + grain))
    return pictures
