import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as tv

from stoker.data import transforms
from stoker.data.batches import Placement
from stoker.data.order import Shard
from stoker.data.sources import LoaderFactory
from stoker.errors import ConfigError

IMAGES = torch.rand(64, 3, 10, 14, generator=torch.Generator().manual_seed(0))
DRAWS = np.random.default_rng(0).random((64, transforms.DRAWS))


def updates(data, steps=(0, 4), seed=0, share=None, device="cpu", shuffle=True):
    feed = LoaderFactory(Placement(torch.device(device)), share or Shard(), seed)
    return list(feed.training(data, 12, shuffle=shuffle, drop_last=False).batches(*steps))


def joined(pieces):
    return [torch.cat(field) for field in zip(*pieces, strict=True)]


@pytest.fixture
def data(arrays, prepare):
    def data(augment, images=arrays[0], **keys):
        source = {"images": images, "labels": arrays[1]}
        return prepare(source, valid=None, augment=augment, **keys).splits["train"].data

    return data


def test_crop_is_torchvisions_with_every_shift():
    shifts = set()
    for image, cropped in zip(IMAGES, transforms.crop(IMAGES, DRAWS, 1), strict=True):
        crops = {(y, x): tv.crop(tv.pad(image, [1]), y, x, 10, 14) for y, x in np.ndindex(3, 3)}
        (shift,) = (shift for shift, crop in crops.items() if crop.equal(cropped))
        shifts.add(shift)
    assert len(shifts) == 9


def test_resized_crop_is_torchvisions():
    draws = np.array([[0.0, 0.0, 0.0, 1.0, 0.0]])
    ours = transforms.resized_crop(IMAGES[:1], draws, (10, 14), [0.25, 1], [1, 1])
    theirs = tv.resized_crop(IMAGES[:1], 0, 7, 5, 7, [10, 14], antialias=False)
    torch.testing.assert_close(ours[..., :-1, 1:], theirs[..., :-1, 1:])  # ours sees past the box


def test_resized_crops_have_the_area_asked_for():
    ramps = torch.stack(torch.meshgrid(*[(torch.arange(200) + 0.5) / 200] * 2, indexing="ij"))
    crops = transforms.resized_crop(
        ramps.expand(64, -1, -1, -1), DRAWS, (50, 50), [0.3, 0.9], [0.5, 2]
    )
    sides = (crops.amax((2, 3)) - crops.amin((2, 3))) * 50 / 49
    np.testing.assert_allclose(sides.prod(1), 0.3 + 0.6 * DRAWS[:, 0], atol=1e-3)


def test_flip_mirrors_some_images():
    flipped = transforms.flip(IMAGES, DRAWS, 0.5, 0.0)
    same, mirrored = ((flipped == each).flatten(1).all(1) for each in (IMAGES, tv.hflip(IMAGES)))
    assert (same ^ mirrored).all() and 20 < mirrored.sum() < 44
    assert transforms.flip(IMAGES, DRAWS, 0.0, 1.0).equal(tv.vflip(IMAGES))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("place", range(3))
def test_colour_is_torchvisions(place, channels):
    adjust = (tv.adjust_brightness, tv.adjust_contrast, tv.adjust_saturation)[place]
    images = IMAGES[:, :channels]
    ours = transforms.colour(images, DRAWS, *0.5 * np.eye(4)[place])
    theirs = [adjust(x, 0.5 + draw) for x, draw in zip(images, DRAWS[:, place], strict=True)]
    torch.testing.assert_close(ours, torch.stack(theirs), atol=1e-3, rtol=0)


def test_hue_turns_colours_and_leaves_greys():
    greys = IMAGES[:, :1].expand(-1, 3, -1, -1)
    torch.testing.assert_close(transforms.colour(greys, DRAWS, 0, 0, 0, 0.5), greys)
    assert (transforms.colour(IMAGES, DRAWS, 0, 0, 0, 0.5) - IMAGES).abs().mean() > 0.1


def test_erase_paints_one_box_of_the_area_asked_for():
    painted = transforms.erase(torch.zeros(64, 1, 50, 60), DRAWS, [1], 0.5, [0.1, 0.3], [0.3, 3])[
        :, 0
    ]
    assert painted.bool().equal(painted.bool().any(1, True) & painted.bool().any(2, True))
    areas = (0.1 + 0.2 * DRAWS[:, 0]) * (DRAWS[:, 4] < 0.5)
    np.testing.assert_allclose(painted.mean((1, 2)), areas, atol=0.02)


@pytest.mark.parametrize("mixes", [["mixup"], ["cutmix"], ["mixup", "cutmix"]])
def test_a_mixed_label_is_the_share_of_its_pixels(arrays, data, mixes):
    pure = np.broadcast_to(255 * np.eye(3, dtype=np.uint8)[arrays[1], None, None], (30, 12, 12, 3))
    mixed = data(mixes, pure)
    images, labels = joined(piece for (piece,) in updates(mixed))
    shares = images.mean((2, 3)) * torch.tensor(mixed.view.std) + torch.tensor(mixed.view.mean)
    torch.testing.assert_close(shares, labels, atol=1e-4, rtol=0)
    assert len(labels.amax(1).unique()) > 10


@pytest.mark.parametrize("augment", ["light", "strong", ["resized_crop", "cutmix"]])
@pytest.mark.parametrize(("ranks", "micro_batch"), [(1, 5), (2, None), (4, 1)])
def test_an_update_is_the_same_however_it_is_shared_out(data, augment, ranks, micro_batch):
    augmented = data(augment)
    shares = [updates(augmented, share=Shard(rank, ranks, micro_batch)) for rank in range(ranks)]
    for (whole,), *parts in zip(updates(augmented), *shares, strict=True):
        pieces = [piece for part in parts for piece in part]
        torch.testing.assert_close(joined(pieces), list(whole))


def test_draws_follow_from_the_seed_and_the_step(arrays, data):
    alike = data("strong", arrays[0][:1].repeat(30, 0))
    first, _, _, next_epoch = (pieces[0][0] for pieces in updates(alike, shuffle=False))
    assert len(first.unique(dim=0)) == 12 and not first.equal(next_epoch)
    assert updates(alike, (3, 4), shuffle=False)[0][0][0].equal(next_epoch)
    assert not updates(alike, seed=1, shuffle=False)[0][0][0].equal(first)


def test_evaluation_is_never_augmented(arrays, data):
    strong = data("strong")
    feed = LoaderFactory(Placement(torch.device("cpu")), Shard(), 0)
    images, labels = joined(batch for _, batch in feed.evaluation(strong, 7).once())
    plain = torch.from_numpy(arrays[0]).permute(0, 3, 1, 2) / 255
    torch.testing.assert_close(images, tv.normalize(plain, strong.view.mean, strong.view.std))
    assert labels.tolist() == arrays[1].tolist()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("limit", [0, 1])
def test_where_the_images_lie_changes_no_batch(data, device, limit):
    moved = updates(data("strong", resident_limit=limit), device=device)
    torch.testing.assert_close(moved, updates(data("strong")), check_device=False)


@pytest.mark.parametrize(
    ("augment", "message"),
    [("ligt", "light"), (["flipp"], "flip"), ([{"type": "erase", "scale": [0.5, 0.1]}], "lowest")],
)
def test_a_wrong_augmentation_is_refused(data, augment, message):
    with pytest.raises(ConfigError, match=message):
        data(augment)
