"""Makes columns of an array, dense or sparse, and of the vectors that come with it."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxops.cli._read import numbers, roles
from jaxops.cli._read.table import Columns, Matrix


def columns(array: "Matrix | None", vectors: Mapping[str, np.ndarray], header: Sequence[str] = ()) -> Columns:
    """`header` names the array's columns. Without an array, the features are among the vectors."""
    x = np.empty((0, 0)) if array is None else _as_matrix(array)
    names = roles.distinct_names([*(header or [""] * x.shape[1]), *vectors])
    loose, named = dict(enumerate(vectors.values(), x.shape[1])), array is None or bool(header)
    heads: dict[int, Sequence[str]] = {i: as_text(vector[:20]) for i, vector in loose.items()}

    def take(numeric: list[int], textual: list[int]) -> tuple[Matrix, dict[int, list[str]], None]:
        def place(row: int, at: int = 0) -> str:
            column = roles.shown(names, [numeric[at]])[0]
            return f"index {row}, column {column}" if named else f"index [{row}, {numeric[at]}]"

        if array is not None:
            y = x if len(numeric) == x.shape[1] else x[:, numeric]
        elif length := len(numeric) == 1 and numbers.list_length(heads[numeric[0]]):
            y = numbers.lists(list(loose[numeric[0]]), length, place)
        else:
            chosen = (loose[i] for i in numeric)
            y = _as_matrix(np.stack([v if v.dtype.kind in "iuf" else numbers.convert(as_text(v)) for v in chosen], 1))
        if not (good := np.isfinite(y if isinstance(y, np.ndarray) else y.data)).all():
            bad = int(good.argmin())
            row, at = divmod(bad, y.shape[1]) if isinstance(y, np.ndarray) else (axis[bad] for axis in y.tocoo().coords)
            raise ValueError(f"the value at {place(row, at)} is {y[row, at]}; it must be a finite number")
        return y, {i: as_text(loose[i] if i in loose else x[:, [i]].sum(1, x.dtype.type)) for i in textual}, None

    return Columns(names, named, heads, take)


def as_text(vector: np.ndarray) -> list[str]:
    """Each value as it would stand in a CSV file; whole floats as integers."""
    if vector.dtype.kind in "OSTU":
        cells = (cell.tolist() if isinstance(cell, np.ndarray) else "" if cell is None else cell for cell in vector)
        return [cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell) for cell in cells]
    if vector.dtype.kind == "f" and (vector == np.round(vector)).all() and (abs(vector.astype(float)) < 2**53).all():
        vector = vector.astype(np.int64)
    return vector.astype(str).tolist()


def _as_matrix(x: Matrix) -> Matrix:
    if x.dtype == "V2":  # NumPy saves bfloat16 as two raw bytes, which are the upper half of a float32.
        x = (x.view("<u2").astype(np.uint32) << 16).view(np.float32)
    if x.dtype.kind not in "biuf":
        raise ValueError(f"the table must be an array of real numbers, got dtype {x.dtype}")
    if x.ndim == 0 or 0 in x.shape:
        raise ValueError(f"the table must have rows and columns, got shape {x.shape}")
    return x.reshape(x.shape[0], -1)
