import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat
from stopping import stops_anywhere, training
from support import ROOT, assert_not_rounded, cli, record, weights_bytes

import stoker

OWN_MODEL = """
from torch import nn

class Flat(nn.Sequential):
    def __init__(self, adjacency, num_inputs, in_channels, num_frames, num_bodies, num_classes):
        width = num_inputs * in_channels * num_frames * adjacency.shape[1] * num_bodies
        super().__init__(nn.Flatten(), nn.Dropout(0.1), nn.Linear(width, num_classes))
"""


@pytest.fixture
def flat():
    Path("flat.py").write_text(OWN_MODEL)
    return "flat.py:Flat"


def test_from_training_to_the_report(config, clip):
    data = {"test": {"where": {"subject": 4}}, "labels": {1: "nod", 2: "wave", 3: "kick"}}
    (run,) = stoker.train(config(data | {"valid": None}, epochs=40), verbose=0)
    assert run.metrics["test"]["accuracy"] == 1
    confusion = pd.read_csv(run.directory / "predictions/test-confusion.csv", index_col=0)
    assert confusion.to_dict()["wave"] == {"nod": 0, "wave": 2, "kick": 0}
    scored = json.loads(cli("evaluate", run.directory, "--json").stdout)["metrics"]
    assert scored == pytest.approx(run.metrics["test"])
    assert (
        json.loads(cli("evaluate", run.directory, "clips", "--json").stdout)["metrics"]["f1"] == 1
    )

    assert cli("extract", run.directory, "-o", "inside.npz").exit_code == 0
    inside = np.load("inside.npz")
    assert (inside["embeddings"].shape, inside["activation"].shape) == ((6, 128), (6, 8, 5, 1))
    assert inside["keys"][0] == "a1_s4_t18.npy"

    drawings = sorted(run.directory.glob("predictions/test-*.svg"))
    circles = ElementTree.parse(drawings[0]).findall("{*}circle")
    assert len(drawings) == 6 and len(circles) == 6 * 5
    assert len({circle.get("fill") for circle in circles}) > 2
    assert cli("report", "-o", "page.html").exit_code == 0
    page = Path("page.html").read_text()
    assert page.count("data:image/svg+xml") == 6 and "Confusion matrix" in page

    shutil.rmtree("clips")
    Path("new").mkdir()
    for number, name in enumerate(["take2", "take10", "take11"], 100):
        np.save(f"new/{name}.npy", clip(number))
    np.save("new/take3.npy", np.zeros((4, 5, 3)))
    Path("new/notes.txt").write_text("from Tuesday")
    done = cli("predict", run.directory, "new", "-o", "said.csv")
    assert "with no skeleton, such as 'take3.npy'" in done.stderr
    said = pd.read_csv("said.csv")
    assert said["path"].tolist() == ["take2.npy", "take10.npy", "take11.npy"]
    assert said["prediction"].tolist() == ["wave", "kick", "nod"]
    model = stoker.load(run.directory)
    chances = said.filter(like="probability").to_numpy()
    for given, places in [
        ([clip(100), clip(101)], [0, 1]),
        (clip(102), [2]),
        (np.stack([clip(100)] * 2), [0, 0]),
        ("new/take10.npy", [1]),
    ]:
        np.testing.assert_allclose(
            model.predict(given, "probabilities"), chances[places], atol=1e-5
        )
    with pytest.raises(stoker.DataError, match="clip 1 has no skeleton"):
        model.predict([clip(0), np.zeros((4, 5, 3))])


def test_two_bodies_are_extracted_and_exported_by_sample(direct, clip):
    runtime = pytest.importorskip("onnxruntime")
    Path("ntu").mkdir()
    clips = [np.stack([clip(n, 25)[:4], clip(n + 1, 25)[:4] / 2], 1) for n in range(12)]
    for number, each in enumerate(clips):
        name = f"ntu/S001C00{number // 6 + 1}P001R001A{number % 6 + 1:03d}.skeleton"
        Path(name).write_text(direct.skeleton_text(each))
    overrides = {"data.train": "ntu", "data.frames": 4, "model.attention": False, "epochs": 1}
    overrides |= {"schedule.warmup": None, "batch_size": 3, "optimizer.lr": 0.01}
    (run,) = stoker.train(ROOT / "examples/skeleton/ntu_xview.yaml", overrides, verbose=0)
    assert "top5" in run.metrics["test"]
    model = stoker.load(run.directory)
    layer = model.extract(clips[:5], "trunk.block4")
    assert layer.shape == (5, 2, 128, 1, 25)
    embeddings = model.extract(clips[:5])["embeddings"]
    np.testing.assert_allclose(layer.mean((1, 3, 4)), embeddings, rtol=1e-4, atol=1e-5)

    assert cli("export", run.directory, "-o", "model.onnx").exit_code == 0
    (chances,) = runtime.InferenceSession("model.onnx").run(["probabilities"], {"clips": clips[:5]})
    np.testing.assert_allclose(chances, model.predict(clips[:5], "probabilities"), atol=1e-4)


def test_a_run_stops_anywhere(config):
    stops_anywhere(training(config({"valid": 0.3}, epochs=2, batch_size=9)), save_every=2)


def test_folds_hold_out_one_subject_each(config, flat):
    runs = stoker.train(config(model=flat, folds={"column": "subject"}), verbose=0)
    held = [pd.read_csv(run.directory / "predictions/test.csv")["path"] for run in runs]
    assert [set(paths.str[4]) for paths in held] == [{"1"}, {"2"}, {"3"}, {"4"}]
    assert len(stoker.load(runs[0].directory.parent).predict("clips")) == 24


def test_settings_that_differ_in_their_inputs_are_compared_on_the_same_clips(config, flat):
    stoker.train(config({"test": 0.25}, model=flat, sweep={"data.frames": [4, 8]}), verbose=0)
    done = cli("compare")
    assert done.exit_code == 0 and "frames=4" in done.stdout and "test set" not in done.stdout


def test_augmentation_changes_training_and_an_edit_starts_a_new_run(config, flat, clip):
    (plain,) = stoker.train(config({"augment": "none"}, model=flat), verbose=0)
    (first,) = stoker.train(config(model=flat), verbose=0)
    assert weights_bytes(plain.directory) != weights_bytes(first.directory)
    Path("clips/README.md").write_text("not data")
    assert stoker.train("moves.yaml", verbose=0)[0].directory == first.directory
    np.save("clips/a1_s1_t0.npy", clip(99))
    assert stoker.train("moves.yaml", verbose=0)[0].directory != first.directory


def test_arrays_from_python(clip, section, flat):
    train = {"clips": [clip(n) for n in range(12)], "labels": np.arange(12) % 3}
    data = {"train": train | {"who": np.arange(12) // 3}, "test": {"where": {"who": 0}}}
    whole = {"task": "skeleton", "data": data | {"layout": section["layout"]}, "model": flat}
    (run,) = stoker.train(whole | {"epochs": 2}, verbose=0)
    scores = stoker.load(run.directory).evaluate((train["clips"][:3], train["labels"][:3]))
    assert scores == pytest.approx(run.metrics["test"])


def test_init_finds_all_but_the_layout(clip):
    Path("utd").mkdir()
    for number in range(16):
        name = f"utd/a{number % 2 + 1}_s{number // 4 + 1}_t{number}_skeleton.mat"
        savemat(name, {"d_skel": clip(number, 20).transpose(1, 2, 0)})
    assert cli("init", "skeleton", "utd").exit_code == 0
    refused = cli("check", "utd.yaml")
    assert refused.exit_code == 2 and "data.layout: say how" in refused.stderr
    done = cli("train", "utd.yaml", "data.layout=utd20", "data.frames=4", "epochs=1", "--json")
    (run,) = json.loads(done.stdout)["runs"]
    assert record(run["directory"])["samples"] == {"train": 8, "valid": 4, "test": 4}


@pytest.mark.parametrize("name", ["ntu", "ntu_xview", "utd_mhad"])
def test_the_examples_are_valid(name):
    assert cli("check", ROOT / f"examples/skeleton/{name}.yaml", "data.train=.").exit_code == 0


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"layout": "ntu"}, "ntu25"),
        ({"layout": [[1, 2], [2, 4]]}, "no edge has the joint 3"),
        ({"layout": {"edges": [[1, 2]], "centre": 7}}, "no edge has the joint 7"),
        ({"pattern": "a{action}.npy"}, "expected {label}"),
        ({"pattern": "a{label.npy"}, "data.pattern"),
        ({"axes": ["frame", "joint"]}, "expected frame, joint and xyz"),
        ({"inputs": ["bone", "bone"]}, "each once"),
        ({"normalise": "view"}, "spine: [a, b]"),
        ({"protocol": "xsub", "test": 0.2}, "a protocol decides the test data"),
        ({"augment": "heavy"}, "unknown preset"),
    ],
)
def test_check_finds_mistakes(config, data, message):
    done = cli("check", config(data))
    assert done.exit_code == 2 and message in done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    "precision",
    [
        pytest.param("fp32", marks=pytest.mark.emulated(skip="slow, and bf16 runs the same code")),
        "bf16",
    ],
)
def test_a_run_on_a_gpu_stops_anywhere_and_predicts_on_a_cpu(config, precision):
    data = {"valid": 0.3, "inputs": ["joint", "velocity", "bone"]}
    path = config(data, epochs=3, batch_size=9, device="cuda", precision=precision)
    (run,) = stops_anywhere(training(path))
    there, here = (
        stoker.load(run.directory, {"device": device}).predict("clips", "probabilities")
        for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(there, here, atol=0.03)
    assert_not_rounded(stoker.load(run.directory, {"device": "cuda"}).predict("clips", "raw"))
