import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import io
from support import cli

from stoker.errors import ConfigError, DataError
from stoker.experiment.plan import plan, resolve
from stoker.tasks.prepare import OpenData
from stoker.tasks.retrieval.features import thinned


def config_of(train, **data):
    return resolve({"task": "retrieval", "data": {"train": train, "valid": None} | data})


def prepare(config):
    return OpenData(config).prepare(config.data)


def pairs_of(train, **data):
    return OpenData(config_of(train, **data)).sources["train"]


def read(image="pairs.npz:image", text="pairs.npz:text", **more):
    return pairs_of({"views": {"image": image, "text": text}} | more)


def each_item(items):
    return [items.steps[start:stop] for start, stop in items.spans]


def assert_sequences(items, expected):
    for found, wanted in zip(each_item(items), expected, strict=True):
        np.testing.assert_array_equal(found, wanted.astype("f4"))


VECTORS = {
    "a.npy": lambda x: np.save("a.npy", x.astype(float)),
    "a.mat:I": lambda x: io.savemat("a.mat", {"I": x, "other": x[:3]}),
    "pooled.npy": lambda x: np.save("pooled.npy", x[:, :, None, None]),
    "spaces.txt": lambda x: np.savetxt("spaces.txt", x),
    "bare.csv": lambda x: np.savetxt("bare.csv", x, delimiter=","),
    "counted.csv": lambda x: pd.DataFrame(x).to_csv("counted.csv", index=False),
    "indexed.csv": lambda x: pd.DataFrame(x).to_csv("indexed.csv"),
    "named.tsv": lambda x: pd.DataFrame(x).add_prefix("f").to_csv("named.tsv", sep="\t"),
    "german.csv": lambda x: pd.DataFrame(x).to_csv("german.csv", sep=";", decimal=","),
    "b.csv:f*": lambda x: pd.DataFrame(x).add_prefix("f").assign(age=3).to_csv("b.csv"),
    "c.csv:1:-1": lambda x: pd.DataFrame(x).assign(age=3).to_csv("c.csv"),
    "a.parquet": lambda x: pd.DataFrame(x).add_prefix("f").assign(note="a").to_parquet("a.parquet"),
    "titled.csv": lambda x: np.savetxt("titled.csv", x, "%.9g," * 7, header="Ours" + "," * 7),
    "topped.csv": lambda x: Path("topped.csv").write_text(
        "Ours,,,,,,\n" + pd.DataFrame(x).to_csv(index=False)
    ),
    "each.npz": lambda x: np.savez("each.npz", *x),
}


@pytest.mark.parametrize("locator", VECTORS)
def test_vectors_in_any_file(config, pairs, locator):
    VECTORS[locator](pairs["image"])
    np.testing.assert_array_equal(read(locator).views["image"].steps, pairs["image"])


def test_vectors_in_memory_or_by_column(config, pairs):
    image = pairs["image"]
    io.savemat("columns.mat", {"X": image.T})
    with pytest.raises(DataError, match=r"image has 7 items .* text has 60 .*`transpose`"):
        read("columns.mat")
    turned = {"path": "columns.mat", "transpose": True}
    for source in (turned, image, torch.tensor(image), pd.DataFrame(image), image.tolist()):
        np.testing.assert_array_equal(read(source).views["image"].steps, image)


def test_sequences_in_any_file(config, sequences):
    Path("each").mkdir()
    padded, cells = np.zeros((60, 8, 5)), np.empty(60, object)
    with h5py.File("a.h5", "w") as store:
        for number, steps in enumerate(sequences):
            store[f"text/t{number}"] = padded[number, : len(steps)] = cells[number] = steps
            np.save(f"each/{number}.npy", steps)
    np.save("padded.npy", padded * -1 * -1 - 0.0 * (padded == 0))
    io.savemat("cells.mat", {"T": cells})
    for source in ("a.h5:text", "each", "padded.npy", "cells.mat:T", sequences):
        assert_sequences(read(text=source).views["text"], sequences)


def test_an_edited_file_is_not_taken_from_the_cache(sequence_config, sequences):
    read(text="texts.npz")
    np.savez("texts.npz", *sequences[::-1])
    assert_sequences(read(text="texts.npz").views["text"], sequences[::-1])


def test_a_long_sequence_is_thinned_evenly():
    rows, lengths = thinned(np.array([[10, 13], [100, 108], [0, 1000]]), 4)
    assert rows.tolist() == [10, 11, 12, 101, 103, 105, 107, 125, 375, 625, 875]
    assert lengths.tolist() == [3, 4, 4]


@pytest.mark.parametrize("labels", [None, "image.csv:-1"])
def test_a_label_at_the_end_of_both_tables_is_no_feature(pairs, labels):
    """As in mfeat's files, whose header is 0, 1, 2… and then 0 again."""
    for view in ("image", "text"):
        table = pd.concat([pd.DataFrame(pairs[view]), pd.DataFrame(pairs["labels"])], axis=1)
        table.to_csv(f"{view}.csv", index=False)
    found = pairs_of({"views": {"image": "image.csv", "text": "text.csv"}, "labels": labels})
    for view, items in found.views.items():
        np.testing.assert_array_equal(items.steps, pairs[view])
    assert "Column 5 of" in found.notes[-1] and "no feature" in found.notes[-1]


def test_labels_in_any_form(config, pairs):
    labels, names = pairs["labels"], np.array(["art", "music", "war"])[pairs["labels"]]
    Path("a.list").write_text("".join(f"t{n}\ti{n}\t{y + 1}\n" for n, y in enumerate(labels)))
    Path("bare.txt").write_text("\n".join(names))
    pd.DataFrame({"Label": names}).to_csv("headed.csv", index=False)
    pd.DataFrame({"topic": names, "year": 1990}).to_csv("wide.csv", index=False)
    io.savemat("a.mat", {"hot": np.eye(3)[labels], "row": labels + 1.0})
    for source in ("a.list:-1", "bare.txt", "headed.csv", "wide.csv:topic", "a.mat:hot", names):
        assert read(labels=source).classes.tolist() == labels.tolist()
    assert read(labels="a.mat:row").classes.tolist() == labels.tolist()


def test_views_and_labels_are_joined_by_key(pairs):
    names = np.array([f"photo{n}" for n in range(60)])
    captions = np.random.default_rng(0).permutation(np.arange(110) % 55)
    text = np.arange(550.0).reshape(110, 5) / 7
    with h5py.File("images.h5", "w") as store:
        store.update(zip(names, pairs["image"], strict=True))
    pd.DataFrame(text).add_prefix("f").assign(image_id=names[captions]).to_csv("captions.csv")
    pd.DataFrame({"id": names, "topic": pairs["labels"]})[::-1].to_csv("topics.csv", index=False)
    found = read("images.h5", "captions.csv", labels="topics.csv")
    np.testing.assert_array_equal(found.views["image"].steps, pairs["image"][captions])
    np.testing.assert_array_equal(found.views["text"].steps, text.astype("f4"))
    assert found.classes.tolist() == pairs["labels"][captions].tolist()
    assert found.targets()[:, 2:4].sum(0).tolist() == [55, 110]

    given = read(pairs["image"], text, keys={"image": names, "text": names[captions]})
    assert given.matches.tolist() == found.matches.tolist()
    with pytest.raises(DataError, match=r"cannot pair .* only one has 'other'"):
        read(pairs["image"], text[:60], keys={"image": names, "text": [*names[1:], "other"]})


@pytest.mark.parametrize("keys", [None, np.arange(180) // 3])
def test_an_image_with_several_captions_stays_on_one_side_of_every_split(pairs, keys):
    views = {
        "image": pairs["image"].repeat(3, 0),
        "text": np.random.default_rng(0).random((180, 5)),
    }
    data = {"train": {"views": views, "keys": keys}, "valid": 0.2}
    for job in plan({"task": "retrieval", "data": data, "folds": 2}, (), Path()):
        splits = prepare(job.config).splits.values()
        assert sum(len(set(split.origin.items["image"].hashes)) for split in splits) == 60


def test_splits_by_a_column_and_scaling_from_the_training_rows_alone(config, pairs):
    train = {"views": {name: f"pairs.npz:{name}" for name in ("image", "text")}}
    train["columns"] = {"year": np.arange(60)[::-1] * 5}
    held = {"test": {"where": {"row": [0, 7]}}, "valid": {"share": 0.05, "latest": "year"}}
    prepared = prepare(config_of(train, **held))
    assert prepared.splits["test"].origin.items["text"].keys.tolist() == [0, 7]
    assert prepared.splits["valid"].origin.items["text"].keys.tolist() == [1, 2, 3]
    trained = np.delete(pairs["image"], [0, 1, 2, 3, 7], 0)
    view = prepared.family.state.views["image"]
    assert view.mean == pytest.approx(trained.mean(0), rel=1e-5)
    assert view.deviation == pytest.approx(trained.std(0), rel=1e-5)


def test_mistakes_are_named(config, pairs):
    image = pairs["image"].copy()
    image[41, 2] = np.nan
    np.save("gap.npy", image)
    pd.DataFrame(image).add_prefix("f").to_csv("gap.csv", index=False)
    for mistake, message in [
        ({"image": "gap.npy"}, "gap.npy, row 42: nan"),
        ({"image": "gap.csv"}, "gap.csv, row 42, column 'f2'"),
        ({"image": "pairs.npz:I"}, r"no array 'I'. It has: image \(60, 7\)"),
        ({"image": "pairs.npz"}, "needs the name of one array"),
        ({"image": np.ones((60, 2, 3, 4))}, r"has the shape \(60, 2, 3, 4\)"),
        ({"text": [np.ones((2, 3)), np.ones((2, 4))]}, r"item 1 has the shape \(2, 4\)"),
        ({"labels": np.arange(59)}, "59 values, for 60 pairs"),
        ({"labels": image[:, 2]}, "no value in row 42"),
        ({"labels": "pairs.npz:text"}, "each row needs one value"),
    ]:
        with pytest.raises(DataError, match=message):
            read(**mistake)
    for data, message in [
        ({"train": {"views": {"a": "gone.npy", "b": "pairs.npz"}}}, "gone.npy does not exist"),
        ({"train": "gap.npy"}, "expected two views"),
        ({"test": {"views": {"a": "gap.npy", "b": "gap.npy"}}}, "the views of train"),
        ({"train": {"views": {"a": image, "b": image}}, "relevance": "class"}, "needs `labels`"),
    ]:
        with pytest.raises(ConfigError, match=message):
            resolve(config | {"data": config["data"] | data})


def test_init_finds_the_splits_of_a_mat_file(pairs):
    arrays = {"I": pairs["image"], "T": pairs["text"], "label": pairs["labels"]}
    halves = {"tr": slice(40), "te": slice(40, 60)}
    io.savemat(
        "a.mat", {f"{k}_{s}": v[rows] for k, v in arrays.items() for s, rows in halves.items()}
    )
    assert cli("init", "retrieval", "a.mat").exit_code == 0
    found = json.loads(cli("check", "a.yaml", "--data", "--json").stdout)["data"]
    assert found["splits"] == {"train": 36, "valid": 4, "test": 20}
    assert (
        found["roles"]["t"] == "vectors of 5 features" and found["roles"]["labels"] == "3 classes"
    )


def edit(name, change):
    content = json.loads(Path("planted", name).read_text())
    change(content[min(content)])
    Path("planted", name).write_text(json.dumps(content))


def test_coots_clips_and_sentences_are_cut_as_published(plant):
    plant()
    times = [(1.26, 2.2), (3.0, 0.0), (50, 60), (1, 1)]
    segments = [{"start_sec": start, "stop_sec": stop, "text": None} for start, stop in times]
    edit("meta_all.json", lambda entry: entry.update(duration_sec=10, segments=segments))
    edit(
        "text_sentence_splits.json", lambda lengths: lengths.__setitem__(slice(None), [1, 2, 3, 4])
    )
    frames, tokens = np.random.default_rng(0).random((2, 40, 14), "f4")
    for name, steps in (("video", frames[:, :10]), ("text", tokens[:10])):
        with h5py.File(f"planted/{name}.h5", "r+") as store:
            del store[key := min(store)]
            store[key] = steps
    for added, clips in (
        (2, [[5, 11], [0, 14], [39, 40], [4, 6]]),
        (0, [[5, 9], [0, 12], [39, 40], [4, 5]]),
    ):
        video, text = pairs_of("planted", add_stop_frame=added).views.values()
        assert video.parts[0].tolist() == clips
    assert text.parts[0].tolist() == [[0, 1], [1, 3], [3, 6], [6, 10]]
    np.testing.assert_array_equal(each_item(video)[0], frames[:, :10])
    assert len(video) == 14 and video.keys[3] == "00000000003_train"


def test_activitynets_files(plant):
    """A folder of NPZ files, and text features under the older keys."""
    plant()
    before = pairs_of("planted").views
    Path("planted/features/inception").mkdir(parents=True)
    with h5py.File("planted/video.h5") as videos, h5py.File("planted/text.h5", "r+") as texts:
        for key, frames in videos.items():
            scores = frames[()][:, None, :, None, None]
            np.savez(f"planted/features/inception/v_{key}.npz", frame_scores=scores, other=1)
        for key in list(texts):
            texts.move(key, f"v_{key[:11]}")
    Path("planted/video.h5").unlink()
    for name, items in pairs_of("planted").views.items():
        assert items.hashes.tolist() == before[name].hashes.tolist()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("meta_all.json", lambda entry: entry["segments"].pop(), r"segments, but \d sentences"),
        ("meta_all.json", lambda entry: entry.update(duration_sec=0), "`duration_sec` above 0"),
        ("meta_all.json", lambda entry: entry.update(data_key="x"), "has nothing for 'x'"),
        ("text_sentence_splits.json", lambda lengths: lengths.append(1), "must add up"),
    ],
)
def test_coots_files_must_agree(plant, name, change, message):
    plant()
    edit(name, change)
    with pytest.raises(DataError, match=message):
        pairs_of("planted")
