import numpy as np
import pandas as pd
from scipy import io

QUICK = {"epochs": 1}


def prepare():
    random = np.random.default_rng(0)
    images, texts, labels = random.random((40, 6)), random.random((40, 4)), np.arange(40) % 2
    arrays = {"I": images, "T": texts, "label": labels}
    io.savemat("features.mat", {f"{k}_{end}": v for k, v in arrays.items() for end in ("tr", "te")})
    np.save("queries.npy", texts[:2])
    return {"images": images, "texts": texts}


def check(names):
    assert pd.read_csv("nearest.csv")["query"].tolist() == [0] * 5 + [1] * 5
    assert len(names["nearest"]) == 120
    assert set(np.load("embeddings.npz")) == {"keys", "image", "text"}
