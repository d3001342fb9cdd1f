"""Reads numbers with either decimal mark, and tells which of the two a file uses."""

import contextlib
import math
import re
from collections.abc import Sequence

import numpy as np

_MISSING = {"", "-", "--", ".", "?", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "inf", "+inf", "-inf"}
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'\N{RIGHT SINGLE QUOTATION MARK}"
_OTHER = {".": ",", ",": "."}


def _grammar(mark: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{_OTHER[mark]}{_SPACES}]\d{{3}})+"
    fraction = r"\.\d*" if mark == "." else r",\d+"
    return re.compile(rf"[-+\N{{MINUS SIGN}}]?(?:(?:{whole})(?:{fraction})?|[{mark}]\d+)(?:[eE][-+]?\d+)?")


_GRAMMARS = {mark: _grammar(mark) for mark in _OTHER}
_TO_PLAIN = {mark: str.maketrans(f"{mark}\N{MINUS SIGN}", ".-", _OTHER[mark] + _SPACES) for mark in _OTHER}


def plain(cell: str, mark: str) -> str | None:
    """The number in a cell as Python writes it, or None."""
    cell = cell.strip()
    return cell.translate(_TO_PLAIN[mark]) if _GRAMMARS[mark].fullmatch(cell) else None


def value(cell: str) -> float | None:
    """The number in a cell under whichever mark fits."""
    text = plain(cell, ".") or plain(cell, ",")
    return None if text is None else float(text)


def is_number(cell: str) -> bool:
    cell = cell.strip()
    return bool(_GRAMMARS["."].fullmatch(cell) or _GRAMMARS[","].fullmatch(cell))


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def are_quantities(cells: Sequence[str]) -> bool:
    """Whether a column is meant as numbers, so that a cell that is not one is an error rather than a label."""
    filled = [cell for cell in cells if not is_missing(cell)]
    return bool(filled) and 2 * sum(is_number(cell.strip("$€£¥%()- \N{NO-BREAK SPACE}")) for cell in filled) >= len(
        filled
    )


def vote(cells: Sequence[str]) -> str | None:
    """The decimal mark of most of the cells that allow only one. "1,234" and "12" allow both."""
    lead, seen = 0, 0
    for cell in cells:
        if "." in cell or "," in cell:
            side = (plain(cell, ".") is not None) - (plain(cell, ",") is not None)
            lead, seen = lead + side, seen + abs(side)
            if abs(lead) > 100:
                break
    return None if not seen else "." if lead >= 0 else ","


def convert(cells: Sequence[str], mark: str) -> np.ndarray:
    """The cells as float64, with NaN for whatever is not a number."""
    joined = "\n".join(cells)
    # `float` is many times faster than the grammar, and differs from it only in taking "1_0", "nan" and "inf".
    if "_" not in joined and _OTHER[mark] not in joined:
        pointed = cells if mark == "." else joined.replace(",", ".").split("\n")
        if len(pointed) == len(cells):
            with contextlib.suppress(ValueError):
                return np.fromiter(map(float, pointed), np.float64, len(cells))
    return np.array([float(plain(cell, mark) or math.nan) for cell in cells], np.float64)
