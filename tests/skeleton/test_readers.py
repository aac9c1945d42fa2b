import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from stoker import ConfigError, DataError
from stoker.tasks.skeleton import data as clip_files


def rows(ready, split="train"):
    part = ready.splits[split].data
    return part.rows.take(part.index)


def names(ready, split):
    return list(ready.splits[split].origin.names())


@pytest.fixture
def write_ntu(direct, clip):
    Path("ntu").mkdir()

    def write(text=None, *, setup=1, camera=1, subject=1, action=1):
        path = Path(f"ntu/S{setup:03d}C{camera:03d}P{subject:03d}R001A{action:03d}.skeleton")
        number = setup * 1000 + camera * 300 + subject * 3 + action
        path.write_bytes((text or direct.skeleton_text(clip(number, 25)[:3, None])).encode())
        return path

    return write


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text.replace("\n", " \n\n").rstrip(),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" -", "  -"),
    ],
)
def test_the_two_liveliest_bodies_are_kept(write_ntu, direct, prepared, change):
    bodies = np.random.default_rng(0).normal(size=(5, 3, 25, 3)) * np.c_[[1, 0.1, 3]][..., None]
    bodies[1] = bodies[3:, 2] = 0
    write_ntu(change(direct.skeleton_text(bodies)))
    write_ntu(action=2)
    found = rows(prepared(train="ntu", frames=6, fit="pad"))
    np.testing.assert_allclose(found[0, :5], bodies[:, [2, 0]], rtol=1e-6)
    assert not found[0, 5].any() and not found[1, :, 1].any()


def test_files_with_no_skeleton_are_skipped_and_counted(write_ntu, prepared):
    write_ntu("2\n0\n0\n", subject=2), write_ntu("0\r\n", subject=6)
    kept = [write_ntu(subject=subject, action=n).name for subject in (1, 3) for n in (1, 2)]
    ready = prepared(train="ntu", protocol="xsub")
    assert (names(ready, "train"), names(ready, "test")) == (kept[:2], kept[2:])
    assert ready.splits["test"].data.labels.tolist() == [0, 1]
    (note,) = ready.notes
    assert "2 file(s)" in note and "with no skeleton" in note


def test_one_error_names_every_damaged_file_and_its_line(write_ntu, prepared):
    lines = write_ntu().read_text().splitlines(keepends=True)
    write_ntu("".join(lines[:40]), action=2)
    write_ntu("".join([*lines[:5], "0,1 0,2 0,3\n", *lines[6:]]), action=3)
    write_ntu("".join([*lines[:3], "20\n", *lines[4:]]), action=4)
    write_ntu("".join(["2\n", *lines[1:]]), action=5)
    write_ntu("<html>", action=6)
    with pytest.raises(DataError, match="5 clips cannot be read") as raised:
        prepared(train="ntu")
    for fault in (
        "A002.skeleton: it is cut short, at line 40",
        "A003.skeleton: line 6: expected a joint's x y z, not '0,1 0,2 0,3'",
        "A004.skeleton: line 4: a body has 20 joints, and the layout has 25",
        "A005.skeleton: line 58: there is more than the 2 frames",
        "A006.skeleton: line 1: expected the number of frames",
    ):
        assert fault in str(raised.value)


@pytest.mark.parametrize(
    ("protocol", "trained", "tested"),
    [
        ("xsub", "ac", "b"),
        ("xview", "bc", "a"),
        ("xsub120", "acd", "be"),
        ("xset120", "bd", "ace"),
    ],
)
def test_protocols(write_ntu, prepared, protocol, trained, tested):
    files = {
        "a": write_ntu(setup=1, camera=1, subject=1, action=1),
        "b": write_ntu(setup=2, camera=2, subject=3, action=1),
        "c": write_ntu(setup=3, camera=3, subject=38, action=60),
        "d": write_ntu(setup=18, camera=1, subject=103, action=61),
        "e": write_ntu(setup=19, camera=2, subject=104, action=61),
    }
    ready = prepared(train="ntu", protocol=protocol)
    assert names(ready, "train") == [files[key].name for key in trained]
    assert names(ready, "test") == [files[key].name for key in tested]
    assert any("2 file(s) of actions after the 60" in n for n in ready.notes) != ("120" in protocol)


def test_a_protocol_needs_ntus_names_and_both_sides(write_ntu, section, prepared):
    write_ntu(), write_ntu(action=2)
    with pytest.raises(DataError, match=r"every clip of .* on the training side"):
        prepared(train="ntu", protocol="xsub")
    with pytest.raises(DataError, match="xview needs NTU's names"):
        prepared(**section, protocol="xview")


SAVERS = {
    "mat": (lambda p, a: savemat(p, {"d": a.transpose(1, 2, 0)}), {"axes": "joint xyz frame"}),
    "npz": (lambda p, a: np.savez(p, fps=30, pose=a), {"variable": "pose"}),
    "npy": (
        lambda p, a: np.save(p, a.transpose(2, 0, 1)[..., None]),
        {"axes": "xyz frame joint body"},
    ),
    "csv": (lambda p, a: np.savetxt(p, a.reshape(-1, 15), delimiter=","), {}),
    "txt": (lambda p, a: np.savetxt(p, a.reshape(-1, 3)), {}),
}


@pytest.mark.parametrize("suffix", SAVERS)
def test_every_format_gives_the_same_clips(section, prepared, suffix):
    save, keys = SAVERS[suffix]
    Path("other").mkdir()
    for file in Path("clips").iterdir():
        save(f"other/{file.stem}.{suffix}", np.load(file))
    keys = {key: value.split() if key == "axes" else value for key, value in keys.items()}
    other = section | keys | {"train": "other", "pattern": "a{label}_*", "bodies": 1}
    np.testing.assert_array_equal(rows(prepared(**other)), rows(prepared(**section)))


def test_flat_skeletons_get_no_depth(clip, section, prepared):
    given = ([clip(n)[..., :2] for n in (0, 5)], ["wave", "kick"])
    found = rows(prepared(train=given, layout=section["layout"], axes=["frame", "joint", "xy"]))
    assert found[..., :2].any() and not found[..., 2].any()


def test_labels_and_columns_come_from_names_and_folders(clip, section, prepared):
    for number, name in enumerate(["sit_down/ann_1", "sit_down/bob_01", "wave/bob_2", "stray_1"]):
        (path := Path(f"moves/{name}.npy")).parent.mkdir(parents=True, exist_ok=True)
        np.save(path, clip(number))
    data = {"train": "moves", "layout": section["layout"]}
    ready = prepared(**data)
    assert ready.family.target.classes == ["sit_down", "wave"]
    assert "1 file(s)" in ready.notes[0] and "stray_1.npy" in ready.notes[0]
    ready = prepared(**data, pattern="{label}/{who}_{take}.npy", test={"where": {"take": 1}})
    assert names(ready, "test") == ["sit_down/ann_1.npy", "sit_down/bob_01.npy"]


def test_a_name_that_reads_two_ways_is_not_guessed_at(clip, section, prepared):
    Path("moves").mkdir()
    for number, name in enumerate(["sit_still_s1", "wave_s12"]):
        np.save(f"moves/{name}.npy", clip(number))
    data = {"train": "moves", "layout": section["layout"]}
    with pytest.raises(DataError, match="in two ways"):
        prepared(**data, pattern="{label}_{subject}.npy")
    ready = prepared(**data, pattern="{label}_s{subject}.npy")
    assert ready.family.target.classes == ["sit_still", "wave"]


def test_splits_keep_subjects_whole_and_copies_are_reported(section, prepared):
    ready = prepared(**section, test={"share": 0.25, "by": "subject"})
    trained, tested = ({name.split("_")[1] for name in names(ready, s)} for s in ("train", "test"))
    assert (len(trained), len(tested)) == (3, 1) and not trained & tested and not ready.notes
    shutil.copy("clips/a1_s1_t0.npy", "clips/a1_s9_t0.npy")
    assert "1 clip(s) of test" in prepared(**section, test={"where": {"subject": 9}}).notes[0]


def test_files_are_parsed_once_and_again_when_they_change(section, prepared, clip, monkeypatch):
    before = rows(prepared(**section))
    with monkeypatch.context() as patch:
        patch.setattr(clip_files, "decode", None)
        np.testing.assert_array_equal(rows(prepared(**section, normalise="none")), before)
    np.save("clips/a1_s1_t0.npy", 2 * clip(0))
    np.testing.assert_array_equal(rows(prepared(**section))[0], 2 * before[0])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"axes": ["joint", "xyz", "frame"]},
            r"(?s)24 of the 24 clips .* Try axes: \[frame, joint, xyz\]",
        ),
        ({"layout": "utd20"}, "with 20 joints. Check data.axes and data.layout"),
        ({"layout": None, "pattern": "a{label}_*"}, "data.layout: say how the joints"),
        ({"pattern": "b{label}.npy"}, "no file of .* matches 'b{label}.npy'. One is called 'a1_"),
        ({"pattern": None}, "have no labels"),
        ({"bodies": 2}, "the arrays hold one body"),
        ({"labels": ["sit", "wave", "kick"]}, "there is no label 0"),
        ({"test": {"share": 0.2, "by": "person"}}, "Its columns are label, subject, trial"),
    ],
)
def test_mistakes_are_explained(section, prepared, keys, message):
    with pytest.raises((ConfigError, DataError), match=message):
        prepared(**section | keys)
