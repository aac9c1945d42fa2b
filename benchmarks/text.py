"""An epoch of a text classifier, under Stoker and under the Hugging Face Trainer.

    python -m benchmarks.text banking77/train.csv --target category

All train the same model on the same texts in fp32, with AdamW and clipping, each in a process of
its own. The Trainer has its defaults and a collator that pads each batch to its longest text, and
then also its batches grouped by length. The time runs from the start of the first step to the end
of the last, so it has no loading, tokenising or saving.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter, process_time

import click
import pandas as pd

from benchmarks.worker import prepare_process

BATCH_SIZE, RATE = 32, 5e-5


@dataclass(frozen=True)
class Job:
    folder: Path
    table: pd.DataFrame
    model: str
    device: str


class Stopwatch:
    def __init__(self, device: str) -> None:
        self.device, self.marks = device, []

    def mark(self) -> None:
        import torch

        if self.device == "cuda":
            torch.cuda.synchronize()
        self.marks.append((perf_counter(), process_time()))

    def per_step(self, steps: int) -> list[float]:
        """Milliseconds on the clock, and of the processor."""
        start, end = self.marks
        return [1000 * (b - a) / steps for a, b in zip(start, end, strict=True)]


def under_stoker(job: Job) -> list[float]:
    import stoker

    watch, steps = Stopwatch(job.device), len(job.table) // BATCH_SIZE

    class Timing(stoker.Callback):
        def on_start(self, event) -> None:
            watch.mark()

        def on_step(self, event) -> None:
            if event.step == steps:
                watch.mark()

    data = {"train": job.table, "text": "text", "target": "label", "kind": "multiclass"}
    config = {
        "task": "text",
        "data": data | {"valid": None},
        "model": job.model,
        "optimizer": {"lr": RATE},
        "epochs": 1,
        "batch_size": BATCH_SIZE,
        "precision": "fp32",
        "device": job.device,
        "callbacks": [Timing()],
    }
    stoker.train(config, runs=tempfile.mkdtemp(dir=job.folder), verbose=0)
    return watch.per_step(steps)


def under_trainer(job: Job, **arguments) -> list[float]:
    import transformers

    watch, steps = Stopwatch(job.device), len(job.table) // BATCH_SIZE

    class Timing(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_) -> None:
            watch.mark()

        def on_step_end(self, args, state, control, **_) -> None:
            if state.global_step == steps:
                watch.mark()

    transformers.logging.set_verbosity_error()
    labels, classes = pd.factorize(job.table["label"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    samples = [
        {**tokenizer(text, truncation=True), "labels": int(label)}
        for text, label in zip(job.table["text"], labels, strict=True)
    ]
    transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(
            job.model, num_labels=len(classes)
        ),
        transformers.TrainingArguments(
            str(job.folder / "trainer"),
            num_train_epochs=1,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=RATE,
            use_cpu=job.device == "cpu",
            save_strategy="no",
            **arguments,
        ),
        train_dataset=samples,
        processing_class=tokenizer,
        callbacks=[Timing()],
    ).train()
    return watch.per_step(steps)


CONTENDERS = {
    "Stoker": under_stoker,
    "Trainer": under_trainer,
    "Trainer, grouped by length": partial(under_trainer, train_sampling_strategy="group_by_length"),
}


def apart(function, job: Job) -> list[float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare_process) as process:
        return process.submit(function, job).result()


@click.command(context_settings={"show_default": True})
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@click.option("--text", default="text", help="The column of texts.")
@click.option("--target", default="label", help="The column of classes.")
@click.option("--model", default="sentence-transformers/all-MiniLM-L6-v2")
@click.option("--steps", default=100, type=click.IntRange(1), help="The Trainer sorts 50 at once.")
@click.option("--repeats", default=1, type=click.IntRange(1), help="The best counts.")
@click.option("--device", default="cpu", type=click.Choice(["cpu", "cuda"]))
def main(
    file: str, text: str, target: str, model: str, steps: int, repeats: int, device: str
) -> None:
    """Time an epoch on texts that are drawn from this CSV file."""
    table = pd.read_csv(file).sample(steps * BATCH_SIZE, random_state=0)
    table = pd.DataFrame({"text": table[text], "label": table[target]})
    times = {name: [] for name in CONTENDERS}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(repeats):
            for name, function in CONTENDERS.items():
                times[name].append(apart(function, Job(Path(folder), table, model, device)))
    for name, each in times.items():
        clock, processor = min(each)
        ratio = clock / min(times["Stoker"])[0]
        click.echo(f"{name:<27} {clock:5.0f} ms a step ({processor:.0f} of CPU time)  {ratio:.2f}×")


if __name__ == "__main__":
    main()
