"""Turns NPY and NPZ files into columns. Nothing is ever unpickled."""

import contextlib
import io
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxops.cli._messages import listed, log, quote
from jaxops.cli._read import roles, source
from jaxops.cli._read.table import Columns, Matrix, Options

_NPY, _ZIP = b"\x93NUMPY", (b"PK\x03\x04", b"PK\x05\x06")
_DAMAGE = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, KeyError, RuntimeError, ValueError)


def is_numpy(data: bytes) -> bool:
    return data.startswith((_NPY, *_ZIP))


def read(data: bytes, options: Options) -> Columns:
    x, vectors = (_load(data), {}) if data.startswith(_NPY) else _read_archive(data, options)
    x = _as_matrix(x)
    names = roles.distinct_names([""] * x.shape[1] + list(vectors))
    texts = {i: as_text(vector) for i, vector in enumerate(vectors.values(), x.shape[1])}
    kept = np.arange(x.shape[1])
    if taken := sorted(roles.chosen(names, False, options).not_features - set(texts)):
        block, kept = x[:, taken], np.delete(kept, taken)
        texts |= dict(
            zip(taken, map(as_text, (block if isinstance(block, np.ndarray) else block.toarray()).T), strict=True)
        )
        x = x[:, kept]
    _check_finite(x, kept)
    return Columns(names, False, x, texts)


def read_vector(data: bytes) -> list[str]:
    vector = _load(data) if data.startswith(_NPY) else None
    if vector is None or vector.ndim == 0 or vector.size != len(vector):
        raise ValueError("labels must be one NPY vector, or text with a label on each line")
    return as_text(vector.ravel())


def as_text(vector: np.ndarray) -> list[str]:
    """Each value as it would stand in a CSV file; whole floats as integers."""
    if vector.dtype.kind == "S":
        return [cell.decode(errors="backslashreplace") for cell in vector.tolist()]
    if vector.dtype.kind == "f" and (vector == np.round(vector)).all() and (abs(vector.astype(float)) < 2**53).all():
        vector = vector.astype(np.int64)
    return vector.astype(str).tolist()


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        if "allow_pickle" in str(error):
            raise ValueError("it holds Python objects, which are never unpickled; save numbers or text") from error
        raise ValueError(f"its NumPy data are damaged or cut short ({error})") from error


def _load(data: bytes) -> Any:
    with _explained():
        return np.load(io.BytesIO(data), allow_pickle=False)


def _read_archive(data: bytes, options: Options) -> tuple[Matrix, dict[str, np.ndarray]]:
    """An archive's table, and its vectors that have a value for each row."""
    archive = _load(data)
    members = archive.zip.infolist()
    if not members or not all(member.filename.endswith(".npy") for member in members):
        raise ValueError("it is an Excel workbook or another ZIP file that is not NPZ; save the table as CSV")
    source.check_size(sum(member.file_size for member in members), options.max_bytes, "unpacked, it is")
    if {"header", "order", "gains"} <= set(archive):
        raise ValueError("it is a saved t-SNE run; give it to --resume or --into")
    with _explained():
        if {"format", "shape", "data"} <= set(archive):
            return _load_sparse(data), {}
        arrays = {name: np.asarray(archive[name]) for name in archive}

    name, contents = options.array, listed([f"{quote(name)} {x.shape}" for name, x in arrays.items()])
    if name is None:
        tables = [name for name, x in arrays.items() if len(arrays) == 1 or (x.ndim > 1 and x.size > len(x))]
        if len(tables) != 1:
            raise ValueError(f"choose its table with --array; it holds {contents}")
        name = tables[0]
    elif name not in arrays:
        raise ValueError(f"it has no array {quote(name)}, only {contents}")
    x = arrays.pop(name)
    vectors = {key: y.ravel() for key, y in arrays.items() if y.shape[:1] == x.shape[:1] == (y.size,)}
    unused = [quote(key) for key in arrays if key not in vectors]
    log.info(f"array: {quote(name)}" + (f"; not used: {listed(unused)}" if unused else ""))
    return x, vectors


def _load_sparse(data: bytes) -> Matrix:
    import scipy.sparse

    x = scipy.sparse.load_npz(io.BytesIO(data))
    if hasattr(x, "check_format"):
        x.check_format()
    return scipy.sparse.csr_array(x)


def _as_matrix(x: Matrix) -> Matrix:
    if x.dtype.kind not in "biuf":
        raise ValueError(f"the table must be an array of real numbers, got dtype {x.dtype}")
    if x.ndim == 0 or 0 in x.shape:
        raise ValueError(f"the table must have rows and columns, got shape {x.shape}")
    if x.ndim > 2:
        log.info(f"layout: shape {x.shape}, flattened to a row for each of the {len(x):,} items")
    return x.reshape(x.shape[0], -1)


def _check_finite(x: Matrix, columns: np.ndarray) -> None:
    good = np.isfinite(x if isinstance(x, np.ndarray) else x.data)
    if good.all():
        return
    at = int(good.argmin())
    row, column = divmod(at, x.shape[1]) if isinstance(x, np.ndarray) else (axis[at] for axis in x.tocoo().coords)
    raise ValueError(f"the value at index [{row}, {columns[column]}] is {x[row, column]}; it must be a finite number")
