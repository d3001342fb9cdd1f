"""Finds the separator, the header and the first row of data in the head of a text file."""

import collections
import contextlib
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxops.cli._messages import count, log, quote
from jaxops.cli._read import numbers, roles
from jaxops.cli._read.table import Options

# In order of precedence: a comma may be a decimal mark, and a space part of a label.
SEPARATORS = {"\t": "tab", ";": "semicolon", "|": "bar", ",": "comma", " ": "space"}
_HEAD_ROWS, _HEAD_CELLS, _MIN_HEAD_ROWS = 500, 20_000, 20
_HEADER_FLAGS = "give --header or --no-header"


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclasses.dataclass(frozen=True)
class Layout:
    """`header` is as wide as the table, and empty strings if the file has none. `head` is the first rows of data."""

    separator: str
    header: list[str]
    head: list[Row]


def rows(data: bytes, separator: str, skip: int) -> Iterator[Row]:
    """The rows of UTF-8 text that are not blank, after `skip` lines."""
    lines: Iterator[str] = itertools.islice(io.TextIOWrapper(io.BytesIO(data), "utf-8"), skip, None)
    if separator == " ":
        lines = (line.replace("\t", " ") for line in lines)
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), skip + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Row(line, cells)
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {line} has a quotation mark that is not closed where its cell ends ({error})"
        ) from error


def find(data: bytes, options: Options) -> Layout:
    separator, skip = options.separator, options.skip_lines
    if not skip and (hint := re.match(rb'"?sep=([!-~\t])"?[\r\n]', data)):
        separator, skip = separator or hint[1].decode(), 1
    separator = separator or _separator(data, skip)
    head = _head(data, separator, skip)
    body = _body(head)
    if not body:
        collections.deque(rows(data, separator, skip), 0)  # a quoting error, if there is one, is the better reason
        raise ValueError("it has no rows of numbers" + (" at its start; see --skip-lines" if len(head) > 1 else ""))

    width = max(_filled_width(row.cells) for row in body)
    numeric = [i for i in range(width) if numbers.are_quantities([row.cells[i] for row in body])]
    start = next((i for i, row in enumerate(head) if _is_data(row.cells, numeric, width)), head.index(body[0]))
    at = _header_position(head, start, numeric, (width, len(body[0].cells)), separator, options)
    if at is None:
        start = _after_titles(head[:start], width)
        header, titles = [""] * width, head[:start]
    else:
        start = at + 1
        header, titles = _names(head[at], separator), head[:at]
        if len(header) < width:
            header = _with_row_names(header, head[at].line, body)
        header = header[: max(width, _filled_width(header))]
    if start == len(head):
        raise ValueError("it has a header but no rows below it")

    found = "no header" if at is None else f"header on line {head[at].line}"
    log.info(f"layout: {SEPARATORS.get(separator, repr(separator))}-separated, {found}")
    if titles:
        log.info(f"skipped: {count(len(titles), 'line')} above the table, from {quote(titles[0].cells[0])}")
    return Layout(separator, header, head[start:])


def _head(data: bytes, separator: str, skip: int) -> list[Row]:
    """The first rows, up to a quoting error: this may be the wrong separator, and the full pass reports it if not."""
    head, cells = [], 0
    with contextlib.suppress(ValueError):
        for row in itertools.islice(rows(data, separator, skip), _HEAD_ROWS):
            head.append(row)
            cells += len(row.cells)
            if cells > _HEAD_CELLS and len(head) >= _MIN_HEAD_ROWS:
                break
    return head


def _body(head: list[Row]) -> list[Row]:
    """The rows that hold a number and have the length that accounts for most cells."""
    with_numbers = [row for row in head if any(map(numbers.is_number, row.cells))]
    lengths = collections.Counter(len(row.cells) for row in with_numbers)
    usual = max(lengths, key=lambda length: length * lengths[length], default=0)
    return [row for row in with_numbers if len(row.cells) == usual]


def _separator(data: bytes, skip: int) -> str:
    """The separator that lays bare the most numbers in a row."""
    scores, all_numbers = {}, {}
    for separator in SEPARATORS:
        head = _head(data, separator, skip)
        body = _body(head)
        cells = [cell for row in body for cell in row.cells if cell]
        found = sum(map(numbers.is_number, cells))
        scores[separator] = found / len(head) if len(cells) > len(body) else 0
        all_numbers[separator] = found >= 0.9 * len(cells)
    spaces = scores.pop(" ")
    best = max(scores, key=scores.__getitem__)
    if spaces > scores[best] and (4 * scores[best] < spaces or (best == "," and all_numbers[" "])):
        return " "
    if spaces and best == "," and all_numbers[" "] and not all_numbers[","]:
        return " "
    return best if scores[best] else ","


def _filled_width(cells: list[str]) -> int:
    return next((len(cells) - i for i, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def _is_data(cells: list[str], numeric: list[int], width: int) -> bool:
    return len(cells) >= width and 2 * sum(numbers.is_number(cells[i]) for i in numeric) > len(numeric)


def _is_comment(row: Row) -> bool:
    return row.cells[0].startswith("#")


def _names(row: Row, separator: str) -> list[str]:
    """A header's cells, without the "# " that `numpy.savetxt` puts first."""
    cells = row.cells[1:] if separator == " " and row.cells[0] == "#" else row.cells
    return [cell if i else cell.removeprefix("# ") for i, cell in enumerate(cells)]


def _header_position(
    head: list[Row], start: int, numeric: list[int], widths: tuple[int, int], separator: str, options: Options
) -> int | None:
    """Which row names the columns: the one above `start` with the most words, or else perhaps `start` itself."""
    if options.header is False:
        return None
    filled, length = widths

    def words(row: Row) -> int:
        names = _names(row, separator)
        # R leaves out the name of a first column of row names.
        names = ["", *names] if len(names) == filled - 1 > 1 else names
        if len(names) < filled or (_filled_width(names) > length and (separator == " " or _is_comment(row))):
            return 0
        is_word = [not (numbers.is_number(name) or numbers.is_missing(name)) for name in names]
        return sum(is_word) if any(is_word[i] for i in numeric) else 0

    # On a tie the first row wins, so that a row of units is refused as data; but of comments, the last.
    best = max(range(start), key=lambda i: (words(head[i]), i if _is_comment(head[i]) else start), default=None)
    if best is not None and words(head[best]):
        values = [numbers.value(cell) for cell in head[best].cells]
        if not options.header and any(value is not None and not value.is_integer() for value in values):
            raise ValueError(f"line {head[best].line} has both names and numbers; mend it, or {_HEADER_FLAGS}")
        return best
    return start if options.header or _is_header_of_numbers(head[start:], numeric, options) else None


def _is_header_of_numbers(head: list[Row], numeric: list[int], options: Options) -> bool:
    """Whether the first row is names such as pandas's 0, 1, 2, or years, or wavelengths."""
    first, *rest = head
    below = {cell for row in rest for cell in row.cells}
    for cell in first.cells:
        is_asked_for = cell in (options.label, options.id, *options.drop) and not numbers.is_number(cell)
        if is_asked_for or (roles.is_role_name(cell) and cell not in below):
            return True

    def values(row: Row) -> np.ndarray:
        found = (numbers.value(row.cells[i]) for i in numeric if i < len(row.cells))
        return np.array([value for value in found if value is not None])

    def is_ordered(row: Row) -> bool:
        return abs(np.sign(np.diff(values(row))).sum()) == len(values(row)) - 1

    names, steps, following = values(first), np.diff(values(first)), rest[:10]
    if len(names) < 2 or not rest:
        return False
    are_whole = all(cell.strip().isdigit() for cell in first.cells if numbers.is_number(cell))
    counts_up = are_whole and (steps == 1).all()
    with_fractions = sum(bool((values(row) % 1).any()) for row in following)
    is_alone_ordered = is_ordered(first) and 2 * sum(map(is_ordered, following)) < len(following)
    names_a_class = any(_is_odd_one_out(i, first, rest) for i in range(len(first.cells)) if i not in numeric)
    lacks_corner = not first.cells[0].strip() and all(row.cells[0].strip() for row in rest)
    if (
        (counts_up and (with_fractions or names_a_class))
        or (lacks_corner and is_ordered(first))
        or (is_alone_ordered and len(names) >= 6 and np.allclose(steps, steps[0]))
    ):
        return True
    if (
        (is_alone_ordered and len(names) >= (3 if counts_up else 8))
        or (are_whole and with_fractions == 10 and len(set(names)) == len(names) >= 4)
        or names_a_class
    ):
        raise ValueError(f"line {first.line} could be data or columns that are named by numbers; {_HEADER_FLAGS}")
    return False


def _is_odd_one_out(column: int, first: Row, rest: list[Row]) -> bool:
    """Whether the first row has a word of its own in a column where every other word repeats."""
    counts = collections.Counter(row.cells[column].strip() for row in rest if column < len(row.cells))
    word = first.cells[column].strip()
    return bool(word) and word not in counts and len(rest) >= 10 and min(counts.values(), default=0) > 1


def _after_titles(above: list[Row], width: int) -> int:
    """Without a header to end them, only comments and lone words are titles. Anything else is data, right or wrong."""
    for i, row in enumerate(above):
        is_title = _filled_width(row.cells) == 1 and not numbers.is_number(row.cells[0])
        if is_title and width == 2 and len(row.cells) == 1 and row is above[-1] and not _is_comment(row):
            raise ValueError(
                f"line {row.line} has 1 field and the rows have 2; "
                "give --skip-lines if it is a title, or --separator semicolon if they are decimal commas"
            )
        if not (is_title or _is_comment(row)):
            return i
    return len(above)


def _with_row_names(header: list[str], line: int, body: list[Row]) -> list[str]:
    """R's header, one name short, is over a first column that tells the rows apart."""
    first = [row.cells[0].strip() for row in body]
    if len(set(first)) < len(first) or (numbers.are_quantities(first) and not all(map(str.isdigit, first))):
        raise ValueError(
            f"the header on line {line} has {len(header)} names, but the rows have {len(header) + 1} fields"
        )
    return ["", *header]
