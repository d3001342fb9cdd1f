"""Finds the header and the first row of data in the head of a text file or a sheet."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxops.cli._messages import count, log, quote
from jaxops.cli._read import numbers, roles, splitting
from jaxops.cli._read.table import Options, Row


def find(rows: Iterator[Row], separator: str, options: Options) -> tuple[list[str], Iterator[Row]]:
    """The header, which is as wide as the table and empty strings if there is none, and the rows of data."""
    if not (body := splitting.body(head := splitting.head(rows))):
        raise ValueError(f"it has no rows of numbers at its start; see {'--skip-lines' if separator else '--array'}")
    width, samples = max(_filled(row.cells) for row in body), list(zip(*(row.cells for row in body), strict=True))
    numeric = list(itertools.islice((i for i in range(width) if numbers.are_quantities(samples[i])), splitting.COLUMNS))
    numeric = [i for i in range(width) if numbers.list_length(samples[i]) > len(numeric)] or numeric

    def is_data(cells: list[str]) -> bool:
        return len(cells) >= width and 2 * sum(numbers.held(cells[i]) > 0 for i in numeric) > len(numeric)

    def words(row: Row) -> int:
        names = _names(row, separator)
        names = ["", *names] if len(names) == width - 1 > 1 else names  # R gives its column of row names no name.
        if len(names) < width or (_filled(names) > len(body[0].cells) and (separator == " " or _is_comment(row))):
            return 0
        is_word = [not (numbers.held(name) or numbers.is_missing(name)) for name in names]
        return sum(is_word) if any(is_word[i] for i in numeric) else 0

    def is_title(row: Row) -> bool:
        """Besides comments and word2vec's sizes, a lone word, unless it could be a row that has lost its numbers."""
        is_word = not numbers.held(row.cells[0]) and (0 in numeric or (len(row.cells) == 1 and separator not in " \t"))
        is_sizes = are_words and row.cells[0].isdigit() and row.cells[1 : _filled(row.cells)] == [str(width - 1)]
        return _is_comment(row) or is_sizes or (is_word and _filled(row.cells) == 1 and width > 2)

    # The header is the row above the data with the most words. On a tie it is the first, so that a row of units is
    # refused as data; but of comments, the last.
    start = next((i for i, row in enumerate(head) if is_data(row.cells)), head.index(body[0]))
    ranks = {i: (n, i if _is_comment(row) else start) for i, row in enumerate(head[:start]) if (n := words(row))}
    at = max(ranks, key=ranks.__getitem__, default=start)
    has_header = options.header if options.header is not None else bool(ranks) or _is_named(head[at:], numeric, options)
    are_words = separator == " " and not has_header and numeric[:1] == [1]
    if has_header:
        header, titles, data = _names(head[at], separator), head[:at], head[at + 1 :]
        # A header that is one name short must be over a first column that tells the rows apart.
        are_names = len(set(samples[0])) == len(body) and (0 not in numeric or all(map(str.isdigit, samples[0])))
        if len(header) < width and not are_names:
            raise ValueError(f"the header on line {head[at].line} has {len(header)} names, but the rows have {width}")
        header = ["", *header] if len(header) < width else header[: max(width, _filled(header))]
        if not data:
            raise ValueError("it has a header but no rows below it")
        if ranks and not options.header:
            _check_header(header, head[at].line, data[0], numeric)
    else:
        titles = list(itertools.takewhile(is_title, head[:start]))
        header, data = [""] * width, head[len(titles) :]

    kind = f"{splitting.SEPARATORS.get(separator, repr(separator))}-separated, " if separator else ""
    log.info(f"layout: {kind}{f'header on line {head[at].line}' if has_header else 'no header'}")
    if titles:
        log.info(f"skipped: {count(len(titles), 'line')} above the table, from {quote(titles[0].cells[0])}")
    rows = itertools.chain(data, rows)
    return header, (_with_whole_word(row, _filled(row.cells) - width + 1) for row in rows) if are_words else rows


def _filled(cells: list[str]) -> int:
    return next((len(cells) - i for i, cell in enumerate(reversed(cells)) if cell), 0)


def _is_comment(row: Row) -> bool:
    return row.cells[0].startswith("#")


def _names(row: Row, separator: str) -> list[str]:
    """A header's cells, without the "# " that `numpy.savetxt` puts first."""
    first, *rest = row.cells
    return rest if separator == " " and first == "#" else [first.removeprefix("# "), *rest]


def _is_named(rows: list[Row], numeric: list[int], options: Options) -> bool:
    """Whether the first row, though of numbers, is names such as pandas's 0, 1, 2, or years, or wavelengths."""
    found = ([numbers.value(row.cells[i]) for i in numeric if i < len(row.cells)] for row in rows[:11])
    names, *following = values = [np.extract(np.isfinite(row), row) for row in found]
    is_ordered, *others = (abs(np.sign(np.diff(row)).sum()) == len(row) - 1 > 0 for row in values)
    columns = list(zip(*(row.cells for row in rows), strict=False))
    own = {cell for cell, *below in columns if not numbers.held(cell) and cell not in below}
    # A word such as "name" heads its column, unless it stands before numbers that look like a word's vector.
    is_vector = len(own) == 1 and (names % 1).any() and (names < 0).any() and not is_ordered
    if (any(map(roles.ROLE.fullmatch, own)) and not is_vector) or {options.label, options.id, *options.drop} & own:
        return True
    are_whole = all(cell.isdigit() for cell in rows[0].cells if numbers.held(cell))
    counts_up, with_fractions = are_whole and set(np.diff(names)) == {1}, sum((row % 1).any() for row in following)
    is_alone_ordered = is_ordered and 2 * sum(others) < len(others)
    is_even = is_alone_ordered and len(names) >= 6 and np.allclose(np.diff(names), names[1] - names[0])
    names_a_class = any(cells[0] in own - {""} and 2 * len(set(cells)) <= len(cells) > 10 for cells in columns)
    if is_even or (counts_up and (with_fractions or names_a_class)) or (is_ordered and {columns[0][0]} & own == {""}):
        return True
    are_ids = are_whole and with_fractions == 10 and len(set(names)) == len(names) >= 4
    if (is_alone_ordered and len(names) >= (3 if counts_up else 8)) or are_ids or names_a_class:
        raise ValueError(f"line {rows[0].line} could be data or columns named by numbers; give --header or --no-header")
    return False


def _check_header(header: list[str], line: int, below: Row, numeric: list[int]) -> None:
    # The header may name groups whose columns the next line numbers. Then most pairs of name and number occur, once.
    upper, lower = ([cells[i] for i in numeric if i < len(cells)] for cells in (header, below.cells))
    pairs = {(next(filter(None, upper[i::-1]), ""), number) for i, number in enumerate(lower)}
    if len(upper) == len(pairs) >= 0.8 * len(dict(pairs)) * max(len(set(lower)), 2) and "".join(lower).isdigit():
        remedy = f"give --skip-lines {line} --header if so, or --header alone if it is data"
        raise ValueError(f"line {below.line} looks like a second line of the header; {remedy}")
    if len(set(upper)) == 1 < len(upper) or any(numbers.value(name) % 1 > 0 for name in header if numbers.held(name)):
        raise ValueError(f"line {line} could be a header or a faulty row; mend it, or give --header or --no-header")


def _with_whole_word(row: Row, pieces: int) -> Row:
    """Some of GloVe's words have spaces in them."""
    is_one_word = pieces > 1 and not numbers.held(row.cells[pieces - 1])
    return Row(row.line, [" ".join(row.cells[:pieces]), *row.cells[pieces:]]) if is_one_word else row
