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
