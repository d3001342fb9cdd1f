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
from jaxops.cli._read import arrays, delimited, layout, numbers, roles, source, splitting
from jaxops.cli._read.table import Columns, Options, Row

NPY, _PICKLE = b"\x93NUMPY", re.compile(rb"(?s).{10}[^}]*'\|O'")
# Perhaps comments and rows without features, and then a row: a class and pairs such as 7:0.5.
_SVMLIGHT = rb"(?:[-+\d.,]*+ *+(?:#.*+)?[\r\n])*+[-+\d.,eE]*+(?:[ \t]++(?:qid|\d++):[-+\d.eE]++)++\s*?(?:[#\r\n]|\Z)"
_JSON = rb'(?:[#/`].*+\n)*+\s*(?:\{\s*"|\[\s*[\[{])'
# The line of sizes; then no line that ends in numbers, and soon a byte that text does not have.
_WORD2VEC = rb"(\d+) (\d{1,6})\r?\n(?!.*(?: [-+.\deE]++){2}\s*\n)(?=(?s:.{0,4096}?)[\0-\x08\x0e-\x1f])"
_DTYPES = {f"{k.upper()}{8 * n}": f"<{k}{n}" for k in "fiu" for n in (1, 2, 4, 8)} | {"BF16": "V2", "BOOL": "?"}


def columns(data: bytes, options: Options) -> Columns:
    starts = {rb"PK\x03\x04|PK\x05\x06": _zip, rb"PAR1[\x00-\x1f]": _parquet, rb"\x89HDF": _h5ad, _WORD2VEC: _word2vec}
    starts |= {NPY: lambda data, options: arrays.columns(npy(data), {}), rb'(?s).{4}\0{4}\{\s*"': _safetensors}
    for start, reader in starts.items():
        if re.match(start, data):
            return reader(data, options)
    data = source.as_utf8(data, options.encoding)
    for start, reader in ((rb"%%MatrixMarket", _matrix_market), (_SVMLIGHT, _svmlight), (_JSON, _json)):
        if options.separator is None and re.match(start, data):
            return reader(data.replace(b"\r\n", b"\n").replace(b"\r", b"\n"), options)
    rows, separator = splitting.split(data, options.separator, options.skip_lines)
    return delimited.columns(*layout.find(rows, separator, options), options, separator)


def npy(data: bytes) -> np.ndarray:
    if _PICKLE.match(data):
        raise ValueError("it holds Python objects, which are never unpickled; save numbers or text")
    with source.parsing("NumPy"):
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def _chosen(names: Collection[str], name: str | None) -> str:
    others = listed([quote(other) for other in names if other != name], 20)
    if name is None or name not in names:
        fault = f"it has no array or sheet {quote(name)}" if name else "it does not hold exactly one table"
        raise ValueError(f"{fault}; --array may name {others or 'nothing else'}")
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
    if not members:
        return _workbook(data, options)
    if pickles := [key for key in members if key != options.array and len(members) > 1 and _PICKLE.match(members[key])]:
        log.warning(f"{listed(list(map(quote, pickles)))} not used (Python objects, which are never unpickled)")
    return _archive({key: npy(members.pop(key)) for key in list(members) if key not in pickles}, options.array)


def _safetensors(data: bytes, options: Options) -> Columns:
    with source.parsing("safetensors"):
        tensors = sorted(imported("safetensors").deserialize(data))
    found = {key: np.frombuffer(t["data"], _DTYPES.get(t["dtype"], "V1")).reshape(t["shape"]) for key, t in tensors}
    return _archive(found, options.array)


def _archive(found: dict[str, np.ndarray], name: str | None) -> Columns:
    tables = [key for key, x in found.items() if x.ndim > 1 and x.size > len(x)] or list(found)
    x = found[_chosen(found if name else tables, name or (tables[0] if len(tables) == 1 else None))]
    vectors = {key: y.ravel() for key, y in found.items() if y is not x and y.shape[:1] == x.shape[:1] == (y.size,)}
    return arrays.columns(x, {key: y for key, y in vectors.items() if y.dtype.kind != "V"})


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
    log.info("layout: svmlight")
    if not re.search(rb"(\d{3}|qid):|:(?!\d\d?(\s|$)|\d\d[.:]\d+(\s|$))", data):  # a pair that can be no time
        log.warning("cells like 3:10 are read as svmlight's index:value; if they are times or scores, give --separator")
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
        first = next(sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible")
    (sheet := book[_chosen([sheet.title for sheet in book.worksheets], options.array or first)]).reset_dimensions()
    with source.parsing("XLSX"):
        texts = (["" if value is None else str(value) for value in row] for row in sheet.values)
        grid = source.bounded(texts, lambda cells: len(cells) + sum(map(len, cells)), options.max_bytes)
    filled = {line: cells for line, cells in enumerate(grid, 1) if line > options.skip_lines and "".join(cells).strip()}
    source.check_size((width := max(map(len, filled.values()), default=0)) * len(filled), options.max_bytes)
    rows = (Row(line, cells + [""] * (width - len(cells))) for line, cells in filled.items())
    return delimited.columns(*layout.find(rows, "", options), options)


def _word2vec(data: bytes, options: Options) -> Columns:
    rows, width = map(int, (sizes := data[: data.index(b"\n")]).split())
    record = re.compile(rb"(?s)\n*+([^ \n]*+) (.{%d})|\n*+.+" % (4 * width))  # Or all the rest, after a fault.
    words, vectors = zip(*record.findall(data, len(sizes)), strict=True)
    if len(words) != rows or not vectors[-1]:
        raise ValueError(f"it is damaged or cut short, for a binary file of word2vec with {rows:,} words")
    _, *ids = source.as_utf8(b"\n".join([sizes, *words]), options.encoding).decode().split("\n")
    return arrays.columns(np.frombuffer(b"".join(vectors), "<f4").reshape(rows, width), {"id": np.array(ids, object)})


def _json(data: bytes, options: Options) -> Columns:
    def spelled(value: object) -> str:
        return f"[{', '.join(map(str, value))}]" if isinstance(value, list) else "" if value is None else str(value)

    # Numbers stay text, as in a CSV file, so that a long id keeps its digits.
    decode, records = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).decode, {}
    is_lines = re.search(rb"}\s*\n\s*{", data)
    for line, text in enumerate(data.split(b"\n") if is_lines else [data], 1):
        with source.parsing("JSON", f"line {line}" if is_lines else "it"):
            found = [decode(text.decode())] if text.strip() else []
            for at, item in enumerate(found if is_lines else _items(*found), line):
                fields = item.items() if isinstance(item, dict) else enumerate(item)
                records[at] = {key: spelled(value) for key, value in fields}
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    source.check_size(len(header) * len(records), options.max_bytes)
    rows = (Row(line, [record.get(key, "") for key in header]) for line, record in records.items())
    return delimited.columns([key if isinstance(key, str) else "" for key in header], rows, options)


def _items(document: Any) -> list[Any]:
    """An array's rows, or an object's: its lists or pandas's columns side by side, itself, or one for each key."""
    if isinstance(document, list):
        return document
    values = ([*value.values()] if isinstance(value, dict) and "0" in value else value for value in document.values())
    lists = {key: value for key, value in zip(document, values, strict=True) if value and isinstance(value, list)}
    if rows := max((len(value) for value in lists.values() if numbers.held(str(value[0])) != 1), default=0):
        found = ({key: value[row] for key, value in lists.items() if len(value) == rows} for row in range(rows))
        return [next((inner for inner in item.values() if isinstance(inner, dict)), item) for item in found]
    if not all(isinstance(value, list | dict) for value in document.values()):
        return [document]
    if len(document) <= max(map(len, document.values())):
        log.warning("each key of the JSON object is read as a row; if the keys name columns, give --transpose")
    return [{"id": key} | (item if isinstance(item, dict) else {"vector": item}) for key, item in document.items()]
