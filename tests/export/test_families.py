import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from support import ROOT, cli

import stoker

FLAT = """
from torch import nn

def flat(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 6 * 8 * 20, num_classes))
"""


@pytest.mark.parametrize(
    ("model", "normalise"),
    [("own.py:flat", "view"), pytest.param("efficientgcn", "origin", marks=pytest.mark.slow)],
)
def test_the_example_reader_gives_a_skeleton_models_probabilities(reader, model, normalise):
    random = np.random.default_rng(0)
    Path("clips").mkdir()
    Path("own.py").write_text(FLAT)
    for n in range(12):
        clip = random.normal(0, 0.05, (3, 20, 6 + 2 * n)).cumsum(2) + random.normal(size=(3, 20, 1))
        clip[..., 2] = 0  # a frame that shows nobody
        np.save(f"clips/a{n % 2}_t{n}.npy", clip)
    data = {"train": "clips", "pattern": "a{label}_t{trial}.npy", "layout": "utd20", "frames": 8}
    data |= {"axes": ["xyz", "joint", "frame"], "valid": 0.25, "normalise": normalise}
    config = {"task": "skeleton", "data": data, "model": model, "steps": 2}
    trained = stoker.load(stoker.train(config | {"optimizer": "adam"}, verbose=0)[0].directory)
    trained.export("model.onnx")
    for path in ("clips/a0_t0.npy", "clips/a1_t11.npy"):
        found, expected = reader("predict_clip")("model.onnx", path), trained.predict(path)
        for name, chance in found.items():
            assert chance == pytest.approx(expected[f"probability_{name}"][0], abs=1e-4)


def test_two_seeds_of_retrieval_rank_by_the_dot_product():
    random = np.random.default_rng(0)
    image = random.normal(50, 10, (40, 6)).astype(np.float32)
    np.savez("pairs.npz", image=image, text=(text := image[:, :4] / 100))
    views = {"image": "pairs.npz:image", "text": "pairs.npz:text"}
    config = {"task": "retrieval", "data": {"train": {"views": views}}, "steps": 2, "seeds": 2}
    run = stoker.train(config, verbose=0)[0].directory
    ensemble = stoker.load(run.parent)
    ensemble.export("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    images, texts = session.run(None, {"image": image, "text": text[:3]})
    expected = ensemble.predict({"text": text[:3]}, gallery={"image": image}, top=1)
    np.testing.assert_allclose((texts @ images.T).max(1), expected["score"], atol=1e-5)


def test_a_run_of_the_first_format():
    shutil.copytree(ROOT / "tests/formats/1/run", "run")
    assert cli("export", "run", "-o", "model.onnx", "--trust-code").exit_code == 0
