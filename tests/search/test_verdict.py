"""The verdict on tuning, in simulated searches whose truth is known."""

import numpy as np
import pytest
from scipy import stats

from stoker.report.tuning import confirmed, cross_fitted

ROWS, TRIALS, FOLDS, EPOCHS = 200, 64, 5, 8


def helped(random, *, gain=0.0, validated=0.1, seed_noise=0.02, epoch_noise=0.0):
    """Each setting has its luck on each row, under any seed. Only `gain` is real."""
    losses = random.normal(size=(TRIALS, ROWS))
    losses[1:] -= gain
    jitter = epoch_noise * random.random(TRIALS)  # some settings' curves are the rougher

    def curve(trial, rows):
        mean = losses[trial, rows].mean() + random.normal(0, seed_noise)
        return mean + random.normal(0, jitter[trial], EPOCHS)

    found = [curve(trial, slice(int(validated * ROWS))).min() for trial in range(1, TRIALS)]
    folds = random.permutation(ROWS).reshape(FOLDS, -1)
    scores = {
        str(trial): cross_fitted([[(x, x) for x in curve(trial, rows).tolist()] for rows in folds])
        for trial in (0, *(1 + np.argsort(found)[:3]))
    }
    return confirmed(scores, "0", "min", on_folds=True).helped


@pytest.mark.parametrize(
    "world",
    [{}, {"seed_noise": 0.5}, {"epoch_noise": 1.0}, {"validated": 0.4}],
    ids=["lucky rows", "lucky seeds", "lucky epochs", "a search over folds"],
)
def test_on_pure_noise_tuning_seldom_seems_to_help(world):
    random = np.random.default_rng(0)
    assert np.mean([helped(random, **world) for _ in range(300)]) <= 0.05


def test_a_real_gain_is_found():
    random = np.random.default_rng(0)
    assert np.mean([helped(random, gain=0.7) for _ in range(100)]) >= 0.8


def test_the_interval_is_the_corrected_t_interval_for_all_finalists():
    scores = {"base": [0.70, 0.72, 0.69, 0.75], "a": [0.80, 0.83, 0.78, 0.85], "b": [0.7] * 4}
    found = confirmed(scores, "base", "max", on_folds=True)
    pairs = np.subtract(scores["a"], scores["base"])
    error = pairs.std(ddof=1) * np.sqrt(1 / 4 + 1 / 3)
    assert [each.name for each in found.finalists] == ["a", "base", "b"] and found.helped
    expected = stats.t.interval(1 - 0.1 / 2, 3, pairs.mean(), error)
    assert found.finalists[0].interval == pytest.approx(expected)


def test_the_default_wins_a_tie_and_a_failure_gives_no_verdict():
    same = confirmed({"a": [1, 2, 3], "base": [1, 2, 3]}, "base", "min", on_folds=True)
    assert (same.winner, same.helped) == ("base", False)
    failed = confirmed({"base": [np.nan], "a": [1, 2, 3]}, "base", "min", on_folds=True)
    assert (failed.winner, failed.helped) == ("a", None)
