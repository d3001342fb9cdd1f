"""The training step of a hybrid model, without the optimiser."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from benchmarks.case import Case, fixed, times
from benchmarks.models import hybrid, stack

# It allows for a token that rounding sends to another expert in one form only. The tests compare more closely.
_TOLERANCE = 0.1


def _step(note: str, batch: int, length: int, sizes: hybrid.Sizes, way: Callable = stack.scanned) -> Case:
    """`way` is how every form runs its layers."""
    forms = (hybrid.OURS, hybrid.PLAIN, hybrid.TUNED)
    ours, plain, best = (partial(hybrid.loss, layers._replace(stack=way), sizes) for layers in forms)
    arrays = partial(hybrid.arguments, batch=batch, length=length, sizes=sizes)
    title = f"hybrid, {times(batch, length)} tokens, top {sizes.top} of {sizes.experts}{note}"
    return fixed(title, "hybrid", arrays, ours, plain, tuned=best, tolerance=_TOLERANCE)


def cases() -> Iterator[Case]:
    """No batch has one sequence: beside an axis of size 1, XLA's CPU backend slows the plain forms' sums down."""
    yield _step("", 2, 512, hybrid.Sizes())
    # The naive form's work grows with the number of experts, so it is left out here.
    fine = hybrid.Sizes(experts=64, hidden=64, top=8)
    yield replace(_step(", checkpointed, tuned only", 2, 1024, fine, stack.checkpointed), plain=None)
