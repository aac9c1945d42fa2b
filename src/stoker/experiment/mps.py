"""Tries a model on an Apple GPU before `device: auto` takes it, with the CPU as the truth.

MPS lacks some operations, and has got others wrong with no error: BatchNorm's and LSTM's gradients
on strided input are two (pytorch/pytorch#175189). Which ones depends on torch and on macOS.
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stoker.config.schema import ExperimentConfig
from stoker.data.batches import map_leaves
from stoker.data.loaders import is_stream
from stoker.data.own_state import reading_undone
from stoker.distributed.world import World
from stoker.engine.flops import KernelWatcher
from stoker.experiment.build import Setup
from stoker.experiment.resolve import resolve_for_model
from stoker.state.randomness import borrowed_generators, seed_host
from stoker.tasks.family import Pipeline, Samples

CPU = torch.device("cpu")

_TOLERANCE = 0.05  # rounding can flip a ReLU, while a faulty kernel is off by the whole value
_NOISE = 1e-3  # of the largest result, as a bias before BatchNorm has only rounding for a gradient
_DRAWS = ("rand", "normal", "uniform", "bernoulli", "multinomial", "exponential")

Results = Mapping[str, Tensor]


def needs_trial(config: ExperimentConfig, device: torch.device) -> bool:
    return config.device == "auto" and device.type == "mps"


@dataclass(frozen=True)
class DeviceTrial:
    """Works on copies and on one batch. Each method says why the CPU must serve, if it must."""

    config: ExperimentConfig
    pipeline: Pipeline
    model: nn.Module
    samples: Samples
    device: torch.device

    def of_training(self) -> str | None:
        return self._verdict(lambda setup: _gradients(setup, self.samples))

    def of_inference(self, *, labelled: bool) -> str | None:
        return self._verdict(lambda setup: _outputs(setup, self.samples, labelled))

    def _verdict(self, work: Callable[[Setup], Results]) -> str | None:
        name = self.device.type
        if reason := self._objection(work):
            return f"Using the CPU and not {name}: {reason}. To use it anyway, set device={name}."
        return None

    def _objection(self, work: Callable[[Setup], Results]) -> str | None:
        if is_stream(self.samples.data):
            return "the two cannot be compared on a stream without using some of it up"
        try:
            expected = self._run(work, CPU)
        except Exception as error:  # a fault of the model's will come again, with its traceback
            return f"the two cannot be compared on this model ({_brief(error)})"
        try:
            found = self._run(work, self.device)
        except Exception as error:
            return f"torch cannot run this model there ({_brief(error)})"
        wrong = _first_difference(found, expected)
        return wrong and f"{wrong} comes out differently there"

    def _run(self, work: Callable[[Setup], Results], device: torch.device) -> Results:
        config = resolve_for_model(self.config, self.model, self.samples.data, CPU, World())
        live = {key: getattr(self.config, key) for key in ("model", "task", "loss", "metrics")}
        model, live = copy.deepcopy((self.model, live))
        plain = {"workers": 0, "precision": "fp32"}
        config = config.model_copy(update=live | plain)
        with borrowed_generators(), _DrawingOnHost():
            setup = Setup.of(config, self.pipeline, model, device, World())
            seed_host(0)
            # The copies still share the data set, and whatever globals their code changes.
            with reading_undone(self.samples.data, setup.model, setup.task):
                return work(setup)


def _gradients(setup: Setup, samples: Samples) -> Results:
    model, results = setup.model.train(), dict[str, Tensor]()
    with torch.no_grad():
        for weight in model.parameters():  # a layer of zeros would hide all that lies before it
            if weight.requires_grad and not (nn.parameter.is_lazy(weight) or weight.any()):
                weight.normal_(std=0.02)
    with closing(setup.training_batches(samples.data)) as source, torch.enable_grad():
        batch = next(source.batches(0, 1))[0]
        for phase in setup.config.optimizers or [""]:
            total = setup.task.loss(model, batch, *filter(None, [phase])).total
            model.zero_grad()
            total.sum().backward()
            results |= {
                f"the gradient of {name}{phase and f' in {phase}'}": weight.grad.cpu().to_dense()
                for name, weight in reversed(list(model.named_parameters()))
                if weight.grad is not None
            }
    return results


def _outputs(setup: Setup, samples: Samples, labelled: bool) -> Results:
    leaves: list[Any] = []
    output = replace(setup, most_batches=1).collect(samples, setup.task.raw, labelled=labelled)
    map_leaves(leaves.append, output)
    arrays = [torch.as_tensor(leaf) for leaf in leaves if isinstance(leaf, np.ndarray | Tensor)]
    if not arrays:
        raise TypeError("it gives no tensor")
    return {"the model's output": torch.cat([array.flatten() for array in arrays])}


def _first_difference(found: Results, expected: Results) -> str | None:
    sizes = {name: _size(values) for name, values in expected.items()}
    noise = _NOISE * max(sizes.values(), default=0)
    for name, values in expected.items():
        if name not in found or found[name].shape != values.shape:
            return name
        error = _size((found[name] - values).where(found[name] != values, 0), finite=False)
        if not error <= _TOLERANCE * (sizes[name] + noise):
            return name
    return None


def _size(values: Tensor, *, finite: bool = True) -> float:
    return float((values[values.isfinite()] if finite else values).abs().double().norm())


def _brief(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].partition(". ")[0]


class _DrawingOnHost(KernelWatcher):
    """Each device has a generator of its own, so what it draws is replaced by the CPU's draws."""

    _count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.native_dropout.default and args[2]:  # a CPU takes these steps
            values, kept = args[0], 1 - args[1]
            mask = self._draw(torch.ops.aten.bernoulli_.float, (torch.empty_like(values), kept), {})
            return values * mask / kept, mask != 0
        if op.__name__.startswith(_DRAWS):
            return self._draw(op, args, kwargs)
        return op(*args, **kwargs)

    def _draw(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        drawn: Tensor = op(*args, **kwargs)
        host = [
            torch.empty(each.shape, dtype=each.dtype).copy_(each) if torch.is_tensor(each) else each
            for each in args
        ]
        self._count += 1
        torch.default_generator.manual_seed(self._count)
        return drawn.copy_(op(*host, **kwargs | ({"device": CPU} if "device" in kwargs else {})))
