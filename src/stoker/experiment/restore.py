"""Brings a run that has been built to the step that it had reached, and records how it runs."""

import logging
from dataclasses import asdict
from typing import Any

from torch import Tensor

from stoker.data.loaders import count_samples, is_stream
from stoker.engine.freezing import Freezer
from stoker.engine.run import Restoring, Run
from stoker.errors import ConfigError
from stoker.experiment.assembly import Built
from stoker.experiment.hardware import hardware
from stoker.experiment.live_loss import note_output
from stoker.experiment.resolve import resolved_values
from stoker.experiment.run_store import RunStore
from stoker.identity.machine import versions
from stoker.identity.matching import OwnCodeIdentity
from stoker.state.tree import Constant, take_apart
from stoker.state.weights import Weights

log = logging.getLogger(__name__)


def restore(built: Built) -> None:
    run, store, pending = built.run, built.store, built.pending
    state, is_fork = _starting_state(run, store)
    if run.source.inexact:
        pending.inexact(run.source.inexact)
    if state is not None:
        for reason in _differences(built, state):
            pending.inexact(reason)
        _check_length(built, state["step"])
        run.restore(state, Restoring(is_fork, pending.past.is_used, pending.past.redrawn))
    if rung := pending.context.job.rung:
        run.pause_after(rung)
    if isinstance(pending.identity, OwnCodeIdentity):
        first = state.get("start") if state and not is_fork else None
        run.parts["start"] = Constant(first or pending.identity.start.to_json())
    store.update(**_particulars(built), **built.traces.reads())
    _tell_of_modes(run.update.freezer)
    if is_fork:
        run.branch_off()


def _starting_state(run: Run, store: RunStore) -> tuple[Any, bool]:
    """Also whether it is the parent's, of a fork."""
    tensors, sharded = _tensors(run), run.sharded
    state, is_fork = run.world.from_leader(
        lambda: (store.starting_state(tensors, bool(sharded)), store.is_fork)
    )
    if sharded:  # whose checkpoints hold the frozen rows too
        return state and sharded.opened(state), is_fork
    unchanged = tensors if state is None else _frozen_weights(run, state if is_fork else None)
    store.checkpoints.frozen.expect(unchanged)
    return state, is_fork


def _tensors(run: Run) -> list[Tensor]:
    """All that a checkpoint would repeat, if training left it alone."""
    states = [run.parts[name].state_dict() for name in ("model", "task") if name in run.parts]
    return list(take_apart([states, run.own and run.own.constants])[1].values())


def _frozen_weights(run: Run, parents: dict[str, Any] | None) -> list[Any]:
    """Beyond those that the checkpoint left out. A live model may have learned the others."""
    if run.update.freezer.thaws_at and not parents:
        return []
    own = Weights(run.update.model).parameters()
    values = parents["model"] if parents else own
    return [values.get(name) for name, parameter in own.items() if not parameter.requires_grad]


def _differences(built: Built, state: dict[str, Any]) -> list[str]:
    """Why the run may not go on as it would have without a break."""
    record, autos, now = built.store.record, built.pending.past.autos, versions() | _machine(built)
    before = record.get("versions", {}) | record.get("hardware", {})
    changes = [f"{k} from {old} to {now.get(k)}" for k, old in before.items() if now.get(k) != old]
    loss = getattr(getattr(built.setup.task, "criterion", None), "function", None)
    reasons = {
        f"it was resumed with a change of {', '.join(changes)}": changes,
        "it began in a stack and goes on alone": "stack" in autos and not built.pending.stack,
        "it was resumed with a change of `compile`": autos.get("compile", False) != built.compiles,
        "it was resumed with a change of `fsdp`": ("sharded" in autos) != bool(built.run.sharded),
        "an earlier Stoker began it, which averaged a loss that sums": "modes" not in state
        and getattr(loss, "reduction", None) == "sum",
    }
    return [reason for reason, applies in reasons.items() if applies]


def _check_length(built: Built, step: int) -> None:
    total, epoch = built.run.timeline.total_steps, built.run.timeline.steps_per_epoch
    if step > total:
        raise ConfigError(f"the run is at step {step} already, past the {total} asked for")
    if (before := built.store.record.get("steps_per_epoch", epoch)) != epoch:
        raise ConfigError(f"cannot resume: an epoch had {before} steps, and now has {epoch}")


def _machine(built: Built) -> dict[str, Any]:
    return hardware(built.setup.device, built.setup.world, built.setup.resolved.threads)


def _particulars(built: Built) -> dict[str, Any]:
    pending, setup, timeline = built.pending, built.setup, built.run.timeline
    job, splits = pending.context.job, pending.draft.prepared.splits
    weights = job.config.weights
    with setup.whole_shapes():
        parameters = sum(parameter.numel() for parameter in setup.model.parameters())
    return {
        "steps": built.run.step,
        "total_steps": timeline.total_steps,
        "steps_per_epoch": timeline.steps_per_epoch,
        "auto": resolved_values(job.config, setup.config)
        | {"device": setup.device.type, "compile": built.compiles}
        | ({"pure": built.is_pure} if built.is_pure is not None else {})
        | ({"sharded": True} if setup.sharding else {})
        | ({"stack": pending.stack} if pending.stack else {}),
        "hub": {weights: pending.context.weights} if isinstance(weights, str) else {},
        "versions": versions(),
        "hardware": _machine(built),
        "parameters": parameters,
        "samples": {
            name: count_samples(split.data)
            for name, split in splits.items()
            if not is_stream(split.data)
        },
        "directions": {name: metric.direction for name, metric in setup.metrics.items()},
        "monitor": built.run.validation and asdict(built.run.validation.best.goal),
        "planned": list(job.planned),
        **note_output(job.config, setup),
    }


def _tell_of_modes(freezer: Freezer) -> None:
    resting = [name for name in freezer.resting if name.rpartition(".")[0] not in freezer.resting]
    if resting:
        log.info("These parts were in eval mode, and stay so: %s.", _some(resting))
    if drifting := freezer.drifting():
        log.info(
            "BatchNorm goes on updating its statistics in parts with no gradients (%s). To "
            "keep them in eval mode, name them in `freeze`.",
            _some(drifting),
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
