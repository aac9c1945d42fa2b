"""A detector's classes keep their scores by name, from another run or from a checkpoint."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForObjectDetection, YolosConfig, YolosForObjectDetection

import stoker
from stoker.experiment.build import build_model, prepare_data
from stoker.experiment.plan import resolve
from stoker.experiment.start_weights import start_from
from stoker.tasks.detection.model import pretrained_detector

IMAGES = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=["Tiny", "Yolos"])
def checkpoint(request, tiny):
    """RT-DETR has several class layers. YOLOS has hidden ones, and a row for no object."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = YolosConfig(**sizes, num_hidden_layers=1, image_size=[64, 64], initializer_range=0.5)
    YolosForObjectDetection(config).save_pretrained("Yolos")
    return Path(request.param).absolute()


def logits(model):
    return model.eval()(IMAGES)["logits"].detach()


def test_a_run_hands_on_its_classes(checkpoint, tiny, train, shapes, write_coco):
    source = train(model=str(checkpoint), epochs=None, steps=1).directory
    expected = logits(stoker.load(source).model)
    write_coco(shapes(), "more.json", {"ant": 1, "crate": 2, "ball": 3})
    config = resolve(tiny, {"model": str(checkpoint), "weights": source, "data.train": "more.json"})
    prepared = prepare_data(config)
    start_from(source, model := build_model(config, prepared.family), prepared)
    found = logits(model)
    torch.testing.assert_close(found[..., [2, 1, *range(3, found.shape[2])]], expected)


@pytest.mark.parametrize("classes", [["crate", "ball"], ["Crate", "ant", "ball"], ["ant", "bee"]])
def test_a_checkpoint_hands_on_its_classes(checkpoint, classes):
    named = {"id2label": {0: "ball", 1: "crate"}, "ignore_mismatched_sizes": True}
    AutoModelForObjectDetection.from_pretrained(checkpoint, **named).save_pretrained("Named")
    before, after = (
        logits(pretrained_detector(name=Path("Named"), settings={}, classes=each))
        for each in (["ball", "crate"], classes)
    )
    if "ball" in classes:
        torch.testing.assert_close(after[..., [classes.index("ball"), 0]], before[..., :2])
    else:
        assert not torch.allclose(after[..., :2], before[..., :2], atol=1e-3)
