"""What to do about a device that has run out of memory."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from stoker.config.schema import TrainingConfig
from stoker.engine import evaluation
from stoker.errors import TrainingError


@contextmanager
def advising_on_memory(config: TrainingConfig) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        files = {Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)}
        advice = _advice(config, evaluating=Path(evaluation.__file__) in files)
        raise TrainingError(f"the GPU ran out of memory {advice}") from error


def _advice(config: TrainingConfig, *, evaluating: bool) -> str:
    size = config.eval_batch_size if evaluating else config.micro_batch or config.batch_size
    half = size // 2 if isinstance(size, int) else "N"
    if not half:
        return "on a single sample. Use a smaller model or smaller inputs, or precision=bf16."
    if evaluating:
        return f"while evaluating. Try eval_batch_size={half}."
    return f"in a step. Try micro_batch={half}, which makes each update in smaller pieces."
