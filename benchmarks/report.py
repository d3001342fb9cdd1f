"""Measures a table, prints it, and puts it into its page under a caption that says how it was measured."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax

from benchmarks import machine, markdown
from benchmarks.case import Case
from benchmarks.libraries import torch
from benchmarks.measure import LEAST_ROUNDS, Race
from benchmarks.revision import ROOT, Revision
from benchmarks.tables import Table

PAGES = ROOT / "docs/benchmarks"
_MODES = {
    "gradients": "the value with all its gradients",
    "value": "the value alone",
    "eager": "an eager call",
    "step": "a loss with the gradients of its parameters",
}


def page(table: Table) -> Path:
    return PAGES / f"{table.page}.md"


def _missing(table: Table) -> set[str]:
    return {name for name in table.libraries if name in machine.PEERS and not machine.version(machine.PEERS[name][1])}


def caption(table: Table, compile_pytorch: bool) -> str:
    parts = [f"Measured by `python -m benchmarks {table.name}` on {machine.hardware()}, with JAX {jax.__version__}."]
    size = f", on {table.elements:,} elements" if table.elements else ""
    parts.append(f"Each row is {_MODES[table.mode]}{size}.")
    if table.has("time"):
        least = f"at least {LEAST_ROUNDS} interleaved calls and {table.seconds:g} s"
        parts.append(f"Times are medians over {least}, with the {machine.allocator()} allocator.")
    if table.traces:
        parts.append(f"Tracing is the fastest of {table.traces}, each with empty caches, and compiling is done once.")
    ways = {
        "peer": "counts with the faster of eager and `torch.compile`" if compile_pytorch else "ran eagerly",
        "tokamax": "counts with the best of its XLA forms",
    }
    for library in (library for library in machine.PEERS if library in table.libraries):
        name, package = machine.PEERS[library]
        version = machine.version(package)
        parts.append(f"{name} {version} {ways[library]}." if version else f"{name} was not installed.")
    return "\n".join(parts)


def _cells(table: Table, case: Case, **options) -> list[str]:
    missing = _missing(table)
    libraries = set(table.libraries) - missing
    if "peer" in libraries and jax.default_backend() != "cpu":
        torch().set_default_device("cuda")
    race = Race(case, table.elements, libraries, table.mode, traces=table.traces, **options)
    if table.has("time"):
        race.run(table.seconds)
    absent = missing & race.offered
    return ["not installed" if column.library in absent else column.cell(race) for column in table.columns]


def _summaries(table: Table, rows: dict[str, list[str]]) -> str:
    """Of each column of ratios. A row that failed has one cell, and is named."""
    whole = {title: cells for title, cells in rows.items() if not cells[0].startswith("FAILED")}
    lines = [
        markdown.summary(column.over, {title: cells[i] for title, cells in whole.items()})
        for i, column in enumerate(table.columns)
        if column.over and len(rows) > 1
    ]
    lines += [f"Failed: {title}." for title in rows if title not in whole]
    return "\n".join(f"- {line}" for line in lines if line)


def publish(path: Path, name: str, words: str, head: str, rows: dict[str, list | None], summaries: Callable) -> None:
    """Write a table into its page: the caption, the rows unless there is no `head`, and their summaries.

    A row that is None stays as it is in the page, but only if it has the same caption and columns there.
    """
    old = markdown.around(path, name)[1]
    kept = markdown.rows_of(old) if words in old and head in old else {}
    rows = {title: cells or kept.get(title) for title, cells in rows.items()}
    if not all(rows.values()):
        print("\nNot written: the page lacks the other rows, or has them from another machine or method.")
        return
    body = head and "\n".join([head, *(markdown.row([title, *cells]) for title, cells in rows.items())])
    markdown.write(path, name, "\n\n".join(filter(None, [words, body, summaries(rows)])))
    print(f"\nWritten to {path}.", flush=True)


def run(table: Table, only: str, write: bool, *, base: Revision | None = None, compile_pytorch: bool = False) -> bool:
    """Measure the rows that match `only`. Return whether none failed."""
    words, head = caption(table, compile_pytorch), markdown.head(["Work", *(column.title for column in table.columns)])
    print(f"\n## {table.name}\n\n{words}\n\n{head}", flush=True)
    rows = {}
    for case in table.cases(only):
        try:
            rows[case.title] = _cells(table, case, base=base, compile_pytorch=compile_pytorch)
        except ModuleNotFoundError:
            rows[case.title] = ["not installed"] * len(table.columns)
        except Exception as error:
            rows[case.title] = [markdown.failure(error)]
        print(markdown.row([case.title, *rows[case.title]]), flush=True)
    print(f"\n{_summaries(table, rows)}", flush=True)
    if write:
        titles, summaries = [case.title for case in table.cases()], partial(_summaries, table)
        publish(page(table), table.name, words, "" if table.brief else head, dict.fromkeys(titles) | rows, summaries)
    return not any(cells[0].startswith("FAILED") for cells in rows.values())
