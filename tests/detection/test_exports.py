"""Data as labelling tools save it, and boxes that cannot be meant as their format says."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from faster_coco_eval import COCO, COCOeval_faster
from PIL import Image, ImageDraw
from support import cli

import stoker
from stoker.errors import ConfigError, DataError
from stoker.experiment.build import prepare_data
from stoker.experiment.plan import resolve
from stoker.tasks.detection import data as opening
from stoker.tasks.detection.formats.descriptions import Description

WIDTH, HEIGHT = 320, 240
CENTRE = [80, 60, 240, 180]
NAMES = ["cod", "eel"]


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content))
    return str(path)


def photo(path, turn=1):
    """No two are alike."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    exif, random = Image.Exif(), np.random.default_rng(list(str(path).encode()))
    exif[274] = turn
    patches = Image.fromarray(random.integers(256, size=(6, 8, 3), dtype=np.uint8))
    patches.resize((WIDTH, HEIGHT)).save(path, exif=exif)


def coco(path, files, boxes=([80, 60, 160, 120],), ids=(1, 2), each=None, **more):
    """Every image has all the boxes, which are of cod."""
    size = {"width": WIDTH, "height": HEIGHT}
    images = [{"id": 10 + n, "file_name": name, **size} for n, name in enumerate(files)]
    pairs = enumerate(((image["id"], box) for image in images for box in boxes), 1)
    annotations = [
        {"id": n, "image_id": image, "category_id": ids[0], "bbox": box, "iscrowd": 0}
        | (each or {})
        for n, (image, box) in pairs
    ]
    categories = [{"id": n, "name": name} for n, name in zip(ids, NAMES, strict=False)]
    return write(
        path, {"images": images, "annotations": annotations, "categories": categories} | more
    )


def voc(path, boxes=(CENTRE,), more=""):
    tags = ("xmin", "ymin", "xmax", "ymax")
    sides = ("".join(f"<{t}>{v}</{t}>" for t, v in zip(tags, box, strict=True)) for box in boxes)
    parts = [f"<bndbox>{each}</bndbox>{more}" for each in sides] or [more]
    objects = "".join(f"<object><name>cod</name>{part}</object>" for part in parts)
    write(path, f"<annotation>{objects}</annotation>")


def yolo(image, label, text="0 0.5 0.5 0.5 0.5"):
    photo(image)
    write(label, text)


def read(train, **data):
    section = {"train": str(train), "valid": None} | data
    return prepare_data(resolve({"task": "detection", "data": section}, ()))


def boxes(prepared, split="train"):
    return np.concatenate([image.boxes for image in prepared.splits[split].data.images])


def sizes(prepared):
    return [len(each.data) for each in prepared.splits.values()]


class Centre(torch.nn.Module):
    """Finds the first class in the middle of every image."""

    def __init__(self, num_classes):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.linspace(5, -5, num_classes)[None, None])

    def forward(self, images, labels=None):
        logits, found = (
            self.logits.expand(len(images), -1, -1),
            torch.full((len(images), 1, 4), 0.5),
        )
        return {"logits": logits, "pred_boxes": found, "loss": self.logits.sum() * 0}


def train(config, **overrides):
    quick = {"model": Centre, "steps": 1, "workers": 0, "data.size": 32}
    config = config if isinstance(config, str) else {"task": "detection", "data": config}
    (result,) = stoker.train(config, quick | overrides, verbose=0)
    return result, stoker.load(result.directory, model=Centre)


# Each writes an export to `set`, with these files in each split, and returns what is to be scored.
def cvat_coco(splits):
    for split, files in zip(("Train", "Validation"), splits, strict=True):
        for name in files:
            photo(f"set/images/{split}/{name}")
        more = {"segmentation": [], "attributes": {"occluded": False, "rotation": 0.0}}
        last = coco(f"set/annotations/instances_{split}.json", files, each=more)
    return last


def cvat_voc(splits):
    for split, files in zip(("Train", "Validation"), splits, strict=True):
        for name in files:
            photo(f"set/JPEGImages/{split}/{name}")
            voc(f"set/Annotations/{split}/{name[:-4]}.xml")
        last = write(
            f"set/ImageSets/Main/{split}.txt", "\n".join(f"{split}/{n[:-4]}" for n in files)
        )
    return last


def cvat_darknet(splits):
    write("set/obj.names", "cod\neel\n")
    write(
        "set/obj.data",
        "classes = 2\ntrain = data/Train.txt\nvalid = data/Validation.txt\nnames = data/obj.names",
    )
    for split, files in zip(("Train", "Validation"), splits, strict=True):
        for name in files:
            yolo(f"set/obj_{split}_data/{name}", f"set/obj_{split}_data/{name[:-4]}.txt")
        last = write(f"set/{split}.txt", "\n".join(f"data/obj_{split}_data/{n}" for n in files))
    return last


def cvat_ultralytics(splits):
    for split, files in zip(("Train", "Validation"), splits, strict=True):
        for name in files:
            yolo(f"set/images/{split}/{name}", f"set/labels/{split}/{name[:-4]}.txt")
        write(f"set/{split}.txt", "\n".join(f"data/images/{split}/{name}" for name in files))
    text = "Train: Train.txt\nValidation: Validation.txt\nnames: {0: cod, 1: eel}\npath: ."
    return write("set/data.yaml", text)


def roboflow_coco(splits):
    heading = {"id": 0, "name": "fish", "supercategory": "none"}
    kinds = [{"id": n, "name": name, "supercategory": "fish"} for n, name in enumerate(NAMES, 1)]
    for split, files in zip(("train", "valid"), splits, strict=True):
        for name in files:
            photo(f"set/{split}/{name}")
        coco(f"set/{split}/_annotations.coco.json", files, categories=[heading, *kinds])
    return "set/valid"


def roboflow_voc(splits):
    for split, files in zip(("train", "valid"), splits, strict=True):
        for name in files:
            photo(f"set/{split}/{name}")
            voc(f"set/{split}/{name[:-4]}.xml")
    return "set/valid"


def roboflow_yolo(splits):
    for split, files in zip(("train", "valid"), splits, strict=True):
        for name in files:
            yolo(f"set/{split}/images/{name}", f"set/{split}/labels/{name[:-4]}.txt")
    yolo("train/images/other.jpg", "train/labels/other.txt")  # where its `..` leads
    places = "train: ../train/images\nval: ../valid/images\ntest: ../test/images"
    write("set/data.yaml", f"{places}\nnc: 2\nnames: ['cod', 'eel']\nroboflow: {{version: 1}}")
    return "set/valid"


def roboflow_darknet(splits):
    for split, files in zip(("train", "valid"), splits, strict=True):
        write(f"set/{split}/_darknet.labels", "cod\neel")
        for name in files:
            yolo(f"set/{split}/{name}", f"set/{split}/{name[:-4]}.txt")
    return "set/valid"


@pytest.mark.parametrize(
    "export",
    [
        *(cvat_coco, cvat_voc, cvat_darknet, cvat_ultralytics),
        *(roboflow_coco, roboflow_voc, roboflow_yolo, roboflow_darknet),
    ],
)
def test_an_export_works_as_saved(export):
    held_out = export([["0.jpg", "1.jpg", "a b.c.jpg"], ["0.jpg", "1.jpg"]])
    assert cli("init", "detection", "set").exit_code == 0
    prepared = prepare_data(resolve("set.yaml", ()))
    assert sizes(prepared) == [3, 2] and prepared.family.state.classes in (NAMES, ["cod"])
    assert boxes(prepared).tolist() == [CENTRE] * 3
    assert not [note for note in prepared.notes if "no box to train on" not in note]
    result, model = train("set.yaml")
    assert result.metrics["valid"]["map/cod"] == model.evaluate(held_out)["map/cod"] == 1
    assert len({box["image_id"] for box in model.predict(held_out)}) == 2


@pytest.mark.parametrize(
    "start", ["images/", "images\\", "images/1/", "/data/upload/7/", "../../media/upload/7/", ""]
)
def test_label_studio_names_images_as_its_server_has_them(start):
    for name in ("a.jpg", "b.jpg"):
        photo(f"set/images/{name}")
    coco("set/result.json", [f"{start}a.jpg", f"{start}b.jpg"], ids=(0, 1))
    assert boxes(read("set")).tolist() == [CENTRE] * 2


def test_label_studios_other_exports():
    yolo("yolo/images/a.jpg", "yolo/labels/a.txt")
    write("yolo/classes.txt", "cod\neel\n")
    write("yolo/notes.json", {"categories": [{"id": 0, "name": "cod"}], "info": {}})
    photo("voc/images/a.jpg")
    voc("voc/Annotations/a.xml")
    for source in ("yolo", "voc"):
        assert boxes(parts := read(source)).tolist() == [CENTRE]
        assert parts.family.state.classes[0] == "cod"


def test_another_splits_images_do_not_stand_in():
    photo("set/images/0.jpg")
    with pytest.raises(DataError, match="missing"):
        read(coco("set/boxes.json", ["val/0.jpg"]))
    with pytest.raises(DataError, match="missing"):
        read(coco("set/boxes.json", ["north/0.jpg", "south/0.jpg"]))
    coco("set/other.json", ["0.jpg"])
    with pytest.raises(DataError, match=r"several COCO files: 'boxes\.json', 'other\.json'"):
        read("set")


def test_yolo_labels_apart_from_their_images():
    write("set/obj.names", "cod\neel\n")
    write("set/train.txt", "data/obj_train_data/0.png\ndata/obj_train_data/1.png")
    for n in range(2):
        yolo(f"photos/{n}.png", f"set/obj_train_data/{n}.txt")
    photo("photos/unseen.png")
    for source in ("set", "set/obj_train_data", "set/train.txt"):
        parts = read(source, root="photos")
        assert boxes(parts).tolist() == [CENTRE] * 2 and sizes(parts) == [2]
        assert parts.family.state.classes == NAMES


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("train: images/a\nval: [images/b, images/c]", [1, 5]),
        ("train: [images/a, b.txt]\nval: c.txt", [3, 3]),
        ("train: [images/b, b.txt]\nval: images/c/", [2, 3]),
        ("path: images\ntrain: a\nval: b", [1, 2]),
        ("path: ../datasets/set\ntrain: images/a\nval: images/b\ntest:", [1, 2]),
        ("path: /content/drive/images\ntrain: a\nval: b", [1, 2]),
        ("train: /content/set/images/a\nval: C:\\set\\images\\b", [1, 2]),
        ("train: ../images/a\nvalid: ../images/b", [1, 2]),
        ("train: twice.txt\nval: images/b", [2, 2]),
        ("train: images/c\nval: images/c", [2, 1]),
    ],
)
def test_the_forms_of_data_yaml(text, counts):
    for count, part in enumerate("abc", 1):
        for n in range(count):
            yolo(f"set/images/{part}/{n}.jpg", f"set/labels/{part}/{n}.txt")
        write(f"set/{part}.txt", "\n".join(f"./images/{part}/{n}.jpg" for n in range(count)))
    write("set/twice.txt", "images/a/0.jpg\n" * 2)
    write("set/fish.yaml", f"{text}\nnames:\n  1: eel\n  0: cod")
    assert cli("init", "detection", "set/fish.yaml").exit_code == 0
    for config in ("fish.yaml", {"task": "detection", "data": {"train": "set/fish.yaml"}}):
        parts = prepare_data(resolve(config, ()))
        assert sizes(parts) == counts and parts.family.state.classes == NAMES
        assert len({image.id for image in parts.splits["valid"].data.images}) == counts[1]


def test_names_come_from_the_named_file_and_others_must_agree():
    yolo("all/set/images/train/0.jpg", "all/set/labels/train/0.txt")
    yolo("all/cars/images/0.jpg", "all/cars/labels/0.txt")
    write("all/cars.yaml", "train: cars/images\nnames: [van]")
    assert read("all/set/images").family.state.classes == ["0"]
    named = write("all/set/fish.yaml", "train: images/train\nnames: [cod, eel]")
    assert read("all/set/images").family.state.classes == NAMES
    for other, text in (
        ("all/set/a.yaml", "names: [eel, cod]"),
        ("all/set/labels/train/classes.txt", "eel"),
    ):
        write(other, text)
        with pytest.raises(DataError, match=r"Class 0 is 'eel' in .*, but 'cod' in .*fish\.yaml"):
            read("all/set/images/train")
        assert read(named).family.state.classes == NAMES
        Path(other).unlink()
    with pytest.raises(DataError, match="`nc` is 3, but there are 2"):
        read(write(named, "train: images/train\nnc: 3\nnames: [cod, eel]"))
    with pytest.raises(DataError, match="the class 1 has no name"):
        read(write(named, "train: images/train\nnames: {0: cod, 1: }"))
    with pytest.raises(DataError, match=r"there is no .*val, its `val`"):
        read(write(named, "train: images/train\nval: images/val"), valid=named)


def random_corners(seed, count=12):
    random = np.random.default_rng(seed)
    sides = random.uniform(0.1, 0.5, (count, 2))
    starts = random.random((count, 2)) * (1 - sides)
    return np.hstack([starts, starts + sides]) * [WIDTH, HEIGHT, WIDTH, HEIGHT]


@pytest.mark.parametrize("unit", ["pixel", "fraction", "percent"])
@pytest.mark.parametrize("box_format", ["xywh", "xyxy", "cxcywh"])
@pytest.mark.parametrize("kind", ["coco", "voc", "yolo"])
def test_other_numbers_are_refused_until_they_are_stated(kind, box_format, unit):
    from torchvision.ops import box_convert

    photo("set/a.jpg")
    usual = {"coco": ("xywh", "pixel"), "voc": ("xyxy", "pixel"), "yolo": ("cxcywh", "fraction")}
    for seed in range(3):
        corners = random_corners(seed, 40)
        scale = {"pixel": 1, "fraction": np.tile([WIDTH, HEIGHT], 2)}
        scale["percent"] = scale["fraction"] / 100
        rows = box_convert(torch.tensor(corners / scale[unit]), "xyxy", box_format).tolist()
        coco("set/a.json", ["a.jpg"], rows)
        voc("set/a.xml", rows)
        write("set/a.txt", "\n".join(" ".join(map(str, [0, *row])) for row in rows))
        stated = {"format": kind}
        for key, value, own in zip(
            ("box_unit", "box_format"), (unit, box_format), usual[kind][::-1], strict=True
        ):
            if value != own:
                with pytest.raises(DataError, match=f"data.{key}"):
                    read("set", **stated)
                stated[key] = value
        assert boxes(read("set", **stated)) == pytest.approx(corners)


def test_a_stated_format_is_not_forced_on_data_that_belies_it():
    photo("a.jpg")
    corners = random_corners(0).tolist()
    source = coco("corners.json", ["a.jpg"], [CENTRE, *corners])
    usual = coco("usual.json", ["a.jpg"], [[200, 150, 30, 30]])
    with pytest.raises(DataError, match="holds for all splits"):
        read(source, box_format="xyxy", valid=usual)
    _, model = train({"train": source, "valid": None, "box_format": "xyxy"})
    yolo("new/a.jpg", "new/a.txt", "0 0.25 0.25 0.5 0.5")
    write("new/classes.txt", "cod")
    for new, first in ((source, CENTRE), (usual, [200, 150, 230, 180]), ("new", [0, 0, 160, 120])):
        assert model.family.read(new, labelled=True).data.images[0].boxes[0].tolist() == first


def test_corners_are_told_by_their_area_and_boxes_of_larger_images_by_their_place():
    photo("a.jpg")
    with pytest.raises(DataError, match=r"`area` is wrong.*xyxy"):
        read(coco("a.json", ["a.jpg"], [[10, 20, 110, 70]], each={"area": 5000}))
    voc("a.xml", (random_corners(0) * 3).tolist())
    with pytest.raises(DataError, match="resized"):
        read(".")
    voc("a.xml", [[240, 180, 80, 60], *random_corners(0).tolist()])
    assert boxes(read("."))[0].tolist() == CENTRE


@pytest.mark.parametrize("degrees", [30, 90, 200.5])
def test_a_rotated_box_gives_the_box_around_it(degrees):
    canvas = Image.new("L", (WIDTH, HEIGHT))
    ImageDraw.Draw(canvas).rectangle((100, 110, 219, 129), fill=255)
    seen = pytest.approx(np.array([canvas.rotate(-degrees).getbbox()]), abs=1.1)
    photo("set/a.jpg")
    more = {"attributes": {"rotation": degrees}, "segmentation": []}
    assert boxes(read(coco("set/a.json", ["a.jpg"], [[100, 110, 120, 20]], each=more))) == seen
    attribute = f"<attribute><name>rotation</name><value>{degrees}</value></attribute>"
    voc("set/a.xml", [[100, 110, 220, 130]], f"<attributes>{attribute}</attributes>")
    assert boxes(read("set")) == seen
    angle = math.radians(degrees)
    sides = f"<cx>160</cx><cy>120</cy><w>120</w><h>20</h><angle>{angle}</angle>"
    voc("set/a.xml", [], f"<robndbox>{sides}</robndbox>")
    assert boxes(read("set")) == seen
    points = 160 + 120j + np.array([-60 - 10j, 60 - 10j, 60 + 10j, -60 + 10j]) * np.exp(1j * angle)
    outline = points.view(float).reshape(4, 2)
    write("set/a.txt", " ".join(map(str, [0, *(outline / [WIDTH, HEIGHT]).ravel()])))
    assert boxes(read("set", format="yolo")) == seen
    more = {"segmentation": [outline.ravel().tolist()]}
    assert boxes(read(coco("set/a.json", ["a.jpg"], [[]], each=more))) == seen
    for box, more in (
        ([100, 110, 120, 20, degrees], {}),
        ([100, 110, 120, 20], {"angle": degrees}),
    ):
        with pytest.raises(DataError, match="rotation"):
            read(coco("set/a.json", ["a.jpg"], [box], each=more))


def test_keypoints_are_not_taken_for_an_outline():
    for points in (".4 .4 2 0 0 0", ".4 .4 2 .6 .6 1 .5 .5 2"):
        yolo("set/a.jpg", "set/a.txt", f"0 .5 .5 .5 .5 {points}")
        assert boxes(read("set")).tolist() == [CENTRE]
    write("set/a.txt", "0 .5 .5 .5 .5 .4 .4 .6 .7")
    with pytest.raises(DataError, match="keypoints, or a polygon"):
        read("set")
    assert cli("init", "detection", "set").exit_code == 0
    assert "data.box_format" in Path("set.yaml").read_text()
    assert boxes(read("set", box_format="cxcywh")).tolist() == [CENTRE]
    assert boxes(read("set", box_format="polygon")).tolist() == [[128, 96, 192, 168]]
    write("set/data.yaml", "kpt_shape: [2, 2]")
    assert boxes(read("set")).tolist() == [CENTRE]
    write("set/data.yaml", "kpt_shape: [3, 2]")
    with pytest.raises(DataError, match="6 numbers of keypoints"):
        read("set")


def test_the_frame_of_a_sideways_photo_is_told_by_the_tool_or_by_the_fit():
    photo("a.jpg", turn=6)
    photo("b.jpg", turn=3)
    files, both = ["a.jpg", "b.jpg"], [10, 20, 30, 140]
    source = coco("a.json", files, [both], info={"contributor": "Label Studio"})
    assert boxes(read(source)).tolist() == [[10, 20, 40, 160]] * 2
    coco(source, files[:1], [both, [10, 280, 30, 30]])
    assert boxes(read(source))[0].tolist() == [10, 20, 40, 160]
    coco(source, files, [both, [280, 10, 30, 30]])
    assert boxes(read(source))[::2].tolist() == [[80, 10, 220, 40], [280, 80, 310, 220]]


def test_results_have_the_ids_of_the_file_that_they_answer():
    for name in ("train/a.jpg", "valid/a.jpg", "valid/b.jpg"):
        photo(name)
    source = coco("train/boxes.json", ["a.jpg"])
    valid = coco("valid/result.json", ["a.jpg", "b.jpg"], ids=(2, 1), each={"area": 19200})
    result, model = train({"train": source, "valid": valid})
    saved = json.loads((result.directory / "predictions/valid.json").read_text())
    for found in (saved, model.predict(valid), model.predict("valid")):
        evaluation = COCOeval_faster(truth := COCO(valid), truth.loadRes(list(found)), "bbox")
        evaluation.run()
        assert evaluation.stats[0] == pytest.approx(result.metrics["valid"]["map"]) == 1

    def ids(source):
        return {box["category"]: box["category_id"] for box in model.predict(source)}

    assert ids(coco("valid/result.json", ["a.jpg"], ids=(2,))) == {"cod": 2, "eel": 3}
    assert len(model.predict("valid")) == 4 and ids("valid/a.jpg") == {"cod": 1, "eel": 2}
    yolo("new/images/7.jpg", "new/labels/7.txt")
    photo("new/images/007.jpg")
    assert ids(write("new/data.yaml", "val: images\nnames: [eel, cod]")) == {"cod": 1, "eel": 0}
    assert ids("new/images") == {"cod": 1, "eel": 2}
    assert {box["image_id"] for box in model.predict("new/images")} == {"7.jpg", "007.jpg"}
    write("train/a.txt", "0 .5 .5 .5 .5")
    write("train/classes.txt", "cod\neel")
    _, model = train({"train": "train", "valid": None})
    assert ids("new/images") == {"cod": 1, "eel": 0}


def test_cut_files_of_all_splits_are_named_at_once_and_sound_ones_decoded_once(monkeypatch):
    for name in ("train/a.jpg", "train/b.png", "test/a.jpg", "test/b.jpg"):
        yolo(name, Path(name).with_suffix(".txt"))
    whole = {cut: cut.read_bytes() for cut in (Path("train/b.png"), Path("test/b.jpg"))}
    for cut in whole:
        cut.write_bytes(cut.read_bytes()[:-300])
    with pytest.raises(DataError, match=r"(?s)2 images.*train.b\.png.*test.b\.jpg"):
        read("train", test="test")
    for cut, content in whole.items():
        cut.write_bytes(content)
    read("train", test="test")
    monkeypatch.setattr(opening, "upright", None)
    assert sizes(read("train", test="test")) == [2, 2]


def test_copies_of_one_photo_stay_on_one_side():
    for number in range(18):
        stem = f"set/photo{number // 3}_jpg.rf.{number:032x}"
        yolo(f"{stem}.jpg", f"{stem}.txt")
    splits = read("set", valid=0.33).splits.values()
    ours, theirs = ({image.name[:6] for image in each.data.images} for each in splits)
    assert theirs and not ours & theirs


def test_names_that_look_like_numbers_stay_as_written():
    write("set/data.yaml", "names: [0117, 117, 1.50]")
    assert Description.read(Path("set/data.yaml")).names == {0: "0117", 1: "117", 2: "1.50"}


def test_deep_images_keep_their_contrast():
    pixels = np.random.default_rng(0).integers(1000, 1200, (32, 32), np.uint16)
    write("set/a.txt", "0 .5 .5 .5 .5")
    Image.fromarray(pixels).save("set/a.png")
    _, model = train({"train": "set", "valid": None})
    for source in ("set", pixels, Image.open("set/a.png")):
        seen = model.family.read(source, labelled=False).data[0][0][0]
        assert seen.max() - seen.min() > 0.8
        assert np.corrcoef(seen.ravel(), pixels.ravel())[0, 1] > 0.999
    Image.fromarray(pixels.astype(np.uint8)).save("shallow.png")
    for source in ("shallow.png", pixels.astype(np.uint8), pixels / 4095):
        with pytest.raises(DataError, match="in that unit"):
            model.predict(source)


@pytest.mark.parametrize("override", ["loss.weight=balanced", "loss.gamma=2", "loss=focal"])
def test_options_of_the_loss_are_refused(override):
    with pytest.raises(ConfigError, match="its own loss"):
        resolve({"task": "detection", "data": {"train": "."}}, [override])


def test_values_that_the_run_cannot_scale_are_named_before_training():
    yolo("train/a.jpg", "train/a.txt")
    yolo("test/a.tif", "test/a.txt")
    Image.fromarray(np.full((9, 9), 300, np.float32)).save("test/a.tif")
    with pytest.raises(DataError, match=r"a\.tif: its values"):
        read("train", test="test")


def test_a_listed_folder_without_any_text_file_is_no_background():
    yolo("images/a/0.jpg", "labels/a/0.txt")
    photo("images/b/0.jpg")
    source = write("data.yaml", "train: [images/a, images/b]\nnc: 3")
    with pytest.raises(DataError, match=r"no boxes for the images of .*b\."):
        read(source)
    write("labels/b/0.txt", "")
    assert read(source).family.state.classes == ["0", "1", "2"]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_shares_are_those_of_the_frame_that_was_labelled(suffix):
    photo(f"set/a.{suffix}", turn=8)
    write("set/a.txt", "0 .25 .125 .5 .25")
    (image,) = (parts := read("set")).splits["train"].data.images
    assert image.picture(999).size == image.size[::-1] == (HEIGHT, WIDTH)
    assert image.boxes.tolist() == [[0, 0, 120, 80]] and "EXIF" in parts.notes[0]
    assert boxes(read("set", box_frame="stored")).tolist() == [[0, 160, 60, 320]]


@pytest.mark.parametrize("seed", range(5))
def test_random_polygons_and_poses_are_told_apart(seed):
    random = np.random.default_rng(seed)
    photo("set/a.jpg")
    corners = random_corners(seed) / [WIDTH, HEIGHT, WIDTH, HEIGHT]
    starts, sides = corners[:, None, :2], corners[:, None, 2:] - corners[:, None, :2]
    points = starts + sides * random.random((len(corners), 3 + seed, 2))

    def read_rows(*parts):
        rows = np.hstack([part.reshape(len(corners), -1) for part in parts])
        write("set/a.txt", "\n".join("0 " + " ".join(f"{v:.6f}" for v in row) for row in rows))
        return boxes(read("set")) / [WIDTH, HEIGHT, WIDTH, HEIGHT]

    assert read_rows(points) == pytest.approx(np.hstack([points.min(1), points.max(1)]), abs=1e-5)
    flagged = np.dstack([points, random.integers(3, size=points.shape[:2])])
    assert read_rows(starts + sides / 2, sides, flagged) == pytest.approx(corners, abs=1e-5)
    with pytest.raises(DataError, match="keypoints"):
        read_rows(starts + sides / 2, sides, points)


def test_detectron2s_bbox_mode_is_obeyed():
    photo("set/a.jpg")
    file = coco("set/a.json", ["a.jpg"], [[20, 30, 100, 90]], each={"bbox_mode": 0})
    assert boxes(read(file)) == pytest.approx(np.array([[20, 30, 100, 90]]))
