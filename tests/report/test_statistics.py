from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from stoker.report.comparison import BETTER, WORSE, judge
from stoker.report.settings import Setting
from stoker.report.statistics import Spread, critical_t, paired_interval, two_sided_p
from stoker.runs.folder import RunFolder
from stoker.runs.listing import Run

TRIALS = 2000


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 9, 30, 255, 1000])
def test_the_t_distribution_is_scipys(freedom):
    for t in (0, 0.3, -1.7, 2.8, 12, 400):
        assert two_sided_p(t, freedom) == pytest.approx(2 * stats.t.sf(abs(t), freedom), abs=1e-12)
    for p in (0.5, 0.05, 0.05 / 7, 0.05 / 1000):
        assert critical_t(p, freedom) == pytest.approx(stats.t.isf(p / 2, freedom), rel=1e-8)


@pytest.mark.parametrize(("count", "comparisons"), [(3, 1), (5, 1), (10, 4)])
def test_the_paired_interval_is_scipys(count, comparisons):
    one, other = np.random.default_rng(count).normal([[0], [1]], size=(2, count))
    expected = stats.ttest_rel(one, other)
    found = paired_interval(list(one - other), comparisons=comparisons)
    bounds = expected.confidence_interval(1 - 0.05 / comparisons)
    assert (found.low, found.high) == pytest.approx(tuple(bounds))
    assert found.p == pytest.approx(min(1, comparisons * expected.pvalue))


@pytest.mark.parametrize("values", [[1.0, 2.0, 4.0], [1e9 + 1, 1e9 + 2, 1e9 + 4], [1e200, 3e200]])
def test_spread(values):
    size = max(values) if max(values) > 1e100 else 1
    spread = Spread.of(values)
    assert spread.mean == pytest.approx(np.mean(values))
    assert spread.std == pytest.approx(np.std(np.divide(values, size), ddof=1) * size)


def as_setting(scores):
    """Of scores (seeds, folds), where one fold stands for none."""
    folder, has_folds = RunFolder(Path()), scores.shape[1] > 1
    runs = [
        Run("", folder, "finished", True, seed, fold if has_folds else None, {}, {"test": {"m": x}})
        for (seed, fold), x in np.ndenumerate(scores)
    ]
    return Setting("", runs)


def verdicts(scores):
    baseline, *others = map(as_setting, scores)
    return [each.verdict for each in judge(others, baseline, "test", "m", "min").values()]


def share_with_a_finding(trials):
    return np.mean([bool({BETTER, WORSE} & set(verdicts(scores))) for scores in trials])


@pytest.mark.parametrize(("seeds", "others"), [(3, 1), (5, 1), (10, 1), (5, 6)])
def test_seeds_seldom_show_a_difference_that_is_not_there(seeds, others):
    random = np.random.default_rng(0)
    luck_of_seed = random.normal(size=(TRIALS, 1, seeds, 1))
    trials = luck_of_seed + random.normal(size=(TRIALS, 1 + others, seeds, 1))
    assert 0.02 <= share_with_a_finding(trials) <= 0.07


def cross_validated(random, settings, seeds, folds, rows=60):
    """Real regressions, each on its own feature. All the features are equally informative."""
    features = random.normal(size=(settings, 1, rows))
    target = 0.4 * features.sum(0) + random.normal(size=rows)
    scores = []
    for held in np.arange(rows) % folds == np.arange(folds)[:, None]:
        weights = random.exponential(size=(settings, seeds, rows)) * ~held  # a seed's luck
        slope = (weights * features * target).sum(-1) / (weights * features**2).sum(-1)
        scores.append(((slope[..., None] * features - target)[..., held] ** 2).mean(-1))
    return np.stack(scores, axis=-1)  # (settings, seeds, folds)


@pytest.mark.parametrize(
    ("seeds", "folds", "others"), [(1, 5, 1), (5, 5, 1), (3, 10, 1), (3, 5, 4)]
)
def test_folds_seldom_show_a_difference_that_is_not_there(seeds, folds, others):
    random = np.random.default_rng(0)
    trials = [cross_validated(random, 1 + others, seeds, folds) for _ in range(TRIALS)]
    assert share_with_a_finding(trials) <= 0.07


def test_the_correction_holds_where_folds_agree_and_the_plain_test_fails():
    random = np.random.default_rng(0)
    luck_of_data = random.normal(size=(TRIALS, 2, 1, 1)) * np.sqrt(1 / 4)
    trials = luck_of_data + random.normal(size=(TRIALS, 2, 1, 5))
    trials = trials + 0.5 * random.normal(size=(TRIALS, 2, 3, 5))
    plain = stats.ttest_rel(*trials.reshape(TRIALS, 2, 15).transpose(1, 2, 0)).pvalue < 0.05
    assert share_with_a_finding(trials) <= 0.07 < 0.25 < plain.mean()


@pytest.mark.parametrize(("seeds", "luck"), [(3, 0.5), (3, 1), (5, 1), (5, 4)])
def test_a_seed_that_is_lucky_in_every_fold_is_no_finding(seeds, luck):
    random = np.random.default_rng(0)
    shared = luck * random.normal(size=(TRIALS, 2, seeds, 1))
    assert share_with_a_finding(shared + random.normal(size=(TRIALS, 2, seeds, 5))) <= 0.07


@pytest.mark.parametrize("folds", [1, 5])
def test_a_real_difference_is_found(folds):
    noise = np.random.default_rng(0).normal(size=(3, 5, folds))
    assert verdicts(noise + np.array([0, -6, 6])[:, None, None]) == [BETTER, WORSE]
