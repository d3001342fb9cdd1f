"""Splits text into rows of cells. Data-frame readers pad short rows, and cannot say on which line a cell stands."""

import collections
import contextlib
import csv
import functools
import io
import itertools
import re
from collections.abc import Iterator

from jaxops.cli._read import numbers
from jaxops.cli._read.table import Row

# In order of precedence: a comma may be a decimal mark, and a space part of a label.
SEPARATORS = {"\t": "tab", ";": "semicolon", "|": "bar", ",": "comma", " ": "space"}
# Enough of a table to tell its layout by.
COLUMNS, _ROWS, _CELLS, _MIN_ROWS = 1000, 500, 20_000, 20
# A quotation mark that is never closed must not make one cell of a large file.
_LONGEST_CELL = 2**24


def split(data: bytes, separator: str | None, skip: int) -> tuple[Iterator[Row], str]:
    """The rows of UTF-8 text that are not blank, after `skip` lines, and what separates their cells."""
    if not skip and (hint := re.match(rb'"?sep=([!-~\t])"?[\r\n]', data)):
        separator, skip = separator or hint[1].decode(), 1

    @functools.cache
    def is_bare(separator: str) -> bool:
        """Many who write tabs or spaces quote nothing, and then a quotation mark is a character like any other."""
        could_be = separator in "\t " and b'"' in data and separator.encode() in data
        with contextlib.suppress(ValueError):
            collections.deque(_rows(data, separator, skip, False) if could_be else (), 0)
            return False
        return True

    separator = separator or _separator(data, skip, "\t" * is_bare("\t")) or _separator(data, skip, "\t;|, ") or ","
    return _rows(data, separator, skip, is_bare(separator)), separator


def head(rows: Iterator[Row], taken: list[Row] | None = None) -> list[Row]:
    """Take the first rows, with their cells stripped."""
    taken, size = [] if taken is None else taken, 0
    for line, cells in itertools.islice(rows, _ROWS):
        taken.append(Row(line, list(map(str.strip, cells))))
        if (size := size + len(cells)) > _CELLS and len(taken) >= _MIN_ROWS:
            break
    return taken


def body(rows: list[Row], bare: bool = True) -> list[Row]:
    """The rows that hold a number and have the length that accounts for most cells."""
    with_numbers = [row for row in rows if any(numbers.held(cell, bare) for cell in row.cells)]
    lengths = collections.Counter(len(row.cells) for row in with_numbers)
    usual = max(lengths, key=lambda length: length * lengths[length], default=0)
    return [row for row in with_numbers if len(row.cells) == usual]


def _separator(data: bytes, skip: int, unquoted: str) -> str | None:
    """The separator that reveals the most numbers in a row. Under those in `unquoted`, nothing is quoted."""
    scores, all_numbers = {}, {}
    for separator in SEPARATORS:
        with contextlib.suppress(ValueError):  # Under the wrong one, quotation marks may be out of place.
            head(_rows(data, separator, skip, separator in unquoted), first := list[Row]())
        # A list without brackets could as well be cells under another separator, so it needs a header or decimals.
        alike = (row.cells for row in first[:_MIN_ROWS] if len(row.cells) == len(first[-1].cells) > 1)
        bare = any(not any(map(numbers.held, cells)) or re.search(r"\.\d+ +-?\d+\.", cells[-1]) for cells in alike)
        usual = body(first, bare)
        held = [numbers.held(cell, bare) for row in usual for cell in row.cells[:COLUMNS] if cell]
        scores[separator] = sum(held) / len(first) if max(len(held), sum(held)) > len(usual) else 0
        all_numbers[separator] = sum(held) >= 0.9 * len(held)
    spaces, best = scores.pop(" "), max(scores, key=scores.__getitem__)
    # In "1,5 2,5" the commas are decimal marks.
    are_marks = best == "," and all_numbers[" "] and spaces > scores[best] / (1 if all_numbers[","] else 2)
    return " " if 4 * scores[best] < spaces or are_marks else best if scores[best] else None


def _rows(data: bytes, separator: str, line: int, bare: bool) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    lines: Iterator[str] = itertools.islice(io.TextIOWrapper(io.BytesIO(data), "utf-8"), line, None)
    if separator == " ":
        lines = (text.replace("\t", " ") for text in lines)
    for text in lines:
        start = line = line + 1
        if '"' in text and not bare:
            reader = csv.reader(itertools.chain([text], lines), delimiter=separator, skipinitialspace=True, strict=True)
            try:
                cells, line = next(reader), start + reader.line_num - 1
            except csv.Error as error:
                raise ValueError(f"line {start} has a quotation mark that is not closed where its cell ends") from error
            if line > start and any(_holds_a_row(cell, cells, separator) for cell in cells if "\n" in cell):
                raise ValueError(f'line {start} has a stray quotation mark that swallows a row; write it as """"')
        else:
            cells = text.rstrip("\n").split(separator)
            cells = [*filter(None, cells[:-1]), cells[-1]] if separator == " " else cells
        if any(map(str.strip, cells)):
            yield Row(start, cells)


def _holds_a_row(cell: str, row: list[str], separator: str) -> bool:
    """Two stray quotation marks make the rows between them one cell, in a row that has the right length."""
    pieces = [] if numbers.held(cell) else re.split(f"[\n{re.escape(separator)}]", cell)
    return len(pieces) > len(row) and sum(map(numbers.held, pieces)) >= max(sum(map(numbers.held, row)), 1)
