"""EfficientGCN (Song, Zhang, Shan and Wang, arXiv 2106.15125)."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from stoker.tasks.skeleton.layers import GraphLayer, JointAttention, Norm, TemporalLayer

_STEM = 64
_WIDTHS, _DEPTHS = (48, 24, 64, 128), (0.5, 0.5, 1, 1)
_WIDER, _DEEPER = 1.2, 1.35
_RATIO = 2  # by which an SG layer narrows, and an EpSep layer widens
_ATTENTION_REDUCTIONS = {"sg": 2, "epsep": 4}


def compound_scaling(scale: int) -> list[tuple[int, int]]:
    """Each block's width and depth. Halves round to even, so B0's first two have no depth."""
    return [
        (max(16, 16 * round(width * _WIDER**scale / 16)), round(depth * _DEEPER**scale))
        for width, depth in zip(_WIDTHS, _DEPTHS, strict=True)
    ]


class EfficientGCN(nn.Module):
    """Takes (batch, input, channel, frame, joint, body), with a branch for each input."""

    def __init__(
        self,
        num_classes: int,
        adjacency: Tensor,
        num_inputs: int = 3,
        in_channels: int = 6,
        scale: int = 0,
        layer: str = "sg",
        attention: bool = True,
        dropout: float = 0.25,
    ) -> None:
        super().__init__()
        sizes = compound_scaling(scale)

        def blocks(inputs: int, numbers: tuple[int, int], stride: int) -> dict[str, nn.Module]:
            made: dict[str, nn.Module] = {}
            for number in numbers:
                width, depth = sizes[number - 1]
                parts: dict[str, nn.Module] = {"graph": GraphLayer(inputs, width, adjacency)}
                for n in range(depth):
                    parts[f"time{n + 1}"] = TemporalLayer(layer, width, 1 if n else stride, _RATIO)
                if attention:
                    parts["attention"] = JointAttention(width, _ATTENTION_REDUCTIONS[layer])
                made[f"block{number}"], inputs = _named(**parts), width
            return made

        self.branches = nn.ModuleList(
            _named(
                norm=Norm(in_channels),
                graph=GraphLayer(in_channels, _STEM, adjacency),
                time=TemporalLayer("basic", _STEM, 1, _RATIO),
                **blocks(_STEM, (1, 2), stride=1),
            )
            for _ in range(num_inputs)
        )
        self.trunk = _named(**blocks(num_inputs * sizes[1][0], (3, 4), stride=2))
        self.dropout = nn.Dropout(dropout)
        self.classifier = nn.Linear(sizes[3][0], num_classes)
        self._initialise()

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.dropout(self._feature_map(inputs).mean((1, 2, 3))))
        return logits

    def extract_features(self, inputs: Tensor) -> dict[str, Tensor]:
        """With the predicted class's score at each (frame, joint, body); the mean is its logit."""
        features = self._feature_map(inputs)
        embeddings = features.mean((1, 2, 3))
        chosen = self.classifier(embeddings).argmax(1)
        scores = torch.einsum("nmtvc,nc->ntvm", features, self.classifier.weight[chosen])
        scores = scores + self.classifier.bias[chosen, None, None, None]
        frames, steps = inputs.shape[3], scores.shape[1]
        nearest = torch.arange(frames, device=inputs.device) * steps // frames
        return {"embeddings": embeddings, "activation": scores[:, nearest]}

    def by_sample(self, output: Tensor, samples: int) -> Tensor:
        """A layer's (clip, channel, frame, joint) as (sample, body, channel, frame, joint)."""
        return output.unflatten(0, (samples, -1)) if output.ndim == 4 else output

    def _feature_map(self, inputs: Tensor) -> Tensor:
        """(batch, body, frame, joint, channel)"""
        # (input, clip, channel, frame, joint), where each body is a clip and channels lie last.
        clips = inputs.permute(1, 0, 5, 3, 4, 2).contiguous().flatten(1, 2).permute(0, 1, 4, 2, 3)
        joined = torch.cat([branch(clips[n]) for n, branch in enumerate(self.branches)], dim=1)
        features: Tensor = self.trunk(joined).unflatten(0, (-1, inputs.shape[5]))
        return features.permute(0, 1, 3, 4, 2)

    def _initialise(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
            elif isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.001)
            if isinstance(module, nn.Conv2d | nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)


def _named(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))
