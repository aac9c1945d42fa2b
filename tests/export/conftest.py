import re
from pathlib import Path

import pytest
from support import ROOT

pytest.importorskip("onnxscript")


@pytest.fixture
def reader():
    """Writes one of the manual's readers to the working folder, and returns its function."""

    def write(name):
        page = (ROOT / "docs/export.md").read_text()
        (code,) = re.findall(rf"```python\n(# {name}.py\n.*?)```", page, re.DOTALL)
        Path(f"{name}.py").write_text(code)
        exec(code, names := {})
        return names[name]

    return write
