"""Reads numbers with either decimal mark, and lists of them."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence

import fastnumbers
import numpy as np

from jaxops.cli._messages import log, quote

_MISSING = {"", "-", "--", ".", "?", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "inf", "+inf", "-inf"}
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'\N{RIGHT SINGLE QUOTATION MARK}"
_NUMBER = re.compile(rf"[-+\u2212]?((\d+|[1-9]\d{{0,2}}([,{_SPACES}]\d{{3}})+)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_SWAP_MARKS, _TO_PLAIN = str.maketrans(",.", ".,"), str.maketrans("\u2212", "-", "," + _SPACES)
# A list is in brackets, perhaps within a call such as tensor([...], device='cuda:0'), or bare, with one separator.
_BRACKETED = re.compile(r"(?:[\w.]++\((?:'\w', )?)?\[++([^]]*+)]++(?:[^][]*\))?|\{([^}]*+)}|c?\((.*)\)")
_BARE = re.compile(r"[-+.\deE]++ *+([,;|]?)[ \n]*+[-+.\deE]++(?: *+\1[ \n]*+[-+.\deE]++)++")


def plain(cell: str, mark: str) -> str | None:
    """The number in a cell as Python writes it, or None."""
    cell = cell.strip() if mark == "." else "" if cell.rstrip().endswith(",") else cell.strip().translate(_SWAP_MARKS)
    return cell.translate(_TO_PLAIN) if _NUMBER.fullmatch(cell) else None


def value(cell: str) -> float:
    """The number in a cell under whichever mark fits, or NaN."""
    return float(plain(cell, ".") or plain(cell, ",") or math.nan)


def items(cell: str, bare: bool = True) -> list[str]:
    """The items of a list of numbers, however it is spelled, or none. A pair is more often a range."""
    if match := _BRACKETED.fullmatch(cell):
        found = re.sub(r"""[A-Za-z][\w.]*+\(|[);'"]""", " ", "".join(match.groups("")).replace(",", " ")).split()
    else:
        found = re.findall(r"[^\s,;|]+", cell) if bare and _BARE.fullmatch(cell) else []
    return found if len(found) > 2 and any(map(_NUMBER.fullmatch, found[:3])) else []


def held(cell: str, bare: bool = True) -> int:
    """How many numbers a cell holds. Without `bare`, a list needs brackets."""
    if cell[:1].isalpha() and not cell.endswith(")"):
        return 0
    return 1 if plain(cell, ".") or plain(cell, ",") else len(items(cell, bare))


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def are_quantities(cells: Sequence[str]) -> bool:
    """Whether a column is meant as numbers, so that a cell that is not one is an error rather than a label."""
    if "".join(cells).isascii() and all(map(fastnumbers.check_float, cells)):
        return True
    filled = [cell.replace("⟨a0⟩", "") for cell in cells if not is_missing(cell)]  # an undecoded space of thousands
    measured = {cell for cell in filled if value(cell) % 1 > 0}
    # Among measurements, "<0.01" is one that fell below a limit. By itself it may be the name of a class.
    words = [cell for cell in filled if held(cell.strip("$€£¥%()- \N{NO-BREAK SPACE}" + "<>≤≥=" * any(measured))) != 1]
    return bool(filled) and (2 * len(words) <= len(filled) or len(measured) >= 10 * len(set(words)))


def list_length(cells: Sequence[str]) -> int:
    """The length that most of a column's first cells have as lists, or 0."""
    lengths = [] if not cells or _NUMBER.fullmatch(cells[0].replace(",", ".")) else [held(c) for c in cells[:20] if c]
    return next((length for length in lengths if length > 1 and 2 * lengths.count(length) > len(lengths)), 0)


def convert(cells: list[str]) -> np.ndarray:
    """Plain numbers as float64, correctly rounded, with NaN for whatever is none."""
    return fastnumbers.try_array(cells, on_fail=math.nan)


def lists(cells: Sequence[str | np.ndarray | None], length: int, place: Callable[[int], str]) -> np.ndarray:
    """A row for each cell of a column of lists. `place` says where a cell stands."""
    rows = [cell if isinstance(cell, np.ndarray) else convert(items((cell or "").strip())) for cell in cells]
    for at, (cell, row) in enumerate(zip(cells, rows, strict=True)):
        if isinstance(cell, str) and "..." in cell:
            raise ValueError(f"{place(at)}: the list was shortened with '...'; save it again, by way of tolist()")
        if (good := np.isfinite(row).sum()) != length or len(row) != length:
            raise ValueError(f"{place(at)}: expected {length:,} finite numbers, got {good:,} in a list of {len(row):,}")
    return np.stack(rows)


@dataclasses.dataclass
class Parser:
    """Converts a file block by block. The first cell that allows only one decimal `mark` settles it.

    "1,234" allows either. If a block has only such cells, with a mark that is `doubtful`, the user is asked.
    """

    mark: str | None
    doubtful: str

    def __call__(self, cells: list[str], place: Callable[[int], str]) -> np.ndarray:
        if self.mark is None and ("." in (joined := "".join(cells)) or "," in joined):
            sides = (bool(plain(cell, ".")) - bool(plain(cell, ",")) for cell in cells if "." in cell or "," in cell)
            side = next(filter(None, sides), 0)
            for at, cell in enumerate(() if side else cells):
                if held(cell) == 1 and any(mark in cell for mark in self.doubtful):
                    readings = f"{plain(cell, '.')} or {plain(cell, ',')}"
                    raise ValueError(f"{place(at)}: {quote(cell)} could be {readings}; give --decimal point or comma")
            self.mark = "." if side >= 0 else ","
            if self.mark == ",":
                log.info("numbers: decimal commas")
        mark, name = (",", "comma") if self.mark == "," else (".", "point")
        values = convert(cells if mark == "." else [cell.replace(".", "?").replace(",", ".") for cell in cells])
        for at in np.flatnonzero(~np.isfinite(values)).tolist():
            values[at] = number = float(plain(cell := cells[at].strip(), mark) or math.nan)
            if math.isnan(number) and held(cell) == 1:
                raise ValueError(f"{place(at)}: {quote(cell)} is not a number with a decimal {name}; see --decimal")
            if not math.isfinite(number):
                fault = f"{quote(cell)} is not a finite number" if cell else "the cell is empty"
                raise ValueError(f"{place(at)}: {fault}; mend it, remove the row, or see --drop and --skip-lines")
        return values
