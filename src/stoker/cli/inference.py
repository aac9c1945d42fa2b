"""`stoker evaluate`, `predict`, `extract` and `export`."""

import functools
import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stoker.cli.shared import Shared, collector_paused, command, show, trust_option
from stoker.terminal import printable

if TYPE_CHECKING:
    from stoker.inference.ensemble import Ensemble
    from stoker.inference.trained import TrainedModel
    from stoker.tasks.registry import Option


class _Input(click.Path):
    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        """A word such as `sales.xlsx:2024` or `text=queries.npy` is for the task to look up."""
        return Path(value) if {*str(value)} & {*":="} else super().convert(value, param, ctx)


_INPUT = _Input(exists=True, path_type=Path)
_SPLIT = click.option("--split", metavar="train|valid|test", help="[default: test, or else valid]")
_LOADING = {"best", "ensemble", "checkpoint", "trust_code", "device", "threshold"}

log = logging.getLogger(__name__)


def _weights_options(function: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(function)
    def started(*arguments: Any, **options: Any) -> None:
        with collector_paused():
            import_module("stoker.inference.load")
        function(*arguments, **options)

    decorated: Callable[..., None] = trust_option(started)
    for option in (
        click.option(
            "--threshold", metavar="RULE", help="In place of the run's: 0.3, f1, '{recall: 0.9}'."
        ),
        click.option("--ensemble", is_flag=True, help="A group's best blend of trials."),
        click.option("--best", is_flag=True, help="A group's best setting, on validation."),
        click.option(
            "--checkpoint", default="best", metavar="best|last|STEP", help="Which weights."
        ),
    ):
        decorated = option(decorated)
    return decorated


def _run_options(function: Callable[..., None]) -> Callable[..., None]:
    device = click.option("--device", default="auto", help="auto, cpu, cuda or mps.")
    return _weights_options(device(function))


class _WithFamilyOptions(click.Command):
    """Installed families are slow to find, so theirs are added only for an unknown word."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        known = {name for each in self.get_params(ctx) for name in each.opts}
        if any(word.startswith("--") and word.partition("=")[0] not in known for word in args):
            from stoker.tasks.catalog import all_options

            self._add(all_options())
        return super().parse_args(ctx, args)

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        from stoker.tasks.registry import built_in_options

        self._add(built_in_options())
        return super().get_params(ctx)

    def _add(self, options: "Mapping[str, tuple[str, Option]]") -> None:
        names = [each.name for each in self.params]
        new = [_option(name, *each) for name, each in options.items() if name not in names]
        place = names.index("checkpoint")
        self.params[place:place] = new


def _option(name: str, family: str, option: "Option") -> click.Option:
    ends: Any = option.least, option.most
    types = {
        "text": (click.STRING, None),
        "int": (click.IntRange(*ends), None),
        "float": (click.FloatRange(*ends), None),
        "input": (_INPUT, "INPUT"),
        "folder": (click.Path(file_okay=False, path_type=Path), "FOLDER"),
    }
    kind, metavar = types[option.type]
    return click.Option(
        [f"--{name.replace('_', '-')}"],
        type=kind,
        metavar=option.metavar or metavar,
        help=f"{family.title()}: {option.help}",
    )


def _with_family_options(plain: click.Command) -> click.Command:
    return _WithFamilyOptions(
        plain.name, params=plain.params, callback=plain.callback, help=plain.help
    )


def _using(
    shared: Shared,
    run: str,
    options: dict[str, Any],
    use: "Callable[[TrainedModel | Ensemble], Any]",
) -> Any:
    from stoker.inference.load import load

    given = {key: options.pop(key) for key in ("device", "threshold")}
    overrides = [f"{key}={value}" for key, value in given.items() if value is not None]
    with redirect_stdout(sys.stderr):  # what the user's code prints is not part of the result
        return use(load(run, overrides, runs=shared.runs, **options))


@command
@click.argument("run")
@click.argument("data", required=False, type=_INPUT)
@_SPLIT
@_run_options
def evaluate(
    shared: Shared, run: str, data: Path | None, split: str | None, **options: Any
) -> None:
    """Score one of a run's splits, or new labelled DATA.

    For an experiment or an ensemble it scores the averaged predictions, by the built-in metrics.
    The loss and your own metrics need one run.
    """
    from stoker.runs.folder import as_json

    metrics, counts = _using(
        shared, run, options, lambda model: model.evaluate_with_counts(data, split=split)
    )
    shared.emit({"metrics": as_json(metrics)} | counts)
    rows = [] if shared.as_json else [(printable(name), metrics[name]) for name in metrics]
    width = max((len(name) for name, _ in rows), default=0)
    for name, value in rows:
        show(f"{name:<{width}}  {value:.6g}")


@_with_family_options
@command
@click.argument("run")
@click.argument("source", metavar="INPUT", type=_INPUT)
@click.option("-o", "--output", type=Path, metavar="FILE", help="[default: CSV on stdout]")
@click.option(
    "--interval", type=float, metavar="SHARE", help="Regression: add bounds that hold, say, 0.9."
)
@_run_options
def predict(
    shared: Shared,
    run: str,
    source: Path,
    output: Path | None,
    interval: float | None,
    **options: Any,
) -> None:
    """Predict from a raw file or folder, in its order.

    RUN may be an experiment's folder, whose finished seeds and folds are then averaged.
    """
    from stoker.cli import outputs

    own = {name: options.pop(name) for name in options.keys() - _LOADING}
    outputs.check_target(output, source, *(each for each in own.values() if isinstance(each, Path)))
    predictions = _using(
        shared, run, options, lambda model: model.predict(source, interval=interval, **own)
    )
    if output is not None:
        outputs.save(predictions, "prediction", output)
        log.info("Wrote %s", output)
        shared.emit({"output": str(output)})
    elif shared.as_json:
        shared.emit({"predictions": outputs.records(predictions, "prediction")})
    else:
        outputs.print_table(predictions, "prediction")


@command
@click.argument("run")
@click.argument("source", metavar="[INPUT]", required=False, type=_INPUT)
@click.option("-o", "--output", type=Path, required=True, metavar="FILE", help="Such as a .npz.")
@click.option("--layer", help="A module's name, as in model.txt. [default: the embeddings]")
@_SPLIT
@_run_options
def extract(
    shared: Shared,
    run: str,
    source: Path | None,
    output: Path,
    layer: str | None,
    split: str | None,
    **options: Any,
) -> None:
    """Save embeddings, or a layer's output, for INPUT or a split.

    The embeddings are what the model's extract_features gives, or else the input of its last layer.
    A model whose layers see several rows for each sample may define by_sample(output, samples) to
    regroup them.
    """
    from stoker.cli import outputs

    outputs.check_target(output, source)
    values, keys = _using(
        shared, run, options, lambda model: model.extract_with_keys(source, layer, split=split)
    )
    outputs.save(values, "embeddings", output, keys)
    log.info("Wrote %s", output)
    shared.emit({"output": str(output)})


@command
@click.argument("run")
@click.option(
    "-o", "--output", type=Path, required=True, metavar="FILE", help="Such as model.onnx."
)
@click.option(
    "--example",
    type=_INPUT,
    metavar="INPUT",
    help="A few real inputs to check with. [default: made-up ones]",
)
@click.option("--raw", is_flag=True, help="Your own task: export the model without its predict.")
@click.option(
    "--format",
    type=click.Choice(["onnx", "hf"]),
    default="onnx",
    help="Text: hf writes a folder for transformers.",
)
@_weights_options
def export(
    shared: Shared,
    run: str,
    output: Path,
    example: Path | None,
    raw: bool,
    format: str,
    **options: Any,
) -> None:
    """Write an ONNX model, checked against predict.

    FILE.json, beside it, says how raw data becomes its inputs. RUN may be an experiment's folder,
    whose finished seeds and folds are then averaged inside the one model.

    The file uses opset 18, with the weights in FILE.data if they pass 1.5 GB. The check runs in
    fp32 on the CPU, and lets an amount differ by 0.1% of the outputs' range. An axis whose length
    differs between the samples may have any length, though not for an LSTM or a GRU on torch 2.10.
    """
    options["device"] = "cpu"
    contract = _using(
        shared, run, options, lambda model: model.export(output, example, raw=raw, format=format)
    )
    shared.emit({"output": str(output), "contract": contract})
