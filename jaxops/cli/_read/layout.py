"""Finds the header and the first row of data in the head of a text file or a sheet."""

import collections
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from jaxops.cli._messages import count, log, quote
from jaxops.cli._read import numbers, roles, splitting
from jaxops.cli._read.table import Options, Row


def find(rows: Iterator[Row], separator: str, options: Options) -> tuple[list[str], Iterator[Row]]:
    """The header, which is as wide as the table and empty strings if there is none, and the rows of data."""
    if not (body := splitting.body(head := splitting.head(rows))):
        raise ValueError("it has no rows of numbers" + (" at its start; see --skip-lines" if len(head) > 1 else ""))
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
            _check_header(header, head[at].line, data, numeric)
    else:
        titles = list(itertools.takewhile(lambda row: _is_title(row, width - 1 if are_words else -1), head[:start]))
        header, data = [""] * width, head[len(titles) :]
        if width == 2 and len(titles) == start > 0 and len(titles[-1].cells) == 1 and not _is_comment(titles[-1]):
            remedy = "give --skip-lines if it is a title, or --separator semicolon if they are decimal commas"
            raise ValueError(f"line {titles[-1].line} has 1 field and the rows have 2; {remedy}")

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


def _is_title(row: Row, dimensions: int) -> bool:
    """Without a header to end them, only lone words, comments and word2vec's line of sizes are titles."""
    first, *rest = row.cells
    gives_sizes = first.isdigit() and list(filter(None, rest)) == [str(dimensions)]
    return gives_sizes or _is_comment(row) or not (any(rest) or numbers.held(first))


def _names(row: Row, separator: str) -> list[str]:
    """A header's cells, without the "# " that `numpy.savetxt` puts first."""
    first, *rest = row.cells
    return rest if separator == " " and first == "#" else [first.removeprefix("# "), *rest]


def _values(cells: list[str], numeric: Iterable[int]) -> np.ndarray:
    values = np.array([numbers.value(cells[i]) for i in numeric if i < len(cells)])
    return values[np.isfinite(values)]


def _is_ordered(values: np.ndarray) -> bool:
    return abs(np.sign(np.diff(values)).sum()) == len(values) - 1


def _is_named(rows: list[Row], numeric: list[int], options: Options) -> bool:
    """Whether the first row, though of numbers, is names such as pandas's 0, 1, 2, or years, or wavelengths."""
    first, *rest = (row.cells for row in rows)
    names, following = _values(first, numeric), [_values(cells, numeric) for cells in rest[:10]]
    words = {i: cell for i, cell in enumerate(first) if cell and not numbers.held(cell)}
    below = {i: collections.Counter(cells[i] for cells in rest if i < len(cells)) for i in words}
    own = [i for i, word in words.items() if word not in below[i]]
    # A word such as "name" heads its column, unless it is alone before numbers that look like a word's vector.
    is_vector = list(words) == [0] and (names % 1).any() and (names < 0).any() and not _is_ordered(names)
    has_role = any(roles.ROLE.fullmatch(words[i]) for i in own)
    if (has_role and not is_vector) or {options.label, options.id, *options.drop} & set(words.values()):
        return True
    if len(names) < 2 or not rest:
        return False
    are_whole = all(cell.isdigit() for i, cell in enumerate(first) if cell and i not in words)
    counts_up, with_fractions = are_whole and (np.diff(names) == 1).all(), sum((row % 1).any() for row in following)
    is_alone_ordered = _is_ordered(names) and 2 * sum(map(_is_ordered, following)) < len(following)
    # It has a word of its own in a column where every other word repeats.
    names_a_class = len(rest) >= 10 and any(min(below[i].values(), default=0) > 1 for i in own if i not in numeric)
    if (
        (counts_up and (with_fractions or names_a_class))
        or (not first[0] and all(cells[0] for cells in rest) and _is_ordered(names))
        or (is_alone_ordered and len(names) >= 6 and np.allclose(np.diff(names), names[1] - names[0]))
    ):
        return True
    are_ids = are_whole and with_fractions == 10 and len(set(names)) == len(names) >= 4
    if (is_alone_ordered and len(names) >= (3 if counts_up else 8)) or are_ids or names_a_class:
        raise ValueError(f"line {rows[0].line} could be data or columns named by numbers; give --header or --no-header")
    return False


def _check_header(header: list[str], line: int, data: list[Row], numeric: list[int]) -> None:
    if any(numbers.value(name) % 1 > 0 for name in header if numbers.held(name)):
        raise ValueError(f"line {line} has both names and numbers; mend it, or give --header or --no-header")
    # The header may name groups, once or again and again, whose columns the next line numbers, as a MultiIndex does.
    groups = [header[i] or next(filter(None, header[i::-1]), "") for i in numeric]
    lower, *following = (_values(row.cells, numeric) for row in data[:11])
    if len(set(zip(groups, lower, strict=False))) == len(groups) > len(set(groups)) and not (lower % 1).any():
        is_product = len(set(groups)) * len(set(lower)) == len(groups) > len(set(lower))
        if is_product or 2 * sum((row % 1).any() for row in following) > len(following):
            remedy = f"give --skip-lines {line} --header if so, or --header alone if it is data"
            raise ValueError(f"line {data[0].line} looks like a second line of the header; {remedy}")


def _with_whole_word(row: Row, pieces: int) -> Row:
    """Some of GloVe's words have spaces in them."""
    is_one_word = pieces > 1 and not numbers.held(row.cells[pieces - 1])
    return Row(row.line, [" ".join(row.cells[:pieces]), *row.cells[pieces:]]) if is_one_word else row
