"""From the specs of one or more runs to an ONNX program."""

import inspect
import io
import logging
import textwrap
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import stoker
from stoker.engine.task import Task, modules_of
from stoker.errors import ConfigError, StokerError
from stoker.tasks.export import ExportSpec, NamedArrays, NamedTensors, decided, thresholded

OPSET = 18  # the oldest that torch writes without converting, and so the most widely read
_TRACED_ROWS = 3  # torch takes an axis of 1 for a constant
_TALKERS = ("torch", "onnxscript", "onnx_ir")


class Whole(nn.Module):
    """All that is exported: each run's way in, model and way out, and then their average."""

    def __init__(
        self, members: Sequence[tuple[ExportSpec, nn.Module, Task]], names: list[str]
    ) -> None:
        super().__init__()
        self.models = nn.ModuleList(model for _, model, _ in members)
        self.tasks = nn.ModuleList(modules_of(task) for _, _, task in members)
        self._members, self._names = members, names

    def outputs(self, inputs: Sequence[Tensor]) -> NamedTensors:
        named = dict(zip(self._names, inputs, strict=True))
        answers = [spec.forward(model, task, named) for spec, model, task in self._members]
        outputs = answers[0] if len(answers) == 1 else self._members[0][0].average(answers)
        return decided(outputs, thresholded(task for _, _, task in self._members))

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        # A model that ends in squeeze() takes the first axis from a batch of one.
        return tuple(each.reshape(-1, *each.shape[1:]) for each in self.outputs(inputs).values())


def trace(members: Sequence[tuple[ExportSpec, nn.Module, Task]], inputs: NamedArrays) -> Any:
    """A `torch.onnx.ONNXProgram`."""
    whole, axes = Whole(members, list(inputs)), members[0][0].axes()
    rows = [torch.tensor(a)[torch.arange(_TRACED_ROWS) % len(a)] for a in inputs.values()]
    with _in_eval_mode(whole), torch.no_grad():
        outputs = whole.outputs(rows)
        _check_outputs(outputs, inputs)
        with _explained(), hushed(*_TALKERS), _plain_layers(), _symbolic_lengths(whole):
            return torch.onnx.export(
                whole,
                (rows,),
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_shapes=([{0: "batch", **axes.get(name, {})} for name in inputs],),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )


def _check_outputs(outputs: NamedTensors, inputs: NamedArrays) -> None:
    for name, output in outputs.items():
        if name in inputs:
            raise ConfigError(f"`{name}` names an input and an output, which ONNX does not allow.")
        if output.shape[:1] != (_TRACED_ROWS,):
            raise ConfigError(
                "an exported model gives tensors with a row for each sample, but for a batch of "
                f"{_TRACED_ROWS}, `{name}` has the shape {tuple(output.shape)}. With --raw, or "
                "raw=True, the model is exported without the task's `predict`."
            )


@contextmanager
def _in_eval_mode(whole: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in whole.modules()]
    try:
        whole.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def _plain_layers() -> Iterator[None]:
    """Attention's fast path looks at its mask's values. A recurrent layer would get the rule that
    an earlier export left in torch's cache, which fixes the length of its sequence."""
    for recurrent in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        recurrent._dispatch_cache.clear()
    was_fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)


@contextmanager
def _symbolic_lengths(whole: nn.Module) -> Iterator[None]:
    """Under torch 2.9, `len(x)` would fix the batch's size, as it does in transformers' RT-DETR."""

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, Tensor) else len(value)

    homes = [getattr(inspect.unwrap(type(m).forward), "__globals__", {}) for m in whole.modules()]
    with ExitStack() as undoing:
        for home in homes:
            if "len" not in home and home is not globals():
                home["len"] = length
                undoing.callback(home.pop, "len")
        yield


@contextmanager
def _explained() -> Iterator[None]:
    """torch's report runs to pages. Its first cause and the user's last line are what count."""
    try:
        yield
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        ours = [Path(module.__file__ or "").parent for module in (torch, stoker)]
        places = [
            f" at {frame.filename}, line {frame.lineno}: {frame.line}"
            for frame in traceback.extract_tb(cause.__traceback__)
            if not any(map(Path(frame.filename).is_relative_to, ours)) and frame.line
        ]
        reason = textwrap.shorten(str(cause).strip().partition("\n\n")[0], 400)
        raise StokerError(
            f"torch cannot export this model{places[-1] if places else ''}\n{reason}\n"
            "A model may not branch on its inputs' values, loop over a batch or use NumPy. If the "
            "cause is in your task's `predict`, --raw or raw=True exports the model alone."
        ) from error


@contextmanager
def hushed(*talkers: str) -> Iterator[None]:
    """For remarks on the exporter's workings or on made-up data. The check settles what matters."""
    loggers = [logging.getLogger(name) for name in talkers]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stderr(io.StringIO()),
            redirect_stdout(io.StringIO()),
        ):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
