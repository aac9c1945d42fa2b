"""The file beside an exported model that takes raw data to predictions, without Stoker."""

import argparse
import re
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import stoker
from stoker.errors import ConfigError, StokerError
from stoker.inference.bundling import bundle
from stoker.inference.onnx_check import Trial, difference
from stoker.inference.tracing import hushed
from stoker.io.spreadsheets import write_delimited
from stoker.tasks.export import Comparisons, ExportSpec, NamedArrays, Predict, Reader
from stoker.terminal import escaped

_RUN_NAME = "stoker_reader"
_MARK = "# Written by `stoker export`"
_HEAD = '''{mark} ({version}), from Stoker's own source. Export again rather than edit it.
"""Predictions from raw data by the ONNX model beside this file, without Stoker or PyTorch.

    pip install {needs}

    python {module}.py DATA [--interval 0.9] > predictions.csv

    import {module}
    predictions = {module}.load().predict(data)
"""

'''
_TAIL = """

def load(path=Path(__file__).with_name({model!a})):
    return {kind}(path, *{arguments!a})


if __name__ == "__main__":
    command(load)
"""


def reader_path(model: Path) -> Path:
    """Under a name that can be imported. A file of the user's own is never replaced."""
    path = model.with_name(re.sub(r"\W|^(?=\d)", "_", f"{model.stem}_reader") + ".py")
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(_MARK.encode())):
        raise ConfigError(
            f"export would replace {path}, which it did not write. Name another file."
        )
    return path


def write_reader(model: Path, reader: Reader) -> None:
    path, kind = reader_path(model), reader.kind
    needs = " ".join(reader.needs)
    head = _HEAD.format(mark=_MARK, version=stoker.__version__, module=path.stem, needs=needs)
    code = bundle([(kind.__module__, kind.__name__), (__name__, "command"), (__name__, "Path")])
    tail = _TAIL.format(model=model.name, kind=kind.__name__, arguments=reader.arguments)
    path.write_text(head + code + tail, "utf-8")


def check_reader(
    model: Path,
    spec: ExportSpec,
    pairs: Callable[[NamedArrays, Predict], Comparisons],
    trials: Sequence[Trial],
) -> dict[str, float]:
    """Runs the file as it was written, on the raw data. Returns the largest differences."""
    compared: dict[str, list[tuple[Any, Any]]] = {}
    try:
        reader = runpy.run_path(str(reader_path(model)), run_name=_RUN_NAME)["load"]()
        for trial in trials:
            outputs = spec.reader_outputs(reader.predict(trial.data), trial.predict)
            found = pairs(outputs, trial.predict) | (
                _bounds(reader, trial) if reader.errors else {}
            )
            for name, pair in found.items():
                compared.setdefault(name, []).append(pair)
    except Exception as error:
        raise StokerError(f"the exported reader fails, so nothing is written: {error}") from error
    return {name: difference(f"the reader's {name}", each) for name, each in compared.items()}


def _bounds(reader: Any, trial: Trial) -> Comparisons:
    """At a level that even one held-out sample allows."""
    with hushed("stoker"), hushed(_RUN_NAME):
        found, expected = reader.predict(trial.data, 0.5), trial.predict(interval=0.5)
    names = [name for name in expected if name not in trial.predict("prediction")]
    return {name: (found[name].to_numpy(), expected[name].to_numpy()) for name in names}


def command(load: Callable[[], Any]) -> None:
    parser = argparse.ArgumentParser(description="Prints the predictions as CSV.")
    parser.add_argument("data")
    parser.add_argument("--interval", type=float, help="adds bounds that hold this share of rows")
    given = parser.parse_args()
    try:
        reader = load()
        predictions = reader.predict(given.data, given.interval)
    except StokerError as error:
        sys.exit(f"Error: {error}")
    sys.stderr.writelines(f"{escaped(note)}\n" for note in reader.notes)
    with open(sys.stdout.fileno(), "w", encoding="utf-8", closefd=False) as output:
        write_delimited(predictions, output)
