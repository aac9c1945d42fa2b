"""What callbacks log through the event."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from by_hand import fit
from PIL import Image
from stopping import fitting, stops_anywhere
from support import cli, logged, mlp, record, regression, weights_bytes, write_config

import stoker

X, Y = regression()
ODD = "../<script>alert(1)</script>"


class Everything(stoker.Callback):
    def on_start(self, event):
        event.log_text("start", "Once")

    def on_step(self, event):
        event.log("twice", 2 * event.step)

    def on_log(self, event):
        weight = event.parameters()["0.weight"]
        event.log(ODD, weight.sum())
        event.log_histogram("weights", weight)
        event.log_image(ODD, weight.abs())
        weight.zero_()

    def on_end(self, event):
        event.log("last", 1)


class Once(stoker.Callback):
    def __init__(self, method, name, value):
        self.call = method, name, value

    def on_start(self, event):
        getattr(event, self.call[0])(*self.call[1:])


def media(directory):
    return {path.name: path.read_bytes() for path in Path(directory, "media").iterdir()}


def log_once(method, value, name="it"):
    result = fit(mlp(), (X, Y), steps=1, directory="run", callbacks=[Once(method, name, value)])
    return result.directory / logged(result.directory)[0]["media"][name]


def test_what_is_logged_stops_anywhere():
    job = fitting(mlp, (X, Y), epochs=2, batch_size=32, log_every="2 steps", callbacks=[Everything])
    (result,) = stops_anywhere(job)
    assert media("crashed/run") == media("signalled/run") == media(result.directory)
    assert len(media(result.directory)) == 1 + 2 * 3
    own = result.history.query("split == 'callback'")
    assert list(own.query("metric == 'twice'")["value"]) == [2, 4, 6, 8, 10, 12]
    weight = stoker.load(result.directory, model=mlp()).model[0].weight
    assert own.query("metric == @ODD")["value"].iloc[-1] == weight.sum().item()


def test_a_callback_that_logs_is_an_observer(plays, caplog):
    plain = fit(mlp(), (X, Y), epochs=8, directory="plain")
    replayed = len(plays)
    result = fit(mlp(), (X, Y), epochs=8, directory="run", callbacks=[Everything()])
    assert len(plays) == 2 * replayed > 0
    assert weights_bytes("run") == weights_bytes(plain.directory)
    assert record("run")["identity"] == record("plain")["identity"]
    assert result.history["metric"].iloc[-1] == "last"
    assert "damaged" not in caplog.text
    assert fit(mlp(), (X, Y), epochs=8, directory="run").reused


def test_each_split_has_a_curve_of_its_own():
    class Echo:
        def on_eval(self, event):
            event.log("echo", event.metrics["loss"])
            event.log(f"again/{event.split}", 0)

    result = fit(mlp(), (X, Y), (X, Y), (X, -Y), steps=1, callbacks=[Echo()])
    own = result.history.query("split == 'callback'")
    assert list(own["metric"]) == ["echo", "again/valid", "test/echo", "again/test"]
    assert list(own["value"][::2]) == [result.metrics[split]["loss"] for split in ("valid", "test")]


def test_each_member_of_a_stack_logs_its_own():
    Path("own.py").write_text(
        "class Sums:\n    def on_log(self, event):\n"
        "        event.log('sum', sum(each.sum() for each in event.parameters().values()))\n"
    )
    settings = {"seeds": 2, "stack": True, "epochs": 1, "callbacks": ["own.py:Sums"]}
    for result in stoker.train(write_config(ema=None, **settings)):
        weights = stoker.load(result.directory).model.parameters()
        (value,) = result.history.query("metric == 'sum'")["value"]
        assert value == pytest.approx(sum(each.sum() for each in weights).item())


def test_a_resume_removes_later_files_and_a_fork_has_its_own():
    Path("own.py").write_text(
        "class Says:\n    def on_log(self, event):\n        event.log_text('at', event.step)\n"
        "    def on_end(self, event):\n        event.log_text('end', event.step)\n"
    )
    (parent,) = stoker.train(write_config(callbacks=["own.py:Says"]))
    (parent.directory / "media/mine.txt").write_text("mine")
    assert cli("resume", parent.directory, "epochs=3").exit_code == 0
    fork = Path("runs/houses/base@2/seed0")
    named = [file for row in logged(fork) for file in row.get("media", {}).values()]
    assert [(fork / file).read_text() for file in named] == ["4", "8", "12", "12"]
    assert len(media(fork)) == 4


def test_the_report_draws_the_numbers_and_names_stay_text():
    fit(mlp(), (X, Y), (X, Y), directory="runs/own", callbacks=[Everything()])
    assert cli("report").exit_code == 0
    page = Path("report.html").read_text()
    assert "<figcaption>twice" in page and "&lt;script&gt;alert" in page
    assert "<script>alert" not in page
    assert {path.parent.name for path in Path().rglob("*.png")} == {"media"}


@pytest.mark.parametrize("values", [X.bfloat16(), [3.0, np.nan, 1, np.inf], [1e20] * 3, [0], []])
def test_a_histogram_counts_the_finite_values(values):
    saved = json.loads(log_once("log_histogram", values).read_text())
    values = torch.as_tensor(values, dtype=torch.float64).numpy()
    assert saved["counts"] == np.histogram(values[np.isfinite(values)], saved["edges"])[0].tolist()
    assert sum(saved["counts"]) + saved["not_finite"] == values.size


PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)
PLANES = torch.from_numpy(PIXELS).permute(2, 0, 1)


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (PIXELS, PIXELS),
        (PIXELS[:, :, 0] / 255, PIXELS[:, :, 0]),
        (PLANES / 255, PIXELS),
        (PLANES[:, :, :3], PIXELS[:, :3]),
        (PLANES.numpy(), PIXELS),
        (torch.stack([PLANES, PLANES]), np.hstack([PIXELS, PIXELS])),
        (Image.fromarray(PIXELS), PIXELS),
    ],
)
def test_an_image_keeps_its_pixels(image, expected):
    np.testing.assert_array_equal(Image.open(log_once("log_image", image)), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (("log", [1, 2]), "has 2 values"),
        (("log", "1"), "as numbers"),
        (("log", 1, "two\nlines"), "printable"),
        (("log_image", np.ones((5, 5, 5))), "has the shape"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(stoker.ConfigError, match=message):
        log_once(*call)


def test_a_checkpoint_is_no_time_to_log():
    class Late:
        def on_checkpoint(self, event):
            event.log("size", 1)

    with pytest.raises(stoker.ConfigError, match="on_checkpoint"):
        fit(mlp(), (X, Y), directory="run", callbacks=[Late()])
