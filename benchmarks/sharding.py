"""`fsdp: true` on CPUs: its steps against a hand-written FSDP2 loop, and its peak memory.

python -m benchmarks.sharding race
python -m benchmarks.sharding memory
"""

import os
import re
import statistics
import tempfile
from itertools import pairwise
from pathlib import Path
from time import perf_counter

import click
import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import stoker

FEATURES = 64


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return values + self.down(F.gelu(self.up(self.norm(values))))


def network(width: int, depth: int) -> nn.Module:
    blocks = (Block(width) for _ in range(depth))
    return nn.Sequential(nn.Linear(FEATURES, width), *blocks, nn.Linear(width, 1))


def samples(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(0))
    return inputs, inputs[:, :1].sin()


class Clock:
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step(self, event: object) -> None:
        self.times.append(perf_counter())


def config(width: int, depth: int, batch: int, steps: int) -> dict:
    return {
        "task": "custom",
        "data": {"train": samples(batch * steps)},
        "model": {"type": network, "width": width, "depth": depth},
        "loss": "mse",
        "optimizer": {"type": "adamw", "lr": 1e-4},
        "clip_norm": 1.0,
        "batch_size": batch,
        "steps": steps,
        "device": "cpu",
        "threads": 1,
        "compile": False,
        "fsdp": True,
    }


def with_stoker(folder: Path, *sizes: int) -> list[float]:
    clock = Clock()
    stoker.train(config(*sizes) | {"callbacks": [clock]}, runs=folder, restart=True, verbose=0)
    return clock.times


def by_hand(folder: Path, width: int, depth: int, batch: int, steps: int) -> list[float]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    rank, size, times = dist.get_rank(), dist.get_world_size(), []
    model, mesh = network(width, depth), init_device_mesh("cpu", (size,))
    for block in [*model[1:-1], model]:
        fully_shard(block, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for inputs, targets in zip(
        *(each.split(batch) for each in samples(batch * steps)), strict=True
    ):
        F.mse_loss(model(inputs[rank::size]), targets[rank::size]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(perf_counter())
    return times


def racing(folder: Path, repeats: int, *sizes: int) -> None:
    best = {by_hand: float("inf"), with_stoker: float("inf")}
    for _ in range(repeats):
        for contender in best:
            if times := contender(folder, *sizes):  # a callback runs in the first process alone
                seconds = statistics.median(late - early for early, late in pairwise(times[2:]))
                best[contender] = min(best[contender], seconds)
    if dist.get_rank() == 0:
        for contender, seconds in best.items():
            ratio = seconds / best[by_hand]
            click.echo(f"{contender.__name__:<12} {seconds * 1e3:7.1f} ms a step  {ratio:.3f}×")


def measuring(folder: Path, title: str, settings: dict) -> None:
    stoker.train(settings, runs=folder, verbose=0)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20
    click.echo(f"{title}, process {dist.get_rank()}: a peak of {peak:.2f} GiB")


def in_process(rank: int, size: int, meeting: Path, work, *arguments: object) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = next(
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(address.address == "127.0.0.1" for address in addresses)
    )
    torch.set_num_threads(1)
    dist.init_process_group("gloo", meeting.as_uri(), rank=rank, world_size=size)
    work(*arguments)
    dist.destroy_process_group()


def launch(size: int, work, *arguments: object) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(in_process, (size, Path(folder, "m"), work, *arguments), size)


@click.group(context_settings={"show_default": True})
def main() -> None:
    pass


@main.command()
@click.option("--width", default=512)
@click.option("--depth", default=6)
@click.option("--batch", default=256)
@click.option("--steps", default=20)
@click.option("--repeats", default=3, help="The best median of a step counts.")
def race(width: int, depth: int, batch: int, steps: int, repeats: int) -> None:
    """Two processes, with AdamW and clipping."""
    with tempfile.TemporaryDirectory() as folder:
        launch(2, racing, Path(folder), repeats, width, depth, batch, steps)


@main.command()
@click.option("--width", default=1280)
@click.option("--depth", default=30)
@click.option("--ranks", default=[4, 1], multiple=True)
def memory(width: int, depth: int, ranks: list[int]) -> None:
    """A whole run of two steps, from building the model to its final weights. Linux only."""
    with torch.device("meta"):
        click.echo(f"{sum(p.numel() for p in network(width, depth).parameters()):,} parameters")
    for size in ranks:
        with tempfile.TemporaryDirectory() as folder:
            launch(size, measuring, Path(folder), f"{size} in all", config(width, depth, 8, 2))


if __name__ == "__main__":
    main()
