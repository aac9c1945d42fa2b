"""Whether a step is captured and compiled: by rule, from the model, the device and the length."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from stoker.accel.audit import Audit, dry_running
from stoker.accel.capture import CaptureContext, CapturedPieces, WholeStep
from stoker.accel.compiling import Compilation
from stoker.accel.purity import Pure, require_plain, require_pure
from stoker.data.batches import Batch, map_leaves, tensors_of
from stoker.data.datasets import DatasetReader
from stoker.data.order import EpochOrder
from stoker.data.sources import BatchSource, IndexedBatches
from stoker.engine.freezing import modes_kept
from stoker.engine.run import Run
from stoker.engine.step import Backpropagation, mean_gradients
from stoker.experiment.build import Setup
from stoker.experiment.resolve import is_small
from stoker.state.randomness import device_seeder, seeder
from stoker.state.reach import Reach

# Seconds: the compiler's cost on the high side and its gains on the low side, so that it never
# costs more than it saves. On a CPU it calls a small kernel more slowly than a replay does.
# The GPU's figures are estimates, for memory that moves 3 TB a second.
_COST = {"cpu": (20, 0.15), "cuda": (40, 0.1)}  # to start, and for each kernel
_GAIN = {"cpu": (-1e-6, 3e-11), "cuda": (3e-7, 3e-13)}  # for each kernel, and each pointwise byte
_FEWEST_STEPS = 10_000  # below which the model is not even looked at

log = logging.getLogger(__name__)


def prove_pure(setup: Setup, batch: Batch, *, training: bool = True) -> Pure:
    """By a trial on this batch, in the modes that the model is in, or else as in evaluation."""
    model, task, precision = (
        setup.model,
        setup.task,
        setup.precision(),
    )

    def passes() -> None:
        for phase in setup.config.optimizers or [""]:
            with precision.autocast(), torch.set_grad_enabled(training):
                loss = task.loss(model, map_leaves(_copy, batch), *filter(None, [phase]))
            if training:
                mean_gradients(loss, [each for each in model.parameters() if each.requires_grad])

    with modes_kept(model):
        if not training:
            model.eval()
        return require_pure(model, task, setup.device, passes, tells_writes=True)


def seems_pure(setup: Setup, source: BatchSource) -> bool:
    """Whether the step is likely to be replayed. A stream has no batch to spare for a trial."""
    try:
        if isinstance(source, IndexedBatches):
            pieces = source.peek(0)
            return bool(pieces and prove_pure(setup, pieces[0]))
        require_plain(Reach({"model": setup.model, "task": setup.task}, lazy=True))
    except Exception:  # a fault in the model itself shows again in its first step
        return False
    return True


def is_captured(setup: Setup) -> bool:
    """On a CPU, only where Python may set the pace."""
    setting, device = setup.config.compile, setup.device.type
    if setting is False or setup.world.size > 1 or device not in _COST:
        return False
    return setting is True or device == "cuda" or is_small(setup.model)


def will_compile(setup: Setup, run: Run, members: int, earlier: bool | None) -> bool:
    if setup.config.compile is True and not is_captured(setup):
        reason = "it runs in several processes" if setup.world.size > 1 else "the device is mps"
        log.warning("The step is not compiled: %s. Use torch.compile on the model.", reason)
    if setup.config.compile != "auto" or not is_captured(setup):
        return is_captured(setup)
    return _pays(setup, run, members) if earlier is None else earlier


def capture_step(
    setup: Setup,
    run: Run,
    members: int,
    compiles: bool,
    inexact: Callable[[str], None],
    cleanup: ExitStack,
) -> dict[str, Compilation]:
    """Puts stand-ins in the step's place. Returns the compiler's state for each loss, if any."""
    step, eager = run.update, run.update.find_gradients
    assert isinstance(eager, Backpropagation)
    if not is_captured(setup):
        return {}
    labels = [phase.label for phase in step.phases] if compiles else []
    batching = repr((members, setup.config.batch_size, setup.config.micro_batch))
    states = {label: Compilation(eager.kernels, inexact, batching) for label in labels}
    run.parts |= {f"compiled/{label}": state for label, state in states.items()}
    step.before_thaw = [state.renew for state in states.values()]
    for host in (step, eager):  # or a cycle would keep the run's memory until a collection
        cleanup.callback(setattr, host, "captured", None)
    if step.needs_host or eager.nominal_count:
        eager.captured = CapturedPieces(eager, stage_for(setup), states)
    else:
        is_watched = bool(run.reporter.changing)
        state = states.get(step.phases[0].label)
        step.captured = WholeStep(
            step, eager, stage_for(setup), state, is_watched, undisturbed_steps(setup, run)
        )
    return states


def undisturbed_steps(setup: Setup, run: Run) -> Callable[[int], bool]:
    """Those before which no code but Stoker's runs, so that nothing can have changed the model."""
    config, source = setup.config, run.source
    specs = (*config.callbacks, *config.trackers, *filter(None, [config.schedule]))
    if not isinstance(source, IndexedBatches) or isinstance(source.reader, DatasetReader):
        return lambda step: False
    if not (type(source.order) is EpochOrder and all(spec.is_built_in for spec in specs)):
        return lambda step: False
    evaluates = run.cadence.evaluates if run.validation else lambda step: False
    thaws_at = run.update.freezer.thaws_at
    return lambda step: step != thaws_at and not evaluates(step)


def stage_for(setup: Setup) -> CaptureContext:
    seed_all = seeder(setup.device)
    # A callback may draw from any generator, and must find it as an eager step would leave it.
    seed_played = seed_all if setup.config.callbacks else device_seeder(setup.device)
    return CaptureContext(
        setup.device,
        partial(require_pure, setup.model, setup.task, setup.device),
        seed_all,
        seed_played,
    )


def _copy(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf


def _pays(setup: Setup, run: Run, members: int) -> bool:
    """Counts what one step does, in a rehearsal."""
    step, steps, device = run.update, run.timeline.total_steps, setup.device
    eager = step.find_gradients
    assert isinstance(eager, Backpropagation)
    if steps < _FEWEST_STEPS or not isinstance(run.source, IndexedBatches) or step.freezer.thaws_at:
        return False
    pieces = run.source.peek(0)
    try:
        changing = prove_pure(setup, pieces[0]).tensors + tensors_of(pieces[0])
        with dry_running(changing, device), Audit(device) as audit:
            for phase in step.phases:
                eager.derive(phase, pieces[0])
        audit.require_no_objection()
    except Exception:  # a fault in the model itself shows again in its first step
        return False
    (start, each), (launch, byte) = _COST[device.type], _GAIN[device.type]
    gain = audit.kernels * launch + audit.pointwise_bytes * members * byte
    return gain * len(pieces) * steps > start + each * audit.kernels
