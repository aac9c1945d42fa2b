"""The loss of a detector, and its boxes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.data.batches import Batch
from stoker.data.cached import onto
from stoker.engine.task import Loss, Task
from stoker.tasks.detection.recipe import scaled
from stoker.tasks.detection.scores import Figure, Found, coco_figures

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

    def metrics(self) -> Mapping[str, Figure]:
        return coco_figures(self.classes)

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
