"""What each tracker has really stored: in its files, a local MLflow store, or W&B's offline log."""

import json
import os
import signal
import socket
import struct
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from support import cli, logged, process, record, weights_bytes, write_config

import stoker
from stoker.runs.trackers.feed import Feed, Tracker, without_secrets
from stoker.runs.trackers.services import MLflow, WeightsAndBiases

ALL = ["tensorboard", "mlflow", "wandb"]
RUN = Path("runs/houses/base/seed0")
OWN = """
import os, signal, time
from pathlib import Path

class Logs:
    def on_log(self, event):
        event.log("a/b (c)", event.step / 2)
    def on_eval(self, event):
        if event.split == "valid":
            event.log_text("words", "# héllo")
            event.log_histogram("spread", [1, 2, 2])
            event.log_image("picture", [[0.0, 1.0]])

class Dies:
    def on_step(self, event):
        if event.step == 7 and not Path("died").exists():
            Path("died").touch()
            for name in ("tensorboard", "mlflow", "wandb"):
                file = event.directory / f"trackers/{name}.json"
                while not file.exists() or '"train/loss": 6' not in file.read_text():
                    time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(autouse=True)
def only_here(monkeypatch, tmp_path):
    for name in [each for each in os.environ if each.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    settings = {
        "MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")},
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def in_log(directory, name):
    split, _, metric = name.partition("/")
    rows = (row for row in logged(directory) if row["split"] == split and metric in row["metrics"])
    return [(row["step"], row["metrics"][metric]) for row in rows]


def in_tensorboard(directory):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    return EventAccumulator(str(directory / "tensorboard"), {"tensors": 0}).Reload()


def in_mlflow():
    """By name, each record and a function that gives a metric's curve."""
    from mlflow import MlflowClient

    client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    records = client.search_runs(client.get_experiment_by_name("houses").experiment_id)

    def curves(run):
        return lambda name: [(m.step, m.value) for m in client.get_metric_history(run, name)]

    found = {each.info.run_name: (each, curves(each.info.run_id)) for each in records}
    assert len(found) == len(records)
    return found


def in_wandb():
    """By id: the name, the config and each name's (step, value)."""
    from wandb.proto.wandb_internal_pb2 import Record

    runs = defaultdict(lambda: {"history": defaultdict(list)})
    for path in sorted(Path("wandb").glob("offline-run-*/*.wandb")):
        data, at, pieces, run = path.read_bytes(), 7, b"", runs[path.stem]
        while at + 7 <= len(data):  # LevelDB's log: blocks of 32 kB, of pieces with a header
            if (room := -at % 32768) and room < 7:
                at += room
                continue
            _, length, kind = struct.unpack("<IHB", data[at : at + 7])
            pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4):
                entry, pieces = Record.FromString(pieces), b""
                if entry.HasField("run"):
                    run["name"] = entry.run.display_name
                    run["config"] = {
                        e.key: json.loads(e.value_json) for e in entry.run.config.update
                    }
                for item in entry.history.item:
                    name = item.key or ".".join(item.nested_key)
                    run["history"][name].append(
                        (entry.history.step.num, json.loads(item.value_json))
                    )
    return list(runs.values())


def test_each_has_every_step_once_after_a_kill(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", key := "0123456789" * 4)
    Path("own.py").write_text(OWN)
    often = {"log_every": "1 step", "checkpoint": {"every": "4 steps"}, "data": {"test": 0.1}}
    config = write_config(epochs=3, callbacks=["own.py:Logs", "own.py:Dies"], trackers=ALL, **often)
    assert process("train", config).returncode == -signal.SIGKILL
    (result,) = stoker.train(config)
    (plain,) = stoker.train(config, {"trackers": []}, runs="plain")
    assert weights_bytes(RUN) == weights_bytes(plain.directory)
    assert record(RUN)["identity"] == record(plain.directory)["identity"]

    events, ((mlflow, curve),), (wandb,) = in_tensorboard(RUN), in_mlflow().values(), in_wandb()
    for name in ("train/loss", "valid/mae", "test/rmse", "callback/a/b (c)"):
        assert (expected := in_log(RUN, name))
        assert curve(MLflow.spell(name)) == wandb["history"][name] == expected
        shown = [(each.step, each.tensor_proto.float_val[0]) for each in events.Tensors(name)]
        assert shown == [(step, pytest.approx(value)) for step, value in expected]
    assert mlflow.info.status == "FINISHED"
    assert mlflow.data.metrics["best/valid.mae"] == result.metrics["valid"]["mae"]
    assert mlflow.data.params["model.hidden"] == "[8]" and wandb["config"]["model.hidden"] == [8]

    steps = [step for step, _ in in_log(RUN, "valid/mae")]
    assert wandb["history"]["callback/words"] == [(step, "# héllo") for step in steps]
    for name, kind in (("words", "text"), ("spread", "histograms"), ("picture", "images")):
        assert [each.step for each in events.Tensors(f"callback/{name}")] == steps
        assert events.SummaryMetadata(f"callback/{name}").plugin_data.plugin_name == kind
    assert len(list(Path("wandb").glob("offline-run-*/files/media/**/*.png"))) == len(steps)
    assert sorted(f.name for f in Path("store").rglob("media/*")) == sorted(
        f.name for f in RUN.glob("media/*")
    )
    assert not any(key.encode() in f.read_bytes() for f in RUN.rglob("*") if f.is_file())


def test_a_finished_stack_is_sent_later_and_a_fork_has_its_own_record():
    config = write_config(seeds=2, stack=True)
    stoker.train(config)
    for _ in range(2):
        assert all(each.reused for each in stoker.train(config, {"trackers": ["mlflow", "wandb"]}))
    assert cli("resume", RUN, "epochs=3", "trackers=[mlflow]").exit_code == 0
    found, offline = in_mlflow(), {each["name"]: each["history"] for each in in_wandb()}
    assert found.keys() == {"base/seed0", "base/seed1", "base@2/seed0"}
    for name, (_, curve) in found.items():
        assert curve("train/loss") == in_log(Path("runs/houses", name), "train/loss")
    assert {k: v["train/loss"] for k, v in offline.items()} == {
        name: found[name][1]("train/loss") for name in ("base/seed0", "base/seed1")
    }
    assert len(list(Path("wandb").glob("offline-run-*"))) == 2


@pytest.mark.parametrize("fault", ["refuses", "hangs"])
def test_a_fault_is_told_once_and_made_up_for(fault, monkeypatch):
    config = write_config(seeds=2, stack=False, trackers=["mlflow"])
    with socket.socket() as server, monkeypatch.context() as patch:
        server.bind(("127.0.0.1", 0))
        if fault == "hangs":
            server.listen()
            patch.setattr("stoker.runs.trackers.client._PATIENCE_SECONDS", 2)
        address = f"http://me:hunter22@127.0.0.1:{server.getsockname()[1]}"
        patch.setenv("MLFLOW_TRACKING_URI", address)
        patch.setenv("NO_PROXY", "127.0.0.1")
        result = cli("train", config)
    assert result.exit_code == 0 and result.stderr.count("The mlflow tracker") == 1
    assert "hunter22" not in result.output
    assert not any(b"hunter22" in f.read_bytes() for f in Path("runs").rglob("*") if f.is_file())
    assert "tracker" not in cli("train", config).stderr
    assert in_mlflow()["base/seed0"][1]("valid/mae") == in_log(RUN, "valid/mae")


def feed(kind, name):
    request = {"folder": RUN, "options": {"experiment": None, "project": None}, "resumed_at": None}
    return Feed(kind, RUN / f"trackers/{name}.json", request)


def test_mlflow_is_asked_what_it_has():
    class Unconfirmed(MLflow):
        def send(self, points):
            super().send(points[: len(points) // 2])
            raise TimeoutError

    stoker.train(write_config(log_every="1 step"))
    with pytest.raises(TimeoutError):
        feed(Unconfirmed, "mlflow").advance(is_over=True, progress=lambda: None)
    feed(MLflow, "mlflow").advance(is_over=True, progress=lambda: None)
    assert in_mlflow()["base/seed0"][1]("train/loss") == in_log(RUN, "train/loss")


def test_an_offline_log_that_was_never_closed_is_written_again():
    stoker.train(config := write_config())
    script = (
        "import os; from pathlib import Path\n"
        "from stoker.runs.trackers.feed import Feed\n"
        f"from stoker.runs.trackers.services import {WeightsAndBiases.__name__} as Kind\n"
        f"run = Path({str(RUN)!r})\n"
        "request = {'folder': run, 'options': {'project': None}, 'resumed_at': None}\n"
        "feed = Feed(Kind, run / 'trackers/wandb.json', request)\n"
        "feed.advance(is_over=False, progress=lambda: None)\nos._exit(0)\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    stoker.train(config, {"trackers": "wandb"})
    assert in_wandb()[0]["history"]["train/loss"] == in_log(RUN, "train/loss")


def test_an_inexact_runs_rows_wait_for_a_checkpoint():
    got = []

    class Listing(Tracker):
        def send(self, points):
            got.extend(each.step for each in points if each.name == "train/loss")

        def close(self, status):
            pass

    stoker.train(write_config(log_every="1 step", checkpoint={"every": "6 steps"}))
    (RUN / "checkpoints/step-000000008").rename("elsewhere")
    (RUN / "run.json").write_text(json.dumps(record(RUN) | {"exact": False}))
    (own := feed(Listing, "own")).advance(is_over=False, progress=lambda: None)
    assert got == [1, 2, 3, 4, 5, 6]
    own.advance(is_over=True, progress=lambda: None)
    assert got == [1, 2, 3, 4, 5, 6, 7, 8]


def test_a_smoke_test_sends_nothing():
    assert cli("train", write_config(trackers=["mlflow"]), "--smoke").exit_code == 0
    assert not Path("store").exists()


@pytest.mark.parametrize(
    "text", ["at https://me:s3cr3t@host/x", "/api?token=s3cr3t", "Bearer s3cr3t", "no: envs3cr3t!"]
)
def test_secrets_are_struck_out(text, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "envs3cr3t")
    assert "s3cr3t" not in without_secrets(text)
