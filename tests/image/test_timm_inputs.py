"""A timm model gets the pixels that timm's own transform would give it."""

import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from support import record

import stoker

NAME = "resnet18.tv_in1k"


@pytest.fixture
def card(monkeypatch):
    """A small model's, with 4 pixels of margin."""

    def card(**changes):
        own = timm.get_pretrained_cfg(NAME)
        vars(own).update(input_size=(3, 16, 16), crop_pct=0.8, **changes)
        monkeypatch.setattr(timm, "get_pretrained_cfg", lambda name: own)
        return timm.data.create_transform(**timm.data.resolve_data_config({}, own.to_dict()))

    return card


def seen(model, image):
    """What the network is given."""
    inputs = []
    with model.model.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
        model.predict(image)
    return inputs[0][0]


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_training_predicting_and_export_agree_with_timm(
    card, write_folder, train, prepare, crop_mode, interpolation
):
    transform = card(crop_mode=crop_mode, interpolation=interpolation)
    write_folder(shape=(40, 80))
    image = Image.open("photos/red/0.png")
    model = stoker.load(train(data={"like": f"timm/{NAME}"}, epochs=1).directory)
    torch.testing.assert_close(seen(model, image), transform(image), atol=1e-5, rtol=0)

    stored = prepare(like=f"timm/{NAME}", valid=None).splits["train"].data
    assert any(torch.allclose(stored[n][0], transform(image), atol=1e-5) for n in range(30))

    form = model.family.export(model.config).contract()["inputs"]["images"]
    fit = {"center": "crop", "squash": "stretch", "border": "pad"}[crop_mode]
    assert (form["fit"], form["resample"], form["height"]) == (fit, interpolation, 20)
    assert form.get("fill") == ([124, 116, 104] if fit == "pad" else None)


def test_a_fit_that_is_asked_for_holds(card, prepare, write_folder):
    card(crop_mode="squash")
    write_folder()
    assert prepare(like=f"timm/{NAME}", fit="crop").family.state.stored.fit == "crop"


def test_an_older_run_predicts_as_it_was_trained(card, write_folder, train):
    as_before = card(crop_mode="center", interpolation="bicubic")
    write_folder(shape=(40, 80))
    folder = train(data={"like": f"timm/{NAME}", "fit": "crop"}, epochs=1).directory
    inputs = json.loads((folder / "inputs.json").read_text())
    del inputs["stored"]["resample"], inputs["stored"]["fill"]
    (folder / "inputs.json").write_text(json.dumps(inputs))
    older = {key: value for key, value in record(folder).items() if key != "checksums"}
    (folder / "run.json").write_text(json.dumps(older))
    card(crop_mode="squash", interpolation="bilinear")
    model, image = stoker.load(folder), Image.open("photos/red/0.png")
    np.testing.assert_allclose(seen(model, image), as_before(image), atol=1e-5)
    assert "accuracy" in model.evaluate(split="valid")


def test_the_usual_model_crops_as_the_recipe_takes_it_to():
    assert timm.get_pretrained_cfg("resnet18.a1_in1k").crop_mode == "center"
