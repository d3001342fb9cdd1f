"""What goes into the reader, passes between its stages, and comes out."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Matrix: TypeAlias = "np.ndarray | csr_array"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The command's reading flags, and the names of a saved run's `features`. None leaves the choice to the reader."""

    max_bytes: int
    label: str | None = None
    id: str | None = None
    drop: Sequence[str] = ()
    keep: Sequence[str] = ()
    features: Sequence[str] = ()
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool | None = None
    skip_lines: int = 0
    array: str | None = None
    transpose: bool = False
    summary_rows: str | None = None


class Row(NamedTuple):
    line: int
    cells: list[str]


class Columns(NamedTuple):
    """The table that every format gives: the columns of an array, if it has one, and then loose columns."""

    names: list[str]  # all different; a column that the file does not name is called by its number
    named: bool  # whether the file names the columns that may be features
    heads: dict[int, Sequence[str]]  # the first cells of each loose column
    # Reads some columns as finite numbers (or one as lists) and others as text, with each row's line. Call it once.
    take: Callable[[list[int], list[int]], tuple[Matrix, dict[int, list[str]], list[int] | None]]


class Text(NamedTuple):
    name: str
    cells: list[str]


class Table(NamedTuple):
    """The features `x`, with their names if the file gave any, and what identifies and labels the rows."""

    x: Matrix
    features: list[str]
    ids: Text | None
    labels: Text | None
    lines: list[int] | None
    guessed: dict[int, str]  # what to call each column of `x` whose role only its values decided
