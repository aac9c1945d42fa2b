"""EfficientGCN-B0 on NTU-sized clips, under Stoker and under Lightning, and the speed of parsing.

    python -m benchmarks.skeleton [--device cuda]

Both train with the published optimiser in fp32. Lightning has its defaults, the model of
skeleton_direct.py, and a data set that makes each clip's inputs from a memory-mapped array. Each
runs in a process of its own for two epochs, and the second is timed. First the two models are
given the same weights, and their outputs are compared.
"""

import json
import multiprocessing
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import click
import numpy as np
import torch

from benchmarks.skeleton_direct import Direct, features, skeleton_text
from benchmarks.worker import prepare_process

BATCH_SIZE, CLASSES, DISTINCT_CLIPS = 16, 60, 16
SGD = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 1e-4}


@dataclass(frozen=True)
class Job:
    folder: Path
    clips: int
    frames: int
    device: str
    workers: int

    def data(self) -> dict:
        published = {"frames": self.frames, "fit": "pad", "normalise": "none", "augment": "none"}
        return {"train": self.folder / "clips", "valid": None} | published


@dataclass(frozen=True)
class PerSample(torch.utils.data.Dataset):
    job: Job

    def __len__(self) -> int:
        return self.job.clips

    def __getitem__(self, number: int):
        clips = np.load(self.job.folder / "clips.npy", mmap_mode="r")
        return features(np.array(clips[number % len(clips)])), number % CLASSES


def write_clips(job: Job) -> None:
    """As in NTU RGB+D, a clip has about 85 frames, and one in four has two bodies."""
    random, texts = np.random.default_rng(0), []
    padded = np.zeros((DISTINCT_CLIPS, job.frames, 2, 25, 3), np.float32)
    for number in range(DISTINCT_CLIPS):
        bodies = 1 if number % 4 else 2
        steps = random.normal(0, 0.01, (random.integers(50, 120), bodies, 25, 3))
        clip = random.normal(0, 0.3, (25, 3)) + steps.cumsum(0)
        clip[:, 1:] /= 2  # the livelier body comes first
        padded[number, : len(clip), :bodies] = clip[: job.frames]
        texts.append(skeleton_text(clip))
    np.save(job.folder / "clips.npy", padded.transpose(0, 4, 1, 3, 2))
    (job.folder / "clips").mkdir(exist_ok=True)
    for number in range(job.clips):
        name = f"S001C001P{number // CLASSES:03d}R001A{number % CLASSES + 1:03d}.skeleton"
        (job.folder / "clips" / name).write_text(texts[number % len(texts)], newline="\r\n")


def prepared(job: Job):
    from stoker.experiment.build import prepare_data
    from stoker.experiment.plan import resolve

    return prepare_data(resolve({"task": "skeleton", "data": job.data()}, ()))


def largest_difference(job: Job) -> float:
    """Between the two ways from a file to logits, as a share of the largest logit."""
    from stoker.tasks.skeleton.model import EfficientGCN

    ready = prepared(job)
    ours, theirs = EfficientGCN(CLASSES, ready.family.facts(None)["adjacency"]), Direct(CLASSES)
    theirs.take_weights(ours)
    logits = []
    for model, data in ((ours, ready.splits["train"].data), (theirs, PerSample(job))):
        model.dropout.eval()
        batch = torch.stack([torch.as_tensor(data[n][0]) for n in range(2)])
        with torch.no_grad():
            logits.append(model.double()(batch.double()))
    return float((logits[0] - logits[1]).abs().max() / logits[1].abs().max())


def files_per_second(job: Job) -> float:
    """From a folder to the cache, listing and digests included."""
    prepared(job)  # for the imports
    shutil.rmtree(os.environ["STOKER_CACHE"])
    started = perf_counter()
    prepared(job)
    return job.clips / (perf_counter() - started)


def under_stoker(job: Job) -> float:
    """Clips a second."""
    import stoker

    config = {
        "task": "skeleton",
        "data": job.data(),
        "model": {"type": "efficientgcn", "scale": 0},
        "loss": "cross_entropy",
        "optimizer": {"type": "sgd", **SGD},
        "schedule": "constant",
        "epochs": 2,
        "batch_size": BATCH_SIZE,
        "precision": "fp32",
        "device": job.device,
    }
    (result,) = stoker.train(config, runs=job.folder / "runs")
    last = json.loads((result.directory / "metrics.jsonl").read_text().splitlines()[-1])
    return last["system"]["samples_per_second"]


def under_lightning(job: Job) -> float:
    import lightning

    ends = []

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = Direct(min(job.clips, CLASSES))

        def training_step(self, batch):
            self.log(
                "loss", loss := torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])
            )
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), **SGD)

        def on_train_epoch_end(self) -> None:
            self.trainer.callback_metrics["loss"].item()  # waits for the device
            ends.append(perf_counter())

    loader = torch.utils.data.DataLoader(
        PerSample(job),
        BATCH_SIZE,
        shuffle=True,
        num_workers=job.workers,
        persistent_workers=job.workers > 0,
        pin_memory=job.device == "cuda",
    )
    options = {"accelerator": job.device, "devices": 1, "enable_checkpointing": False}
    lightning.Trainer(max_epochs=2, default_root_dir=job.folder, **options).fit(Module(), loader)
    return job.clips / (ends[1] - ends[0])


def apart(function, job: Job) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare_process) as process:
        return process.submit(function, job).result()


@click.command(context_settings={"show_default": True})
@click.option("--device", default="cpu", type=click.Choice(["cpu", "cuda"]))
@click.option("--clips", type=click.IntRange(BATCH_SIZE), help="An epoch's. [cpu: 32; cuda: 800]")
@click.option("--frames", default=288, type=click.IntRange(3))
@click.option("--workers", type=click.IntRange(0), help="Lightning's. [cpu: 0; cuda: 4]")
@click.option("--files", default=1000, type=click.IntRange(2), help="To time the parsing on.")
def main(device: str, clips: int | None, frames: int, workers: int | None, files: int) -> None:
    """Time an epoch of EfficientGCN-B0, and the parsing of .skeleton files."""
    clips = clips or (32 if device == "cpu" else 800)
    workers = (0 if device == "cpu" else 4) if workers is None else workers
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        os.environ["STOKER_CACHE"] = str(Path(first, "cache"))
        write_clips(parsing := Job(Path(first), files, frames, device, workers))
        click.echo(f"Parsing    {files_per_second(parsing):7.0f} files/s")
        write_clips(job := Job(Path(second), clips, frames, device, workers))
        if (difference := largest_difference(job)) > 1e-4:
            raise click.ClickException(f"the outputs differ, by {difference:.1e} of the largest")
        click.echo(f"The outputs agree, to {difference:.1e} of the largest.")
        rates = {"stoker": apart(under_stoker, job), "lightning": apart(under_lightning, job)}
    for name, rate in rates.items():
        click.echo(f"{name:<10} {rate:7.2f} clips/s")
    click.echo(f"Stoker is {rates['stoker'] / rates['lightning']:.2f} times as fast.")


if __name__ == "__main__":
    main()
