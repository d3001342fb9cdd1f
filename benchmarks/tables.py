"""The tables of the manual: for each its page, its cases and its columns."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks import markdown
from benchmarks.case import Case
from benchmarks.cases import tagged
from benchmarks.measure import Race
from benchmarks.zoo import columns as zoo


class Column(NamedTuple):
    """One of a library's `Figures`.

    Attributes:
        over: The library's name in the summary, if the cell is jaxops' figure over that library's.
        read: What makes the cell from the race, if it is more than a figure.
    """

    title: str
    library: str
    figure: str
    scale: float = 1
    over: str = ""
    read: Callable[[Race], str] | None = None

    def cell(self, race: Race) -> str:
        if self.read:
            return self.read(race)
        value = race.best(self.library, self.figure)
        if self.library == "jvp":
            return markdown.ratio(value / race.best("ours", self.figure))
        if self.over:
            return markdown.ratio(race.best("ours", self.figure) / value)
        return markdown.megabytes(value) if self.figure == "megabytes" else markdown.amount(self.scale * value)


def _times(**names: str) -> list[Column]:
    ratios = (Column(f"/ {name}", library, "time", over=name) for library, name in names.items())
    return [Column("ms", "ours", "time", 1e3), *ratios]


def _memory(**names: str) -> list[Column]:
    others = (Column(f"{name}, MB", library, "megabytes") for library, name in names.items())
    return [Column("MB", "ours", "megabytes"), *others]


def _gain(title: str, figure: str) -> Column:
    """Plain JAX's figure over jaxops'."""

    def read(race: Race) -> str:
        return markdown.ratio(race.best("plain", figure) / race.best("ours", figure))

    return Column(title, "plain", figure, read=read)


class Table(NamedTuple):
    """It stands in `docs/benchmarks/PAGE.md`, between the markers with its name.

    Attributes:
        seconds: The least time that a row is timed for.
        elements: The size of cases that have none of their own.
        mode: As in `Race`.
        brief: Whether the page shows only the summary.
    """

    name: str
    page: str
    tag: str
    columns: Sequence[Column]
    seconds: float = 1
    elements: int = 0
    mode: str = "gradients"
    brief: bool = False

    @property
    def libraries(self) -> list[str]:
        return list(dict.fromkeys(column.library for column in self.columns))

    @property
    def traces(self) -> int:
        return 3 * self.has("tracing", "compiling")

    def has(self, *figures: str) -> bool:
        return any(column.figure in figures for column in self.columns)

    def cases(self, only: str = "") -> list[Case]:
        found = (case for case in tagged(self.tag) if case.differentiable or "jvp" not in self.libraries)
        return [case for case in found if re.search(only, case.title)]

    def beside_base(self) -> "Table":
        """The same cases, with the jaxops of another revision as their only rival."""
        columns = _times(base="the base") if self.has("time") else []
        if self.mode != "eager":
            columns += [*_memory(base="base"), Column("tracing, ms", "ours", "tracing", 1e3)]
            columns += [Column("/ the base", "base", "tracing", over="the base's tracing")]
        return self._replace(columns=columns, brief=False)


_FORMS = {"plain": "naive JAX", "tuned": "tuned JAX"}
STEP = [*_times(**_FORMS), *_memory(**_FORMS)]
OP = [*_times(plain="JAX"), *_memory(plain="JAX")]
_STEP_AND_PEER = [*_times(**_FORMS, peer="PyTorch"), *_memory(**_FORMS)]
_OP_AND_PEER = [*_times(plain="JAX", peer="PyTorch"), *_memory(plain="JAX")]
_SEQUENCE = [*_times(**_FORMS, peer="PyTorch", tokamax="Tokamax"), *_memory(**_FORMS, tokamax="Tokamax")]
_COMPILING = [Column("Compiling, s", "ours", "compiling")]
_COMPILING += [Column(f"/ {name}", library, "compiling", over=name) for library, name in _FORMS.items()]
_JVP = [*_times(), Column("jvp over that", "jvp", "time", over="the value with its gradients")]
_EAGER = [Column("µs", "ours", "time", 1e6), _times(plain="JAX")[1]]
_ONE_TOKEN = [Column("µs", "ours", "time", 1e6), _times(plain="the plain formula")[1]]
_PATTERNS = Column("Patterns", "ours", "", read=zoo.patterns)
_ZOO = [
    _PATTERNS,
    Column("MB before", "plain", "megabytes"),
    Column("MB after", "ours", "megabytes"),
    _gain("Times as lean", "megabytes"),
    Column("ms after", "ours", "time", 1e3),
    _gain("Times as fast", "time"),
    Column("Difference / sensitivity", "plain", "", read=zoo.agreement),
]
_MATCHING = [
    _PATTERNS,
    Column("Matching, s", "ours", "", read=zoo.matching),
    Column("Compiling before, s", "plain", "compiling"),
    Column("Compiling after, s", "ours", "compiling"),
    Column("/ before", "plain", "compiling", over="the original"),
]
_ELEMENTS = 2**22

# In the order of their importance.
TABLES = (
    Table("zoo", "optimize", "zoo", _ZOO, 2, mode="step"),
    Table("matching", "optimize", "zoo-deep", _MATCHING, mode="step"),
    Table("transformer", "layers", "transformer", _STEP_AND_PEER, 4),
    Table("mobilenet", "vision", "mobilenet", _STEP_AND_PEER, 4),
    Table("graph-net", "vision", "graph-net", _STEP_AND_PEER, 8),
    Table("classifier", "layers", "classifier", STEP, 2),
    Table("llama", "layers", "llama", STEP),
    Table("llama-memory", "layers", "llama-memory", _memory(**_FORMS)),
    Table("compiling", "layers", "deep", _COMPILING),
    Table("eager", "ops", "eager", _EAGER, mode="eager"),
    Table("attention", "layers", "attention", _SEQUENCE, 2),
    Table("patterns", "layers", "pattern", [*_times(plain="the plain call"), *_memory(plain="plain call")], 2),
    Table("decoding", "layers", "decoding", [*_times(plain="einsum"), *_memory(plain="einsum")], mode="value"),
    Table("heads", "layers", "heads", STEP, 2),
    Table("losses", "layers", "loss", _SEQUENCE, 2),
    Table("hybrid", "sequences", "hybrid", STEP, 4),
    Table("experts", "sequences", "experts", STEP, 8),
    Table("selective-scan", "sequences", "mamba", STEP, 2),
    Table("linear-attention", "sequences", "linear-attention", STEP, 2),
    Table("one-token", "sequences", "one-token", _ONE_TOKEN, mode="value"),
    Table("ops", "ops", "op", _OP_AND_PEER, 0.4, _ELEMENTS),
    Table("layers", "layers", "layer", _OP_AND_PEER),
    Table("pools", "vision", "pool", _OP_AND_PEER),
    Table("convolutions", "vision", "conv", _OP_AND_PEER),
    Table("graphs", "vision", "graph", _OP_AND_PEER, 10),
    Table("distances", "vision", "distance", _OP_AND_PEER),
    Table("wide-windows", "vision", "wide-window", _COMPILING[:1]),
    Table("linalg", "linalg", "linalg", OP[:2], 0.5),
    Table("linalg-value", "linalg", "linalg", OP[:2], 0.5, mode="value"),
    Table("ops-small", "ops", "op", _OP_AND_PEER[:3], 0.4, _ELEMENTS // 10),
    Table("ops-value", "ops", "op", _OP_AND_PEER[:3], 0.4, _ELEMENTS, "value", brief=True),
    Table("forward-mode", "ops", "op", _JVP, 0.3, _ELEMENTS, brief=True),
)
