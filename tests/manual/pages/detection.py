import json
from pathlib import Path

from PIL import Image

SMALL = {"type": "rtdetr", "pretrained": False, "queries": 10, "decoder_layers": 1}
QUICK = {"model": SMALL, "steps": 1, "data.size": 64, "data.valid": None}


def prepare():
    for folder in ("cells", "new"):
        Path(folder).mkdir()
        for number in range(2):
            Image.new("RGB", (64, 64), (number, 0, 0)).save(f"{folder}/{number}.png")
    Path("cells/classes.txt").write_text("cell\n")
    for number in range(2):
        Path(f"cells/{number}.txt").write_text("0 0.5 0.5 0.2 0.2\n")


def check(names):
    assert {box["category"] for box in json.loads(Path("boxes.json").read_text())} == {"cell"}
    assert len(list(Path("drawn").iterdir())) == 2
