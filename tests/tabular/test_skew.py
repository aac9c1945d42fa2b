"""Skewed, positive targets, whose true means and medians are known."""

import numpy as np
import pandas as pd
import pytest
from support import record

import stoker

SIGMA = 0.8


def prices(rows, seed=0):
    """Log-normal, so that the mean is 1.38 times the median, `middle`."""
    random = np.random.default_rng(seed)
    x = random.uniform(-1.5, 1.5, rows)
    middle = 100 * np.exp(x)
    return pd.DataFrame({"x": x, "middle": middle, "y": middle * random.lognormal(0, SIGMA, rows)})


def trained(table, target="y", **settings):
    table.to_csv("prices.csv", index=False)
    data = {"train": "prices.csv", "target": target, "features": ["x"], "valid": 0.2}
    model = {"type": "ensemble", "hidden": [8], "members": 2}
    config = {"task": "tabular", "data": data, "model": model, "epochs": 12, "ema": None}
    return stoker.train(config | settings, verbose=0)


@pytest.mark.parametrize(("loss", "factor"), [(None, np.exp(SIGMA**2 / 2)), ("mae", 1)])
def test_predictions_are_the_mean_or_the_median_and_never_negative(loss, factor, device):
    (result,) = trained(prices(4000), loss=loss, device=device)
    model, new = stoker.load(result.directory), prices(2000, 1)
    found = model.predict(new, interval=0.9)
    assert found["prediction"].mean() / new["middle"].mean() == pytest.approx(factor, rel=0.07)
    assert new["y"].between(found["lower"], found["upper"]).mean() == pytest.approx(0.9, abs=0.03)
    far = model.predict({"x": [-1e6, -20, 20, 1e6]}, interval=0.9)
    assert (pd.concat([found, far])["lower"] >= 0).all() and np.isfinite(far["upper"]).all()

    saved = pd.read_csv(result.directory / "predictions/valid.csv")
    errors = saved["y"] - saved["prediction"]
    assert result.metrics["valid"]["mae"] == pytest.approx(errors.abs().mean(), rel=1e-4)
    other = stoker.load(result.directory, {"loss": "mse"}).predict(new)
    np.testing.assert_allclose(other["prediction"], found["prediction"], rtol=1e-5)


def test_stacked_folds_have_their_own_links():
    table = prices(300).assign(z=lambda rows: rows["y"].where(rows.index % 7 > 0) ** 1.5)
    stacked, apart = (
        trained(table, ["y", "z"], folds=2, epochs=3, stack=stack, name=str(stack))
        for stack in (True, False)
    )
    assert record(stacked[0].directory)["output"] == {"link": "log"}
    assert "stack" in record(stacked[0].directory)["auto"]
    for one, other in zip(stacked, apart, strict=True):
        assert one.metrics["test"] == pytest.approx(other.metrics["test"], rel=1e-4)


def test_a_target_that_may_be_negative_has_no_link():
    (result,) = trained(prices(200).assign(y=lambda rows: rows["y"] - 50), epochs=1)
    assert "output" not in record(result.directory)
