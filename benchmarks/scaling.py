"""The time and the memory of each feature, at one size and at ten times that size.

    python -m benchmarks.scaling [WORD...]

Words choose the lines that hold them. Whole processes come first. Each other figure is from a
process forked after the imports, with an empty cache. Models are tiny and train for three steps, so
that all else shows. Time is CPU time, and memory the peak above what was held before. Linux only.
"""

import ctypes
import gc
import json
import multiprocessing
import os
import re
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from functools import partial
from importlib import import_module
from pathlib import Path

import click
import numpy as np
import pandas as pd
import torch
from click.testing import CliRunner
from torch import nn

import stoker
from benchmarks import scaling_inputs as inputs
from benchmarks.results import multiply
from benchmarks.scaling_inputs import table
from stoker.cli.main import main as cli

Work = Callable[[], object]
RUN = "runs/c/base/seed0"
_EACH_STEP = "1 steps"


def command(*words: str) -> Work:
    def work() -> None:
        result = CliRunner().invoke(cli, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output

    return work


def saved(config: dict) -> str:
    Path("c.yaml").write_text(json.dumps(config))
    return "c.yaml"


def train(config: dict, *overrides: str, **more: object) -> Work:
    return command("train", saved({"jobs": 1} | config | more), *overrides)  # no other's CPU time


def read(config: dict) -> Work:
    return command("check", saved(config), "--data")


def after(first: Work, second: Work) -> Work:
    first()
    return second


def one_changed(config: dict) -> Work:
    time.sleep(2)  # the digest of a younger file is not remembered
    read(config)()
    first, second, *_ = sorted(Path(config["data"]["train"]).rglob("*.*"))
    first.write_bytes(second.read_bytes())
    return read(config)


def infer(name: str, rows: int, output: str) -> Work:
    table(rows, name="new.parquet")
    return after(train(table()), command(name, RUN, "new.parquet", "-o", output))


def single_rows(count: int) -> Work:
    model = stoker.load(stoker.train(table(), verbose=0)[0].directory)
    return lambda: [model.predict({f"x{n}": [0.5] for n in range(8)}) for _ in range(count)]


def fit(rows=512, width=16, layers=1, classes=2, *, as_list=False, **settings: object) -> Work:
    hidden = [nn.Linear(width, width) for _ in range(layers)]
    model = nn.Sequential(*hidden, nn.Linear(width, classes))
    x, y = torch.randn(rows, width), torch.arange(rows) % classes
    data = list(zip(x, y, strict=True)) if as_list else (x, y)
    settings = {"loss": "cross_entropy", "directory": "run", "verbose": 0} | inputs.SHORT | settings
    return partial(stoker.Trainer(model, **settings).fit, data, valid=data)


def evaluate(rows: int, classes=2) -> Work:
    data = torch.randn(rows, 16), torch.arange(rows) % classes
    settings = {"loss": "cross_entropy", "metrics": ["accuracy", "f1", "auc"], "verbose": 0}
    trainer = stoker.Trainer(nn.Linear(16, classes), **settings, **inputs.SHORT)
    return after(partial(trainer.fit, data), partial(trainer.evaluate, data))


def long_log(steps: int, *words: str) -> Work:
    return after(train(table(), steps=steps, log_every=_EACH_STEP), command(*words))


def many_runs(count: int, *words: str) -> Work:
    (result,) = stoker.train(table(), {"steps": 100}, runs="original", verbose=0)
    multiply(result.directory, Path("runs"), count)
    return command(*words)


def sweep(count: int) -> Work:
    return train(table(), sweep={"optimizer.lr": np.geomspace(1e-4, 1e-2, count).tolist()})


def search(draws: int) -> Work:
    space = {"optimizer.lr": {"min": 1e-4, "max": 1e-1, "log": True}}
    rounds = {"draws": draws, "search": "tpe", "prune": "halving"}
    return train(table(), steps=10, sweep=space | rounds)


def trained(config: dict, *words: str, **more: object) -> Work:
    return after(train(config, **more), command(*words))


def from_python(rows: int, call: Callable[[pd.DataFrame], object]) -> Work:
    train(table(rows))()
    return partial(call, pd.read_csv("table.csv"))


def estimators(count: int) -> Work:
    x = np.random.default_rng(0).standard_normal((200, 8))
    estimator = stoker.sklearn.Regressor(epochs=1)
    return lambda: [estimator.fit(x, x.sum(1)).predict(x) for _ in range(count)]


_IMPORTED_LATE = (
    "tasks.image.family",
    "tasks.detection.family",
    "tasks.text.family",
    "tasks.crystal.family",
    "sklearn",
)
PROCESSES = (
    "-c 'import torch'",
    "-m stoker check c.yaml",
    "-m stoker train c.yaml --restart",
    f"-m stoker predict {RUN} table.csv",
    "-m stoker list",
)
FEATURES: dict[str, tuple[int, Callable[[int], Work]]] = {
    "train: CSV rows": (100_000, lambda n: train(table(n))),
    "train: Parquet rows": (200_000, lambda n: train(table(n, name="table.parquet"))),
    "train: xlsx rows": (3_000, lambda n: train(table(n, name="table.xlsx"))),
    "train: columns, of 1,000 rows": (500, lambda n: train(table(1000, n))),
    "train: categories": (10_000, lambda n: train(table(3 * n, 1, categories=n))),
    "train: classes": (200, lambda n: train(table(30_000, classes=n))),
    "train: rows with long ids": (50_000, lambda n: train(table(n, 1, ids=True))),
    "train: rows, default model": (50_000, lambda n: train(table(n), "model=ensemble")),
    "train: rows with a text": (10_000, lambda n: train(inputs.typed_column(n, "text"))),
    "train: rows with a formula": (10_000, lambda n: train(inputs.typed_column(n, "composition"))),
    "train: rows with a time": (30_000, lambda n: train(inputs.typed_column(n, "time"))),
    "train: rows, with a threshold": (
        100_000,
        lambda n: train(table(n, classes=2), "threshold=f1"),
    ),
    "train: texts": (10_000, lambda n: train(inputs.texts(n))),
    "train: crystals": (200, lambda n: train(inputs.crystals(n))),
    "train: retrieval pairs": (5_000, lambda n: train(inputs.pairs(n))),
    "read: images": (1_000, lambda n: read(inputs.image_folder(n))),
    "read: images, one changed": (1_000, lambda n: one_changed(inputs.image_folder(n))),
    "read: COCO boxes": (10_000, lambda n: read(inputs.coco(n))),
    "read: clips": (200, lambda n: read(inputs.skeletons(n))),
    "read: clips, one changed": (200, lambda n: one_changed(inputs.skeletons(n))),
    "fit: rows of tensors": (300_000, fit),
    "fit: samples in a list": (10_000, partial(fit, as_list=True)),
    "fit: layers": (100, lambda n: fit(layers=n)),
    "fit: million parameters": (4, lambda n: fit(16, 1000, layers=n)),
    "fit: logged steps": (1_000, lambda n: fit(steps=n, log_every=_EACH_STEP)),
    "fit: validations": (300, lambda n: fit(steps=n, eval_every=_EACH_STEP)),
    "fit: checkpoints": (30, lambda n: fit(steps=n, checkpoint={"every": _EACH_STEP})),
    "fit: steps, with swa": (1_000, lambda n: fit(steps=n, swa={"after": "50%"})),
    "fit: steps, with TensorBoard": (
        300,
        lambda n: fit(steps=n, log_every=_EACH_STEP, trackers=["tensorboard"]),
    ),
    "evaluate: rows, with AUC": (300_000, evaluate),
    "evaluate: classes, with AUC": (100, lambda n: evaluate(20_000, classes=n)),
    "runs: seeds": (20, lambda n: train(table(), seeds=n)),
    "runs: folds": (5, lambda n: train(table(), "data.test=null", folds=n)),
    "runs: settings of a sweep": (20, sweep),
    "runs: settings, all finished": (20, lambda n: after(sweep(n), sweep(n))),
    "runs: trials of a search": (16, search),
    "runs: rows, folds in time": (
        10_000,
        lambda n: train(inputs.typed_column(n, "date"), "data.test=null", "folds.latest=extra"),
    ),
    "runs: scikit-learn fits": (10, estimators),
    "resume: logged steps": (2_000, lambda n: long_log(n, "resume", RUN, f"steps={n + 1}")),
    "predict: rows": (100_000, lambda n: infer("predict", n, "out.csv")),
    "predict: calls of one row": (50, single_rows),
    "predict: rows, with intervals": (
        50_000,
        lambda n: trained(
            table(n), "predict", RUN, "table.csv", "--interval", "0.9", "-o", "out.csv"
        ),
    ),
    "predict: frame, with intervals": (
        50_000,
        lambda n: from_python(n, lambda frame: stoker.load(RUN).predict(frame, interval=0.9)),
    ),
    "predict: settings, --ensemble": (
        10,
        lambda n: after(
            sweep(n), command("predict", "c", "table.csv", "--ensemble", "-o", "out.csv")
        ),
    ),
    "refit: rows": (50_000, lambda n: trained(table(n), "refit", "c")),
    "baseline: rows": (5_000, lambda n: command("baseline", saved(table(n)))),
    "baseline: rows, from Python": (5_000, lambda n: partial(stoker.baseline, table(n), verbose=0)),
    "explain: rows": (20_000, lambda n: trained(table(n), "explain", RUN)),
    "explain: columns": (30, lambda n: trained(table(2000, n), "explain", RUN)),
    "explain: frame": (5_000, lambda n: from_python(n, partial(stoker.explain, RUN))),
    "find-lr: rows": (50_000, lambda n: command("find-lr", saved(table(n)))),
    "export: columns, with the reader": (
        30,
        lambda n: trained(table(500, n), "export", RUN, "-o", "m.onnx"),
    ),
    "extract: rows": (100_000, lambda n: infer("extract", n, "out.npy")),
    "list: runs": (200, lambda n: many_runs(n, "list")),
    "compare: runs": (200, lambda n: many_runs(n, "compare", "--baseline", "lr=0")),
    "compare: rows, --metric": (
        50_000,
        lambda n: trained(table(n), "compare", "--metric", "mape", seeds=3),
    ),
    "clean: runs": (200, lambda n: many_runs(n, "clean", "--all-checkpoints", "--yes")),
    "report: runs": (100, lambda n: many_runs(n, "report")),
    "report: logged steps": (2_000, lambda n: long_log(n, "report")),
}


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3


def _measure(name: str, size: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["STOKER_CACHE"] = str(Path(folder, "cache"))
        work = FEATURES[name][1](size)
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        held, started = _megabytes("VmRSS"), time.process_time()
        work()
        return time.process_time() - started, _megabytes("VmHWM") - held


def _forked(name: str, size: int) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_measure, name, size).result()


def _whole_process(arguments: str) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, *shlex.split(arguments)], check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


@click.command(help=__doc__)
@click.argument("words", nargs=-1)
def main(words: tuple[str, ...]) -> None:
    def chosen(names: Iterable[str]) -> list[str]:
        return [name for name in names if not words or any(word in name for word in words)]

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        train(table())()
        for arguments in chosen(PROCESSES):
            seconds = min(_whole_process(arguments) for _ in range(3))
            click.echo(f"{seconds:5.2f} s  python {arguments}")
    for module in _IMPORTED_LATE:
        import_module(f"stoker.{module}")
    gc.freeze()
    click.echo(f"\n{'':<34}{'size':>9}{'seconds':>9}{'at 10×':>8}{'MB':>7}{'at 10×':>8}")
    for name in chosen(FEATURES):
        size = FEATURES[name][0]
        (seconds, memory), (seconds_10, memory_10) = _forked(name, size), _forked(name, 10 * size)
        figures = f"{seconds:>9.2f}{seconds_10:>8.2f}{memory:>7.0f}{memory_10:>8.0f}"
        click.echo(f"{name:<34}{size:>9,}{figures}")


if __name__ == "__main__":
    main()
