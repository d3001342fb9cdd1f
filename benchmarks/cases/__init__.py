"""The one list of cases. The tables of `benchmarks.tables` and the accelerator's report choose from it by tag."""

from benchmarks.case import Case
from benchmarks.cases import (
    arrays,
    attention,
    distances,
    experts,
    graphs,
    heads,
    hybrid,
    images,
    indexed,
    layers,
    linalg,
    linear_attention,
    mamba,
    sequences,
    steps,
    zoo,
)

_OPS = (arrays, indexed, layers, sequences, attention, heads, images, graphs, distances, linalg)
_OPS += (experts, mamba, linear_attention)
CASES = tuple(case for module in (*_OPS, steps, hybrid, zoo) for case in module.cases())


def tagged(tag: str) -> list[Case]:
    return [case for case in CASES if tag in case.tags.split()]
