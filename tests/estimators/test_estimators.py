import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_iris, make_friedman1, make_multilabel_classification
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import mlp
from torch import nn

import stoker
from stoker.sklearn import Classifier, Regressor

X, Y = make_friedman1(400, noise=0.5, random_state=0)
FLOWERS, SPECIES = load_iris(return_X_y=True)


def inexact(estimator):
    names = (f"check_sample_weight_equivalence_on_{form}_data" for form in ("dense", "sparse"))
    return dict.fromkeys(names, "repeated rows fall into other batches than weighted ones")


@parametrize_with_checks([Regressor(), Classifier()], expected_failed_checks=inexact)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks(
    [Regressor("ensemble", epochs=40), Classifier("ensemble", epochs=40)],
    expected_failed_checks=inexact,
)
def test_scikit_learns_own_checks_on_the_ensemble(estimator, check):
    check(estimator)


def test_the_ensemble_scores_each_row_by_members_that_did_not_train_on_it():
    noise = np.random.default_rng(0).normal(size=100)
    estimator = Regressor("ensemble", model__hidden=[32], epochs=300, eval_every="100%")
    fitted = estimator.fit(X[:100], noise)
    assert fitted.score(X[:100], noise) > 0.7 and fitted.result_.metrics["valid"]["loss"] > 0.8


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1e7, 1e13)])
def test_the_default_is_good_at_any_scale(scale, offset):
    inputs, target = X * 10.0 ** np.arange(-4, 6), Y * scale + offset
    assert Regressor().fit(inputs[:300], target[:300]).score(inputs[300:], target[300:]) > 0.85


def test_predictions_are_shaped_like_the_targets():
    targets = np.stack([Y, 1e6 - 1e3 * Y, np.full(len(Y), 7.0)], 1)
    found = Regressor().fit(X, targets).predict(X)
    assert np.abs((found - targets) / [1, 1e3, 1]).mean(0).max() < 1
    assert Regressor(epochs=1).fit(X, Y[:, None]).predict(X[:1]).shape == (1, 1)
    assert Regressor(epochs=1).fit(X, Y).predict(X[:1]).shape == (1,)


@pytest.mark.parametrize(
    "labels", [["setosa", "other", "third"], [-5, 100, 7], [True, False, False]]
)
def test_labels_come_back_as_they_were_given(labels):
    target = np.array(labels)[SPECIES]
    fitted = Classifier(epochs=30).fit(pd.DataFrame(FLOWERS).add_prefix("x"), pd.Series(target))
    frame = pd.DataFrame(FLOWERS).add_prefix("x")
    assert (fitted.predict(frame) == target).mean() > 0.9
    assert (fitted.classes_[fitted.predict_proba(frame).argmax(1)] == fitted.predict(frame)).all()
    with pytest.raises(ValueError, match="same order"):
        fitted.predict(frame.iloc[:, ::-1])


def test_a_matrix_of_labels():
    inputs, labels = make_multilabel_classification(random_state=0)
    fitted = Classifier().fit(inputs, labels)
    assert (fitted.predict(inputs) == labels).mean() > 0.9
    assert ((fitted.predict_proba(inputs) > 0.5) == fitted.predict(inputs)).all()


def test_your_own_loss_for_a_matrix_of_labels():
    inputs, labels = make_multilabel_classification(random_state=0)
    own = Classifier(loss=lambda out, y: nn.functional.binary_cross_entropy_with_logits(out, y))
    assert (own.fit(inputs, labels).predict(inputs) == labels).mean() > 0.9


@pytest.mark.parametrize(
    ("kind", "target", "loss"),
    [
        (Regressor, np.stack([Y, -Y], 1)[:60], None),
        (Classifier, np.arange(60) % 3, None),
        (Classifier, np.arange(60) % 2, "bce"),
    ],
)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_in_one_batch_a_weight_is_a_repeat(kind, target, loss, form):
    weights, inputs = np.random.default_rng(0).integers(4, size=60), X[:60]
    settings = {"optimizer": {"type": "sgd", "lr": 0.02}, "epochs": 20, "batch_size": 256}
    estimator = kind(loss=loss, standardize=False, **settings)
    if kind is Classifier and loss is None:
        estimator.set_params(loss__label_smoothing=0.1)
    method = "predict_proba" if kind is Classifier else "predict"
    weighted, repeated, plain = (
        getattr(clone(estimator).fit(form(x), *rest), method)(inputs)
        for x, *rest in [
            (inputs, target, weights),
            (inputs.repeat(weights, 0), target.repeat(weights, 0)),
            (inputs, target),
        ]
    )
    np.testing.assert_allclose(weighted, repeated, rtol=1e-3)
    assert not np.allclose(weighted, plain, rtol=1e-3)


def test_a_column_that_varies_only_by_rounding_is_not_blown_up():
    inputs = np.c_[X, np.where(Y > 14, 0.1 + 0.2, 0.3)]
    fitted = Regressor(epochs=2).fit(inputs, Y)
    assert np.abs(fitted.predict(inputs + np.eye(11)[10] / 100) - fitted.predict(inputs)).max() < 1


def test_a_model_with_outputs_to_spare_is_refused():
    with pytest.raises(ValueError, match="5 outputs, for 3 classes"):
        Classifier(mlp(4, 5), epochs=1).fit(FLOWERS, SPECIES)


def test_a_grid_search_in_other_processes_equals_one_in_this():
    grid = {"regressor__optimizer__lr": [1e-6, 1e-2], "regressor__model__hidden": [(4,), [16]]}
    pipeline = make_pipeline(StandardScaler(), Regressor(epochs=5))
    here, there = (GridSearchCV(pipeline, grid, cv=2, n_jobs=n).fit(X, Y) for n in (1, 2))
    scores = here.cv_results_["mean_test_score"]
    np.testing.assert_array_equal(scores, there.cv_results_["mean_test_score"])
    assert len(set(scores)) == 4 and list(there.best_params_.values()) == [[16], 1e-2]
    assert there.best_estimator_[-1].model_[0].out_features == 16
    assert pipeline[-1].optimizer is None


def test_numpys_numbers_serve_as_parameters_and_an_estimator_shows_in_a_notebook():
    settings = {"epochs": np.int64(1), "valid": np.float32(0.25), "random_state": np.uint8(1)}
    settings |= {"optimizer__lr": np.float64(0.1), "model__hidden": [np.int32(3), np.int64(4)]}
    fitted = Classifier(loss__weight="balanced", ema=0.5, **settings).fit(FLOWERS, SPECIES)
    assert fitted.model_[-1].in_features == 4 and "valid" in fitted.result_.metrics
    assert "ema=0.5" in repr(fitted) and "ema" in fitted._repr_html_()


def test_one_hot_columns_may_stay_sparse():
    words = np.random.default_rng(0).integers(40, size=(400, 2))
    pipeline = make_pipeline(
        OneHotEncoder(handle_unknown="ignore"), Classifier(epochs=20, valid=0.2)
    )
    assert cross_val_score(pipeline, words, words[:, 0] % 3, cv=2).min() > 0.9
    dense, thin = (
        Regressor(epochs=2, standardize=False).fit(form(X), Y).predict(form(X))
        for form in (np.asarray, sparse.coo_matrix)
    )
    np.testing.assert_array_equal(dense, thin)


def test_your_own_module_is_copied_and_trained_as_trainer_would():
    settings = {"loss": "mae", "optimizer": {"type": "sgd", "lr": 0.1}, "schedule": "cosine"}
    settings |= {"epochs": 2, "batch_size": 50, "clip_norm": 0.1, "device": "cpu"}
    model, state = mlp(10), torch.get_rng_state()
    fitted = Regressor(model, random_state=3, **settings).fit(X, Y)
    assert torch.equal(model[0].weight, mlp(10)[0].weight)
    assert torch.equal(state, torch.get_rng_state())
    trainer = stoker.Trainer(model, seed=3, verbose=0, **settings)
    trainer.fit((X, Y))
    np.testing.assert_array_equal(fitted.predict(X), trainer.predict(X))


class Convolutional(nn.Sequential):
    def __init__(self, in_channels, out_features, width=2):
        layers = nn.Conv1d(in_channels, width, 2), nn.Flatten(), nn.Linear(width, out_features)
        super().__init__(*layers)


def test_your_own_class_gets_the_datas_sizes_and_its_own_arguments():
    inputs, is_setosa = FLOWERS.reshape(-1, 2, 2), SPECIES == 0
    estimator = Classifier(Convolutional, model__width=5, loss="bce", standardize=True, steps=150)
    fitted = clone(estimator).fit(inputs, is_setosa)
    assert fitted.model_[2].weight.shape == (1, 5) and fitted.result_.steps == 150
    assert fitted.score(inputs, is_setosa) > 0.95
    assert fitted.predict_proba(inputs).shape == (150, 2)


def test_a_pickle_holds_no_data_and_predicts_alike():
    inputs = np.random.default_rng(0).normal(size=(20_000, 10))
    fitted = Regressor(model__hidden=[4], steps=3, ema=0.9, valid=0.1).fit(inputs, inputs[:, 0])
    saved = pickle.dumps(fitted)
    assert len(saved) < 20_000
    np.testing.assert_array_equal(pickle.loads(saved).predict(X), fitted.predict(X))
    assert clone(fitted).get_params() == fitted.get_params()
    with pytest.raises(NotFittedError):
        clone(fitted).predict(X)


def test_the_random_state_decides_the_fit():
    fits = [
        Regressor(steps=1, random_state=s).fit(X, Y).predict(X)[0] for s in (0, 0, 1, None, None)
    ]
    assert fits[0] == fits[1] and len(set(fits)) == 4


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"seed": 3}, "random_state"),
        ({"max_iter": 3}, "called `epochs`"),
        ({"valid": (X, Y)}, "a share"),
        ({"loss": "bce"}, "binary loss does not suit a regression"),
        ({"model__hiden": [3]}, "hidden"),
        ({"optimizer__rate": 0.1}, "rate"),
        ({"early_stopping": "2 epochs"}, "valid"),
        ({"standardize": "yes"}, "auto, True or False"),
    ],
)
def test_a_mistaken_parameter_is_named(given, message):
    with pytest.raises(ValueError, match=message):
        Regressor(**given).fit(X, Y)


def test_the_extra_is_named():
    code = "import sys; sys.modules['sklearn'] = None; import stoker; stoker.sklearn"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "extra `sklearn`" in done.stderr


@pytest.mark.gpu
@pytest.mark.emulated(waits="sparse rows are looked up on the host, many batches at a time")
def test_on_the_gpu():
    fitted = Classifier(device="cuda").fit(sparse.csr_matrix(FLOWERS), SPECIES)
    assert next(fitted.model_.parameters()).is_cuda and fitted.score(FLOWERS, SPECIES) > 0.9


@pytest.mark.parametrize("weights", [None, np.ones(len(Y))])
def test_binary_metrics_are_about_the_rarer_class(weights):
    labels = np.where(np.quantile(Y, 0.8) < Y, "defect", "fine")
    sure = nn.Linear(X.shape[1], 2)
    sure.load_state_dict({"weight": torch.zeros(2, X.shape[1]), "bias": torch.tensor([0.0, 9.0])})
    model = Classifier(sure, epochs=1, valid=0.25, metrics=["f1"]).fit(X, labels, weights)
    assert set(model.predict(X)) == {"fine"}
    assert model.result_.metrics["valid"]["f1"] == 0


@pytest.mark.parametrize("settings", [{"model__members": 1}, {"input_dtype": "float32"}])
def test_the_ensemble_picks_its_weights_on_held_out_rows(settings):
    settings = {"model": "ensemble"} | settings
    X = np.random.default_rng(0).normal(size=(40, 3))
    fitted = Regressor(epochs=2, **settings).fit(X, X[:, 0])
    assert np.isfinite(fitted.result_.metrics["valid"]["loss"])


def test_a_built_in_model_takes_doubles_as_the_dtype_that_is_named():
    X = np.random.default_rng(0).normal(size=(40, 3))
    named = Regressor(epochs=2, random_state=0, input_dtype="float32").fit(X, X[:, 0])
    plain = Regressor(epochs=2, random_state=0).fit(X, X[:, 0])
    assert named.predict(X) == pytest.approx(plain.predict(X), abs=1e-5)
