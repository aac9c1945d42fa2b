from pathlib import Path


def check(names):
    assert names["embeddings"].shape == (500, 32)
    assert list(Path("runs/looked/media").iterdir())
    curves = names["result"].history.pivot(
        index="step", columns=["split", "metric"], values="value"
    )
    assert curves["valid", "r2"].count() == 5
