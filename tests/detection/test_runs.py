import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from faster_coco_eval import COCO, COCOeval_faster
from PIL import Image
from stopping import assert_same_run, stops_anywhere, training
from support import ROOT, cli

import stoker
from stoker.errors import ConfigError
from stoker.experiment.plan import resolve
from stoker.tasks.detection import data
from stoker.tasks.detection.formats import coco
from stoker.tasks.detection.task import COCO_METRICS


def test_a_run_predicts_from_its_folder_alone(train, shapes, write_coco):
    shutil.move(train().directory, "moved")
    for gone in ("Tiny", "images"):
        shutil.rmtree(gone)
    pictures = shapes(4, "new", seed=1)
    assert cli("predict", "moved", "new", "-o", "out.json", "--draw", "drawn").exit_code == 0
    results, model = json.loads(Path("out.json").read_text()), stoker.load("moved")
    assert results == model.predict("new") and len(results) == 4 * 5 * 2
    assert [box["image_id"] for box in results[::10]] == ["p0", "p1", "p2", "p3"]
    assert {(box["category_id"], box["category"]) for box in results} == {
        (7, "ball"),
        (90, "crate"),
    }
    raw = model.predict("new/p1.png", "raw")
    x, y, width, height = raw["pred_boxes"][0, raw["logits"][0].max(1).argmax()]
    corners = np.clip([x - width / 2, y - height / 2, x + width / 2, y + height / 2], 0, 1)
    left, top, right, bottom = corners * [96, 64, 96, 64]
    assert results[10]["bbox"] == pytest.approx([left, top, right - left, bottom - top], abs=0.02)
    assert Image.open("drawn/p1.png.boxes.jpg").size == (96, 64)

    middle = sorted(box["score"] for box in results)[20]
    words = ("-o", "out.csv", "--draw", "more", "--min-score", middle)
    assert cli("predict", "moved", "new", *words).exit_code == 0
    assert pd.read_csv("out.csv", float_precision="round_trip")["score"].min() == middle
    assert [*map(Path.read_bytes, sorted(Path("more").iterdir()))] != [
        *map(Path.read_bytes, sorted(Path("drawn").iterdir()))
    ]
    assert cli("predict", "moved", "new", "--min-score", 1, "-o", "none.json").exit_code == 0
    assert Path("none.json").read_text() == "[]"
    assert cli("extract", "moved", "new", "-o", "out.npz").exit_code == 0

    # The best boxes become the truth, so that there is something to score.
    best = [box for box in results if box["score"] >= middle][::2]
    for name, _, _, boxes in pictures:
        own = [(box["category"], *box["bbox"]) for box in best if box["file_name"] == name]
        boxes += [(label, x, y, x + 0.87 * wide, y + high) for label, x, y, wide, high in own]
    source = write_coco(pictures, "new/boxes.json")
    document = json.loads(source.read_text())
    for number, box in enumerate(document["annotations"], 1):
        box |= {"id": number, "area": box["bbox"][2] * box["bbox"][3], "iscrowd": 0}
    found = list(model.predict(source))
    numbers = {image["id"]: n for n, image in enumerate(document["images"])}
    for record in (*document["images"], *document["annotations"], *found):
        key = "image_id" if "image_id" in record else "id"
        record[key] = numbers[record[key]]
    evaluation = COCOeval_faster(truth := COCO(document), truth.loadRes(found), "bbox")
    evaluation.run()
    scores = model.evaluate(source)
    ours = np.nan_to_num([scores[name] for name in COCO_METRICS], nan=-1)
    assert ours == pytest.approx(evaluation.stats[:12], abs=1e-6) and scores["map"] > 0.1


def test_it_stops_anywhere(tiny):
    settings = {"epochs": 2, "data.augment": "strong", "data.scales": [64, 96]}
    (unbroken,) = stops_anywhere(training(tiny, settings))
    (fed,) = stoker.train(tiny, settings | {"workers": 1}, runs="fed", verbose=0)
    assert_same_run(fed.directory, unbroken.directory)


def test_two_devices_score_as_one(train):
    result = train(devices=2, sync_bn=True, eval_batch_size=1, **{"data.test": "boxes.json"})
    alone = stoker.load(result.directory).evaluate(split="test")
    assert result.metrics["test"] == pytest.approx(alone, nan_ok=True)


def test_seeds_are_reported_with_pictures_but_not_averaged(tiny):
    def boxes(target, prediction):
        return sum(len(each["boxes"]) for each in target)

    results = stoker.train(tiny, {"seeds": 2, "metrics": [boxes]}, verbose=0)
    assert results[0].metrics["valid"]["boxes"] == 3 and "map" in results[0].metrics["valid"]
    assert len(json.loads((results[0].directory / "predictions/valid.json").read_text())) == 20
    assert cli("report", "-o", "page.html").exit_code == 0
    assert Path("page.html").read_text().count("data:image/jpeg") == 2
    with pytest.raises(ConfigError, match="cannot be averaged"):
        stoker.load(results[0].directory.parent).predict("images")


def test_a_head_is_replaced_and_the_rest_kept(train):
    from safetensors.torch import load_file

    frozen = {"params": ["*", "!*.enc_output"]}
    first = train(freeze=frozen, ema=None)
    given, kept = load_file("Tiny/model.safetensors"), stoker.load(first.directory).model
    head = kept.network.model.enc_score_head
    torch.testing.assert_close(head.bias.sigmoid(), torch.full((2,), 0.01))
    key = "model.encoder_input_proj.0.0.weight"
    assert torch.equal(kept.network.state_dict()[key], given[key])
    second = train(weights=str(first.directory), **{"data.labels": {"crate": "ball"}})
    assert stoker.load(second.directory).model.network.model.enc_score_head.out_features == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.size": 100}, "a multiple of 32"),
        ({"data.augment": "stong"}, "strong"),
        ({"loss": "mse"}, "its own loss"),
        ({"metrics": ["map50"]}, "always given"),
        ({"model": "rtdert"}, "rtdetr"),
        ({"model": "./absent"}, "does not exist"),
        ({"model.settings": {"queries": 3}}, "num_queries"),
        ({"model": {"type": "rtdetr"}}, "room for 84 queries"),
    ],
)
def test_mistakes_are_explained(train, overrides, message):
    with pytest.raises(ConfigError, match=message):
        train(**overrides)


def test_folds_read_the_annotations_and_look_at_each_image_once(tiny, monkeypatch):
    seen = []

    def watch(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given: seen.append(given[0]) or real(*given))

    watch(coco, "read_json")
    watch(data, "glance")
    runs = stoker.train(tiny, {"folds": {"column": "day"}, "data.valid": None}, verbose=0)
    assert len(runs) > 1 and len(seen) == len(set(seen)) == 1 + 6


def test_checking_needs_no_torch(tiny):
    Path("tiny.yaml").write_text(json.dumps(tiny))
    code = "import sys, stoker.experiment.plan as p; p.resolve('tiny.yaml', ())"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize("name", ["bccd", "coco"])
def test_the_examples_are_valid(name):
    data = {"data.train": ".", "data.valid": 0.1, "data.test": None}
    assert resolve(ROOT / f"examples/detection/{name}.yaml", data).model.type == "rtdetr"


@pytest.mark.slow
def test_r18_overfits_a_few_images(shapes, write_coco):
    source = str(write_coco(shapes(4)))
    data = {"train": source, "valid": source, "size": 96, "augment": "none"}
    model = {"type": "rtdetr", "pretrained": False, "queries": 20, "denoising": 20}
    config = {"task": "detection", "data": data, "model": model, "steps": 120}
    (result,) = stoker.train(config, {"eval_every": "40 steps"}, verbose=0)
    print(result.metrics["valid"])
    assert result.metrics["valid"]["map50"] > 0.9
