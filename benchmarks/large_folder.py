"""How long a folder of many images takes to start again, and what memory it needs.

Run `python -m benchmarks.large_folder`.
"""

import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
from PIL import Image

_CLASSES = 10
_RUN = """
import json, resource, sys, time
import stoker, stoker.experiment.run, stoker.api, stoker.tasks.image.pipeline

class Clock(stoker.Callback):
    def on_start(self, event):
        found.update(seconds=time.perf_counter() - wall, cpu_seconds=time.process_time() - cpu)

found, wall, cpu = {}, time.perf_counter(), time.process_time()
stoker.train(json.loads(sys.argv[1]) | {"callbacks": [Clock()]}, restart=True, verbose=0)
print(json.dumps(found | {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}))
"""


def write_images(root: Path, count: int, size: int) -> None:
    random, files = np.random.default_rng(0), []
    for label in range(_CLASSES):
        (root / str(label)).mkdir(parents=True)
        coarse = Image.fromarray(random.integers(0, 255, (4, 4, 3), np.uint8))
        coarse.resize((size, size)).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    for number in range(count):
        label = number % _CLASSES
        (root / str(label) / f"{number}.jpg").write_bytes(files[label] + b"%d" % number)


def run(folder: Path, size: int, **data: object) -> dict[str, float]:
    """One epoch of a tiny model, in a new process."""
    config = {
        "task": "image",
        "data": {"train": "images", "size": size} | data,
        "model": {"type": "cnn", "channels": [1], "hidden": []},
        "epochs": 1,
        "batch_size": 128,
    }
    printed = subprocess.check_output(
        [sys.executable, "-c", _RUN, json.dumps(config)],
        cwd=folder,
        env=os.environ | {"STOKER_CACHE": str(folder / "cache")},
    )
    return json.loads(printed)


@click.command(context_settings={"show_default": True})
@click.option("--count", "counts", multiple=True, default=[25_000, 100_000], help="Of images.")
@click.option("--size", default=64, help="Of each image, in pixels.")
def main(counts: tuple[int, ...], size: int) -> None:
    """Seconds from the end of the imports to the first step, and the peak memory of an epoch."""
    for count in counts:
        with tempfile.TemporaryDirectory() as name:
            write_images(Path(name, "images"), count, size)
            click.echo(f"{count:,} images, {count * size * size * 3 / 1e6:,.0f} MB when decoded")
            for title in ("first", "second"):
                found = run(Path(name), size, resident_limit=0.1)
                click.echo(
                    f"  {title} run: starts in {found['seconds']:.1f} s "
                    f"({found['cpu_seconds']:.1f} s of CPU), peaks at {found['peak_mb']:.0f} MB"
                )


if __name__ == "__main__":
    main()
