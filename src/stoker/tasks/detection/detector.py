"""What the task asks of a model."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
UNCHANGED = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
"""Like IMAGENET, a mean and a deviation."""
PRIOR = 0.01
"""The score that every class starts with."""

# RT-DETR's anchors, and so its boxes, take the dtype of the first. bf16 would place them only to
# one part in 256, and would give many boxes the same score.
_PRECISE = re.compile(r"\.(decoder_input_proj|class_embed)\.\d+$")
# transformers' names for the layers that give scores and boxes, in the DETRs and in YOLOS.
_HEADS = re.compile(r"(class_(embed|labels_classifier)|score_head|bbox_(embed|head|predictor))$")


class Detector(nn.Module):
    """One of transformers' detectors, with the normalisation that its weights were trained on."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: Any, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        for name, module in network.named_modules():
            if _PRECISE.search(name):
                module.register_forward_hook(_in_full_precision)
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(3, 1, 1))

    def forward(
        self, images: Tensor, labels: list[dict[str, Tensor]] | None = None
    ) -> dict[str, Any]:
        """From RGB in 0 to 1, `logits` (batch, query, class) and `pred_boxes` (batch, query, 4).

        With labels, also `loss`, a mean over the boxes, and its parts in `loss_dict`.
        """
        output = self.network(pixel_values=self.normalised(images), labels=labels)
        return {k: output[k] for k in ("logits", "pred_boxes", "loss", "loss_dict") if k in output}

    def heads(self) -> list[nn.Module]:
        return [module for name, module in self.network.named_modules() if _HEADS.search(name)]

    def normalised(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def _in_full_precision(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.float()
