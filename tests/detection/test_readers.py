import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import cli

from stoker.errors import ConfigError, DataError
from stoker.experiment.build import prepare_data
from stoker.experiment.plan import resolve
from stoker.tasks.prepare import OpenData


def write_voc(pictures, folder="Annotations"):
    Path(folder).mkdir(exist_ok=True)
    for name, width, height, boxes in pictures:
        objects = "".join(
            f"<object><name> {label} </name><difficult>{len(extra)}</difficult><part><bndbox>"
            f"<xmin>1</xmin></bndbox></part><bndbox><xmin>{x}</xmin><ymin>{y}.0</ymin>"
            f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
            for label, x, y, right, bottom, *extra in boxes
        )
        size = f"<size><width>{width}</width><height>{height}</height></size>"
        text = f"<annotation><filename>old name.jpg</filename>{size}{objects}</annotation>"
        Path(folder, name).with_suffix(".xml").write_text(text)
    return "."


def write_yolo(pictures, names="names: [ball, crate]"):
    Path("labels").mkdir(exist_ok=True)
    Path("data.yaml").write_text(f"train: images\n{names}")
    for name, width, height, boxes in pictures:
        lines = [
            f"{int(label == 'crate')} {(x + r) / 2 / width} {(y + b) / 2 / height}\t"
            f"{(r - x) / width} {(b - y) / height}\r\n"
            for label, x, y, r, b in boxes
        ]
        if lines:
            Path("labels", name).with_suffix(".txt").write_text("".join(lines) + "\n", "utf-8-sig")
    return "images"


def config(train, **data):
    return resolve({"task": "detection", "data": {"train": str(train), "valid": None} | data}, ())


def read(train, **data):
    return prepare_data(config(train, **data))


def boxes_of(parts, split="train"):
    names = parts.family.state.classes
    return [
        (
            scene.name,
            *scene.size[::-1],
            [(names[n], *box.round(6)) for n, box in zip(scene.labels, scene.boxes, strict=True)],
        )
        for scene in parts.splits[split].data.images
    ]


def test_every_format_gives_the_same_boxes(shapes, write_coco):
    pictures = shapes()
    Path("list.txt").write_text("".join(f".\\images\\{name}\n" for name, *_ in pictures))
    assert boxes_of(read(write_yolo(pictures))) == pictures
    assert boxes_of(read(write_coco(pictures))) == pictures
    Path("boxes.json.gz").write_bytes(gzip.compress(Path("boxes.json").read_bytes()))
    assert boxes_of(read("boxes.json.gz")) == pictures
    assert boxes_of(read(write_voc(pictures))) == pictures
    assert [each[1:] for each in boxes_of(read("list.txt"))] == [each[1:] for each in pictures]
    Path("ImageSets/Main").mkdir(parents=True)
    Path("ImageSets/Main/train.txt").write_text("p3\r\n\r\np1\r\n")
    assert boxes_of(read("ImageSets/Main/train.txt")) == [pictures[3], pictures[1]]


def test_classes_are_bound_by_name(shapes, write_coco):
    pictures = shapes()
    other = write_coco(pictures, "other.json", {"crate": "a", "unused": "b", "ball": "c"})
    parts = read(write_coco(pictures), test=str(other))
    assert boxes_of(parts, "test") == pictures and parts.family.state.categories == {
        "ball": 7,
        "crate": 90,
    }
    assert "6 image(s) of test are also in train" in parts.notes[0]
    assert read("boxes.json", labels={"crate": "ball"}).family.state.categories == {"ball": 7}
    with pytest.raises(ConfigError, match="crate"):
        read("boxes.json", labels={"crat": "ball"})
    write_coco([(*pictures[0][:3], [("cone", 1, 1, 9, 9)])], other, {"cone": 7})
    with pytest.raises(DataError, match=r"p0\.png has a box of the class 'cone'"):
        read("boxes.json", test=str(other))
    named = read(write_yolo(pictures, names=""), labels=["ball", "crate", "cone"])
    assert boxes_of(named) == pictures


def test_flags_are_kept_and_boxes_without_area_counted(shapes, write_coco):
    boxes = [("ball", 5, 5, 5, 20), ("ball", 90, 5, 99, 20), ("ball", -4, 2, 10, 120)]
    flagged = [("ball", 1, 1, 9, 9, {"iscrowd": 1, "area": 30})]
    first = shapes(1)[0][:3]
    coco = read(write_coco([(*first, boxes + flagged)]))
    voc = read(write_voc([(*first, boxes + flagged)]))
    for parts in (coco, voc):
        assert parts.splits["train"].data.images[0].boxes.tolist() == [
            [0, 2, 10, 100],
            [1, 1, 9, 9],
        ]
        assert "Dropped 2 box(es) with no area, in 'p0.png'." in parts.notes
    (scene,) = coco.splits["train"].data.images
    assert scene.crowd.tolist() == [False, True] and scene.areas.tolist() == [980, 30]
    assert voc.splits["train"].data.images[0].difficult.tolist() == [False, True]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_follow_the_exif_orientation(write_coco, orientation):
    stored, exif = np.zeros((40, 64), np.uint8), Image.Exif()
    stored[8:16, 16:40], exif[274] = 255, orientation
    Image.fromarray(stored).save("turned.jpg", exif=exif, quality=100)
    labelled = ("turned.jpg", 64, 40, [("ball", 16, 8, 40, 16)])
    if orientation > 4:  # the box fits both ways, and tools that state this size draw in both
        with pytest.raises(DataError, match=r"EXIF turns .*turned\.jpg.*data\.box_frame"):
            read(write_coco([labelled]))
    (scene,) = read(write_coco([labelled]), box_frame="stored").splits["train"].data.images
    rows, columns = np.nonzero(np.asarray(scene.picture(64))[..., 0] > 127)
    seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert scene.boxes.tolist() == [seen] and scene.size == ((40, 64), (64, 40))[orientation > 4]
    on_screen = ("turned.jpg", *scene.size[::-1], [("ball", *map(int, seen))])
    assert boxes_of(read(write_coco([on_screen]))) == [on_screen]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 40 30 10 10", "line 1: 40 is too large"),
        ("0,0.5,0.5,0.1,0.1", "line 1: expected numbers"),
        ("0 .5 .5 .1 .1 .9", "expected `class x y width height`"),
        ("2 .5 .5 .1 .1", "2 is not the number of a class"),
        ("0 nan .5 .1 .1", "expected numbers"),
    ],
)
def test_a_bad_line_is_named(shapes, line, message):
    source = write_yolo(shapes(2))
    Path("labels/p1.txt").write_text(line)
    with pytest.raises(DataError, match=f"p1.txt.*{message}"):
        read(source)


def test_bad_files_are_named(shapes, write_coco):
    pictures = shapes(4)
    with pytest.raises(DataError, match=r"p0\.png is 80×100 pixels.* image of 160×200"):
        read(write_coco([("p0.png", 160, 200, pictures[0][3])]))
    document = json.loads(write_coco(pictures).read_text())
    Path("stray.json").write_text(json.dumps(document | {"images": document["images"][1:]}))
    with pytest.raises(DataError, match=r"annotation 1: its image_id, 'id-p0\.png', is not"):
        read("stray.json")
    with pytest.raises(DataError, match="the category 3 has no name"):
        read(write_coco(pictures, "blank.json", {"ball": 1, "crate": 2, " ": 3}))
    Path("images/p1.png").write_text("")
    with pytest.raises(DataError, match=r"cannot be read.*\n.*p1\.png: empty"):
        read("boxes.json")
    Path("images/p1.png").unlink()
    with pytest.raises(DataError, match=r"1 of the 4 images .* missing: .*p1\.png"):
        read("boxes.json")
    assert "p1.txt" in read(write_yolo(pictures)).notes[0]
    with pytest.raises(DataError, match=r"1 of the 4 images .* missing: .*p1"):
        read(write_voc(pictures))
    Path("Annotations/p0.xml").write_text("<annotation>")
    with pytest.raises(DataError, match=r"p0\.xml as XML"):
        read(".")


@pytest.mark.parametrize("format", ["coco", "voc", "yolo"])
def test_identity_follows_content_and_not_place(shapes, write_coco, format, monkeypatch):
    Path("here").mkdir()
    monkeypatch.chdir("here")
    write = {"coco": write_coco, "voc": write_voc, "yolo": write_yolo}[format]
    pictures = shapes(2)
    source = write(pictures)
    digest = OpenData(config(source)).digests()
    shutil.copytree(".", "../there")
    assert OpenData(config(Path("../there", source))).digests() == digest
    write([(*pictures[0][:3], [("ball", 1, 1, 9, 9)]), pictures[1]])
    assert OpenData(config(source)).digests() != digest
    write(pictures)
    assert OpenData(config(source)).digests() == digest
    shapes(2, seed=1)
    assert OpenData(config(source)).digests() != digest


def test_init_finds_the_splits(shapes, write_coco):
    Path("set/annotations").mkdir(parents=True)
    for split in ("train2017", "val2017"):
        write_coco(shapes(4, f"set/{split}"), f"set/annotations/instances_{split}.json")
    write_yolo(shapes())
    for source, sizes in (("set", [4, 4]), ("data.yaml", [5, 1])):
        assert cli("init", "detection", source, "-o", made := f"{sizes[0]}.yaml").exit_code == 0
        assert "2 classes: 'ball', 'crate'" in Path(made).read_text()
        assert [len(each.data) for each in prepare_data(resolve(made, ())).splits.values()] == sizes
