"""NPY and NPZ files, and files of labels."""

import gzip
import io
import zipfile

import numpy as np
import pytest
import scipy.sparse

from jaxops.cli import _read

X = np.random.default_rng(0).normal(size=(12, 4)).astype(np.float32)
CLASSES = np.arange(12) % 3


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(contents, **options):
        (path := tmp_path / "data").write_bytes(contents)
        return _read.read_table(str(path), _read.Options(**{"max_bytes": 2**20} | options))

    return read


@pytest.mark.parametrize(
    "contents",
    [
        pytest.param(saved(np.save, X), id="npy"),
        pytest.param(saved(np.save, np.asfortranarray(X).astype(">f4")), id="fortran, big-endian"),
        pytest.param(saved(np.save, X.reshape(12, 2, 2)), id="images"),
        pytest.param(gzip.compress(saved(np.save, X)), id="gzip"),
        pytest.param(saved(np.savez_compressed, X), id="npz"),
    ],
)
def test_an_array_is_known_by_its_contents(read, contents):
    table = read(contents)
    np.testing.assert_array_equal(table.x, X)
    assert (table.features, table.ids, table.labels) == ([], None, None)


def test_an_archives_vectors_are_ids_and_labels(read):
    names = [f"é{i}" for i in range(12)]
    table = read(saved(np.savez, X=X, y=CLASSES[:, None], names=np.char.encode(names), note="unused"))
    assert (table.ids, table.labels) == (("names", names), ("y", list("012" * 4)))
    with pytest.raises(ValueError, match="--keep cannot add column 'y'"):
        read(saved(np.savez, X=X, y=CLASSES), keep=["y"])


def test_one_of_several_tables_must_be_chosen(read):
    contents = saved(np.savez, x_train=X, y_train=CLASSES, x_test=X[:9], y_test=CLASSES[:9])
    with pytest.raises(ValueError, match=r"--array; it holds 'x_train' \(12, 4\)"):
        read(contents)
    table = read(contents, array="x_test")
    assert (table.x.shape, table.labels.name) == ((9, 4), "y_test")


def test_columns_are_chosen_by_number(read):
    table = read(saved(np.save, np.column_stack([X, CLASSES])), label="-1", drop=["1"])
    np.testing.assert_array_equal(table.x, X[:, 1:])
    assert table.labels.cells == list("012" * 4)


def test_a_sparse_matrix_stays_sparse(read):
    table = read(saved(scipy.sparse.save_npz, scipy.sparse.coo_array(X * (X > 0))), drop=["1"])
    np.testing.assert_array_equal(table.x.toarray(), (X * (X > 0))[:, 1:])


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_nothing_is_unpickled(read, tmp_path, save):
    with pytest.raises(ValueError, match="never unpickled"):
        read(saved(save, np.array([Trap(tmp_path / "sprung")])))
    assert not (tmp_path / "sprung").exists()


def workbook():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return file.getvalue()


WITH_NAN = np.where(np.arange(48).reshape(12, 4) == 30, np.nan, X)
REFUSED = {
    r"index \[7, 2\] is nan": saved(np.save, WITH_NAN),
    r"index \[7, 2\] is nan;": saved(scipy.sparse.save_npz, scipy.sparse.csr_array(WITH_NAN)),
    "real numbers, got dtype complex": saved(np.save, X * 1j),
    "must have rows and columns": saved(np.save, X[:0]),
    "damaged or cut short": saved(np.save, X)[:-9],
    "NumPy data are damaged": saved(np.savez, X)[:-30],
    "unpacked, it is over the limit": saved(np.savez_compressed, np.zeros((600, 600))),
    "Excel": workbook(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_array_is_refused(read, message):
    with pytest.raises(ValueError, match=message):
        read(REFUSED[message])


@pytest.mark.parametrize("contents", [b"1\n2\n1\n", b'"label"\r\n1\r\n2\r\n1', saved(np.save, [1.0, 2.0, 1.0])])
def test_a_file_of_labels(tmp_path, contents):
    (path := tmp_path / "labels").write_bytes(contents)
    assert _read.read_labels(str(path), 3, _read.Options(max_bytes=1000)) == ("label", ["1", "2", "1"])
    with pytest.raises(ValueError, match="a label for each of the 5 rows"):
        _read.read_labels(str(path), 5, _read.Options(max_bytes=1000))
