"""Random programs, replayed in buffers that are reused, give the eager bits call after call.

No try-out stands in between, so a recording that is wrong fails here and is not just dropped.
"""

import random
from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional as F

from stoker.accel.audit import Flattened, copies
from stoker.accel.recording import record
from stoker.engine.flops import FlopCounter
from stoker.engine.task import Loss

SIDE = 4


def overwritten(x, y):
    own = x * 1
    own[:, :2] = y[:, 2:]
    return own


def changed_through_a_view(x, y):
    own = x + y
    own.t()[1:].mul_(2)
    return own


def gated(x, y):
    left, right = torch.unsafe_chunk(x + y, 2, 1)
    return torch.cat([left.sigmoid_(), right.tanh_()], 1)


# Each takes two (SIDE, SIDE) tensors and gives one, so that any buffer fits any result.
STEPS = [
    *(torch.add, torch.mul, torch.matmul, torch.maximum, torch.atan2),
    *(overwritten, changed_through_a_view, gated),
    lambda x, y: x.t(),
    lambda x, y: (x + y).t_().unsqueeze_(1).mul_(2).squeeze_(),
    lambda x, y: x + x.t(),
    lambda x, y: x * x[:1],
    lambda x, y: x[1].expand(SIDE, SIDE),
    lambda x, y: x.t().reshape(-1).view(SIDE, SIDE),
    lambda x, y: x.contiguous(),
    lambda x, y: x.detach() - y,
    lambda x, y: x - x.diagonal(),
    lambda x, y: x.where(y > 0, y),
    lambda x, y: x.lerp(y, x.sigmoid()),
    lambda x, y: x.addcmul(x, y),
    lambda x, y: x.clamp(y - 1, y + 1),
    lambda x, y: x.masked_fill(y > 1, 0),
    lambda x, y: x.gather(1, y.argsort(1)),
    lambda x, y: x[y.argmax(1)],
    lambda x, y: x.softmax(0),
    lambda x, y: x.cumsum(1),
    lambda x, y: x.double().sin().float(),
    lambda x, y: x / (1 + y.norm()),
    lambda x, y: (x - y).relu_(),
    lambda x, y: x + torch.zeros(SIDE, SIDE).add_(y),
    lambda x, y: x * (torch.arange(SIDE) + 1)[:, None].float().sqrt(),
    lambda x, y: torch.ones_like(x) * 2 - y,
    lambda x, y: x.new_zeros(SIDE, SIDE).index_add_(0, torch.arange(SIDE) // 2, y) / 3,
    lambda x, y: F.batch_norm(x, mean := torch.zeros(SIDE), torch.ones(SIDE), training=True) + mean,
    lambda x, y: torch.cat([x[:0].exp(), x[:1], y[1:]]),
    lambda x, y: torch.stack([*x.unbind()[2:], *y.unbind(1)[:2]]),
    lambda x, y: torch.fft.fft(x).mul(torch.fft.fft(y).conj()).imag,
    lambda x, y: F.linear(x[None], y, x[0])[0],
    lambda x, y: F.layer_norm(x, [SIDE], y[0]),
    lambda x, y: F.dropout(x, 0.3),
    lambda x, y: F.gelu(x),
    lambda x, y: F.logsigmoid(x),
    lambda x, y: F.mse_loss(x, y, reduction="none"),
    lambda x, y: x * F.smooth_l1_loss(x, y),
]


def random_step(seed, weights, buffer):
    draw = random.Random(seed)
    plan = [(draw.choice(STEPS), draw.randrange(n), draw.randrange(n)) for n in range(5, 21)]

    def derive(batch):
        values = [*batch, *weights]
        for function, first, second in plan:
            values.append(function(values[-1 - first // 2], values[second]))
        buffer.lerp_(values[10].detach(), 0.1)
        total = sum((value * weights[0]).tanh().sum() for value in values[-3:])
        gradients = torch.autograd.grad(total, weights, allow_unused=True)
        return Loss(total, SIDE, {"some": values[12].sum(), "all": total}), list(gradients)

    return derive


@pytest.mark.parametrize("seeds", [range(start, start + 15) for start in range(0, 60, 15)], ids=str)
def test_a_random_program_is_replayed_to_the_bit(seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        weights = [torch.randn(SIDE, SIDE, requires_grad=True) for _ in range(3)]
        buffer = torch.zeros(SIDE, SIDE)
        first, *batches = [tuple(copies(pair)) for pair in torch.randn(4, 2, SIDE, SIDE)]
        eager = Flattened(random_step(seed, weights, buffer), first)
        outcomes = []
        for function in (eager, record(eager, first)[0]):
            torch.manual_seed(seed)
            buffer.zero_()
            results = []
            for batch in batches:
                # Watched, some of torch's gradients are laid out otherwise, and so round otherwise.
                with FlopCounter() if function is eager else nullcontext():
                    values = function(*batch)
                lasting = values[: eager.sums]
                results.append([*lasting, *copies([*values, *batch, *weights, buffer])])
            outcomes.append(results)
        torch.testing.assert_close(*outcomes, rtol=0, atol=0, equal_nan=True, msg=f"seed {seed}")
