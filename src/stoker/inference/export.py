"""Traces trained models, checks the result, and only then puts its files in place."""

import functools
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

import stoker
from stoker.config.problems import unknown
from stoker.engine.position import at
from stoker.errors import ConfigError, needs_extra
from stoker.experiment.console import speaking
from stoker.inference.intervals import held_out_errors
from stoker.inference.tracing import hushed, trace
from stoker.io.files import check_folder_of, scratch_folder, sync, write_json, writing
from stoker.metrics.margins import Errors
from stoker.runs.listing import Run
from stoker.state.randomness import borrowed_generators
from stoker.tasks.catalog import family_name
from stoker.tasks.export import ExportSpec, decided_pairs, thresholded
from stoker.tasks.outputs import OutputForm
from stoker.tasks.supervised import Supervised

with needs_extra("export", "exporting"):
    import onnx_ir
    import onnxscript  # noqa: F401 (torch would miss it only after the tracing)
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    from stoker.inference.onnx_check import LARGEST_BATCH, Trial, check, difference
    from stoker.inference.readers import check_reader, reader_path, write_reader

if TYPE_CHECKING:
    from stoker.inference.trained import TrainedModel

FORMAT = 1
FORMATS = ("onnx", "hf")
_COUNTS = (5, 2)  # of made-up samples. The first are traced, and so the others are new to it.

log = logging.getLogger(__name__)


def export(
    members: "Sequence[TrainedModel]",
    join: "Callable[[Sequence[TrainedModel]], Any]",
    path: str | Path,
    example: Any,
    *,
    raw: bool,
    format: str,
) -> dict[str, Any]:
    """Returns the contract. `join` makes of the members the thing whose `predict` is the truth."""
    if format not in FORMATS:
        raise ConfigError(f"export: {unknown('format', format, FORMATS)}")
    if format == "hf":
        return _export_folder(members, Path(path).expanduser(), example, raw=raw)
    _check_path(path := Path(path).expanduser())
    members = [_in_full_precision(member) for member in members]
    specs = [member.family.export(member.config) for member in members]
    specs = list(specs[0].aligned([spec.raw() if raw else spec for spec in specs]))
    predictor = join(members)
    reader = specs[0].reader(functools.partial(_held_out_errors, members, predictor))
    beside = {"reader": reader_path(path).name} if reader else {}
    log.info("Exporting, which takes from seconds to a minute.")
    # Notes on the data, such as on unseen categories, would be about made-up rows.
    with speaking(0), _devices_kept(members), borrowed_generators():
        with members[0].code.active():
            sources = specs[0].trials(example, _COUNTS, np.random.default_rng(0))
        trials = list(_trials(members[0], predictor, specs[0], sources, example is None))
        if any(spec.contract() != specs[0].contract() for spec in specs):
            raise ConfigError("these runs differ in their inputs or classes. Name one of them.")
        program, form = _traced(members, specs, trials[0])
        contract = _contract(members, specs[0], program.model) | _threshold(form) | beside
        ClearMetadataAndDocStringPass()(program.model)  # torch notes this machine's paths there
        program.model.metadata_props["stoker"] = json.dumps(contract)
        # A folder, because weights past 1.5 GB go in a second file, which the first one names.
        with writing(path), scratch_folder(path.with_name(f".partial-{path.name}")) as scratch:
            program.save(scratch / path.name, external_data=False)
            pairs = functools.partial(decided_pairs, specs[0], form)
            found = check(scratch / path.name, pairs, trials, torch.get_num_threads())
            if reader:
                write_reader(scratch / path.name, reader)
                found["reader"] = check_reader(scratch / path.name, specs[0], pairs, trials)
            contract["check"] = {"data": "made-up" if example is None else "given"} | found
            write_json(contract_path(scratch / path.name), contract)
            for name, text in specs[0].files().items():
                (scratch / f"{path.name}.{name}").write_text(text, "utf-8")
            model = scratch / path.name
            for file in [*sorted({*scratch.iterdir()} - {model}), model]:
                sync(file)
                file.replace(path.with_name(file.name))
    _tell(path, contract)
    return contract


def _export_folder(
    members: "Sequence[TrainedModel]", path: Path, example: Any, *, raw: bool
) -> dict[str, Any]:
    """For transformers' `from_pretrained`. Returns what was checked."""
    if len(members) > 1:
        raise ConfigError(f"--format hf holds one model. Name one of these {len(members)} runs.")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ConfigError(f"cannot export to {path}, which is there already. Name a new folder.")
    check_folder_of(path)
    member, path = _in_full_precision(members[0]), path.absolute()
    spec = member.family.export(member.config)
    spec = spec.raw() if raw else spec
    with speaking(0), _devices_kept([member]), borrowed_generators(), writing(path):
        (data,) = spec.trials(example, _COUNTS[:1], np.random.default_rng(0))
        with scratch_folder(path.with_name(f".partial-{path.name}")) as scratch:
            with member.ready(data, labelled=False) as (setup, samples):
                spec.save_pretrained(setup.model, scratch)
                outputs = spec.pretrained_outputs(scratch, samples)
            pairs = spec.pairs(outputs, functools.partial(member.predict, data))
            gaps = {name: difference(name, [pair]) for name, pair in pairs.items()}
            for file in scratch.iterdir():
                sync(file)
            scratch.replace(path)
    if thresholded([setup.task]):
        log.warning("transformers knows no thresholds. Apply the `threshold` of its config.json.")
    log.info("Wrote %s. Under transformers it is within %.2g of predict.", path, max(gaps.values()))
    return {
        "check": {"data": "made-up" if example is None else "given", "largest_differences": gaps}
    }


def contract_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def _check_path(path: Path) -> None:
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise ConfigError(f"cannot export to {path}: name a file such as model.onnx")
    check_folder_of(path)


def _in_full_precision(member: "TrainedModel") -> "TrainedModel":
    """A GPU's TF32 and bf16 would blur the comparison. Each made-up trial is to be one batch."""
    settings = {"device": "cpu", "precision": "fp32", "eval_batch_size": LARGEST_BATCH}
    return replace(member, config=member.config.model_copy(update=settings | {"workers": 0}))


@contextmanager
def _devices_kept(members: "Sequence[TrainedModel]") -> Iterator[None]:
    with ExitStack() as stack:
        for model in (member.model for member in members):
            if (weight := next(model.parameters(), None)) is not None:
                stack.callback(model.to, weight.device)
        yield


def _held_out_errors(members: "Sequence[TrainedModel]", predictor: Any) -> dict[str, Errors]:
    if not all(member.has_chosen_weights for member in members):
        return {}
    runs = [Run.read("", member.folder) for member in members if member.folder]
    try:
        finished = [run for run in runs if run and run.is_finished]
        return held_out_errors(finished, getattr(predictor, "valid", None))
    except ConfigError:
        return {}


def _trials(
    first: "TrainedModel", predictor: Any, spec: ExportSpec, sources: list[Any], is_made_up: bool
) -> Iterator[Trial]:
    for data in sources:
        predict = functools.cache(functools.partial(predictor.predict, data))
        with _doubting(is_made_up=is_made_up):
            with first.ready(data, labelled=False) as (_, samples):
                inputs = spec.inputs(data, samples)
            predict(spec.output)  # now, so that a fault of the data is not taken for the export's
        yield Trial(data, inputs, predict)


@contextmanager
def _doubting(*, is_made_up: bool) -> Iterator[None]:
    try:
        with hushed("stoker") if is_made_up else nullcontext():
            yield
    except Exception as error:
        if not is_made_up or isinstance(error, ConfigError):
            raise
        raise ConfigError(
            f"predict fails on made-up inputs shaped like the training data: {error}\n"
            "Give a few real inputs as the example: --example FILE, or example=…"
        ) from error


def _traced(
    members: "Sequence[TrainedModel]", specs: Sequence[ExportSpec], trial: Trial
) -> tuple[Any, OutputForm | None]:
    parts = []
    for member, spec in zip(members, specs, strict=True):
        with member.ready(trial.data, labelled=False) as (setup, samples):
            if isinstance(setup.task, Supervised) and not setup.output.is_settled:
                setup.infer(samples)(spec.output)  # which settles it
        parts.append((spec, setup.model, setup.task))
    with members[0].code.active(), at(members[0].position):
        return trace(parts, trial.inputs), thresholded(task for _, _, task in parts)


def _threshold(form: OutputForm | None) -> dict[str, Any]:
    return {"threshold": form.decision.threshold} if form and form.decision else {}


def _contract(members: "Sequence[TrainedModel]", spec: ExportSpec, model: Any) -> dict[str, Any]:
    own = spec.contract()
    sides = {
        side: {
            value.name: _form(value) | own.get(side, {}).get(value.name, {})
            for value in getattr(model.graph, side)
        }
        for side in ("inputs", "outputs")
    }
    head = {"format": FORMAT, "stoker": stoker.__version__}
    head |= {"task": family_name(members[0].config.task)}
    head |= {"runs": ["/".join(m.folder.path.parts[-3:]) for m in members if m.folder]}
    return head | sides | {key: value for key, value in own.items() if key not in sides}


def _form(value: onnx_ir.Value) -> dict[str, Any]:
    assert value.dtype is not None and value.shape is not None
    shape = [side if isinstance(side, int) else side.value for side in value.shape]
    return {"dtype": value.dtype.numpy().name, "shape": shape}


def _tell(path: Path, contract: dict[str, Any]) -> None:
    found = contract["check"]
    log.info("Wrote %s and %s", path, contract_path(path))
    for side in ("inputs", "outputs"):
        for name, form in contract[side].items():
            shape = ", ".join(map(str, form["shape"]))
            log.info("  %-7s %s: %s (%s)", side[:-1], name, form["dtype"], shape)
    log.info(
        "It agrees with predict under onnxruntime, on %d %s samples in batches of %s. "
        "Largest difference: %s.",
        found["samples"],
        found["data"],
        ", ".join(map(str, found["batch_sizes"])),
        ", ".join(f"{name} {gap:.2g}" for name, gap in found["largest_differences"].items()),
    )
    if reader := contract.get("reader"):
        log.info(
            "%s predicts from raw data without Stoker, and agrees too.", path.with_name(reader)
        )
