"""What labels are: a class for each sample, several tags, or amounts. No torch."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from stoker.data.opened import Source, as_list
from stoker.errors import DataError
from stoker.io.keys import CODE, NUMBER, listed

Kind = Literal["multiclass", "multilabel", "regression"]

_LIST_MARKS = (";", "|")  # which hardly occur within a name
_SEPARATORS = (*_LIST_MARKS, ",", "+", "/", " ")
_FEW_CLASSES = 20
_NUMBER = re.compile(rf"(?![+-]?0[0-9])(?!{CODE.pattern}$){NUMBER}")  # 0117 and 1E5 are codes


def kind_of(samples: Source, given: str = "auto") -> Kind:
    """The `given` kind, else any `kind` that the source has, else the one that its labels show."""
    if (given := getattr(samples, "kind", "auto") if given == "auto" else given) != "auto":
        return cast(Kind, "multiclass" if given == "binary" else given)
    return kind_of_labels(samples.title, as_list(samples.labels) or [None])


def kind_of_labels(title: str, labels: Sequence[Any]) -> Kind:
    """Raises `TwoReadings` where it is not evident."""
    if any(map(is_row, labels)):
        return _kind_of_rows(title, labels)
    counts = Counter(labels)
    numbers = {label: number for label in counts if (number := _number(label)) is not None}
    if len(numbers) == len(counts):
        return kind_of_numbers(f"the labels of {title}", [numbers[label] for label in labels])
    mark, is_sure = joining(counts)
    if is_sure:
        return "multilabel"
    fewest = 2 if any(number % 1 for number in numbers.values()) else _FEW_CLASSES
    if mark is None and len(numbers) > max(len(counts) / 2, fewest):
        others = [label for label in counts if label not in numbers]
        raise TwoReadings(
            f"the labels of {title} are numbers, except {listed(others, 3)}. If they are "
            "amounts, correct those. If they are classes, set data.kind to multiclass."
        )
    if mark is not None:
        joined = next(str(label) for label in counts if mark in str(label))
        raise TwoReadings(
            f"the label {joined!r} of {title} may be one class, or the tags "
            f"{listed(tags_in(joined, mark))}. Set data.kind to multiclass or to multilabel.",
            "multilabel",
        )
    if len(counts) > max(len(labels) / 2, _FEW_CLASSES):
        raise TwoReadings(
            f"{title} has {len(counts):,} different labels among {len(labels):,}, such as "
            f"{listed(list(counts), 3)}. If they are classes, set data.kind to multiclass. If "
            "they are amounts, write them as plain numbers."
        )
    return "multiclass"


class TwoReadings(DataError):
    """`guess` is the likelier kind, for `stoker init` to write down."""

    def __init__(self, message: str, guess: Kind = "multiclass") -> None:
        super().__init__(message)
        self.guess = guess


def is_row(label: Any) -> bool:
    return isinstance(label, Mapping | list | tuple)


def are_lists_of_tags(labels: Sequence[Any]) -> bool:
    """As against rows of numbers, which all have one length."""
    return not isinstance(labels[0], Mapping) and (
        not all(map(is_row, labels))
        or len(set(map(len, labels))) > 1
        or any(isinstance(cell, str) for row in labels for cell in row)
    )


def number_rows(
    title: str, labels: Any, names: Sequence[str] = ()
) -> tuple[list[str], NDArray[np.float64]]:
    """The names, if the labels are mappings, and their values: (samples, numbers)."""
    labels = as_list(labels)
    try:
        if isinstance(labels[0], Mapping):
            names = names or list(labels[0])
            labels = [[row[name] for name in names] for row in labels]
        return list(names), np.asarray(labels, np.float64).reshape(len(labels), -1)
    except KeyError as error:
        raise DataError(f"the labels of {title} lack {error}") from None
    except (TypeError, ValueError) as error:
        raise DataError(f"the labels of {title} must be numbers: {error}") from None


def tags_in(label: Any, separator: str | None) -> list[str]:
    """Of one label, or of a list of them."""
    if isinstance(label, list | tuple):
        return [tag for each in label for tag in tags_in(each, separator)]
    parts = str(label).split(separator) if separator else [str(label)]
    return [tag for part in parts if (tag := part.strip())]


def separator_of(labels: Iterable[Any]) -> str | None:
    """Of labels that are known to be tags. A space is the last resort, where none are lists."""
    labels = list(labels)
    texts = {text for label in labels for text in tags_in(label, None)}
    mark, is_sure = joining(texts)
    if is_sure or any(len(tags_in(label, None)) > 1 for label in labels):
        return mark if is_sure else None
    return mark or next((mark for mark in _SEPARATORS if any(mark in text for text in texts)), None)


def joining(labels: Collection[Any]) -> tuple[str | None, bool]:
    """What seems to join tags in these distinct labels, and whether that is beyond doubt.

    Tags turn up alone and in other company. The words of "golden retriever" do neither.
    """
    doubtful = None
    for mark in _SEPARATORS:
        rows = [tags_in(label, mark) for label in labels]
        if not (joined := [row for row in rows if len(row) > 1]):
            continue
        alone = {row[0] for row in rows if len(row) == 1}
        uses = Counter(tag for row in rows for tag in set(row))
        composed = sum(alone.issuperset(row) for row in joined) / len(joined)
        recurs = max(uses.values()) > 1
        if composed > 0.5 or (recurs and mark in _LIST_MARKS):
            return mark, True
        are_mixed = len(uses) < len(rows) or all(uses[tag] > 1 for row in joined for tag in row)
        if composed >= 0.25 or are_mixed or (recurs and mark == ","):
            doubtful = doubtful or mark
    return doubtful, False


def _number(label: Any) -> float | None:
    is_number = _NUMBER.fullmatch(label) if isinstance(label, str) else label is not None
    return float(label) if is_number else None


def kind_of_numbers(title: str, numbers: Any) -> Kind:
    values, counts = np.unique(numbers, return_counts=True)
    if len(values) <= 2:
        return "multiclass"
    if (values != values.round()).any():
        return "regression"
    # Counts and grades rise to one peak and fall again. Class numbers are in no such order.
    peaks = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
    has_dip = (peaks - counts > 3 * np.sqrt(peaks + counts)).any()
    is_unordered = values[0] == 0 and _is_run(values) and (has_dip or is_even_run(values, counts))
    if counts.max() > 1 and (is_unordered or are_class_numbers(values, counts)):
        return "multiclass"
    raise two_readings(f"{title} are", values, counts)


def are_class_numbers(values: NDArray[Any], counts: NDArray[Any]) -> bool:
    """Whether distinct whole numbers are plainly those of classes, and not counts or ratings."""
    most = _FEW_CLASSES if values[0] == 0 else 4  # from 1, five are as likely to be a rating
    is_plain = len(values) <= 3 or (len(values) <= most and is_even_run(values, counts))
    return _is_run(values) and is_plain


def is_even_run(values: NDArray[Any], counts: NDArray[Any]) -> bool:
    """Class numbers are used about equally, or as nearly as chance allows. Counts tail off."""
    unevenness = counts.var() / counts.mean()  # about 1 by chance
    is_even = 3 * counts.min() >= counts.max() or unevenness < 1 + 4 / len(counts) ** 0.5
    return _is_run(values) and counts.max() > 1 and bool(is_even)


def _is_run(values: NDArray[Any]) -> bool:
    return bool(values[0] in (0, 1) and np.ptp(values) + 1 == len(values))


def two_readings(subject: str, values: NDArray[Any], counts: NDArray[Any]) -> TwoReadings:
    """For distinct numbers that may as well be classes as amounts."""
    are_whole = bool((values == np.rint(values)).all())
    are_few = len(values) <= 5 and values[0] <= 1
    return TwoReadings(
        f"{subject} {len(values):,} {'whole ' * are_whole}numbers from {values[0]:g} to "
        f"{values[-1]:g}, which may be amounts or classes. Set data.kind to regression or to "
        "multiclass.",
        "multiclass" if not are_whole or are_few or is_even_run(values, counts) else "regression",
    )


def _kind_of_rows(title: str, labels: Sequence[Any]) -> Kind:
    if are_lists_of_tags(labels):
        return "multilabel"
    values = number_rows(title, labels)[1]
    found = set(np.unique(values[~np.isnan(values)]).tolist())
    if found <= {0, 1}:
        return "multilabel"
    if found <= {-1, 0, 1}:
        raise TwoReadings(
            f"the labels of {title} are {listed(sorted(map(int, found)))}, which may mark "
            "tags or be amounts. Set data.kind to multilabel or to regression.",
            "regression" if 0 in found else "multilabel",
        )
    return "regression"


def mean_and_scale(amounts: NDArray[Any], names: Sequence[str]) -> tuple[list[float], list[float]]:
    """What standardises each column of these training targets, in which NaN is a gap."""
    means, scales = [], []
    for name, values in zip(names, amounts.T, strict=True):
        values = values[~np.isnan(values)]
        if len(values) == 0:
            raise DataError(f"no training sample has a value for {name!r}")
        if max(-values.min(), values.max()) > 1e150:  # its square would overflow
            raise DataError(f"The target {name!r} is too large to standardise. Rescale it.")
        means.append(float(values.mean()))
        scales.append(float(values.std()) if values.min() < values.max() else 1.0)
    return means, scales
