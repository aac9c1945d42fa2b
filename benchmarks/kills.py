"""Kills real `stoker train` processes at random moments, and checks every rerun's bytes.

python -m benchmarks.kills
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

import stoker
from stoker.io.files import digest_file

PHASES = ("starting", "setting up", "training", "saving", "finishing")
"""Starting lasts until the run's folder is taken, and setting up includes restoring."""
_ORDER = dict(zip((*PHASES, "exiting"), (0, 1, 2, 2, 3, 4), strict=True))
_TICK = 0.004  # seconds between looks at the folder
_MOST_KILLS_OF_A_RUN = 4

_COMMON = {
    "task": "tabular",
    "data": {"train": "table.csv", "target": "y", "valid": 0.1, "test": 0.1},
    "threads": 1,
    "name": "run",
}
MODELS: dict[str, dict[str, Any]] = {
    "small": {
        "model": {"type": "mlp", "hidden": [32, 32], "dropout": 0.2},
        "optimizer": {"type": "adamw", "lr": 0.03},
        "schedule": {"type": "plateau", "patience": "1 epoch", "factor": 0.5},
        "early_stopping": {"patience": "6 epochs"},
        "steps": 300,
        "batch_size": 8,
        "log_every": "7 steps",
        "checkpoint": {"every": "11 steps"},
    },
    "100 MB": {
        "model": {"type": "mlp", "hidden": [5000, 5000], "dropout": 0.2},
        "optimizer": {"type": "sgd", "lr": 1e-4},
        "steps": 3,
        "batch_size": 8,
        "checkpoint": {"every": "1 step"},
    },
}
_AIMS = {"small": (3, 3, 2, 1, 1), "100 MB": (0, 1, 1, 7, 1)}  # by phase


@dataclass
class Training:
    """One process, watched through its run folder alone."""

    config: Path
    root: Path

    def __post_init__(self) -> None:
        self.run = run_in(self.root)
        self._starts = self._count_starts()
        self._last = f"step-{json.loads(self.config.read_text())['steps']:09d}"
        command = [sys.executable, "-m", "stoker", "train", self.config, "--runs", self.root, "-q"]
        self.process = subprocess.Popen(command)

    def phase(self) -> str:
        record = json.loads(_text(self.run / "run.json") or "{}")
        if record.get("owner", {}).get("pid") != self.process.pid:
            return "starting"
        if record["status"] == "finished":
            return "exiting"
        if self._count_starts() == self._starts:
            return "setting up"
        if (self.run / "checkpoints" / ".partial").exists():
            return "saving"
        saved = (path / "state.json" for path in sorted(self.run.glob("checkpoints/step-*"))[-1:])
        is_over = any(
            file.parent.name == self._last or '"early_stopping"' in _text(file) for file in saved
        )
        return "finishing" if is_over else "training"

    def watch(self) -> Iterator[str]:
        """The phase at each tick, until the process ends."""
        while self.process.poll() is None:
            yield self.phase()
            time.sleep(_TICK)
        if self.process.returncode:
            raise click.ClickException(f"a rerun ended with status {self.process.returncode}")

    def kill_in(self, aim: str, ticks: int) -> str | None:
        """After so many ticks in that phase, or once it is past. Says where the kill landed."""
        for phase in self.watch():
            ticks -= phase == aim
            if ticks < 0 or _ORDER[phase] > _ORDER[aim]:
                self.process.kill()
                self.process.wait()
                return self.phase()
        return None

    def _count_starts(self) -> int:
        return _text(self.run / "log.txt").count(" parameters on ")


def run_in(root: Path) -> Path:
    return root / "config" / "run" / "seed0"


def outcome(root: Path) -> dict[str, Any]:
    """All that must be the same: the names in the folder, so no litter, and the results."""
    run = run_in(root)
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    files = (run / "model.safetensors", *run.glob("predictions/*"))
    return {
        "folders": sorted(path.name for path in run.parents[1].iterdir()),
        "files": sorted(path.name for path in run.iterdir()),
        "drafts": [path.name for path in run.glob("*/.*")],
        "damaged checkpoints": [path.name for path in run.glob("checkpoints/damaged*")],
        "metrics": [(row["step"], row["split"], row["metrics"]) for row in rows],
        **{file.name: digest_file(file) for file in files},
    }


def rerun_a_copy(config: Path, root: Path) -> dict[str, Any]:
    """In this process, which saves importing torch. The original is left for the next kill."""

    def copy(source: str, target: str) -> None:
        (os.link if source.endswith(".safetensors") else shutil.copy)(source, target)

    with tempfile.TemporaryDirectory(dir=root.parent) as name:
        if root.exists():
            shutil.copytree(root, name, copy_function=copy, dirs_exist_ok=True)
        stoker.train(config, runs=name, verbose=0)
        return outcome(Path(name))


def stress(model: str, kills: int, folder: Path, chance: random.Random) -> tuple[Counter[str], int]:
    """The kills by the phase in which they landed, and the number of reruns that differed."""
    config, root = folder / "config.yaml", folder / "runs"
    config.write_text(json.dumps(_COMMON | MODELS[model]))
    shutil.rmtree(root, ignore_errors=True)
    lengths = Counter(Training(config, root).watch())
    expected, landed, wrong = outcome(root), Counter[str](), 0
    while landed.total() < kills:
        shutil.rmtree(root, ignore_errors=True)
        for nth in range(1, min(_MOST_KILLS_OF_A_RUN, kills - landed.total()) + 1):
            (aim,) = chance.choices(PHASES, _AIMS[model])
            # Less of a run is left after each kill.
            span = lengths[aim] / (nth if aim in ("training", "saving") else 1)
            phase = Training(config, root).kill_in(aim, int(chance.random() * span))
            found = rerun_a_copy(config, root) if phase else outcome(root)
            if faults := [key for key in expected if found.get(key) != expected[key]]:
                click.echo(f"{model}, killed while {phase}: other {', '.join(faults)}", err=True)
                wrong += 1
            if phase:
                landed[phase] += 1
                click.echo(f"{model}: kill {landed.total()} of {kills}, while {phase}", err=True)
            if phase in (None, "finishing", "exiting"):
                break
    return landed, wrong


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except FileNotFoundError:
        return ""


@click.command(context_settings={"show_default": True})
@click.option("--small", default=150, help="Kills of a small model.")
@click.option("--large", default=50, help="Kills of a 100 MB model, aimed mostly at its saves.")
@click.option("--seed", default=0)
def main(small: int, large: int, seed: int) -> None:
    """Send SIGKILL to `stoker train`, rerun, and compare with the run that was never killed.

    A run is killed up to four times over, so kills land in resumed runs too. After each kill a
    copy of its folder is trained to the end. The exit status is 1 if any of them differs.
    """
    chance, failures = random.Random(seed), 0
    with tempfile.TemporaryDirectory() as name:
        table = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 4)), columns=list("abcd"))
        table.assign(y=np.sin(table.sum(axis=1))).to_csv(Path(name, "table.csv"), index=False)
        for model, kills in {"100 MB": large, "small": small}.items():
            if not kills:
                continue
            landed, wrong = stress(model, kills, Path(name), chance)
            where = ", ".join(f"{landed[phase]} {phase}" for phase in (*PHASES, "exiting"))
            click.echo(f"{model}: {kills} kills ({where}); {wrong} reruns differed")
            failures += wrong
    raise SystemExit(int(failures > 0))


if __name__ == "__main__":
    main()
