"""What a run's record keeps of its loss and its output, so that it is read alike when loaded."""

from functools import partial
from typing import Any

from stoker.config.document import Origin, from_python
from stoker.config.schema import ExperimentConfig, validate
from stoker.config.scoring import LossSpec, OutputSpec
from stoker.config.values import is_placeholder
from stoker.config.writing import is_live
from stoker.experiment.build import Setup
from stoker.metrics.decisions import Decision
from stoker.runs.folder import Record
from stoker.tasks.losses import TORCH_LOSSES, Criterion, TorchLoss

NOTED = ("output", "threshold", "calibration")
_KEY = "loss_class"
_OWN = "own"
"""Any loss that says nothing about the target."""


def note_output(config: ExperimentConfig, setup: Setup) -> dict[str, Any]:
    """A folder cannot hold a live loss, so its class is noted."""
    notes: dict[str, Any] = {}
    if (positive := setup.positive()) is not None:
        notes["positive"] = positive
    if setup.output.link:
        notes["output"] = {"link": setup.output.link}
    elif setup.output.is_settled:
        notes["output"] = {
            k: v for k, v in vars(setup.output).items() if k not in ("link", "decision")
        }
        if setup.output.mean_over is None:  # these two are for batches with `labels`
            del notes["output"]["shift"], notes["output"]["mean_over"]
    criterion = getattr(setup.task, "criterion", None)
    if config.loss and is_live(config.loss.type) and isinstance(criterion, Criterion):
        is_torch = isinstance(criterion, TorchLoss)
        notes[_KEY] = type(criterion.function).__name__ if is_torch else _OWN
    return notes


def with_stand_in(config: ExperimentConfig, record: Record) -> ExperimentConfig:
    """With the output as the run left it. A loss that was not passed again refuses to score."""
    if seen := record.get("output"):
        said = config.output.model_dump(exclude_none=True) if config.output else {}
        config = config.model_copy(
            update={"output": validate(OutputSpec, from_python(seen | said, Origin("run.json")))}
        )
    fitted = Decision.of(record)
    if fitted.calibration:
        config = config.model_copy(update={"calibration": fitted.calibration})
    if fitted.threshold and not Decision.of(dict(config)).threshold:
        config = config.model_copy(update={"threshold": fitted.threshold})
    name = record.get(_KEY)
    if not (config.loss and is_placeholder(config.loss.type) and isinstance(name, str)):
        return config
    loss: Any = partial(_refuse, config.loss)
    if name != _OWN:
        if name not in TORCH_LOSSES:
            return config
        (module := TORCH_LOSSES[name]()).register_forward_pre_hook(loss)
        loss = module
    return config.model_copy(update={"loss": LossSpec.model_validate({"type": loss})})


def _refuse(spec: LossSpec, *_: Any) -> None:
    spec.target()  # which says how to pass it again
