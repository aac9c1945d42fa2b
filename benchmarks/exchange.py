"""Two processes on gloo: Stoker against a loop on torch's DistributedDataParallel.

python -m benchmarks.exchange
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median
from time import perf_counter, process_time

import click
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

SIZE, WIDTH, RATE = 2, 2048, 1e-4


def by_ddp(
    model: nn.Module, data: list[torch.Tensor], batch: int, folder: Path | None
) -> list[float]:
    wrapped, ends = nn.parallel.DistributedDataParallel(model), []
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.0, fused=True)
    for whole in zip(*(field.split(batch) for field in data), strict=True):
        inputs, target = (field.chunk(SIZE)[dist.get_rank()] for field in whole)
        optimizer.zero_grad()
        F.mse_loss(wrapped(inputs), target).backward()
        optimizer.step()
        ends.append(perf_counter())
    if folder and dist.get_rank() == 0:
        weights = model.state_dict()
        for name, state in {"last": [weights, optimizer.state_dict()], "weights": weights}.items():
            with (folder / f"{name}.pt").open("wb") as file:
                torch.save(state, file)
                os.fsync(file.fileno())
    return ends


def by_stoker(
    model: nn.Module, data: list[torch.Tensor], batch: int, folder: Path | None
) -> list[float]:
    import stoker

    ends = []

    class Clock(stoker.Callback):
        def on_step(self, event: stoker.Event) -> None:
            ends.append(perf_counter())

    stoker.Trainer(
        model,
        loss="mse",
        optimizer={"type": "adamw", "lr": RATE, "weight_decay": 0.0},
        epochs=1,
        batch_size=batch,
        shuffle=False,
        device="cpu",
        callbacks=[Clock()],
        directory=folder and folder / "run",
        verbose=0,
    ).fit(tuple(data))
    return ends


CONTENDERS = {"ddp": by_ddp, "stoker": by_stoker}


def one_process(contender: str, rank: int, folder: Path, options: dict[str, int]) -> None:
    store = dist.FileStore(str(folder / "store"))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=SIZE)
    torch.manual_seed(0)
    blocks = ((nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(options["layers"]))
    model = nn.Sequential(*(part for block in blocks for part in block), nn.Linear(WIDTH, 1))
    inputs = torch.randn(options["steps"] * options["batch"], WIDTH)
    data = [inputs, inputs[:, :1].sin()]
    dist.barrier()
    started, used = perf_counter(), process_time()
    ends = CONTENDERS[contender](model, data, options["batch"], folder if options["save"] else None)
    found = {
        "seconds": perf_counter() - started,
        "cpu": process_time() - used,
        "step": median([later - end for end, later in pairwise(ends)] or [0]),
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3,
        "output": model(inputs[:64]).flatten().tolist(),
    }
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


def launch(contender: str, options: dict[str, int]) -> dict[str, float]:
    """The first process's results, with the larger of the two peaks."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __spec__.name, "--as-rank", contender, folder]
        processes = [
            subprocess.Popen([*command, str(rank), json.dumps(options)], env=environment)
            for rank in range(SIZE)
        ]
        if {process.wait() for process in processes} != {0}:
            raise click.ClickException(f"{contender} failed")
        ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(SIZE)]
    return ranks[0] | {"megabytes": max(rank["megabytes"] for rank in ranks)}


@click.command(context_settings={"show_default": True})
@click.option("--layers", default=12, help="Of 4.2M parameters each.")
@click.option("--steps", default=20)
@click.option("--batch", default=64, help="Over both processes.")
@click.option("--save", is_flag=True, help="Both end with a checkpoint and weights on disk.")
@click.option("--repeats", default=3, help="The median counts.")
@click.option("--as-rank", type=(str, Path, int, json.loads), hidden=True)
def main(
    repeats: int, as_rank: tuple[str, Path, int, dict[str, int]] | None, **options: int
) -> None:
    """From the built model to the end of training, so with set-up and the imports that it needs."""
    if as_rank:
        contender, folder, rank, given = as_rank
        return one_process(contender, rank, folder, given)
    rounds = [{name: launch(name, options) for name in CONTENDERS} for _ in range(repeats)]
    outputs = (torch.tensor(found["output"]) for found in rounds[0].values())
    torch.testing.assert_close(*outputs, rtol=0, atol=1e-3)
    for key, title in {
        "seconds": "in all, s",
        "cpu": "of CPU, s",
        "step": "a step, s",
        "megabytes": "peak, MB",
    }.items():
        ddp, own = (median(each[name][key] for each in rounds) for name in CONTENDERS)
        click.echo(f"{title:<10} DDP {ddp:9.3f}   Stoker {own:9.3f}   {own / ddp - 1:+.1%}")
    return None


if __name__ == "__main__":
    main()
