"""The config of the text task, with its default recipe. No torch."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Final, Self

from pydantic import (
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

from stoker.family.config import (
    INCIDENTAL,
    BatchingConfig,
    Count,
    Fraction,
    ModelSpec,
    Name,
    Names,
    NoOptions,
    OptimizerSpec,
    PathOrData,
    Positive,
    Problem,
    Renaming,
    Section,
    SplitData,
    TargetKind,
    existing,
    expecting,
    is_reference,
    listed,
    locate,
)

DEFAULTS: Final[dict[str, Any]] = {
    "optimizer": {"type": "adamw", "weight_decay": 0.0},
    "schedule": {"type": "linear", "warmup": "10%"},
    "clip_norm": 1.0,
}
LOSSES: Final = {
    "multiclass": {"type": "cross_entropy", "label_smoothing": 0.1},
    "multilabel": "bce",
    "regression": "mse",
}
HEAD_RATE: Final = 10
"""Times the optimiser's, for the last layer, which alone starts from nothing."""

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?")
_LONG = 128  # tokens in a usual text, from which a batch of 32 needs much memory


def sized_defaults(count: int, mean_length: float) -> dict[str, int]:
    """The `epochs` and `batch_size` for this many training texts."""
    batch_size = 8 if count < 500 else 16 if count < 4_000 or mean_length > _LONG else 32
    return {"epochs": min(max(round(600 / math.sqrt(count)), 2), 12), "batch_size": batch_size}


def learning_rate(width: int, layers: int, *, has_lora: bool) -> float:
    """It falls as a model grows: 2e-4 for 6 layers of 384, and BERT's 5e-5 for 12 of 768."""
    rate = min(0.46 / (width * layers), 5e-4)
    return float(f"{min(max(10 * rate, 2e-4), 2e-3) if has_lora else max(rate, 1e-5):.1g}")


class TextData(SplitData):
    train: PathOrData
    """A table: CSV, TSV, Excel or Parquet."""
    text: Annotated[
        list[Name],
        BeforeValidator(listed),
        Field(min_length=1, max_length=2),
        expecting("a column, or a list of two"),
    ]
    """The column of texts, or the two columns of a pair."""
    target: Annotated[
        list[Name],
        BeforeValidator(listed),
        Field(min_length=1),
        expecting("a column, or a list of columns"),
    ]
    """The column of labels, or several of 0 and 1 or of amounts."""
    kind: TargetKind = "auto"
    """One class for each text, any number of tags, or amounts; by default told from the labels."""
    separator: Annotated[str, Field(min_length=1)] | None = None
    """What stands between the tags in one cell; by default told from them."""
    labels: Renaming = Field({})
    """A renaming of class labels, or a list of names for the labels 0, 1, 2…"""
    id: Name | None = None
    """A column that is copied to the predictions. Rows that share a value stay in one split."""
    header: bool | list[Name] = True
    """False if the first row holds data, and the columns are then 0, 1, 2…; or their names."""
    day_first: bool | None = None
    """For `latest`: whether 01/02/2024 is in February, where the column does not show it."""
    max_length: Annotated[int, Field(ge=8)] | None = None
    """The tokens at which a text or pair is cut; by default the model's limit, up to 512."""

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        yield from super().conflicts(given)
        if given.get("separator") and given.get("kind") not in (None, "auto", "multilabel"):
            yield ("separator",), f"this is for tags, and data.kind is {given['kind']}"
        names = [name for key in ("text", "target") for name in listed(given.get(key)) or []]
        if twice := [name for name in names if names.count(name) > 1]:
            yield (), f"data.text and data.target name the column {twice[0]!r} twice"


class TextsForModel(TextData):
    """As the family takes it, since texts are prepared by their model's tokenizer."""

    model: Annotated[Any, INCIDENTAL]


class Lora(Section):
    """Trains low-rank changes to linear layers, and the head. All else is frozen."""

    bare_key = "rank"

    rank: Count = 8
    """Of each change."""
    alpha: Positive | None = None
    """Changes are scaled by alpha / rank; by default it is twice the rank."""
    dropout: Fraction = 0.0
    """The chance that an input of a change is dropped in training."""
    targets: Names | None = None
    """How the layers' names end, such as [query, value]; by default those of attention."""

    @property
    def scale(self) -> float:
        return 2.0 if self.alpha is None else self.alpha / self.rank


def _name_or_folder(value: Any) -> Path | str:
    if not isinstance(value, str | Path):
        raise ValueError(f"expected a name on the hub or a folder, not {value!r}")
    text = value if isinstance(value, str) else str(value)
    is_name = isinstance(value, str) and _HUB_NAME.fullmatch(text) and not locate(text).is_dir()
    return str(text) if is_name else locate(text)


class TransformersOptions(Section):
    """A model of transformers, with its tokenizer and its head for classifying sequences."""

    name: Annotated[Path | str, PlainValidator(_name_or_folder)]
    """On the Hugging Face hub, with any @revision, or a folder that `save_pretrained` wrote."""


class NamedOptions(NoOptions):
    """A name on the hub or a folder: short for `transformers` with that `name`."""


class TextModel(ModelSpec):
    built_in: ClassVar[Mapping[str, type[Section]]] = {"transformers": TransformersOptions}
    open_names: ClassVar[Mapping[str, type[Section]]] = {"NAME": NamedOptions}
    takes_code: ClassVar[bool] = False

    @model_validator(mode="wrap")
    @classmethod
    def _name_as_type(cls, given: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(given, cls):
            return given
        given = given if isinstance(given, dict) else cls.expand(given)
        name = given.get("type", "transformers")
        if is_reference(name) or not isinstance(name, str | Path):
            raise ValueError(
                "expected a name on the hub, or a folder into which `save_pretrained` has written "
                "a model and its tokenizer"
            )
        named = {} if name == "transformers" else {"name": name}
        return handler(given | named | {"type": "transformers"})

    @model_validator(mode="after")
    def _find_folder(self, info: ValidationInfo) -> Self:
        if isinstance(name := self.arguments["name"], Path):
            existing(str(name), info)
        return self


class TextOptimizer(OptimizerSpec):
    @property
    def is_open(self) -> bool:
        """Its rates wait for the model's size and layers, which `check` does not fetch."""
        is_adam = self.is_built_in and self.type in ("adam", "adamw")
        return is_adam and not (self.groups and "lr" in self.arguments)


class TextConfig(BatchingConfig):
    family: ClassVar[str] = "stoker.tasks.text.family:TextFamily"
    extra: ClassVar[str] = "text"
    defaults: ClassVar[Mapping[str, Any]] = DEFAULTS
    not_taken: ClassVar[Mapping[str, str]] = {"input_dtype": "tokens are whole numbers"}

    data: TextData
    model: TextModel
    """A name on the Hugging Face hub, or a folder."""
    optimizer: TextOptimizer | None = None
    """By default AdamW, at a rate that suits the model's size."""
    lora: Lora | None = None
    """Trains small adapters in place of the model's own weights."""

    def search_space(self) -> Mapping[str, Any]:
        """The rates span those of all sizes of model, as the size is not known here."""
        space = self.optimizer_space(6e-4 if self.lora else 8e-5, spread=6)
        return space | ({"schedule.warmup": ["5%", "10%", "20%"]} if self.schedule else {})

    @classmethod
    def starter(cls, data: Path | None, folder: Path) -> str:
        from stoker.tasks.text.starter import starter

        return starter(data, folder)

    def family_data(self, data: Any, *, saved: bool = False) -> TextsForModel:
        return TextsForModel.model_construct(**dict(data), model=self.model.arguments["name"])
