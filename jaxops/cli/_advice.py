"""Warns of a table that is sound, but may not give the map that its owner expects."""

import unicodedata

import numpy as np

from jaxops.cli._messages import columns, log, quote
from jaxops.cli._read import Table

# The share of the variance above which a map shows little but one column.
_DOMINANT = 0.95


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
    if not table.guessed:
        return
    head = np.sort(table.x[:1000], axis=0)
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
