import json
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from stopping import assert_same_run, stops_anywhere, training
from support import cli, record
from torch import nn
from torch.nn import functional as F

import stoker
from stoker.errors import ConfigError, DataError
from stoker.tasks.retrieval.pairs import PairReader


def test_the_defaults_learn(config, train):
    result = train({"task": "retrieval", "data": config["data"]})
    assert result.metrics["test"]["r@1"] > 0.6 and result.metrics["test"]["map"] > 0.6
    nearest = pd.read_csv(Path(result.directory, "predictions/test-nearest.csv"))
    best = nearest[nearest["rank"] == 1]
    assert (best["query"] == best["prediction"]).mean() == pytest.approx(
        result.metrics["test"]["r@1"]
    )


def test_recall_at_any_depth(config, train):
    result = train(config, {"metrics": ["r@1", "r@18", "map"], "monitor": "r@3/text_to_image"})
    scores = result.metrics["test"]
    assert scores["r@1"] < scores["r@3"] < scores["r@5"] < scores["r@18"] == 1


def test_coot_learns_a_planted_correspondence(plant, train):
    settings = {"model.width": 32, "model.heads": 1, "epochs": 6, "batch_size": 16}
    settings |= {"optimizer.lr": 3e-3, "eval_every": "100%"}
    scores = train(plant(train=240, val=20, test=50), settings).metrics["test"]
    assert scores["r@1/video_to_text"] > 0.5 and scores["r@1/text_to_video"] > 0.5  # from 0.02
    assert scores["r@1/clip_to_sentence"] > 0.1  # from 0.006


def test_nothing_depends_on_the_batch_mates(any_config, train):
    result = train(any_config)
    alone, together = (stoker.load(result.directory, {"eval_batch_size": n}) for n in (1, 50))
    torch.testing.assert_close(alone.extract(), together.extract())
    assert alone.evaluate() == pytest.approx(result.metrics["test"], rel=1e-4)


def test_features_on_the_disk_give_the_same_run(config, train, monkeypatch):
    held = train(config)
    for module in ("features", "data"):
        monkeypatch.setattr(f"stoker.tasks.retrieval.{module}.MEMORY_BYTES", 0)
    mapped = train(config, {"name": "mapped"})
    assert_same_run(mapped.directory, held.directory)


def test_it_stops_anywhere(any_config):
    stops_anywhere(training(any_config))


def test_seeds_and_folds_stack_and_predict_together(config, pairs):
    settings = {"seeds": 2, "folds": 2, "data.test": None, "stack": True, "batch_size": 9}
    results = stoker.train(config, settings, verbose=0)
    assert len(record(results[0].directory)["auto"]["stack"]["members"]) == 4
    views = {"text": pairs["text"][:3], "image": pairs["image"]}
    each = [stoker.load(result.directory).predict(views, "raw") for result in results]
    scores = np.mean([found["text"] @ found["image"].T for found in each], axis=0)
    together = stoker.load(Path(results[0].directory).parent)
    found = together.predict(views["text"], gallery=views["image"], top=1)
    assert found["prediction"].tolist() == scores.argmax(1).tolist()
    assert found["score"].to_numpy() == pytest.approx(scores.max(1), abs=1e-5)


def test_folds_share_one_reading_of_the_files(config, monkeypatch):
    readings, read = [], PairReader.pairs
    monkeypatch.setattr(PairReader, "pairs", lambda self: readings.append(1) or read(self))
    settings = {"folds": 3, "data.test": None, "stack": False, "epochs": 1}
    assert len(stoker.train(config, settings, verbose=0)) == 3 and len(readings) == 1


def test_a_run_predicts_and_extracts_from_its_folder_alone(config, pairs, train):
    shutil.move(train(config).directory, "run")
    np.save("queries.npy", pairs["text"][:4])
    own = pd.DataFrame(
        json.loads(cli("predict", "run", "queries.npy", "--json").stdout)["predictions"]
    )
    assert set(own["prediction"]) <= set(stoker.load("run").extract_with_keys()[1])

    Path("pairs.npz").rename("new.npz")
    assert "--gallery" in cli("predict", "run", "queries.npy").stderr
    assert cli("extract", "run", "new.npz", "-o", "all.npz").exit_code == 0
    with np.load("all.npz") as saved:
        assert saved["keys"].tolist() == list(range(60))
        scores = saved["text"][:4] @ saved["image"].T
    words = "queries.npy --gallery new.npz:image --top 3 -o found.csv"
    assert cli("predict", "run", *words.split()).exit_code == 0
    found = pd.read_csv("found.csv")
    assert found["query"].tolist() == np.arange(4).repeat(3).tolist()
    assert found["prediction"].tolist() == (-scores).argsort(1)[:, :3].flatten().tolist()
    assert found["score"].to_numpy() == pytest.approx(-np.sort(-scores)[:, :3].flatten(), abs=1e-5)
    assert set(found["direction"]) == {"text_to_image"}

    model = stoker.load("run")
    assert len(model.predict("new.npz")) == 2 * 60 * 10
    one = model.predict(pairs["text"][2], "raw")["text"]
    assert one == pytest.approx(model.extract({"text": pairs["text"]})["text"][2:3], abs=1e-5)
    Path("new.yaml").write_text("views: {text: 'new.npz:text', image: 'new.npz:image'}")
    scored = model.evaluate("new.npz")
    assert scored == model.evaluate(tuple(pairs.values())) and "map" in scored
    assert model.evaluate("new.yaml")["mean_rank"] == scored["mean_rank"]
    with pytest.raises(DataError, match="6 features, where image had 7"):
        model.predict(np.ones((2, 6)))


def test_new_tables_are_bound_by_name_and_keep_their_ids(config, pairs, train):
    tables = {
        view: pd.DataFrame(pairs[view][:, :5])
        .add_prefix("f")
        .assign(id=[f"{view}{n}" for n in range(60)])
        for view in ("image", "text")
    }
    model = stoker.load(train(config, {"data.train": {"views": tables}}).directory)
    tables["text"].iloc[:2, ::-1].to_csv("queries.csv", index=False)
    with pytest.raises(DataError, match="say which this is, as in image="):
        model.predict("queries.csv")
    found = model.predict("text=queries.csv", gallery=tables["image"])
    pd.testing.assert_frame_equal(
        found, model.predict({"text": tables["text"][:2]}, gallery=tables["image"])
    )
    assert found["query"][10] == "text1" and found["prediction"].str.startswith("image").all()


def test_coot_searches_with_text_alone_and_extracts_every_level(plant, train):
    model = stoker.load(train(plant()).directory)
    found, keys = model.extract_with_keys()
    meta = json.loads(Path("planted/meta_all.json").read_text())
    counts = [len(meta[key]["segments"]) for key in keys]
    assert found["video_part_counts"].tolist() == found["text_part_counts"].tolist() == counts
    assert found["video"].shape == (6, 16) and found["text_parts"].shape == (sum(counts), 8)
    nearest = model.predict("planted/text.h5", top=1).set_index("query")["prediction"]
    assert nearest[keys].tolist() == keys[(found["text"] @ found["video"].T).argmax(1)].tolist()
    assert model.evaluate("planted") == model.evaluate()


def test_a_change_in_any_file_is_a_new_run(plant, train):
    config = plant() | {"epochs": 1}
    assert not train(config).reused and train(config).reused
    with h5py.File("planted/video.h5", "r+") as store:
        store[min(store)][0] += 1
    assert not train(config).reused
    splits = json.loads((file := Path("planted/text_sentence_splits.json")).read_text())
    lengths = splits[min(splits)]
    lengths[:2] = lengths[0] + 1, lengths[1] - 1
    file.write_text(json.dumps(splits))
    assert not train(config).reused


class Own(nn.Module):
    def __init__(self, in_features):
        super().__init__()
        self.image, self.text = (nn.Linear(in_features[view], 4) for view in ("image", "text"))

    def forward(self, view, features):
        if view == "image":
            return self.image(features)
        return self.text(features.padded().sum(1) / features.mask.sum(1, keepdim=True))


def sigmoid_loss(first, second, matches):
    return F.binary_cross_entropy_with_logits(10 * first @ second.T - 5, matches.float())


def closeness(target, prediction):
    return (prediction.pairs.first * prediction.pairs.second).sum(1).mean()


def test_your_own_model_loss_and_metric(sequence_config, train):
    own = {"model": Own, "loss": sigmoid_loss, "metrics": [closeness], "optimizer.lr": 0.05}
    result = train(sequence_config | {"model": None}, own | {"epochs": 15})
    assert result.metrics["test"]["r@5"] > 0.8 and result.metrics["test"]["closeness"] > 0.5
    assert stoker.load(result.directory, model=Own).extract()["text"].shape == (18, 4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"micro_batch": 4}, "micro_batch: each pair's negatives are the rest of its batch"),
        ({"model": "coot"}, "coot needs videos in clips"),
        ({"loss.cycle": 0.1}, "needs a model that embeds parts"),
        ({"loss": "mse"}, "infonce"),
        ({"metrics": "accuracy"}, "unknown metric 'accuracy'"),
        ({"model.heads": 3}, "multiple of the 3 `heads`"),
    ],
)
def test_what_cannot_work_is_refused(config, train, settings, message):
    with pytest.raises(ConfigError, match=message):
        train(config, settings)


def test_checking_needs_no_torch(config):
    Path("a.yaml").write_text(json.dumps(config))
    code = "import sys; from stoker.experiment.plan import resolve; resolve('a.yaml'); "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)


def test_both_encoders_are_exported(sequence_config, pairs, sequences, train):
    model = stoker.load(train(sequence_config).directory)
    model.export("model.onnx")
    padded = np.zeros((3, 9, 5), "f4")
    for row, steps in zip(padded, sequences, strict=False):
        row[: len(steps)] = steps
    inputs = {"image": pairs["image"][:1], "text": padded, "text_lengths": np.array([1, 2, 3])}
    found = onnxruntime.InferenceSession("model.onnx").run(None, inputs)
    expected = model.extract({"image": pairs["image"][:1], "text": sequences[:3]})
    torch.testing.assert_close(found, list(expected.values()), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_coot_is_exported(plant, train):
    contract = stoker.load(train(plant()).directory).export("model.onnx", "planted")
    assert max(contract["check"]["largest_differences"].values()) < 1e-5
