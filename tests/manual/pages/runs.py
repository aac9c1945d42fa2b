from pathlib import Path

from support import write_config


def prepare():
    write_config("housing.yaml", epochs=1)


def check(names):
    assert len(list(Path("runs").rglob("model.safetensors"))) == 2
    assert not list(Path("runs").rglob("checkpoints"))
    assert list(Path("runs/housing/base/seed0/tensorboard").iterdir())
