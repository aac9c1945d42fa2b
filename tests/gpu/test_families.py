"""Tables and images on a CUDA device. The other families have such tests beside their fixtures."""

import numpy as np
import pytest
from stopping import Crash, Stopper, assert_same_runs, crash, stops_anywhere, training
from support import assert_not_rounded, record, weights_bytes, write_config

import stoker

pytestmark = pytest.mark.gpu
ENSEMBLE = {"type": "ensemble", "hidden": [8]}
BANDS = {"target": "band", "drop": ["price"]}
BALANCED = {"type": "cross_entropy", "weight": "balanced"}
TIMM = {"type": "timm/test_resnet", "pretrained": False}


def images(model, **settings):
    pixels = np.random.default_rng(0).integers(0, 256, (24, 16, 16, 3), np.uint8)
    np.savez("images.npz", images=pixels, labels=np.arange(24) % 3)
    data = {"train": "images.npz", "valid": 0.25, "augment": "strong"}
    config = {"task": "image", "data": data, "model": model, "device": "cuda"}
    return config | {"epochs": 2, "batch_size": 9} | settings


def assert_predicts_as_a_cpu(result, source, output, tolerance):
    there, here = (
        np.asarray(stoker.load(result.directory, {"device": device}).predict(source, output))
        for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(there, here, atol=tolerance)


@pytest.mark.parametrize("data", [{}, BANDS, {"target": ["price", "age"]}], ids=str)
def test_a_table_stops_anywhere_and_predicts_as_a_cpu(data):
    config = write_config(data=data, model=ENSEMBLE, device="cuda", batch_size=48)
    (result,) = stops_anywhere(training(config))
    assert result.exact
    assert_predicts_as_a_cpu(result, "houses.csv", "raw", 1e-4)


@pytest.mark.parametrize(
    "repeats", [{"seeds": 3}, {"folds": 2, "data": BANDS, "loss": BALANCED}], ids=str
)
def test_a_stack_of_the_default_tabular_model_is_a_graph(repeats, plays):
    config = write_config(model=ENSEMBLE, device="cuda", epochs=8, **repeats)
    graphed = stoker.train(config, runs="graphed", verbose=0)
    assert len(plays) > 3 and record(graphed[0].directory)["auto"]["stack"]
    eager = stoker.train(config, {"compile": False}, runs="eager", verbose=0)
    for one, other in zip(graphed, eager, strict=True):
        assert weights_bytes(one.directory) == weights_bytes(other.directory)
    assert len(stoker.load(graphed[0].directory.parent).predict("houses.csv")) == 120


def test_a_stack_resumes_on_its_graph_to_the_same_bytes():
    job = training(write_config(device="cuda", epochs=8, seeds=2, stack=True, ema=0.9))
    unbroken = job("unbroken", [Stopper])
    with pytest.raises(Crash):
        job("crashed", [lambda: Stopper(11, crash)], checkpoint={"every": "10 steps"})
    assert_same_runs(job("crashed", [Stopper]), unbroken)


def test_images_stop_anywhere_and_predict_as_on_a_cpu():
    (result,) = stops_anywhere(training(images({"type": "resnet", "width": 4})))
    assert result.exact
    assert_predicts_as_a_cpu(result, "images.npz", "probabilities", 1e-3)


@pytest.mark.parametrize("model", [{"type": "cnn", "channels": [4]}, "resnet", TIMM], ids=str)
def test_a_large_image_model_takes_bf16_and_its_outputs_do_not(model, monkeypatch, plays):
    monkeypatch.setattr("stoker.experiment.resolve.SMALL_MODEL", 0)
    (result,) = stoker.train(images(model, epochs=4), verbose=0)
    assert record(result.directory)["auto"]["precision"] == "bf16" and result.exact and plays
    assert_not_rounded(stoker.load(result.directory).predict("images.npz", "raw"))


@pytest.mark.parametrize("model", [ENSEMBLE, {"type": "mlp", "hidden": [8]}], ids=str)
def test_a_table_gets_bf16_only_when_asked_and_its_outputs_never(model, monkeypatch):
    monkeypatch.setattr("stoker.experiment.resolve.SMALL_MODEL", 0)
    config = write_config(model=model, device="cuda")
    assert record(stoker.train(config, verbose=0)[0].directory)["auto"]["precision"] == "fp32"
    (result,) = stoker.train(config, {"precision": "bf16"}, verbose=0)
    assert_not_rounded(stoker.load(result.directory).predict("houses.csv", "raw"))
