"""Categories and texts are held as small codes, and widened only for the rows in use."""

import torch
from torch import Tensor

from stoker.tasks.tabular.inputs import Inputs


class Widening:
    """From rows of numbers, codes and any targets to the model's matrix and those targets."""

    def __init__(self, inputs: Inputs) -> None:
        self._width = inputs.width
        starts, weights = [], [1.0] * inputs.number_count
        for category in inputs.categories:
            starts.append(len(weights))
            weights += [1.0] * category.cardinality
        self._texts = []
        for text in inputs.texts:
            self._texts.append((slice(len(starts), len(starts) + text.slots), text.length))
            starts += [len(weights)] * text.slots
            weights += [0.0, *text.weights]
        self._starts = torch.tensor(starts, dtype=torch.int64)
        self._weights = torch.tensor(weights, dtype=torch.float32)

    def __call__(self, rows: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        numbers, codes, *target = rows
        target = [each if each.is_floating_point() else each.long() for each in target]
        if not len(self._starts):
            return numbers, *target
        if self._starts.device != codes.device:
            self._starts, self._weights = (
                t.to(codes.device) for t in (self._starts, self._weights)
            )
        places = codes + self._starts  # (rows, slots)
        matrix = torch.nn.functional.pad(numbers, (0, self._width - numbers.shape[1]))
        if not self._texts:
            return matrix.scatter_(1, places, 1.0), *target
        weights = self._weights[places]
        blocks = [weights[:, : self._texts[0][0].start]]
        for slots, wanted in self._texts:
            length = weights[:, slots].square().sum(1, keepdim=True).sqrt().clamp(min=1)
            blocks.append(weights[:, slots] * (wanted / length))
        return matrix.scatter_(1, places, torch.cat(blocks, 1).to(matrix.dtype)), *target
