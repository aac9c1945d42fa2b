from pathlib import Path

import numpy as np
import pandas as pd
from scipy.io import savemat

QUICK = {"epochs": 1, "data.frames": 4}


def prepare():
    random = np.random.default_rng(0)
    for folder in ("clips", "new"):
        Path(folder).mkdir()
        for number in range(16):
            name = f"{folder}/a{number % 2 + 1}_s{number // 4 + 1}_t{number}_skeleton.mat"
            savemat(name, {"d_skel": random.normal(size=(20, 3, 6))})


def check(names):
    assert pd.read_csv("predictions.csv")["prediction"].isin([1, 2]).sum() == 16
    assert np.load("inside.npz")["activation"].shape == (8, 4, 20, 1)
