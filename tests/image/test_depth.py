"""Pixels of more than 8 bits keep their contrast."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import stoker
from stoker.errors import DataError
from stoker.io.levels import fit_levels, grey_levels
from stoker.io.pictures import deep_values, levels_of, upright

RAMP = np.linspace(0, 1, 256).reshape(16, 16, 1)


def write_colour_png(name, pixels):
    """Which Pillow cannot write with 16 bits."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = struct.pack(">IIBBBBB", *pixels.shape[1::-1], 16, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    packed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    Path(name).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(packed))


def write_colour_tiff(name, pixels, order, deflate):
    body = pixels.astype(f"{order}u2").tobytes()
    body = zlib.compress(body) if deflate else body
    height, width, _ = pixels.shape
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 110}
    tags |= {277: 3, 279: len(body)}
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, n) for tag, n in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    Path(name).write_bytes(start + entries + bytes(4) + body)


@pytest.mark.parametrize("form", ["png", ("<", False), (">", False), ("<", True), (">", True)])
def test_colour_files_give_all_their_sixteen_bits(form):
    pixels = np.random.default_rng(0).integers(0, 65536, (5, 7, 3), np.uint16)
    write_colour_png("a", pixels) if form == "png" else write_colour_tiff("a", pixels, *form)
    assert (deep_values("a") == pixels).all()


@pytest.mark.parametrize(
    ("dtype", "low", "span"),
    [
        ("u2", 29000, 255),
        ("u2", 0, 4095),
        ("i4", -1000, 3000),
        ("f4", 293, 2),
        ("f4", 0.5, 1e-3),
        ("f4", 1e-9, 1e-8),
    ],
)
@pytest.mark.parametrize("fault", ["none", "hot", "rays", "no data"])
def test_a_narrow_band_is_spread_over_the_greys(dtype, low, span, fault):
    random, names = np.random.default_rng(0), [f"{n}.tif" for n in range(8)]
    for name in names:
        pixels = (low + span * RAMP[..., 0]).astype(dtype)
        if fault in ("hot", "rays"):
            pixels[0, 0] = 65535 if fault == "hot" else random.integers(40000, 65535)
        if fault == "no data":
            pixels[:4] = {"u2": 0, "i4": -99999, "f4": np.nan}[dtype]
        Image.fromarray(pixels).save(name)
    greys = np.asarray(upright(names[0], 16, levels_of(names)[0]))[4:].ravel()
    assert np.corrcoef(greys, RAMP[4:].ravel())[0, 1] > 0.999
    assert np.ptp(greys) > (70 if fault == "rays" else 160)


@pytest.mark.parametrize("seed", range(20))
def test_levels_keep_the_order_of_values_across_images(seed):
    random = np.random.default_rng(seed)
    images = random.standard_t(random.uniform(0.5, 5), (6, 8, 8, 1)) * 10 ** random.uniform(-6, 6)
    greys = grey_levels(images, fit_levels(images, lambda _: 1))
    assert (np.diff(greys.ravel()[images.argsort(None)].astype(int)) >= 0).all()
    assert np.ptp(np.quantile(greys, [0.02, 0.98])) > 60


def test_small_spots_keep_their_brightness():
    images = np.random.default_rng(0).normal(300, 5, (4, 128, 128, 1))
    images[:, 5, 5, 0] = 600, 2000, 9000, 60000
    greys = grey_levels(images, fit_levels(images, lambda _: 65535))
    assert (np.diff(greys[:, 5, 5, 0].astype(int)) > 0).all() and greys[0].std() > 10


def frames(dtype="u2"):
    """Warm ones differ from cool ones only in their level, by a quarter of 1/255."""
    labels = np.arange(40) % 2
    noise = np.random.default_rng(0).normal(29280, 6, (40, 12, 12))
    return (noise + 60 * labels[:, None, None]).astype(dtype), labels


def test_files_and_arrays_are_learned_and_predicted_alike(train):
    images, labels = frames()
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path("frames", str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"frames/{label}/{number}.png")
    model = stoker.load(train("frames", data={"augment": "none"}, epochs=5).directory)
    together = model.predict(images.astype("f4"), "probabilities")
    assert (together.argmax(1) == labels).all()
    for alone in ("frames/1/3.png", images[3], Image.fromarray(images[3])):
        np.testing.assert_allclose(model.predict(alone, "probabilities")[0], together[3], atol=1e-6)
    with pytest.raises(DataError, match="images of 8 bits"):
        model.predict(Image.new("L", (12, 12)))
    for other in (images / 65535, images.astype("i4") * 10):
        with pytest.raises(DataError, match="in that unit"):
            model.predict(other)


def test_a_model_of_8_bits_takes_deep_images_only_if_they_show_their_white(train):
    images = np.random.default_rng(0).integers(0, 256, (8, 12, 12), np.uint8)
    model = stoker.load(train((images, np.arange(8) % 2), epochs=1).directory)
    deep = images.astype("u2")
    expected = model.predict(images, "probabilities")
    np.testing.assert_allclose(model.predict(deep * 256 + deep, "probabilities"), expected)
    for narrow in (deep, deep * 16):
        with pytest.raises(DataError, match="which value is white"):
            model.predict(narrow)


def test_levels_come_from_the_training_images_alone(prepare):
    images, labels = frames("f4")
    source, held = {"images": images, "labels": labels, "site": np.arange(40) // 30}, {"site": 1}
    before = prepare(source, valid={"where": held}).family.state
    source["images"] = images + 500 * source["site"][:, None, None].astype("f4")
    assert prepare(source, valid={"where": held}).family.state == before


def test_the_contract_of_folds_says_how_to_scale(config):
    onnxruntime = pytest.importorskip("onnxruntime")
    images, labels = frames()
    results = stoker.train(config((images, labels), folds=2, epochs=1), verbose=0)
    model = stoker.load(results[0].directory.parent)
    inputs = {}
    for name, form in model.export("a.onnx")["inputs"].items():
        (curve,) = form["levels"]["curves"]
        greys = np.interp(images, curve["values"], curve["greys"]).round()
        inputs[name] = greys.astype(np.uint8)[..., None]
    (found,) = onnxruntime.InferenceSession("a.onnx").run(["probabilities"], inputs)
    np.testing.assert_allclose(found, model.predict(images, "probabilities"), atol=1e-5)


def test_tuning_keeps_the_levels_of_its_source_while_they_serve(train):
    images, labels = frames()
    first = train((images, labels), epochs=1).directory
    for shift, is_kept in ((20, True), (9000, False)):
        tuned = train((images + shift, labels), epochs=1, weights=str(first), name=str(shift))
        states = [stoker.load(folder).family.state for folder in (first, tuned.directory)]
        assert (states[0] == states[1]) == is_kept
