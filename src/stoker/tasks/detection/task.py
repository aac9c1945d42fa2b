"""The loss of a detector, its boxes, and COCO's metrics of them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.errors import needs_extra
from stoker.family.training import Batch, Loss, Metric, Task, onto
from stoker.tasks.detection.config import scaled

Found = Mapping[str, Tensor]

# For each metric: precision or recall, the IoU thresholds, the range of areas, the most boxes.
_EVERY, _AT_50, _AT_75 = slice(None), 0, 5
COCO_METRICS = {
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


class CocoEvaluation:
    """What was found in each image and what is there. The metrics share one, and its matching."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self.images: dict[int, tuple[Found, Found]] = {}
        """By the target's identity, so that an image counts once however many metrics add it."""
        self._tables: dict[str, Any] | None = None

    def tables(self) -> dict[str, Any]:
        """Precision (IoU, recall, class, area, most) and recall (IoU, class, area, most)."""
        if self._tables is None:
            # In the data's order, which settles equal scores however the images were shared out.
            pairs = sorted(self.images.values(), key=lambda pair: int(pair[1]["index"]))
            self._tables = _match(pairs, len(self.classes))
        return self._tables


class CocoMetric(Metric):
    direction = "max"

    def __init__(self, name: str, evaluation: CocoEvaluation) -> None:
        self._name, self._evaluation = name, evaluation

    def update(self, output: Sequence[Found], target: Sequence[Found]) -> None:
        for found, truth in zip(output, target, strict=True):
            self._evaluation.images[id(truth)] = found, truth

    def merge(self, other: Self) -> None:
        self._evaluation.images |= {id(pair[1]): pair for pair in other._evaluation.images.values()}

    def compute(self) -> Mapping[str, float]:
        """NaN where the data has no such boxes, as it may have no small ones."""
        kind, thresholds, area, most = COCO_METRICS[self._name]
        table = self._evaluation.tables()[kind][thresholds, ..., area, most]  # the class comes last
        parts = {"": table}
        if self._name in _PER_CLASS:
            parts |= {name: table[..., n] for n, name in enumerate(self._evaluation.classes)}
        known = {name: part[part >= 0] for name, part in parts.items()}
        return {"": math.nan} | {name: part.mean() for name, part in known.items() if part.size}


def coco_metrics(classes: Sequence[str]) -> dict[str, CocoMetric]:
    evaluation = CocoEvaluation(classes)
    return {name: CocoMetric(name, evaluation) for name in COCO_METRICS}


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


_MOST_BOXES = 300


class Detection(Task):
    has_many_tokens = True
    keeps_metrics = True

    def __init__(self, classes: Sequence[str], scales: Sequence[int] = ()) -> None:
        self.classes, self.scales = classes, scales

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        images, targets = batch
        if model.training and self.scales:
            longer = self.scales[int(torch.randint(len(self.scales), ()))]
            images = F.interpolate(images, scaled(images.shape[2:], longer), mode="bilinear")
        labels = _labels(targets, images.device)
        output = model(images, labels)
        # The model has divided by this batch's boxes. The engine divides by the whole update's.
        count = sum(len(label["boxes"]) for label in labels)
        divisor = max(count, 1)
        terms = {
            name.removeprefix("loss_"): value.detach() * divisor
            for name, value in output.get("loss_dict", {}).items()
            if name.startswith("loss_") and name.count("_") == 1  # the last layer's
        }
        found = None if model.training else self._best(output)
        return Loss(output["loss"] * divisor, count, terms, found)

    def predict(self, model: nn.Module, batch: Batch) -> Found:
        return self._best(self.raw(model, batch))

    def metrics(self) -> Mapping[str, CocoMetric]:
        return coco_metrics(self.classes)

    def outcome(self, output: Found, batch: Batch) -> tuple[Any, Any]:
        """For each image, what was found and what is there, in the original's pixels."""
        targets = [{key: _tensor(value) for key, value in each.items()} for each in batch[1]]
        parts = {key: part.cpu() for key, part in output.items()}
        found = [{key: part[n] for key, part in parts.items()} for n in range(len(targets))]
        for boxes, target in zip(found, targets, strict=True):
            boxes["boxes"] = boxes["boxes"] * target["size"].flip(0).repeat(2)
        return found, targets

    def _best(self, output: Mapping[str, Tensor]) -> Found:
        """The highest scores of any query for any class, with corners as shares of the sides."""
        logits, classes = output["logits"].float(), len(self.classes)
        has_background = logits.shape[2] > classes
        chances = logits.softmax(2)[..., :classes] if has_background else logits.sigmoid()
        scores, places = chances.flatten(1).topk(min(_MOST_BOXES, chances.shape[1] * classes))
        queries = (places // classes)[..., None].expand(-1, -1, 4)
        boxes = output["pred_boxes"].float().gather(1, queries)
        centres, sides = boxes.chunk(2, 2)
        corners = torch.cat([centres - sides / 2, centres + sides / 2], 2).clamp(0, 1)
        return {"boxes": corners, "scores": scores, "labels": places % classes}


def _tensor(value: Any) -> Tensor:
    tensor = torch.as_tensor(value)
    return tensor.float() if tensor.is_floating_point() else tensor


def _labels(targets: Sequence[Mapping[str, Any]], device: torch.device) -> list[dict[str, Tensor]]:
    """As transformers takes them: centres and sides, as shares. A crowd is not one object.

    The targets are still on the host. All images' boxes go to the device in one piece.
    """
    classes, corners = [], []
    for target in targets:
        own = {key: np.asarray(value) for key, value in target.items()}
        single = own["iscrowd"] == 0 if "iscrowd" in own else slice(None)
        classes.append(own["labels"][single])
        corners.append(own["boxes"][single] / own["size"][[1, 0, 1, 0]])
    starts, stops = np.hsplit(np.concatenate(corners), 2)
    boxes = np.hstack([(starts + stops) / 2, stops - starts], dtype=np.float32)
    counts = [len(each) for each in classes]
    parts = (onto(joined, device).split(counts) for joined in (np.concatenate(classes), boxes))
    return [{"class_labels": names, "boxes": places} for names, places in zip(*parts, strict=True)]
