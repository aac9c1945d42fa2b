"""Extra columns, class codes, and people on one side of a split."""

from pathlib import Path

import numpy as np
import pytest

import stoker
from stoker.errors import Unreadable
from stoker.experiment.plan import resolve
from stoker.tasks.skeleton.formats import USUAL_AXES, arranged

RANDOM = np.random.default_rng(0)
CLIP = RANDOM.normal(size=(7, 5, 3)).astype(np.float32)
SURE = np.concatenate([CLIP, RANDOM.random((7, 5, 1))], 2)
FRAMES, JOINTS = np.divmod(np.arange(35), 5)
BY_FRAME, BY_JOINT = CLIP.reshape(7, -1), CLIP.reshape(-1, 3)


@pytest.mark.parametrize(
    "array",
    [
        SURE,
        SURE.reshape(7, -1),
        SURE.reshape(-1, 4),
        np.c_[BY_JOINT, np.ones(35)],
        np.c_[BY_JOINT, RANDOM.integers(3, size=35)],
        np.c_[[190, 192, 192, 196, 198, 200, 204], BY_FRAME],
        np.c_[np.arange(7), np.arange(7) / 30, BY_FRAME],
        np.c_[BY_FRAME, np.full(7, 12)],
        np.c_[JOINTS + 1, BY_JOINT],
        np.c_[FRAMES, JOINTS, SURE.reshape(-1, 4)],
    ],
)
def test_extra_columns_are_left_out(array):
    np.testing.assert_array_equal(arranged(array, USUAL_AXES, 5)[:, 0], CLIP)


def test_a_joint_at_0_with_no_confidence_is_lost():
    pixels = np.concatenate([100 + CLIP[..., :2], SURE[..., 3:]], 2)
    pixels[2, 3] = 0
    lost = np.isnan(arranged(pixels.reshape(7, -1), ["frame", "joint", "xy"], 5)).any(3)
    assert np.argwhere(lost).tolist() == [[2, 0, 3]]


def test_a_column_that_could_be_a_coordinate_must_be_named():
    either = np.c_[np.arange(7), BY_FRAME[:, 1:], np.arange(7) * 2]
    for array in (either, np.c_[RANDOM.normal(size=7), BY_FRAME]):
        with pytest.raises(Unreadable, match=r"data\.drop"):
            arranged(array, USUAL_AXES, 5)
        kept = arranged(array, USUAL_AXES, 5, [0]).reshape(7, -1)
        np.testing.assert_array_equal(kept, array[:, 1:].astype(np.float32))


def test_class_codes_stay_apart(clip, section, prepared):
    Path("codes").mkdir()
    for number, code in enumerate(["0117", "117", "20"]):
        np.save(f"codes/a{code}_s1_t1.npy", clip(number))
    assert {*prepared(**section | {"train": "codes"}).family.target.classes} == {
        "0117",
        "117",
        "20",
    }


@pytest.mark.parametrize("test", [None, 0.25, {"where": {"subject": 2}}])
def test_no_one_is_scored_who_was_trained_on(section, prepared, test):
    parts = [each.origin for each in prepared(**section, valid=0.1, test=test).splits.values()]
    people = [{*part.source.column("subject")[part.index]} for part in parts]
    assert len(people) == 2 + bool(test) and sum(map(len, people)) == 4


def test_a_split_on_another_column_may_part_people(section, prepared):
    ready = prepared(**section, valid=0.1, test={"where": {"trial": [0, 6]}})
    assert len(ready.splits["test"].origin) == 2


@pytest.mark.parametrize(("preset", "scale"), [({}, 0.1), ({"augment": "strong"}, 0.2)])
def test_one_change_keeps_the_rest_of_a_preset(section, preset, scale):
    config = resolve({"task": "skeleton", "data": section | preset}, ["data.augment.rotate=5"])
    assert (config.data.augment.rotate, config.data.augment.scale) == (5, scale)


def test_clips_are_prepared_as_for_the_run_that_gives_the_weights(config, section):
    own = {"normalise": "none", "inputs": ["bone", "joint"], "frames": 8, "fit": "loop"}
    (source,) = stoker.train(config(own), verbose=0)
    del section["frames"]
    tuned = {"task": "skeleton", "data": section, "weights": source.directory}
    data = resolve(tuned).data
    assert {key: getattr(data, key) for key in own} == own
    assert resolve(tuned, ["data.frames=32"]).data.frames == 32
