"""A first config for the user's own code."""

from pathlib import Path

from stoker.tasks.starters import commented, path_from


def starter(data: Path | None, folder: Path) -> str:
    train = path_from(folder, data) if data else "dataset.py:Samples"
    lines = [
        commented("task: custom", "or your own stoker.Task, as task.py:MyTask"),
        "data:",
        commented(f"  train: {train}", "a Dataset, a function that returns data, or an .npz"),
        commented("  valid: 0.1", "a share, or data of its own"),
        commented("model: {type: model.py:Net}", "further keys are its arguments"),
        commented("loss: mse", "or cross_entropy, bce, loss.py:name"),
        "optimizer: {type: adamw, lr: 1e-3}",
        "epochs: 10",
        "batch_size: 32",
    ]
    return "\n".join(lines) + "\n"
