"""Decides when to search for culprits, and keeps a fault in that search from costing the verdict."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax

from jaxops.gradcheck._blame._model import Model, floats_in
from jaxops.gradcheck._blame._search import Search
from jaxops.gradcheck._report import GradientReport
from jaxops.gradcheck._run import Options

# Finite differences copy all the elements in float64 some dozens of times for each leaf, and as often again as for
# `_OVERHEAD` leaves. Beyond `_LARGE` elements times leaves, that takes minutes, and a search first adds little to it.
_LARGE, _OVERHEAD = 2**27, 12


def with_culprits(
    check: Callable[[], GradientReport],
    f: Callable[..., Any],
    args: Any,
    paths: Sequence[str],
    chosen: Sequence[bool],
    options: Options,
    show: Callable[[str], None],
) -> GradientReport:
    """The report of `check`, with culprits if it fails. A large model is searched first, which may settle it."""

    def search(step: Callable[[Search], Any]) -> Any:
        show("tracing")
        return step(Search(Model(f, args, paths, chosen), options, show))

    sizes = [
        size
        for leaf, is_chosen in zip(jax.tree.leaves(args), chosen, strict=True)
        if is_chosen and (size := floats_in(leaf))
    ]
    if sum(sizes) * (len(sizes) + _OVERHEAD) > _LARGE and options.mode == "reverse":
        with contextlib.suppress(Exception):  # The check itself raises what belongs to the caller.
            if (early := search(Search.before)) is not None:
                return early
    show("finite differences")
    report = check()
    if all(failure.check == "value" for failure in report.failures):
        return report
    try:
        return search(lambda search: search.after(report))
    except jax.errors.JAXTypeError:
        why = "f cannot be traced"
    except Exception as error:
        why = f"the search raised {type(error).__name__}"
    return replace(report, notes=(*report.notes, f"no custom rule was examined singly, because {why}"))
