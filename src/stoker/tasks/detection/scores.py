"""COCO's twelve figures, and each class's AP."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from torch import Tensor

from stoker.errors import needs_extra
from stoker.metrics.base import Metric

Found = Mapping[str, Tensor]

# For each figure: precision or recall, the IoU thresholds, the range of areas, the most boxes.
_EVERY, _AT_50, _AT_75 = slice(None), 0, 5
FIGURES = {
    "map": ("precision", _EVERY, 0, 2),
    "map50": ("precision", _AT_50, 0, 2),
    "map75": ("precision", _AT_75, 0, 2),
    "map_small": ("precision", _EVERY, 1, 2),
    "map_medium": ("precision", _EVERY, 2, 2),
    "map_large": ("precision", _EVERY, 3, 2),
    "mar1": ("recall", _EVERY, 0, 0),
    "mar10": ("recall", _EVERY, 0, 1),
    "mar100": ("recall", _EVERY, 0, 2),
    "mar_small": ("recall", _EVERY, 1, 2),
    "mar_medium": ("recall", _EVERY, 2, 2),
    "mar_large": ("recall", _EVERY, 3, 2),
}
_PER_CLASS = ("map", "map50")


class Findings:
    """What was found in each image and what is there. The figures share one, and its matching."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self.images: dict[int, tuple[Found, Found]] = {}
        """By the target's identity, so that an image counts once however many figures add it."""
        self._tables: dict[str, Any] | None = None

    def tables(self) -> dict[str, Any]:
        """Precision (IoU, recall, class, area, most) and recall (IoU, class, area, most)."""
        if self._tables is None:
            # In the data's order, which settles equal scores however the images were shared out.
            pairs = sorted(self.images.values(), key=lambda pair: int(pair[1]["index"]))
            self._tables = _match(pairs, len(self.classes))
        return self._tables


class Figure(Metric):
    direction = "max"

    def __init__(self, name: str, findings: Findings) -> None:
        self._name, self._findings = name, findings

    def update(self, output: Sequence[Found], target: Sequence[Found]) -> None:
        for found, truth in zip(output, target, strict=True):
            self._findings.images[id(truth)] = found, truth

    def merge(self, other: Self) -> None:
        self._findings.images |= {id(pair[1]): pair for pair in other._findings.images.values()}

    def compute(self) -> Mapping[str, float]:
        """NaN where the data has no such boxes, as it may have no small ones."""
        kind, thresholds, area, most = FIGURES[self._name]
        table = self._findings.tables()[kind][thresholds, ..., area, most]  # the class comes last
        parts = {"": table}
        if self._name in _PER_CLASS:
            parts |= {name: table[..., n] for n, name in enumerate(self._findings.classes)}
        known = {name: part[part >= 0] for name, part in parts.items()}
        return {"": math.nan} | {name: part.mean() for name, part in known.items() if part.size}


def coco_figures(classes: Sequence[str]) -> dict[str, Figure]:
    findings = Findings(classes)
    return {name: Figure(name, findings) for name in FIGURES}


def _match(pairs: Sequence[tuple[Found, Found]], classes: int) -> dict[str, Any]:
    with needs_extra("detection", "COCO's figures"):
        from faster_coco_eval import COCO, COCOeval_faster

    def indexed(side: list[list[dict[str, Any]]]) -> Any:
        records = [row | {"image_id": image} for image, rows in enumerate(side) for row in rows]
        return COCO(
            {
                "images": [{"id": image} for image in range(len(side))],
                "categories": [{"id": number} for number in range(classes)],
                "annotations": [row | {"id": n} for n, row in enumerate(records, 1)],
            }
        )

    truth = indexed([_records(truth) for _, truth in pairs])
    found = indexed([_records(found) for found, _ in pairs])
    evaluation = COCOeval_faster(truth, found, "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    return {kind: np.asarray(evaluation.eval[kind]) for kind in ("precision", "recall")}


def _records(boxes: Found) -> list[dict[str, Any]]:
    given = {key: value.cpu().numpy() for key, value in boxes.items()}
    corners = given["boxes"].astype(np.float64)
    sides = corners[:, 2:] - corners[:, :2]
    columns = {
        "bbox": np.hstack([corners[:, :2], sides]),
        "category_id": given["labels"],
        # An area outside every range has a box ignored: neither missed nor a false find.
        "area": np.where(given.get("difficult", False), -1, given.get("area", sides.prod(1))),
        "iscrowd": given.get("iscrowd", 0 * given["labels"]),
    } | ({"score": given["scores"]} if "scores" in given else {})
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]
