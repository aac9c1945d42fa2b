"""RT-DETR's denoising queries and its loss, for all heads and all of a batch's images at once."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from stoker.family.training import onto


class GroundTruth(NamedTuple):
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


class DenoisingGroups(NamedTuple):
    """Each group holds `slots` near copies and then as many far ones. They lead the queries."""

    number: int = 0
    slots: int = 0

    @classmethod
    def fitting(cls, truth: GroundTruth, room: int) -> Self:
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


def noisy_copies(truth: GroundTruth, groups: DenoisingGroups, config: Any) -> tuple[Tensor, Tensor]:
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


# Each head's queries are matched one to one with the true boxes. A matched query learns its box, by
# L1 and generalised IoU, and learns the IoU that it reached as its class's score. All other scores
# learn zero, and those that are already low count for little (the varifocal loss).
Matches = NDArray[np.int64]
"""(4, pair): the head, the image, the query and the true box."""


def set_loss(
    logits: Tensor, boxes: Tensor, truth: GroundTruth, groups: DenoisingGroups, config: Any
) -> tuple[Tensor, dict[str, Tensor]]:
    """The sum of the heads' losses as a mean over the boxes, and the last head's terms.

    `logits` and `boxes` are (head, batch, query, class or 4). The first head does not denoise.
    """
    heads, _, _, classes = logits.shape
    first = groups.queries
    with torch.no_grad():
        costs = _costs(logits[:, :, first:], boxes[:, :, first:], truth, config)
    matched = _matched(costs.numpy(force=True), truth, first)  # the step's one wait for the device
    *places, targets = np.hstack([_restored(truth, groups, heads), matched])
    pairs = np.stack([np.ravel_multi_index(places, logits.shape[:3]), targets])
    rows, index = onto(pairs, logits.device)

    found, wanted = boxes.flatten(0, 2).index_select(0, rows), truth.boxes[index]
    iou, giou = _overlaps(found, wanted)
    distances = F.l1_loss(found, wanted, reduction="none").sum(1) * config.weight_loss_bbox
    gaps = (1 - giou) * config.weight_loss_giou
    with torch.no_grad():
        cells = rows * classes + truth.classes[index]
        weights = config.focal_loss_alpha * logits.flatten().sigmoid() ** config.focal_loss_gamma
        weights = weights.scatter_(0, cells, iou)
        scores = torch.zeros_like(weights).scatter_(0, cells, iou)
    errors = F.binary_cross_entropy_with_logits(logits.flatten(), scores, weights, reduction="none")
    errors = errors.view(logits.shape).sum(3) * config.weight_loss_vfl

    mean = 1 / max(len(truth.boxes), 1)
    shares = torch.full_like(errors, mean)
    if first:
        shares[0, :, :first].zero_()
        shares[1:, :, :first].fill_(mean / groups.number)
    total = (errors * shares).sum() + ((distances + gaps) * shares.flatten()[rows]).sum()
    last = slice(len(targets) - matched.shape[1] // heads, None)
    terms = {"vfl": errors[-1, :, first:], "bbox": distances[last], "giou": gaps[last]}
    return total, {f"loss_{name}": term.detach().sum() * mean for name, term in terms.items()}


def _costs(logits: Tensor, boxes: Tensor, truth: GroundTruth, config: Any) -> Tensor:
    """(head, box, query): what it would cost to give a true box to each query of its image."""
    images = onto(truth.places()[0], logits.device)
    if config.use_focal_loss:
        chances = logits.transpose(2, 3).movedim(0, 2)[images, truth.classes].sigmoid()
        alpha, gamma, rest = config.matcher_alpha, config.matcher_gamma, 1 - chances
        as_absent = (1 - alpha) * torch.xlogy(chances**gamma, rest + 1e-8)
        naming = as_absent.sub(torch.xlogy(rest**gamma, chances + 1e-8), alpha=alpha)
    else:
        naming = -logits.softmax(3).transpose(2, 3).movedim(0, 2)[images, truth.classes]
    found, wanted = boxes[:, images], truth.boxes[:, None]
    costs: Tensor = (found - wanted).abs().sum(3) * config.matcher_bbox_cost
    costs.add_(naming.transpose(0, 1), alpha=config.matcher_class_cost)
    costs.sub_(_overlaps(found, wanted)[1], alpha=config.matcher_giou_cost)
    # A model that has diverged is still matched, so that its loss can say so.
    worst = torch.finfo(costs.dtype).max
    return costs.nan_to_num(worst, worst, worst)


def _matched(costs: NDArray[np.float32], truth: GroundTruth, first: int) -> Matches:
    """The cheapest assignments, head after head. Boxes beyond the number of queries get none."""
    from scipy.optimize import linear_sum_assignment

    stops = truth.counts.cumsum()
    starts = stops - truth.counts
    spans = [*map(slice, starts, stops)]
    solved = np.hstack([linear_sum_assignment(head[span]) for head in costs for span in spans])
    numbers, queries = solved.reshape(2, len(costs), -1)
    images = np.arange(len(spans)).repeat(truth.counts.clip(max=costs.shape[2]))
    return _matches(
        np.arange(len(costs))[:, None], images, first + queries, starts[images] + numbers
    )


def _restored(truth: GroundTruth, groups: DenoisingGroups, heads: int) -> Matches:
    """A near copy is to become the box that it was made from."""
    images, numbers = truth.places()
    queries = 2 * groups.slots * np.arange(groups.number)[:, None] + numbers
    return _matches(np.arange(1, heads)[:, None, None], images, queries, np.arange(len(images)))


def _matches(*columns: NDArray[np.integer]) -> Matches:
    return np.stack(np.broadcast_arrays(*columns), dtype=np.int64).reshape(4, -1)


def _overlaps(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and generalised IoU, of boxes as centres and sides whose shapes broadcast."""
    (start, stop, area), (other_start, other_stop, other_area) = _spans(ours), _spans(theirs)
    shared = _area((stop.minimum(other_stop) - start.maximum(other_start)).clamp(min=0))
    hull = _area(stop.maximum(other_stop) - start.minimum(other_start))
    union = area + other_area - shared
    iou = shared / union
    return iou, iou + union / hull - 1


def _spans(boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    centres, sides = boxes.chunk(2, -1)
    return centres.sub(sides, alpha=0.5), centres.add(sides, alpha=0.5), _area(sides)


def _area(sides: Tensor) -> Tensor:
    width, height = sides.unbind(-1)  # the gradient of `prod` would wait for the device
    return width * height
