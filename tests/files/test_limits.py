"""Files that are too large or too deep are refused before they are expanded."""

import gzip
import struct
import zipfile
from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from scipy import sparse
from scipy.io import savemat

from stoker.config.compose import compose
from stoker.errors import ConfigError, DataError, Unreadable
from stoker.experiment.start_weights import start_from
from stoker.io.arrays import open_arrays, read_array
from stoker.io.pictures import upright
from stoker.io.tables import open_table
from stoker.tasks.detection.sources import read_annotations
from stoker.tasks.image.images import idx_images
from stoker.tasks.retrieval.features import read_meta
from stoker.tasks.skeleton.ntu import read_skeleton

LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.fixture
def small_allowance(monkeypatch):
    monkeypatch.setattr("stoker.io.text._ANY_GROWTH_BYTES", 1 << 20)


def read(path):
    table = open_table(path)
    return table.read(table.names)


@pytest.mark.parametrize("filler", [b"0,0\n", b"\n"])
def test_a_gzip_bomb_of_a_table(saved, small_allowance, filler):
    with pytest.raises(DataError, match="500 times its size"):
        read(saved(gzip.compress(b"a,b\n1,2\n" + filler * (20_000_000 // len(filler))), "t.csv.gz"))


def test_a_line_without_end(saved):
    with pytest.raises(DataError, match="a line of over 16 MB"):
        read(saved(b"a" * (17 << 20)))


@pytest.mark.parametrize("name", ["t.csv.gz", "c.json.gz"])
def test_a_packed_file_that_was_cut_short(saved, name):
    path = saved(gzip.compress(b"a,b\n" + b"1,2\n" * 999)[:-20], name)
    with pytest.raises(DataError, match=name):
        read(path) if "csv" in name else read_annotations(path, "coco", None)


def test_a_zip_bomb_of_a_workbook_even_if_it_understates_its_size(workbook, small_allowance):
    path = workbook(data=[["a", "b"], [1, 2]])
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/more.xml", b" " * 20_000_000)
    with pytest.raises(DataError, match="500 times its size"):
        read(path)
    stated = (20_000_000).to_bytes(4, "little")
    path.write_bytes(path.read_bytes().replace(stated, (9).to_bytes(4, "little")))
    with pytest.raises(DataError, match="damaged"):
        read(path)


def test_a_stray_cell_in_the_far_corner():
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "a", "b"
    book.save("t.xlsx")
    with pytest.raises(DataError, match="stray cell"):
        read("t.xlsx")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LAUGHS, "more than 100,000 values"),
        ("a: " + "[" * 100_000, "50 levels deep"),
        ("a: 1\n" * 300_000, "at most 1,000,000 bytes"),
    ],
    ids=["aliases", "depth", "size"],
)
def test_yaml(saved, text, message):
    with pytest.raises(ConfigError, match=message):
        compose(saved(text, "data.yaml"))
    saved("", "images/a.jpg")
    saved("0 0.5 0.5 0.1 0.1", "labels/a.txt")
    with pytest.raises(DataError, match=message):
        read_annotations(Path(), "yolo", None)


def test_json(saved, small_allowance):
    with pytest.raises(DataError, match="levels deep"):
        read_annotations(saved("[" * 200_000, "c.json"), "coco", None)
    with pytest.raises(DataError, match="500 times its size"):
        read_annotations(saved(gzip.compress(b" " * 20_000_000), "c.json.gz"), "coco", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<!DOCTYPE a [<!ENTITY b "bb">]><annotation>&b;</annotation>', "defines entities"),
        ("<annotation>" + "<a>" * 20_000, "as XML"),
        ("<annotation>" + " " * (17 << 20), "at most 16,777,216 bytes"),
    ],
    ids=["entities", "depth", "size"],
)
def test_xml(saved, text, message):
    with pytest.raises(DataError, match=message):
        read_annotations(saved(text, "voc/a.xml").parent, "voc", None)


def _hdf5(path, array):
    with h5py.File(path, "w") as store:
        store.create_dataset("x", array.shape, array.dtype)  # values never written take no room


def _mat73(path, array):
    with h5py.File(path, "w", userblock_size=512) as store:
        store.create_dataset("x", data=array, compression="gzip", chunks=array.shape)
    _sign_as_mat(path)


def _sign_as_mat(path):
    with Path(path).open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def _mat_cell(path, array):
    cell = np.empty(1, object)
    cell[0] = array
    savemat(path, {"x": cell}, do_compression=True)


def _idx(path, array):
    path.write_bytes(gzip.compress(struct.pack(">4i", 2051, *array.shape) + array.tobytes()))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.npz", lambda path, array: np.savez_compressed(path, x=array)),
        ("b.npz", lambda path, array: np.savez_compressed(path, *np.split(array, 10))),
        ("a.h5", _hdf5),
        ("a.mat", lambda path, array: savemat(path, {"x": array}, do_compression=True)),
        ("b.mat", _mat_cell),
        ("c.mat", _mat73),
        ("a-images-idx3-ubyte.gz", _idx),
    ],
)
def test_a_bomb_of_arrays(small_allowance, name, write):
    def shapes(path):
        if "idx" in name:
            return [idx_images(path, labelled=False).source.whole().shape]
        return [array.whole().shape for array in open_arrays(path).values()]

    write(path := Path(name), np.zeros((2000, 100, 100), np.uint8))
    with pytest.raises(DataError, match=f"{name} unpacks to over 500 times"):
        shapes(path)
    write(path := Path(f"small-{name}"), np.zeros((20, 100, 100), np.uint8))
    assert sum(map(np.prod, shapes(path))) == 200_000


def test_an_hdf5_file_that_stands_for_others_is_as_large_as_they(small_allowance):
    with h5py.File("part.h5", "w") as store:
        store["x"] = np.ones(2_000_000)
    layout = h5py.VirtualLayout((2_000_000,), float)
    layout[:] = h5py.VirtualSource("part.h5", "x", (2_000_000,))
    with h5py.File("all.h5", "w") as store:
        store.create_virtual_dataset("x", layout)
    assert read_array(Path("all.h5")).sum() == 2_000_000


def test_a_damaged_hdf5_file_is_named():
    _hdf5(path := Path("a.h5"), np.zeros(3))
    path.write_bytes(path.read_bytes().replace(b"TREE", b"TRE3"))
    with pytest.raises(DataError, match=r"cannot read a\.h5"):
        open_arrays(path)


def test_a_sparse_matrix_may_be_far_emptier(small_allowance):
    savemat("tags.mat", {"x": sparse.eye_array(2000, format="csc")}, do_compression=True)
    assert read_array(Path("tags.mat")).trace() == 2000
    savemat("bomb.mat", {"x": sparse.csc_array((10**9, 1000))})
    with pytest.raises(DataError, match="500 times"):
        read_array(Path("bomb.mat"))


def test_a_cell_that_contains_itself():
    with h5py.File("a.mat", "w", userblock_size=512) as store:
        cell = store.create_dataset("x", (1, 1), h5py.ref_dtype)
        cell[0, 0] = cell.ref
    _sign_as_mat("a.mat")
    with pytest.raises(DataError, match="contains itself"):
        read_array(Path("a.mat"))


@pytest.mark.parametrize("shape", [(10**12, 4), (10**12, 0)])
@pytest.mark.parametrize("order", [True, False])
def test_a_header_that_promises_too_much(shape, order):
    with Path("a.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": order, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(DataError, match="cut short"):
        open_arrays(Path("a.npy"))
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.write("a.npy")
    with pytest.raises(DataError, match="500 times"):
        open_arrays(Path("a.npz"))


def test_an_archive_whose_growth_cannot_be_bounded():
    with zipfile.ZipFile("a.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", b"")
    with pytest.raises(DataError, match="unusual way"):
        open_arrays(Path("a.npz"))


def test_a_packed_idx_file_is_held_to_its_checksum(saved):
    packed = bytearray(gzip.compress(struct.pack(">4i", 2051, 2, 2, 2) + bytes(8), 0))
    packed[-9] ^= 1
    with pytest.raises(DataError, match="CRC"):
        idx_images(saved(bytes(packed), "images-idx3-ubyte.gz"), labelled=False).source.whole()


def test_a_bomb_of_parquet(small_allowance):
    def written(column):
        parquet.write_table(pa.table({"a": column}), "t.parquet", store_schema=False)
        return Path("t.parquet")

    def repeated(texts, places):
        return pa.DictionaryArray.from_arrays(pa.array(places, pa.int32()), texts)

    for column in (pa.nulls(3_000_000, pa.int8()), repeated(["x" * 10**5], [0] * 10**4)):
        with pytest.raises(DataError, match="500 times"):
            open_table(written(column))
    one_long = repeated(["x" * 10**5, "y"], [0] + [1] * 10**4)
    assert len(read(written(one_long))["a"]) == 10**4 + 1


def test_a_bomb_of_a_picture(small_allowance):
    Image.new("L", (3000, 3000)).save("bomb.png")
    with pytest.raises(Unreadable, match="500 times"):
        upright("bomb.png", 32)
    Image.new("1", (2000, 2000)).save("blank.tif", compression="group4")
    assert upright("blank.tif", 32).size == (2000, 2000)


def test_a_bomb_of_weights(small_allowance):
    torch.save({"weight": torch.zeros(2000, 2000)}, "plain.pt")
    with zipfile.ZipFile("plain.pt") as plain, zipfile.ZipFile("bomb.pt", "w", 8) as packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    with pytest.raises(DataError, match="500 times"):
        start_from(Path("bomb.pt"), torch.nn.Linear(2, 2))


def test_coot_and_ntu_files(saved, small_allowance):
    with pytest.raises(DataError, match="levels deep"):
        read_meta(saved("[" * 200_000, "meta.json"), None)
    with saved("", "a.skeleton").open("wb") as file:
        file.truncate(65 << 20)
    with pytest.raises(Unreadable, match="at most 67,108,864 bytes"):
        read_skeleton("a.skeleton", 25)
