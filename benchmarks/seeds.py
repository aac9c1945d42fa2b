"""Sixteen seeds, or sixteen settings, of the small MLP: Stoker's stack against running in turn.

python -m benchmarks.seeds [--vary seeds settings] [--runs 16] [--epochs 10] [--repeats 2]

The settings are learning rates from 0.0001 to 0.01, on one seed.
"""

import argparse
import statistics
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter

import torch
from safetensors.torch import load_file
from torch import nn

import stoker
from benchmarks.contenders import ignite, tuned
from benchmarks.workloads import WORKLOADS, Job, Pair, Workload

VARIED = ("seeds", "settings")


def rates(count: int) -> list[float]:
    return [float(f"{rate:.3g}") for rate in torch.logspace(-4, -2, count)]


def with_stoker(
    workload: Workload, data: Pair, vary: str, count: int, folder: Path, stack: object
) -> list:
    config = {
        "task": "custom",
        "data": {"train": data},
        "model": lambda: workload.model(),
        "loss": workload.loss,
        "optimizer": {"type": "adamw", "lr": workload.lr},
        "epochs": workload.epochs,
        "batch_size": workload.batch_size,
        "device": workload.device,
    }
    config |= {"seeds": count} if vary == "seeds" else {"sweep": {"optimizer.lr": rates(count)}}
    results = stoker.train(config | {"stack": stack}, runs=folder, verbose=0)
    return [load_file(result.directory / "model.safetensors") for result in results]


def in_turn(contender, workload: Workload, data: Pair, vary: str, count: int, folder: Path) -> list:
    states = []
    for number, rate in enumerate(rates(count)):
        torch.manual_seed(number if vary == "seeds" else 0)
        model = workload.model().to(workload.device)
        own = workload if vary == "seeds" else replace(workload, lr=rate)
        contender.fit(Job(own, model, data, folder))
        states.append(model.state_dict())
    return states


def mean_loss(workload: Workload, data: Pair, states: list) -> float:
    model: nn.Module = workload.model().eval()
    losses = []
    for state in states:
        model.load_state_dict(state)
        losses.append(workload.criterion()(model(data[0]), data[1]).item())
    return statistics.fmean(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="mlp")
    parser.add_argument("--vary", nargs="+", choices=VARIED, default=VARIED)
    parser.add_argument("--runs", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="*", default=["stoker", "tuned", "ignite"], help="in turn")
    options = parser.parse_args()
    workload = replace(WORKLOADS[options.workload], epochs=options.epochs, device=options.device)
    data = workload.data()
    others = {
        "stoker": partial(with_stoker, stack=False),
        "tuned": partial(in_turn, tuned),
        "ignite": partial(in_turn, ignite),
    }
    contenders = {"stoker": partial(with_stoker, stack="auto")}
    contenders |= {f"{name}, in turn": others[name] for name in options.only}
    for vary in options.vary:
        print(f"{options.runs} {vary}")
        times, losses = {name: [] for name in contenders}, {}
        for _ in range(options.repeats):
            for name, fit in contenders.items():
                with tempfile.TemporaryDirectory() as folder:
                    started = perf_counter()
                    states = fit(workload, data, vary, options.runs, Path(folder))
                    times[name].append(perf_counter() - started)
                    losses[name] = mean_loss(workload, data, states)
        for name, seconds in times.items():
            ratio = min(seconds) / min(times["stoker"])
            print(
                f"  {name:<16} {min(seconds):6.2f} s  {ratio:5.2f}×  mean loss {losses[name]:.4f}"
            )


if __name__ == "__main__":
    main()
