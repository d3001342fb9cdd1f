"""Warns of a table that is sound, but may not give the map that its owner expects."""

import collections
import itertools
import re
import unicodedata

import numpy as np

from jaxops.cli._messages import columns, listed, log, quote, rows_at
from jaxops.cli._read import Options, Table, Text, numbers, roles

# The share of the variance above which a map shows little but one column.
_DOMINANT = 0.95
# Enough rows to judge a table by. In fewer than `_FEW`, whole numbers repeat or differ by chance.
_SAMPLE, _FEW = 1000, 10
# How far rounding may move a number, as a share of the numbers' spread.
_ROUNDING = 0.005
# Names that no measurement has.
_PLAIN_ROLE = re.compile(r"(?i:(.*[ _.-])?(id|label)s?|class|cluster|species|digit|unnamed: 0.*)|.*[a-z]I[Dd]")
# Decimals or whole numbers in a row, or a decimal that a wrong separator has left behind a word.
_SEVERAL = re.compile(r"\d\.\d.*[\s,;|]\W*\d+\.\d|^\W*\d+([\s,;|]+\d+){2}|[,;|\t]-?\d+\.\d+$")


def on_reading(table: Table, options: Options, metric: str | None) -> None:
    """All the doubts about how a file was read. A flag that settles one silences it."""
    on_labels(table)
    if metric != "precomputed":
        on_whole_numbers(table)
    if options.summary_rows != "keep":
        on_summaries(table)
    if table.ids and options.id is None:
        on_role(table.ids, "id", table)
    if table.labels and options.label is None:
        on_role(table.labels, "label", table)


def on_role(column: Text, role: str, table: Table) -> None:
    """An id or a label that may have been meant for the features."""
    cells, subject = column.cells[:_SAMPLE], f"column {quote(column.name)} is taken for the {role}"
    if 2 * sum(bool(_SEVERAL.search(cell[:100])) for cell in cells) > len(cells):
        log.warning(f"{subject}, but seems to hold vectors; see --array and --separator, or settle it with --{role}")
    elif table.features and not _PLAIN_ROLE.fullmatch(column.name) and numbers.are_quantities(cells):
        values = numbers.convert(cells)
        counts_rows = values[0] in (0, 1) and (np.diff(values) == 1).all()
        are_classes = role == "label" and column.name != "y" and 2 * len(set(cells)) <= len(cells)
        if not counts_rows and not are_classes:
            log.warning(f"{subject}, and is no feature; settle it with --{role} or --keep")


def on_distances(table: Table) -> None:
    """A square table that looks like distances or similarities, perhaps after a column of ids."""
    rows, width = table.x.shape
    if rows < 3 or width - rows not in (0, 1):
        return
    corner = table.x[:_SAMPLE, width - rows : width - rows + _SAMPLE]
    x = (corner if isinstance(corner, np.ndarray) else corner.toarray()).astype(float)
    error, is_triangle = _ROUNDING * x.std(), np.tril(x, -1).any() != np.triu(x, 1).any()
    if (abs(x.diagonal()) <= error).all() and x.min() >= -error and x.any():
        kind, remedy = "distances", "--metric precomputed"
    elif is_triangle or np.allclose(x, x.T, _ROUNDING, error):
        kind, remedy = "correlations or similarities", "distances such as 1 - r, with --metric precomputed,"
    else:
        return
    log.warning(f"the table looks like {kind}, but is mapped as features; give {remedy} or --metric euclidean")


def on_summaries(table: Table) -> None:
    """Rows that the reader kept, but that are named like a summary of the others, or have the numbers of one."""
    rows = table.x.shape[0]
    found = {row: name for column in (table.ids, table.labels) if column for row, name in _named(column.cells).items()}
    if isinstance(table.x, np.ndarray) and table.x.shape[1] > 2 and rows >= _FEW:
        # A mean may be followed by a deviation or two.
        above = table.x[:-3].sum(0, np.float64)
        for row in range(rows - 3, rows):
            error = _ROUNDING * table.x[: min(row, _SAMPLE)].std(0, np.float64)
            if error.any() and np.isclose(table.x[row], [above, above / row], 0, error).all(1).any():
                found.setdefault(row, "the sum or mean of the rows above")
            above += table.x[row]
    if found:
        where = f"{rows_at(sorted(found), table.lines)} ({listed(list(dict.fromkeys(found.values())), 10)})"
        log.warning(f"{where} may sum up other rows, but will be mapped; remove such rows, or see --summary-rows")


def _named(cells: list[str]) -> dict[int, str]:
    """A class may be called "average", and a word or a state amid others "SD", so these do not count."""
    counts = collections.Counter(cells)
    ends = {name for step in (1, -1) for name in itertools.takewhile(roles.SUMMARY.fullmatch, cells[::step])}
    repeated = [name for name, times in counts.items() if times > 1]
    # The totals of groups have names of their own, such as "North total", or share one.
    totals = [name for name in counts if "total" in name.lower() and (len(name) > len("total") or counts[name] > 1)]
    among_ids = repeated if 2 * len(counts) > len(cells) else []
    suspects = set(filter(roles.SUMMARY.fullmatch, [*ends.difference(repeated), *totals, *among_ids]))
    return {row: quote(cell) for row, cell in enumerate(cells if suspects else ()) if cell in suspects}


def on_dominance(table: Table) -> None:
    if isinstance(table.x, np.ndarray) and table.x.shape[1] > 2:
        with np.errstate(all="ignore"):
            variances = table.x[:: len(table.x) // 2000 + 1].var(0, np.float64)
            shares = variances / variances.sum()
        if shares[at := int(shares.argmax())] > _DOMINANT:
            name = f"column {quote(table.features[at])}" if table.features else f"feature {at + 1}"
            log.warning(
                f"{name} has {shares[at]:.1%} of the variance and will rule the map; see --standardize and --drop"
            )


def on_whole_numbers(table: Table) -> None:
    """Features that may be ids, or the codes of classes or batches."""
    if not isinstance(table.x, np.ndarray) or len(table.x) < _FEW or len(table.x[0]) < 2 or not table.guessed:
        return
    head = np.sort(table.x[:_SAMPLE], axis=0)
    is_whole, kinds = (head % 1 == 0).all(0), 1 + (head[1:] != head[:-1]).sum(0)
    suspects = [at for at in table.guessed if is_whole[at] and kinds[at] > 1]
    ids, codes = ([table.guessed[at] for at in suspects if (kinds[at] == len(head)) == unique] for unique in (1, 0))
    remedy = "but used as a feature; settle it with {}, --drop or --keep"
    if ids and 2 * len(ids) <= len(kinds):
        log.warning(f"{columns(ids)}: a different whole number in every row, as an id has, {remedy.format('--id')}")
    # Among counts, whole numbers are nothing to remark on.
    if codes and not is_whole.all():
        log.warning(f"{columns(codes)}: repeating whole numbers, as classes would be, {remedy.format('--label')}")


def on_labels(table: Table) -> None:
    seen: dict[str, str] = {}
    for label in dict.fromkeys(table.labels.cells if table.labels else ()):
        other = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if other != label and len(label) > 1:
            log.warning(f"the labels {quote(other)} and {quote(label)} look alike, but count as two")
            return
