"""The image task with a run folder. Its cache starts empty, so each fit pays for the decoding."""

import os

import stoker
from benchmarks.workloads import Job


def fit(job: Job) -> int:
    workload = job.workload
    os.environ["STOKER_CACHE"] = str(job.directory / "cache")
    source = "photos" if workload.are_photos else "images.npz"
    crop = "resized_crop" if workload.are_photos else {"type": "crop", "padding": 2}
    data = {"train": job.directory / source, "valid": None, "size": workload.size}
    model = job.model
    config = {
        "task": "image",
        "data": data | {"augment": [crop, "flip"]},
        "model": lambda: model,
        "loss": "cross_entropy",
        "optimizer": {"type": "adamw", "lr": workload.lr},
        "schedule": "constant",
        "epochs": workload.epochs,
        "batch_size": workload.batch_size,
        "device": workload.device,
        "precision": workload.precision,
    }
    return stoker.train(config, runs=job.directory / "runs")[0].steps
