import numpy as np
from support import write_config

import stoker


def prepare():
    write_config()


def check(names):
    prices = names["predictions"]["prediction"]
    expected = stoker.load("houses").predict("houses.csv")["prediction"]
    np.testing.assert_allclose(prices, expected, rtol=1e-5)
