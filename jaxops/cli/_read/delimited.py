"""Makes columns of rows of text, which come from a delimited file, a sheet or JSON."""

import functools
import itertools
import operator
import unicodedata
from collections.abc import Iterator

import numpy as np

from jaxops.cli._messages import count, log, quote, rows_at
from jaxops.cli._read import numbers, roles, splitting
from jaxops.cli._read.table import Columns, Options, Row

# The first block is large, to settle the decimal mark. The others stay in the processor's cache.
_FIRST_CELLS, _CELLS = 50_000, 1000
_ROUNDING = 0.05  # How far people's rounding may move a statistic, in deviations of its column.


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
        if found := _summaries(x, texts, options.summary_rows):
            log.warning(f"{rows_at(found, lines)} left out (a summary of the other rows; see --summary-rows)")
            for column, row in itertools.product(list[list]([lines, *texts.values()]), reversed(found)):
                del column[row]
        return np.delete(x, found, 0) if found else x, texts, lines

    return Columns(names, any(header), dict(heads), take)


def cleaned(cell: str) -> str:
    """Text without the differences that nobody can see."""
    return unicodedata.normalize("NFC", cell.replace("\0", "").strip())


def _fitted(row: Row, width: int) -> Row:
    if len(row.cells) > width and not any(map(str.strip, row.cells[width:])):
        return Row(row.line, row.cells[:width])
    hint = "quote a cell that holds the separator" if len(row.cells) > width else "see --skip-lines and --separator"
    start, fields = quote(row.cells[0]), count(len(row.cells), "field")
    raise ValueError(f"line {row.line}, which starts {start}, has {fields} where the table has {width}; {hint}")


def _summaries(x: np.ndarray, texts: dict[int, list[str]], choice: str | None) -> list[int]:
    """The rows at either end that are named like a statistic of the others, and are one unless the user says so."""
    named: list[int] = []
    for cells, step in itertools.product(texts.values(), (1, -1)):
        end = set(itertools.takewhile(roles.SUMMARY.fullmatch, cells[::step]))
        named = sorted({*named, *(cells.index(name) for name in end if cells.count(name) == 1)})
    if choice or not named or len(rest := np.delete(x, named, 0)) < 2:
        return named if choice == "drop" else []
    sd, quartiles = rest.std(0, ddof=1), np.quantile(rest, [0, 0.25, 0.5, 0.75, 1], 0)
    known = [rest.sum(0), rest.mean(0), rest.std(0), sd, sd**2, sd / len(rest) ** 0.5, *quartiles, 0 * sd + len(rest)]
    return [row for row in named if np.isclose(x[row], known, 0.01, _ROUNDING * sd).mean(1).max() > 0.5]
