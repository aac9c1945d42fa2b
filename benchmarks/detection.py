"""An epoch of RT-DETR-R18 with the published augmentation, under Stoker and under Lightning.

    python -m benchmarks.detection

Both read the same JPEGs and train the same model with the same AdamW and clipping. Lightning has
its defaults, transformers' code for the loss, and torchvision's transforms as RT-DETR's authors
chain them. Each waits in a process of its own and they take turns. An epoch is timed from the start
of training to its last step, so neither pays for building the model or for saving it.
"""

import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import click
import numpy as np
import torch
from PIL import Image, ImageDraw

from benchmarks.worker import prepare_process

CLASSES, BOXES = 3, 8
PHOTO = (640, 480)
OPTIMIZER, CLIP_NORM = {"lr": 1e-4, "weight_decay": 1e-4}, 0.1


@dataclass(frozen=True)
class Job:
    folder: Path
    size: int
    precision: str
    device: str
    batch_size: int
    workers: int
    """Lightning's. Stoker chooses its own."""

    def now(self) -> float:
        torch.get_device_module(self.device).synchronize()
        return perf_counter()


def write_photos(folder: Path, count: int) -> None:
    """Coloured boxes on noise, with a COCO file."""
    random, images, annotations = np.random.default_rng(0), [], []
    for number in range(count):
        image = Image.fromarray(random.integers(96, 160, (120, 160, 3), np.uint8)).resize(PHOTO)
        for label in random.integers(CLASSES, size=BOXES).tolist():
            x, y, width, height = random.integers((0, 0, 30, 30), (480, 320, 160, 160)).tolist()
            colour = ("red", "green", "blue")[label]
            ImageDraw.Draw(image).rectangle((x, y, x + width, y + height), colour, "black")
            box = {"image_id": number, "category_id": label, "bbox": [x, y, width, height]}
            annotations.append(box | {"id": len(annotations)})
        image.save(folder / f"{number}.jpg", quality=90)
        images.append({"id": number, "file_name": f"{number}.jpg"})
    categories = [{"id": label, "name": str(label)} for label in range(CLASSES)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "boxes.json").write_text(json.dumps(document))


def under_stoker(job: Job) -> list[float]:
    """The time at the start of training, and after each step."""
    import stoker

    times = []

    class Clock(stoker.Callback):
        def on_start(self, event) -> None:
            times.append(job.now())

        def on_step(self, event) -> None:
            times.append(job.now() if event.step == event.total_steps else perf_counter())

    data = {"train": job.folder / "boxes.json", "valid": None, "size": job.size}
    config = {
        "task": "detection",
        "data": data | {"augment": "strong"},
        "model": {"type": "rtdetr", "pretrained": False},
        "optimizer": {"type": "adamw", **OPTIMIZER},
        "schedule": "constant",
        "clip_norm": CLIP_NORM,
        "ema": None,
        "epochs": 1,
        "batch_size": job.batch_size,
        "precision": job.precision,
        "device": job.device,
        "callbacks": [Clock()],
    }
    with tempfile.TemporaryDirectory() as runs:
        stoker.train(config, runs=runs)
    return times


def under_lightning(job: Job) -> list[float]:
    import lightning

    from benchmarks.contenders.lightning import PRECISIONS
    from stoker.tasks.detection.model import IMAGENET, Detector, rtdetr

    times = []

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            network = rtdetr(num_classes=CLASSES, pretrained=False).network
            self.model = Detector(network, *IMAGENET).train()

        def training_step(self, batch):
            self.log("loss", loss := self.model(*batch)["loss"], batch_size=job.batch_size)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), **OPTIMIZER)

        def on_train_start(self, *_) -> None:
            times.append(job.now())

        def on_train_batch_end(self, *_) -> None:
            times.append(job.now() if self.trainer.is_last_batch else perf_counter())

    with tempfile.TemporaryDirectory() as logs:
        lightning.Trainer(
            max_epochs=1,
            accelerator=job.device,
            devices=1,
            precision=PRECISIONS[job.precision],
            gradient_clip_val=CLIP_NORM,
            default_root_dir=logs,
        ).fit(Module(), torchvision_loader(job))
    return times


def torchvision_loader(job: Job):
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    transform = v2.Compose(
        [
            v2.RandomPhotometricDistort(p=0.5),
            v2.RandomZoomOut(fill=0),
            v2.RandomApply([v2.RandomIoUCrop()], p=0.8),
            v2.SanitizeBoundingBoxes(),
            v2.RandomHorizontalFlip(),
            v2.Resize((job.size, job.size)),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.SanitizeBoundingBoxes(),
            v2.ConvertBoundingBoxFormat("CXCYWH"),
        ]
    )
    document = json.loads((job.folder / "boxes.json").read_text())

    def sample(number: int):
        own = document["annotations"][number * BOXES : (number + 1) * BOXES]
        boxes = tv_tensors.BoundingBoxes(
            [box["bbox"] for box in own], format="XYWH", canvas_size=PHOTO[::-1], dtype=torch.float
        )
        target = {
            "boxes": v2.functional.convert_bounding_box_format(boxes, new_format="XYXY"),
            "labels": torch.tensor([box["category_id"] for box in own]),
        }
        image, target = transform(Image.open(job.folder / f"{number}.jpg").convert("RGB"), target)
        return image, {"boxes": target["boxes"] / job.size, "class_labels": target["labels"]}

    def collate(numbers: list[int]):
        images, labels = zip(*map(sample, numbers), strict=True)
        return torch.stack(images), list(labels)

    numbers = range(len(document["images"]))
    return torch.utils.data.DataLoader(
        numbers,
        job.batch_size,
        shuffle=True,
        collate_fn=collate,
        num_workers=job.workers,
        pin_memory=job.device == "cuda",
    )


@click.command(context_settings={"show_default": True})
@click.option("--images", default=32, type=click.IntRange(1), help="In an epoch.")
@click.option("--size", default=320, help="What the model sees.")
@click.option("--precision", default="fp32", type=click.Choice(["fp32", "bf16"]), help="For both.")
@click.option("--repeats", default=3, type=click.IntRange(1), help="Epochs each; the best counts.")
@click.option("--device", default="cpu", type=click.Choice(["cpu", "cuda"]))
@click.option("--batch-size", default=4, type=click.IntRange(1))
@click.option("--workers", default=0, help="Lightning's.")
def main(images: int, repeats: int, **settings) -> None:
    """Time an epoch of RT-DETR-R18."""
    contenders = {"stoker": under_stoker, "lightning": under_lightning}
    best = dict.fromkeys(contenders, float("inf"))
    with ExitStack() as stack:
        job = Job(Path(stack.enter_context(tempfile.TemporaryDirectory())), **settings)
        write_photos(job.folder, images)
        spawn = multiprocessing.get_context("spawn")
        processes = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn, prepare_process))
            for name in contenders
        }
        for _ in range(repeats):
            for name, fit in contenders.items():
                start, *steps = processes[name].submit(fit, job).result()
                if len(steps) != -(-images // job.batch_size):
                    raise click.ClickException(f"{name} made {len(steps)} updates")
                best[name] = min(best[name], seconds := steps[-1] - start)
                click.echo(f"{name:<10} {seconds:6.2f} s  {images / seconds:5.2f} images/s")
    click.echo(f"Stoker is {best['lightning'] / best['stoker']:.2f} times as fast.")


if __name__ == "__main__":
    main()
