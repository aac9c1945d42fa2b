"""Held-out predictions beside their targets, for the run's folder."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from stoker.data.batches import inputs_and_target
from stoker.data.loaders import as_tensors, dataset_of, is_stream, picks_samples
from stoker.tasks.custom.outline import Outline
from stoker.tasks.family import Infer, Samples
from stoker.tasks.supervised import Supervised

_MOST_TARGETS = 64
_MOST_CELLS = 20_000_000


def prediction_table(task: Supervised, outline: Outline, samples: Samples, infer: Infer) -> Any:
    """For a class or a few amounts a sample. Other targets do not make a table."""
    import pandas as pd

    shape = outline.target_shape
    if shape is None or len(shape) > 1 or sum(shape) > _MOST_TARGETS or task.kind == "multilabel":
        return None
    if (targets := _targets(samples.data)) is None:
        return None
    width = int(targets.max()) + 1 if task.kind != "regression" and outline.whole_numbers else 1
    if targets.numel() * width > _MOST_CELLS or not isinstance(raw := infer("raw"), np.ndarray):
        return None
    output = task.criterion.logits(torch.from_numpy(raw))
    columns = (_classes if task.gives_classes(output) else _amounts)(task, output, targets)
    rows = np.arange(len(targets)) if samples.origin is None else samples.origin
    return pd.DataFrame({"row": rows} | columns) if columns else None


def _targets(data: Any) -> Tensor | None:
    """(sample, target), where the samples are scored in their own order and as they stand."""
    collates = isinstance(data, DataLoader) and data.collate_fn is not default_collate
    if is_stream(data) or picks_samples(data) or collates:
        return None
    if tensors := as_tensors(data):
        targets: Tensor = inputs_and_target(tensors.fields)[1]
        return targets.cpu().reshape(len(targets), -1)
    dataset = dataset_of(data)
    each = [inputs_and_target(dataset[row])[1] for row in range(len(dataset))]
    values = [np.ravel(target.tolist() if hasattr(target, "tolist") else target) for target in each]
    return torch.from_numpy(np.stack(values)) if len(set(map(len, values))) == 1 else None


def _classes(task: Supervised, output: Tensor, targets: Tensor) -> dict[str, Any]:
    if output.ndim > 2 or targets.shape[1] > 1 or len(output) != len(targets):
        return {}
    labels = (targets[:, 0] > 0.5 if task.kind == "binary" else targets[:, 0]).long()
    probabilities = task.interpret(output, "probabilities").numpy()
    names = task.classes or range(probabilities.shape[1])
    if len(names) != probabilities.shape[1] or labels.min() < 0:
        return {}
    return {
        "target": task.original_labels(labels.numpy()),
        "prediction": task.original_labels(probabilities.argmax(1)),
        **{f"probability_{name}": probabilities[:, n] for n, name in enumerate(names)},
    }


def _amounts(task: Supervised, output: Tensor, targets: Tensor) -> dict[str, Any]:
    if output.numel() != targets.numel():
        return {}
    width = targets.shape[1]
    suffixes = [f"_{name}" for name in task.targets or range(width)] if width > 1 else [""]
    return {
        title + suffix: values[:, column]
        .to(torch.promote_types(values.dtype, torch.float32))
        .numpy()
        for title, values in (("target", targets), ("prediction", output.reshape(-1, width)))
        for column, suffix in enumerate(suffixes)
    }
