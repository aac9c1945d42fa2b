import copy
import pickle

import numpy as np
import pytest


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def scattered(rng):
    """Scores data cut into random batches and dealt to processes, some of which get none."""

    def score(metric, output, target):
        ranks = [copy.deepcopy(metric) for _ in range(5)]
        busy = rng.choice(5, size=3, replace=False)
        cuts = sorted(set(rng.integers(1, len(target), size=rng.integers(1, 9)).tolist()))
        for batch in zip(output.tensor_split(cuts), target.tensor_split(cuts), strict=True):
            ranks[rng.choice(busy)].update(*batch)
        while len(ranks) > 1:
            other = pickle.loads(pickle.dumps(ranks.pop()))
            ranks[rng.integers(len(ranks))].merge(other)
        return ranks[0].compute()

    return score
