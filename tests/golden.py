"""Shows that a change inside Stoker leaves its results the same, bit for bit.

    python tests/golden.py record FILE [CASE…]    # before the change
    python tests/golden.py check FILE [CASE…]     # after it; prints what differs, and exits 1

A CASE is a name such as `tabular-folds`, or a family such as `tabular`; by default all run.
Recording some cases keeps the others that FILE has. `--keep DIR` leaves each case's data, runs
and outputs in DIR, to compare them or to open them later. Bits depend on the processor and the
libraries, so record and check with the same ones.
"""

import argparse
import hashlib
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw
from safetensors.numpy import load_file

import stoker  # torch comes later, once `main` has set the environment

# A file of its own, since a run's identity follows its code and must not follow edits to this one.
OWN_CODE = """\
import torch
from torch import nn

import stoker


def net(outputs=3):
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, outputs))


class Noisy(torch.utils.data.Dataset):
    def __init__(self, count, seed):
        self.x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * torch.randn(6), self.x[index, :3].argmax()

    def fingerprint(self):
        return self.x


class Denoise(stoker.Task):
    def loss(self, model, batch):
        output = model(batch + 0.1 * torch.randn_like(batch))
        error, size = (output - batch).square().sum(), output.abs().sum()
        return stoker.Loss(error + 0.01 * size, len(batch), {"error": error}, output)

    def predict(self, model, batch):
        return (model(batch) - batch).norm(dim=1)

    def metrics(self):
        return ["mae"]
"""
MLP = {"type": "mlp", "hidden": [16], "dropout": 0.1}
COLOURS = {"ball": (230, 40, 40), "crate": (40, 60, 230)}


# Data


def write_table(path, count, seed):
    random = np.random.default_rng(seed)
    area, age, noise = random.normal(size=(3, count)).round(3)
    town = random.integers(4, size=count)
    days = pd.to_timedelta(random.integers(900, size=count), unit="D")
    columns = {
        "id": [f"h{seed}-{row:03}" for row in range(count)],
        "area": area,
        "age": np.where(random.random(count) < 0.1, np.nan, age),
        "town": np.where(random.random(count) < 0.1, "", np.array(list("NESW"))[town]),
        "sold": pd.Timestamp("2020-01-01") + days,
        "street": random.integers(9, size=count),
        "price": (100 + 20 * area - 5 * age + 3 * town + noise).round(2),
        "rent": np.where(random.random(count) < 0.1, np.nan, (10 + area + noise).round(2)),
        "grade": np.array(["low", "fair", "high"])[np.digitize(area + noise / 3, [-0.5, 0.5])],
    }
    pd.DataFrame(columns).to_csv(path, index=False)


def houses(target="price", **data):
    """Writes a table to train on and `new.csv`, and returns a config for them."""
    write_table("houses.csv", 120, seed=0)
    write_table("new.csv", 15, seed=1)
    targets = [target] if isinstance(target, str) else target
    drop = [name for name in ("price", "rent", "grade") if name not in targets]
    section = {"train": "houses.csv", "target": target, "id": "id", "drop": drop}
    return {"task": "tabular", "data": section | data, "epochs": 3, "batch_size": 32}


def write_photos(root, numbers):
    """Class folders, and a listing of them in `<root>.csv`."""
    rows = []
    for number in numbers:
        pixels = np.random.default_rng(number).integers(0, 100, (16, 16 + number % 4, 3), np.uint8)
        pixels[..., number % 3] += 150
        label = ("red", "green", "blue")[number % 3]
        path = Path(root, label, f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
        rows.append({"path": path.as_posix(), "label": label, "camera": number // 6})
    pd.DataFrame(rows).to_csv(f"{root}.csv", index=False)


def write_shapes(root, count, seed):
    """Pictures with their boxes in both COCO's and YOLO's form. The third has none."""
    random, images, boxes = np.random.default_rng(seed), [], []
    for part in ("images", "labels"):
        Path(root, part).mkdir(parents=True)
    for number in range(count):
        width, height = (96, 64) if number % 2 else (80, 100)
        image, lines = Image.new("RGB", (width, height), (200, 200, 190)), []
        for half in range(0 if number == 2 else 2):
            kind = (number + half) % 2
            wide, high = random.integers(18, 34, 2).tolist()
            x = half * width // 2 + int(random.integers(width // 2 - wide))
            y = int(random.integers(height - high))
            colour = list(COLOURS.values())[kind]
            ImageDraw.Draw(image).rectangle((x, y, x + wide - 1, y + high - 1), fill=colour)
            boxes.append({"image_id": number, "category_id": 7 + kind, "bbox": [x, y, wide, high]})
            centre = f"{(x + wide / 2) / width} {(y + high / 2) / height}"
            lines.append(f"{kind} {centre} {wide / width} {high / height}\n")
        name = f"p{number}"
        image.save(f"{root}/images/{name}.png")
        Path(root, "labels", f"{name}.txt").write_text("".join(lines))
        images.append({"id": number, "file_name": f"{name}.png", "width": width, "height": height})
    categories = [{"id": 7 + kind, "name": name} for kind, name in enumerate(COLOURS)]
    document = {"images": images, "annotations": boxes, "categories": categories}
    Path(root, "boxes.json").write_text(json.dumps(document))
    Path(root, "classes.txt").write_text("\n".join(COLOURS))


def write_clips(root, numbers):
    Path(root).mkdir()
    for number in numbers:
        frames = 8 + number % 5
        noise = np.random.default_rng(number).normal(0, 0.02, (frames, 5, 3))
        clip = np.linspace(0, 1, 15).reshape(5, 3) + noise
        clip[:, (0, 3, 4)[number % 3], 0] += np.sin(np.linspace(0, 6, frames))
        np.save(f"{root}/a{number % 3 + 1}_s{number // 6 + 1}_t{number}.npy", clip.astype("f4"))


def pairs(*, labelled, **data):
    """Writes two mixings of the same hidden vectors, to train on and as `new.npz`."""
    random = np.random.default_rng(0)
    hidden = random.normal(size=(75, 4))
    arrays = {
        view: (hidden @ random.normal(size=(4, n)) + random.normal(5, 0.1, (75, n))).astype("f4")
        for view, n in (("image", 7), ("text", 5))
    }
    if labelled:
        arrays["labels"] = hidden[:, :3].argmax(1)
    np.savez("pairs.npz", **{name: array[:60] for name, array in arrays.items()})
    np.savez("new.npz", **{name: array[60:] for name, array in arrays.items()})
    section = {"train": "pairs.npz", "valid": 0.2, "test": 0.2} | data
    model = {"type": "two_tower", "hidden": [16], "dim": 8}
    return {"task": "retrieval", "data": section, "model": model, "epochs": 3, "batch_size": 12}


def vectors(count, seed):
    return np.random.default_rng(seed).normal(size=(count, 6)).astype("f4")


# Cases. Each trains under `runs/` in the working folder, and returns what its models then say.


def train(config, **settings):
    Path("case.yaml").write_text(json.dumps(config | {"device": "cpu", "threads": 1} | settings))
    results = stoker.train("case.yaml", verbose=0)
    for result in results:
        if result.error:
            raise result.error


def answers(new, labelled=None, run="case/base"):
    model = stoker.load(run)
    return {
        "predict": model.predict(new),
        "evaluate": model.evaluate(new if labelled is None else labelled),
        "extract": model.extract(new),
    }


def ensemble_answers(new, member):
    return {
        "ensemble": stoker.load("case/base").predict(new),
        "member": answers(new, run=f"case/base/{member}"),
    }


def tabular_regression():
    train(houses(test=0.2))
    return answers("new.csv") | {"evaluate test": stoker.load("case/base").evaluate()}


def tabular_folds():
    train(houses("grade"), model=MLP, folds={"by": "street", "count": 3}, stack=False)
    return ensemble_answers("new.csv", "seed0-fold1")


def tabular_targets():
    train(houses(["price", "rent"], test={"share": 0.2, "latest": "sold"}), model=MLP)
    return answers("new.csv")


def image_case(data, model):
    write_photos("photos", range(30))
    write_photos("new", range(30, 36))
    train({"task": "image", "data": data, "model": model}, epochs=2, batch_size=8)
    return answers(data["train"].replace("photos", "new"))


def image_folders():
    data = {"train": "photos", "valid": 0.2, "test": 0.2, "augment": "strong"}
    return image_case(data, {"type": "cnn", "channels": [4], "hidden": [8]})


def image_listing():
    data = {"train": "photos.csv", "valid": 0.2, "test": {"where": {"camera": 4}}}
    return image_case(data, {"type": "resnet", "width": 4})


def write_detector(folder):
    """A real RT-DETR, but a very small one: the built-in one's runs take hundreds of megabytes."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8,
        hidden_sizes=[8] * 4,
        depths=[1] * 4,
        layer_type="basic",
        out_indices=[3, 4],
    )
    widths = ("encoder_hidden_dim", "d_model", "encoder_ffn_dim", "decoder_ffn_dim")
    config = transformers.RTDetrConfig(
        backbone_config=backbone,
        freeze_backbone_batch_norms=False,
        encoder_in_channels=[8, 8],
        feat_strides=[16, 32],
        num_feature_levels=2,
        decoder_in_channels=[16, 16],
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_layers=0,
        decoder_layers=2,
        num_queries=10,
        num_denoising=4,
        num_labels=11,
        initializer_range=0.5,
        **dict.fromkeys(widths, 16),
    )
    torch.manual_seed(0)
    model = transformers.RTDetrForObjectDetection(config)
    for parameter in model.model.enc_bbox_head.layers[-1].parameters():  # boxes, not slivers
        torch.nn.init.constant_(parameter, 0.0 if parameter.ndim == 2 else 1.0)
    model.save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps({"do_normalize": False}))


def detection_case(source, **data):
    write_shapes("shapes", 8, seed=0)
    write_shapes("new", 3, seed=1)
    write_detector("Tiny")
    section = {"train": f"shapes/{source}", "valid": 0.25, "size": 64} | data
    train({"task": "detection", "data": section, "model": "./Tiny"}, epochs=2, batch_size=2)
    return answers("new/images", f"new/{source}")


def detection_coco():
    return detection_case("boxes.json", test=0.25)


def detection_yolo():
    return detection_case("images", augment="strong")


def skeleton():
    write_clips("clips", range(24))
    write_clips("new", range(24, 30))
    data = {
        "train": "clips",
        "pattern": "a{label}_s{subject}_t{trial}.npy",
        "layout": [[1, 2], [2, 3], [3, 4], [3, 5]],
        "frames": 8,
        "test": {"where": {"subject": 4}},
    }
    train({"task": "skeleton", "data": data}, epochs=2, batch_size=8)
    return answers("new")


def retrieval_pairs():
    train(pairs(labelled=False))
    return answers("new.npz")


def retrieval_classes():
    train(pairs(labelled=True, relevance="class"))
    return answers("new.npz")


def retrieval_gallery():
    train(pairs(labelled=True), loss="max_margin")
    model, new = stoker.load("case/base"), dict(np.load("new.npz"))
    return answers("new.npz") | {
        "given gallery": model.predict({"text": new["text"][:4]}, gallery=new["image"], top=3),
        "own gallery": model.predict({"image": new["image"][:4]}, top=2),
    }


def custom(task, data, outputs=3, **settings):
    Path("own.py").write_text(OWN_CODE)
    model = {"type": "own.py:net", "outputs": outputs}
    train({"task": task, "data": data, "model": model}, epochs=3, batch_size=16, **settings)


def custom_arrays():
    x, names = vectors(90, seed=0), np.array(["cat", "dog", "eel"])
    y = names[x[:, :3].argmax(1)]
    np.savez("arrays.npz", x=x[:80], y=y[:80])
    custom("custom", {"train": "arrays.npz", "valid": 0.2, "test": 0.2}, metrics=["accuracy"])
    probabilities = stoker.load("case/base").predict(x[80:], "probabilities")
    return answers(x[80:], (x[80:], y[80:])) | {"probabilities": probabilities}


def custom_dataset():
    data = {
        "train": {"type": "own.py:Noisy", "count": 60, "seed": 0},
        "valid": {"type": "own.py:Noisy", "count": 20, "seed": 1},
    }
    custom("custom", data, metrics=["accuracy"], ema=0.9, clip_norm=0.5)
    x = vectors(10, seed=2)
    return answers(x, (x, x[:, :3].argmax(1)))


def custom_task():
    np.save("vectors.npy", vectors(80, seed=0))
    custom("own.py:Denoise", {"train": "vectors.npy", "valid": 0.2}, outputs=6, micro_batch=8)
    return answers(vectors(10, seed=1))


def stack():
    train(houses(), model=MLP, seeds=2, folds=2, stack=True)
    return ensemble_answers("new.csv", "seed1-fold0")


STOPPER = """\
import signal

import stoker


class Stop(stoker.Callback):
    def on_step(self, event):
        if event.step == 5:
            signal.raise_signal(signal.SIGINT)
"""


def resume_stop():
    """Ctrl-C in the middle of an epoch, and then the same command again."""
    Path("stopper.py").write_text(STOPPER)
    config = houses(test=0.2) | {"model": MLP, "callbacks": ["stopper.py:Stop"]}
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    try:
        train(config)
    except KeyboardInterrupt:
        train(config)
    else:
        raise RuntimeError("the run was not stopped")
    finally:
        signal.signal(signal.SIGINT, handler)
    return answers("new.csv")


def resume_fork():
    train(houses(test=0.2), model=MLP)
    fork = stoker.resume("case/base", {"epochs": 5, "optimizer.lr": 1e-3}, verbose=0)
    return answers("new.csv", run=fork.directory)


def ranks():
    train(houses("grade", test=0.2), model=MLP, devices=2)
    return answers("new.csv")


CASES = {
    case.__name__.replace("_", "-"): case
    for family in (
        (tabular_regression, tabular_folds, tabular_targets),
        (image_folders, image_listing),
        (detection_coco, detection_yolo),
        (skeleton,),
        (retrieval_pairs, retrieval_classes, retrieval_gallery),
        (custom_arrays, custom_dataset, custom_task),
        (stack, resume_stop, resume_fork, ranks),
    )
    for case in family
}


# Digests


def without_folder(text):
    return text.replace(str(Path.cwd()), ".")


def digest(content):
    content = without_folder(content).encode() if isinstance(content, str) else content
    return hashlib.sha256(content).hexdigest()[:16]


def describe(array):
    """A digest, with enough beside it to tell rounding from a larger change."""
    if array.dtype.kind not in "biuf":
        head = without_folder(str(array.ravel()[:3].tolist()))
        return f"{digest(repr(array.tolist()))} {array.shape} {head}"
    total = np.nansum(np.abs(array.astype("f8")))
    return f"{digest(array.tobytes())} {array.shape} {array.dtype} |sum|={total:.9g}"


def flatten(name, value):
    """Yields (name, text) for each leaf. As text, NaN equals itself and 1 differs from 1.0."""
    if isinstance(value, pd.DataFrame):
        value = {"(columns)": list(value), "(index)": value.index.to_numpy(), **value}
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from flatten(f"{name} > {key}", item)
    elif hasattr(value, "__array__"):
        yield name, describe(np.asarray(value))
    elif isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        yield from flatten(name, dict(enumerate(value)))
    else:
        yield name, without_folder(json.dumps(value))


def summarise(path):
    """What counts of a file under `runs/`, if anything."""
    match path.name:
        case "model.safetensors":
            tensors = load_file(path)
            values = np.concatenate([tensors[name].ravel() for name in sorted(tensors)])
            return {"file": digest(path.read_bytes()), "values": values}
        case "metrics.jsonl":
            rows = [json.loads(line) for line in path.read_text().splitlines()]
            rows = [{key: row[key] for key in row if key != "system"} for row in rows]
            return {f"line {number}": row for number, row in enumerate(rows, 1)}
        case "inputs.json":
            return json.loads(path.read_text())
        case "run.json":
            record = json.loads(path.read_text())
            return {key: record[key] for key in ("identity", "metrics", "samples", "auto")}
    if path.name != "oof.csv" and "predictions" not in path.parts:
        return None
    if path.suffix not in (".csv", ".json"):
        return digest(path.read_bytes())
    text = without_folder(path.read_bytes().decode())
    return f"{digest(text)} {len(text.splitlines())} lines: {text[:160]}"


def run_case(name, folder):
    folder.mkdir()
    with chdir(folder):
        outputs = CASES[name]()
        entries = dict(flatten("load", outputs))
        Path("outputs.json").write_text(json.dumps(entries, indent=1))
        for path in sorted(Path("runs").rglob("*")):
            counts = path.is_file() and "checkpoints" not in path.parts
            if counts and (summary := summarise(path)) is not None:
                entries.update(flatten(path.as_posix(), summary))
    return entries


def run_cases(names, keep):
    """The entries of each case that ran to its end."""
    found = {}
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary).resolve()
        os.environ.update(XDG_STATE_HOME=str(root / "state"), STOKER_CACHE=str(root / "cache"))
        for name in names:
            start, folder = time.monotonic(), (keep or root) / name
            try:
                found[name] = run_case(name, folder)
            except Exception:
                print(f"{name}: FAILED\n{traceback.format_exc()}", flush=True)
            else:
                seconds = time.monotonic() - start
                print(f"{name}: {len(found[name])} entries, {seconds:.1f} s", flush=True)
    return found


def report(recorded, found):
    """Prints the entries that differ, and returns their number."""
    count = 0
    for name, new in found.items():
        old = recorded[name]
        for key in old | new:
            if old.get(key) != new.get(key):
                count += 1
                print(f"{name}: {key}")
                print(f"  recorded: {old.get(key, '(absent)')}")
                print(f"  now:      {new.get(key, '(absent)')}")
    return count


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["record", "check"])
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="where to leave data and runs")
    options = parser.parse_intermixed_args()

    aliases = {name: {name, name.partition("-")[0]} for name in CASES}
    if unknown := set(options.cases).difference(*aliases.values()):
        parser.error(f"no case {', '.join(sorted(unknown))}; there are {', '.join(CASES)}")
    names = [name for name in CASES if not options.cases or aliases[name] & set(options.cases)]
    recorded = json.loads(options.file.read_text()) if options.file.exists() else {}
    if options.action == "check" and (missing := [name for name in names if name not in recorded]):
        parser.error(f"{options.file} has no record of {', '.join(missing)}")
    keep = options.keep and options.keep.resolve()
    if keep:
        if taken := [name for name in names if (keep / name).exists()]:
            parser.error(f"{keep} already holds {', '.join(taken)}")
        keep.mkdir(parents=True, exist_ok=True)

    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    os.environ.update(CUDA_VISIBLE_DEVICES="")
    os.environ.pop("STOKER_RUNS", None)
    print(f"Stoker from {Path(stoker.__file__).parent}")
    found = run_cases(names, keep)
    failed = len(names) - len(found)
    if options.action == "check":
        differing = report(recorded, found)
        print(f"{len(names)} cases: {differing} entries differ, {failed} cases failed")
        return int(bool(differing or failed))
    if failed:
        print(f"{failed} cases failed, so nothing was recorded")
        return 1
    options.file.write_text(json.dumps(recorded | found, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
