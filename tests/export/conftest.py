import runpy
import shutil

import pytest
from support import ROOT

pytest.importorskip("onnxscript")


@pytest.fixture
def reader():
    """Copies a reader of examples/onnx to the working folder, and returns its function."""
    return lambda name: runpy.run_path(shutil.copy(ROOT / f"examples/onnx/{name}.py", "."))[name]
