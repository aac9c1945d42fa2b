"""A callback that logs to MLflow, in a local folder. A resumed run goes on in the same record."""

import os
from pathlib import Path

import stoker


class MLflow(stoker.Callback):
    def __init__(self, store, experiment):
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # read when mlflow is imported
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        from mlflow import MlflowClient

        self.client = MlflowClient(Path(store).absolute().as_uri())
        self.experiment, self.run_id, self.status = experiment, None, "KILLED"

    def on_start(self, event):
        if self.run_id is None:
            found = self.client.get_experiment_by_name(self.experiment)
            home = found.experiment_id if found else self.client.create_experiment(self.experiment)
            name = "/".join(event.directory.parts[-3:])
            self.run_id = self.client.create_run(home, run_name=name).info.run_id
            self.client.log_artifact(self.run_id, event.directory / "config.yaml")
        self.client.update_run(self.run_id, "RUNNING")

    def on_log(self, event):
        for name, value in event.metrics.items():
            self.client.log_metric(self.run_id, f"{event.split}/{name}", value, step=event.step)

    def on_eval(self, event):
        self.on_log(event)

    def on_end(self, event):
        self.status = "FINISHED"

    def close(self):
        if self.run_id is not None:
            self.client.set_terminated(self.run_id, self.status)

    def state_dict(self):
        return {"run_id": self.run_id}

    def load_state_dict(self, state):
        self.run_id = state["run_id"]
