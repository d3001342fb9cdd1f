"""Estimates of the time that a replacement gains or loses.

The CPU's rates were timed on two cores, and the accelerator's come from plans for an H100. Only their ratios matter.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from jaxops._core.backend import ByBackend
from jaxops.rewrite._attend import Attention
from jaxops.rewrite._graph import Node
from jaxops.rewrite._views import size

# Seconds for a multiplication and an addition in a matrix product.
_STEP = ByBackend(cpu=15e-12, accelerator=2.5e-15)
# With fewer queries or keys, the scores are hardly larger than the other arrays.
_FEWEST_PLACES = ByBackend(cpu=128, accelerator=64)
# With fewer classes the tiles are as large as the logits.
_FEWEST_CLASSES, _FEWEST_LOGITS = 2048, 2**20
# With more, an accelerator's runs of rows are short, and each adds to the whole gradient of the weights.
_MANY_CLASSES = 2**15


class Price(NamedTuple):
    """As in a `Match`, for each kind of backend: why a replacement does not pay by itself, and its seconds."""

    unpaid: ByBackend[str | None]
    cost: ByBackend[float]

    @staticmethod
    def of(cpu: tuple[str, float | None], accelerator: tuple[str, float | None]) -> "Price":
        """From a reason and a cost for each. The reason counts if the cost is above 0, or None for a refusal."""
        reasons = (reason if cost is None or cost > 0 else None for reason, cost in (cpu, accelerator))
        return Price(ByBackend(*reasons), ByBackend(cpu[1] or 0.0, accelerator[1] or 0.0))


def of_products(nodes: Iterable[Node]) -> ByBackend[float]:
    """The seconds that these matrix products take, with their gradients."""
    steps = 3 * sum(node.size * _features(node) * runs(node) for node in nodes if node.op == "dot_general")
    return ByBackend(steps * _STEP.cpu, steps * _STEP.accelerator)


def runs(node: Node) -> int:
    """How often the scans around a node run it."""
    return math.prod(x.params["length"] for x in node.scope.calls if isinstance(x.params.get("length"), int))


def _features(product: Node) -> int:
    return (
        math.prod(product.inputs[0].shape[axis] for axis in product.params["dimension_numbers"][0][0])
        if product.size
        else 0
    )


def attention(found: Attention) -> Price:
    layout = found.layout
    queries, keys, scores = size(layout.queries), size(layout.keys), math.prod(map(size, layout.scores))
    skips, shorter = (found.hard & found.filled).has_window, min(queries, keys)
    short = f"{queries} queries and {keys} keys are too few to gain", None
    cpu = (
        "it would be slower on so short a sequence",
        scores * (3e-9 if shorter < 512 else -3e-9 * skips * (shorter >= 1024)),
    )
    if found.suits_cudnn:
        accelerator = "", scores * (-5e-12 if shorter >= 512 else -2e-12)
    else:
        accelerator = (
            "it would be slower without cuDNN",
            0 if skips and shorter >= 4096 else scores * 9e-12,
        )
    return Price.of(
        cpu if shorter >= _FEWEST_PLACES.cpu else short, accelerator if shorter >= _FEWEST_PLACES.accelerator else short
    )


def head(product: Node, classes: int, calls: int, *, is_reduced: bool, is_plain: bool) -> Price:
    """It `is_plain` if it has neither a cap nor smoothing."""
    if classes < _FEWEST_CLASSES or product.size < _FEWEST_LOGITS:
        small = f"{product.size // classes} rows of {classes} classes are too few to gain", None
        return Price.of(small, small)
    # A weighted sum keeps the gradient of the weights for the backward pass, and a scan keeps one for each step.
    callers = {equation.primitive.name for equation in product.scope.calls}
    if is_reduced and runs(product) > 1 and "remat2" not in callers and product.size < classes * _features(product):
        few = "a step of the scan has fewer rows than features, so its logits are smaller than its gradient", None
        return Price.of(few, few)
    # A loss for each row takes a fourth product, and each further call takes one more at the least.
    steps, is_half = (calls - is_reduced) * _features(product), product.dtype.itemsize == 2
    # So does a CPU for a few rows of half precision.
    widened = _features(product) * (is_reduced and is_half and product.size < 4 * classes * _features(product))
    why = "its logits are used in several ways" if is_reduced else "its rows do not end in one weighted sum"
    # A CPU is spared the fresh memory of the logits. An accelerator passes over stored ones faster than over tiles.
    is_level = not (steps or is_half) and classes <= _MANY_CLASSES
    passes = ByBackend(cpu=-2e-9, accelerator=(0.3e-12 if is_level else 2e-12) + (0 if is_plain else 3e-12))
    slower = f"it would be slower, since {why}" if steps else "it would be slower"
    return Price.of(
        (slower, product.size * max(passes.cpu + (steps + widened) * _STEP.cpu, 0)),
        (slower, product.size * (passes.accelerator + steps * _STEP.accelerator)),
    )
