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
    with pytest.raises(ValueError, match="--array may name 'x_train', 'x_test'"):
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


def test_members_that_cannot_be_used_do_not_cost_the_table(read, tmp_path, caplog):
    traps, records = np.array([Trap(tmp_path / "sprung")] * 12), np.zeros(12, "i4,f4")
    for options in ({}, {"array": "x"}):
        table = read(saved(np.savez, x=X, label=traps, meta=records), **options)
        np.testing.assert_array_equal(table.x, X)
        assert (table.ids, table.labels) == (None, None)
    assert "'label' not used (Python objects" in caplog.text
    assert not (tmp_path / "sprung").exists()


def flipped(data, at, bit):
    return data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :]


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("data.csv", "1,2")
    return file.getvalue()


WITH_NAN = np.where(np.arange(48).reshape(12, 4) == 30, np.nan, X)
REFUSED = {
    r"index \[7, 2\] is nan": saved(np.save, WITH_NAN),
    r"index \[7, 2\] is nan;": saved(scipy.sparse.save_npz, scipy.sparse.csr_array(WITH_NAN)),
    "real numbers, got dtype complex": saved(np.save, X * 1j),
    "must have rows and columns": saved(np.save, X[:0]),
    "damaged or cut short": saved(np.save, X)[:-9],
    "is no NPZ or XLSX file": saved(np.savez, X)[:-30],
    "unpacked, it is over the limit": saved(np.savez_compressed, np.zeros((600, 600))),
    "neither NPZ nor XLSX": zipped(),
    "is no NumPy file": flipped(saved(np.save, X), 21, 16),
    "Bad CRC": flipped(saved(np.savez, x=X), saved(np.savez, x=X).index(b"\x93NUMPY") + 8, 4),
    "over the limit of 1 MiB": saved(scipy.sparse.save_npz, scipy.sparse.coo_array((3, 10**12))),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_array_is_refused(read, message):
    with pytest.raises(ValueError, match=message):
        read(REFUSED[message])


@pytest.fixture
def label(read, tmp_path):
    def label(contents, table=None, **options):
        (path := tmp_path / "labels").write_bytes(contents)
        return _read.labelled(read(table or saved(np.save, X[:3])), str(path), _read.Options(max_bytes=1000, **options))

    return label


@pytest.mark.parametrize("contents", [b"1\n2\n1\n", b'"label"\r\n1\r\n2\r\n1', saved(np.save, [1.0, 2.0, 1.0])])
def test_a_file_of_labels(label, contents):
    assert label(contents).labels == ("label", ["1", "2", "1"])
    with pytest.raises(ValueError, match="a label for each of the 12 rows"):
        label(contents, saved(np.save, X))
    with pytest.raises(ValueError, match="no column 'kind' for --label"):
        label(contents, label="kind")


def test_a_label_may_hold_a_separator(label):
    assert label(b"a, b\nc\td\na, b").labels.cells == ["a, b", "c\td", "a, b"]


@pytest.mark.parametrize("separator", [b"\t", b","])
def test_the_projectors_metadata_gives_ids_and_labels(label, separator):
    contents = b"word|label|size\nthe|red|7\nof|red|8\nand|blue|7\n".replace(b"|", separator)
    table = label(contents)
    assert (table.ids, table.labels) == (("word", ["the", "of", "and"]), ("label", ["red", "red", "blue"]))
    assert label(contents, label="size").labels == ("size", ["7", "8", "7"])
    with pytest.raises(ValueError, match="ids in another order"):
        label(contents, b"of,1.5\nthe,2.5\nand,3.5")
