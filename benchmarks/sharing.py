"""Runs side by side, and commands beside other work. Each figure is of a whole command.

python -m benchmarks.sharing [jobs] [neighbours] [--scale 1.0]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import perf_counter

import pandas as pd
from sklearn.datasets import make_friedman1

SWEEPS = {  # no two settings have one shape, so none are stacked
    "4 runs of a moment": ([[16], [24], [32], [40]], 1),
    "8 runs on one thread each": ([[width, width] for width in range(32, 96, 8)], 60),
    "8 runs on all threads": ([[width, width] for width in range(256, 384, 16)], 20),
}
SPINNING = {"GOMP_SPINCOUNT": "300000"}  # OpenMP's own default, which Stoker then leaves alone


def write_config(folder: Path, epochs: float, **settings: object) -> Path:
    config = {"task": "tabular", "data": {"train": "table.csv", "target": "y"}, "batch_size": 256}
    config |= {"model": {"type": "mlp", "hidden": [320, 320]}, "early_stopping": None}
    path = folder / "sharing.yaml"
    path.write_text(json.dumps(config | {"epochs": max(round(epochs), 1)} | settings))
    return path


def timed(config: Path, *words: str, copies: int = 1, variables: dict | None = None) -> str:
    own = {name: value for name, value in os.environ.items() if "_NUM_THREADS" not in name}
    started, before = perf_counter(), sum(os.times()[2:4])
    commands = [
        subprocess.Popen(
            [sys.executable, "-m", "stoker", "train", config, "-q", *words, "--runs", runs],
            env=own | (variables or {}),
        )
        for runs in [tempfile.mkdtemp(dir=config.parent) for _ in range(copies)]
    ]
    if {command.wait() for command in commands} != {0}:
        sys.exit("a command failed")
    return f"{perf_counter() - started:5.1f} s (CPU {sum(os.times()[2:4]) - before:5.1f} s)"


@contextmanager
def busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def jobs(folder: Path, scale: float) -> None:
    for title, (shapes, epochs) in SWEEPS.items():
        config = write_config(folder, epochs * scale, sweep={"model.hidden": shapes})
        times = (f"jobs={each} {timed(config, f'jobs={each}')}" for each in (1, "auto"))
        print(f"{title:28}", *times, sep="   ", flush=True)


def neighbours(folder: Path, scale: float) -> None:
    config = write_config(folder, 40 * scale)
    for title, is_busy, copies in ("idle", 0, 1), ("beside a busy loop", 1, 1), ("twice", 0, 2):
        with ExitStack() as others:
            if is_busy:
                others.enter_context(busy_process())
            print(
                f"{title:20}",
                f"default {timed(config, copies=copies)}",
                f"threads=1 {timed(config, 'threads=1', copies=copies)}",
                f"always spinning {timed(config, variables=SPINNING)}" if copies == 1 else "",
                sep="   ",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["jobs", "neighbours"])
    parser.add_argument("--scale", type=float, default=1.0, help="of the number of epochs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        x, y = make_friedman1(20_000, 16, noise=1.0, random_state=0)
        table = pd.DataFrame(x).add_prefix("x").assign(y=y)
        table.round(4).to_csv(Path(folder, "table.csv"), index=False)
        for part in options.parts:
            {"jobs": jobs, "neighbours": neighbours}[part](Path(folder), options.scale)


if __name__ == "__main__":
    main()
