from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers
from tiny_text import reviews

import stoker
from stoker.errors import ConfigError

NEW = reviews(5, seed=3)


@pytest.mark.parametrize(
    ("architecture", "target", "lora"),
    [
        ("bert", "topic", None),
        ("gpt2", "topic", 2),
        ("roberta", "tags", 2),
        ("bert", "price", None),
    ],
)
def test_a_pipeline_gives_what_predict_does(train, checkpoint, architecture, target, lora):
    settings = {"data.target": target, "optimizer.lr": 0.01, "lora": lora}
    model = stoker.load(train(settings, model=str(checkpoint(architecture))).directory)
    model.export("folder", format="hf")
    answers = transformers.pipeline("text-classification", "folder", top_k=None)(list(NEW["text"]))
    for row, (_, expected) in zip(answers, model.predict(NEW).iterrows(), strict=True):
        for each in row:
            column = "prediction" if each["label"] == "price" else f"probability_{each['label']}"
            assert each["score"] == pytest.approx(expected[column], rel=1e-4)
    with pytest.raises(ConfigError, match="Name a new folder"):
        model.export("folder", format="hf")


@pytest.mark.parametrize(
    ("target", "threshold"), [("topic", [0.1, 0.5, 0.9]), ("tags", [0.1, 0.3, 0.5, 0.7, 0.9])]
)
def test_a_pipeline_gives_the_calibrated_probabilities(train, target, threshold):
    calibration = {"scale": 2.0, "offset": np.linspace(0.5, -0.5, len(threshold)).tolist()}
    settings = {"data.target": target, "calibration": calibration, "threshold": threshold}
    model = stoker.load(train(settings).directory)
    model.export("folder", format="hf")
    pipeline = transformers.pipeline("text-classification", "folder", top_k=None)
    found = [
        [x["score"] for x in sorted(row, key=lambda x: x["label"])]
        for row in pipeline(list(NEW["text"]))
    ]
    np.testing.assert_allclose(found, model.predict(NEW, "probabilities"), rtol=1e-4)
    assert pipeline.model.config.threshold == threshold
    said, above = model.predict(NEW).filter(like="prediction"), np.divide(found, threshold)
    labels = np.array(model.family.target.classes)[above.argmax(1), None]
    np.testing.assert_array_equal(said, labels if target == "topic" else above > 1)


def test_onnx_gives_what_predict_does_with_the_tokenizer_beside_it(train):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = stoker.load(train({"data.text": ["text", "title"]}).directory)
    contract = model.export("model.onnx")
    tokenizer = tokenizers.Tokenizer.from_str(Path("model.onnx.tokenizer.json").read_text())
    encoded = tokenizer.encode_batch(pairs := list(zip(NEW["text"], NEW["title"], strict=True)))
    names = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {name: [getattr(each, own) for each in encoded] for name, own in names.items()}
    (found,) = onnxruntime.InferenceSession("model.onnx").run(["probabilities"], inputs)
    np.testing.assert_allclose(found, model.predict(pairs, "probabilities"), atol=1e-5)
    assert contract["classes"] == ["food", "sport", "weather"]
