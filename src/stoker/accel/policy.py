"""Every rule that chooses among eager steps, replay, the compiler, kernels and stacks.

They go by the model, the data and the hardware, never by timing: some change a run's bits.
"""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from stoker.accel.audit import Audit, dry_running
from stoker.accel.capture import CaptureContext, Replay
from stoker.accel.compiling import Compilation
from stoker.accel.dry_run import Subject, prove_pure, reads_steadily
from stoker.accel.kernels import LARGE_MASK, WIDE, Kernels, processor, suits_one_dnn
from stoker.accel.layout import lend_channels_last
from stoker.accel.purity import require_plain, require_pure
from stoker.accel.stack import Member
from stoker.accel.substitutes import LEAST_FOR_TANH, VECTOR
from stoker.accel.tape import Tape
from stoker.config.schema import TrainingConfig
from stoker.config.writing import is_live
from stoker.data.batches import tensors_of
from stoker.data.datasets import DatasetReader
from stoker.data.loaders import as_tensors, count_samples, has_own_sampler
from stoker.data.order import EpochOrder
from stoker.data.sources import BatchSource, IndexedBatches
from stoker.engine.flops import count_weights, is_light, is_small
from stoker.engine.run import Cadence
from stoker.engine.step import Backend, Step
from stoker.engine.task import after_step_of
from stoker.state.randomness import device_seeder, seeder
from stoker.state.reach import Reach
from stoker.state.tree import Stateful
from stoker.tasks.layers import may_be_laid_out

_MOSTLY_WIDE = 4 * WIDE  # what the widest product gains makes up for what narrow ones lose
_STEPS_FOR_LAYOUT = 50  # that repay its trial
_OF_SEQUENCES = (nn.LayerNorm, nn.RMSNorm, nn.GRU, nn.RNN, nn.Conv1d)
_SUBSTITUTED = (nn.GRU, nn.RNN, nn.Conv1d, nn.Conv2d)  # the last is usually pooled
_RAGGED_AFTER = 4  # batches

_MOST_WEIGHTS_FOR_ONE = 1_000_000  # above which the update repays more threads
_MOST_PRODUCT_FOR_ONE = 2_500_000  # multiply-adds in the largest
_ATTENTION_WIDTH = 64

# Seconds: the compiler's cost on the high side and its gains on the low side, so that it never
# costs more than it saves. On a CPU it calls a small kernel more slowly than a replay does.
# The GPU's figures are estimates, for memory that moves 3 TB a second.
_COST = {"cpu": (20, 0.15), "cuda": (40, 0.1)}  # to start, and for each kernel
_GAIN = {"cpu": (-1e-6, 3e-11), "cuda": (3e-7, 3e-13)}  # for each kernel, and each pointwise byte
_STEPS_FOR_COMPILER = 10_000  # below which the model is not even looked at
_NOT_COMPILED = (nn.modules.conv._ConvNd, nn.RNNBase)  # on a CPU, where it gains nothing or loses

MOST_MEMBERS = 32
_MOST_BYTES = 2 << 30  # of data, over all members
# Parameters × samples in one member's step, above which the arithmetic sets the pace anyway.
_MOST_WORK = {"cpu": 8e6, "cuda": 2e9, "mps": 2e8}
_SHRINKING_COST = 0.1, 20  # seconds, and passes of the whole stack
_SLOT_COST = 4e-6, 3e-11  # seconds of a step: in any case, and for each parameter and sample
_MOST_AHEAD = 0.05, 32  # seconds and steps, that a stack takes before the loop looks up

log = logging.getLogger(__name__)


# Threads, layout and kernels


def has_small_kernels(model: nn.Module, samples: int, sample: Callable[[], list[Tensor]]) -> bool:
    """Whether one thread is the fastest, for a model of sequences, sets or patches. Between small
    kernels, the values would take longer to pass from core to core than to be computed."""
    modules, patch, products = list(model.modules()), 1, [0]
    for module in modules:
        if isinstance(module, nn.modules.conv._ConvNd):
            if module.stride != module.kernel_size or module.transposed:
                return False  # oneDNN shares even a small one out well
            patch = max(patch, math.prod(module.stride))
    is_sized = not any(map(nn.parameter.is_lazy, model.parameters()))
    if not (is_sized and count_weights(model) <= _MOST_WEIGHTS_FOR_ONE and (tensors := sample())):
        return False
    # A sample's tokens, time steps, points or patches. In doubt, there are more.
    rows = max(x.numel() // (max(patch * min(x.shape), 1) if x.ndim > 1 else 1) for x in tensors)
    for module in modules:
        if isinstance(module, nn.RNNBase):  # whose products wait for one another
            products += [each.numel() for each in module.parameters()]
        elif isinstance(module, nn.LayerNorm | nn.RMSNorm | nn.MultiheadAttention):
            products.append(rows * rows * _ATTENTION_WIDTH)
        if not isinstance(module, nn.RNNBase | nn.Embedding | nn.EmbeddingBag):
            products.append(max(rows, 1) * count_weights(module, own=True))
    return samples * max(products) < _MOST_PRODUCT_FOR_ONE


def choose_arithmetic(
    subject: Subject, source: BatchSource, steps: int, known: bool | None, cleanup: ExitStack
) -> tuple[Kernels, bool | None]:
    """Also says whether the step is pure, if that mattered. A run keeps to what was `known`."""
    pure: bool | None = None

    def is_pure(*, steadily: bool = False) -> bool:
        nonlocal pure
        if pure is None:
            pure = _seems_pure(subject, source, steadily) if known is None else known
        return pure

    config, model = subject.config, subject.model
    repays = config.builds_data and subject.world.size == 1 and steps >= _STEPS_FOR_LAYOUT
    repays = repays and not (subject.device.type == "cpu" and _has_few_channels(model))
    if repays and isinstance(source, IndexedBatches) and may_be_laid_out(config, model):
        lend_channels_last(subject, source, steps, is_pure, cleanup)
    kernels = choose_kernels(subject, lambda: is_pure(steadily=True) and not _is_ragged(source))
    return kernels, pure


def _has_few_channels(model: nn.Module) -> bool:
    """Side by side, they would not fill a CPU's vectors. The last layer's matter little."""
    *inner, _ = [m.out_channels for m in model.modules() if isinstance(m, nn.Conv2d)] or [0]
    return any(channels < VECTOR for channels in inner)


def choose_kernels(subject: Subject, is_replayed: Callable[[], bool], members: int = 1) -> Kernels:
    is_plain = subject.device.type == "cpu" and subject.resolved.precision == "fp32"
    if not (is_plain and processor().startswith("AMD")):
        return Kernels()
    modules = list(subject.model.modules())
    rows = members * (subject.resolved.micro_batch or subject.resolved.batch_size or 1)
    if subject.task.has_many_tokens or any(isinstance(m, nn.MultiheadAttention) for m in modules):
        rows = _MOSTLY_WIDE
    layers: list[Any] = [
        m for m in modules if type(m) is nn.Linear or hasattr(type(m), "is_dealt_linear")
    ]
    widest = rows * max((layer.in_features * layer.out_features for layer in layers), default=0)
    # These tell of many rows for each sample, but not of how many.
    has_rows = any(isinstance(module, _OF_SEQUENCES) for module in modules)
    routes = (widest >= WIDE or has_rows) and suits_one_dnn()
    drops = any(type(module) is nn.Dropout and module.p for module in modules)
    values = rows * max((layer.out_features for layer in layers), default=0)
    masks = drops and (has_rows or values >= LARGE_MASK)
    slow = (*_SUBSTITUTED, nn.Tanh) if values >= 2 * LEAST_FOR_TANH else _SUBSTITUTED
    has_slow_kernels = any(isinstance(module, slow) for module in modules)
    if (routes or masks or has_slow_kernels) and is_small(subject.model) and is_replayed():
        # Substitutes go by a tensor's size, which changes when a stack shrinks.
        return Kernels("wide" if routes else "none", masks, substitutes=members == 1)
    return Kernels("all" if routes and widest >= _MOSTLY_WIDE else "none")


def _is_ragged(source: BatchSource) -> bool:
    """Whether the first batches all differ in shape, so that few steps would be replayed."""
    if not (isinstance(source, IndexedBatches) and isinstance(source.reader, DatasetReader)):
        return False
    shapes: list[Any] = []
    with suppress(Exception):  # a fault in the data shows again in its step
        for step in range(_RAGGED_AFTER):
            if (shape := [each.shape for each in tensors_of(source.peek(step))]) in shapes:
                return False
            shapes.append(shape)
    return True


def _seems_pure(subject: Subject, source: BatchSource, steadily: bool) -> bool:
    """If `steadily`, the step is also likely to be replayed. A stream has no batch to spare."""
    try:
        if isinstance(source, IndexedBatches):
            batch = source.peek(0)[0]
            if steadily:
                return reads_steadily(subject, batch)
            return bool(prove_pure(subject, batch, Tape()))
        require_plain(Reach({"model": subject.model, "task": subject.task}, lazy=True))
    except Exception:  # a fault in the model itself shows again in its first step
        return False
    return True


# Replay and the compiler


def is_captured(subject: Subject) -> bool:
    """On a CPU, only where Python may set the pace."""
    setting, device = subject.config.compile, subject.device.type
    if setting is False or subject.world.size > 1 or device not in _COST:
        return False
    return setting is True or device == "cuda" or is_small(subject.model)


def will_compile(
    subject: Subject,
    step: Step,
    source: BatchSource,
    steps: int,
    members: int,
    earlier: bool | None,
) -> bool:
    if subject.config.compile is True and not is_captured(subject):
        reason = "it runs in several processes" if subject.world.size > 1 else "the device is mps"
        log.warning("The step is not compiled: %s. Use torch.compile on the model.", reason)
    if subject.config.compile != "auto" or not is_captured(subject):
        return is_captured(subject)
    return _compiler_pays(subject, step, source, steps, members) if earlier is None else earlier


def choose_backend(
    subject: Subject,
    step: Step,
    kernels: Kernels,
    compiles: bool,
    slot: int | None,
    members: int,
    inexact: Callable[[str], None],
    *,
    is_watched: bool,
    is_undisturbed: Callable[[int], bool],
) -> Backend:
    """For a run alone, or for the one in this `slot` of a stack."""
    batching = repr((members, subject.config.batch_size, subject.config.micro_batch))
    compilations: Mapping[str, Compilation] = {
        phase.label: Compilation(kernels, inexact, batching)
        for phase in (step.phases if compiles else ())
    }
    if slot is not None:
        return Member(slot, compilations.get("loss"))
    if not is_captured(subject):
        return Backend()
    return Replay(step, capture_context(subject), compilations, is_watched, is_undisturbed)


def undisturbed_steps(
    subject: Subject, source: BatchSource, cadence: Cadence, thaws_at: int | None
) -> Callable[[int], bool]:
    """Those before which no code but Stoker's runs, so that nothing can have changed the model."""
    config = subject.config
    specs = (*config.callbacks, *config.trackers, *filter(None, [config.schedule]))
    if not isinstance(source, IndexedBatches) or isinstance(source.reader, DatasetReader):
        return lambda step: False
    has_own_code = after_step_of(subject.task) or not all(spec.is_built_in for spec in specs)
    if has_own_code or type(source.order) is not EpochOrder:
        return lambda step: False
    return lambda step: step != thaws_at and not cadence.evaluates(step)


def capture_context(subject: Subject) -> CaptureContext:
    seed_all = seeder(subject.device)
    # A callback may draw from any generator, and must find it as an eager step would leave it.
    seed_played = seed_all if subject.config.callbacks else device_seeder(subject.device)
    prove = partial(require_pure, subject.model, subject.task, subject.device)
    return CaptureContext(subject.device, prove, seed_all, seed_played)


def _compiler_pays(
    subject: Subject, step: Step, source: BatchSource, steps: int, members: int
) -> bool:
    """Counts what one step does, in a dry run."""
    device = subject.device
    if steps < _STEPS_FOR_COMPILER or step.freezer.thaws_at:
        return False
    is_slower = any(isinstance(module, _NOT_COMPILED) for module in subject.model.modules())
    if (is_slower and device.type == "cpu") or not isinstance(source, IndexedBatches):
        return False
    batches = source.peek(0)
    try:
        changing = prove_pure(subject, batches[0], tape := Tape()).tensors + tensors_of(batches[0])
        if tape.is_used:
            return False
        with dry_running(changing, device), Audit(device) as audit:
            for phase in step.phases:
                step.forward_backward(phase, batches[0])
        audit.require_no_objection()
    except Exception:  # a fault in the model itself shows again in its first step
        return False
    (start, each), (launch, byte) = _COST[device.type], _GAIN[device.type]
    gain = audit.kernels * launch + audit.pointwise_bytes * members * byte
    return gain * len(batches) * steps > start + each * audit.kernels


# Stacks


def why_steps_differ(config: TrainingConfig) -> str | None:
    """What keeps a step from being one forward and one backward pass, the same every time."""
    optimizer = config.optimizer
    obstacles = {
        "it has several optimizers": optimizer is None,
        "its optimizer is LBFGS, or your own": optimizer
        and (not optimizer.is_built_in or optimizer.type == "lbfgs"),
        "it has a micro_batch": config.micro_batch,
        "it runs in several processes": config.devices not in ("auto", 1),
        "fp16 may skip updates": config.precision == "fp16",
        "it thaws parameters on the way": config.freeze and config.freeze.until,
        "it has a collate function": config.collate,
    }
    return _first(obstacles)


def why_not_stackable(
    subject: Subject, train: Any, *, has_changers: bool, is_entangled: bool
) -> str | None:
    config = subject.config
    observers = (*config.callbacks, *config.trackers)
    collate = getattr(train, "collate_fn", None)
    is_collated = collate is not None and not collate.__module__.startswith("torch.utils.data")
    is_irregular = as_tensors(train) is None or is_collated or has_own_sampler(train)
    obstacles = {
        "the data is not held in tensors": is_irregular,
        "a callback is meant for one run at a time": any(
            spec.type == "profiler" or (is_live(spec.type) and not callable(spec.type))
            for spec in observers
        ),
        "a callback may change the model": has_changers and config.stack is not True,
        "a callback, the schedule or a metric shares state with the model or the task": (
            is_entangled
        ),
        "the task has state": isinstance(subject.task, Stateful),
        "the model has lazy layers": any(map(nn.parameter.is_lazy, subject.model.parameters())),
    }
    return why_steps_differ(config) or _first(obstacles)


def why_stack_is_slower(subject: Subject, train: Any, data_bytes: int, members: int) -> str | None:
    work = count_weights(subject.model) * min(
        subject.resolved.batch_size or 1, count_samples(train)
    )
    if not is_light(subject.model) or work > _MOST_WORK[subject.device.type]:
        return "one run's step is large enough to keep the device busy"
    if data_bytes * min(members, MOST_MEMBERS) > _MOST_BYTES:
        return "their data would take too much memory"
    return None


def may_shrink(subject: Subject, compiles: bool) -> bool:
    """An idle slot costs a GPU little, and compiling again would cost much."""
    return subject.device.type == "cpu" and not compiles


def idle_steps_worth_shrinking(subject: Subject, slots: int) -> float:
    seconds, passes = _SHRINKING_COST
    return seconds / _slot_seconds(subject) + passes * slots


def most_steps_ahead(subject: Subject, slots: int) -> int:
    seconds, steps = _MOST_AHEAD
    return min(int(seconds / (slots * _slot_seconds(subject))), steps)


def _slot_seconds(subject: Subject) -> float:
    each, by_work = _SLOT_COST
    return each + by_work * count_weights(subject.model) * (subject.resolved.batch_size or 1)


def _first(obstacles: Mapping[str, object]) -> str | None:
    return next((reason for reason, applies in obstacles.items() if applies), None)
