"""How large a prediction's error is likely to be, learned from held-out samples. No torch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stoker.metrics.formulas import Floats

Covariates = Iterable[tuple[str, NDArray[Any]]]
"""By name, a number for each sample."""

_KNOTS = (0.002, 0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.998)
_FOLDS = 5
_FEWEST_ROWS, _MOST_ROWS, _MOST_COVARIATES = 50, 6000, 300
_MOST_ROUNDS, _PATIENCE, _RATE = 300, 25, 0.25
_STRETCH = 1.07  # stopping early flattens the curves, which would leave the widest bounds short


@dataclass(frozen=True)
class Curve:
    """Straight between its knots, and level beyond them."""

    name: str
    knots: list[float]
    logs: list[float]


@dataclass(frozen=True)
class ErrorSize:
    """Its logarithm is a sum of curves. It is 1 for a typical sample, and for an unknown name."""

    curves: list[Curve] = field(default_factory=list)

    @classmethod
    def mean(cls, members: Sequence[Self]) -> Self:
        every = (curve for each in members for curve in each.curves)
        return cls([Curve(c.name, c.knots, [x / len(members) for x in c.logs]) for c in every])

    def __call__(self, covariates: Covariates, rows: int) -> Floats:
        logs = np.zeros(rows)
        for name, values in covariates if self.curves else ():
            for curve in self.curves:
                if curve.name == name:
                    logs += np.nan_to_num(np.interp(values, curve.knots, curve.logs))
        return np.exp(logs)


def fit_error_size(covariates: Covariates, errors: Floats) -> tuple[ErrorSize, Floats]:
    """The model, and each sample's size as fitted without that sample. An unknown error is NaN."""
    known = np.flatnonzero(np.isfinite(errors))
    rows = np.random.default_rng(0).permutation(known)[:_MOST_ROWS]
    if len(rows) < _FEWEST_ROWS or not (usual := np.abs(errors[rows]).mean()):
        return ErrorSize(), np.ones(len(errors))
    varied = ((name, each) for name, each in covariates if _varies(each[rows]))
    kept = list(islice(varied, _MOST_COVARIATES))
    knots = [np.unique(np.quantile(each[rows].astype(float), _KNOTS)) for _, each in kept]
    shapes = [_ramps(len(each)) for each in knots]  # each is (ramps, knots)
    blocks = [np.ones((1, len(rows)), np.float32)]
    for (_, values), own, ramps in zip(kept, knots, shapes, strict=True):
        block = np.array([np.interp(values[rows], own, ramp) for ramp in ramps])
        ramps -= (centres := block.mean(1, keepdims=True))
        blocks.append((block - centres).astype(np.float32))
    # Without the floor, a few exact predictions would be given no width at all.
    weights, logs = _boost(np.concatenate(blocks), np.abs(errors[rows]) / usual + 0.02)
    _, *parts = np.split(weights, np.cumsum([len(block) for block in blocks])[:-1])
    size = ErrorSize(
        [
            Curve(name, own.tolist(), (part @ ramps).tolist())
            for (name, _), own, ramps, part in zip(kept, knots, shapes, parts, strict=True)
            if part.any()
        ]
    )
    sizes = size(kept, len(errors))
    sizes[rows] = np.exp(logs)
    return size, sizes


def _varies(values: NDArray[Any]) -> bool:
    """Among enough samples to learn from."""
    return bool(np.isfinite(values).all() and (values != np.median(values * 1.0)).mean() > 0.01)


def _ramps(knots: int) -> Floats:
    """Rises from 0 to 1: over each piece, over each half and over the whole."""
    last, middle = knots - 1, knots // 2
    spans = {*((n, n + 1) for n in range(last)), (0, middle), (middle, last), (0, last)}
    return np.array(
        [((np.arange(knots) - a) / (b - a)).clip(0, 1) for a, b in sorted(spans) if a < b]
    )


def _boost(basis: NDArray[np.float32], sizes: Floats) -> tuple[Floats, Floats]:
    """A weight for each row of `basis` (ramps, samples), and the samples' cross-fitted logarithms.

    Each round moves one weight, to lower the gamma deviance. The folds are fitted side by side with
    the whole, and say when to stop. The first row is the constant, which the logarithms leave out.
    """
    samples, fits = np.arange(len(sizes)), np.arange(_FOLDS + 1)
    folds = samples % _FOLDS
    trains = (folds != fits[:, None]).astype(np.float32)  # (fits, samples)
    norms = trains @ (basis**2).T + 5  # which holds back a ramp that few samples are on
    weights, logs = np.zeros((len(fits), len(basis))), np.zeros(trains.shape)
    # To be used at all, it must do better than chance would.
    lowest, best, since = sizes.sum() - 2, (0 * weights[-1], 0 * sizes), 0
    for _ in range(_MOST_ROUNDS):
        residuals = ((sizes * np.exp(-logs)).clip(max=10) - 1) * trains
        slopes = residuals.astype(np.float32) @ basis.T  # (fits, ramps)
        chosen = (slopes**2 / norms).argmax(1)
        steps = _RATE * (slopes / norms)[fits, chosen]
        weights[fits, chosen] += steps
        logs += steps[:, None] * basis[chosen]
        held = logs[folds, samples]
        if (deviance := (held + sizes * np.exp(-held)).sum()) < lowest:
            lowest, best, since = deviance, (weights[-1].copy(), held - weights[folds, 0]), 0
        elif (since := since + 1) == _PATIENCE:
            break
    return _STRETCH * best[0], _STRETCH * best[1]
