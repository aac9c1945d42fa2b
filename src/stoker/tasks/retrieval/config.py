"""The config of the retrieval task, and its defaults. No torch."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Final, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, ValidationInfo, model_validator

from stoker.errors import StokerError
from stoker.family.config import (
    Auto,
    BatchingConfig,
    Chance,
    Count,
    CountOrAuto,
    Fraction,
    LossSpec,
    MetricSpec,
    ModelSpec,
    NoOptions,
    Option,
    PathOrData,
    Positive,
    Problem,
    Section,
    Split,
    Switch,
    WrittenAs,
    existing,
    expecting,
    listed,
    locate,
    metric_list,
    refusal,
    unknown,
)
from stoker.tasks.retrieval import OPTIONS
from stoker.tasks.retrieval.locators import PairFiles

TWO_TOWER: Final[dict[str, Any]] = {
    "model": "two_tower",
    "loss": "infonce",
    "optimizer": {"type": "adamw", "lr": 3e-3, "weight_decay": 0.1},
    "schedule": {"type": "cosine", "warmup": "10%"},
}
COOT: Final[dict[str, Any]] = TWO_TOWER | {
    "model": "coot",
    "loss": {"type": "max_margin", "cluster": 1.0, "cycle": 0.01},
    "optimizer": {"type": "adamw", "lr": 1e-3, "weight_decay": 0.01},
}

_FEW_PAIRS, _MANY_PAIRS = 3_000, 50_000

Weight = Annotated[float, Field(ge=0)]
DropoutOrAuto = Annotated[Fraction | Auto, expecting("a number from 0 to below 1, or auto")]


def by_size(count: int, few: float, many: float) -> float:
    """A few thousand pairs are soon learned by heart, and so need a firmer hand than many."""
    share = math.log(count / _FEW_PAIRS) / math.log(_MANY_PAIRS / _FEW_PAIRS)
    return round(few + (many - few) * min(max(share, 0), 1), 3)


def _files(value: Any, info: ValidationInfo) -> PairFiles:
    """A bare path is looked into once, so that the saved config says what was taken from it."""
    if isinstance(value, str):
        from stoker.tasks.retrieval.discovery import describe

        train = info.data.get("train")
        value = describe(existing(value, info), str(info.field_name), train.views if train else ())
    files = PairFiles.model_validate(value, context=info.context)
    if len(files.views) != 2:
        raise ValueError(
            f"expected two views, not {', '.join(files.views) or 'none'}. Write them as in "
            "{views: {image: features.mat:I_tr, text: captions.npy}}"
        )
    return files


def _held_out(value: Any, info: ValidationInfo) -> Split | PairFiles:
    if isinstance(value, dict) and value.get("path") is not None and len(value) == 1:
        value = value["path"]
    if isinstance(value, dict) and "split" in value and (train := info.data.get("train")):
        value = {"meta": train.meta, "views": train.views} | value
    if isinstance(value, str) or (isinstance(value, dict) and value.keys() & {"views", "split"}):
        return _files(value, info)
    return Split.model_validate(value, context=info.context)


class MetaSplit(Section):
    split: str
    """Another of the splits in `train`'s `meta`, with the same files."""


HeldOut = Annotated[
    Split | PairFiles, PlainValidator(_held_out), WrittenAs(Split | PairFiles | MetaSplit)
]


class RetrievalData(Section):
    train: Annotated[PairFiles, PlainValidator(_files), WrittenAs(PathOrData | PairFiles)]
    """The two views' features, or a file or folder that holds them."""
    valid: HeldOut | None = Field(default_factory=lambda: Split(share=0.1))
    """Picks the weights; by default a tenth of `train`."""
    test: HeldOut | None = None
    """Scored once, with the chosen weights."""
    split_seed: int = 0
    """Decides the splits, so that runs with different seeds can be paired."""
    relevance: Literal["pair", "class"] = "pair"
    """What counts as a hit, in training and in the ranks: an item's own pair, or its class."""
    standardise: Switch = "auto"
    """Give each feature a mean of 0 and a deviation of 1; by default for all but COOT's files."""
    max_steps: CountOrAuto = "auto"
    """A longer sequence is thinned evenly; by default to 512, and COOT's video to 80."""
    add_stop_frame: Annotated[int, Field(ge=0)] = 2
    """Frames that are added to the end of each of COOT's clips."""

    @model_validator(mode="after")
    def _check_splits(self) -> Self:
        problems: list[Problem] = []
        for name, files in self.sources().items():
            if files.views.keys() != self.train.views.keys():
                names = " and ".join(self.train.views)
                problems.append(((name, "views"), f"expected the views of train, {names}"))
            if self.relevance == "class" and files.labels is None:
                problems.append(((name,), "`relevance: class` needs `labels` here"))
        if self.add_stop_frame != 2 and self.train.meta is None:
            problems.append((("add_stop_frame",), "this is for COOT's files, with a `meta`"))
        if problems:
            raise refusal(problems)
        return self

    def sources(self) -> dict[str, PairFiles]:
        """Each split that has data of its own."""
        splits = {"train": self.train, "valid": self.valid, "test": self.test}
        return {name: split for name, split in splits.items() if isinstance(split, PairFiles)}


class Attending(Section):
    """The options that both models have for sequences."""

    width: Count
    heads: Count

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads or self.width % 2:
            raise ValueError(f"`width` must be even, and a multiple of the {self.heads} `heads`")
        return self


class TwoTowerOptions(Attending):
    """A network for each view. Sequences pass through attention first."""

    hidden: Annotated[list[Count], BeforeValidator(listed)] = Field([512])
    """The widths of the hidden layers. With none, a tower is linear."""
    dim: Count = 128
    """The size of the embeddings."""
    dropout: DropoutOrAuto = "auto"
    """After each hidden layer; by default from 0.5 for few pairs to 0.1 for many."""
    input_dropout: DropoutOrAuto = "auto"
    """Of vectors' features; by default from 0.25 for few pairs to 0, and 0 under 64 features."""
    width: Count = 128
    """The size of a sequence's steps inside the model."""
    heads: Count = 4
    """Of the attention over a sequence."""
    layers: Annotated[int, Field(ge=0)] = 1
    """Transformer layers over a sequence, before it is pooled."""


class CootOptions(Attending):
    """COOT's hierarchy of clips within videos, and sentences within paragraphs. Unlike the
    original, it masks all padding, takes the cycle term over all clips, and thins a long video
    alike in every epoch."""

    width: Count = 384
    """The size of a clip's embedding. A video's is twice that."""
    heads: Count = 8
    """Of each attention layer."""
    dropout: Fraction = 0.025
    """Within each layer."""


class RetrievalModel(ModelSpec):
    built_in: ClassVar[Mapping[str, type[Section]]] = {
        "two_tower": TwoTowerOptions,
        "coot": CootOptions,
    }


class Terms(Section):
    """What is added to either loss."""

    classes: Annotated[Chance | Auto, expecting("a number from 0 to 1, or auto")] = "auto"
    """The share of the loss that matches classes; by default 1 for class relevance, else 0.3."""
    cluster: Weight = 0.0
    """The weight of COOT's clustering term, which spreads out the items of each view."""
    cycle: Weight = 0.0
    """The weight of COOT's cycle consistency between clips and sentences."""


class InfoNceOptions(Terms):
    """Cross-entropy over the batch, in both directions."""

    temperature: Annotated[Positive | Auto, expecting("a number above 0, or auto")] = "auto"
    """Divides the similarities; by default from 0.2 for few pairs to 0.07 for many."""


class MaxMarginOptions(Terms):
    """A hinge on every negative of the batch, in both directions."""

    margin: Positive = 0.2
    """By how much a pair's similarity should exceed a negative's."""


class RetrievalLoss(LossSpec):
    built_in: ClassVar[Mapping[str, type[Section]]] = {
        "infonce": InfoNceOptions,
        "max_margin": MaxMarginOptions,
    }


def recall_depth(name: str) -> int | None:
    """The k of a name such as `r@20` or `r@20/image_to_text`."""
    match = re.fullmatch(r"r@([1-9][0-9]*)(/.*)?", name)
    return int(match[1]) if match else None


class RetrievalMetric(MetricSpec):
    built_in: ClassVar[Mapping[str, type[Section]]] = dict.fromkeys(
        ("r@1", "map", "median_rank", "mean_rank"), NoOptions
    )
    open_names: ClassVar[Mapping[str, type[Section]]] = {"r@K": NoOptions}

    @classmethod
    def check_built_in(cls, name: str, given: dict[str, Any]) -> dict[str, Any]:
        if name not in cls.built_in and (recall_depth(name) is None or "/" in name):
            raise refusal([(("type",), unknown("metric", name, cls.built_in))])
        return dict(NoOptions.model_validate(given))


RetrievalMetrics = Annotated[
    list[RetrievalMetric],
    BeforeValidator(metric_list),
    WrittenAs(RetrievalMetric | list[RetrievalMetric] | dict[str, RetrievalMetric]),
]


class RetrievalConfig(BatchingConfig):
    family: ClassVar[str] = "stoker.tasks.retrieval.family:RetrievalFamily"
    defaults: ClassVar[Mapping[str, Any]] = TWO_TOWER
    options: ClassVar[Mapping[str, Option]] = OPTIONS
    not_taken: ClassVar[Mapping[str, str]] = {
        "micro_batch": "each pair's negatives are the rest of its batch, so pieces would give "
        "another loss. A lower batch_size or more `devices` save memory too",
        "optimizers": "this task has one loss. `optimizer.groups` gives its parts their own rates",
        "input_dtype": "this task's features take the model's dtype",
        "target_dtype": "this task has no target",
    }

    data: RetrievalData
    """The pairs, and how they are split."""
    model: RetrievalModel
    """By default `coot` for COOT's files, and else `two_tower`."""
    loss: RetrievalLoss
    """By default `infonce`, and for `coot` the published max-margin loss with its two terms."""
    metrics: RetrievalMetrics | None = None  # type: ignore[assignment]
    """Scores on top of the task's own: recall at another depth, such as r@20, or your own."""

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        yield from super().conflicts(given)
        if given.get("batch_size") == 1:
            yield ("batch_size",), "a pair needs others in its batch, as negatives"

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        model, data = given.get("model"), given.get("data")
        if isinstance(model, dict) and "type" in model:
            return COOT if str(model["type"]).lower() == "coot" else TWO_TOWER
        train = data.get("train") if isinstance(data, dict) else None
        if isinstance(train, str):
            from stoker.tasks.retrieval.discovery import describe

            try:
                train = describe(locate(train), "train")
            except StokerError:  # told in full by validation
                return TWO_TOWER
        return COOT if isinstance(train, dict) and train.get("meta") else TWO_TOWER

    @classmethod
    def starter(cls, data: Path | None, folder: Path) -> str:
        from stoker.tasks.retrieval.discovery import starter

        return starter(data, folder)
