"""A detector's config can name code for transformers to run. It never does, nor asks to."""

import json
from pathlib import Path

import pytest

import stoker


@pytest.fixture(autouse=True)
def eager_user(monkeypatch, tiny):
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail(f"asked: {prompt}"))
    Path("Tiny/own.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    yield
    assert not Path("ran").exists()


def edit(file, change):
    Path(file).write_text(json.dumps(change(json.loads(Path(file).read_text()))))


def test_a_folder_that_needs_its_own_code_is_refused(train):
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    edit("Tiny/config.json", lambda config: config | own)
    with pytest.raises(stoker.ConfigError, match=r"cannot load .* custom code"):
        train()


def test_a_runs_saved_architecture_names_no_class_and_no_kernel(train, monkeypatch):
    run = train().directory
    expected = stoker.load(run).evaluate()
    monkeypatch.setattr(
        "transformers.modeling_utils.lazy_import_flash_attention",
        lambda name, **_: pytest.fail(f"fetched {name}"),
    )
    own = {"auto_map": {"AutoModelForObjectDetection": "own.Model"}, "attn_implementation": "a/b"}
    edit(
        run / "inputs.json", lambda inputs: inputs | {"architecture": inputs["architecture"] | own}
    )
    edit(run / "run.json", lambda record: record | {"checksums": {}})  # as its crafter would
    assert stoker.load(run).evaluate() == expected
