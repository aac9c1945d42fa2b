from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import cli

import stoker
from stoker.errors import ConfigError, DataError

DETECTOR = """
import torch
from torch import nn

class Grid(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.cells = nn.Conv2d(3, 4 + num_classes, 16, 16)

    def forward(self, images, labels=None):
        cells = self.cells(images).flatten(2).transpose(1, 2)
        found = {"pred_boxes": cells[..., :4].sigmoid(), "logits": cells[..., 4:]}
        return found if labels is None else found | {"loss": cells.square().mean()}
"""


def photos(folder, count=8):
    """Large and small, sideways, grey and transparent, as a camera roll has them."""
    random, paths = np.random.default_rng(0), []
    for n in range(count):
        size = [(300, 210), (41, 57), (20, 12), (150, 333)][n % 4]
        image = Image.fromarray(random.integers(256, size=(6, 6, 4), dtype=np.uint8)).resize(size)
        (home := Path(folder, ["cat", "dog"][n // 2 % 2])).mkdir(parents=True, exist_ok=True)
        paths.append(home / f"{n}.{'png' if n % 4 == 1 else 'jpg'}")
        exif = Image.Exif()
        exif[0x0112] = 6 if n % 3 == 0 else 1
        image.convert(["RGB", "RGBA", "L", "RGB"][n % 4]).save(paths[-1], exif=exif)
    return sorted(paths)


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        ({"fit": "crop"}, {"seeds": 2}),
        ({"fit": "pad", "channels": 1}, {}),
        ({"fit": "stretch", "size": [400, 352]}, {}),  # stored smaller, and enlarged inside
    ],
)
def test_the_example_reader_gives_a_classifiers_probabilities(reader, data, settings):
    paths = photos("photos")
    config = {"task": "image", "data": {"train": "photos", "valid": 0.25, "size": [24, 32]} | data}
    config |= {"model": {"type": "cnn", "channels": [4], "hidden": []}, "epochs": 1} | settings
    model = stoker.load(stoker.train(config, verbose=0)[0].directory.parent)
    contract = model.export("model.onnx")
    found, expected = reader("predict_photos")("model.onnx", paths), model.predict("photos")
    np.testing.assert_allclose(found["probabilities"], expected.iloc[:, 2:], atol=1e-5)
    assert [contract["classes"][n] for n in found["prediction"]] == list(expected["prediction"])


@pytest.fixture
def detector():
    for path in photos("photos"):
        Path("yolo/images").mkdir(parents=True, exist_ok=True)
        Path("yolo/labels").mkdir(exist_ok=True)
        path.rename(Path("yolo/images", path.name))
        Path("yolo/labels", f"{path.stem}.txt").write_text(f"{int(path.stem) % 2} 0.5 0.5 0.4 0.4")
    Path("grid.py").write_text(DETECTOR)
    data = {"train": "yolo", "valid": 0.25, "size": [32, 64]}
    return {"task": "detection", "data": data, "model": "grid.py:Grid", "steps": 1}


def assert_same_boxes(found, contract, expected, best):
    for image, boxes in enumerate(np.reshape(expected, (len(found["boxes"]), -1))):
        for box in boxes[:best]:
            place = np.abs(found["boxes"][image] - box["bbox"]).max(1) + 1e3 * np.abs(
                found["scores"][image] - box["score"]
            )
            assert place.min() < 0.1
            assert contract["classes"][found["labels"][image, place.argmin()]] == box["category"]


def test_the_example_reader_gives_a_detectors_boxes(reader, detector):
    run = stoker.train(detector | {"seeds": 2}, verbose=0)[0].directory
    model, paths = stoker.load(run), sorted(Path("yolo/images").iterdir())
    contract = model.export("model.onnx")
    assert_same_boxes(
        reader("predict_photos")("model.onnx", paths), contract, model.predict(paths), 16
    )
    result = cli("export", run.parent, "-o", "both.onnx")
    assert result.exit_code == 2 and "Name one run" in result.stderr


@pytest.mark.slow
def test_rt_detr_is_exported(reader, detector):
    network = {"type": "rtdetr", "pretrained": False, "queries": 20, "decoder_layers": 1}
    changes = {"model": network, "data.size": 96, "steps": 20, "batch_size": 2}
    model = stoker.load(stoker.train(detector, changes, verbose=0)[0].directory)
    contract, paths = model.export("model.onnx"), sorted(Path("yolo/images").iterdir())
    assert_same_boxes(
        reader("predict_photos")("model.onnx", paths), contract, model.predict(paths), 5
    )


def test_a_detector_takes_images_from_memory(detector):
    model = stoker.load(stoker.train(detector, verbose=0)[0].directory)
    expected = [box["bbox"] for box in model.predict("yolo/images/1.png")]
    image = Image.open("yolo/images/1.png")
    pixels = np.array(image)
    for source in (image, [image], pixels, pixels[None], torch.from_numpy(pixels)):
        assert [box["bbox"] for box in model.predict(source)] == expected
    assert len(model.predict([image, pixels]).draw("drawn")) == 2
    with pytest.raises(DataError, match="uint8 arrays"):
        model.predict(pixels / 255)
    with pytest.raises(ConfigError, match="your own model"):
        model.export("model.onnx", raw=True)
