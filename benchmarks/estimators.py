"""Stoker's estimators against scikit-learn's MLP and skorch: python -m benchmarks.estimators"""

import time
import warnings

import numpy as np
import skorch
import torch
from sklearn import datasets
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import ShuffleSplit, cross_validate
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from stoker.sklearn import Classifier, Regressor

WIDTH, BATCH, RATE = 100, 200, 1e-3


def contenders(features, epochs):
    """The same network, optimiser and number of updates."""
    network = nn.Sequential(nn.Linear(features, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))
    adam = {"type": "adam", "lr": RATE}
    alike = {"batch_size": BATCH}
    return {
        "stoker": Regressor(network, optimizer=adam, epochs=epochs, **alike),
        "scikit-learn": MLPRegressor(
            hidden_layer_sizes=[WIDTH], max_iter=epochs, n_iter_no_change=epochs, **alike
        ),
        "skorch": skorch.NeuralNetRegressor(
            network,
            optimizer=torch.optim.Adam,
            lr=RATE,
            max_epochs=epochs,
            train_split=None,
            iterator_train__shuffle=True,
            verbose=0,
            **alike,
        ),
    }


def milliseconds(function, *arguments):
    times = []
    for _ in range(4):
        start = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - start)
    return 1000 * np.median(times[1:])


def equal_work():
    for rows, epochs in ((200, 1), (1000, 100), (20_000, 10)):
        X, y = (part.astype(np.float32) for part in datasets.make_friedman1(rows, random_state=0))
        for name, estimator in contenders(X.shape[1], epochs).items():
            fit = milliseconds(estimator.fit, X, y[:, None])
            one, every = (milliseconds(estimator.predict, part) for part in (X[:1], X))
            print(
                f"{rows:>6,} rows, {epochs:>3} epochs  {name:<12}  fit {fit:7.1f} ms  "
                f"predict one {one:4.2f} ms, all {every:5.1f} ms"
            )


def defaults():
    """scikit-learn's MLP is given the scaling that Stoker's does itself."""
    scaled = make_pipeline(StandardScaler(), MLPRegressor(random_state=0))
    regressors = Regressor("mlp"), TransformedTargetRegressor(scaled, transformer=StandardScaler())
    classifiers = Classifier("mlp"), make_pipeline(StandardScaler(), MLPClassifier(random_state=0))
    problems = {
        "diabetes": (datasets.load_diabetes(return_X_y=True), regressors),
        "friedman1": (datasets.make_friedman1(5000, noise=1, random_state=0), regressors),
        "breast cancer": (datasets.load_breast_cancer(return_X_y=True), classifiers),
        "digits": (datasets.load_digits(return_X_y=True), classifiers),
        "wine": (datasets.load_wine(return_X_y=True), classifiers),
    }
    splits = ShuffleSplit(5, test_size=0.25, random_state=1)
    for problem, (data, estimators) in problems.items():
        for name, estimator in zip(("stoker", "scikit-learn"), estimators, strict=True):
            found = cross_validate(estimator, *data, cv=splits)
            score, seconds = found["test_score"].mean(), np.median(found["fit_time"])
            print(f"{problem:<14} {name:<12}  score {score:.3f}  fit {seconds:.2f} s")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    equal_work()
    defaults()
