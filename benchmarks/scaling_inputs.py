"""Made-up data of any size, written into the current folder. Each function returns a config."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.gallery import write_pairs
from benchmarks.skeleton_direct import skeleton_text

_DISTINCT = 16  # of pictures and clips, which are slow to make
SHORT = {"steps": 3, "device": "cpu"}


def table(rows=2000, columns=8, *, classes=0, categories=0, ids=False, name="table.csv") -> dict:
    random = np.random.default_rng(0)
    numbers = random.standard_normal((rows, columns)).round(4)
    extra = {"y": numbers[:, :4].sum(1).round(4)}
    data = {"train": name, "target": "y", "valid": 0.1, "test": 0.1}
    if classes:
        extra["y"] = [f"class {n}" for n in random.permutation(rows) % classes]
    if categories:
        extra["town"] = [f"town {n}" for n in random.permutation(rows) % categories]
        data["types"] = {"town": "category"}
    if ids:
        extra["key"], data["id"] = [random.bytes(32).hex() for _ in range(rows)], "key"
    frame = pd.concat([pd.DataFrame(numbers).add_prefix("x"), pd.DataFrame(extra)], axis=1)
    writers = {".csv": frame.to_csv, ".parquet": frame.to_parquet, ".xlsx": frame.to_excel}
    writers[Path(name).suffix](name, index=False)
    return {"task": "tabular", "data": data, "model": {"type": "mlp", "hidden": [32]}} | SHORT


def _sentences(count: int) -> list[str]:
    words = np.random.default_rng(0).zipf(1.3, (count, 12)) % 20_000
    return [" ".join(f"w{word}" for word in row) for row in words]


def typed_column(rows: int, kind: str) -> dict:
    """A table with one more column, `extra`, of a type that takes work to read."""
    config, random = table(rows), np.random.default_rng(0)
    elements = ["Li", "O", "Na", "Mg", "Al", "Si", "S", "Ca", "Ti", "Fe", "Cu", "Zn"]
    parts = np.char.add(
        random.choice(elements, (rows, 3)), random.integers(1, 9, (rows, 3)).astype(str)
    )
    moments = pd.to_datetime(random.integers(1.5e9, 1.7e9, rows), unit="s")
    cells = {
        "text": lambda: _sentences(rows),
        "composition": lambda: ["".join(row) for row in parts],
        "time": lambda: moments.strftime("%H:%M:%S"),
        "date": lambda: moments.strftime("%Y-%m-%d"),
    }[kind]()
    pd.read_csv("table.csv").assign(extra=cells).to_csv("table.csv", index=False)
    config["data"]["types"] = {"extra": kind}
    return config


def texts(rows: int) -> dict:
    import tokenizers
    import transformers

    words = ["[PAD]", "[UNK]", *(f"w{n}" for n in range(1000))]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")
    tokenizer.save_pretrained("bert")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained("bert")
    frame = pd.DataFrame({"text": _sentences(rows), "y": [f"topic {n % 5}" for n in range(rows)]})
    frame.to_csv("texts.csv", index=False)
    data = {"train": "texts.csv", "text": "text", "target": "y"}
    return {"task": "text", "data": data, "model": "bert"} | SHORT


def crystals(count: int) -> dict:
    from ase.build import bulk

    random, pairs = np.random.default_rng(0), ("NaCl", "MgO", "KBr", "CaS")
    Path("crystals").mkdir()
    files, sides = [f"crystals/{n}.cif" for n in range(count)], random.uniform(4, 7, count)
    for file, side in zip(files, sides, strict=True):
        bulk(random.choice(pairs), "rocksalt", a=side, cubic=True).write(file)
    pd.DataFrame({"file": files, "y": sides**-2}).to_csv("crystals.csv", index=False)
    return {"task": "crystal", "data": {"train": "crystals.csv", "target": "y"}} | SHORT


def pictures(paths: list[Path]) -> None:
    random, files = np.random.default_rng(0), []
    for _ in range(_DISTINCT):
        image = Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8))
        image.resize((160, 120), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files[number % _DISTINCT] + b"%d" % number)


def image_folder(files: int, classes=10) -> dict:
    pictures([Path("images", f"class{n % classes}", f"{n}.jpg") for n in range(files)])
    data = {"train": "images", "size": 32, "valid": 0.1}
    return {"task": "image", "data": data, "model": "cnn", "batch_size": 16} | SHORT


def coco(boxes: int, each=50) -> dict:
    random, names = np.random.default_rng(0), [f"{n}.jpg" for n in range(boxes // each)]
    pictures([Path("images", name) for name in names])
    document = {
        "images": [
            {"id": n, "file_name": name, "width": 160, "height": 120}
            for n, name in enumerate(names)
        ],
        "annotations": [
            {"id": n, "image_id": n // each, "category_id": n % 80, "bbox": box}
            | {"area": box[2] * box[3], "iscrowd": 0, "segmentation": [box * 12]}
            for n, box in enumerate(random.uniform(5, 55, (boxes, 4)).round(2).tolist())
        ],
        "categories": [{"id": n, "name": f"thing {n}"} for n in range(80)],
    }
    Path("boxes.json").write_text(json.dumps(document))
    return {"task": "detection", "data": {"train": "boxes.json", "valid": 0.1, "size": 64}}


def skeletons(files: int) -> dict:
    random = np.random.default_rng(0)
    texts = [skeleton_text(random.normal(0, 0.3, (40, 1, 25, 3))) for _ in range(_DISTINCT)]
    Path("clips").mkdir()
    for number in range(files):
        name = f"S001C001P{number // 10:03d}R001A{number % 10 + 1:03d}.skeleton"
        Path("clips", name).write_text(texts[number % _DISTINCT])
    return {"task": "skeleton", "data": {"train": "clips", "frames": 32, "valid": 0.1}}


def pairs(count: int) -> dict:
    write_pairs(Path("pairs.npz"), count, labelled=False)
    views = {view: f"pairs.npz:{view}" for view in ("image", "text")}
    return {"task": "retrieval", "data": {"train": {"views": views}, "valid": 0.1}} | SHORT
