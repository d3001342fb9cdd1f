"""Makes columns of rows of text, which come from a delimited file, a sheet or JSON Lines."""

import functools
import itertools
import operator
import re
import unicodedata
from collections.abc import Iterator

import numpy as np

from jaxops.cli._messages import count, log, quote
from jaxops.cli._read import numbers, roles, splitting
from jaxops.cli._read.table import Columns, Options, Row

# The first block votes on the decimal mark. The others stay in the processor's cache.
_FIRST_CELLS, _CELLS = 50_000, 1000
_SUMMARY = re.compile(r"(grand )?totals?:?|sum(me|a)?|gesamt|mean|average", re.IGNORECASE)


def columns(header: list[str], rows: Iterator[Row], options: Options, separator: str = "") -> Columns:
    names, width = roles.distinct_names(map(cleaned, header)), len(header)
    rows = (row if len(row.cells) == width else _fitted(row, width) for row in rows)
    head = splitting.head(rows)
    heads = dict(enumerate(zip(*(row.cells for row in head), strict=True)))

    def take(numeric: list[int], textual: list[int]) -> tuple[np.ndarray, dict[int, list[str]], list[int]]:
        def place(at: int) -> str:
            row, column = divmod(at, len(numeric))
            return f"line {block[row].line}, column {roles.shown(names, [numeric[column]])[0]}"

        length = numbers.list_length(heads[numeric[0]]) if len(numeric) == 1 else 0
        # A point is taken for granted where no cell rules out either mark, unless semicolons hint at a European file.
        parse, data = numbers.Parser(options.decimal, ",." if separator == ";" else ","), itertools.chain(head, rows)
        pick = operator.itemgetter(*numeric) if len(numeric) > 1 else lambda cells: [cells[i] for i in numeric]
        blocks, lines, texts = [], list[int](), {i: list[str]() for i in textual}
        while block := list(itertools.islice(data, (_CELLS if lines else _FIRST_CELLS) // max(width, length) + 20)):
            cells = functools.reduce(operator.iadd, [pick(row.cells) for row in block], list[str]())
            blocks.append(numbers.lists(cells, length, place) if length else parse(cells, place))
            lines += [row.line for row in block]
            for i, text in texts.items():
                text += [cleaned(row.cells[i]) for row in block]
        x = np.concatenate(blocks).reshape(len(lines), -1 if numeric else 0)
        for i, text in texts.items():
            is_id = names[i] == options.id or roles.ID.fullmatch(names[i])
            if parse.mark == "," and not is_id and numbers.are_quantities(text[:1000]):
                text[:] = [numbers.plain(cell, ",") or cell for cell in text]
        if _ends_in_summary(x, texts):
            log.warning(f"line {lines.pop()} sums up the rows above it, so it is left out")
            x, texts = x[:-1], {i: text[:-1] for i, text in texts.items()}
        return x, texts, lines

    return Columns(names, any(header), dict(heads), take)


def cleaned(cell: str) -> str:
    """Text without the differences that nobody can see."""
    return unicodedata.normalize("NFC", cell.replace("\0", "").strip())


def _fitted(row: Row, width: int) -> Row:
    if len(row.cells) > width and not any(map(str.strip, row.cells[width:])):
        return Row(row.line, row.cells[:width])
    hint = "; a cell that holds the separator needs quotation marks" if len(row.cells) > width else ""
    start, fields = quote(row.cells[0]), count(len(row.cells), "field")
    raise ValueError(f"line {row.line}, which starts {start}, has {fields} where the table has {width}{hint}")


def _ends_in_summary(x: np.ndarray, texts: dict[int, list[str]]) -> bool:
    """Whether the last row both calls itself a total or a mean, and is one."""
    if len(x) < 3 or not any(_SUMMARY.fullmatch(cells[-1]) for cells in texts.values()):
        return False
    return any(2 * np.isclose(x[-1], y, 0.01, 0.005).sum() > x.shape[1] for y in (x[:-1].sum(0), x[:-1].mean(0)))
