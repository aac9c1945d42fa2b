from pathlib import Path

from support import mlp, regression, write_config


def prepare():
    write_config("housing.yaml", epochs=1)
    return dict(zip(("X", "y"), regression(), strict=True), model=mlp())


def check(names):
    assert list(Path("runs/housing/base/seed0/tensorboard").iterdir())
    assert list(names["history"].query("split == 'callback'")["metric"]) == ["weight_norm"] * 2
    assert len(list(Path("looked/media").iterdir())) == 6
