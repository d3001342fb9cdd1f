"""Files that each format's own library wrote."""

import gzip
import io
import json
import sys

import anndata
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
from sklearn.datasets import dump_svmlight_file

from jaxops.cli import _read

X = np.random.default_rng(0).normal(size=(12, 4)).round(6)
SPARSE = scipy.sparse.csr_array(X * (X > 0))
IDS, KINDS, NAMES = [f"s{i}" for i in range(12)], ["café", "thé", "eau"] * 4, list("abcd")
FRAME = pd.DataFrame(X, columns=NAMES).assign(id=IDS, kind=KINDS)
LISTS = pd.DataFrame({"id": IDS, "kind": KINDS, "embedding": X.tolist()})


@pytest.fixture
def read(tmp_path):
    def read(write, **options):
        write(path := tmp_path / "data.xlsx")
        return _read.read_table(str(path), _read.Options(**{"max_bytes": 2**20} | options))

    return read


def cells(x=X, **more):
    obs = pd.DataFrame({"counts": np.arange(12) % 2}, index=IDS)
    return anndata.AnnData(x, obs.assign(kind=pd.Categorical(KINDS)), pd.DataFrame(index=NAMES), **more)


def arrow(**columns):
    return lambda path: pq.write_table(pa.table(columns), path)


def market(x):
    return lambda path: (scipy.io.mmwrite(file := io.BytesIO(), x), path.write_bytes(file.getvalue()))


def svmlight(x, **options):
    matrix = scipy.sparse.csr_matrix(x.toarray())
    return lambda path: dump_svmlight_file(matrix, np.arange(x.shape[0]) % 3, str(path), **options)


TABLES = {
    "Parquet": FRAME.to_parquet,
    "Parquet with an index and categories": FRAME.astype({"kind": "category"})
    .set_index("id")
    .rename_axis(None)
    .to_parquet,
    "Parquet of a shuffled frame": FRAME.set_axis(np.arange(12) ** 2 % 101).to_parquet,
    "Parquet of numbers as text": FRAME.astype(str).to_parquet,
    "Parquet of lists": LISTS.to_parquet,
    "Parquet of fixed lists": arrow(id=IDS, kind=KINDS, v=pa.array(X.tolist(), pa.list_(pa.float64(), 4))),
    "Parquet of tensors": arrow(id=IDS, kind=KINDS, v=pa.FixedShapeTensorArray.from_numpy_ndarray(X.reshape(12, 2, 2))),
    "Parquet with records": arrow(image=[{"bytes": b"%d" % i} for i in range(12)], id=IDS, kind=KINDS, v=X.tolist()),
    "h5ad": lambda path: cells().write_h5ad(path),
    "XLSX": lambda path: FRAME.to_excel(path, index=False),
    "XLSX off the corner": lambda path: FRAME.to_excel(path, index=False, startrow=3, startcol=2),
    "XLSX of lists": lambda path: LISTS.to_excel(path, index=False),
    "JSON Lines": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "JSON Lines of lists, gzip": lambda path: LISTS.to_json(path, orient="records", lines=True, compression="gzip"),
    "JSON Lines from Windows": lambda path: path.write_text(
        "".join(json.dumps(row, ensure_ascii=False) + "\r\n\r\n" for row in LISTS.to_dict("records")), "utf-16"
    ),
}


@pytest.mark.parametrize("write", TABLES.values(), ids=TABLES)
def test_a_table_comes_with_its_ids_and_labels(read, write):
    table = read(write)
    np.testing.assert_array_equal(table.x, X)
    assert (table.ids, table.labels) == (("id", IDS), ("kind", KINDS))
    assert table.features in (NAMES, [])


@pytest.mark.parametrize("name", ["Parquet", "h5ad", "XLSX", "JSON Lines"])
def test_the_flags_mean_the_same_in_every_format(read, name):
    table = read(TABLES[name], label="c", drop=["a"])
    np.testing.assert_array_equal(table.x, X[:, [1, 3]])
    np.testing.assert_array_equal(np.float64(table.labels.cells), X[:, 2])
    np.testing.assert_array_equal(read(TABLES[name], features=["d", "a"]).x, X[:, [3, 0]])
    turned = read(TABLES[name], transpose=True)
    np.testing.assert_array_equal(turned.x, X.T)
    assert (turned.ids.cells, turned.features) == (NAMES, IDS)


SPARSE_ONES = {
    "h5ad": lambda path: cells(SPARSE.tocsc()).write_h5ad(path),
    "Matrix Market": market(SPARSE),
    "svmlight": svmlight(SPARSE, zero_based=False),
    "svmlight from 0, with comments and queries": svmlight(SPARSE, comment="made", query_id=range(12)),
}


@pytest.mark.parametrize("write", SPARSE_ONES.values(), ids=SPARSE_ONES)
@pytest.mark.parametrize("transpose", [False, True])
def test_sparse_stays_sparse(read, write, transpose):
    x = read(write, transpose=transpose).x
    assert x.format == "csr"
    np.testing.assert_array_equal(x.toarray(), (SPARSE.T if transpose else SPARSE).toarray())


def test_svmlight_has_labels_and_matches_a_saved_run_by_index(read, caplog):
    assert read(svmlight(SPARSE)).labels.cells == list("012" * 4)
    table = read(lambda path: path.write_text("1 2:0.5 999999999:3\r0,2 7:1.5\r"), features=["1", "2", "7"])
    assert (table.x.toarray().tolist(), table.labels.cells) == ([[0, 0.5, 0], [0, 0, 1.5]], ["1", "0,2"])
    assert "'999999999' not used" in caplog.text


def test_array_chooses_a_layer_an_embedding_or_a_sheet(read):
    write = cells(obsm={"X_pca": X[:, :2]}, layers={"twice": 2 * X}).write_h5ad
    np.testing.assert_array_equal(read(write, array="X_pca").x, X[:, :2])
    np.testing.assert_array_equal(read(write, array="twice", drop=["a"]).x, 2 * X[:, 1:])
    with pytest.raises(ValueError, match="no array or sheet 'pca'; --array may name 'X_pca', 'twice', 'X'"):
        read(write, array="pca")

    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("data")
    for row in [["Results"], [], NAMES, *X.tolist(), ["n/a", 1, 2, 3]]:
        sheet.append(row)
    np.testing.assert_array_equal(read(book.save, array="data", drop=["a"]).x[:-1], X[:, 1:])
    with pytest.raises(ValueError, match="no rows of numbers at its start; see --array"):
        read(book.save)
    with pytest.raises(ValueError, match="line 16, column 'a': 'n/a'"):
        read(book.save, array="data")


def test_long_ids_keep_their_digits(read):
    ids = [2**62 + i for i in range(11)]
    assert read(arrow(id=[*ids, None], a=X[:, 0])).ids.cells == [*map(str, ids), ""]
    assert read(lambda path: path.write_text(f'{{"id": {ids[1]}, "a": 1.5}}')).ids.cells == [str(ids[1])]


def text(contents):
    return lambda path: path.write_text(contents)


def far_corner(path):
    book = openpyxl.Workbook()
    for row in range(1, 100):
        book.active.cell(row, 16_000 if row == 1 else 1, 1.5)
    book.save(path)


def zeros(path):
    anndata.AnnData(np.zeros((600, 600))).write_h5ad(path, compression="gzip")


REFUSED = [
    (arrow(a=X[:, 0], b=[*X[:-1, 1], None]), "index 11, column 'b' is nan"),
    (arrow(v=[*X[:-1].tolist(), None]), "index 11, column 'v': expected 4 finite numbers"),
    (arrow(v=[*X[:-1].tolist(), [1.0, None, 2, 3]]), "index 11, column 'v': expected 4 finite numbers, got 3"),
    (arrow(a=pa.array([], pa.float64())), "must have rows and columns"),
    (text('{"a": 1.5, "b": 2}\n\n{"a": 2.5}\n'), "line 3, column 'b': the cell is empty"),
    (text('{"a": 1.5}\n{"a": NaN}\n'), "line 2, column 'a': 'NaN'"),
    (text('{"a": 1.5}\n{"a": 2.5}\n{"a": 3'), "line 3 is damaged or cut short, or is no JSON"),
    (text('// made today\n{"a": 1.5}\n'), "is no JSON file .*line 1 column 1"),
    (text("1 1:0.5\n0 2:oops\n"), "is no svmlight file"),
    (market(SPARSE * 1j), "real numbers"),
    # Each of these is small on disk.
    (arrow(a=np.zeros(300_000)), "unpacked, it is over the limit"),
    (arrow(v=[[0.0] * 100_000] * 3), "unpacked, it is over the limit"),
    (arrow(a=X[:, 0], note=["x" * 100_000] * 12), "unpacked, it is over the limit"),
    (zeros, "unpacked, it is over the limit"),
    (far_corner, "unpacked, it is over the limit"),
    (lambda path: FRAME.iloc[[0] * 40].assign(note="x" * 30_000).to_excel(path), "unpacked, it is over the limit"),
    (text("%%MatrixMarket matrix array real general\n99999 99999\n1\n"), "over the limit"),
    (text("%%MatrixMarket matrix coordinate real general\n3 999999999 1\n1 1 2\n"), "over the limit"),
    (text("".join(f'{{"k{i}": 1}}\n' for i in range(1100))), "over the limit"),
    (lambda path: path.write_bytes(gzip.compress(b"1 1:1\n" * 200_000)), "over the limit"),
]


@pytest.mark.parametrize(("write", "message"), REFUSED, ids=[f"{i} {case[1]}" for i, case in enumerate(REFUSED)])
def test_a_bad_file_is_refused_with_its_cause(read, write, message):
    with pytest.raises(ValueError, match=f"data.xlsx: .*{message}"):
        read(write)


@pytest.mark.parametrize("write", [*map(TABLES.get, ["Parquet", "h5ad", "XLSX"]), market(SPARSE)])
def test_a_file_that_is_cut_short_is_refused(read, write):
    with pytest.raises(ValueError, match="damaged or cut short"):
        read(lambda path: (write(path), path.write_bytes(path.read_bytes()[:-60])))


@pytest.mark.parametrize(
    ("write", "module", "package"),
    [
        (TABLES["Parquet"], "pyarrow", "pyarrow"),
        (TABLES["h5ad"], "anndata", "anndata"),
        (TABLES["XLSX"], "openpyxl", "openpyxl"),
        (svmlight(SPARSE), "sklearn", "scikit-learn"),
    ],
)
def test_a_missing_library_is_named_with_its_extra(read, monkeypatch, write, module, package):
    with pytest.raises(ImportError, match=f"needs {package}; install jaxops with its 'formats' extra"):
        read(lambda path: (write(path), monkeypatch.setitem(sys.modules, module, None)))
