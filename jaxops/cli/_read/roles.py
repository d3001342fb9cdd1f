"""Decides which columns are features, which one identifies the rows and which one labels them, and says so."""

import collections
import difflib
import re
from collections.abc import Iterable, Sequence

from jaxops.cli._messages import columns, count, listed, log, quote
from jaxops.cli._read import numbers
from jaxops.cli._read.table import Columns, Options, Table, Text

ID = re.compile(r"(?i:(.*[ _.-])?ids?|index|idx|names?|row|sample|barcode|uuid|unnamed: 0.*|__index_.*|#)|.*[a-z]I[Dd]")
LABEL = re.compile(r"(?i:(.*[ _.-])?labels?|(class|cluster)([ _.-]?id)?|classes|targets?|category|group|species|digit)")
ROLE = re.compile(f"{ID.pattern}|{LABEL.pattern}")
SUMMARY = re.compile(
    r"(?i)(.*totals?|sum(me|a)?|gesamt|all|mean|average|avg|median|m(in|ax)(imum)?|range|count|n|[257][05]%|q[123]|iqr"
    r"|s\.?[de]|sem|std|st(d|andard)?\.? ?(dev(iation)?|err(or)?)|var(iance)?|cv)[.:]?"
)
_MIN_ROWS = 10  # In fewer, a measurement may well take each whole number of a range once.
# Under another name, a short list may well be a box or a colour beside the features, and one of whole numbers tokens.
_VECTOR, _LONG_LIST = re.compile("(?i)emb|vec|feat|latent"), 16


def distinct_names(header: Iterable[str]) -> list[str]:
    """Call a column without a name by its number, and add a count to a repeated name."""
    names, seen = [], collections.Counter[str]()
    for i, name in enumerate(header):
        seen[name := name or f"column {i + 1}"] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


def shown(names: Sequence[str], which: Iterable[int]) -> list[str]:
    return [str(i + 1) if _is_unnamed(names, i) else quote(names[i]) for i in which]


def positions(names: list[str], flag: str, given: str | Sequence[str] | None) -> list[int]:
    """Where the columns are that a flag names or numbers. An item of a sequence may list several."""
    known = {name: i for form in (str.casefold, str) for i, name in enumerate(map(form, names if given else ()))}

    def find(name: str) -> int:
        if (at := known.get(name, known.get(name.strip().casefold()))) is not None:
            return at
        if re.fullmatch(r"-?[1-9]\d*", name) and abs(int(name)) <= len(names):
            return int(name) - 1 if int(name) > 0 else len(names) + int(name)
        nearest, known_ones = difflib.get_close_matches(name, names, 1), shown(names, range(len(names)))
        hint = f"did you mean {quote(nearest[0])}?" if nearest else f"it has {columns(known_ones)}"
        raise ValueError(f"it has no column {quote(name)} for {flag}; {hint}")

    if isinstance(given, str):
        return [find(given)]
    return [find(name) for item in given or () for name in ([item] if item in known else item.split(","))]


def assign(table: Columns, options: Options) -> Table:
    names, named, heads, take = table
    label, id_, drop, keep = (positions(names, f"--{r}", getattr(options, r)) for r in ("label", "id", "drop", "keep"))
    if is_fixed := named and bool(options.features):
        keep = positions(names, "the saved run, which was fitted on it", options.features)
    if both := set(drop) & {*label, *id_, *keep}:
        raise ValueError(f"{columns(shown(names, both))} cannot be both dropped and used")
    spoken_for = {*label, *id_, *drop} - set(keep)
    features = sorted(set(keep)) if is_fixed else _features(table, spoken_for, set(keep), options.array)
    if not features:
        raise ValueError("no column of numbers is left to embed; --keep makes a column a feature")
    others = set(range(len(names))) - set(features)
    are_lists = len(features) == 1 and numbers.list_length(heads.get(features[0], ()))

    def is_spare(i: int) -> bool:
        """Numbers are neither ids nor labels just because lists or a saved run have settled the features."""
        has_role = ROLE.fullmatch(names[i]) or names[i] == "y" or _is_unnamed(names, i)
        return not has_role and bool(numbers.list_length(heads[i]) or numbers.are_quantities(heads[i]))

    if spare := sorted(i for i in others - spoken_for if i not in heads or ((is_fixed or are_lists) and is_spare(i))):
        log.warning(f"{columns(shown(names, spare))} not used (numbers apart from the features; see --array, --drop)")
    x, texts, lines = take(features, sorted(others - set(spare) - (set(drop) - set(heads))))

    places = {i: at for at, i in enumerate(features)}
    if are_lists:
        log.info(f"features: {count(len(x), 'row')} of {x.shape[1]:,} numbers, from {columns(shown(names, features))}")
    else:
        for i in {*label, *id_} & set(features):
            texts[i] = [f"{value:.15g}" for value in x[:, [places[i]]].sum(1).tolist()]
        if is_fixed and keep != features:
            x, features = x[:, [places[i] for i in keep]], keep
        which = listed(shown(names, features))
        log.info(f"features: {count(x.shape[0], 'row')} of {count(len(features), 'column')} ({which})")
    ids, labels = identify(names, {i: texts[i] for i in sorted(texts) if i not in drop}, id_, label)
    calls = {at: name for at, name in enumerate(shown(names, features)) if features[at] not in keep and not are_lists}
    return Table(x, [names[i] for i in features if named and not are_lists], ids, labels, lines, calls)


def _features(table: Columns, spoken_for: set[int], keep: set[int], array: str | None) -> list[int]:
    """An array's columns, or else the loose ones that hold measurements, unless a column of lists holds more."""
    names, named, heads, _ = table

    def is_measurement(i: int, name: str, cells: Sequence[str]) -> bool:
        if i in spoken_for or LABEL.fullmatch(name) or not numbers.are_quantities(cells):
            return False
        ints = [] if "." in str(cells[:1]) or len({*cells}) < len(cells) else [float(c) for c in cells if c.isdecimal()]
        is_code = ints and (re.search(r"\b0\d", " ".join(cells)) or _MIN_ROWS <= len(ints) == max(ints) - min(ints) + 1)
        is_index = i == 0 and ((named and _is_unnamed(names, 0)) or any(map(SUMMARY.fullmatch, cells)))
        is_class = name == "y" and not {"x", "X"} & set(names) and 4 * len(set(cells)) < 3 * len(cells)
        has_role = is_code or is_index or is_class or ID.fullmatch(name)
        return not (has_role and all(re.fullmatch(r"-?\d*(\.0)?", cell) or SUMMARY.fullmatch(cell) for cell in cells))

    features = [i for i in range(len(names) - len(heads)) if i not in spoken_for]
    if len(names) == len(heads):
        lists = {i: length for i in heads if (length := numbers.list_length(heads[i]))}
        features = [i for i in heads if i not in lists and (i in keep or is_measurement(i, names[i], heads[i]))]
        free = [i for i in lists if i not in spoken_for | keep and not LABEL.fullmatch(names[i])]
        chosen = positions(names, "--array", array if lists else None) or [i for i in free if lists[i] > len(features)]
        long = [i for i in free if "." in "".join(heads[i]) and (lists[i] >= _LONG_LIST or len(features) == 1)]
        doubtful = [i for i in chosen if features and not (array or i in long or _VECTOR.search(names[i]))]
        if len(chosen) > 1 or doubtful:
            remedy = f"give --array {(name := quote(names[chosen[0]]))} to map its lists, or else --drop {name}"
            raise ValueError(f"the features could be in any of {columns(shown(names, chosen + features))}; {remedy}")
        features = chosen or features
    if apart := sorted(keep - set(features)):
        raise ValueError(f"--keep cannot add {columns(shown(names, apart))} to the table, which is another array")
    return features


def identify(names: list[str], texts: dict[int, list[str]], id_: list[int], label: list[int]) -> list[Text | None]:
    """The ids and the labels among columns of text. `id_` and `label` hold the user's choice, if any."""
    rows = max(map(len, texts.values()), default=0)
    free = {i: set(cells) for i, cells in texts.items() if i not in id_ + label and any(cells)}
    # A column with a label's name, or else the first text in which values repeat.
    repeating = [i for i in free if not ID.fullmatch(names[i]) and len(free[i] - {""}) <= 0.9 * rows]
    varied = [i for i in repeating if len(free[i]) > 1]
    by_name = [i for i in free if re.fullmatch("(?i)names?", names[i]) and 2 * len(free[i]) <= rows]
    label = (label + [i for i in free if LABEL.fullmatch(names[i])] + varied + by_name + repeating)[:1]
    # The first column whose values all differ, or nearly, with preference for one that has an id's name.
    distinct = [i for i in free if i not in label and len(free[i]) > 0.9 * rows]
    by_name = [i for i in free if i not in label and ID.fullmatch(names[i])]
    id_ = (id_ + [i for i in distinct if i in by_name] + distinct + by_name)[:1]

    log.info(f"id: {columns(shown(names, id_)) if id_ else 'none'}")
    log.info(f"label: {columns(shown(names, label)) if label else 'none; see --label'}")
    unused = collections.defaultdict(list)
    for i in (i for i in texts if i not in id_ + label):
        kind = "numbers; see --keep" if numbers.are_quantities(texts[i][:1000]) else "text; see --label, --id, --array"
        unused["empty" if all(map(numbers.is_missing, texts[i])) else kind].append(i)
    for kind, which in unused.items():
        log.warning(f"{columns(shown(names, which))} not used ({kind})")
    picks = (("id", id_), ("label", label))
    return [Text(role if _is_unnamed(names, *at) else names[at[0]], texts[at[0]]) if at else None for role, at in picks]


def _is_unnamed(names: Sequence[str], i: int) -> bool:
    return names[i] == f"column {i + 1}"
