"""Turns delimited text into columns of numbers and of text.

The standard library's `csv` splits it. Data-frame readers are faster, but they pad short rows and cannot say on which
line a cell stands.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterator

import numpy as np

from jaxops.cli._messages import count, log, quote
from jaxops.cli._read import layout, numbers, roles, source
from jaxops.cli._read.layout import Row
from jaxops.cli._read.table import Columns, Options

_BLOCK_CELLS = 50_000
_SUMMARY = re.compile(r"(grand )?totals?:?|sum(me|a)?|gesamt|mean|average", re.IGNORECASE)


def read(data: bytes, options: Options) -> Columns:
    data = source.as_utf8(data, options.encoding)
    found = layout.find(data, options)
    header = [_cleaned(cell) for cell in found.header]
    names, width, named = roles.distinct_names(header), len(header), any(header)
    samples = [[row.cells[i].strip() for row in found.head if i < len(row.cells)] for i in range(width)]
    texts: dict[int, list[str]] = {i: [] for i in roles.text_columns(names, named, samples, options)}
    converter = _Converter(names, [i for i in range(width) if i not in texts], found, options.decimal)

    blocks, lines = [], []
    for block in _blocks(layout.rows(data, found.separator, found.head[0].line - 1), width):
        for i, cells in texts.items():
            _check_quotes(block, i, found.separator, len(converter.columns))
            cells += [_cleaned(row.cells[i]) for row in block]
        blocks.append(converter(block))
        lines += [row.line for row in block]
    x = np.concatenate(blocks)

    for i, cells in texts.items():
        if converter.mark == "," and roles.are_decimals(names[i], cells, options):
            cells[:] = [numbers.plain(cell, ",") or cell for cell in cells]
    if _ends_in_summary(x, texts):
        log.warning(f"line {lines.pop()} sums up the rows above it, so it is left out")
        x, texts = x[:-1], {i: cells[:-1] for i, cells in texts.items()}
    return Columns(names, named, x, texts, np.array(lines))


def read_lines(data: bytes, encoding: str | None) -> list[str]:
    """One cell from each line. A blank line is an empty cell."""
    cells = [_cleaned(line.decode()) for line in source.as_utf8(data, encoding).rstrip().splitlines()]
    return [cell[1:-1].replace('""', '"') if re.fullmatch('".*"', cell) else cell for cell in cells]


def _cleaned(cell: str) -> str:
    """Text without the differences that nobody can see."""
    return unicodedata.normalize("NFC", cell.replace("\0", "").strip())


def _blocks(rows: Iterator[Row], width: int) -> Iterator[list[Row]]:
    while block := list(itertools.islice(rows, max(_BLOCK_CELLS // width, 20))):
        for line, cells in block:
            if len(cells) != width and (len(cells) < width or any(map(str.strip, cells[width:]))):
                hint = "; a cell that holds the separator needs quotation marks" if len(cells) > width else ""
                raise ValueError(
                    f"line {line}, which starts {quote(cells[0])}, has {count(len(cells), 'field')} "
                    f"where the table has {width}{hint}"
                )
        yield block


class _Converter:
    """Converts the numeric columns block by block. The first block with a point or a comma settles the decimal mark."""

    def __init__(self, names: list[str], columns: list[int], found: layout.Layout, mark: str | None) -> None:
        self.names, self.columns, self.found, self.mark = names, columns, found, mark
        self.is_numeric = np.isin(np.arange(len(names)), columns).tolist()
        self.has_shown_groups = False

    def __call__(self, block: list[Row]) -> np.ndarray:
        cells = list(itertools.chain.from_iterable(itertools.compress(row.cells, self.is_numeric) for row in block))
        joined = "".join(cells)
        if self.mark is None and ("." in joined or "," in joined):
            self.mark = numbers.vote(cells) or self._unambiguous_mark(block, cells)
            if self.mark == ",":
                log.info("numbers: decimal commas")
        values = numbers.convert(cells, self.mark or ".")
        if not (good := np.isfinite(values)).all():
            raise ValueError(self._complaint(block, cells, int(good.argmin())))
        if not self.has_shown_groups and (grouping := "." if self.mark == "," else ",") in joined:
            at = next(i for i, cell in enumerate(cells) if grouping in cell)
            log.info(f"numbers: thousands are grouped, so {quote(cells[at])} is {values[at]:.15g}")
            self.has_shown_groups = True
        return values.reshape(len(block), len(self.columns))

    def _unambiguous_mark(self, block: list[Row], cells: list[str]) -> str | None:
        """No cell rules out either mark. A point is taken for granted, unless semicolons hint at a European file."""
        doubtful = ",." if self.found.separator == ";" else ","
        for at, cell in enumerate(cells):
            if any(mark in cell for mark in doubtful) and numbers.is_number(cell):
                readings = " or ".join(str(numbers.plain(cell, mark)) for mark in ".,")
                raise ValueError(
                    f"{self._place(block, at)}: {quote(cell)} could be {readings}; give --decimal point or comma"
                )
        return "."

    def _place(self, block: list[Row], at: int) -> str:
        row, column = divmod(at, len(self.columns))
        return f"line {block[row].line}, column {roles.shown(self.names, self.columns[column])}"

    def _complaint(self, block: list[Row], cells: list[str], at: int) -> str:
        cell, row = cells[at].strip(), block[at // len(self.columns)]
        remedy = "mend it, remove the row, or --drop the column"
        if not cell:
            fault = "the cell is empty"
        elif numbers.is_number(cell) and numbers.plain(cell, self.mark or ".") is None:
            fault = f"{quote(cell)} is not a number with a decimal {'comma' if self.mark == ',' else 'point'}"
            remedy = "use one decimal mark throughout, or see --decimal"
        else:
            fault = f"{quote(cell)} is not a finite number"
            if row.line == self.found.head[0].line and not any(map(numbers.is_number, row.cells)):
                remedy = "a header must be one line: remove a row of units, or see --skip-lines"
        return f"{self._place(block, at)}: {fault}; {remedy}"


def _check_quotes(block: list[Row], column: int, separator: str, features: int) -> None:
    """Two stray quotation marks make the rows between them one cell, in a row that has the right length."""
    for line, cells in block:
        if "\n" in cells[column]:
            pieces = re.split(f"[\n{re.escape(separator)}]", cells[column])
            if len(pieces) > len(cells) and sum(map(numbers.is_number, pieces)) >= max(features, 1):
                raise ValueError(f'line {line} has a stray quotation mark that swallows the next row; write it as """"')


def _ends_in_summary(x: np.ndarray, texts: dict[int, list[str]]) -> bool:
    """Whether the last row both calls itself a total or a mean, and is one."""
    if len(x) < 3 or not any(_SUMMARY.fullmatch(cells[-1]) for cells in texts.values()):
        return False
    total = x[:-1].sum(0)
    return any(2 * np.isclose(x[-1], y, 0.01, 0.005).sum() > x.shape[1] for y in (total, total / (len(x) - 1)))
