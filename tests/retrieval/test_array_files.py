import h5py
import numpy as np
import pytest
from scipy import io, sparse

from stoker.errors import DataError
from stoker.io.arrays import open_arrays, read_array

ARRAY = np.arange(24.0).reshape(2, 3, 4) / 4


def save_v73(path, fill):
    """As MATLAB lays it out: a header of its own, and then HDF5 with the axes reversed."""
    with h5py.File(path, "w", userblock_size=512) as store:
        fill(store)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def save_hdf5(path, array):
    with h5py.File(path, "w") as store:
        store["x"] = array


SAVERS = {
    "c.npy": np.save,
    "fortran.npy": lambda path, x: np.save(path, np.asfortranarray(x)),
    "big_endian.npy": lambda path, x: np.save(path, x.astype(">f4")),
    "packed.npz": lambda path, x: np.savez_compressed(path, x=x),
    "old.MAT": lambda path, x: io.savemat(path, {"x": x}, appendmat=False),
    "new.mat": lambda path, x: save_v73(path, lambda store: store.create_dataset("x", data=x.T)),
    "plain.h5": save_hdf5,
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_format_gives_the_array_and_says_when_it_is_damaged(tmp_path, name):
    path = tmp_path / name
    with pytest.raises(DataError, match="No such file"):
        read_array(path)
    SAVERS[name](path, ARRAY)
    np.testing.assert_array_equal(read_array(path), ARRAY)
    np.testing.assert_array_equal(read_array(path, "x"), ARRAY)
    whole = path.read_bytes()
    for number, broken in enumerate([whole[: len(whole) * 2 // 3], b"", b"<html>" * 50]):
        (path := tmp_path / f"{number}{name}").write_bytes(broken)
        with pytest.raises(DataError, match=f"cannot read .*{name}"):
            read_array(path)


@pytest.mark.parametrize(
    "text",
    [
        "1 2.5\n3 4\n",
        "\ufeff1,2.5,\r\n\r\n3, 4,\r\n",
        "# x, y\n1\t2.5\n3\t4",
        "x y\n1 2.5\n3 4\n",
        '"x 1";"y"\n"1";"2.5"\n3;4\n',
        "0,1\n1,2.5\n3,4\n",
    ],
)
def test_text(tmp_path, text):
    (path := tmp_path / "a.txt").write_text(text, encoding="utf-8")
    assert read_array(path).tolist() == [[1, 2.5], [3, 4]]


@pytest.mark.parametrize(
    "text", ["1,500;2,500\n", "1,5;2.5\n", "1,5 2,5\n", "1 2\n3\n", "a,2\n1,2\n"]
)
def test_text_that_is_not_plain_numbers_is_refused(tmp_path, text):
    (path := tmp_path / "a.txt").write_text(text)
    with pytest.raises(DataError, match="numbers alone"):
        read_array(path)


def test_an_empty_cell_is_nan(tmp_path):
    (path := tmp_path / "a.csv").write_text("0,1,\n,4,5\n")
    np.testing.assert_array_equal(read_array(path), [[0, 1, np.nan], [np.nan, 4, 5]])


def test_objects_are_never_unpickled_and_do_not_spoil_their_neighbours(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=ARRAY, notes=np.array([{"a": 1}]), count=3)
    assert read_array(path, "count").tolist() == [3]
    with pytest.raises(DataError, match="notes holds Python objects"):
        read_array(path, "notes")
    with pytest.raises(DataError, match=r"no array 'y'. It has: x \(2, 3, 4\)"):
        read_array(path, "y")


def test_cells_structs_text_and_sparse_matrices_are_alike_in_both_versions(tmp_path):
    cells, matrix = [np.ones((2, 3)), np.zeros((5, 3))], sparse.csc_array(np.eye(3, 2))
    clips, names = np.empty(2, object), np.array(["ab", "ü"], object)
    clips[:] = cells
    io.savemat(tmp_path / "a.mat", {"clips": clips, "names": names, "s": {"m": matrix}})

    def fill(store):
        texts = [np.array([[ord(letter)] for letter in name], "u2") for name in names]
        parts = [store.create_dataset(f"#refs#/c{n}", data=cell.T) for n, cell in enumerate(cells)]
        parts += [store.create_dataset(f"#refs#/t{n}", data=text) for n, text in enumerate(texts)]
        for part in parts[2:]:
            part.attrs["MATLAB_class"] = np.bytes_("char")
        for name, members in (("clips", parts[:2]), ("names", parts[2:])):
            store.create_dataset(name, data=[[m.ref] for m in members], dtype=h5py.ref_dtype)
        group = store.create_group("s/m")
        group.attrs["MATLAB_sparse"] = 3
        group["data"], group["ir"], group["jc"] = matrix.data, matrix.indices, matrix.indptr

    save_v73(tmp_path / "b.mat", fill)
    for name in ("a.mat", "b.mat"):
        found = {key: array.whole().tolist() for key, array in open_arrays(tmp_path / name).items()}
        assert found == {
            "clips/0": cells[0].tolist(),
            "clips/1": cells[1].tolist(),
            "names": ["ab", "ü"],
            "s/m": np.eye(3, 2).tolist(),
        }


def test_hdf5_groups_and_text(tmp_path):
    with h5py.File(path := tmp_path / "a.hdf5", "w") as store:
        store["train/x"], store["keys"], store["title"] = ARRAY, ["a", "ü"], "one"
    assert read_array(path, "keys").tolist() == ["a", "ü"]
    assert read_array(path, "title").tolist() == ["one"]
    assert open_arrays(path)["train/x"].shape == ARRAY.shape
