"""TensorBoard, MLflow and Weights & Biases. Only the sender's process imports their libraries."""

import json
import os
import re
import shutil
import struct
import time
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from stoker.io.files import digest_text
from stoker.runs.folder import read_json
from stoker.runs.trackers.feed import Point, Tracked, Tracker


class TensorBoard(Tracker):
    can_rewind = True

    def __init__(self, run: Tracked, state: dict[str, Any]) -> None:
        from tensorboard.compat.proto import event_pb2, summary_pb2
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb
        from tensorboard.summary.writer.record_writer import RecordWriter

        super().__init__(run, state)
        self._event, self._summary = event_pb2.Event, summary_pb2.Summary
        path = run.folder.path / f"tensorboard/events.out.tfevents.{time.time():.6f}.stoker"
        path.parent.mkdir(exist_ok=True)
        self._writer = RecordWriter(path.open("xb", buffering=0))
        self._write(file_version="brain.Event:2")
        sent = state["sent"]
        if run.resumed_at is not None:
            sent |= {name: min(step, run.resumed_at or -1) for name, step in sent.items()}
        # This hides what was written from that step on. A reader may pass over a folder's first.
        first = max(sent.values(), default=-1) + 1
        self._write(step=first, session_log={"status": "START"})
        if first == 0:
            plain = {k: str(v) if type(v) is list else v for k, v in run.parameters.items()}
            self._write(summary=hparams_pb(plain, trial_id=state["id"]))

    def send(self, points: Sequence[Point]) -> None:
        for point in points:
            value = {"tag": point.name, **self._content(point.value)}
            self._write(step=point.step, summary=self._summary(value=[value]))

    def close(self, status: str) -> None:
        self._writer.close()

    def _write(self, **event: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), **event).SerializeToString())

    @staticmethod
    def _content(value: float | Path) -> dict[str, Any]:
        if not isinstance(value, Path):
            return {"simple_value": value}
        if value.suffix == ".png":
            width, height = struct.unpack(">II", (content := value.read_bytes())[16:24])
            return {"image": {"width": width, "height": height, "encoded_image_string": content}}
        if value.suffix == ".txt":
            lines = value.read_bytes().splitlines()
            block = b"\n".join(b"    " + line for line in lines)  # so that it is not Markdown
            tensor = {"dtype": "DT_STRING", "string_val": [block]}
            return {"tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
        edges, counts = map(read_json(value).get, ("edges", "counts"))
        bins = [((a + b) / 2, n) for (a, b), n in zip(pairwise(edges), counts, strict=True)]
        sums = {
            name: sum(count * middle**power for middle, count in bins)
            for power, name in enumerate(("num", "sum", "sum_squares"))
        }
        limits = {"min": edges[0], "max": edges[-1], "bucket_limit": edges[1:]}
        return {"histo": {"bucket": counts, **limits, **sums}}


class MLflow(Tracker):
    def __init__(self, run: Tracked, state: dict[str, Any]) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param
        from mlflow.exceptions import MlflowException

        super().__init__(run, state)
        self._client = client = MlflowClient(self._address())
        name = self._experiment(run.options) or run.project
        try:
            found = client.get_experiment_by_name(name)
            home = found.experiment_id if found else client.create_experiment(name)
        except MlflowException as error:  # another command may just have made it
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            home = client.get_experiment_by_name(name).experiment_id
        # By a tag, as a kill may come between making the record and noting MLflow's own id.
        records = client.search_runs([home], f"tags.`stoker.id` = '{state['id']}'")
        if not records:
            tags = {f"stoker.{key}": v for key, v in {**run.tags, "id": state["id"]}.items()}
            records, state["sent"] = [client.create_run(home, None, tags, run.name)], {}
        self._id, held = records[0].info.run_id, records[0].data
        client.update_run(self._id, "RUNNING")
        for key in held.metrics:  # it may have stored a batch that was never confirmed
            state["sent"][key] = max(each.step for each in client.get_metric_history(self._id, key))
        spelled = {self.spell(key): str(value)[:6000] for key, value in run.parameters.items()}
        new = [Param(key, value) for key, value in spelled.items() if key not in held.params]
        client.log_batch(self._id, params=new, synchronous=True)  # it refuses to change one

    @staticmethod
    def _address() -> str | None:
        """MLflow's own default is a database, which its slim package cannot open."""
        is_slim = find_spec("sqlalchemy") is None
        own = Path("mlruns").absolute().as_uri() if is_slim else None
        return os.environ.get("MLFLOW_TRACKING_URI") or own

    @staticmethod
    def _experiment(options: Mapping[str, Any]) -> str | None:
        return options["experiment"] or os.environ.get("MLFLOW_EXPERIMENT_NAME")

    @staticmethod
    def destination(options: Mapping[str, Any]) -> str:
        return f"{MLflow._address() or Path.cwd()} {MLflow._experiment(options)}"

    @staticmethod
    def spell(name: str) -> str:
        """Its file store makes a path of a name, so `a/b` and `a/b/c` could not both be held."""
        section, slash, rest = name.partition("/")
        name = section + slash + rest.replace("/", ".")
        safe = re.sub(r"[^\w.\- /]|^\.|(?<=/)\.", "_", name).encode()[:200].decode(errors="ignore")
        return name if safe == name else f"{safe}-{digest_text(name)[:6]}"

    def send(self, points: Sequence[Point]) -> None:
        from mlflow.entities import Metric

        now, numbers = round(time.time() * 1000), []
        for each in points:
            if isinstance(each.value, Path):
                self._client.log_artifact(self._id, str(each.value), "media")
            else:
                numbers.append(Metric(each.name, each.value, now, each.step))
        self._client.log_batch(self._id, metrics=numbers, synchronous=True)

    def close(self, status: str) -> None:
        ending = {"finished": "FINISHED", "failed": "FAILED"}.get(status, "KILLED")
        self._client.set_terminated(self._id, ending)


class WeightsAndBiases(Tracker):
    """It takes rows into a queue, so they are known to be stored only once it has been closed."""

    def __init__(self, run: Tracked, state: dict[str, Any]) -> None:
        import wandb

        super().__init__(run, state)
        self._wandb = wandb
        # All these would describe the sender's process, and might quote its environment.
        unwanted = ("disable_git", "disable_code", "x_disable_meta", "x_disable_stats")
        settings = dict.fromkeys(unwanted, True) | {"x_save_requirements": False}
        self._record = record = wandb.init(
            id=state["id"],
            resume="allow",
            reinit="create_new",
            project=re.sub(r"[/\\#?%:]", "_", self._project(run.options) or run.project)[:128],
            name=run.name,
            group=os.environ.get("WANDB_RUN_GROUP") or run.name.rpartition("/")[0][:128] or None,
            config={**run.parameters, **{f"stoker.{key}": v for key, v in run.tags.items()}},
            allow_val_change=True,
            settings=wandb.Settings(console="off", silent=True, **settings),
        )
        home = Path(record.dir).parent
        if (unclosed := state.get("open")) and record.offline:
            state["sent"], state["next"] = unclosed["sent"], unclosed["next"]
            for earlier in home.parent.glob(f"offline-run-*-{record.id}*"):
                if earlier.name == unclosed["folder"] != home.name:
                    shutil.rmtree(earlier)
        elif not record.offline:  # the server says how far it has got
            state["next"] = record.step
            if unclosed or not record.resumed:
                state["sent"] = {k: min(v, record.step - 1) for k, v in state["sent"].items()}
        first = state.setdefault("next", 0)
        state["open"] = {"folder": home.name, "sent": dict(state["sent"]), "next": first}
        record.define_metric("*", step_metric="step")
        self._last: int | None = None

    @staticmethod
    def _project(options: Mapping[str, Any]) -> str | None:
        return options["project"] or os.environ.get("WANDB_PROJECT")

    @staticmethod
    def destination(options: Mapping[str, Any]) -> str:
        homes = [os.environ.get(name) for name in ("WANDB_BASE_URL", "WANDB_ENTITY")]
        is_off = os.environ.get("WANDB_MODE") == "disabled"
        return json.dumps([*homes, WeightsAndBiases._project(options), is_off])

    def send(self, points: Sequence[Point]) -> None:
        for step, group in groupby(sorted(points, key=lambda p: p.step), lambda p: p.step):
            # Its own count must rise, so it runs ahead where a closed step gets more names.
            if step != self._last:
                self._last, self.state["next"] = step, max(step, self.state["next"]) + 1
            row = {each.name: self._content(each.value) for each in group}
            self._record.log(row | {"step": step}, step=self.state["next"] - 1, commit=False)

    def close(self, status: str) -> None:
        self._record.finish(exit_code=int(status not in ("finished", "pruned")))
        del self.state["open"]

    def abandon(self) -> None:
        self._record.finish(exit_code=1)

    def _content(self, value: float | Path) -> Any:
        if not isinstance(value, Path):
            return value
        if value.suffix == ".png":
            return self._wandb.Image(str(value))
        if value.suffix == ".txt":
            return value.read_text("utf-8")
        saved = read_json(value)
        return self._wandb.Histogram(np_histogram=(saved["counts"], saved["edges"]))


SERVICES: Mapping[str, type[Tracker]] = {
    "tensorboard": TensorBoard,
    "mlflow": MLflow,
    "wandb": WeightsAndBiases,
}
