"""What goes into the reader, passes between its stages, and comes out."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Matrix: TypeAlias = "np.ndarray | csr_array"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The command's reading flags. None leaves the choice to the reader.

    Attributes:
        features: The names of the features of a saved run. They are the features, in this order, if there is a header.
    """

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


@dataclasses.dataclass(frozen=True)
class Columns:
    """A file's columns, each held either as numbers or as text.

    Attributes:
        names: Every column's name, all different. One that the file does not name is called by its number, from 1.
        named: Whether the file names the columns of `numbers`.
        numbers: A dense or sparse matrix of the columns that are not in `texts`, in order.
        texts: The cells of the other columns, by position.
        lines: The line on which each row starts, in a text file.
    """

    names: list[str]
    named: bool
    numbers: Matrix
    texts: dict[int, list[str]]
    lines: np.ndarray | None = None


class Text(NamedTuple):
    name: str
    cells: list[str]


@dataclasses.dataclass(frozen=True)
class Table:
    """The features `x`, with their names if the file gave any, and what identifies and labels the rows."""

    x: Matrix
    features: list[str]
    ids: Text | None
    labels: Text | None
    lines: np.ndarray | None

    def place(self, row: int) -> str:
        """Where the user finds a row."""
        return f"the row at index {row}" if self.lines is None else f"line {self.lines[row]}"
