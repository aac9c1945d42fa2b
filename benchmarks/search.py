"""Stoker's search against Optuna's, and its verdict on tables of pure noise.

python -m benchmarks.search race concrete.csv airfoil.csv abalone.csv
python -m benchmarks.search noise
"""

import gc
import logging
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, inf
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np
import optuna
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import stoker
from benchmarks.workloads import Pair, mlp
from stoker.experiment.build import prepare_data
from stoker.experiment.plan import resolve
from stoker.runs.search import read_search

TRIALS, MOST_DRAWS, EPOCHS, STEPS_PER_EPOCH, HIDDEN = 64, 128, 27, 24, [64, 64]
SPACE = {
    "optimizer.lr": {"min": 1e-4, "max": 1e-1, "log": True},
    "optimizer.weight_decay": {"min": 1e-4, "max": 1.0, "log": True},
    "model.dropout": {"min": 0.0, "max": 0.5},
}
PRUNERS: dict[str, Callable[[], Any]] = {
    "median": lambda: optuna.pruners.MedianPruner(n_warmup_steps=3),
    "halving": lambda: optuna.pruners.SuccessiveHalvingPruner(3, reduction_factor=3),
    "hyperband": lambda: optuna.pruners.HyperbandPruner(3, EPOCHS, reduction_factor=3),
}
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Problem:
    """A regression on a table's last column. Everyone gets the tensors that Stoker makes of it."""

    config: dict[str, Any]
    splits: dict[str, Pair]
    reseeds: bool = False
    """Whether each of Optuna's trials has a seed of its own, and so can win by that."""

    @classmethod
    def of(cls, file: Path) -> "Problem":
        table = pd.read_csv(file)
        data = {"train": str(file), "target": table.columns[-1], "kind": "regression"}
        config = {
            "task": "tabular",
            "data": data | {"valid": 0.15, "test": 0.15},
            "model": {"type": "mlp", "hidden": HIDDEN},
            "loss": "mse",
            "optimizer": {"type": "adamw", "lr": 1e-3, "weight_decay": 0.01},
            "schedule": {"type": "cosine"},
            "ema": None,
            "epochs": EPOCHS,
            "batch_size": ceil(0.7 * len(table) / STEPS_PER_EPOCH) + 1,
            "device": "cpu",
        }
        splits = prepare_data(resolve(config)).splits
        rows = {
            name: [each.data[n] for n in range(len(each.data))] for name, each in splits.items()
        }
        pairs = {name: default_collate(each) for name, each in rows.items()}
        return cls(config, {name: (x, y.reshape(-1, 1)) for name, (x, y) in pairs.items()})

    def build(self, trial: optuna.Trial, **more: bool) -> tuple[nn.Module, Any, Any]:
        lr, decay, dropout = (
            trial.suggest_float(key, axis["min"], axis["max"], log=axis.get("log", False))
            for key, axis in SPACE.items()
        )
        x, _ = self.splits["train"]
        model = mlp(x.shape[1], *HIDDEN, 1, dropout=dropout)
        optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=decay, **more)
        steps = EPOCHS * ceil(len(x) / self.config["batch_size"])
        return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    @torch.no_grad()
    def loss(self, model: nn.Module, split: str) -> float:
        x, y = self.splits[split]
        loss = nn.functional.mse_loss(model.eval()(x), y).nan_to_num(inf).item()
        model.train()
        return loss


@dataclass
class Tracker:
    """Keeps a trial's best epoch, as Stoker does, and tells the pruner of it."""

    problem: Problem
    trial: optuna.Trial
    best: float = inf
    test: float = inf

    def should_stop(self, model: nn.Module, epoch: int, loss: float) -> bool:
        if loss < self.best:
            self.best, self.test = loss, self.problem.loss(model, "test")
        self.trial.report(self.best, epoch + 1)
        return epoch + 1 < EPOCHS and self.trial.should_prune()

    def result(self) -> float:
        self.trial.set_user_attr("test", self.test)
        return self.best


def hand_tuned(problem: Problem, trial: optuna.Trial) -> float:
    """As `contenders/tuned.py`: resident tensors, one gather for each epoch, a fused optimiser."""
    model, optimizer, schedule = problem.build(trial, fused=True)
    (x, y), size = problem.splits["train"], problem.config["batch_size"]
    tracker = Tracker(problem, trial)
    for epoch in range(EPOCHS):
        order = torch.randperm(len(x))
        for inputs, target in zip(x[order].split(size), y[order].split(size), strict=True):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), target).backward()
            optimizer.step()
            schedule.step()
        if tracker.should_stop(model, epoch, problem.loss(model, "valid")):
            raise optuna.TrialPruned
    return tracker.result()


def with_lightning(problem: Problem, trial: optuna.Trial) -> float:
    """With its default logger and checkpoints, but no progress bar."""
    import lightning

    model, optimizer, schedule = problem.build(trial)
    tracker = Tracker(problem, trial)

    class Module(lightning.LightningModule):
        def training_step(self, batch: Pair, _: int) -> torch.Tensor:
            self.log("train_loss", loss := nn.functional.mse_loss(self.net(batch[0]), batch[1]))
            return loss

        def validation_step(self, batch: Pair, _: int) -> None:
            self.log("valid_loss", loss := nn.functional.mse_loss(self.net(batch[0]), batch[1]))
            if tracker.should_stop(self.net, self.current_epoch, loss.item()):
                raise optuna.TrialPruned

        def configure_optimizers(self) -> Any:
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    module = Module()
    module.net = model
    train, valid = (TensorDataset(*problem.splits[name]) for name in ("train", "valid"))
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    with tempfile.TemporaryDirectory() as folder:
        lightning.Trainer(
            max_epochs=EPOCHS, accelerator="cpu", default_root_dir=folder, **quiet
        ).fit(
            module,
            DataLoader(train, problem.config["batch_size"], shuffle=True),
            DataLoader(valid, len(valid)),
        )
    return tracker.result()


@dataclass(frozen=True)
class Found:
    """A whole trial, and the time at which it was known."""

    seconds: float
    valid: float
    test: float

    @classmethod
    def median(cls, found: Sequence["Found"]) -> "Found":
        return cls(*(median(each) for each in zip(*(vars(f).values() for f in found), strict=True)))

    def __str__(self) -> str:
        return f"{self.seconds:6.2f} s  valid {self.valid:.4f}  test {self.test:.4f}"


def optuna_search(problem: Problem, loop: Any, pruner: str, seed: int) -> Found:
    """A process on each core. They are forked, so their imports are not timed."""

    def study(folder: str, worker: int) -> optuna.Study:
        journal = optuna.storages.journal.JournalFileBackend(f"{folder}/journal.log")
        return optuna.create_study(
            storage=optuna.storages.JournalStorage(journal),
            sampler=optuna.samplers.TPESampler(seed=seed * 100 + worker, multivariate=True),
            pruner=PRUNERS[pruner](),
            study_name="race",
            load_if_exists=True,
        )

    def work(folder: str, worker: int) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(seed * 100 + worker)
        own = study(folder, worker)
        while len(own.get_trials(deepcopy=False)) < TRIALS:
            if not problem.reseeds:
                torch.manual_seed(seed)
            own.optimize(lambda trial: loop(problem, trial), n_trials=1)

    # In memory where possible, as the journal waits for the disk after each epoch.
    with tempfile.TemporaryDirectory(
        dir="/dev/shm" if Path("/dev/shm").is_dir() else None
    ) as folder:
        started, fork = time.time(), multiprocessing.get_context("fork")
        study(folder, 0)
        workers = [fork.Process(target=work, args=(folder, n)) for n in range(CORES)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        seconds, best = time.time() - started, study(folder, 0).best_trial
    return Found(seconds, best.value, best.user_attrs["test"])


def stoker_search(problem: Problem, seed: int, target: float) -> tuple[list[Found], Found]:
    """Each whole trial as it came, and the best of 64 draws. Short of the target, it goes on."""
    sweep = {"search": "tpe", "prune": "halving", "confirm": 0, **SPACE}
    with tempfile.TemporaryDirectory() as folder:
        started, bests = time.time(), []
        for draws in (TRIALS, MOST_DRAWS):
            overrides = {"sweep": sweep | {"draws": draws}, "seed": seed}
            found = [
                Found(
                    (result.directory / "run.json").stat().st_mtime - started,
                    *(result.metrics[split]["loss"] for split in ("valid", "test")),
                )
                for result in stoker.train(problem.config, overrides, runs=folder, verbose=0)
                if result.status == "finished"
            ]
            best = min(found, key=lambda each: each.valid)
            bests.append(replace(best, seconds=time.time() - started))
            if best.valid <= target:
                break
    return sorted(found, key=lambda each: each.seconds), bests[0]


def in_a_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that this one stays free of threads, and can fork."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    fork = multiprocessing.get_context("fork")
    process = fork.Process(target=lambda: sender.send(function(*arguments)))
    process.start()
    sender.close()
    result = receiver.recv()
    process.join()
    return result


def told(label: str, found: Found) -> Found:
    click.echo(f"  {label:<44}{found}")
    return found


def race_on(problem: Problem, seeds: range, with_lightning_seeds: range) -> None:
    def peer(name: str, loop: Any, pruner: str, seeds: range = seeds) -> Found:
        name = f"Optuna, {pruner}, {name}"
        each = [told(f"{name}, seed {s}", optuna_search(problem, loop, pruner, s)) for s in seeds]
        return told(f"{name}: median", Found.median(each))

    def reaching(peer: Found) -> Found:
        never = Found(inf, inf, inf)
        return Found.median(
            [next((f for f in found if f.valid <= peer.valid), never) for found, _ in ours]
        )

    tuned = {pruner: peer("hand-tuned", hand_tuned, pruner) for pruner in PRUNERS}
    peers = {f"{pruner}, hand-tuned": found for pruner, found in tuned.items()}
    fastest = min(tuned, key=lambda pruner: tuned[pruner].seconds)
    best = min(tuned, key=lambda pruner: tuned[pruner].valid)
    click.echo(f"  The best pruner is {best}, and the quickest is {fastest}.")
    if with_lightning_seeds:
        found = peer("Lightning", with_lightning, fastest, with_lightning_seeds)
        # Fewer searches tell its time well enough. Its loop learns as the hand-tuned one does.
        scored = found if with_lightning_seeds == seeds else tuned[fastest]
        peers[f"{fastest}, Lightning"] = replace(scored, seconds=found.seconds)
    ours = []
    for seed in seeds:
        ours.append(
            in_a_process(stoker_search, problem, seed, min(p.valid for p in peers.values()))
        )
        told(f"Stoker, {TRIALS} draws, seed {seed}", ours[-1][1])
    told(f"Stoker, {TRIALS} draws: median", Found.median([first for _, first in ours]))
    for name, found in peers.items():
        reached = reaching(found)
        click.echo(f"  Stoker reaches {name + ':':<29}{reached}", nl=False)
        click.echo(f"  {reached.seconds / found.seconds:.2f} of the time")


def warm_up(problem: Problem) -> None:
    """Everyone imports much as they first train."""
    for loop in (hand_tuned, with_lightning):
        optuna.create_study().optimize(partial(loop, problem), n_trials=1)
    sweep = {"draws": 4, "search": "tpe", "confirm": 0, **SPACE}
    with tempfile.TemporaryDirectory() as folder:
        stoker.train(problem.config, {"sweep": sweep, "epochs": 1}, runs=folder, verbose=0)
    gc.freeze()  # or each would be timed walking over the others' modules


@click.group(context_settings={"show_default": True})
def main() -> None:
    warnings.simplefilter("ignore")
    optuna.logging.set_verbosity(optuna.logging.ERROR)


@main.command()
@click.argument("tables", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--searches", default=5, help="Of each kind, on each table.")
@click.option("--lightning", "slow_searches", default=5, help="How many of them under Lightning.")
@click.option("--reseed", "reseeds", is_flag=True, help="Give each of Optuna's trials a new seed.")
def race(tables: Sequence[Path], searches: int, slow_searches: int, reseeds: bool) -> None:
    """How soon Stoker reaches the median validation loss of 64 trials of Optuna.

    Losses are the mean squared error of the standardised target. Nobody's imports are timed, nor
    is Stoker's confirmation, which Optuna has not. Stoker gives up after 128 draws.
    """
    import lightning  # noqa: F401

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    torch.set_num_threads(1)  # a pool of threads would not survive a fork
    problems = {table.stem: Problem.of(table.absolute()) for table in tables}
    warm_up(next(iter(problems.values())))
    torch.set_num_threads(CORES)
    for name, problem in problems.items():
        click.echo(name)
        seeds = range(searches)
        race_on(replace(problem, reseeds=reseeds), seeds, seeds[:slow_searches])


@main.command()
@click.option("--searches", default=40)
@click.option("--signal", default=0.0, help="Above 0, there is something to learn.")
def noise(searches: int, signal: float) -> None:
    """How often real searches on random labels say that tuning helped.

    Every model's true AUC is then 0.5. With a signal, the default's rate is too low to learn it.
    """
    config = {
        "task": "tabular",
        "model": {"type": "mlp", "hidden": [16]},
        "optimizer": {"lr": 1e-4},
    }
    config |= {"monitor": "auc", "epochs": 9, "batch_size": 64, "ema": None}
    config["sweep"] = {"draws": 16, "search": "random", "prune": "halving", **SPACE}
    helped = 0
    for number in range(searches):
        random = np.random.default_rng(number)
        table = pd.DataFrame(random.normal(size=(400, 6))).add_prefix("x")
        table["y"] = signal * (table.x0 - table.x1) + random.normal(size=400) > 0
        with tempfile.TemporaryDirectory() as folder:
            stoker.train(config | {"data": {"train": table, "target": "y"}}, runs=folder, verbose=0)
            confirmation = read_search(Path(folder, "default")).confirmation
        helped += bool(confirmation.helped)
        click.echo(f"{helped} of {number + 1}. {confirmation.verdict}")


if __name__ == "__main__":
    main()
