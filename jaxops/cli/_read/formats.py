"""Knows a format by its contents, and has its own library read it. Nothing is ever unpickled."""

import io
import json
import re
import zipfile
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxops.cli._extras import imported
from jaxops.cli._messages import listed, log, quote
from jaxops.cli._read import arrays, delimited, layout, roles, source, splitting
from jaxops.cli._read.table import Columns, Options, Row

NPY = b"\x93NUMPY"
# Perhaps comments and rows without features, and then a row: a class and pairs such as 7:0.5.
_SVMLIGHT = rb"(?:[-+\d.,]*+ *+(?:#.*+)?[\r\n])*+[-+\d.,eE]*+(?:[ \t]++(?:qid|\d++):[-+\d.eE]++)++\s*?(?:[#\r\n]|\Z)"
_JSON = rb'(?:[#/`].*+\n)*+\s*\{\s*"'


def columns(data: bytes, options: Options) -> Columns:
    if data.startswith(NPY):
        return arrays.columns(npy(data), {})
    for start, reader in ((rb"PK\x03\x04|PK\x05\x06", _zip), (rb"PAR1[\x00-\x1f]", _parquet), (rb"\x89HDF", _h5ad)):
        if re.match(start, data):
            return reader(data, options)
    data = source.as_utf8(data, options.encoding)
    for start, reader in ((rb"%%MatrixMarket", _matrix_market), (_SVMLIGHT, _svmlight), (_JSON, _json_lines)):
        if re.match(start, data):
            return reader(data.replace(b"\r\n", b"\n").replace(b"\r", b"\n"), options)
    rows, separator = splitting.split(data, options.separator, options.skip_lines)
    return delimited.columns(*layout.find(rows, separator, options), options, separator)


def npy(data: bytes) -> np.ndarray:
    if _is_pickle(data):
        raise ValueError("it holds Python objects, which are never unpickled; save numbers or text")
    with source.parsing("NumPy"):
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def _is_pickle(npy: bytes) -> bool:
    return b"'|O'" in npy[:4096].partition(b"}")[0]


def _chosen(names: Collection[str], name: str) -> str:
    others = listed([quote(other) for other in names if other != name])
    if name not in names:
        raise ValueError(f"it has no array or sheet {quote(name)}; --array may name {others}")
    log.info(f"table: {quote(name)}" + (f", and not {others}; see --array" if others else ""))
    return name


def _zip(data: bytes, options: Options) -> Columns:
    with source.parsing("NPZ or XLSX"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        source.check_size(sum(member.file_size for member in archive.infolist()), options.max_bytes)
        if {"format.npy", "shape.npy", "data.npy"} <= set(names := archive.namelist()):
            return arrays.columns(_in_rows(imported("scipy.sparse").load_npz(io.BytesIO(data)), options), {})
        members = {name.removesuffix(".npy"): archive.read(name) for name in names if name.endswith(".npy")}
    if {"header", "order", "gains"} <= set(members):
        raise ValueError("it is a saved t-SNE run; give it to --resume or --into")
    if not members and "xl/workbook.xml" not in names:
        raise ValueError("it is a ZIP file, but neither NPZ nor XLSX; unpack it, or save the table as CSV")
    return _npz(members, options.array) if members else _workbook(data, options)


def _npz(members: dict[str, bytes], name: str | None) -> Columns:
    name = name or (next(iter(members)) if len(members) == 1 else None)
    if pickles := [key for key in members if key != name and _is_pickle(members[key])]:
        log.warning(f"{listed(list(map(quote, pickles)))} not used (Python objects, which are never unpickled)")
    found = {key: npy(members.pop(key)) for key in list(members) if key not in pickles}
    tables = [name] if name else [key for key, x in found.items() if x.ndim > 1 and x.size > len(x)]
    if len(tables) != 1 or tables[0] not in found:
        contents = listed([f"{quote(key)} {x.shape}" for key, x in found.items()])
        raise ValueError(f"choose its table with --array; it holds {contents or 'nothing else'}")
    rows, others = found[tables[0]].shape[:1], (key for key in found if key != tables[0] and not found[key].dtype.names)
    vectors = {key: y.ravel() for key in others if (y := found[key]).shape[:1] == rows == (y.size,)}
    return arrays.columns(found[_chosen([key for key in found if key not in vectors], tables[0])], vectors)


def _in_rows(x: Any, options: Options) -> Any:
    """A dense array, or CSR. A sparse matrix takes no room for empty rows and columns, but their names do."""
    if not (sparse := imported("scipy.sparse")).issparse(x):
        return np.asarray(x)
    source.check_size(64 * max(x.shape), options.max_bytes)
    if hasattr(x, "check_format"):
        x.check_format()
    return sparse.csr_array(x)


def _matrix_market(data: bytes, options: Options) -> Columns:
    with source.parsing("Matrix Market"):
        source.check_size(8 * imported("scipy.io").mminfo(io.BytesIO(data))[2], options.max_bytes)
        x = imported("scipy.io").mmread(io.BytesIO(data))
    return arrays.columns(_in_rows(x, options), {})


def _svmlight(data: bytes, options: Options) -> Columns:
    """Columns are named by their indices, and so match a saved run's whichever of them each file uses."""
    with source.parsing("svmlight"):
        x, y = imported("sklearn.datasets").load_svmlight_file(io.BytesIO(data), zero_based=True, multilabel=True)
    used = np.union1d(x.indices, np.array([name for name in options.features if name.isdecimal()], np.int64))
    x = imported("scipy.sparse").csr_array((x.data, used.searchsorted(x.indices), x.indptr), (len(y), len(used)))
    labels = np.array([",".join(f"{value:.15g}" for value in classes) for classes in y], object)
    return arrays.columns(x, {"label": labels}, arrays.as_text(used))


def _parquet(data: bytes, options: Options) -> Columns:
    arrow, vectors = imported("pyarrow"), {}
    with source.parsing("Parquet"):
        file = imported("pyarrow.parquet").ParquetFile(arrow.BufferReader(data))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        values = sum(group.column(i).num_values for group in groups for i in range(group.num_columns))
        source.check_size(4 * values, options.max_bytes)
        batches = source.bounded(file.iter_batches(256), lambda batch: batch.nbytes, options.max_bytes)
        table = arrow.Table.from_batches(batches, file.schema_arrow)
        for name, column in zip(roles.distinct_names(table.column_names), table.columns, strict=True):
            if arrow.types.is_nested(getattr(column.type, "value_type", column.type)):
                log.warning(f"column {quote(name)} not used (records, or lists of lists)")
            elif column.null_count and not column.type.num_fields:  # A float would round a long id.
                vectors[name] = np.fromiter(column.to_pylist(), object)
            else:
                vectors["id" if name == "__index_level_0__" and "id" not in vectors else name] = column.to_numpy()
    return arrays.columns(None, vectors)


def _h5ad(data: bytes, options: Options) -> Columns:
    anndata, sizes = imported("anndata"), list[int]()
    with source.parsing("AnnData"), imported("h5py").File(io.BytesIO(data)) as file:
        file.visititems(lambda _, item: sizes.append(getattr(item, "nbytes", 0)))
        source.check_size(sum(sizes), options.max_bytes)
        found = anndata.read_h5ad(io.BytesIO(data))
    tables = {name: x for name, x in {**found.obsm, **found.layers, "X": found.X}.items() if name and x is not None}
    name, obs = _chosen(tables, options.array or "X"), found.obs.rename(columns={"id": "obs.id"})
    # Text and categories come first, as the likelier labels.
    keys = sorted(obs, key=lambda key: obs[key].dtype.kind != "O")
    vectors = {"id": obs.index.to_numpy()} | {key: obs[key].astype(object).to_numpy(na_value=None) for key in keys}
    genes = [] if name != "X" and name in found.obsm else list(map(str, found.var_names))
    return arrays.columns(_in_rows(tables[name], options), vectors, genes)


def _workbook(data: bytes, options: Options) -> Columns:
    with source.parsing("XLSX"):
        book = imported("openpyxl").load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        corners = {s.title: {type(v) for row in s.iter_rows(1, 50, 1, 50, True) for v in row} for s in visible}
        first = max(corners, key=lambda title: bool(corners[title] & {int, float}))
    (sheet := book[_chosen([sheet.title for sheet in book.worksheets], options.array or first)]).reset_dimensions()
    with source.parsing("XLSX"):
        texts = (["" if value is None else str(value) for value in row] for row in sheet.values)
        grid = source.bounded(texts, lambda cells: len(cells) + sum(map(len, cells)), options.max_bytes)
    filled = {line: cells for line, cells in enumerate(grid, 1) if line > options.skip_lines and "".join(cells).strip()}
    source.check_size((width := max(map(len, filled.values()), default=0)) * len(filled), options.max_bytes)
    rows = (Row(line, cells + [""] * (width - len(cells))) for line, cells in filled.items())
    return delimited.columns(*layout.find(rows, "", options), options)


def _json_lines(data: bytes, options: Options) -> Columns:
    def spelled(value: object) -> str:
        return f"[{', '.join(map(str, value))}]" if isinstance(value, list) else "" if value is None else str(value)

    # Numbers stay text, as in a CSV file, so that a long id keeps its digits.
    decode, records = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).decode, {}
    for line, text in ((line, text) for line, text in enumerate(data.splitlines(), 1) if text.strip()):
        try:
            records[line] = {key: spelled(value) for key, value in decode(text.decode()).items()}
        except (ValueError, AttributeError, RecursionError) as error:
            raise ValueError(f"line {line} is not one whole JSON object, as JSON Lines needs") from error
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    source.check_size(len(header) * len(records), options.max_bytes)
    rows = (Row(line, [record.get(key, "") for key in header]) for line, record in records.items())
    return delimited.columns(header, rows, options)
