import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from stoker.tasks.skeleton.config import LAYOUTS, Augment
from stoker.tasks.skeleton.data import fitted
from stoker.tasks.skeleton.transforms import Augmenter, Preprocessing, cropped

ALL = ["joint", "velocity", "bone"]


@pytest.fixture
def clips():
    """The second body comes late, and the last two frames are padding."""
    clips = torch.randn(4, 9, 2, 25, 3, generator=torch.Generator().manual_seed(0))
    clips[:, :3, 1] = clips[:, 7:] = 0
    return clips


def view(normalise="none", inputs=ALL):
    return Preprocessing(LAYOUTS["ntu25"], normalise, inputs)


def augmented(clips, part=slice(0, 4), seed=0, is_flat=False, **limits):
    """The positions, back in the clips' own shape."""
    augment = Augmenter(view(), Augment(**limits), is_flat)
    random = np.random.RandomState(np.random.PCG64(seed))
    inputs, _ = augment(lambda places: (clips[places], None), len(clips), part, random)
    return inputs[:, 0, :3].permute(0, 2, 4, 3, 1)


def ramp(*values):
    return np.float32(values)[:, None, None, None] * np.ones((1, 2, 3), np.float32)


def test_the_inputs_are_the_published_ones(clips, direct):
    expected = np.stack([direct.features(clip.permute(3, 0, 2, 1).numpy()) for clip in clips])
    np.testing.assert_allclose(view()(clips), expected, atol=1e-4)
    assert torch.equal(view(inputs=["bone", "joint"])(clips), view()(clips)[:, [2, 0]])


def test_millimetres_along_an_axis_give_no_nan():
    clips = torch.zeros(1, 3, 1, 25, 3)
    clips[..., 0] = torch.rand(25) * 1e5
    assert view()(clips).isfinite().all()


def test_origin_ignores_where_the_clip_takes_place(clips):
    moved = clips + 5 * (clips != 0)
    normalised = view("origin").normalised(moved)
    torch.testing.assert_close(normalised, view("origin").normalised(clips))
    assert not normalised[:, 0, 0, 1].any() and normalised[:, 1, 0, 1].all()
    assert not normalised[:, :3, 1].any() and not normalised[:, 7:].any()


def test_view_lays_the_spine_on_z_and_then_the_shoulders_on_x(clips):
    for clip, found in zip(clips.numpy(), view("view").normalised(clips), strict=True):
        pose = clip[0, 0]
        first, _ = Rotation.align_vectors([0, 0, 1], pose[1] - pose[0])
        second, _ = Rotation.align_vectors([1, 0, 0], first.apply(pose[8] - pose[4]))
        centred = (clip - clip[:, :1, 1:2]) * (clip != 0)
        np.testing.assert_allclose(found, centred @ (second * first).as_matrix().T, atol=1e-4)


def test_rotation_is_rigid_and_within_its_limits(clips):
    turned = augmented(clips, rotate=[0.0, 30.0, 0.0])
    torch.testing.assert_close(turned.norm(dim=4), clips.norm(dim=4))
    torch.testing.assert_close(turned[..., 1], clips[..., 1])
    cosines = torch.cosine_similarity(turned[:, 0, 0, 0, ::2], clips[:, 0, 0, 0, ::2])
    assert cosines.min() > np.cos(np.radians(30)) and len(cosines.unique()) == 4
    flat = clips * torch.tensor([1, 1, 0])
    assert not augmented(flat, rotate=30.0, is_flat=True)[..., 2].any()


def test_scale_stretches_each_axis_within_its_limit(clips):
    ratios = augmented(clips, scale=0.2)[:, 0, 0] / clips[:, 0, 0]
    assert ratios.std(1).max() < 1e-5 and 0.05 < (ratios - 1).abs().max() <= 0.2


def test_a_crop_fills_the_clips_own_time():
    clip = torch.from_numpy(ramp(1, 2, 3, 4, 5, 0, 0))[None]
    found = cropped(clip, torch.tensor([[0.25, 0.25]]))
    assert found[0, :, 0, 0, 0].tolist() == [2, 2.5, 3, 3.5, 4, 0, 0]


def test_a_clip_is_changed_alike_however_its_update_is_cut_up(clips):
    limits = {"rotate": 20.0, "scale": 0.1, "crop": 0.3}
    whole = augmented(clips, **limits)
    torch.testing.assert_close(augmented(clips, slice(1, 3), **limits), whole[1:3])
    assert not torch.equal(augmented(clips, seed=1, **limits), whole)
    assert torch.equal(augmented(clips), clips)


@pytest.mark.parametrize(
    ("fit", "frames", "expected"),
    [
        ("resample", 5, [1, 2, 3, 4, 5]),
        ("pad", 6, [1, 0, 3, 5, 0, 0]),
        ("pad", 3, [1, 0, 3]),
        ("loop", 7, [1, 3, 5, 1, 3, 5, 1]),
    ],
)
def test_clips_are_brought_to_one_length(fit, frames, expected):
    assert fitted(ramp(1, 0, 3, 5), frames, 1, fit)[:, 0, 0, 0].tolist() == expected


def test_a_body_that_enters_does_not_grow_out_of_nothing():
    clip = np.concatenate([ramp(1, 9), ramp(0, 4)], axis=1)
    assert fitted(clip, 4, 2, "resample")[:, 1, 0, 0].tolist() == [0, 0, 4, 4]


def test_lost_joints_are_interpolated_and_lost_frames_are_empty():
    clip = ramp(1, 2, 3, 4)
    clip[1, 0, 0, 1] = clip[3] = np.nan
    np.testing.assert_array_equal(fitted(clip, 4, 1, "pad"), ramp(1, 2, 3, 0))
    clip[:, 0, 0] = np.nan
    np.testing.assert_array_equal(fitted(clip, 4, 1, "pad"), ramp(1, 2, 3, 0))
