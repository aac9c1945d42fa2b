"""EfficientGCN and its inputs for NTU RGB+D, written straight from the published description.

It shares no code with Stoker, whose model is timed and tested against it.
"""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

EDGES = (
    "1-2 2-21 3-21 4-3 5-21 6-5 7-6 8-7 9-21 10-9 11-10 12-11 13-1 14-13 15-14 16-15 17-1 18-17 "
    "19-18 20-19 22-23 23-8 24-25 25-12"
)
PARENTS = [2, 2, 21, 3, 21, 5, 6, 7, 21, 9, 10, 11, 1, 13, 14, 15, 1, 17, 18, 19, 2, 23, 8, 25, 12]
SIZES = {  # each block's width and depth
    0: ((48, 0), (32, 0), (64, 1), (128, 1)),
    2: ((64, 1), (32, 1), (96, 2), (192, 2)),
    4: ((96, 2), (48, 2), (128, 3), (272, 3)),
}


def adjacency() -> torch.Tensor:
    step = np.eye(25)
    for edge in EDGES.split():
        a, b = (int(joint) - 1 for joint in edge.split("-"))
        step[a, b] = step[b, a] = 1
    within = [np.linalg.matrix_power(step, hops) > 0 for hops in range(11)]
    rings = np.stack([within[0], within[1] ^ within[0], within[2] ^ within[1]])
    return torch.tensor(rings / within[10].sum(0), dtype=torch.float32)


def features(x: np.ndarray) -> np.ndarray:
    """From one clip's (xyz, frame, joint, body) to (3, 6, frame, joint, body)."""
    joint, velocity, bone = inputs = np.zeros((3, 6, *x.shape[1:]), np.float32)
    joint[:3], joint[3:] = x, x - x[:, :, 1:2]
    velocity[:3, :-2], velocity[3:, :-2] = x[:, 1:-1] - x[:, :-2], x[:, 2:] - x[:, :-2]
    bone[:3] = x - x[:, :, np.subtract(PARENTS, 1)]
    bone[3:] = np.arccos(bone[:3] / (np.linalg.norm(bone[:3], axis=0) + 1e-4))
    return inputs


def conv(inputs, outputs, kernel=1, stride=1, groups=1):
    layer = nn.Conv2d(inputs, outputs, (kernel, 1), (stride, 1), (kernel // 2, 0), groups=groups)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Graph(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.register_buffer("adjacency", adjacency(), persistent=False)
        self.edges = nn.Parameter(torch.ones(3, 25, 25))
        self.conv, self.norm = nn.Conv2d(inputs, 3 * outputs, 1), nn.BatchNorm2d(outputs)
        self.residual = nn.Identity() if inputs == outputs else conv(inputs, outputs)

    def forward(self, x):
        hops = self.conv(x).unflatten(1, (3, -1))
        mixed = torch.einsum("nkctv,kvw->nctw", hops, self.adjacency * self.edges).contiguous()
        return F.silu(self.norm(mixed) + self.residual(x))


class Temporal(nn.Module):
    def __init__(self, kind, c, stride):
        super().__init__()
        if kind == "basic":
            body = [conv(c, c, 5, stride)]
        elif kind == "sg":
            body = [conv(c, c, 5, groups=c), nn.SiLU(), conv(c, c // 2), conv(c // 2, c)]
            body += [nn.SiLU(), conv(c, c, 5, stride, groups=c)]
        else:
            body = [conv(c, 2 * c), nn.SiLU(), conv(2 * c, 2 * c, 5, stride, groups=2 * c)]
            body += [nn.SiLU(), conv(2 * c, c)]
        self.body = nn.Sequential(*body)
        self.residual = nn.Identity() if stride == 1 else conv(c, c, 1, stride)
        self.act = nn.SiLU() if kind == "basic" else nn.Identity()

    def forward(self, x):
        return self.act(self.body(x) + self.residual(x))


class Attention(nn.Module):
    def __init__(self, c, reduction):
        super().__init__()
        self.shared = conv(c, c // reduction)
        self.frames, self.joints = nn.Conv2d(c // reduction, c, 1), nn.Conv2d(c // reduction, c, 1)
        self.norm = nn.BatchNorm2d(c)

    def forward(self, x):
        means = torch.cat([x.mean(3, keepdim=True), x.mean(2, keepdim=True).mT], dim=2)
        frames, joints = F.hardswish(self.shared(means)).split(x.shape[2:], dim=2)
        gate = self.frames(frames).sigmoid() * self.joints(joints.mT).sigmoid()
        return F.silu(self.norm(x * gate) + x)


class Direct(nn.Module):
    def __init__(self, classes=60, scale=0, layer="sg"):
        super().__init__()
        sizes = SIZES[scale]

        def blocks(inputs, sizes, stride):
            for width, depth in sizes:
                yield Graph(inputs, width)
                yield from (Temporal(layer, width, 1 if n else stride) for n in range(depth))
                yield Attention(width, 2 if layer == "sg" else 4)
                inputs = width

        self.branches = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm2d(6), Graph(6, 64), Temporal("basic", 64, 1), *blocks(64, sizes[:2], 1)
            )
            for _ in range(3)
        )
        self.trunk = nn.Sequential(*blocks(3 * sizes[1][0], sizes[2:], 2))
        self.dropout, self.classifier = nn.Dropout(0.25), nn.Linear(sizes[3][0], classes)

    def forward(self, x):
        bodies, clips = x.shape[5], x.permute(1, 0, 5, 2, 3, 4).flatten(1, 2)
        x = self.trunk(torch.cat([net(c) for net, c in zip(self.branches, clips, strict=True)], 1))
        pooled = x.mean((2, 3)).unflatten(0, (-1, bodies)).mean(1)
        return self.classifier(self.dropout(pooled))

    def take_weights(self, other: nn.Module) -> None:
        """The two models make their layers in the same order, under other names."""
        self.load_state_dict(dict(zip(self.state_dict(), other.state_dict().values(), strict=True)))


def skeleton_text(clip: np.ndarray) -> str:
    """A .skeleton file of a (frame, body, joint, xyz) clip. Bodies of zeros are left out."""
    rest = "277.419 191.8218 1036.233 519.1677 -0.2059419 0.05349901 0.9692109 -0.1239193 2"
    lines = [str(len(clip))]
    for frame in clip:
        lines.append(str(len(bodies := [body for body in frame if body.any()])))
        for number, body in enumerate(bodies):
            lines += [f"7205759403793110{number} 0 1 1 1 1 0 0.02764709 0.05745083 2", "25"]
            lines += [f"{x:.7g} {y:.7g} {z:.7g} {rest}" for x, y, z in body.tolist()]
    return "\n".join([*lines, ""])
