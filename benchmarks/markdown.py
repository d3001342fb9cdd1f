"""Lays figures out as Markdown, and finds a table's place in a page."""

import math
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from jaxops import _files


def row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def head(columns: Sequence[str]) -> str:
    return f"{row(columns)}\n|{'---|' * len(columns)}"


def rows_of(text: str) -> dict[str, list[str]]:
    """The further cells of each row in a text, by its first."""
    lines = (line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| "))
    return {first: cells for first, *cells in lines}


def ratio(value: float) -> str:
    """Two decimals, or two digits of a small ratio. A dash stands where nothing could be measured."""
    return "-" if math.isnan(value) else f"{value:.{max(2, 1 - math.floor(math.log10(value)))}f}"


def amount(value: float) -> str:
    """Three digits, or all those before the point."""
    return "-" if math.isnan(value) else f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def megabytes(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:,.{int(value < 99.95)}f}"


def failure(error: Exception) -> str:
    return f"FAILED: {type(error).__name__}: {' '.join(str(error).replace('|', '/').split())[:300]}"


def summary(what: str, cells: dict[str, str]) -> str:
    """The geometric mean and the median of the ratios among some cells, and the worst of them."""
    ratios = {name: float(cell) for name, cell in cells.items() if re.fullmatch(r"[\d.]+", cell)}
    if not ratios:
        return ""
    worst, values = max(ratios, key=ratios.get), ratios.values()
    return (
        f"Over {what}, in {len(ratios)} row{'s' * (len(ratios) > 1)}: geometric mean "
        f"{ratio(statistics.geometric_mean(values))}, median {ratio(statistics.median(values))}, "
        f"at worst {cells[worst]} ({worst})."
    )


def around(page: Path, name: str) -> tuple[str, str, str]:
    """The text of a page before the table of that name, between its markers, and after it."""
    start = f"<!-- table: {name} -->"
    if not (parts := re.fullmatch(f"(.*{start})(.*?)(<!-- end -->.*)", page.read_text("utf-8"), re.DOTALL)):
        raise ValueError(f"{page} must have the markers {start} and <!-- end -->")
    return parts.groups()


def write(page: Path, name: str, text: str) -> None:
    before, _, after = around(page, name)
    with _files.write_atomically(page) as file:
        file.write(f"{before}\n\n{text}\n\n{after}".encode())
