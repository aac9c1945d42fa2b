"""RT-DETR's denoising queries: jittered copies of the true boxes, to be restored or rejected."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from stoker.data.cached import onto


class Truth(NamedTuple):
    """The boxes of a batch, image after image."""

    classes: Tensor
    boxes: Tensor
    """(box, 4): centres and sides."""
    counts: NDArray[np.int64]
    """For each image. They stay on the host, so that no shape has to be asked of the device."""

    @classmethod
    def of(cls, labels: Sequence[Mapping[str, Tensor]]) -> Self:
        classes, boxes = ([label[key] for label in labels] for key in ("class_labels", "boxes"))
        counts = np.array([len(own) for own in boxes], np.int64)
        return cls(torch.cat(classes), torch.cat(boxes).float(), counts)

    def places(self) -> tuple[NDArray[np.intp], ...]:
        """Each box's image, and its number within that image."""
        return (np.arange(self.counts.max()) < self.counts[:, None]).nonzero()


class Groups(NamedTuple):
    """Each group holds `slots` near copies and then as many far ones. They lead the queries."""

    number: int = 0
    slots: int = 0

    @classmethod
    def fitting(cls, truth: Truth, room: int) -> Self:
        slots = int(truth.counts.max())
        return cls(max(room // slots, 1), slots) if slots and room > 0 else cls()

    @property
    def queries(self) -> int:
        return self.number * 2 * self.slots

    def mask(self, others: int, device: torch.device) -> Tensor:
        """Added to attention. A group knows the answers, so only its own members may see it."""
        total = self.queries + others
        group = torch.arange(total, device=device) // (2 * self.slots)
        mask = torch.zeros(total, total, device=device)
        mask[:, : self.queries].masked_fill_(group[:, None] != group[: self.queries], -torch.inf)
        return mask


def noisy_copies(truth: Truth, groups: Groups, config: Any) -> tuple[Tensor, Tensor]:
    """Classes (batch, query), and the logits of boxes (batch, query, 4)."""
    device, blank = truth.boxes.device, config.num_labels
    # A slot that its image does not fill takes a last box, which has no class and no size.
    table = np.full((len(truth.counts), groups.slots), len(truth.boxes))
    table[truth.places()] = np.arange(len(truth.boxes))
    index = onto(table, device)[:, None, None]
    classes = F.pad(truth.classes, (0, 1), value=blank)[index]
    centres, sides = F.pad(truth.boxes, (0, 0, 0, 1))[index][..., None, :].chunk(2, -1)

    shape = len(table), groups.number, 2, groups.slots
    is_swapped = torch.rand(shape, device=device) < config.label_noise_ratio / 2
    others = torch.randint(blank, shape, device=device)
    classes = torch.where(is_swapped & (classes != blank), others, classes)

    # Each edge moves by up to half of the box's side in a near copy, and by more in a far one.
    signs = torch.randint(2, (*shape, 2, 2), device=device) * 2 - 1
    shifts = torch.rand((*shape, 2, 2), device=device)
    shifts[:, :, 1].add_(1)
    halves = sides / 2
    corners = torch.cat([centres - halves, centres + halves], -2)
    corners = corners.addcmul(signs * shifts, halves, value=config.box_noise_scale)
    starts, stops = corners.clamp(0, 1).unbind(-2)
    boxes = torch.cat([(starts + stops) / 2, stops - starts], -1)
    return classes.flatten(1), boxes.logit(1e-5).flatten(1, 3)
