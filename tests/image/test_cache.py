import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from stoker.data import cache
from stoker.data.cache import Layout, cache_folder, cached_rows
from stoker.errors import StorageError
from stoker.tasks.image import images
from stoker.tasks.retrieval.features import Items

LAYOUT = Layout((6, 4))
ROWS = np.arange(24, dtype=np.uint8).reshape(6, 4)
WRITER = """
import os, sys, time, numpy as np
from stoker.data.cache import Layout, cached_rows
def blocks():
    print("decoding", flush=True)
    yield np.arange(12, dtype=np.uint8).reshape(3, 4)
    sys.stdin.readline()
    yield np.arange(12, 24, dtype=np.uint8).reshape(3, 4)
print("asking", flush=True)
print(cached_rows("key", Layout((6, 4)), blocks(), "rows").array.sum())
"""


def writer():
    pipe = subprocess.PIPE
    process = subprocess.Popen([sys.executable, "-c", WRITER], stdin=pipe, stdout=pipe, text=True)
    assert process.stdout.readline() == "asking\n"
    return process


def never():
    raise AssertionError("decoded again")
    yield


def test_rows_are_decoded_once_unless_their_file_is_damaged():
    cached_rows("key", LAYOUT, [ROWS[:2], ROWS[2:]], "rows")
    assert (
        cached_rows("key", LAYOUT, never(), "rows").take(np.array([5, 0])) == ROWS[[5, 0]]
    ).all()
    os.truncate(cache_folder() / "decoded/key.rows", 10)
    assert (cached_rows("key", LAYOUT, [ROWS], "rows").array == ROWS).all()


def test_a_kill_while_decoding_leaves_nothing_that_is_used():
    with writer() as process:
        assert process.stdout.readline() == "decoding\n"
        process.kill()
    assert (cached_rows("key", LAYOUT, [ROWS + 1], "rows").array == ROWS + 1).all()
    assert [file.name for file in cache_folder().glob("decoded/*.rows")] == ["key.rows"]


def test_of_two_runs_at_once_one_decodes():
    first = writer()
    assert first.stdout.readline() == "decoding\n"
    second = writer()
    assert first.communicate("\n")[0] == second.communicate("\n")[0] == f"{ROWS.sum()}\n"


def test_what_has_not_been_used_for_a_month_is_removed():
    for key in ("old", "used"):
        cached_rows(key, LAYOUT, [ROWS], "rows")
    for file in cache_folder().glob("decoded/*.rows"):
        os.utime(file, (time.time() - 40 * 86400,) * 2)
    cached_rows("used", LAYOUT, never(), "rows")
    cached_rows("new", LAYOUT, [ROWS], "rows")
    assert {file.stem for file in cache_folder().glob("decoded/*.rows")} == {"used", "new"}


def test_a_cache_that_cannot_be_written_names_the_remedy(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("STOKER_CACHE", "file/cache")
    with pytest.raises(StorageError, match="STOKER_CACHE"):
        cached_rows("key", LAYOUT, [ROWS], "rows")


@pytest.mark.skipif(sys.platform != "linux", reason="others count mapped pages differently")
def test_reading_all_the_rows_does_not_grow_the_process():
    blocks = (np.full((10, 100_000), n, np.uint8) for n in range(100))
    rows = cached_rows("key", Layout((1000, 100_000)), blocks, "rows")
    before = psutil.Process().memory_info().rss
    for index in np.random.default_rng(0).permutation(1000).reshape(-1, 20):
        assert (rows.take(index)[:, -1] == index // 10).all()
    assert psutil.Process().memory_info().rss - before < 20e6


def test_an_unchanged_file_is_read_once_and_an_edit_is_seen(monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_NS", 0)
    read, digest = [], cache._digest
    monkeypatch.setattr(cache, "_digest", lambda path: read.append(path) or digest(path))
    for name, text in (("a", "one"), ("b", "two"), ("c", "one")):
        Path(name).write_text(text)
    time.sleep(0.02)
    first = cache.file_digests(["a", "b", "c"], "owner")
    assert first[0] == first[2] != first[1]
    shutil.copystat("b", "c")
    Path("b").write_text("one")
    shutil.copystat("c", "b")  # the same size and time of modification as before
    read.clear()
    assert (cache.file_digests(["a", "b"], "owner") == first[0]).all()
    assert read == ["b"]


def test_only_new_and_changed_images_are_decoded(write_folder, prepare, monkeypatch):
    def pixels():
        return prepare(valid=None).splits["train"].data.rows.array.copy()

    write_folder(numbers=range(5, 45))
    pixels()
    decoded, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda p, frame: decoded.append(p) or decode(p, frame))
    write_folder(numbers=[0])
    Image.new("RGB", (12, 12), "white").save("photos/green/10.png")
    Path("photos/red/6.png").rename("photos/blue/moved.png")
    Path("photos/blue/8.png").unlink()
    patched = pixels()
    assert sorted(Path(path).name for path in decoded) == ["0.png", "10.png"]

    for rows in cache_folder().glob("decoded/*.rows"):
        os.truncate(rows, 10)
    decoded.clear()
    assert np.array_equal(pixels(), patched) and len(decoded) == 40


def flip(file, place):
    content = bytearray(file.read_bytes())
    content[place] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("keep_pages", [True, False])
def test_any_flipped_bit_is_mended(keep_pages):
    cached_rows("key", LAYOUT, [ROWS], "rows")
    file = cache_folder() / "decoded/key.rows"
    whole = file.read_bytes()
    for place in range(len(whole)):
        flip(file, place)
        rows = cached_rows("key", LAYOUT, [ROWS], "rows")
        for index in ([4, 1], [1, 0, 2], [5, 3]):
            assert (rows.take(np.array(index), keep_pages=keep_pages) == ROWS[index]).all()
        assert file.read_bytes() == whole


def test_a_row_is_verified_only_once_it_is_read():
    cached_rows("key", LAYOUT, [ROWS], "rows")
    flip(cache_folder() / "decoded/key.rows", 0)
    rows = cached_rows("key", LAYOUT, never(), "rows")
    assert (rows.take(np.arange(1, 6)) == ROWS[1:]).all()
    one, other = (cached_rows("key", LAYOUT, blocks, "rows") for blocks in ([ROWS], never()))
    assert (one.whole() == ROWS).all() and (other.whole() == ROWS).all()


def test_a_damaged_cache_is_not_mended_with_other_data():
    cached_rows("key", LAYOUT, [ROWS], "rows")
    flip(cache_folder() / "decoded/key.rows", 0)
    with pytest.raises(StorageError, match=r"key\.rows was damaged"):
        cached_rows("key", LAYOUT, [ROWS + 1], "rows").whole()
    assert (cached_rows("key", LAYOUT, [ROWS], "rows").whole() == ROWS).all()


@pytest.mark.parametrize("suffix", ["rows", "files"])
def test_damage_is_not_copied_into_the_next_set(write_folder, prepare, suffix):
    def pixels():
        return prepare(valid=None).splits["train"].data.rows.whole().copy()

    write_folder(numbers=range(5, 25))
    pixels()
    (file,) = cache_folder().glob(f"decoded/*.{suffix}")
    if suffix == "rows":
        flip(file, 0)
    else:
        np.roll(np.fromfile(file, np.uint64), 1).tofile(file)
    write_folder(numbers=[0])
    patched = pixels()
    shutil.rmtree(cache_folder())
    assert np.array_equal(patched, pixels())


def test_cached_features_are_verified_however_they_are_read():
    def items():
        return Items.of_sequences("video", [2, 4], 4, [steps], "key")

    steps = ROWS.astype(np.float32)
    items()
    for kept in (
        lambda each: each,
        Items.without_store,
        lambda each: pickle.loads(pickle.dumps(each)),
    ):
        flip(cache_folder() / "decoded/key.rows", 20)
        assert (kept(items()).fetch(np.arange(6)) == steps).all()


def test_a_damaged_memory_of_digests_is_forgotten(monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_NS", -(10**9))
    Path("a").write_text("one")
    (right,) = cache.file_digests(["a"], "owner")
    (memory,) = cache_folder().glob("digests/*.npy")
    for place in range(0, memory.stat().st_size, 7):
        flip(memory, place)
        assert cache.file_digests(["a"], "owner") == [right]
