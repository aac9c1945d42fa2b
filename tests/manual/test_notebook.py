"""What a real Jupyter kernel shows."""

import json
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from support import write_config

CELLS = {
    "start": """
import sys, time, torch, stoker
streams = sys.stdout, sys.stderr
X = torch.randn(400, 4)
class Slow(stoker.Callback):
    def on_step(self, event):
        time.sleep(0.002)
""",
    "fit": """
trainer = stoker.Trainer(torch.nn.Linear(4, 1), epochs=40, callbacks=[Slow()], directory="a<b")
trainer.fit((X, X.sum(1)), valid=0.2)
""",
    "quiet": "_ = stoker.Trainer(torch.nn.Linear(4, 1), epochs=1, verbose=0).fit((X, X.sum(1)))",
    "seeds": "stoker.train('houses.yaml', {'seeds': 3})",
    "mistake": "stoker.Trainer(trainer.model, epoch=3)",
    "hub": "import tqdm.auto; assert (sys.stdout, sys.stderr) == streams",
}


class Watching(NotebookClient):
    def process_message(self, message, cell, index):
        if "display_data" in message["msg_type"]:
            cell.metadata.setdefault("drawn", []).append(message["content"]["data"])
        return super().process_message(message, cell, index)


def test_progress_and_results_in_a_kernel(tmp_path, monkeypatch):
    write_config()
    Path("kernels/own").mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    Path("kernels/own/kernel.json").write_text(json.dumps({"argv": command, "display_name": "own"}))
    for name in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, CELLS.values())])
    notebook.cells[list(CELLS).index("mistake")].metadata["tags"] = ["raises-exception"]
    Watching(notebook, kernel_name="own", timeout=600, startup_timeout=600).execute()
    cells = dict(zip(CELLS, notebook.cells, strict=True))

    assert [
        out for cell in notebook.cells for out in cell.outputs if out.get("name") == "stderr"
    ] == []
    assert cells["quiet"].outputs == []

    *progress, result = cells["fit"].outputs
    lines = "".join(out.get("text", "") for out in progress).splitlines()
    assert len(lines) <= 6 and lines[-1] == "Results are in a<b"
    (bar,) = [out for out in progress if out.output_type == "display_data"]
    *drawn, last = cells["fit"].metadata["drawn"]
    assert 2 <= len(drawn) < 400 and "<progress" in drawn[-1]["text/html"]
    assert "valid loss" in drawn[-1]["text/plain"] and bar.data == last
    assert "<table" in result.data["text/html"] and "a&lt;b finished" in result.data["text/html"]

    call, message = cells["mistake"].outputs[0].traceback
    assert call.endswith("epoch=3)") and "Did you mean 'epochs'" in message

    listed = cells["seeds"].outputs[-1].data["text/plain"].splitlines()
    assert len(listed) == 3 and "seed2 finished" in listed[2] and "rmse" in listed[2]
