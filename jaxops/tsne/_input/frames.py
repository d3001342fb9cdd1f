"""Tables with named columns: pandas's DataFrame and anndata's AnnData. Neither library is imported here."""

import sys
from typing import Any

import numpy as np

from jaxops.tsne._input import checks

Names = tuple[str, ...]


def _is_a(x: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(x, getattr(sys.modules[module], name))


def missing(values: np.ndarray) -> np.ndarray:
    """Where an array of objects holds None, NaN or pandas's NA."""
    if "pandas" in sys.modules:
        return sys.modules["pandas"].isna(values)
    return np.equal(values, np.array(None)) | (values != values)


def unpacked(op: str, x: Any) -> Any:
    """The matrix of an AnnData, or else `x`."""
    if not _is_a(x, "anndata", "AnnData"):
        return x
    if x.X is None:
        raise ValueError(f"{op}: x is an AnnData without X; pass one of its layers, or an entry of its obsm")
    return (x.to_memory() if x.isbacked else x).X


def opened(op: str, x: Any) -> tuple[Any, Names | None]:
    """The numbers in `x`, and the names of their columns if it has any."""
    if _is_a(x, "anndata", "AnnData"):
        return unpacked(op, x), tuple(map(str, x.var_names))
    if _is_a(x, "pandas", "DataFrame"):
        x = _numeric(op, x)
        plain = all(isinstance(dtype, np.dtype) and dtype.kind == "f" for dtype in x.dtypes)
        return x.to_numpy() if plain else x.to_numpy(np.float64, na_value=np.nan), tuple(map(str, x.columns))
    columns = getattr(x, "columns", None)
    return x, tuple(columns) if isinstance(columns, list) and all(isinstance(c, str) for c in columns) else None


def _numeric(op: str, frame: Any) -> Any:
    """Leave out the columns that hold no number. One that mixes numbers with text is likely to have a slip in it."""
    pandas, frame, kept = sys.modules["pandas"], frame.copy(deep=False), np.ones(frame.shape[1], bool)
    for at, dtype in enumerate(frame.dtypes):
        if dtype.kind == "c":
            raise TypeError(f"{op}: x must hold real numbers, got complex ones in column {frame.columns[at]!r}")
        if dtype.kind not in "biuf":
            cells = frame.iloc[:, at].astype(object)
            numbers = pandas.to_numeric(cells, errors="coerce")
            kept[at] = dtype.kind not in "mM" and numbers.notna().any()
            if kept[at] and (row := checks.first_row((numbers.isna() & cells.notna()).to_numpy())) is not None:
                raise ValueError(
                    f"{op}: column {frame.columns[at]!r} of x holds numbers, but {cells.iloc[row]!r:.40} in row {row}; "
                    "mend that cell, or drop the column"
                )
            frame.isetitem(at, numbers)
    if kept.all():
        return frame
    if not kept.any():
        raise ValueError(f"{op}: x has no column of numbers; for a column of vectors, pass np.stack(column)")
    checks.warn(f"{op}: leaving out the columns that hold no numbers: {checks.listed(frame.columns[~kept])}")
    return frame.loc[:, kept]


def places(op: str, given: Names | None, fitted: Names | None) -> list[int] | None:
    """Where each fitted column is among the given ones, or None if they are to be taken as they come."""
    if given is None or fitted is None or given == fitted:
        return None
    if sorted(given) == sorted(fitted) and len(place := {name: at for at, name in enumerate(given)}) == len(given):
        return [place[name] for name in fitted]
    # Columns that are only numbered have no names.
    if any(names == tuple(map(str, range(len(names)))) for names in (given, fitted)):
        return None
    lacking, extra = ([name for name in a if name not in b] for a, b in ((fitted, set(given)), (given, set(fitted))))
    faults = [f"{verb} {checks.listed(names)}" for verb, names in (("lacks", lacking), ("adds", extra)) if names]
    fault = " and ".join(faults) or "repeats names in another order"
    raise ValueError(f"{op}: x must have the columns of the fitted data, but {fault}; an array is taken by position")
