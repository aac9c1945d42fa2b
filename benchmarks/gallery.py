"""The memory and the time that `stoker evaluate` takes to score a large gallery.

Run `python -m benchmarks.gallery`.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np

_HIDDEN, _CLASSES = 32, 10
_WIDTHS = {"image": 512, "text": 256}


def write_pairs(path: Path, count: int, *, labelled: bool) -> None:
    """Two noisy mixings of the same hidden vectors."""
    mixings, random = np.random.default_rng(0), np.random.default_rng(count)
    hidden = random.standard_normal((count, _HIDDEN), np.float32)
    arrays = {
        view: hidden @ mixings.standard_normal((_HIDDEN, width), np.float32)
        + 8 * random.standard_normal((count, width), np.float32)
        for view, width in _WIDTHS.items()
    }
    labels = {"labels": hidden[:, :_CLASSES].argmax(1)} if labelled else {}
    np.savez(path, allow_pickle=False, **arrays, **labels)


def run(folder: Path, *words: str) -> tuple[str, float, float]:
    """The command's output, its seconds, and the peak memory of its whole process in MB."""
    start, command = time.perf_counter(), [sys.executable, "-m", "stoker", *words, "-q"]
    settings = os.environ | {"STOKER_CACHE": str(folder / "cache")}
    with subprocess.Popen(command, cwd=folder, env=settings, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"stoker {words[0]} failed")
    return output, time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


@click.command(help=__doc__)
@click.option("--pairs", default=50_000, show_default=True)
def main(pairs: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_pairs(folder / "train.npz", 3000, labelled=False)
        config = {"task": "retrieval", "data": {"train": "train.npz"}, "epochs": 5, "device": "cpu"}
        (folder / "pairs.yaml").write_text(json.dumps(config))
        run(folder, "train", "pairs.yaml")
        for title, labelled in (("ranks", False), ("ranks and class mAP", True)):
            write_pairs(folder / "gallery.npz", pairs, labelled=labelled)
            words = "evaluate pairs gallery.npz --device cpu --json"
            output, seconds, peak = run(folder, *words.split())
            recall = json.loads(output)["metrics"]["r@10"]
            click.echo(f"{title}: {seconds:.1f} s, {peak:.0f} MB, R@10 {recall:.3f}")


if __name__ == "__main__":
    main()
