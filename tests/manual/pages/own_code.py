def check(names):
    assert names["embeddings"].shape == (500, 32)
