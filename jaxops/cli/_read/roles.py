"""Decides which columns are features, which one identifies the rows and which one labels them, and says so."""

import collections
import difflib
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxops.cli._messages import count, listed, log, quote
from jaxops.cli._read import numbers
from jaxops.cli._read.table import Columns, Options, Table, Text

_ID = re.compile(r"(?i:(.*[ _.-])?ids?|index|idx|names?|row|sample|barcode|uuid|unnamed: 0.*|#)|.*[a-z]I[Dd]")
_LABEL = re.compile(r"(?i)(.*[ _.-])?labels?|(class|cluster)([ _.-]?id)?|classes|targets?|category|group|species|digit")
# In fewer rows, a measurement may well take each whole number of a range once.
_MIN_ROWS_TO_JUDGE = 10


class Chosen(NamedTuple):
    """The positions of the columns that the options name."""

    label: int | None
    id: int | None
    drop: list[int]
    keep: list[int]

    @property
    def not_features(self) -> set[int]:
        return {i for i in (self.label, self.id, *self.drop) if i is not None} - set(self.keep)


def is_role_name(name: str) -> bool:
    return bool(_ID.fullmatch(name.strip()) or _LABEL.fullmatch(name.strip()))


def distinct_names(header: Sequence[str]) -> list[str]:
    """Call a column without a name by its number, and add a count to a repeated name."""
    names, seen = [], collections.Counter[str]()
    for i, name in enumerate(header):
        name = name or f"column {i + 1}"
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


def shown(names: Sequence[str], i: int) -> str:
    return str(i + 1) if _is_unnamed(names, i) else quote(names[i])


def chosen(names: list[str], named: bool, options: Options) -> Chosen:
    positions = {name.casefold(): i for i, name in enumerate(names)} | {name: i for i, name in enumerate(names)}

    def position(name: str) -> int | None:
        return positions.get(name, positions.get(name.strip().casefold()))

    def find(flag: str, name: str) -> int:
        if (at := position(name)) is not None:
            return at
        if re.fullmatch(r"-?[1-9]\d*", name) and abs(int(name)) <= len(names):
            return int(name) - 1 if int(name) > 0 else len(names) + int(name)
        nearest = difflib.get_close_matches(name, names, 1)
        known = listed([shown(names, i) for i in range(len(names))], 10)
        hint = f"did you mean {quote(nearest[0])}?" if nearest else f"the columns are {known}"
        raise ValueError(f"it has no column {quote(name)} for {flag}; {hint}")

    def find_all(flag: str, given: Sequence[str]) -> list[int]:
        return [find(flag, name) for item in given for name in ([item] if item in positions else item.split(","))]

    label = None if options.label is None else find("--label", options.label)
    id_ = None if options.id is None else find("--id", options.id)
    drop, keep = find_all("--drop", options.drop), find_all("--keep", options.keep)
    if named and options.features:
        keep = [find("the saved run, which was fitted on it", name) for name in options.features]
    if both := set(drop) & {label, id_, *keep}:
        raise ValueError(f"column {shown(names, min(both))} cannot be both dropped and used")
    return Chosen(label, id_, drop, keep)


def text_columns(names: list[str], named: bool, samples: list[list[str]], options: Options) -> list[int]:
    """The columns of a text file that are not to be read as numbers, judged by their first cells."""
    given = chosen(names, named, options)
    keep, not_features = set(given.keep), given.not_features

    def is_text(i: int) -> bool:
        name, cells = names[i], samples[i]
        if i in not_features or (named and options.features) or _LABEL.fullmatch(name):
            return True
        if not numbers.are_quantities(cells):
            return True
        if not all(re.fullmatch(r"-?\d*(\.0)?", cell) for cell in cells):
            return False
        is_code = len(set(cells)) == len(cells) and any(re.match(r"0\d", cell) for cell in cells)
        is_index = named and i == 0 and _is_unnamed(names, i)
        return is_code or is_index or bool(_ID.fullmatch(name)) or (name == "y" and "x" not in names)

    return [i for i in range(len(names)) if i not in keep and is_text(i)]


def are_decimals(name: str, cells: list[str], options: Options) -> bool:
    """Whether a column that is held as text is a quantity to colour by."""
    return not (_ID.fullmatch(name) or name == options.id) and numbers.are_quantities(cells[:1000])


def assign(columns: Columns, options: Options) -> Table:
    names, x, texts = columns.names, columns.numbers, dict(columns.texts)
    given = chosen(names, columns.named, options)
    features = [i for i in range(len(names)) if i not in texts]
    is_fixed = columns.named and bool(options.features)
    if apart := [i for i in given.keep if i in texts]:
        raise ValueError(f"--keep cannot add {_columns(names, apart)} to the table, which is another array")

    def spelled(i: int) -> list[str]:
        return [f"{value:.15g}" for value in x[:, features.index(i)].tolist()]

    texts |= {i: spelled(i) for i in (given.label, given.id) if i is not None and i not in texts}
    used, counters = given.keep if is_fixed else features, []
    if not is_fixed and isinstance(x, np.ndarray) and len(x) >= _MIN_ROWS_TO_JUDGE and len(features) > 1:
        counters = _judge_whole_numbers(x, features, names, given.keep)
        texts |= {i: spelled(i) for i in counters}
        used = [i for i in features if i not in counters]
    if used != features:
        places = {i: at for at, i in enumerate(features)}
        x = x[:, [places[i] for i in used]]
    if not used:
        raise ValueError("no column of numbers is left to embed; --keep makes a column a feature")

    free = [i for i in sorted(texts) if i not in (given.label, given.id, *given.drop) and any(texts[i])]
    # Numbers that the saved run did not use are neither ids nor labels just because they are held as text.
    free = [i for i in free if not (is_fixed and _is_spare_feature(names, i, texts[i]))]
    label = given.label if given.label is not None else _pick_label(free, names, texts)
    id_ = given.id if given.id is not None else _pick_id([i for i in free if i != label], names, texts)

    log.info(f"features: {count(x.shape[0], 'row')} of {_columns(names, used, counted=True)}")
    log.info(f"id: {'none' if id_ is None else _columns(names, [id_])}")
    unlabelled = "none" if columns.named else "none; --label 1 would take the first column, --label -1 the last"
    log.info(f"label: {unlabelled if label is None else _columns(names, [label])}")
    if given.drop:
        log.info(f"dropped: {_columns(names, given.drop)}")
    _report_unused([i for i in sorted(texts) if i not in (label, id_, *given.drop)], names, texts)
    if label is not None:
        _report_lookalikes(texts[label])
    return Table(
        x,
        [names[i] for i in used] if columns.named else [],
        None if id_ is None else Text("id" if _is_unnamed(names, id_) else names[id_], texts[id_]),
        None if label is None else Text("label" if _is_unnamed(names, label) else names[label], texts[label]),
        columns.lines,
    )


def _is_unnamed(names: Sequence[str], i: int) -> bool:
    return names[i] == f"column {i + 1}"


def _is_spare_feature(names: list[str], i: int, cells: list[str]) -> bool:
    has_role = is_role_name(names[i]) or names[i] == "y" or _is_unnamed(names, i)
    return not has_role and numbers.are_quantities(cells[:1000])


def _columns(names: list[str], positions: Sequence[int], counted: bool = False) -> str:
    which = listed([shown(names, i) for i in positions])
    if counted:
        return f"{count(len(positions), 'column')} ({which})"
    return f"column{'s' * (len(positions) > 1)} {which}"


def _judge_whole_numbers(x: np.ndarray, features: list[int], names: list[str], keep: list[int]) -> list[int]:
    """Return the columns that number the rows, in any order, and warn of others that may be ids or classes."""
    head = x[:1000]
    whole = np.flatnonzero((head == np.round(head)).all(0)) if x.dtype.kind == "f" else np.arange(x.shape[1])
    all_differ = (np.diff(np.sort(head[:, whole], axis=0), axis=0) != 0).all(0)
    counters: list[int] = []
    suspects: list[int] = []
    for at in whole[all_differ]:
        values = np.unique(x[:, at]).astype(float)
        if features[at] not in keep and len(values) == len(x) and not (values % 1).any():
            (counters if values[-1] - values[0] == len(x) - 1 else suspects).append(features[at])
    if suspects and 2 * len(suspects) <= len(features):
        log.warning(
            f"{_columns(names, suspects)}: a different whole number in every row, as an id has, but used as a "
            "feature; settle it with --id, --drop or --keep"
        )
    others = [at for at in whole[~all_differ] if at in (0, x.shape[1] - 1) and features[at] not in keep]
    if len(others) == (~all_differ).sum() == 1 and len(features) > 2 and np.ptp(x[:, others[0]].astype(float)):
        log.warning(
            f"{_columns(names, [features[others[0]]])}: the only repeating whole numbers, as classes would be, but "
            "used as a feature; settle it with --label, --drop or --keep"
        )
    return counters


def _pick_label(free: list[int], names: list[str], texts: dict[int, list[str]]) -> int | None:
    """A column with a label's name, or else the first text in which values repeat."""
    named = [i for i in free if _LABEL.fullmatch(names[i])]
    repeating = [i for i in free if not _ID.fullmatch(names[i]) and len(set(texts[i]) - {""}) <= 0.9 * len(texts[i])]
    varied = [i for i in repeating if len(set(texts[i])) > 1]
    by_name = [i for i in free if re.fullmatch("(?i)names?", names[i]) and 2 * len(set(texts[i])) <= len(texts[i])]
    return next(iter(named + varied + by_name + repeating), None)


def _pick_id(free: list[int], names: list[str], texts: dict[int, list[str]]) -> int | None:
    """The first column whose values all differ, or nearly, with preference for one that has an id's name."""
    distinct = [i for i in free if len(set(texts[i])) > 0.9 * len(texts[i])]
    named = [i for i in free if _ID.fullmatch(names[i])]
    return next(iter([i for i in distinct if i in named] + distinct + named), None)


def _report_unused(unused: list[int], names: list[str], texts: dict[int, list[str]]) -> None:
    kinds = collections.defaultdict(list)
    for i in unused:
        if all(map(numbers.is_missing, texts[i])):
            kinds["empty"].append(i)
        elif numbers.are_quantities(texts[i]):
            kinds["numbers that are not taken for features; see --keep"].append(i)
        else:
            kinds["text; see --label and --id"].append(i)
    for kind, positions in kinds.items():
        log.warning(f"{_columns(names, positions)} not used ({kind})")


def _report_lookalikes(labels: list[str]) -> None:
    seen: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        other = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if other != label and len(label) > 1:
            log.warning(f"the labels {quote(other)} and {quote(label)} look alike, but count as two")
            return
