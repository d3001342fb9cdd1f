"""Reads a table of vectors from a file, as people save them. Nothing here imports JAX.

`source` gets the bytes. `arrays`, or `layout` and `delimited`, turn them into `Columns`. `roles` makes a `Table`.
"""

from jaxops.cli._read import arrays, delimited, roles, source
from jaxops.cli._read.table import Options, Table, Text

__all__ = ["Options", "Table", "Text", "read_labels", "read_table"]


def read_table(path: str, options: Options) -> Table:
    """Read a file, or standard input for "-". Whatever is wrong with it raises a ValueError that names it."""
    with source.blamed(path):
        data = source.read(path, options.max_bytes)
        columns = arrays.read(data, options) if arrays.is_numpy(data) else delimited.read(data, options)
        return roles.assign(columns, options)


def read_labels(path: str, rows: int, options: Options) -> Text:
    """Read a label for each of `rows` rows, from an NPY vector or from the lines of a text file."""
    with source.blamed(path):
        data = source.read(path, options.max_bytes)
        cells = arrays.read_vector(data) if arrays.is_numpy(data) else delimited.read_lines(data, options.encoding)
        if len(cells) == rows + 1 and not arrays.is_numpy(data) and cells[0] not in cells[1:]:
            if not roles.is_role_name(cells[0]):
                raise ValueError(
                    f"it has one line more than the {rows:,} rows; if the first is a header, name it label"
                )
            return Text(cells[0], cells[1:])
        if len(cells) != rows:
            raise ValueError(f"it must hold a label for each of the {rows:,} rows, but holds {len(cells):,}")
        return Text("label", cells)
