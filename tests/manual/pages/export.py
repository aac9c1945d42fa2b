import numpy as np
from support import houses

import stoker

QUICK = {"epochs": 1, "model": {"type": "mlp", "hidden": [4]}}


def prepare():
    houses().to_csv("houses.csv", index=False)


def check(names):
    prices = names["predictions"]["prediction"]
    expected = stoker.load("houses").predict("houses.csv")["prediction"]
    np.testing.assert_allclose(prices, expected, rtol=1e-5)
