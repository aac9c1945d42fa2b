"""Whether a step is captured and compiled: by rule, from the model, the device and the length."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

from stoker.data.batches import tensors_of
from stoker.engine.fast.audit import Audit, rehearsing
from stoker.engine.fast.capture import Stage
from stoker.engine.fast.compiling import Compilation
from stoker.engine.fast.purity import require_pure
from stoker.engine.fast.stand_ins import CapturedPieces, WholeStep
from stoker.engine.gradients import Backpropagation
from stoker.engine.run import Run
from stoker.experiment.autos import is_small
from stoker.experiment.build import Setup
from stoker.state.randomness import device_seeder, seeder

# Seconds: the compiler's cost on the high side and its gains on the low side, so that it never
# costs more than it saves. On a CPU it calls a small kernel more slowly than a replay does.
# The GPU's figures are estimates, for memory that moves 3 TB a second.
_COST = {"cpu": (20, 0.15), "cuda": (40, 0.1)}  # to start, and for each kernel
_GAIN = {"cpu": (-1e-6, 3e-11), "cuda": (3e-7, 3e-13)}  # for each kernel, and each pointwise byte
_FEWEST_STEPS = 10_000  # below which the model is not even looked at

log = logging.getLogger(__name__)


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
        is_watched = any(not spec.is_built_in for spec in setup.config.callbacks)
        state = states.get(step.phases[0].label)
        step.captured = WholeStep(step, eager, stage_for(setup), state, is_watched)
    return states


def stage_for(setup: Setup) -> Stage:
    seed_all = seeder(setup.device)
    # A callback may draw from any generator, and must find it as an eager step would leave it.
    seed_played = seed_all if setup.config.callbacks else device_seeder(setup.device)
    return Stage(
        setup.device, partial(require_pure, setup.model, setup.task), seed_all, seed_played
    )


def _pays(setup: Setup, run: Run, members: int) -> bool:
    """Counts what one step does, in a rehearsal."""
    step, steps, device = run.update, run.timeline.total_steps, setup.device
    eager = step.find_gradients
    assert isinstance(eager, Backpropagation)
    if steps < _FEWEST_STEPS or run.source.steps_per_epoch is None or step.freezer.thaws_at:
        return False
    step.freezer.apply(0)
    with closing(run.source.batches(0, 1)) as batches:
        pieces = next(batches)
    try:
        changing = require_pure(setup.model, setup.task).tensors + tensors_of(pieces[0])
        with rehearsing(changing, device), Audit(device) as audit:
            for phase in step.phases:
                eager.derive(phase, pieces[0])
        audit.require_no_objection()
    except Exception:  # a fault in the model itself shows again in its first step
        return False
    (start, each), (launch, byte) = _COST[device.type], _GAIN[device.type]
    gain = audit.kernels * launch + audit.pointwise_bytes * members * byte
    return gain * len(pieces) * steps > start + each * audit.kernels
