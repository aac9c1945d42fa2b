"""EfficientGCN (Song, Zhang, Shan and Wang, arXiv 2106.15125)."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Final

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Tensors are (clip, channel, frame, joint), with channels last in memory.
# In that layout a frame is a (joint, channel) matrix, so a graph convolution moves nothing around.
_KERNEL = 5
_SETTLED = 200


class Norm(nn.BatchNorm2d):
    """Evaluates without what is left in the running statistics of their start at 0 and 1.

    Variances here are near 0.001, so that rest would keep a model at chance for its first fifty
    steps, however well it had learned. After two hundred, this is plain BatchNorm to the bit.
    """

    def forward(self, x: Tensor) -> Tensor:
        if x.is_mps:  # where channels_last has given wrong gradients (pytorch/pytorch#175189)
            x = x.contiguous()
        if self.training:
            return super().forward(x)
        mean, var, count = self.running_mean, self.running_var, self.num_batches_tracked
        assert mean is not None and var is not None and count is not None and self.momentum
        left = (1 - self.momentum) ** count.to(var.dtype) * ((count > 0) & (count < _SETTLED))
        mean, var = mean / (1 - left), (var - left).clamp(min=0) / (1 - left)
        return F.batch_norm(x, mean, var, self.weight, self.bias, eps=self.eps)


class GraphLayer(nn.Module):
    adjacency: Tensor

    def __init__(self, inputs: int, outputs: int, adjacency: Tensor) -> None:
        super().__init__()
        self.register_buffer("adjacency", adjacency.clone(), persistent=False)  # (hop, from, to)
        self.edges = nn.Parameter(torch.ones_like(adjacency))
        self.conv = nn.Conv2d(inputs, len(adjacency) * outputs, 1)
        self.norm = Norm(outputs)
        self.shortcut = nn.Identity() if inputs == outputs else _pointwise(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        # Mixing joints and mixing channels commute, so the joints are mixed on the narrower side.
        graph = self.adjacency * self.edges
        if self.conv.in_channels <= self.norm.num_features:
            mixed = self._joints_first(x, graph)
        else:
            mixed = _mix(graph.permute(2, 1, 0).flatten(1), self.conv(x))
        return F.silu(self.norm(mixed).add_(self.shortcut(x)))

    def _joints_first(self, x: Tensor, graph: Tensor) -> Tensor:
        assert self.conv.bias is not None
        hops = len(graph)
        gathered = _mix(graph.permute(2, 0, 1).flatten(0, 1), x)  # a set of channels for each hop
        weight = self.conv.weight.unflatten(0, (hops, -1)).transpose(0, 1).flatten(1, 2)
        bias = graph.sum(1).T @ self.conv.bias.view(hops, -1)  # (joint, channel)
        return F.conv2d(gathered, weight).add_(bias.T[:, None])


def _mix(matrix: Tensor, x: Tensor) -> Tensor:
    """`matrix @ frame` for each frame, which is read as rows of joints, or of (joint, hop)."""
    clips, _, frames, joints = x.shape
    rows = x.permute(0, 2, 3, 1).reshape(clips * frames, matrix.shape[1], -1)
    mixed = torch.bmm(matrix.expand(clips * frames, -1, -1), rows)
    return mixed.view(clips, frames, joints, -1).permute(0, 3, 1, 2)


class TemporalLayer(nn.Module):
    def __init__(self, kind: str, width: int, stride: int, ratio: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*_BODIES[kind](width, stride, ratio))
        self.shortcut = nn.Identity() if stride == 1 else _pointwise(width, width, stride)
        self.act = nn.SiLU() if kind == "basic" else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.act(self.body(x).add_(self.shortcut(x)))
        return output


class JointAttention(nn.Module):
    """ST-JointAtt: a gate for each frame, times a gate for each joint."""

    def __init__(self, width: int, reduction: int) -> None:
        super().__init__()
        inner = max(width // reduction, 1)
        self.squeeze = nn.Sequential(*_pointwise(width, inner), nn.Hardswish())
        self.frames = nn.Conv2d(inner, width, 1)
        self.joints = nn.Conv2d(inner, width, 1)
        self.norm = Norm(width)

    def forward(self, x: Tensor) -> Tensor:
        frames, joints = x.shape[2:]
        rows = x.permute(0, 2, 3, 1)  # (clip, frame, joint, channel), as in memory
        # The gradient of a sum is a view, while that of a mean is a tensor of the full size.
        means = torch.cat([rows.sum(2) / joints, rows.sum(1) / frames], dim=1)
        squeezed = self.squeeze(means[:, :, None].permute(0, 3, 1, 2))
        by_frame = self.frames(squeezed[:, :, :frames]).sigmoid().permute(0, 2, 3, 1)
        by_joint = self.joints(squeezed[:, :, frames:]).sigmoid().permute(0, 3, 2, 1)
        gated = (rows * by_frame * by_joint).permute(0, 3, 1, 2)
        return F.silu(self.norm(gated).add_(x))


def _pointwise(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1, (stride, 1)), Norm(outputs))


def _over_time(width: int, stride: int, groups: int) -> nn.Sequential:
    conv = nn.Conv2d(width, width, (_KERNEL, 1), (stride, 1), (_KERNEL // 2, 0), groups=groups)
    return nn.Sequential(conv, Norm(width))


def _basic(width: int, stride: int, _: int) -> list[nn.Module]:
    return [*_over_time(width, stride, groups=1)]


def _sandglass(width: int, stride: int, reduction: int) -> list[nn.Module]:
    inner = max(width // reduction, 1)
    return [
        *_over_time(width, 1, groups=width),
        nn.SiLU(),
        *_pointwise(width, inner),
        *_pointwise(inner, width),
        nn.SiLU(),
        *_over_time(width, stride, groups=width),
    ]


def _expanded_separable(width: int, stride: int, expansion: int) -> list[nn.Module]:
    inner = width * expansion
    return [
        *_pointwise(width, inner),
        nn.SiLU(),
        *_over_time(inner, stride, groups=inner),
        nn.SiLU(),
        *_pointwise(inner, width),
    ]


_BODIES: Final[Mapping[str, Callable[[int, int, int], list[nn.Module]]]] = {
    "basic": _basic,
    "sg": _sandglass,
    "epsep": _expanded_separable,
}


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
