"""Runs an exported file under onnxruntime, and sets its outputs beside those of `predict`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from stoker.errors import StokerError
from stoker.tasks.export import Comparisons, NamedArrays, Predict

LARGEST_BATCH = 16
_BATCH_SIZES = (LARGEST_BATCH, 1)
_OF_SPREAD, _OF_SIZE = 1e-3, 1e-5  # the error allowed, as shares of the values' range and size


@dataclass(frozen=True)
class Trial:
    data: Any
    inputs: NamedArrays
    predict: Callable[..., Any]  # a `Predict`, which also takes `interval`

    def __len__(self) -> int:
        return max(map(len, self.inputs.values()))


def check(
    path: Path,
    pairs: Callable[[NamedArrays, Predict], Comparisons],
    trials: Sequence[Trial],
    threads: int,
) -> dict[str, Any]:
    """What was compared and how near it came, as JSON. It raises if that is not near enough."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    with _running("load the exported model"):
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    sizes: set[int] = set()
    compared: dict[str, list[tuple[Any, Any]]] = {}
    for trial in trials:
        for size in _BATCH_SIZES:
            results = []
            for start in range(0, len(trial), size):
                # A lone sample is doubled, so that even one is tried in batches of two sizes.
                sizes.add(count := min(size, max(len(trial) - start, 2)))
                rows = np.arange(start, start + count)
                batch = {name: array[rows % len(array)] for name, array in trial.inputs.items()}
                with _running(f"run the exported model on a batch of {count}"):
                    results.append(session.run(names, batch))
                    if any(np.shape(part)[:1] != (count,) for part in results[-1]):
                        raise ValueError("its outputs do not have a row for each sample")
            joined = (np.concatenate(parts)[: len(trial)] for parts in zip(*results, strict=True))
            outputs = dict(zip(names, joined, strict=True))
            for name, pair in pairs(outputs, trial.predict).items():
                compared.setdefault(name, []).append(pair)
    return {
        "onnxruntime": onnxruntime.__version__,
        "samples": sum(map(len, trials)),
        "batch_sizes": sorted(sizes),
        "largest_differences": {name: difference(name, each) for name, each in compared.items()},
    }


def difference(name: str, pairs: Sequence[tuple[Any, Any]]) -> float:
    for mine, theirs in pairs:
        if np.shape(mine) != np.shape(theirs):
            shape = np.shape(theirs) if hasattr(theirs, "shape") else "none that is fixed"
            raise _wrong(f"`{name}` has the shape {np.shape(mine)}, where predict has {shape}")
    is_whole = np.asarray(pairs[0][0]).dtype.kind in "biu"
    found, expected = (
        np.concatenate([np.ravel(each) for each in side]).astype(np.float64)
        for side in zip(*pairs, strict=True)
    )
    if not (finite := expected[np.isfinite(expected)]).size:
        raise StokerError(
            f"the export cannot be checked, as predict gives no finite `{name}`, so nothing is "
            "written. Give a few real inputs as the example: --example FILE, or example=…"
        )
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    worst = float(np.abs(found[~same] - expected[~same]).max(initial=0))
    allowed = 0 if is_whole else _OF_SPREAD * np.ptp(finite) + _OF_SIZE * np.abs(finite).max()
    if not worst <= allowed:
        raise _wrong(f"`{name}` is off by up to {worst:.3g}, where {allowed:.3g} is allowed")
    return worst


def _wrong(how: str) -> StokerError:
    return StokerError(
        f"the exported model does not give what predict does: {how}. Nothing is written. Does the "
        "model draw random numbers in eval mode, keep state, or mix the samples of a batch?"
    )


@contextmanager
def _running(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors have no common class
        raise StokerError(
            f"onnxruntime cannot {what}, so nothing is written: {' '.join(str(error).split())}"
        ) from error
