"""Reads a table of vectors from a file, as people save them. Nothing here imports JAX.

`source` gets the bytes, and `formats` makes `Columns` of them: by way of `arrays`, or for text by way of `splitting`,
`layout` and `delimited`. Then `roles` chooses among the columns, and gives a `Table`.
"""

import re
from dataclasses import replace

import numpy as np

from jaxops.cli._messages import log
from jaxops.cli._read import arrays, delimited, formats, roles, source, splitting
from jaxops.cli._read.table import Options, Table, Text


def read_table(path: str, options: Options, features: str | None = None) -> Table:
    """Read a file, or standard input for "-". Any columns that match `features` are the features."""
    with source.blamed(path):
        columns = formats.columns(source.read(path, options.max_bytes), options)
        if features is not None:
            options = replace(options, features=list(filter(re.compile(features).fullmatch, columns.names)))
        if options.transpose:
            x, names, ids, *_ = roles.assign(columns, replace(options, label=None, features=()))
            log.info("transposed, which gives:")
            x, vectors = x.T if isinstance(x, np.ndarray) else x.T.tocsr(), {"id": np.array(names, object)}
            columns = arrays.columns(x, vectors if names else {}, ids.cells if ids else ())
            options = replace(options, id=None, drop=(), keep=())
        return roles.assign(columns, options)


def labelled(table: Table, path: str, options: Options) -> Table:
    """Add the labels in an NPY vector, on the lines of a text file, or in a table such as the projector's metadata."""
    with source.blamed(path):
        names, texts = _label_columns(source.read(path, options.max_bytes), rows := table.x.shape[0], options)
        if len(texts[0]) != rows:
            raise ValueError(f"it must hold a label for each of the {rows:,} rows, but holds {len(texts[0]):,}")
        label = roles.positions(names, "--label", options.label)
        ids, labels = roles.identify(names, texts, [], label) if len(names) > 1 else (None, Text(names[0], texts[0]))
        if table.ids and ids and ids.cells != table.ids.cells and sorted(ids.cells) == sorted(table.ids.cells):
            raise ValueError("it has the table's ids in another order; sort the two alike")
        return table._replace(ids=table.ids or ids, labels=labels or table.labels)


def _label_columns(data: bytes, rows: int, options: Options) -> tuple[list[str], dict[int, list[str]]]:
    if data.startswith(formats.NPY):
        return ["label"], {0: arrays.as_text(formats.npy(data).ravel())}
    data = source.as_utf8(data, options.encoding)
    lines = [delimited.cleaned(line.decode()) for line in data.rstrip().splitlines()]
    first, *rest = [line[1:-1].replace('""', '"') if re.fullmatch('".*"', line) else line for line in lines] or [""]
    if len(rest) < rows or first in rest:
        return ["label"], {0: [first, *rest]}
    if separator := re.search("\t", first) or re.search("[;,]", first):
        records, _ = splitting.split(data, separator[0], 0)
        names, _, heads, take = delimited.columns(next(records).cells, records, options)
        return names, take([], list(heads))[1]
    if len(rest) == rows and not (roles.ROLE.fullmatch(first) or first == options.label):
        raise ValueError(f"it has one line more than the {rows:,} rows; if the first is a header, name it label")
    return [first], {0: rest}
